"""Labelled sequences, and rows that hold several of them side by side."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from pretrain.data.packing import PADDING

Arrays = Mapping[str, np.ndarray]


class _Compact(Arrays):
    """Small arrays, end to end in one string of bytes. Apart, each costs a hundred bytes more."""

    __slots__ = ("_content", "_places")

    def __init__(self, arrays: Arrays) -> None:
        self._content = b"".join([array.tobytes() for array in arrays.values()])
        self._places = _places(*[(n, a.shape, a.dtype, a.nbytes) for n, a in arrays.items()])

    def __getitem__(self, name: str) -> np.ndarray:
        shape, dtype, offset = self._places[name]
        return np.ndarray(shape, dtype, self._content, offset)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


@lru_cache(2**14)  # So that items of one length share theirs.
def _places(*arrays: tuple[str, tuple[int, ...], np.dtype, int]) -> dict[str, Any]:
    places, offset = {}, 0
    for name, shape, dtype, size in arrays:
        places[name], offset = (shape, dtype, offset), offset + size
    return places


class Item(NamedTuple):
    """One example as a model sees it, or one window of a long example."""

    along: Arrays
    """The last dimension of each runs along `tokens`, in which `PADDING` is allowed."""
    whole: Arrays = MappingProxyType({})
    """Of the item as a whole, such as its label."""
    target: Arrays = MappingProxyType({})
    """Along the `targets` of a decoder."""
    note: Any = None
    """Stays on the host, to make sense of the model's output."""

    @property
    def length(self) -> int:
        return self.along["tokens"].shape[-1]

    @property
    def target_length(self) -> int:
        return len(self.target.get("targets", ()))

    def compact(self) -> "Item":
        """The same in less memory, with arrays that cannot be written to."""
        along, whole, target = (
            _Compact(part) if part and isinstance(part, dict) else part for part in self[:3]
        )
        return Item(along, whole, target, self.note)


class RowShape(NamedTuple):
    length: int
    slots: int
    """Most items in a row."""
    target_length: int
    like: Item
    """Has the arrays that every item has."""

    @property
    def tokens(self) -> int:
        return self.length * self.like.along["tokens"].size // self.like.length


class Row(NamedTuple):
    items: Sequence[Item]
    shape: RowShape


def collate(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    """The item in slot `n` of a row has segment `n + 1`. Whatever is left over is zero."""
    shape, like = rows[0].shape, rows[0].shape.like

    def empty(arrays: Arrays, length: int) -> dict[str, np.ndarray]:
        return {n: np.zeros((len(rows), *a.shape[:-1], length), a.dtype) for n, a in arrays.items()}

    batch = empty(like.along, shape.length) | empty(like.target, shape.target_length)
    for name, array in {**like.whole, "present": np.array(True)}.items():
        batch[name] = np.zeros((len(rows), shape.slots, *array.shape), array.dtype)
    batch["segments"], batch["positions"] = np.zeros((2, *batch["tokens"].shape), np.int32)
    if like.target:
        batch["target_segments"] = np.zeros_like(batch["targets"])

    for row, (items, _) in enumerate(rows):
        start = target_start = 0
        for slot, item in enumerate(items):
            layout = {"segments": slot + 1, "positions": np.arange(item.length)}
            for name, values in {**item.along, **layout}.items():
                batch[name][row, ..., start : start + item.length] = values
            for name, values in {**item.whole, "present": True}.items():
                batch[name][row, slot] = values
            if like.target:
                for name, values in {**item.target, "target_segments": slot + 1}.items():
                    batch[name][row, target_start : target_start + item.target_length] = values
            start, target_start = start + item.length, target_start + item.target_length
    real = batch["tokens"] != PADDING
    return batch | {name: batch[name] * real for name in ("tokens", "segments")}


def best_fit(lengths: Sequence[int], length: int, slots: int) -> list[list[int]]:
    """Rows of indices. From the longest down, each goes into the fullest row that has room."""
    rows: list[list[int]] = []
    open_rows: dict[int, list[list[int]]] = {}
    rooms: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (place := bisect.bisect_left(rooms, lengths[index])) == len(rooms):
            rows.append([])
            room, row = length, rows[-1]
        else:
            room = rooms[place]
            row = open_rows[room].pop()
            if not open_rows[room]:
                del rooms[place]
        row.append(index)
        if (left := room - lengths[index]) and len(row) < slots:
            if not open_rows.setdefault(left, []):
                bisect.insort(rooms, left)
            open_rows[left].append(row)
    return rows


def rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def power_of_two(number: int) -> int:
    """The least that is not below `number`."""
    return 1 << max(number - 1, 0).bit_length()
