"""An LSTM over packed rows. Its state starts afresh with each segment."""

from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from pretrain.models.axes import BATCH, split_over
from pretrain.models.compute import Compute
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.layers import Dense
from pretrain.models.products import matmul

_INIT = nn.initializers.lecun_normal()


class LSTM(nn.Module):
    """Gates are in the order input, candidate, forget, output, and 1 is added to the third."""

    cells: int
    compute: Compute = Compute()
    reverse: bool = False
    projection: int | None = None
    """The width of its output, which is also what it feeds back. By default that of the cells."""
    clip: float | None = None
    """Bounds the cells and the projection."""

    @nn.compact
    def __call__(self, inputs: Array, segments: Array) -> Array:
        """`[batch, length, width]` to `[batch, length, projection or cells]`."""
        gates = Dense(4 * self.cells, _INIT, self.compute, name="input")(inputs)
        shape = (self.projection or self.cells, 4 * self.cells)
        kernels = [self.param("recurrent_kernel", _INIT, shape)]
        if self.projection:
            kernels.append(self.param("projection_kernel", _INIT, (self.cells, self.projection)))
        # On a CPU, a product this small gains less from bfloat16 than the rounding costs.
        within = Compute() if self.compute.platform == "cpu" else self.compute
        kernels = [split_over(kernel.astype(jnp.float32), None, None) for kernel in kernels]
        goes_on = segments == jnp.roll(segments, -1 if self.reverse else 1, axis=1)
        outputs = _recur(
            _Kind(self.reverse, self.clip, within, self.compute),
            kernels,
            gates.astype(jnp.float32).swapaxes(0, 1),
            goes_on.T[..., None].astype(jnp.float32),
        )
        return split_over(outputs.swapaxes(0, 1), BATCH, None, None)


class BiLSTM(nn.Module):
    """A task's own encoder, over fixed features. Each layer reads both directions of the last."""

    cells: int
    layers: int
    dropout: float
    compute: Compute = Compute()

    @nn.compact
    def __call__(self, hidden: Array, segments: Array, dropout_keys: Array | None) -> Array:
        for layer in range(self.layers):
            hidden = dropout(hidden, self.dropout, fold_keys(dropout_keys, layer))
            ahead = LSTM(self.cells, self.compute, name=f"forward_{layer}")
            back = LSTM(self.cells, self.compute, reverse=True, name=f"backward_{layer}")
            hidden = jnp.concatenate([ahead(hidden, segments), back(hidden, segments)], -1)
        return hidden


class _Kind(NamedTuple):
    reverse: bool
    clip: float | None
    within: Compute
    """Of the products in the loop."""
    around: Compute

    def clipped(self, values: Array) -> Array:
        return jnp.clip(values, -self.clip, self.clip) if self.clip else values

    def passes(self, clipped: Array) -> Any:
        """Whether a gradient passes the clipping that gave these values."""
        return jnp.abs(clipped) < self.clip if self.clip else 1

    def product(self, left: Array, right: Array) -> Array:
        return matmul(left, right, self.within, dtype=jnp.float32)


def _sigmoid(values: Array) -> Array:
    """A CPU's tanh is a short polynomial, where the usual form has an exponential too."""
    return 0.5 + 0.5 * jnp.tanh(0.5 * values)


def _opened(gates: Array) -> tuple[Array, Array, Array, Array]:
    admit, candidate, forget, emit = jnp.split(gates, 4, -1)
    return _sigmoid(admit), jnp.tanh(candidate), _sigmoid(forget + 1), _sigmoid(emit)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(kind: _Kind, kernels: list[Array], gates: Array, goes_on: Array) -> Array:
    """Arrays are `[length, batch, ...]`. `gates` are what the inputs add to the gates."""
    return _forward(kind, kernels, gates, goes_on)[0]


def _forward(kind: _Kind, kernels: list[Array], gates: Array, goes_on: Array) -> tuple[Array, Any]:
    recurrent, *projection = kernels

    def step(state: tuple[Array, Array], now: tuple[Array, Array]) -> Any:
        (output, cell), (gates, goes_on) = state, now
        gates += kind.product(output * goes_on, recurrent)
        admit, candidate, forget, emit = _opened(gates)
        cell = kind.clipped(forget * cell * goes_on + admit * candidate)
        output = emit * jnp.tanh(cell)
        if projection:
            output = kind.clipped(kind.product(output, *projection))
        return (output, cell), (output, cell, gates)

    rows, (width, size) = gates.shape[1], recurrent.shape
    start = jnp.zeros((rows, width)), jnp.zeros((rows, size // 4))
    _, seen = lax.scan(step, start, (gates, goes_on), reverse=kind.reverse)
    return seen[0], (kernels, goes_on, *seen)


def _backward(kind: _Kind, saved: Any, wanted: Array) -> tuple[list[Array], Array, None]:
    """Autodiff would add to each kernel's gradient at every step. Here that is one product."""
    kernels, goes_on, outputs, cells, gates = saved
    recurrent, *projection = (kernel.T for kernel in kernels)

    def before(states: Array) -> Array:
        edges = (-1, 1, 0) if kind.reverse else (1, -1, 0)
        return lax.pad(states, 0.0, (edges, (0, 0, 0), (0, 0, 0))) * goes_on

    def step(later: tuple[Array, Array], now: tuple[Array, ...]) -> Any:
        wanted, output, cell, old_cell, gates, goes_on = now
        admit, candidate, forget, emit = _opened(gates)
        by_inner = by_output = wanted + later[0]
        if projection:
            by_output *= kind.passes(output)
            by_inner = kind.product(by_output, *projection)
        squashed = jnp.tanh(cell)
        by_cell = (later[1] + by_inner * emit * (1 - squashed**2)) * kind.passes(cell)
        parts = [
            by_cell * candidate * admit * (1 - admit),
            by_cell * admit * (1 - candidate**2),
            by_cell * old_cell * forget * (1 - forget),
            by_inner * squashed * emit * (1 - emit),
        ]
        by_gates = jnp.concatenate(parts, -1)
        earlier = kind.product(by_gates, recurrent) * goes_on, by_cell * forget * goes_on
        return earlier, (by_gates, by_output, emit * squashed)

    def summed(inputs: Array, by_result: Array) -> Array:
        inputs, by_result = (x.reshape(-1, x.shape[-1]) for x in (inputs, by_result))
        return matmul(inputs.T, by_result, kind.around, dtype=jnp.float32)

    last = jnp.zeros_like(outputs[0]), jnp.zeros_like(cells[0])
    steps = wanted, outputs, cells, before(cells), gates, goes_on
    _, (by_gates, by_outputs, inner) = lax.scan(step, last, steps, reverse=not kind.reverse)
    by_projection = [summed(inner, by_outputs)] if projection else []
    return [summed(before(outputs), by_gates), *by_projection], by_gates, None


_recur.defvjp(_forward, _backward)
