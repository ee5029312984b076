"""A model's matrices, dense or quantised, in memory that grows with the rows in use."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pretrain.data.subwords import END
from pretrain.fasttext.errors import TooLarge
from pretrain.fasttext.threads import in_order
from pretrain.machine import usable_memory
from pretrain.models.rows import LANES, add, as_table, clear, inner, kernel, new_table, prefetch

CENTROIDS = 256
SHARED_ROWS = 4096
"""Buckets that training never meets keep their random first value. They share this many."""
_AHEAD = 12
_ROWS_TO_A_THREAD = 2**14


def check_memory(rows: int, dim: int, buckets: int, share: float = 1) -> None:
    """Refuses this many stored rows, and a slot for each bucket, before they are allocated."""
    needed, usable = 4 * (rows * (dim + -dim % LANES) + buckets), share * usable_memory()
    if needed > usable:
        raise TooLarge(
            f"The model needs {needed / 1e9:,.1f} GB of memory, and may take {usable / 1e9:,.1f}."
            " It takes less with a lower dim or bucket, or a higher minCount."
        )


def _random_rows(table: np.ndarray, generator: np.random.Generator) -> None:
    for start in range(0, len(table), 1024):
        part = table[start : start + 1024]
        draws = generator.random(part.shape, np.float32)
        draws -= 0.5
        np.multiply(draws, 2 / table.shape[1], out=part)


def fill_randomly(table: np.ndarray, generator: np.random.Generator, threads: int) -> None:
    """With fastText's first weights, which are the same for any number of threads."""
    parts = np.array_split(table, len(table) // _ROWS_TO_A_THREAD + 1)
    jobs = zip(parts, generator.spawn(len(parts)), strict=True)
    list(in_order(lambda job: _random_rows(*job), jobs, threads))


def shared_rows(buckets: int, dim: int) -> np.ndarray:
    """The same for every seed, so that loading a file recognises them."""
    rows = np.empty((min(buckets, SHARED_ROWS), dim), np.float32)
    _random_rows(rows, np.random.default_rng(SHARED_ROWS))
    return rows


def unused_slots(words: int, buckets: int) -> np.ndarray:
    """For a table that has the words' rows and then the shared ones."""
    slots = np.arange(-words, buckets, dtype=np.int32)
    slots[words:] &= SHARED_ROWS - 1
    slots += words
    return slots


class Codes(NamedTuple):
    """Rows cut into blocks, each of which is one of 256 centroids."""

    codes: np.ndarray
    """`[rows, blocks]` bytes."""
    centroids: np.ndarray
    """`[256 * dim]`, block after block."""
    block: int
    """Numbers in a block. The last may have fewer."""
    length_codes: np.ndarray
    lengths: np.ndarray
    """The 256 lengths by which a row can be scaled. These two are empty without `qnorm`."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """Row `i` is row `slots[i]` of what is stored: a padded table, or codes."""

    stored: np.ndarray | Codes
    slots: np.ndarray
    dim: int

    @classmethod
    def of(cls, values: np.ndarray) -> "Matrix":
        return cls(as_table(values), np.arange(len(values), dtype=np.int32), values.shape[1])

    @property
    def quantized(self) -> bool:
        return isinstance(self.stored, Codes)

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def table(self) -> np.ndarray:
        """What is stored, decoded if need be."""
        if not isinstance(self.stored, Codes):
            return self.stored
        table = new_table(len(self.stored.codes), self.dim)
        stream = np.full((len(table), 2), END, np.int32)
        stream[:, 0] = np.arange(len(table))
        _coded_means(stream.ravel(), stream[:, 0].copy(), self.stored, table)
        return table

    def rows(self, chosen: slice | np.ndarray = slice(None)) -> np.ndarray:
        return self.table[self.slots[chosen], : self.dim]

    def blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), SHARED_ROWS):
            yield self.rows(slice(start, start + SHARED_ROWS))

    def fill_means(self, stream: np.ndarray, out: np.ndarray) -> None:
        """Each example's mean row, or zeros if it has no rows."""
        means = _coded_means if isinstance(self.stored, Codes) else _dense_means
        means(stream, self.slots, self.stored, out)

    def means(self, stream: np.ndarray) -> np.ndarray:
        out = new_table(int(np.count_nonzero(stream == END)), self.dim)
        self.fill_means(stream, out)
        return np.ascontiguousarray(out[:, : self.dim])


@inner
def _divide(out: np.ndarray, example: int, count: int) -> None:
    for column in range(out.shape[1]):
        out[example, column] *= np.float32(1 / max(count, 1))


@kernel
def _dense_means(stream: np.ndarray, slots: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    index = 0
    for example in range(len(out)):
        clear(out, example)
        count = 0
        while stream[index] != END:
            row = stream[index]
            if index + _AHEAD < len(stream) and stream[index + _AHEAD] >= 0:
                prefetch(table, slots[stream[index + _AHEAD]])
            if row >= 0:
                add(out, example, 1.0, table, slots[row])
                count += 1
            index += 1
        _divide(out, example, count)
        index += 1


@kernel
def _coded_means(stream: np.ndarray, slots: np.ndarray, coded: Codes, out: np.ndarray) -> None:
    index, dim = 0, len(coded.centroids) // CENTROIDS
    for example in range(len(out)):
        clear(out, example)
        count = 0
        while stream[index] != END:
            row = stream[index]
            index += 1
            if row < 0:
                continue
            slot, count = slots[row], count + 1
            scale = coded.lengths[coded.length_codes[slot]] if len(coded.lengths) else np.float32(1)
            for part in range(coded.codes.shape[1]):
                first = part * coded.block
                size = min(coded.block, dim - first)
                centroid = CENTROIDS * first + coded.codes[slot, part] * size
                # Unsigned, and with no count that the compiler could prepare a vector loop for.
                source, column = np.uint64(centroid), np.uint64(first)
                while column != np.uint64(first + size):
                    out[example, column] += scale * coded.centroids[source]
                    source, column = source + np.uint64(1), column + np.uint64(1)
        _divide(out, example, count)
        index += 1
