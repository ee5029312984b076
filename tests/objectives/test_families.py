"""What must hold for every family, through the one step and the one loop."""

import math
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import pretrain
from pretrain.models.axes import AXES
from pretrain.models.compute import Compute
from pretrain.recipes import RECIPES, find_recipe, from_json
from pretrain.recipes.base import size_of
from pretrain.training.hardware import Hardware
from pretrain.training.optimizer import OptimizerSettings, make_optimizer
from pretrain.training.plan import Plan, make_plan
from pretrain.training.sharding import batch_sharding, make_mesh, place_batch
from pretrain.training.step import Trainer

FAMILIES = {
    "bert-tiny": {"learning_rate": 1e-2},
    "bert-modern-tiny": {"model.inner_width": 64, "model.global_every": 2, "model.window": 8},
    "electra-tiny": {"model.generator_width": 16},
    "xlnet-tiny": {"memory": 24},
    "t5-1.1-tiny": {"model.head_size": 16, "model.inner_width": 64},
}


def usually(*names):
    """Every family, of which the default run has these. The others take long to compile."""
    return [pytest.param(n, marks=[] if n in names else [pytest.mark.slow]) for n in FAMILIES]


only_long_documents = pytest.mark.parametrize("stream", [(20, (60, 90))], indirect=True, ids=[""])
only_short_documents = pytest.mark.parametrize("stream", [(400, (1, 6))], indirect=True, ids=[""])


def trainer_for(recipe, tokenizer, plan, mesh):
    task, optimizer = recipe.task(tokenizer, plan.compute), make_optimizer(OptimizerSettings())
    return Trainer(task, optimizer, lambda step: 1e-3, plan, mesh, clip=1.0, seed=0)


@pytest.mark.parametrize(
    ("name", "heads", "count"),
    [
        ("bert-base", ["token_head", "pair_head"], 109_482_240),
        ("bert-large", ["token_head", "pair_head"], 335_141_888),
        ("roberta-base", ["token_head"], 124_645_632 - 768 * 769),  # It trains no pooler.
        ("electra-small", ["generator", "detector", "verdict"], 13_483_008 - 384 * 128),
        ("electra-base", ["generator", "detector", "verdict"], 108_891_648),
        ("xlnet-base", ["token_bias"], 116_718_336),
        ("t5-small", [], 60_506_624),
        ("t5-base", [], 222_903_552),
        ("t5-1.1-small", [], 76_961_152),
        ("t5-1.1-base", [], 247_577_856),
    ],
)
def test_published_sizes_have_their_parameter_counts(name, heads, count):
    shapes = RECIPES[name].shapes()
    assert size_of([part for key, part in shapes.items() if key not in heads]) == count


def test_every_recipe_comes_back_from_its_config():
    assert all(from_json(recipe.to_json()) == recipe for recipe in RECIPES.values())


@only_short_documents
@pytest.mark.parametrize("name", usually("bert-tiny"))
def test_every_mesh_axis_and_accumulation_give_the_losses_of_one_device(name, tokenizer, text_for):
    sizes = {"vocab_size": 480, "seq_len": 33, "batch_size": 8, "model.width": 32}
    recipe = find_recipe(name, sizes | FAMILIES[name] | {"model.dropout": 0.1})
    histories = []
    for plan in (Plan(micro_batch=8), Plan((2, 2, 2), 1, Compute(scan=True, remat="products"))):
        mesh = make_mesh(plan.mesh_shape, jax.devices("cpu")[: math.prod(plan.mesh_shape)])
        trainer, history = trainer_for(recipe, tokenizer, plan, mesh), []
        with jax.set_mesh(mesh):
            state = trainer.init()
            for step in range(4):
                batch = trainer.task.read(text_for(trainer.task), range(8 * step, 8 * step + 8))
                if step == 3:
                    batch = jax.tree.map(np.zeros_like, batch)  # Nothing but padding.
                    batch |= {name: batch[name] - 1 for name in batch.keys() & {"pair_labels"}}
                state, metrics = trainer.step(state, place_batch(batch, mesh))
                history.append([metrics["loss"], metrics["gradient_norm"], metrics["failures"]])
        histories.append(np.array(history))
    np.testing.assert_allclose(*histories, rtol=2e-3)
    assert not histories[0][:, 2].any()
    for path, leaf in jax.tree.leaves_with_path(state):
        if ("kernel" in str(path) and "layers" in str(path)) or "memory" in str(path):
            assert leaf.addressable_shards[0].data.size == leaf.size // 4


