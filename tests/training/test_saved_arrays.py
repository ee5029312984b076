"""The memory estimate for TPUs, against the arrays that its scans save for the backward pass."""

from dataclasses import replace

import jax
import pytest
from jax.interpreters import partial_eval

from pretrain.recipes import find_recipe
from pretrain.training.catalogue import named_hardware
from pretrain.training.lowering import batch_shapes, stand_in_tokenizer
from pretrain.training.plan import choose_plan
from pretrain.training.sharding import make_mesh


@pytest.mark.parametrize(
    ("name", "hardware", "changes"),
    [
        ("t5-large", "v5e-8", {}),
        ("bert-modern-large", "v6e-8", {"model.global_every": 3, "seq_len": 2048}),
        ("xlnet-large", "v6e-8", {"memory": 0}),
        ("gpt-modern-medium", "v5e-8", {}),
    ],
)
def test_the_estimate_covers_what_the_tpu_kernels_save(name, hardware, changes):
    recipe, tokenizer = find_recipe(name, changes), stand_in_tokenizer()
    work = recipe.workload()
    plan = choose_plan(
        work, recipe.batch_size, named_hardware(hardware), recipe.mesh, recipe.compute
    )
    mesh = make_mesh((1, 1, 1), jax.devices("cpu")[:1])
    trainer = recipe.trainer(
        recipe.task(tokenizer, plan.compute), replace(plan, mesh_shape=(1, 1, 1)), mesh, 10
    )

    def compute_loss(params, batch):
        return sum(
            trainer.task.sums(params, batch, None)[name] for name in trainer.task.term_weights
        )

    def count_saved_bytes(row_count):
        batch = batch_shapes(trainer, tokenizer, row_count)
        jaxpr = jax.make_jaxpr(jax.grad(compute_loss))(trainer.shapes.params, batch).jaxpr
        jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, True)
        scans = [equation for equation in jaxpr.eqns if equation.primitive.name == "scan"]
        saved = [var.aval for scan in scans if not scan.params["reverse"] for var in scan.outvars]
        return sum(array.size * array.dtype.itemsize for array in saved)

    # The difference leaves out the weights.
    saved_bytes = plan.micro_batch * (count_saved_bytes(3) - count_saved_bytes(2))
    assert plan.memory(work, recipe.batch_size).activations == pytest.approx(saved_bytes, rel=0.15)
