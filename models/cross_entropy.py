"""The loss of a vocabulary projection, without ever holding all of its logits."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.models.axes import BATCH, TENSOR, batch_shards, current_mesh, split_over
from pretrain.models.compute import Compute
from pretrain.models.products import matmul

_TILE = 128


class Projection(NamedTuple):
    """From hidden states to a vocabulary: `table [vocabulary, width]`, `bias [vocabulary]`."""

    table: Array
    bias: Array | None = None

    def logits(self, hidden: Array, compute: Compute) -> Array:
        logits = matmul(hidden, self.table, compute, transpose_right=True, dtype=jnp.float32)
        return logits if self.bias is None else logits + self.bias


class _Chunk(NamedTuple):
    hidden: Array
    targets: Array
    weights: Array
    chance: Array | None


class Scored(NamedTuple):
    total: Array
    """The weighted sum of the losses. Gradients flow through this alone."""
    losses: Array
    """`[batch, length]`."""
    correct: Array
    """`[batch, length]`: whether no token was likelier than the target."""
    samples: Array | None = None
    """`[batch, length]`."""


def cross_entropy(
    hidden: Array,
    projection: Projection,
    targets: Array,
    weights: Array,
    compute: Compute,
    chance: Array | None = None,
) -> Scored:
    """Scores `hidden [batch, length, width]`; `targets` and `weights` are `[batch, length]`.

    Given `chance [batch, length, 2]`, uniform in [0, 1), it also draws a token at each place.
    """
    # Matrix units, and a tensor axis, want a round size; GPT-2's 50,257 is not one.
    (table, bias), hidden = projection, hidden.astype(jnp.float32)
    if compute.activation_dtype != jnp.float32:
        # The softmax ignores a common offset, but rounding does not: GPT-2's logits reach 326,
        # where bfloat16 has a spacing of 2.
        table -= jax.lax.stop_gradient(table.mean(0))
    # Sampling sums whole tiles, so no tile may straddle two shards of the tensor axis.
    mesh = current_mesh() if chance is not None else None
    if extra := -len(table) % (_TILE * (mesh.shape[TENSOR] if mesh else 1)):
        bias = jnp.zeros(len(table)) if bias is None else bias
        bias = jnp.pad(bias, (0, extra), constant_values=-jnp.inf)
        table = jnp.pad(split_over(table, TENSOR, None), ((0, extra), (0, 0)))

    # Chunks run along the length, since the batch is already split over devices.
    batch, length = targets.shape
    count = -(-length // (compute.loss_chunk or length))

    def in_chunks(array: Array) -> Array:
        padding = [(0, 0), (0, -length % count)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, padding).reshape(batch, count, -1, *array.shape[2:]).swapaxes(0, 1)

    chunks = jax.tree.map(in_chunks, _Chunk(hidden, targets, weights.astype(jnp.float32), chance))
    gathered = Projection(split_over(table, TENSOR, None), bias)
    score = partial(_chunked, compute, gathered)
    if (shards := batch_shards()) == 1 or batch % shards:
        total, each = score(chunks)
    else:
        # Each shard of the batch adds up its own gradient of the table. So devices exchange it
        # once, and not for every chunk.
        apart = jax.tree.map(lambda x: x.reshape(count, shards, -1, *x.shape[2:]), chunks)
        total, each = jax.vmap(score, 1, (0, 1), spmd_axis_name=BATCH)(apart)
    joined = [
        array.reshape(count, batch, -1).swapaxes(0, 1) for array in jax.lax.stop_gradient(each)
    ]
    return Scored(total.sum(), *(array.reshape(batch, -1)[:, :length] for array in joined))


def _chunk_loss(
    compute: Compute, dtype: jnp.dtype, projection: Projection, chunk: _Chunk, total: Projection
) -> tuple[list[Array], Projection, Array]:
    """Return a chunk's per-token results, `total` plus its gradient, and its states' gradient.

    The logits, of `dtype`, are read twice: for their maximum and for their exponentials. Their
    gradient, `weights * (exponentials / normalizer - one_hot(targets))`, is never materialized:
    the per-token factor scales the small operand of each matmul, and the target's row is
    subtracted separately.
    """
    (table, bias), (hidden, targets, weights, uniforms) = projection, chunk
    project = partial(matmul, compute=compute, transpose_right=True, dtype=dtype)
    logits, backward = jax.vjp(project, hidden, table)
    logits = split_over(logits, TENSOR)

    def add_bias(values: Array, indices: Any = slice(None)) -> Array:
        return values.astype(jnp.float32) + (0 if bias is None else bias[indices])

    maximum = add_bias(logits).max(-1, keepdims=True)
    target_logits = jnp.take_along_axis(logits, targets[..., None], -1)
    margin = maximum - add_bias(target_logits, targets[..., None])
    exponentials = jnp.exp(add_bias(logits) - maximum)
    tiles = exponentials.reshape(*targets.shape, -1, _TILE)
    partial_sums = exponentials if uniforms is None else tiles.sum(-1)
    normalizer = partial_sums.sum(-1, keepdims=True)
    results = [(jnp.log(normalizer) + margin)[..., 0], margin[..., 0] == 0]
    exponentials = split_over(exponentials.astype(dtype), TENSOR)
    if uniforms is not None:
        # First a tile, then a token in it: a running sum over the whole vocabulary is slow.
        tile = _drawn(partial_sums, uniforms[..., 0])
        within = jnp.take_along_axis(exponentials.reshape(tiles.shape), tile[..., None, None], -2)
        results.append(
            tile * _TILE + _drawn(within[..., 0, :].astype(jnp.float32), uniforms[..., 1])
        )

    # The target's term is rounded as the matmul's operand is, so they cancel when the loss is 0.
    factor = weights[..., None] / normalizer
    target_rows = _round_operand(table[targets], compute)
    hidden_gradient = factor * (backward(exponentials)[0] - normalizer * target_rows)
    scaled = _round_operand(factor * hidden, compute)
    table_total = total.table + jax.vjp(project, scaled, table)[1](exponentials)[1]
    table_total = table_total.at[targets].add(-normalizer * scaled)
    if total.bias is None:
        return results, Projection(table_total), hidden_gradient
    bias_total = total.bias + (factor * exponentials).sum((0, 1))
    return results, Projection(table_total, bias_total.at[targets].add(-weights)), hidden_gradient


def _round_operand(values: Array, compute: Compute) -> Array:
    """Round float32 `values` to the matmuls' precision. XLA would drop a pair of casts."""
    info = jnp.finfo(compute.operand_dtype)
    return jax.lax.reduce_precision(values, info.nexp, info.nmant)


