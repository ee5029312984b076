"""Attention by cuDNN, through JAX's private interface to it.

The public `jax.nn.dot_product_attention` has no packed layout. Arrays here are `[batch, length,
heads, head_dim]`, as cuDNN reads them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

from pretrain.models.mask import Mask

# JAX adds each row's start to its offsets, drops negative ones, and multiplies the rest by
# `heads * head_dim`, a multiple of 8. This term keeps them positive and then overflows to 0.
_OFFSET_BASE = 2**29


def compute_cudnn_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Mask,
    bias: Array | None,
    *,
    scale: float,
    document_slots: int | None,
) -> Array:
    """Attention over one device's shard of `[batch, heads, length, head_dim]` arrays.

    With `document_slots`, self-attention uses the packed layout, which skips the blocks between
    documents. That layout has no bias gradient and no ranks, so everything else gets a dense
    `[batch, 1, queries, keys]` mask.
    """
    query, key, value = (array.swapaxes(1, 2) for array in (query, key, value))
    if document_slots and mask.is_self_attention and mask.window is None and bias is None:
        slot_count = len(query) * document_slots
        boundaries = _find_boundaries(mask.query_segments, slot_count)
        mask_type = MaskType.PADDING_CAUSAL if mask.is_causal else MaskType.PADDING
        kernel = partial(_attend_page, scale, mask_type, slot_count)
        output = _attend_packed(kernel, slot_count, boundaries, (query, key, value))
    else:
        output = _attend_dense(query, key, value, mask, bias, scale)
    return output.swapaxes(1, 2)


def _attend_dense(
    query: Array, key: Array, value: Array, mask: Mask, bias: Array | None, scale: float
) -> Array:
    """JAX passes the mask and the bias to cuDNN as one array, their broadcast sum."""

    def attend(query: Array, key: Array, value: Array, bias: Array | None) -> Array:
        bias = None if bias is None else bias.astype(query.dtype)
        mask_type = MaskType.CAUSAL if mask.is_causal else MaskType.NO_MASK
        return dot_product_attention(
            query, key, value, bias, mask.visible(), scale=scale, mask_type=mask_type
        )

    if bias is None or len(bias) < len(query):
        # That sum is larger than its terms, so only the kernel's results are saved.
        attend = jax.checkpoint(attend, policy=_is_attention_kernel, prevent_cse=False)
    return attend(query, key, value, bias)


def _is_attention_kernel(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name.startswith("dot_product_attention")


def _find_boundaries(segments: Array, slot_count: int) -> Array:
    """Return the flat index at which each document starts, followed by `segments.size` repeated.

    A document is a run of equal `segments [batch, length]` within a row.
    """
    starts = (segments != jnp.roll(segments, 1, 1)).at[:, 0].set(True)
    size = segments.size + slot_count + 1
    return jnp.flatnonzero(starts, size=size, fill_value=segments.size).astype(jnp.int32)


_Operands = tuple[Array, Array, Array]
"""Query, key and value."""
_Kernel = Callable[[Array, _Operands, Any], Array]


def _attend_page(
    scale: float,
    mask_type: MaskType,
    slot_count: int,
    boundaries: Array,
    operands: _Operands,
    first_document: Any,
) -> Array:
    """Attend within `slot_count` documents. The outputs of other tokens are left unwritten.

    JAX gives each row its own slots. These offsets let all rows share them.
    """
    batch, length = operands[0].shape[:2]
    offsets = jax.lax.dynamic_slice_in_dim(boundaries, first_document, slot_count + 1)
    lengths = jnp.diff(offsets).reshape(batch, -1)
    offsets = jnp.pad(offsets, (0, batch - 1), mode="edge").reshape(batch, -1)
    offsets += _OFFSET_BASE - length * jnp.arange(batch, dtype=jnp.int32)[:, None]
    return dot_product_attention(
        *operands,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=scale,
        mask_type=mask_type,
    )


def _add_later_pages(
    slot_count: int, boundaries: Array, results: Any, compute_page: Callable[[Array], Any]
) -> Any:
    """Complete the first page's `results`, a tree of `[batch, length, heads, head_dim]` arrays.

    The slot count is static, so documents beyond it take further calls. Usually there are none.
    """
    token_count = boundaries[-1]

    def add_page(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        first_document, results = carry

        def overwrite(old: Array, new: Array) -> Array:
            indices = jnp.arange(old.shape[0] * old.shape[1]).reshape(*old.shape[:2], 1, 1)
            return jnp.where(indices >= boundaries[first_document], new, old)

        results = jax.tree.map(overwrite, results, compute_page(first_document))
        return first_document + slot_count, results

    carry = jnp.int32(slot_count), results
    return jax.lax.while_loop(lambda carry: boundaries[carry[0]] < token_count, add_page, carry)[1]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend_packed(
    kernel: _Kernel, slot_count: int, boundaries: Array, operands: _Operands
) -> Array:
    compute_page = partial(kernel, boundaries, operands)
    return _add_later_pages(slot_count, boundaries, compute_page(0), compute_page)


def _forward(
    kernel: _Kernel, slot_count: int, boundaries: Array, operands: _Operands
) -> tuple[Array, Any]:
    first_page, backward = jax.vjp(lambda operands: kernel(boundaries, operands, 0), operands)
    compute_page = partial(kernel, boundaries, operands)
    output = _add_later_pages(slot_count, boundaries, first_page, compute_page)
    # The complete output holds the first page's, so only one of the two has to be saved.
    backward = jax.tree.map(lambda saved: output if saved is first_page else saved, backward)
    return output, (boundaries, operands, backward)


def _backward(kernel: _Kernel, slot_count: int, saved: Any, cotangent: Array) -> tuple[None, Any]:
    boundaries, operands, first_backward = saved

    def compute_page(first_document: Array) -> _Operands:
        _, backward = jax.vjp(lambda each: kernel(boundaries, each, first_document), operands)
        return backward(cotangent)[0]

    first_page = first_backward(cotangent)[0]
    return None, _add_later_pages(slot_count, boundaries, first_page, compute_page)


_attend_packed.defvjp(_forward, _backward)
