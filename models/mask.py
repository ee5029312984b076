"""Who sees whom, described by a few integers for each token."""

from functools import partial
from typing import Literal, Self

import jax.numpy as jnp
from flax import struct
from jax import Array


class Mask(struct.PyTreeNode):
    """A query sees a key when their segments match and the key's rank is not above its own.

    Each field is `[batch, queries]` or `[batch, keys]`. Padding is segment 0, which no real token
    sees.
    """

    query_segments: Array
    key_segments: Array
    query_ranks: Array
    key_ranks: Array
    order: Literal["causal", "none", "across", "ranks"] = struct.field(
        pytree_node=False, default="ranks"
    )
    """What a kernel may assume. With "across", all ranks are equal. With "causal" and "none",
    queries and keys are the same tokens, each segment is contiguous, and the ranks are the
    tokens' indices or all equal."""
    window: int | None = struct.field(pytree_node=False, default=None)
    """Largest index distance between a query and a key that it sees. Queries are centered among
    the keys, if those are more."""

    @classmethod
    def causal(cls, segments: Array) -> Self:
        ranks = jnp.broadcast_to(jnp.arange(segments.shape[1]), segments.shape)
        return cls(segments, segments, ranks, ranks, order="causal")

    @classmethod
    def bidirectional(cls, segments: Array, window: int | None = None) -> Self:
        ranks = jnp.zeros_like(segments)
        return cls(segments, segments, ranks, ranks, order="none", window=window)

    @classmethod
    def across(cls, query_segments: Array, key_segments: Array) -> Self:
        """From one text to another, such as a decoder's to its encoder's."""
        ranks = jnp.zeros_like(query_segments), jnp.zeros_like(key_segments)
        return cls(query_segments, key_segments, *ranks, order="across")

    def of_queries(self, places: Array) -> "Mask":
        """For the queries at `places [batch, count]` alone."""
        taken = partial(jnp.take_along_axis, indices=places, axis=1)
        segments, ranks = taken(self.query_segments), taken(self.query_ranks)
        return Mask(segments, self.key_segments, ranks, self.key_ranks)

    @property
    def is_causal(self) -> bool:
        return self.order == "causal"

    @property
    def is_self_attention(self) -> bool:
        return self.order in ("causal", "none")

    def visible(self, queries: slice = slice(None), keys: slice = slice(None)) -> Array:
        """`[batch, 1, queries, keys]`."""
        visible = (
            self.query_segments[:, None, queries, None] == self.key_segments[:, None, None, keys]
        )
        visible &= self.query_ranks[:, None, queries, None] >= self.key_ranks[:, None, None, keys]
        if self.window is None:
            return visible
        query_count, key_count = self.query_segments.shape[1], self.key_segments.shape[1]
        query_indices = jnp.arange(query_count)[queries] + (key_count - query_count) // 2
        return visible & (abs(query_indices[:, None] - jnp.arange(key_count)[keys]) <= self.window)
