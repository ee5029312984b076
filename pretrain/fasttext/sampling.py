"""Training's random choices: a label for each line, which words stay, windows and negatives."""

from typing import NamedTuple

import numpy as np

from pretrain.data.subwords import END, FIRST_LABEL, LONGEST_SENTENCE
from pretrain.fasttext.dictionary import Dictionary
from pretrain.fasttext.errors import Refused
from pretrain.models.huffman import huffman_tree
from pretrain.models.rows import inner, kernel
from pretrain.models.updates import ONE_VERSUS_ALL, PATHS, SOFTMAX, Updates

LAYERS = {"hs": PATHS, "ns": PATHS, "softmax": SOFTMAX, "ova": ONE_VERSUS_ALL}
_NOTHING = np.empty((0, 2), np.int32)


class Bags(NamedTuple):
    """Each word's rows in the input table: its own, then its subwords'."""

    rows: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, stream: np.ndarray) -> "Bags":
        ends = np.flatnonzero(stream == END)
        return cls(stream[stream != END], np.append(0, ends - np.arange(len(ends))))


class Sampler:
    def __init__(self, dictionary: Dictionary, bags: Bags) -> None:
        self.arguments = arguments = dictionary.arguments
        self.bags, self.layer = bags, LAYERS[arguments.loss]
        counts = np.maximum(dictionary.class_counts, 1)
        rarity = arguments.t * dictionary.total / counts
        self.keep = (np.sqrt(rarity) + rarity).astype(np.float32)
        self.paths = huffman_tree(counts).paths if arguments.loss == "hs" else _NOTHING
        if arguments.loss == "ns":
            if len(counts) < 2:
                raise Refused("The loss ns needs two or more classes to tell apart. There is one.")
            self.aliases = _aliases(np.sqrt(counts))

    def draw(
        self, stream: np.ndarray, spans: np.ndarray, rates: tuple[float, float], seed: int
    ) -> Updates:
        # From the middle of an array, so that no other thread writes to its cache line.
        arguments, state = self.arguments, np.full(17, seed, np.uint64)[8:9]
        size = int((spans[:, 1] - spans[:, 0]).sum())
        items, windows = np.empty(size, np.int32), _NOTHING
        if arguments.supervised:
            starts, targets = np.zeros((2, len(spans) + 1), np.int64), np.empty(size, np.int32)
            every = self.layer == ONE_VERSUS_ALL
            steps = _pick_labels(stream, spans, every, state, items, targets, starts)
        else:
            cbow, windows = arguments.model == "cbow", np.empty((size, 2), np.int32)
            steps = _pick_windows(stream, spans, self.keep, arguments.ws, state, items, windows)
            starts = np.zeros((2, steps + 1), np.int64)
            starts[0] = np.arange(steps + 1)
            targets = np.empty(
                size * (1 if cbow else min(2 * arguments.ws, LONGEST_SENTENCE)), "i4"
            )
            _list_targets(items, windows[:steps], cbow, targets, starts[1])
            windows = windows[: steps if cbow else 0]
        row_starts, target_starts = starts[0, : steps + 1], starts[1, : steps + 1]
        rows, targets, paths = items[: row_starts[-1]], targets[: target_starts[-1]], self.paths
        if arguments.maxn:
            items, rows = rows, np.empty(_bagged_size(rows, self.bags), np.int32)
            _open_bags(items, self.bags, row_starts, rows)
        if arguments.loss == "ns":
            paths = np.empty((len(targets), 1 + arguments.neg), np.int32)
            _pick_negatives(targets, self.aliases, state, paths)
            targets = np.arange(len(targets), dtype=np.int32)
        return Updates(rows, row_starts, targets, target_starts, windows, paths, *rates)


