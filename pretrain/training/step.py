"""The training state, and the jitted functions that make it, advance it and score it."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from pretrain.models.axes import BATCH, split_over
from pretrain.models.stack import unstack_layers
from pretrain.training.frozen import Frozen, joined
from pretrain.training.paths import BLOCK_KERNELS, map_with_path
from pretrain.training.plan import Plan
from pretrain.training.sharding import place, shardings_of, with_shardings
from pretrain.training.task import MEMORY, Batch, Params, Task, Totals

Metrics = dict[str, Any]
"""Numbers by name, and under `totals` the task's sums and counts."""


class State(NamedTuple):
    params: Params
    optimizer: Any
    step: Array
    """Steps taken, skipped ones included."""
    failures: Array
    """How many of the latest steps, in a row, were skipped as not finite."""
    memory: Array | None = None
    frozen: Frozen | None = None
    """The parameters that are not trained, and so are not among `params`."""


class Trainer:
    """Binds a task, an optimizer and a plan. Call its functions under `jax.set_mesh(mesh)`."""

    def __init__(
        self,
        task: Task,
        optimizer: optax.GradientTransformation,
        schedule: optax.Schedule,
        plan: Plan,
        mesh: Any,
        *,
        clip: float,
        seed: int,
        freeze: Callable[[Params], tuple[Params, Frozen | None]] = lambda params: (params, None),
    ) -> None:
        self.freeze = freeze
        self.task, self.optimizer, self.schedule = task, optimizer, schedule
        self.plan, self.mesh, self.clip, self.seed = plan, mesh, clip, seed
        self.shapes: State = with_shardings(jax.eval_shape(self._init), mesh)
        shardings = shardings_of(self.shapes)
        self.init: Callable[[], State] = plan.jit(self._init, out_shardings=shardings)
        self.step = plan.jit(
            self._step,
            in_shardings=(shardings, None),
            out_shardings=(shardings, None),
            donate_argnums=0,
        )

    def state_of(self, params: Params) -> State:
        """The first state, from trained parameters that every host has."""
        shardings = shardings_of(self.shapes)
        build = self.plan.jit(
            self._around, out_shardings=shardings._replace(frozen=None), donate_argnums=0
        )
        return build(jax.tree.map(place, params, shardings.params))

    def _init(self) -> State:
        params, frozen = self.freeze(self.task.init(jax.random.key(self.seed)))
        return self._around(params)._replace(frozen=frozen)

    def _around(self, params: Params) -> State:
        counters = jnp.int32(0), jnp.int32(0)
        optimizer = self.optimizer.init(self.task.active(params))
        return State(params, optimizer, *counters, self.task.initial_memory())

    def _step(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        # A stream of its own, apart from the one that drew the weights.
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), 1), state.step)
        keys = jax.random.split(key, _rows(batch))
        if state.memory is not None:
            batch = {**batch, MEMORY: state.memory}
        active = self.task.active(state.params)
        (loss, sums), gradients = loss_and_gradients(
            self.task, self.plan, active, batch, keys, state.frozen
        )
        if self.mesh.size > 1:
            gradients = jax.lax.with_sharding_constraint(
                gradients, shardings_of(self.shapes.params)
            )

        norm = optax.tree.norm(gradients)
        if self.clip:
            gradients = optax.tree.scale(self.clip / jnp.maximum(norm, self.clip), gradients)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, active)
        rate = self.schedule(state.step)
        params = optax.tree.add_scale(active, rate, updates)

        finite = jnp.isfinite(loss) & jnp.isfinite(norm) & jnp.isfinite(rate)
        params, optimizer = optax.tree.where(finite, (params, optimizer), (active, state.optimizer))
        params = self.task.with_active(state.params, params)
        failures = jnp.where(finite, 0, state.failures + 1)
        metrics = {"loss": loss, "gradient_norm": norm, "learning_rate": rate, "failures": failures}
        memory = None if state.memory is None else jnp.where(finite, sums.pop(MEMORY), 0)
        metrics["totals"] = (sums, self.task.counts(batch))
        return State(params, optimizer, state.step + 1, failures, memory, state.frozen), metrics


