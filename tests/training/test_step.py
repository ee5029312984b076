import math
import re
from dataclasses import dataclass, replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pretrain.models.compute import Compute
from pretrain.models.gpt import GPT, GPTConfig
from pretrain.objectives.causal import CausalLM
from pretrain.training.muon import muon
from pretrain.training.optimizer import (
    OptimizerSettings,
    ScheduleSettings,
    make_optimizer,
    make_schedule,
)
from pretrain.training.paths import map_with_path
from pretrain.training.plan import Plan
from pretrain.training.sharding import make_mesh, place_batch
from pretrain.training.step import Trainer, loss_and_gradients
from pretrain.training.task import Task

CONFIG = GPTConfig(layers=2, width=128, heads=8, dropout=0.1)
ROWS, LENGTH, VOCABULARY = 16, 16, 256


def make_trainer(shape=(1, 1, 1), micro_batch=ROWS, optimizer="adamw", wrap=None, **compute):
    plan = Plan(shape, micro_batch, Compute(**compute))
    task = CausalLM(GPT(CONFIG, VOCABULARY, LENGTH, plan.compute), end_id=1)
    mesh = make_mesh(shape, jax.devices("cpu")[: math.prod(shape)])
    optimizer = make_optimizer(OptimizerSettings(optimizer))
    task = wrap(task) if wrap else task
    return Trainer(task, optimizer, lambda step: 3e-3, plan, mesh, clip=1.0, seed=0)


def uneven_batch():
    """Packed rows, of which each has another number of targets, and the first has none."""
    rows = np.random.default_rng(0).integers(1, 20, (ROWS, LENGTH + 1), dtype="int32")
    rows[np.arange(LENGTH + 1) > np.arange(ROWS)[:, None]] = -1
    return CausalLM(None, end_id=1).collate(rows)


@cache
def first_params():
    """Drawn once, on one device: that takes half as long to compile as a step."""
    return jax.tree.map(np.array, make_trainer().init().params)


def run(trainer, steps=4, draws=False):
    params = jax.tree.map(np.array, first_params())  # A step may write into what it is given.
    with jax.set_mesh(trainer.mesh):
        state, history = trainer.init() if draws else trainer.state_of(params), []
        for _ in range(steps):
            state, metrics = trainer.step(state, place_batch(uneven_batch(), trainer.mesh))
            history.append([float(metrics["loss"]), float(metrics["gradient_norm"])])
    return state, np.array(history)


@cache
def on_one_device(optimizer):
    return run(make_trainer(optimizer=optimizer))[1]


@pytest.mark.parametrize(
    ("shape", "micro_batch", "optimizer"),
    [
        ((8, 1, 1), 1, "adamw"),
        pytest.param((1, 8, 1), 1, "adamw", marks=pytest.mark.slow),
        pytest.param((1, 1, 8), 8, "adamw", marks=pytest.mark.slow),
        pytest.param((2, 2, 2), 2, "adamw", marks=pytest.mark.quick),
        pytest.param((2, 2, 2), 4, "adafactor", marks=pytest.mark.slow),
        pytest.param((2, 2, 2), 4, "muon", marks=pytest.mark.slow),
    ],
)
def test_eight_devices_give_the_losses_of_one_and_really_split_the_state(
    shape, micro_batch, optimizer
):
    trainer = make_trainer(shape, micro_batch, optimizer, scan=shape[1] > 1, loss_chunk=6)
    state, history = run(trainer, draws=shape != (8, 1, 1))
    np.testing.assert_allclose(history, on_one_device(optimizer), rtol=1e-3)
    assert history[-1, 0] < history[0, 0] - 0.2
    assert_split(state, shape, optimizer)


@pytest.mark.parametrize("optimizer", ["adafactor", "muon"])
def test_each_optimizers_state_is_split_with_the_parameters(optimizer):
    assert_split(make_trainer((2, 2, 2), 4, optimizer).shapes, (2, 2, 2), optimizer)


def assert_split(state, shape, optimizer):
    matrices = []

    def check(path, leaf):
        if path.endswith(("kernel", "table")) and leaf.size >= LENGTH * CONFIG.width:
            matrices.append(path)
            held = math.prod(leaf.sharding.shard_shape(leaf.shape))
            assert held == leaf.size // math.prod(shape[1:]), path

    map_with_path(check, state)
    assert len(matrices) == {"adamw": 3 * 8, "adafactor": 8 + 1, "muon": 3 * 2 + 2 * 6}[optimizer]


