"""Attention on a TPU, by the splash or the flash kernel of Pallas."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.models.mask import Mask

_MASKED_SCORE = -1e30
_MAX_BLOCK_SIZE = 512


def compute_tpu_attention(
    query: Array, key: Array, value: Array, mask: Mask, bias: Array | None, *, interpret: bool
) -> Array:
    """Attention over one device's shard. Both lengths are multiples of 128.

    `query` is `[batch, heads, queries, head_dim]`, and already scaled. `key` and `value` are
    `[batch, key_heads, keys, head_dim]`, where consecutive query heads share a key head. `bias` is
    `[batch or 1, heads, queries, keys]`. The caller must zero the output of a query that sees no
    key, which is finite but meaningless.
    """
    if bias is None and mask.order != "ranks":
        return _compute_splash_attention(query, key, value, mask, interpret)
    return _compute_flash_attention(query, key, value, mask, bias)


def _get_block_size(length: int, max_size: int = _MAX_BLOCK_SIZE) -> int:
    """The largest multiple of 128 up to `max_size` that divides `length`."""
    return next(size for size in range(max_size, 0, -128) if length % size == 0)


def _compute_splash_attention(
    query: Array, key: Array, value: Array, mask: Mask, interpret: bool
) -> Array:
    """Splash skips the blocks outside a causal mask or a window, and takes grouped keys."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    lengths = query.shape[2], key.shape[2]
    static_mask: Any
    if mask.window is None:
        static_mask = (splash.CausalMask if mask.is_causal else splash.FullMask)(lengths)
        query_block, key_block = map(_get_block_size, lengths)
        backward: dict[str, Any] = {"use_fused_bwd_kernel": True}
    else:
        extent = mask.window, 0 if mask.is_causal else mask.window
        static_mask = splash.LocalMask(lengths, extent, offset=(lengths[1] - lengths[0]) // 2)
        # A block that touches the window is computed whole, so a narrow window gets small blocks.
        max_size = 256 if mask.window <= 256 else _MAX_BLOCK_SIZE
        query_block, key_block = (_get_block_size(length, max_size) for length in lengths)
        # The fused backward kernel writes a query gradient for every key block, even if skipped.
        backward = {"block_q_dq": query_block, "block_kv_dq": key_block}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([static_mask] * query.shape[1]),
        block_sizes=splash.BlockSizes(
            block_q=query_block,
            block_kv=key_block,
            block_q_dkv=query_block,
            block_kv_dkv=key_block,
            **backward,
        ),
        interpret=interpret,
    )
    segment_ids = splash.SegmentIds(mask.query_segments, mask.key_segments)
    return jax.vmap(kernel)(query, key, value, segment_ids)


def _compute_flash_attention(
    query: Array, key: Array, value: Array, mask: Mask, bias: Array | None
) -> Array:
    """Flash takes a bias, but requires every operand to have the query's batch size and heads.

    So it is called for one head of one row, under `vmap`. Pallas turns each `vmap` into an axis of
    the kernel's grid and reads an unmapped operand in place: a shared bias or key is never
    broadcast, and is saved for the backward pass at its own size.
    """
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    key_head_count, key_length = key.shape[1:3]
    query_block, key_block = _get_block_size(query.shape[2]), _get_block_size(key_length)
    # The query gradient's kernel takes a float32 operand `[queries, block_k_major_dq]` per head.
    dq_key_block = _get_block_size(key_length, 256)
    block_sizes = flash.BlockSizes(
        block_b=1,
        block_q=query_block,
        block_k_major=key_block,
        block_k=key_block,
        block_q_major_dkv=query_block,
        block_q_dkv=query_block,
        block_k_major_dkv=key_block,
        block_k_dkv=key_block,
        block_q_dq=query_block,
        block_k_major_dq=dq_key_block,
        block_k_dq=dq_key_block,
    )

    def attend_one_head(query: Array, key: Array, value: Array, bias: Array, ids: Any) -> Array:
        operands = (array[None, None] for array in (query, key, value, bias))
        return flash.flash_attention(
            *operands, segment_ids=ids, causal=mask.is_causal, block_sizes=block_sizes
        )[0, 0]

    def group_heads(array: Array) -> Array:
        return array.reshape(len(array), key_head_count, -1, *array.shape[2:])

    bias = _add_mask_to_bias(bias, mask, query.dtype)
    row_axis, head_axis = (0 if size > 1 else None for size in bias.shape[:2])
    bias = bias[:, 0] if head_axis is None else group_heads(bias)
    bias = bias[0] if row_axis is None else bias
    over_group = jax.vmap(attend_one_head, (0, None, None, head_axis, None))
    over_key_heads = jax.vmap(over_group, (0, 0, 0, head_axis, None))
    over_rows = jax.vmap(over_key_heads, (0, 0, 0, row_axis, 0))
    segment_ids = flash.SegmentIds(mask.query_segments[:, None], mask.key_segments[:, None])
    return over_rows(group_heads(query), key, value, bias, segment_ids).reshape(query.shape)


def _add_mask_to_bias(bias: Array | None, mask: Mask, dtype: jnp.dtype) -> Array:
    """Add what flash cannot express with segment ids and a causal flag: ranks and a window."""
    if mask.order != "ranks":
        if bias is not None and mask.window is None:
            return bias
        # Only the window remains, which is the same in every row.
        mask = jax.tree.map(lambda array: jnp.zeros_like(array[:1]), mask)
    penalty = jnp.where(mask.visible(), 0, _MASKED_SCORE)
    # Unlike a selection, a sum saves nothing for the backward pass.
    return penalty.astype(dtype) if bias is None else bias + penalty.astype(bias.dtype)
