"""Steps of the real recipes, compiled for eight simulated devices and never run."""

import itertools
import re
from functools import cache
from typing import NamedTuple

import jax
import pytest

from pretrain.recipes import find_recipe
from pretrain.training.hardware import Hardware
from pretrain.training.lowering import batch_shapes, stand_in_tokenizer
from pretrain.training.plan import make_plan
from pretrain.training.sharding import make_mesh

LARGEST = ["gpt-xl", "bert-large", "electra-large", "xlnet-large", "t5-11b"]
# The machine code is not optimised, which leaves buffers and collectives as they are.
HASTY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


class Compiled(NamedTuple):
    memory: int
    predicted: int
    text: str
    weights: list[tuple[int, ...]]


@cache
def compiled(name, fsdp, tensor=1, micro_batch=1, parts=2, remat="full", optimizer=None):
    changes = {
        "batch_size": 8 // tensor * micro_batch * parts,
        "mesh": {"fsdp": fsdp, "tensor": tensor},
        "compute": {"micro_batch": micro_batch, "remat": remat},
        **({"optimizer.name": optimizer} if optimizer else {}),
    }
    recipe, tokenizer = find_recipe(name, changes), stand_in_tokenizer()
    work, size = recipe.workload(), recipe.batch_size
    hardware = Hardware("cpu", "cpu", 8, 2**40, False)
    plan = make_plan(work, size, hardware, recipe.mesh, recipe.compute)
    mesh = make_mesh(plan.mesh_shape, jax.devices("cpu"))
    trainer = recipe.trainer(recipe.task(tokenizer, plan.compute), plan, mesh, steps=100)
    with jax.set_mesh(mesh):
        lowered = trainer.step.lower(trainer.shapes, batch_shapes(trainer, tokenizer, size))
    step = lowered.compile(HASTY)
    used = step.memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    weights = [leaf.shape for leaf in jax.tree.leaves(trainer.shapes[:2])]
    predicted = plan.memory(work, size).total
    return Compiled(held + used.temp_size_in_bytes, predicted, step.as_text(), weights)


def gathered_besides_weights(step, tensor=1):
    """The shapes that devices gather or swap, and that no weight, or layer of one, has."""

    def plain(shape):
        return tuple(sorted(size for size in shape if size > 1))

    weights = {
        plain(size // part for size, part in zip(shape[start:], parts, strict=True))
        for shape in step.weights
        for start in range(len(shape))
        for parts in itertools.product({1, tensor}, repeat=len(shape) - start)
    }
    results = re.findall(r"= (.*?) (?:all-gather|all-to-all)(?:-start)?\(", step.text)
    assert results
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return {plain(map(int, shape.split(","))) for shape in shapes} - weights


@pytest.mark.parametrize("name", LARGEST)
def test_with_fsdp_memory_is_as_predicted_and_only_weights_are_gathered(name):
    step = compiled(name, 8)
    assert step.predicted == pytest.approx(step.memory, rel=0.2)
    assert not gathered_besides_weights(step)


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGEST)
def test_memory_falls_with_fsdp_as_predicted(name):
    whole, half, eighth = (compiled(name, fsdp) for fsdp in (1, 2, 8))
    # Activations and the gathered table do not shrink.
    assert whole.memory > 1.6 * half.memory > 3.2 * eighth.memory
    for step in (whole, half):
        assert step.predicted == pytest.approx(step.memory, rel=0.2)
        fall = step.memory / eighth.memory
        assert step.predicted / eighth.predicted == pytest.approx(fall, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["none", "products", "full"])
@pytest.mark.parametrize("name", LARGEST)
def test_activations_are_as_predicted(name, remat):
    step = compiled(name, 8, micro_batch=4, parts=1, remat=remat)
    assert step.predicted == pytest.approx(step.memory, rel=0.2)
    assert not gathered_besides_weights(step)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-large", *LARGEST[1:], "t5-1.1-xxl"])
def test_with_a_tensor_axis_memory_is_as_predicted_and_no_rows_are_gathered(name):
    step = compiled(name, 2, tensor=2, micro_batch=3, remat="products")
    assert step.predicted == pytest.approx(step.memory, rel=0.2)
    # ELECTRA's two draws and tile sums for a device's own targets, and GPT-2's table, padded.
    assert gathered_besides_weights(step, tensor=2) <= {(2, 3, 128), (3, 128, 240), (1280, 50304)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xlnet-large", {"fsdp": 8, "parts": 32}),
        ("xlnet-large", {"fsdp": 1, "parts": 64}),
        ("gpt-medium", {"fsdp": 8, "optimizer": "muon"}),
        ("gpt-small", {"fsdp": 1, "micro_batch": 4, "remat": "none"}),
        ("t5-base", {"fsdp": 1, "micro_batch": 8, "remat": "none"}),
    ],
)
def test_carried_memory_muon_and_unrolled_layers_are_as_predicted(name, options):
    step = compiled(name, **options)
    assert step.predicted == pytest.approx(step.memory, rel=0.2)
