"""Rows of tokens by random access, so that a resume needs no iterator and no saved state.

Grain has such a shuffle and mixture, but importing it takes seconds and imports JAX.
"""

import bisect
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache, partial

import numpy as np
import xxhash

from pretrain.data.stream import TokenStream
from pretrain.errors import UserError

SHUFFLE_ROUNDS = 6
# Two at an epoch's boundary, and those from which BERT draws false second texts.
_CACHED_EPOCHS = 64

WindowReader = Callable[[Sequence[int]], np.ndarray]
"""From window numbers to int32 `[rows, length + 1]`, as `Windows.read` returns it."""


class Windows:
    """A stream cut into rows, so that each of its tokens is a target in exactly one."""

    def __init__(self, stream: TokenStream, length: int, end_id: int) -> None:
        self.stream, self.length, self.end_id = stream, length, end_id

    def __len__(self) -> int:
        return -(-len(self.stream) // self.length)

    def __getitem__(self, index: int) -> np.ndarray:
        if not 0 <= index < len(self):
            raise IndexError(f"There is no window {index} among {len(self)}.")
        return self.read([index])[0]

    def read(self, indices: Sequence[int]) -> np.ndarray:
        """int32 `[rows, length + 1]`: one token of context, then the targets, then any padding.

        A window after the last is all padding.
        """
        count, size = len(self), len(self.stream)
        starts = [int(index) * self.length - 1 if index < count else size for index in indices]
        rows = self.stream.read_rows(starts, self.length + 1)
        rows[np.less(starts, 0), 0] = self.end_id
        return rows


class TrainingRows:
    """An endless shuffled sequence of windows, in which a row depends on its index and the seed.

    Without `weights`, each epoch holds every window once. With them, sources take those shares
    of the rows, and each is shuffled anew whenever it has been used up.
    """

    def __init__(
        self,
        streams: Sequence[TokenStream],
        length: int,
        end_id: int,
        *,
        seed: int,
        weights: Sequence[float] | None = None,
    ) -> None:
        self.length, self.seed = length, seed
        self._windows = [Windows(stream, length, end_id) for stream in streams]
        sizes = [len(windows) for windows in self._windows]
        self._starts = [0, *itertools.accumulate(sizes)]
        self._shares = None if weights is None else _checked_shares(weights, sizes)
        self.rows_per_epoch = sum(sizes)
        if not self.rows_per_epoch:
            raise UserError("There is no text to train on.")
        if weights is None:
            self._shuffles = [_Shuffle(self.rows_per_epoch, str(seed))]
        else:
            self._shuffles = [_Shuffle(size, f"{seed}/{n}") for n, size in enumerate(sizes)]

    def read(self, indices: Sequence[int]) -> np.ndarray:
        """These rows, as int32 `[rows, length + 1]`."""
        locations = [self.locate(int(index)) for index in indices]
        return read_sources([windows.read for windows in self._windows], locations)

    def locate(self, index: int) -> tuple[int, int]:
        """The source of a row, and its window in that source."""
        if self._shares is None:
            window = self._shuffles[0].permute(index)
            source = bisect.bisect_right(self._starts, window) - 1
            return source, window - self._starts[source]
        source, drawn = interleaved(index, self._shares)
        return source, self._shuffles[source].permute(drawn)


def read_sources(readers: Sequence[WindowReader], locations: list[tuple[int, int]]) -> np.ndarray:
    """The windows at `locations`, each a source and an index in it, with one read per source."""
    rows, indices = defaultdict(list), defaultdict(list)
    for row, (source, index) in enumerate(locations):
        rows[source].append(row)
        indices[source].append(index)
    parts = [readers[source](indices[source]) for source in rows]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts)[np.argsort(np.concatenate(list(rows.values())))]


class _Shuffle:
    """An endless series of different permutations of `range(size)`.

    A Feistel network permutes the cells of the smallest square that holds the range. Applying
    it again until the result is in the range leaves a permutation of the range.
    """

    def __init__(self, size: int, key: str) -> None:
        self._size, self._side = size, math.isqrt(max(size - 1, 0)) + 1
        self._get_tables = lru_cache(_CACHED_EPOCHS)(partial(_create_round_tables, key, self._side))

    def permute(self, index: int) -> int:
        epoch, position = divmod(index, self._size)
        tables, side = self._get_tables(epoch), self._side
        while True:
            left, right = divmod(position, side)
            for table in tables:
                left, right = right, (left + table[right]) % side
            position = left * side + right
            if position < self._size:
                return position


def _create_round_tables(key: str, side: int, epoch: int) -> list[array[int]]:
    """The Feistel network's round functions, tabulated. They grow with the root of the corpus."""
    seed, digest = xxhash.xxh3_64_intdigest(f"{key} {epoch}".encode()), xxhash.xxh3_64_intdigest
    return [
        array("L", (digest(b"%d %d" % (number, value), seed) % side for value in range(side)))
        for number in range(SHUFFLE_ROUNDS)
    ]


def interleaved(index: int, shares: list[int]) -> tuple[int, int]:
    """Whose turn `index` is, and how many turns that source had before.

    Each source takes evenly spaced turns from those that the sources before it left.
    """
    remaining = sum(shares)
    for source, share in enumerate(shares[:-1]):
        taken = index * share // remaining
        if (index + 1) * share // remaining > taken:
            return source, taken
        index -= taken
        remaining -= share
    return len(shares) - 1, index


def _checked_shares(weights: Sequence[float], sizes: list[int]) -> list[int]:
    if len(weights) != len(sizes):
        raise UserError(
            f"--weights needs one number for each source: {len(sizes)}, not {len(weights)}."
        )
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UserError("--weights must be finite and not negative, with at least one above 0.")
    for number, (weight, size) in enumerate(zip(weights, sizes, strict=True), 1):
        if weight and not size:
            raise UserError(f"All of source {number} is held out. Give it weight 0 or more text.")
    return whole_shares(weights)


def whole_shares(weights: Sequence[float]) -> list[int]:
    """Whole numbers in the ratio of `weights`, since floats would round at late steps."""
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]
