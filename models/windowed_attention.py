"""Sliding-window attention as many short rows, so that any kernel skips what is outside it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.models.mask import Mask

_MIN_BLOCK_SIZE = 64


def _get_block_size(window: int) -> int:
    return max(2 * window, _MIN_BLOCK_SIZE)


def should_attend_in_blocks(mask: Mask) -> bool:
    """Whether `attend_in_blocks` takes `mask`, and at least halves the scores to compute."""
    if mask.window is None or mask.order != "none":
        return False
    return mask.key_segments.shape[1] >= 4 * _get_block_size(mask.window)


def attend_in_blocks(
    kernel: Callable[[Array, Array, Array, Mask], Array],
    query: Array,
    key: Array,
    value: Array,
    mask: Mask,
) -> Array:
    """Apply `kernel` to blocks of queries, each with its own keys and half a block on each side.

    Arrays are `[batch, heads, length, head_dim]`, and `mask` is bidirectional with a window.
    """
    assert mask.window is not None
    batch, length = mask.key_segments.shape
    block_size = _get_block_size(mask.window)
    block_count = -(-length // block_size)

    def split(array: Array, halo: int, fill: int = 0) -> Array:
        """`[batch, length, ...]` to `[batch * block_count, block_size + 2 * halo, ...]`."""
        padding = [(0, 0), (halo, halo + -length % block_size)] + [(0, 0)] * (array.ndim - 2)
        blocks = jnp.pad(array, padding, constant_values=fill)
        blocks = blocks.reshape(batch, -1, block_size, *array.shape[2:])
        if halo:
            blocks = jnp.concatenate([blocks[:, :-1], blocks[:, 1:]], 2)
        return jax.lax.collapse(blocks, 0, 2)

    def split_heads(array: Array, halo: int) -> Array:
        return split(array.swapaxes(1, 2), halo).swapaxes(1, 2)

    halo = block_size // 2
    block_mask = Mask.across(split(mask.query_segments, 0, -1), split(mask.key_segments, halo, -1))
    operands = split_heads(query, 0), split_heads(key, halo), split_heads(value, halo)
    output = kernel(*operands, block_mask.replace(window=mask.window)).swapaxes(1, 2)
    output = output.reshape(batch, block_count * block_size, *output.shape[2:])
    return output[:, :length].swapaxes(1, 2)
