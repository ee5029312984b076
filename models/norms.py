"""LayerNorm and RMSNorm, computed in float32 and returned in the dtype of their input."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


class LayerNorm(nn.Module):
    epsilon: float
    has_bias: bool = True

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, inputs.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, scale.shape) if self.has_bias else None
        return normalize(inputs, scale, bias, self.epsilon, True)


class RMSNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, inputs.shape[-1:])
        return normalize(inputs, scale, None, self.epsilon, False)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def normalize(
    inputs: Array, scale: Array, bias: Array | None, epsilon: float, centered: bool
) -> Array:
    """Normalize the last axis. It saves only `inputs`, and autodiff three float32 arrays."""
    values = inputs.astype(jnp.float32)
    if centered:
        values -= _average_rows(values)
    outputs = values * jax.lax.rsqrt(_average_rows(jnp.square(values)) + epsilon) * scale
    return (outputs if bias is None else outputs + bias).astype(inputs.dtype)


def _average_rows(values: Array) -> Array:
    return values.mean(-1, keepdims=True)


_Saved = tuple[Array, Array, Array | None]


def _forward(
    inputs: Array, scale: Array, bias: Array | None, epsilon: float, centered: bool
) -> tuple[Array, _Saved]:
    return normalize(inputs, scale, bias, epsilon, centered), (inputs, scale, bias)


def _backward(epsilon: float, centered: bool, saved: _Saved, cotangent: Array) -> _Saved:
    """Two passes over the rows: one for their statistics, and one for the gradients."""
    inputs, scale, bias = saved
    # Without the barrier, XLA reuses the forward pass's float32 intermediates.
    inputs = jax.lax.optimization_barrier(inputs)
    values, cotangent = inputs.astype(jnp.float32), cotangent.astype(jnp.float32)
    if centered:
        values -= inputs[..., :1]  # A large mean would cancel in the variance below.
    scaled, batch_axes = cotangent * scale, tuple(range(inputs.ndim - 1))
    # No sum depends on another. The barrier keeps them out of the second pass's kernel.
    mean_square, correlation, mean, scaled_mean, bias_gradient = jax.lax.optimization_barrier(
        (
            _average_rows(jnp.square(values)),
            _average_rows(scaled * values),
            *((_average_rows(values), _average_rows(scaled)) if centered else (0.0, 0.0)),
            None if bias is None else cotangent.sum(batch_axes),
        )
    )
    inverse_deviation = jax.lax.rsqrt(jnp.maximum(mean_square - mean**2, 0) + epsilon)
    standardized = (values - mean) * inverse_deviation
    correlation = (correlation - mean * scaled_mean) * inverse_deviation
    gradient = (scaled - scaled_mean - standardized * correlation) * inverse_deviation
    return gradient.astype(inputs.dtype), (cotangent * standardized).sum(batch_axes), bias_gradient


normalize.defvjp(_forward, _backward)
