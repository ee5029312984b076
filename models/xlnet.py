"""XLNet: two streams, relative positions and segments, and Transformer-XL's memory."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain.models.attention import may_skip_queries
from pretrain.models.axes import BATCH, look_up, split_over
from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.layers import ACTIVATIONS, MLP, Attention, Context
from pretrain.models.mask import Mask
from pretrain.models.norms import LayerNorm
from pretrain.models.products import matmul
from pretrain.models.stack import POST_NORM, Block, EncoderConfig, Stack

EPSILON = 1e-12
_INIT = nn.initializers.normal(0.02)


@dataclass(frozen=True, kw_only=True)
class XLNetConfig(EncoderConfig):
    pass


SIZES = {
    "tiny": XLNetConfig(2, 128, 2),
    "mini": XLNetConfig(4, 256, 4),
    "base": XLNetConfig(12, 768, 12),
    "large": XLNetConfig(24, 1024, 16),
}


class Inputs(NamedTuple):
    """The first four are `[batch, length]`. Tokens stay in place; ranks are their order."""

    tokens: Array
    types: Array
    segments: Array
    ranks: Array
    places: Array
    """`[batch, targets]`: where the query stream predicts."""


class Memory(NamedTuple):
    states: Array
    """`[layers, batch, slots, width]`: what entered each layer for the text before this one."""
    segments: Array
    """`[batch, slots]`."""


class Relations(NamedTuple):
    encodings: Array
    """`[1, keys + length, width]`, from the distance farthest back to that farthest ahead."""
    places: Array
    other_type: Array
    """`[batch, 1, queries, keys]`."""


class TwoStreamAttention(Attention):
    """The query stream is further rows of queries, over the keys of the content stream."""

    remembered: int = 0
    """How many of a text's first tokens enter the memory."""

    @nn.compact
    def __call__(
        self, hidden: Array, context: Context, memory: Any, dropout_keys: Array | None
    ) -> tuple[Array, Any]:
        encodings, places, other_type = context.positions
        length = hidden.shape[1] - places.shape[1]
        content = hidden[:, :length]
        if memory is not None:
            content = jnp.concatenate([memory.astype(content.dtype), content], axis=1)
            remembered = content[:, self.remembered :][:, : memory.shape[1]]
            memory = jax.lax.stop_gradient(remembered.astype(memory.dtype))
        drops = self.dropout > 0 and dropout_keys is not None
        if context.places is not None and may_skip_queries(self.compute, drops):
            # Those are the query stream's places.
            hidden, other_type = hidden[:, length:], other_type[:, :, length:]
            context = context._replace(mask=context.mask.of_queries(context.places), places=None)
        query = self.project("query", hidden)

        def query_for(name: str) -> Array:
            shift = self.param(f"{name}_shift", _INIT, (self.heads, self.head_width))
            return query + shift[:, None].astype(query.dtype)

        # All rows share the distances, so each head takes one product.
        asking = jax.lax.collapse(query_for("position").swapaxes(0, 1), 1, 3)
        scale = self.head_width**-0.5
        distances = self.project("position", encodings)[0] * scale
        by_distance = matmul(asking, distances, self.compute, transpose_right=True)
        by_distance = by_distance.reshape(self.heads, *hidden.shape[:2], -1)
        bias = by_key(by_distance, places, length, self.compute.platform).swapaxes(0, 1)

        # Only the difference between the two kinds of pair survives the softmax.
        same, other = self.param("type_keys", _INIT, (2, self.heads, self.head_width))
        difference = (scale * (other - same))[:, None].astype(query.dtype)
        bias += other_type * (query_for("type") * difference).sum(-1, keepdims=True)

        key, value = self.project("key", content), self.project("value", content)
        context = context._replace(bias=bias)
        return self.mix(hidden, query_for("content"), key, value, context, dropout_keys), memory


def by_key(by_distance: Array, places: Array, length: int, platform: str = "cpu") -> Array:
    """`[heads, batch, queries, keys + length]` to `[heads, batch, queries, keys]`.

    The query at place i finds its keys from column `length - 1 - i` on. The queries are both
    streams, or the query stream alone.
    """
    heads, batch, queries, columns = by_distance.shape
    if queries == places.shape[1]:
        return _shifted(length, by_distance, places)
    if platform != "tpu":
        content = jnp.broadcast_to(jnp.arange(length), (batch, length))
        return _shifted(length, by_distance, jnp.concatenate([content, places], 1))
    # A TPU is slow to gather. The content stream's are the same numbers in rows one shorter.
    flat = by_distance[:, :, :length].reshape(heads, batch, -1)[..., length - 1 : -1]
    content = flat.reshape(heads, batch, length, columns - 1)[..., : columns - length]
    return jnp.concatenate([content, _shifted(length, by_distance[:, :, length:], places)], 2)


