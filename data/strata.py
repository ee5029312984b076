"""Shuffled batches of items that all pack into the same few shapes, with little padding.

Items are sorted by length into as many strata as a batch has items, and each batch draws one from
every stratum. So batches are fair samples of nearly equal size, and one packing serves them all.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pretrain.data.items import Item, Row, RowShape, best_fit, power_of_two, rounded_up

_WORTH_COMPILING = 40_000  # Tokens that a further shape must save in an epoch.
_ATTENTION = 1 / 800  # What each position of a row adds to the cost of its tokens.


class Layout(NamedTuple):
    """How to pack a batch whose items are at most `longest`."""

    longest: int
    rows: list[list[int]]
    """Of strata."""
    length: int

    @property
    def cost(self) -> float:
        return len(self.rows) * self.length * (1 + _ATTENTION * self.length)


class Strata:
    """A batch depends on its number and the seed. Each epoch has every item once."""

    def __init__(
        self, items: Sequence[Item], batch_size: int, *, seed: int, multiple: int, limit: int
    ) -> None:
        """Rows are no longer than `limit`, and below that their length is a `multiple`."""
        self.items, self.seed, self._multiple, self._limit = items, seed, multiple, limit
        self.batches = -(-len(items) // batch_size)
        """In an epoch."""
        self._lengths = np.array([item.length for item in items])
        # Ties are broken by chance, so that a file's order decides nothing.
        chance = np.random.default_rng(seed).permutation(len(items))
        targets = np.array([item.target_length for item in items])
        order = np.lexsort((chance, -targets, -self._lengths))
        self._strata = np.pad(order, (0, -len(order) % self.batches), constant_values=-1)
        self._strata = self._strata.reshape(-1, self.batches)
        self._epoch = lru_cache(2)(self._shuffled)
        self.layouts = self._choose_layouts()
        """The longest first."""
        firsts = range(self.batches if items[0].target else 0)
        usual = max((_target_length(self._rows(number)[1]) for number in firsts), default=0)
        self._target_length = rounded_up(usual + usual // 16, multiple)

    @property
    def largest(self) -> tuple[int, int]:
        """The rows of the batch with the longest items, and their length."""
        return len(self.layouts[0].rows), self.layouts[0].length

    def batch(self, number: int) -> list[Row]:
        layout, rows = self._rows(number)
        times = power_of_two(-(-_target_length(rows) // max(self._target_length, 1)))
        slots = max(map(len, layout.rows))
        shape = RowShape(layout.length, slots, times * self._target_length, self.items[0])
        return [Row(items, shape) for items in rows]

    def _rows(self, number: int) -> tuple[Layout, list[list[Item]]]:
        epoch, place = divmod(number, self.batches)
        drawn = self._epoch(epoch)[:, place]
        layout = [each for each in self.layouts if each.longest >= self._lengths[drawn[0]]][-1]
        return layout, [[self.items[n] for n in drawn[row] if n >= 0] for row in layout.rows]

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch]).permuted(self._strata, axis=1)

    def _choose_layouts(self) -> list[Layout]:
        """Only the first stratum has a long tail, and most batches need no room for all of it."""
        top = self._lengths[self._strata[0]]
        chosen = [self._layout(int(top[0]))]
        for halvings in itertools.count(1):
            if not (fitting := top[top <= top[0] >> halvings]).size:
                break
            layout = self._layout(int(fitting[0]))
            if len(fitting) * (chosen[-1].cost - layout.cost) > _WORTH_COMPILING:
                chosen.append(layout)
        return chosen

    def _layout(self, longest: int) -> Layout:
        sizes = np.minimum(self._lengths[self._strata[:, 0]], longest).tolist()
        shortest = rounded_up(longest, self._multiple)
        lengths = {min(n, self._limit) for n in range(shortest, 2 * shortest + 64, self._multiple)}
        options = (Layout(longest, best_fit(sizes, n, len(sizes)), n) for n in sorted(lengths))
        return min(options, key=lambda layout: layout.cost)


def _target_length(rows: list[list[Item]]) -> int:
    return max(sum(item.target_length for item in row) for row in rows)
