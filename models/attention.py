"""The one attention function, and its plain back end."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.models.compute import Compute
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.fused_attention import fused_attention, repeat_heads
from pretrain.models.mask import Mask
from pretrain.models.products import matmul
from pretrain.models.windowed_attention import attend_in_blocks, should_attend_in_blocks

_SMALLEST_BAND = 128
_MOST_BANDS = 4


def attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Mask,
    compute: Compute,
    bias: Array | None = None,
    dropout_rate: float = 0.0,
    dropout_keys: Array | None = None,
    places: Array | None = None,
    scale: float = 1.0,
) -> Array:
    """`softmax(scale * query key^T + bias) value` over what the mask shows.

    Arrays are `[batch, heads, length, head width]`, where keys and values may have fewer heads,
    each shared by neighbouring query heads. The bias is `[batch or 1, heads, queries, keys]`. A
    query that sees nothing gives zeros. With `places [batch, count]`, the result has only those
    queries.
    """
    drops = dropout_rate > 0 and dropout_keys is not None
    if places is not None and mask.window is None and may_skip_queries(compute, drops):
        bias = None if bias is None else _queries_at(bias, places)
        query, mask = _queries_at(query, places), mask.of_queries(places)
        return attend(query, key, value, mask, compute, bias, scale=scale)
    if (
        bias is None
        and not drops
        and should_attend_in_blocks(mask)
        and compute.attention != "splash"
    ):
        kernel = partial(attend, compute=compute, scale=scale)
        output = attend_in_blocks(kernel, query, key, value, mask)
    elif compute.attention == "xla" or drops:
        key, value = (repeat_heads(array, query.shape[1]) for array in (key, value))
        output = _plain(query * scale, key, value, mask, compute, bias, dropout_rate, dropout_keys)
    else:
        output = fused_attention(query, key, value, mask, bias, scale, compute)
    if not mask.is_self_attention:
        # An empty softmax is even over all keys, and would show XLNet's query its own answer.
        output = jnp.where(mask.visible().any(-1, keepdims=True), output, 0)
    return output if places is None else _queries_at(output, places)


def may_skip_queries(compute: Compute, drops: bool) -> bool:
    """Fused kernels want whole rows, and dropout's masks are drawn for them."""
    return compute.attention == "xla" and not drops


def _queries_at(array: Array, places: Array) -> Array:
    return jnp.take_along_axis(array, places[:, None, :, None], 2)


def _plain(
    query: Array,
    key: Array,
    value: Array,
    mask: Mask,
    compute: Compute,
    bias: Array | None,
    dropout_rate: float,
    dropout_keys: Array | None,
) -> Array:
    """A causal mask is worked in bands of queries, each over only the keys up to its end."""
    length = query.shape[2]
    band = max(_SMALLEST_BAND, -(-length // _MOST_BANDS)) if mask.is_causal else length
    outputs = []
    for start in range(0, length, band):
        queries = slice(start, start + band)
        keys = slice(start + band if mask.is_causal else None)
        scores = matmul(
            query[:, :, queries], key[:, :, keys], compute, transpose_right=True, dtype=jnp.float32
        )
        if bias is not None:
            scores += bias[:, :, queries, keys]
        weights = _softmax(scores, mask.visible(queries, keys))
        weights = dropout(weights, dropout_rate, fold_keys(dropout_keys, start))
        outputs.append(matmul(weights.astype(compute.activation_dtype), value[:, :, keys], compute))
    return jnp.concatenate(outputs, axis=2)


@jax.custom_vjp
def _softmax(scores: Array, visible: Array) -> Array:
    """Its gradient needs only its result, and no second pass over the mask."""
    scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights * (1 / weights.sum(-1, keepdims=True))


def _softmax_forward(scores: Array, visible: Array) -> tuple[Array, Array]:
    weights = _softmax(scores, visible)
    return weights, weights


def _softmax_backward(weights: Array, out: Array) -> tuple[Array, None]:
    return weights * (out - (weights * out).sum(-1, keepdims=True)), None


_softmax.defvjp(_softmax_forward, _softmax_backward)