@only_long_documents
@pytest.mark.parametrize("name", ["bert-large", "electra-large", "xlnet-large", "t5-11b"])
def test_the_largest_recipes_lower_for_256_tpu_chips_with_fused_attention(
    name, tokenizer, text_for
):
    recipe, kind = replace(RECIPES[name], batch_size=256), "TPU v6 lite"
    plan = make_plan(recipe.workload(), 256, Hardware("tpu", kind, 256, 31 * 2**30, True))
    device = AbstractDevice(kind, 1, "tpu")
    mesh = AbstractMesh(plan.mesh_shape, AXES, (AxisType.Auto,) * 3, abstract_device=device)
    trainer = trainer_for(recipe, tokenizer, plan, mesh)
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((256, *x.shape[1:]), x.dtype, sharding=batch_sharding(mesh)),
        trainer.task.read(text_for(trainer.task), [0]),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        exported = jax.export.export(trainer.step, platforms=["tpu"])(trainer.shapes, batch)
    assert exported.mlir_module().count("tpu_custom_call") >= 2


@only_long_documents
@pytest.mark.quick
@pytest.mark.parametrize("name", FAMILIES)
def test_the_step_lowers_for_a_gpu_with_cudnn(name, tokenizer, text_for, pretend_cudnn):
    recipe = find_recipe(name, {"vocab_size": 480, "batch_size": 8, "model.layers": 1})
    plan = Plan((2, 2, 2), 1, Compute("gpu", "bfloat16", "cudnn"))
    trainer = trainer_for(recipe, tokenizer, plan, make_mesh(plan.mesh_shape, jax.devices("cpu")))
    batch = place_batch(trainer.task.read(text_for(trainer.task), range(8)), trainer.mesh)
    with jax.set_mesh(trainer.mesh):
        lowered = trainer.step.trace(trainer.shapes, batch).lower(lowering_platforms=("cuda",))
    assert "SoftmaxBackward" in lowered.as_text()


@pytest.mark.parametrize("name", usually("xlnet-tiny"))
def test_a_run_learns_resumes_exactly_and_scores_alike_each_time(
    name, train, stories, tmp_path, metrics_of
):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    options = {"steps": 30, "save_every": 15, "optimizer.name": "adamw", **FAMILIES[name]}
    last = train(whole, name, **options)
    first = metrics_of(whole)[0]["hidden_loss"]
    assert first == pytest.approx(
        math.log(450), abs=0.9 if "t5" in name or "modern" in name else 0.15
    )
    assert last["valid_hidden_loss"] < first - 0.7

    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("30"))
    assert train(broken, name, **options)["valid_loss"] == last["valid_loss"]
    assert [e["loss"] for e in metrics_of(broken)] == [e["loss"] for e in metrics_of(whole)]

    scores = [pretrain.evaluate(run, stories) for run in (whole, broken)]
    assert scores[0] == scores[1]
    assert 0 < scores[0]["masked_accuracy"] < 1


@only_long_documents
@pytest.mark.parametrize("name", [*FAMILIES, "gpt-tiny", "gpt-modern-tiny", "elmo-tiny"])
def test_a_sharded_scan_traces_in_bfloat16_and_keeps_float32_weights(name, tokenizer, text_for):
    recipe = find_recipe(name, {"vocab_size": 480, "batch_size": 2} | FAMILIES.get(name, {}))
    plan = Plan((1, 2, 1), 1, Compute("tpu", "bfloat16", scan=True))
    trainer = trainer_for(recipe, tokenizer, plan, make_mesh((1, 2, 1), jax.devices("cpu")[:2]))
    batch = trainer.task.read(text_for(trainer.task), range(2))
    with jax.set_mesh(trainer.mesh):
        state, _ = trainer.step.eval_shape(trainer.shapes, batch)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.params)} == {"float32"}
