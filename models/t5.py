"""T5 1.0 and 1.1, and with them Flan-T5."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Gt
from jax import Array

from pretrain.models.axes import BATCH, look_up, split_over
from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.layers import MLP, Attention, Cache, Context, CrossAttention
from pretrain.models.mask import Mask
from pretrain.models.norms import RMSNorm
from pretrain.models.stack import PRE_NORM, Block, Stack, StackConfig

EPSILON, BUCKETS, FARTHEST = 1e-6, 32, 128


@dataclass(frozen=True, kw_only=True)
class T5Config(StackConfig):
    inner_width: Annotated[int, Gt(0)]
    """Size of the MLP."""
    head_size: Annotated[int, Gt(0)] = 64
    """Size of each of T5's heads. Together they need not match the width."""
    gated: bool = True
    """T5 1.1's gated GELU, rather than 1.0's ReLU."""
    tied: bool = False
    """T5 1.0's table of tokens is also its output; 1.1 has a second."""

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size


_first = partial(T5Config, gated=False, tied=True)
SIZES_1_0 = {
    "tiny": _first(2, 128, 2, inner_width=512),
    "mini": _first(4, 256, 4, inner_width=1024),
    "small": _first(6, 512, 8, inner_width=2048),
    "base": _first(12, 768, 12, inner_width=3072),
    "large": _first(24, 1024, 16, inner_width=4096),
    "3b": _first(24, 1024, 32, inner_width=16384, head_size=128),
    "11b": _first(24, 1024, 128, inner_width=65536, head_size=128),
}
SIZES_1_1 = {
    "tiny": T5Config(2, 128, 2, inner_width=320),
    "mini": T5Config(4, 256, 4, inner_width=640),
    "small": T5Config(8, 512, 6, inner_width=1024),
    "base": T5Config(12, 768, 12, inner_width=2048),
    "large": T5Config(24, 1024, 16, inner_width=2816),
    "xl": T5Config(24, 2048, 32, inner_width=5120),
    "xxl": T5Config(24, 4096, 64, inner_width=10240),
}


def bucket(offset: int, *, causal: bool) -> int:
    """Of a key that is `offset` after its query. Near ones have their own; far ones share."""
    count, distance = (BUCKETS, max(-offset, 0)) if causal else (BUCKETS // 2, abs(offset))
    if distance >= (exact := count // 2):
        share = math.log(distance / exact) / math.log(FARTHEST / exact)
        distance = min(count - 1, exact + int(exact * share + 1e-9))
    return distance + count * (offset > 0 and not causal)


def _fan_in(size: int) -> jax.nn.initializers.Initializer:
    return nn.initializers.normal(size**-0.5)


class Half(nn.Module):
    """The encoder or the decoder."""

    config: T5Config
    is_decoder: bool
    compute: Compute

    @nn.compact
    def __call__(
        self, hidden: Array, context: Context, caches: Any, dropout_keys: Array | None
    ) -> tuple[Array, Any]:
        config, compute, init = self.config, self.compute, _fan_in(self.config.width)
        heads = (config.heads, config.head_size, config.attention_dropout)
        query_init = _fan_in(config.width * config.head_size)
        attention = (*heads, init, _fan_in(config.attention_width), compute, False, query_init)
        activation = partial(nn.gelu, approximate=True) if config.gated else nn.relu
        mlp = (config.inner_width, activation, init, _fan_in(config.inner_width), compute)
        block = partial(
            Block,
            attention=partial(Attention, *attention),
            cross_attention=partial(CrossAttention, *attention) if self.is_decoder else None,
            mlp=partial(MLP, *mlp, has_bias=False, gated=config.gated),
            norm=partial(RMSNorm, EPSILON),
            residual=PRE_NORM,
            dropout=config.dropout,
        )

        # One bias serves every layer. A product with one-hot buckets needs no scatter going back.
        queries = jnp.arange(hidden.shape[1]) + (caches[0].used if caches else 0)
        offsets = jnp.arange(context.mask.key_segments.shape[1]) - queries[:, None]
        table = [bucket(n, causal=self.is_decoder) for n in range(-FARTHEST, FARTHEST + 1)]
        buckets = jnp.take(np.array(table), offsets + FARTHEST, mode="clip")
        scores = self.param("bucket_scores", init, (BUCKETS, config.heads))
        chosen = jax.nn.one_hot(buckets, BUCKETS)
        bias = jnp.einsum("qkb,bh->hqk", chosen, scores, precision="highest")[None]
        if compute.platform == "cpu":
            # Its gradient is then summed over the rows once, and not in every layer.
            bias = jnp.broadcast_to(bias, (len(hidden), *bias.shape[1:]))
        context = context._replace(bias=bias)

        hidden = split_over(hidden, BATCH, None, None)
        hidden = dropout(hidden, config.dropout, fold_keys(dropout_keys, 0))
        stack = Stack(block, config.layers, compute, name="stack")
        hidden, caches = stack(hidden, context, caches, fold_keys(dropout_keys, 1))
        hidden = RMSNorm(EPSILON, name="final_norm")(hidden)
        return dropout(hidden, config.dropout, fold_keys(dropout_keys, 2)), caches


class T5(nn.Module):
    config: T5Config
    vocab_size: int
    compute: Compute = Compute()

    def setup(self) -> None:
        shape = (self.vocab_size, self.config.width)
        self.token_table = self.param("token_table", nn.initializers.normal(1.0), shape)
        if not self.config.tied:
            self.output_table = self.param("output_table", _fan_in(self.config.width), shape)
        self.encoder = Half(self.config, False, self.compute)
        self.decoder = Half(self.config, True, self.compute)

    def __call__(self, tokens: Array, segments: Array, dropout_keys: Array | None = None) -> Array:
        """Encodes `tokens [batch, length]`, in which segment 0 is padding."""
        hidden, context = look_up(self.token_table, tokens), Context(Mask.bidirectional(segments))
        return self.encoder(hidden, context, None, fold_keys(dropout_keys, 0))[0]

    def decode(
        self,
        tokens: Array,
        mask: Mask,
        encoded: Array,
        encoded_segments: Array,
        caches: list[Cache] | None = None,
        dropout_keys: Array | None = None,
    ) -> tuple[Array, Any]:
        """States for `projection`. Each segment reads the encoded one of the same number."""
        across = Mask.across(mask.query_segments, encoded_segments)
        source = encoded.astype(self.compute.activation_dtype)  # Once, and not in every layer.
        context = Context(mask, source=source, source_mask=across)
        hidden = look_up(self.token_table, tokens)
        hidden, caches = self.decoder(hidden, context, caches, fold_keys(dropout_keys, 1))
        return hidden * self.config.width**-0.5 if self.config.tied else hidden, caches

    def projection(self) -> Projection:
        return Projection(self.token_table if self.config.tied else self.output_table)

    def logits(self, hidden: Array) -> Array:
        return self.projection().logits(hidden, self.compute)

    @nn.nowrap
    def initial_params(self, key: Array) -> Any:
        one = jnp.ones((1, 1), jnp.int32)

        def use_everything(model: T5) -> None:
            model.decode(one, Mask.causal(one), model(one, one), one)

        return self.init(key, method=use_everything)["params"]

    @nn.nowrap
    def empty_caches(self, batch: int, slots: int) -> list[Cache]:
        shape = (batch, self.config.heads, slots, self.config.head_size)
        return [Cache.empty(shape, self.compute)] * self.config.layers
