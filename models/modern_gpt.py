"""Today's decoder, which is transformers' Qwen3: rotary positions, QK-norm and a gated MLP."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import numpy as np
from annotated_types import Gt
from jax import Array

from pretrain.errors import UserError
from pretrain.models.axes import look_up
from pretrain.models.cross_entropy import Projection
from pretrain.models.gpt import CausalModel
from pretrain.models.layers import ACTIVATIONS, MLP, Context
from pretrain.models.mask import Mask
from pretrain.models.neighbours import WIDEST, turned_to_neighbours
from pretrain.models.norms import RMSNorm
from pretrain.models.rotary import RotaryAttention, Rotation, check_head_width, turns
from pretrain.models.stack import PRE_NORM, Block, Stack, StackConfig


@dataclass(frozen=True, kw_only=True)
class ModernConfig(StackConfig):
    inner_width: Annotated[int, Gt(0)] | None = None
    """Size of the MLP. By default about 8/3 of the width, for the weights of an ungated one."""
    rotary_base: Annotated[float, Gt(1)] = 10_000.0
    """Roughly how many positions the slowest rotation takes to turn by a radian."""
    tied: bool = False
    """Whether the table of tokens also serves as the output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads > 0:
            check_head_width(self.head_width)

    @property
    def mlp_width(self) -> int:
        return self.inner_width or 128 * max(1, round(self.width * 8 / 3 / 128))


@dataclass(frozen=True, kw_only=True)
class ModernGPTConfig(ModernConfig):
    head_size: Annotated[int, Gt(0)] | None = None
    """Width of each head. By default the width over the heads."""
    key_heads: Annotated[int, Gt(0)] | None = None
    """Heads of keys and values, if the queries' heads share them."""
    activation: Literal["silu", "relu2"] = "silu"
    """Of the MLP's gate."""
    epsilon: Annotated[float, Gt(0)] = 1e-6
    """Added to the mean square in each norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key_heads and self.heads % self.key_heads:
            raise UserError(f"{self.heads} heads cannot share {self.key_heads} heads of keys.")

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size if self.head_size else self.width


SIZES = {
    "tiny": ModernGPTConfig(layers=2, width=128, heads=2),
    "mini": ModernGPTConfig(layers=4, width=256, heads=4),
    "small": ModernGPTConfig(layers=12, width=768, heads=6),
    "medium": ModernGPTConfig(layers=24, width=1024, heads=8),
    "large": ModernGPTConfig(layers=36, width=1280, heads=10),
    "xl": ModernGPTConfig(layers=48, width=1536, heads=12),
}
# Each branch starts by adding nothing, and from a reading of its input that is of a size to learn.
READING = nn.initializers.variance_scaling(0.5, "fan_in", "normal")
ZEROS = nn.initializers.zeros


class ModernGPT(CausalModel):
    def setup(self) -> None:
        config: ModernGPTConfig = self.config
        shared = (READING, ZEROS, self.compute, False)
        shape, norm = (self.vocab_size, config.width), partial(RMSNorm, config.epsilon)
        spread = 0.02 if config.tied else 1.0
        self.token_table = self.param("token_table", nn.initializers.normal(spread), shape)
        if not config.tied:
            self.output_table = self.param("output_table", ZEROS, shape)
        fields = (config.heads, config.head_width, config.attention_dropout, *shared)
        block = partial(
            Block,
            attention=partial(RotaryAttention, *fields, key_heads=config.key_heads, norm=norm),
            mlp=partial(MLP, config.mlp_width, ACTIVATIONS[config.activation], *shared, gated=True),
            norm=norm,
            residual=PRE_NORM,
            dropout=config.dropout,
        )
        self.stack = Stack(block, config.layers, self.compute)
        self.final_norm = norm()

    def embedded(self, tokens: Array, positions: Array, mask: Mask) -> tuple[Array, Context]:
        sizes, whole = (self.config.head_width, self.config.rotary_base), mask.is_causal
        rotation = (
            Rotation.along(tokens.shape[1], *sizes) if whole else Rotation.at(positions, *sizes)
        )
        return look_up(self.token_table, tokens), Context(mask, positions=rotation)

    @nn.nowrap
    def initial_params(self, key: Array) -> Any:
        params, config = super().initial_params(key), self.config
        if config.width <= WIDEST and config.key_heads in (None, config.heads):
            if not config.tied:
                params["output_table"] = 0.16 * config.width**-0.5 * params["token_table"]
            params["token_table"] = turned_to_neighbours(
                params["token_table"],
                params["stack"]["layers"]["attention"],
                -1 - np.arange(config.heads),
                turns(config.head_width, config.rotary_base),
                jax.random.fold_in(key, 1),
            )
        return params

    def projection(self) -> Projection:
        return Projection(self.token_table if self.config.tied else self.output_table)
