"""Replay: a fixed share of each batch comes from earlier data, so that less of it is forgotten."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array

from pretrain.data.batches import interleaved, read_sources, whole_shares
from pretrain.data.items import Item, Row, RowShape
from pretrain.data.strata import Strata
from pretrain.errors import UserError
from pretrain.training.task import Batch, HostBatch, Params, Text, Totals, Wrapper


@dataclass(frozen=True)
class Replayed(Wrapper):
    """An objective whose rows are, at even intervals, those of an earlier text.

    The other rows are those of a run without replay, in the same order.
    """

    earlier: Text
    rate: float

    def sums(self, params: Params, batch: Batch, keys: Array | None) -> Totals:
        return self.task.sums(params, batch, keys)

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        shares = whole_shares([self.rate, round(1 - self.rate, 12)])

        def read_windows(numbers: Sequence[int]) -> np.ndarray:
            locations = [interleaved(number, shares) for number in numbers]
            return read_sources([self.earlier.read_windows, text.read_windows], locations)

        return self.task.read(text._replace(read_windows=read_windows), numbers)


class Rehearsal:
    """Batches of labelled items with earlier ones among them. An epoch is one of the new items."""

    def __init__(
        self, items: list[Item], earlier: list[Item], batch_size: int, rate: float, **options: int
    ) -> None:
        if not 0 < (count := round(rate * batch_size)) < batch_size:
            raise UserError(
                f"--replay-rate {rate:g} is {count} of the {batch_size} examples in a batch."
                " Change it, or raise --batch-size."
            )
        new = Strata(items, batch_size - count, **options)
        # A small set has smaller batches, so that all of its batches are alike.
        count = max(round(len(items) / new.batches * count / (batch_size - count)), 1)
        rounded = itertools.islice(itertools.cycle(earlier), count * -(-len(earlier) // count))
        self._parts, self.batches = (new, Strata(list(rounded), count, **options)), new.batches

    @property
    def largest(self) -> tuple[int, int]:
        """The most rows in a batch, and the longest."""
        rows, lengths = zip(*(part.largest for part in self._parts), strict=True)
        return sum(rows), max(lengths)

    def batch(self, number: int) -> list[Row]:
        rows = [row for part in self._parts for row in part.batch(number)]
        first, last = rows[0].shape, rows[-1].shape
        length, slots, target_length = map(max, first[:3], last[:3])
        shape = RowShape(length, slots, target_length, first.like)
        return [Row(row.items, shape) for row in rows]


def rows_in_an_epoch(new_rows: int, rate: float) -> int:
    return math.ceil(new_rows / (1 - rate))
