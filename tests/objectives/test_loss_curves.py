"""A short run in an accelerator's precision follows the run in float32."""

import jax
import numpy as np
import pytest

from pretrain.models.compute import Compute
from pretrain.recipes import find_recipe
from pretrain.training import plan as plan_module
from pretrain.training.plan import Plan
from pretrain.training.sharding import make_mesh, place_batch

STEP_COUNT, BATCH_SIZE = 80, 8
SIZES = {"vocab_size": 480, "seq_len": 32, "batch_size": BATCH_SIZE, "model.width": 32}
SLOW_RECIPES = [
    "gpt-tiny",
    "bert-tiny",
    "bert-modern-tiny",
    "electra-tiny",
    "xlnet-tiny",
    "t5-tiny",
]


@pytest.mark.parametrize("stream", [(20, (60, 90))], indirect=True, ids=[""])
@pytest.mark.parametrize(
    "name",
    ["gpt-modern-tiny", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_RECIPES)],
)
def test_bfloat16_activations_give_the_float32_loss_curve(name, tokenizer, text_for, monkeypatch):
    # XLA would otherwise skip roundings that an accelerator's kernels make.
    options = {"xla_allow_excess_precision": False}
    monkeypatch.setattr(plan_module, "get_compiler_options", lambda *_: options)
    recipe, curves = find_recipe(name, SIZES), []
    mesh = make_mesh((1, 1, 1), jax.devices()[:1])
    for compute in (Compute(), Compute("gpu", "bfloat16")):
        plan = Plan(micro_batch=BATCH_SIZE // 2, compute=compute)
        trainer = recipe.trainer(recipe.task(tokenizer, compute), plan, mesh, STEP_COUNT)
        text, losses = text_for(trainer.task), []
        with jax.set_mesh(mesh):
            state = trainer.init()
            for rows in np.arange(STEP_COUNT * BATCH_SIZE).reshape(STEP_COUNT, -1).tolist():
                state, metrics = trainer.step(
                    state, place_batch(trainer.task.read(text, rows), mesh)
                )
                losses.append(float(metrics["loss"]))
        curves.append(np.reshape(losses, (-1, 10)).mean(1))
    expected, actual = curves
    decrease = expected[0] - expected[-1]
    assert decrease > 0.3
    np.testing.assert_allclose(actual, expected, atol=0.03 * decrease)