def _drawn(odds: Array, chance: Array) -> Array:
    """The first place whose running sum reaches a point, and never one that has no odds."""
    sums = jnp.where(odds > 0, odds.cumsum(-1), -1)
    return (sums >= chance[..., None] * sums.max(-1, keepdims=True)).argmax(-1)


def _forward(
    compute: Compute, projection: Projection, chunks: _Chunk, dtype: jnp.dtype | None = None
) -> tuple[Any, Any]:
    """Takes each chunk's gradient while its logits are at hand, so none is computed twice."""
    logit_dtype = dtype or compute.activation_dtype
    table = projection.table.astype(compute.activation_dtype)  # Once, and not for every chunk.

    def add(total: Projection, chunk: _Chunk) -> tuple[Projection, Any]:
        rounded = projection._replace(table=table.astype(jnp.float32))
        results, total, gradient = _chunk_loss(compute, logit_dtype, rounded, chunk, total)
        return total, (results, gradient)

    zeros = jax.tree.map(jnp.zeros_like, projection)
    projection_gradient, (each, hidden_gradient) = jax.lax.scan(add, zeros, chunks)
    return ((each[0] * chunks.weights).sum(), each), (projection_gradient, hidden_gradient)


def _backward(compute: Compute, gradients: Any, out: Any) -> tuple[Any, ...]:
    projection, hidden = jax.tree.map(lambda each: each * out[0].astype(each.dtype), gradients)
    return projection, _Chunk(hidden, None, None, None)  # type: ignore[arg-type]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(compute: Compute, projection: Projection, chunks: _Chunk) -> tuple[Array, list[Array]]:
    # Evaluation has float32 logits. The compiler removes the gradients, which nothing reads here.
    return _forward(compute, projection, chunks, jnp.dtype("float32"))[0]


_chunked.defvjp(_forward, _backward)