def _windows(scores: Array, starts: Array, size: int) -> Array:
    window = partial(jax.lax.dynamic_slice_in_dim, slice_size=size, axis=-1)
    return jax.vmap(jax.vmap(window, (1, 0), 1), (1, 0), 1)(scores, starts)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _shifted(length: int, by_distance: Array, places: Array) -> Array:
    return _windows(by_distance, length - 1 - places, by_distance.shape[-1] - length)


def _shifted_back(length: int, places: Array, out: Array) -> tuple[Array, None]:
    """Windows again, where autodiff would scatter."""
    padded = jnp.pad(out, [(0, 0)] * 3 + [(length - 1, length)])
    return _windows(padded, places, out.shape[-1] + length), None


_shifted.defvjp(lambda *given: (_shifted(*given), given[-1]), _shifted_back)


class XLNet(nn.Module):
    config: XLNetConfig
    vocab_size: int
    remembered: int = 0
    compute: Compute = Compute()

    def setup(self) -> None:
        config, shared = self.config, (_INIT, _INIT, self.compute)
        self.token_table = self.param("token_table", _INIT, (self.vocab_size, config.width))
        self.token_bias = self.param("token_bias", nn.initializers.zeros, (self.vocab_size,))
        self.query_start = self.param("query_start", _INIT, (config.width,))
        heads = (config.heads, config.head_width, config.attention_dropout)
        block = partial(
            Block,
            attention=partial(
                TwoStreamAttention, *heads, *shared, False, remembered=self.remembered
            ),
            mlp=partial(MLP, config.mlp_width, ACTIVATIONS["gelu"], *shared),
            norm=partial(LayerNorm, EPSILON),
            residual=POST_NORM,
            dropout=config.dropout,
        )
        self.stack = Stack(block, config.layers, self.compute)

    def __call__(
        self,
        inputs: Inputs,
        memory: Memory | None = None,
        dropout_keys: Array | None = None,
        with_content: bool = True,
    ) -> tuple[Array, Array, Array | None]:
        """The content stream or none of it, the query stream, and the next memory's states."""
        tokens, types, segments, ranks, places = inputs
        length, slots = tokens.shape[1], memory.segments.shape[1] if memory else 0
        target_count = places.shape[1]
        if target_count and self.compute.attention == "cudnn":
            # cuDNN needs an even number of queries. Otherwise each layer would pad its own.
            places = jnp.pad(places, ((0, 0), (0, (length + target_count) % 2)))

        def of_queries(array: Array, change: int = 0) -> Array:
            return jnp.concatenate([array, jnp.take_along_axis(array, places, 1) + change], 1)

        def of_keys(array: Array) -> Array:
            return jnp.pad(array, ((0, 0), (slots, 0)))

        # A target's content sees itself. Its query, one rank lower, does not.
        key_segments = jnp.concatenate([memory.segments, segments], 1) if memory else segments
        mask = Mask(of_queries(segments), key_segments, of_queries(ranks, -1), of_keys(ranks))
        other_type = of_queries(types)[:, None, :, None] != of_keys(types)[:, None, None, :]
        relations = Relations(_encodings(slots, length, self.config.width), places, other_type)

        queries = jnp.broadcast_to(self.query_start, (*places.shape, self.config.width))
        hidden = jnp.concatenate([look_up(self.token_table, tokens), queries], axis=1)
        hidden = split_over(hidden, BATCH, None, None)
        hidden = dropout(hidden, self.config.dropout, fold_keys(dropout_keys, 0))
        context, states = Context(mask, positions=relations), memory.states if memory else None
        if not with_content:
            stream = jnp.broadcast_to(length + jnp.arange(places.shape[1]), places.shape)
            context, length = context._replace(places=stream), 0
        hidden, states = self.stack(hidden, context, states, fold_keys(dropout_keys, 1))
        hidden = dropout(hidden, self.config.dropout, fold_keys(dropout_keys, 2))
        return hidden[:, :length], hidden[:, length : length + target_count], states

    def projection(self) -> Projection:
        return Projection(self.token_table, self.token_bias)

    def logits(self, hidden: Array) -> Array:
        return self.projection().logits(hidden, self.compute)

    @nn.nowrap
    def initial_params(self, key: Array) -> Any:
        return self.init(key, Inputs(*jnp.zeros((5, 1, 1), jnp.int32)))["params"]


def _encodings(slots: int, length: int, width: int) -> Array:
    """All the sines of each distance, then all the cosines."""
    distances = np.arange(slots + length - 1, -length - 1, -1)
    angles = distances[:, None] * 10000.0 ** -(np.arange(0, width, 2) / width)
    return jnp.asarray(np.concatenate([np.sin(angles), np.cos(angles)], -1)[None], jnp.float32)
