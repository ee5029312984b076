"""How a model is computed. Apart from rounding, none of this changes what it computes."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp

Precision = Literal["float32", "bfloat16"]
Backend = Literal["xla", "cudnn_packed", "cudnn", "splash"]
Remat = Literal["none", "products", "full"]


@dataclass(frozen=True)
class Compute:
    """The defaults are the plain reference, which runs anywhere."""

    platform: str = "cpu"
    precision: Precision = "float32"
    attention: Backend = "xla"
    remat: Remat = "none"
    scan: bool = False
    loss_chunk: int | None = None
    """Positions of each row whose logits exist at one time. None is all of them."""
    document_slots: int = 2
    """Mean documents per row that one call of the `cudnn_packed` kernel holds. At least 2."""

    @property
    def operand_dtype(self) -> jnp.dtype:
        """The type that enters matrix products."""
        return jnp.dtype(self.precision)

    @property
    def activation_dtype(self) -> jnp.dtype:
        """Of their results and of the residual stream. A CPU has no other bfloat16 arithmetic."""
        return jnp.dtype("float32") if self.platform == "cpu" else self.operand_dtype
