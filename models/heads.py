"""What turns a backbone's states into a task's outputs."""

from typing import Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from pretrain.models.bert import INIT
from pretrain.models.compute import Compute
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.layers import ACTIVATIONS, Dense
from pretrain.models.norms import LayerNorm

Pooling = Literal["first", "last", "mean"]
Pooler = Literal["tanh", "relu", "gelu", "normed", "none"]
EPSILON = 1e-5


class Encoded(NamedTuple):
    """What a head is given. A row holds several sequences, one in each of its slots."""

    states: Array
    """`[rows, length, width]`."""
    members: Array
    """`[rows, slots, length]`: whether a token belongs to a slot's sequence."""
    dropout_keys: Array | None
    """`[rows]` in training, and otherwise None."""

    def weights(self, pooling: Pooling) -> Array:
        """`[rows, slots, length]`: each token's share in its sequence's summary."""
        count, seen = self.members.sum(-1, keepdims=True), self.members.cumsum(-1)
        if pooling == "mean":
            return self.members / jnp.maximum(count, 1)
        return (self.members & (seen == (1 if pooling == "first" else count))).astype("float32")

    def pooled(self, pooling: Pooling) -> Array:
        """`[rows, slots, width]`."""
        return jnp.matmul(self.weights(pooling), self.states, precision="highest")


class NormedPooler(nn.Module):
    """ModernBERT's, ahead of each of its outputs."""

    compute: Compute = Compute()

    @nn.compact
    def __call__(self, hidden: Array) -> Array:
        init = nn.initializers.lecun_normal()
        hidden = Dense(hidden.shape[-1], init, self.compute, has_bias=False, name="dense")(hidden)
        norm = LayerNorm(EPSILON, has_bias=False, name="norm")
        return norm(ACTIVATIONS["gelu"](hidden).astype("float32"))


class Head(nn.Module):
    """`[rows, slots, outputs]`, or without `pooling`, `[rows, length, outputs]`."""

    outputs: int
    pooling: Pooling | None
    pooler: Pooler = "none"
    """The activation of a dense layer ahead of the output."""
    dropout: float = 0.0
    has_bias: bool = True

    @nn.compact
    def __call__(self, encoded: Encoded) -> Array:
        hidden = encoded.pooled(self.pooling) if self.pooling else encoded.states
        if self.pooler == "normed":
            hidden = NormedPooler(name="pooler")(hidden)
        elif self.pooler != "none":
            pooler = Dense(hidden.shape[-1], INIT, Compute(), name="pooler")
            hidden = ACTIVATIONS[self.pooler](pooler(hidden))
        hidden = dropout(hidden, self.dropout, fold_keys(encoded.dropout_keys, 0))
        return Dense(self.outputs, INIT, Compute(), self.has_bias, name="output")(hidden)