def test_bfloat16_on_every_axis_follows_float32_on_one_device():
    state, history = run(make_trainer((2, 2, 2), 2, precision="bfloat16"))
    np.testing.assert_allclose(history, on_one_device("adamw"), rtol=2e-2)
    assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {np.dtype("float32")}


@dataclass(frozen=True)
class WithSecondTerm(Task):
    """Adds a term that is counted by rows, not by tokens."""

    inner: CausalLM
    term_weights = property(lambda self: {"next_token": 1.0, "rows": 0.3})

    def init(self, key):
        return self.inner.init(key)

    def counts(self, batch):
        return {**self.inner.counts(batch), "rows": batch["scored"][:, 4].sum()}

    def sums(self, params, batch, keys):
        first = params["token_table"][batch["tokens"][:, 0]].sum(-1)
        return {**self.inner.sums(params, batch, keys), "rows": first @ batch["scored"][:, 4]}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("micro_batch", "wrap"), [pytest.param(1, None, marks=pytest.mark.slow), (4, WithSecondTerm)]
)
def test_accumulation_equals_one_large_batch_with_unequal_target_counts(micro_batch, wrap):
    trainer = make_trainer(micro_batch=micro_batch, wrap=wrap)
    task, batch, keys = trainer.task, uneven_batch(), jax.random.split(jax.random.key(1), ROWS)
    params = first_params()

    def whole(params):
        sums, counts = task.sums(params, batch, keys), task.counts(batch)
        return sum(weight * sums[name] / counts[name] for name, weight in task.term_weights.items())

    (loss, _), gradients = jax.jit(partial(loss_and_gradients, task, trainer.plan))(
        params, batch, keys
    )
    right = jax.jit(jax.value_and_grad(whole))(params)
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), (loss, gradients), right
    )


def test_a_step_that_is_not_finite_changes_nothing_and_the_old_state_is_donated():
    class Poisoned(WithSecondTerm):
        def sums(self, params, batch, keys):
            sums, weight = super().sums(params, batch, keys), params["token_table"][0, 0]
            for_loss, for_gradient = batch["poison"][0]
            # The square root of zero is finite, and its gradient is not.
            extra = jnp.log(for_loss) + jnp.sqrt(0 * weight + for_gradient)
            return {**sums, "rows": sums["rows"] + extra}

    trainer = make_trainer(wrap=Poisoned)
    good, *bad = (
        {**uneven_batch(), "poison": np.full((ROWS, 2), x, "f")} for x in ((1, 1), (0, 1), (1, 0))
    )
    first = trainer.state_of(jax.tree.map(np.array, first_params()))
    state, _ = trainer.step(first, good)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first))

    before = jax.tree.map(np.array, state[:2])
    for failures, batch in enumerate(bad, 1):
        state, metrics = trainer.step(state, batch)
        assert metrics["failures"] == failures
    jax.tree.map(np.testing.assert_array_equal, state[:2], before)
    state, metrics = trainer.step(state, good)
    assert (state.step, metrics["failures"]) == (4, 0)
    assert (state.params["token_table"] != before[0]["token_table"]).any()


@pytest.mark.parametrize("name", ["adamw", "adafactor", "muon"])
def test_weight_decay_touches_matrices_and_tables_alone(name):
    params = jax.tree.map(np.ones_like, first_params())
    optimizer = make_optimizer(OptimizerSettings(name, weight_decay=0.25))
    zeros = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(lambda g, p: optimizer.update(g, optimizer.init(p), p))(zeros, params)

    def check(path, update):
        np.testing.assert_allclose(update, 0 if path.endswith(("bias", "scale")) else -0.25)

    map_with_path(check, updates)


def test_muon_orthogonalises_each_layers_kernel():
    draw = np.random.default_rng(0)
    gradient = (draw.normal(size=(2, 32, 64)) * np.geomspace(1, 0.05, 32)[:, None]).astype("f")
    tree = {"layers": {"up": {"kernel": gradient * np.float32([1, 100])[:, None, None]}}}
    optimizer = make_optimizer(OptimizerSettings("muon", weight_decay=0))
    updates, _ = optimizer.update(tree, optimizer.init(tree), tree)
    singular = np.linalg.svd(updates["layers"]["up"]["kernel"], compute_uv=False)
    assert singular.max() / singular.min() < 2


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_muon_has_the_updates_and_the_stored_state_of_optaxs(precision, error, randomised):
    tree = randomised({"wide": np.zeros((2, 32, 64)), "tall": np.zeros((2, 48, 16))})
    axes = jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(1, 2), tree)
    theirs = optax.contrib.muon(
        1.0, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=axes
    )
    (updates, state), (right, their_state) = (
        jax.jit(each.update)(tree, each.init(tree), tree)
        for each in (muon(0.95, 0.1, Compute(precision=precision)), theirs)
    )
    assert optax.tree.norm(optax.tree.sub(updates, right)) < error * optax.tree.norm(right)
    jax.tree.map(np.testing.assert_allclose, state, their_state)