@inner
def _random(state: np.ndarray) -> float:
    """In [0, 1), by SplitMix64."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(12)) * 2.0**-52


@kernel
def _pick_labels(
    stream: np.ndarray,
    spans: np.ndarray,
    every: bool,
    state: np.ndarray,
    items: np.ndarray,
    targets: np.ndarray,
    starts: np.ndarray,
) -> int:
    """Makes a step of each line that has features and labels. Returns how many."""
    steps = 0
    for line in range(len(spans)):
        item, first = starts[0, steps], starts[1, steps]
        target = first
        for index in range(spans[line, 0], spans[line, 1]):
            if stream[index] >= 0:
                items[item], item = stream[index], item + 1
            else:
                targets[target], target = FIRST_LABEL - stream[index], target + 1
        if item > starts[0, steps] and target > first:
            if not every:
                targets[first] = targets[first + int(_random(state) * (target - first))]
                target = first + 1
            steps += 1
            starts[0, steps], starts[1, steps] = item, target
    return steps


@kernel
def _pick_windows(
    stream: np.ndarray,
    spans: np.ndarray,
    keep: np.ndarray,
    widest: int,
    state: np.ndarray,
    words: np.ndarray,
    windows: np.ndarray,
) -> int:
    """Makes a step of each word that survives subsampling. Returns how many."""
    steps = 0
    for line in range(len(spans)):
        first = steps
        for index in range(spans[line, 0], spans[line, 1]):
            words[steps] = stream[index]
            steps += _random(state) < keep[stream[index]]
        for step in range(first, steps):
            radius = 1 + int(_random(state) * widest)
            windows[step, 0] = max(first, step - radius)
            windows[step, 1] = min(steps, step + radius + 1)
    return steps


@kernel
def _list_targets(
    words: np.ndarray, windows: np.ndarray, cbow: bool, targets: np.ndarray, starts: np.ndarray
) -> None:
    size = 0
    for step in range(len(windows)):
        for other in range(windows[step, 0], windows[step, 1]):
            if (other == step) == cbow and windows[step, 1] - windows[step, 0] > 1:
                targets[size], size = words[other], size + 1
        starts[step + 1] = size


@kernel
def _bagged_size(items: np.ndarray, bags: Bags) -> int:
    size = 0
    for index in range(len(items)):
        item = items[index]
        size += bags.starts[item + 1] - bags.starts[item] if item + 1 < len(bags.starts) else 1
    return size


@kernel
def _open_bags(items: np.ndarray, bags: Bags, starts: np.ndarray, rows: np.ndarray) -> None:
    """Puts each word's rows in its place, and moves `starts` to match."""
    size = first = 0
    for step in range(1, len(starts)):
        for index in range(first, starts[step]):
            item = items[index]
            if item + 1 >= len(bags.starts):
                rows[size], size = item, size + 1
                continue
            for place in range(bags.starts[item], bags.starts[item + 1]):
                rows[size], size = bags.rows[place], size + 1
        first, starts[step] = starts[step], size


def _aliases(weights: np.ndarray) -> np.ndarray:
    """Walker's table: each class's chance in 2**30 to stay, and which class it becomes if not."""
    shares = weights * (len(weights) / weights.sum())
    table = np.stack([np.full(len(shares), 2**30), np.arange(len(shares))], 1).astype(np.int32)
    _pair_up(shares, np.argsort(shares), table)
    return table


@kernel
def _pair_up(shares: np.ndarray, order: np.ndarray, table: np.ndarray) -> None:
    """The heaviest class tops up light ones until it is light itself, and is topped up next."""
    light, heavy = 0, len(order) - 1
    while light < heavy:
        if shares[order[heavy]] < 1:
            taker, heavy = order[heavy], heavy - 1
        else:
            taker, light = order[light], light + 1
        table[taker, 0], table[taker, 1] = min(shares[taker], 1) * 2**30, order[heavy]
        shares[order[heavy]] -= 1 - shares[taker]


@kernel
def _pick_negatives(
    targets: np.ndarray, aliases: np.ndarray, state: np.ndarray, paths: np.ndarray
) -> None:
    for index in range(len(targets)):
        paths[index, 0] = 2 * targets[index] + 1
        column = 1
        while column < paths.shape[1]:
            place = _random(state) * len(aliases)
            drawn = int(place)
            # Arithmetic, since no processor could predict this branch.
            moves = (place - drawn) * 2**30 >= aliases[drawn, 0]
            drawn += moves * (aliases[drawn, 1] - drawn)
            paths[index, column] = 2 * drawn
            column += drawn != targets[index]
