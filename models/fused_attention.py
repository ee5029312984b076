"""Pads and shards the operands of a fused attention kernel: cuDNN's, or a TPU's."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.models.axes import BATCH, TENSOR, current_mesh, fitting_spec
from pretrain.models.compute import Compute
from pretrain.models.cudnn_attention import compute_cudnn_attention
from pretrain.models.mask import Mask
from pretrain.models.tpu_attention import compute_tpu_attention


def repeat_heads(array: Array, head_count: int) -> Array:
    """Repeat grouped keys or values `[batch, key_heads, length, head_dim]` to `head_count`."""
    return array if array.shape[1] == head_count else array.repeat(head_count // array.shape[1], 1)


def fused_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Mask,
    bias: Array | None,
    scale: float,
    compute: Compute,
) -> Array:
    """`attend` in one kernel, without dropout."""
    if compute.attention == "splash":
        kernel, tile = partial(compute_tpu_attention, interpret=compute.platform != "tpu"), 128
        query *= scale
    else:
        slots = compute.document_slots if compute.attention == "cudnn_packed" else None
        kernel, tile = partial(compute_cudnn_attention, scale=scale, document_slots=slots), 2

    def pad(array: Array, *axes: int, fill: int = 0) -> Array:
        widths = [(0, -size % tile * (axis in axes)) for axis, size in enumerate(array.shape)]
        return jnp.pad(array, widths, constant_values=fill)

    # The tokens that fill up a tile are a segment of their own.
    _, head_count, length, _ = query.shape
    query, key, value = (pad(x.astype(compute.operand_dtype), 2) for x in (query, key, value))
    mask = jax.tree.map(lambda array: pad(array, 1, fill=-1), mask)
    bias = None if bias is None else pad(bias, 2, 3)
    if mesh := current_mesh():
        # The compiler cannot split a custom kernel, so each device runs it on its own shard.
        if key.shape[1] % mesh.shape[TENSOR]:
            key, value = repeat_heads(key, head_count), repeat_heads(value, head_count)
        get_spec = partial(fitting_spec, (BATCH, TENSOR, None, None), mesh=mesh)
        heads = get_spec(query.shape)
        rows = fitting_spec((BATCH, None), mask.query_segments.shape, mesh)
        specs = (heads, heads, heads, rows, None if bias is None else get_spec(bias.shape))
        kernel = jax.shard_map(kernel, in_specs=specs, out_specs=heads, check_vma=False)
    return kernel(query, key, value, mask, bias)[:, :, :length]
