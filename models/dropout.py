"""Dropout with one key for each row, so that no split of a batch changes what is dropped."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def fold_keys(keys: Array | None, number: int | Array) -> Array | None:
    """Keys `[batch]` for one more use. None, which means no dropout, stays None."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def dropout(values: Array, rate: float, keys: Array | None, places: Array | None = None) -> Array:
    """Drops from `values [batch, ...]` if there are `keys [batch]`.

    States from `places [batch, count]` of longer rows lose what they would have lost there.
    """
    if keys is None or rate == 0:
        return values
    numbers = jnp.arange(math.prod(values.shape[1:]), dtype=jnp.uint32).reshape(values.shape[1:])
    if places is not None:
        numbers = numbers[0] + values.shape[2] * places[..., None].astype(jnp.uint32)
    bits = jax.vmap(_bits, (0, None if places is None else 0))(keys, numbers)
    return jnp.where(bits >= np.uint32(rate * 2**32), values / (1 - rate), 0)


def _bits(key: Array, numbers: Array) -> Array:
    """A keyed hash of each. JAX's own generator would take a quarter of a step on a CPU."""
    first, second = jax.random.key_data(key)[:2]
    bits = numbers + first
    for shift, odd, added in ((16, 0x9E3779B1, second), (15, 0x85EBCA6B, 0), (13, 0xC2B2AE35, 0)):
        bits = (bits ^ (bits >> shift)) * np.uint32(odd) + added
    return bits