@pytest.mark.parametrize(
    ("size", "untied", "step"), [(1, True, 50), (0.02, True, 1), (1, False, 1)]
)
def test_only_a_large_table_that_is_not_the_output_learns_faster(size, untied, step):
    names = ["token_table", *["output_table"] * untied]
    params = {name: jnp.full((4, 2), float(size)) for name in names}
    optimizer = make_optimizer(OptimizerSettings(weight_decay=0, table_rate=50))
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    for name, update in updates.items():
        np.testing.assert_allclose(update, -step if name == "token_table" else -1, rtol=0.03)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        (ScheduleSettings("linear", 0.1, 0.4), {0: 0.1, 9: 1, 60: 1, 80: 0.5, 99: 0.025}),
        (ScheduleSettings("cosine", 0.2, 1.0, 0.1), {9: 0.5, 20: 1, 60: 0.55, 100: 0.1}),
        (ScheduleSettings("inverse_sqrt", 0.04), {1: 0.5, 3: 1, 15: 0.5, 99: 0.2}),
        (ScheduleSettings("constant", 0.0), {0: 1, 99: 1}),
    ],
)
def test_schedules(settings, rates):
    schedule = make_schedule(settings, peak=2.0, steps=100)
    assert {step: float(schedule(jnp.int32(step))) / 2 for step in rates} == pytest.approx(rates)
    assert make_schedule(settings, peak=2.0, steps=1)(0) == 2.0


def test_gathering_the_weights_once_gives_the_losses_of_one_device():
    trainer = make_trainer((2, 4, 1), 1)
    trainer.plan = replace(trainer.plan, gathers_once=True)
    state, history = run(trainer)
    np.testing.assert_allclose(history, on_one_device("adamw"), rtol=1e-4)
    kernel = state.params["stack"]["layers"]["mlp"]["up"]["kernel"]
    assert kernel.addressable_shards[0].data.size == kernel.size // 4


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((1, 1, 1), "cudnn_packed"), ((2, 2, 2), "cudnn_packed"), ((2, 2, 2), "cudnn")],
)
def test_the_whole_step_lowers_for_a_gpu_with_cudnn(shape, kernel, pretend_cudnn):
    trainer = make_trainer(shape, 2, platform="gpu", precision="bfloat16", attention=kernel)
    with jax.set_mesh(trainer.mesh):
        traced = trainer.step.trace(trainer.shapes, place_batch(uneven_batch(), trainer.mesh))
        assert "SoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "shape", [pytest.param((8, 1, 1), marks=pytest.mark.slow), (1, 8, 1), (4, 1, 1)]
)
def test_devices_exchange_nothing_for_each_chunk_of_the_loss_or_each_micro_batch(shape):
    """Only on four devices are there two micro-batches. With fsdp, each must gather the weights."""
    trainer = make_trainer(shape, 2, loss_chunk=4)
    with jax.set_mesh(trainer.mesh):
        lowered = trainer.step.lower(trainer.shapes, place_batch(uneven_batch(), trainer.mesh))
    text = lowered.compile({"xla_backend_optimization_level": 0}).as_text()
    exchanges = re.findall(r" all-(?:reduce|gather)\(.*", text)
    assert exchanges
    assert not [line for line in exchanges if "while/body" in line]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"), [("xlnet-tiny", {"memory": 16}), ("electra-tiny", {"model.dropout": 0.1})]
)
def test_devices_that_accumulate_apart_keep_each_rows_memory_and_chance(
    name, changes, train, tmp_path, metrics_of
):
    options = {"steps": 4, "batch_size": 16, "optimizer.name": "adamw", **changes}
    scores = []
    for size in (1, 2):
        compute = {"micro_batch": size, "precision": "float32"}
        last = train(tmp_path / str(size), name, compute=compute, **options)
        scores.append([last["valid_loss"], *(e["loss"] for e in metrics_of(tmp_path / str(size)))])
    np.testing.assert_allclose(*scores, rtol=1e-4)
