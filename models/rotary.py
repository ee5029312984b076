"""Attention that tells positions by turning each query and key through an angle."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain.errors import UserError
from pretrain.models.compute import Compute
from pretrain.models.layers import Attention, Context, fan_out
from pretrain.models.products import matmul
from pretrain.models.stack import Part


def turns(head_width: int, base: float) -> np.ndarray:
    """The angle from one place to the next, for each pair of a head's columns."""
    return (base ** -(np.arange(0, head_width, 2) / head_width)).astype("float32")


class Rotation(NamedTuple):
    """`[batch or 1, 1, length, head width]`. Column `i` pairs with the one half a head on."""

    cos: Any
    sin: Any

    @classmethod
    def at(cls, positions: Any, head_width: int, base: float) -> "Rotation":
        numbers = np if isinstance(positions, np.ndarray) else jnp
        angles = numbers.atleast_2d(positions).astype("float32")[:, None, :, None]
        angles = angles * np.tile(turns(head_width, base), 2)
        return cls(numbers.cos(angles), numbers.sin(angles))

    @classmethod
    def along(cls, length: int, head_width: int, base: float) -> "Rotation":
        """For whole rows. Scores depend only on distances, so a text may start anywhere in one.

        These are constants. The compiler would work out traced ones again for every use.
        """
        return cls.at(np.arange(length), head_width, base)

    def __call__(self, heads: Array, compute: Compute) -> Array:
        """Rotate `heads [batch, heads, length, head_dim]`, and keep their dtype."""
        half = heads.shape[-1] // 2
        if compute.platform == "gpu":
            swapped = heads.reshape(*heads.shape[:-1], 2, half)[..., ::-1, :].reshape(heads.shape)
            swapped *= np.repeat([-1, 1], half).astype(heads.dtype)
        else:
            # CPUs and TPUs are slow to move columns, so a matmul swaps the halves and negates one.
            quarter_turn = np.kron([[0, 1], [-1, 0]], np.eye(half)).astype("float32")
            swapped = matmul(heads, jnp.asarray(quarter_turn), compute)
        return (heads * self.cos + swapped * self.sin).astype(heads.dtype)


def check_head_width(width: int) -> None:
    if width % 2:
        raise UserError(f"Rotary positions need heads of an even width, not {width}.")


class RotaryAttention(Attention):
    """The context's `positions` are a `Rotation`."""

    key_heads: int | None = None
    """If fewer than `heads`, each key and value serves several neighbouring queries."""
    norm: Part | None = None
    """For each head's query and key, which keeps the scores from growing."""

    @nn.nowrap
    def heads_of(self, hidden: Array, context: Context) -> tuple[Any, ...]:
        def project_and_rotate(name: str, inputs: Array, heads: int) -> Array:
            result = self.project(name, inputs, heads=heads)
            if self.norm:
                result = self.norm(name=f"{name}_norm")(result)
            return context.positions(result, self.compute)

        shared, (query, key, value) = self.key_heads or self.heads, fan_out(hidden, 3)
        key, value = (
            project_and_rotate("key", key, shared),
            self.project("value", value, heads=shared),
        )
        return project_and_rotate("query", query, self.heads), key, value