def loss_and_gradients(
    task: Task, plan: Plan, params: Params, batch: Batch, keys: Array, frozen: Frozen | None = None
) -> tuple[tuple[Array, Totals], Params]:
    """The global batch's mean loss, its sums and its gradient, one micro-batch at a time."""
    counted = task.counts(batch)
    counts = {name: counted[name] for name in task.term_weights}
    # The largest divisor is applied once to the sum, which saves a pass for each micro-batch.
    common = jnp.maximum(jnp.stack(list(counts.values())).max(), 1)
    scales = {
        name: weight * common / jnp.maximum(counts[name], 1) if len(counts) > 1 else weight
        for name, weight in task.term_weights.items()
    }

    def scaled_loss(trained: Params, frozen: Any, part: Any) -> tuple[Array, Totals]:
        sums = task.sums(joined(trained, frozen), *part)
        return sum((scale * sums[name] for name, scale in scales.items()), jnp.float32(0)), sums

    working, restack = jax.vjp(lambda params: _working_form(params, plan), params)

    def of_part(both: Params, part: tuple[Batch, Array]) -> tuple[Any, Array | None]:
        # Float32 parameters get float32 gradients. Sharded ones are exchanged as they were rounded.
        trained = both[0] if plan.shards_weights else optax.tree.cast(both[0], jnp.float32)
        (loss, sums), gradients = jax.value_and_grad(scaled_loss, has_aux=True)(
            trained, both[1], part
        )
        gradients = optax.tree.cast(gradients, jnp.float32)
        memory = sums.pop(MEMORY, None)
        return (loss, sums, gradients), memory

    both = round_kernels((working, _working_form(frozen, plan)), plan.compute.activation_dtype)
    batch = _surveyed(task, both, batch, keys, plan)
    (loss, sums, gradients), memory = _over_parts(of_part, both, (batch, keys), plan)
    sums |= {} if memory is None else {MEMORY: memory}
    return (loss / common, sums), optax.tree.scale(1 / common, restack(gradients)[0])


def make_scorer(task: Task, plan: Plan) -> Callable[[Params, Batch], tuple[Totals, Totals]]:
    """A jitted function that gives the sums and the counts of a batch, without dropout."""

    def of_part(working: Params, part: tuple[Batch, None]) -> tuple[Totals, None]:
        return task.sums(working, *part), None

    def score(params: Params, batch: Batch) -> tuple[Totals, Totals]:
        working = _working_form(params, plan)
        batch = _surveyed(task, (working, None), batch, None, plan)
        sums, _ = _over_parts(of_part, working, (batch, None), plan)
        return sums, task.counts(batch)

    return plan.jit(score)


def _surveyed(task: Task, both: Params, batch: Batch, keys: Array | None, plan: Plan) -> Batch:
    def each_row(function: Callable[..., Any]) -> Any:
        def of_part(both: Params, part: Any) -> Any:
            return (), function(joined(*both), *part)

        return _over_parts(of_part, both, (batch, keys), plan)[1]

    is_split = plan.parts(_rows(batch), math.prod(batch["tokens"].shape[1:])) > 1
    return task.surveyed(batch, each_row) if is_split else batch


def _working_form(params: Params, plan: Plan) -> Params:
    return params if plan.compute.scan else unstack_layers(params)


def round_kernels(params: Params, dtype: jnp.dtype) -> Params:
    """Cast the blocks' kernels to `dtype` once, so that no micro-batch has to."""
    return map_with_path(
        lambda path, array: array.astype(dtype) if re.search(BLOCK_KERNELS, path) else array,
        params,
    )


def _rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def _over_parts(
    function: Callable[[Params, Any], tuple[Any, Any]], params: Params, batch: Any, plan: Plan
) -> Any:
    """Adds up the first result of each micro-batch, and joins the rows of the second."""
    count = plan.parts(_rows(batch), math.prod(batch[0]["tokens"].shape[1:]))
    if count == 1:
        return function(params, batch)
    if math.prod(plan.mesh_shape) == 1 or plan.shards_weights:
        return _in_turn(partial(function, params), batch, count)

    # Each device has all the weights, so it adds up its own parts and exchanges only the total.
    def on_each_device(params: Params, batch: Any) -> Any:
        total, rows = _in_turn(partial(function, params), batch, count)
        return jax.lax.psum(total, BATCH), rows

    specs = (PartitionSpec(), PartitionSpec(BATCH))
    apart = jax.shard_map(on_each_device, in_specs=specs, out_specs=specs, check_vma=False)
    return apart(params, batch)


def _in_turn(function: Callable[[Any], tuple[Any, Any]], batch: Any, count: int) -> Any:
    def in_parts(array: Array) -> Array:
        # Every part takes rows from every device, so no row has to move.
        parts = array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)
        return split_over(parts, None, BATCH, *[None] * (array.ndim - 1))

    def add(total: Any, part: Any) -> tuple[Any, Any]:
        summed, rows = function(part)
        return optax.tree.add(total, summed), rows

    parts = jax.tree.map(in_parts, batch)
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    shapes, _ = function.eval_shape(jax.tree.map(lambda array: array[0], parts))
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    total, rows = jax.lax.scan(add, zeros, parts)
    return total, jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), rows)
