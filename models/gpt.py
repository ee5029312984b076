"""GPT-1 and GPT-2: a config, its sizes and its wiring."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from pretrain.models.axes import BATCH, look_up, split_over
from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.layers import MLP, Attention, Cache, Context
from pretrain.models.mask import Mask
from pretrain.models.norms import LayerNorm
from pretrain.models.stack import POST_NORM, PRE_NORM, Block, Stack, StackConfig, check_length


@dataclass(frozen=True, kw_only=True)
class GPTConfig(StackConfig):
    norm: Literal["pre", "post"] = "pre"
    """GPT-2 has a norm before each branch and at the end; GPT-1 has one after each branch."""


SIZES = {
    "tiny": GPTConfig(layers=2, width=128, heads=2),
    "mini": GPTConfig(layers=4, width=256, heads=4),
    "small": GPTConfig(layers=12, width=768, heads=12),
    "medium": GPTConfig(layers=24, width=1024, heads=16),
    "large": GPTConfig(layers=36, width=1280, heads=20),
    "xl": GPTConfig(layers=48, width=1600, heads=25),
}
EPSILON = 1e-5
_STD = 0.02


class CausalModel(nn.Module):
    """What any decoder does with the `stack` and the `final_norm` that its `setup` makes."""

    config: Any
    vocab_size: int
    max_length: int
    compute: Compute = Compute()

    def __call__(
        self,
        tokens: Array,
        positions: Array | None = None,
        mask: Mask | None = None,
        caches: list[Cache] | None = None,
        dropout_keys: Array | None = None,
    ) -> tuple[Array, Any]:
        """Turns `tokens [batch, length]` into hidden states `[batch, length, width]`.

        By default each row is one text. With `caches`, the mask's keys are their slots, and they
        come back extended.
        """
        check_length(tokens, self.max_length)
        positions = jnp.arange(tokens.shape[1]) if positions is None else positions
        mask = Mask.causal(jnp.ones_like(tokens)) if mask is None else mask
        hidden, context = self.embedded(tokens, positions, mask)
        hidden = split_over(hidden, BATCH, None, None)
        hidden = dropout(hidden, self.config.dropout, fold_keys(dropout_keys, 0))
        hidden, caches = self.stack(hidden, context, caches, fold_keys(dropout_keys, 1))
        return self.final_norm(hidden), caches

    def embedded(self, tokens: Array, positions: Array, mask: Mask) -> tuple[Array, Context]:
        raise NotImplementedError

    def projection(self) -> Projection:
        raise NotImplementedError

    def logits(self, hidden: Array) -> Array:
        return self.projection().logits(hidden, self.compute)

    @nn.nowrap
    def initial_params(self, key: Array) -> Any:
        return self.init(key, jnp.zeros((1, 1), jnp.int32))["params"]

    @nn.nowrap
    def empty_caches(self, batch: int, slots: int) -> list[Cache]:
        shape = (batch, self.config.heads, slots, self.config.head_width)
        return [Cache.empty(shape, self.compute)] * self.config.layers


class GPT(CausalModel):
    def setup(self) -> None:
        config, compute = self.config, self.compute
        pre_norm = config.norm == "pre"
        # GPT-2 starts its branches smaller, so that their sum does not grow with the depth.
        output_std = _STD * (2 * config.layers) ** -0.5 if pre_norm else _STD
        normal = nn.initializers.normal
        shared = (normal(_STD), normal(output_std), compute)

        self.token_table = self.param("token_table", normal(_STD), (self.vocab_size, config.width))
        self.position_table = self.param(
            "position_table", normal(0.01 if pre_norm else _STD), (self.max_length, config.width)
        )
        block = partial(
            Block,
            attention=partial(
                Attention, config.heads, config.head_width, config.attention_dropout, *shared
            ),
            mlp=partial(MLP, 4 * config.width, partial(nn.gelu, approximate=True), *shared),
            norm=partial(LayerNorm, EPSILON),
            residual=PRE_NORM if pre_norm else POST_NORM,
            dropout=config.dropout,
        )
        self.stack = Stack(block, config.layers, compute)
        self.final_norm = LayerNorm(EPSILON) if pre_norm else lambda hidden: hidden

    def embedded(self, tokens: Array, positions: Array, mask: Mask) -> tuple[Array, Context]:
        hidden = look_up(self.token_table, tokens) + look_up(self.position_table, positions)
        return hidden, Context(mask)

    def projection(self) -> Projection:
        """The table of tokens also serves as the output."""
        return Projection(self.token_table)
