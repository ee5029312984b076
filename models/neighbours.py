"""First weights with which each head already looks at one of a token's neighbours.

From small random weights, attention is even, and for millions of tokens a masked model learns only
how frequent each token is. Here a head's keys start as its queries turned by a whole number of
places. Only values change, and not the architecture.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

WIDEST = 256
"""Wider models start as their papers have it. These weights have not been tried on them."""

_TABLE_GAIN = 10  # Or Adam's first steps would wash the waves out.
_WAVE_HEIGHT, _QUERY_GAIN, _VALUE_GAIN = 0.5, 1.5, 0.7
_PERIOD = 64  # Columns after which the frequencies repeat, so any width has all of them.
_SHARED, _PEAK, _OUTPUT_GAIN = 0.5, 6.0, 0.25


def facing_neighbours(params: dict[str, Any], heads: int, std: float) -> dict[str, Any]:
    """Changes a BERT's `params`, drawn with the deviation `std`. Its positions become waves."""
    embeddings, encoder = params["embeddings"], params["encoder"]
    places, columns = jnp.indices(embeddings["position_table"].shape)
    waves = jnp.sin(places * _frequency(columns) + columns % 2 * jnp.pi / 2)
    embeddings["position_table"] = _WAVE_HEIGHT * waves
    embeddings["token_table"] *= _TABLE_GAIN
    if "token_head" in params:
        params["token_head"]["norm"]["scale"] /= _TABLE_GAIN
    if "widen" in encoder:
        rows, columns = jnp.indices(shape := encoder["widen"]["kernel"].shape)
        encoder["widen"]["kernel"] = (rows == columns % shape[0]).astype(jnp.float32)

    attention = encoder["stack"]["layers"]["attention"]
    width = attention["query"]["kernel"].shape[1]
    for name, gain in {"query": _QUERY_GAIN, "value": _VALUE_GAIN, "output": _VALUE_GAIN}.items():
        attention[name]["kernel"] *= gain / (std * width**0.5)
    query, (rows, columns) = attention["query"]["kernel"], jnp.indices((width, width))
    offset = to_both_sides(columns // (width // heads))
    angle = _frequency(rows) * offset * (-1) ** rows
    partners = query[:, jnp.minimum(jnp.arange(width) ^ 1, width - 1)]
    attention["key"]["kernel"] = jnp.cos(angle) * query + jnp.sin(angle) * partners
    return params


def to_both_sides(head: Any) -> Any:
    """1, -1, 2, -2, ..."""
    return (1 + head // 2) * (-1) ** head


def turned_to_neighbours(
    table: Array, attention: dict[str, Any], offsets: np.ndarray, turns: np.ndarray, key: Array
) -> Array:
    """Changes a stack's rotary `attention`, and returns the table of tokens to go with it.

    A head looks `offsets [heads]` places on, and its pairs of columns turn by `turns` a place.
    There are no biases, so all tokens share a part of their vectors, which serves as one.
    """
    shared = (-1.0) ** np.arange(width := table.shape[1])
    reader = shared / width * np.hypot(1, _SHARED) / _SHARED
    # The faster a pair turns, the better it tells near places apart.
    sizes = np.sqrt(turns / turns.sum() * _PEAK * (2 * len(turns)) ** 0.5)
    for name, places in {"query": 0 * offsets, "key": offsets}.items():
        turned = sizes * np.exp(-1j * places[:, None] * turns)
        bias = np.concatenate([turned.real, turned.imag], 1).ravel()
        attention[name]["kernel"] += np.outer(reader, bias).astype("float32")
    shape = attention["output"]["kernel"].shape
    attention["output"]["kernel"] = _OUTPUT_GAIN * shape[1] ** -0.5 * jax.random.normal(key, shape)
    return table + _SHARED * table.std() * shared.astype("float32")


def _frequency(column: Array) -> Array:
    """From 2 down to 0.2 radians a place. A sine and its cosine lie side by side."""
    return 2 * 0.1 ** (column % _PERIOD // 2 * 2 / _PERIOD)
