"""Static word vectors as a model: a table, and no layers."""

from dataclasses import dataclass
from typing import Annotated, Any

import flax.linen as nn
import jax.numpy as jnp
from annotated_types import Gt, Le
from jax import Array

from pretrain.models.axes import look_up
from pretrain.models.compute import Compute
from pretrain.models.stack import StackConfig


@dataclass(frozen=True, kw_only=True)
class VectorsConfig(StackConfig):
    layers: Annotated[int, Le(0)] = 0
    heads: Annotated[int, Gt(0)] = 1


class WordVectors(nn.Module):
    config: VectorsConfig
    vocab_size: int
    compute: Compute = Compute()

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        shape = (self.vocab_size, self.config.width)
        return look_up(self.param("token_table", nn.initializers.normal(0.1), shape), tokens)

    @nn.nowrap
    def initial_params(self, key: Array) -> Any:
        return self.init(key, jnp.zeros((1, 1), jnp.int32))["params"]
