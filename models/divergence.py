"""How far a student's predictions and states are from a teacher's."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.models.axes import BATCH, TENSOR, split_over
from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection
from pretrain.models.products import matmul

Speaker = tuple[Array, Projection]
"""States `[batch, length, width]`, and what turns them into logits."""


def divergence(logits: Array, teacher: Array, temperature: float) -> Array:
    """Kullback-Leibler's, of softened logits `[..., classes]`. A single output is a number.

    The square of the temperature keeps the gradient the same size at any (Hinton et al. 2015).
    """
    if logits.shape[-1] == 1:
        return jnp.square(logits - teacher)[..., 0]
    own, theirs = (jax.nn.log_softmax(each / temperature) for each in (logits, teacher))
    return temperature**2 * (jnp.exp(theirs) * (theirs - own)).sum(-1)


def state_distance(states: Array, teacher: Array, segments: Array, compute: Compute) -> Array:
    """`[batch, length]`: one less the cosine of two states, if they have the same width.

    Otherwise it is the mean squared difference in a token's cosines with the others of its text.
    That needs no projection to be learnt and then thrown away.
    """

    def unit(array: Array) -> Array:
        array = array.astype(jnp.float32)
        return array * jax.lax.rsqrt(jnp.square(array).sum(-1, keepdims=True) + 1e-12)

    if states.shape == teacher.shape:
        return 1 - (unit(states) * unit(teacher)).sum(-1)
    own, theirs = (
        matmul(each, each, compute, transpose_right=True, dtype=jnp.float32)
        for each in (unit(states), unit(teacher))
    )
    together = segments[:, :, None] == segments[:, None]
    return jnp.square(own - theirs).mean(-1, where=together)


def taught_entropy(
    student: Speaker,
    teacher: Speaker,
    targets: Array,
    weights: Array,
    share: float,
    temperature: float,
    compute: Compute,
) -> tuple[Array, Array]:
    """The summed loss with a `share` of `divergence` in it, and `[cross-entropy, divergence]`.

    Both losses come from one product for the student's logits, a chunk at a time. Gradients flow
    through the first result alone.
    """
    batch, length = targets.shape
    count = -(-length // (compute.loss_chunk or length))
    # Rows beyond the shorter table only round its size up.
    size = min(len(student[1].table), len(teacher[1].table))

    def in_chunks(array: Array) -> Array:
        padding = [(0, 0), (0, -length % count)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, padding).reshape(batch, count, -1, *array.shape[2:]).swapaxes(0, 1)

    def shared(projection: Projection) -> Projection:
        table, bias = jax.tree.map(lambda array: array[:size], projection)
        return Projection(split_over(table, TENSOR, None), bias)

    hidden, *rest = map(in_chunks, (student[0], teacher[0], targets, weights.astype(jnp.float32)))
    fixed = jax.lax.stop_gradient((shared(teacher[1]), *rest))
    total, parts = _chunked((share, temperature, compute), shared(student[1]), hidden, fixed)
    return total, jax.lax.stop_gradient(parts)


def _softmax(logits: Array) -> tuple[Array, Array]:
    """Of logits whose highest is 0: the probabilities, and the log of what divided them."""
    odds = jnp.exp(logits)
    total = odds.sum(-1, keepdims=True)
    return odds * (1 / total), jnp.log(total)


def _forward(how: Any, projection: Projection, hidden: Array, fixed: Any) -> tuple[Any, Any]:
    """Takes each chunk's gradient while its logits are at hand."""
    (share, temperature, compute), (teacher, *chunks) = how, fixed

    def lowered(logits: Array) -> Array:
        logits = split_over(logits, BATCH, None, TENSOR)
        return logits - logits.max(-1, keepdims=True)

    def add(so_far: Any, chunk: Any) -> tuple[Any, Array]:
        states, theirs, targets, weights = chunk
        targets, weights = targets[..., None], weights[..., None]
        logits, backward = jax.vjp(partial(Projection.logits, compute=compute), projection, states)
        logits, theirs = lowered(logits), lowered(teacher.logits(theirs, compute))
        plain, plain_log = _softmax(logits)
        soft, soft_log = (plain, plain_log) if temperature == 1 else _softmax(logits / temperature)
        wanted, wanted_log = _softmax(theirs / temperature)

        entropy = plain_log - jnp.take_along_axis(logits, targets, -1)
        apart = (wanted * (theirs - logits)).sum(-1, keepdims=True) / temperature
        apart = temperature**2 * (apart + soft_log - wanted_log)
        gradient = (1 - share) * (plain - (jnp.arange(logits.shape[-1]) == targets))
        gradient += share * temperature * (soft - wanted)
        for_projection, for_states = backward(gradient * weights)
        parts = jnp.stack([(entropy * weights).sum(), (apart * weights).sum()])
        return jax.tree.map(jnp.add, so_far, (parts, for_projection)), for_states

    zeros = jnp.zeros(2), jax.tree.map(jnp.zeros_like, projection)
    (parts, for_projection), for_hidden = jax.lax.scan(add, zeros, (hidden, *chunks))
    return ((1 - share) * parts[0] + share * parts[1], parts), (for_projection, for_hidden)


def _backward(how: Any, gradients: Any, out: Any) -> tuple[Any, ...]:
    return *jax.tree.map(lambda each: each * out[0].astype(each.dtype), gradients), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(how: Any, projection: Projection, hidden: Array, fixed: Any) -> tuple[Array, Array]:
    return _forward(how, projection, hidden, fixed)[0]


_chunked.defvjp(_forward, _backward)
