"""The likeliest labels of lines of text."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pretrain.data.subwords import END
from pretrain.fasttext.errors import Refused
from pretrain.fasttext.storage import BLOCK_BYTES, STDIN, read_lines
from pretrain.fasttext.threads import in_order, usable_threads
from pretrain.fasttext.weights import Weights
from pretrain.files import PathLike
from pretrain.models.huffman import huffman_tree
from pretrain.models.rows import dot, exp, inner, kernel
from pretrain.models.updates import SATURATION

_TREE, _SOFTMAX, _SIGMOIDS = range(3)
_wide: Any = np.int64
_MOST_PREDICTIONS = 2**20
"""For one block of text, if its lines are of an ordinary length."""


class Predictions(NamedTuple):
    counts: np.ndarray
    """For each line, how many of the labels are its own; -1 if it has no features at all."""
    labels: np.ndarray
    probabilities: np.ndarray
    stream: np.ndarray
    """The lines as they were encoded, with any labels that they had."""

    def spans(self) -> Iterator[tuple[int, int]]:
        ends = np.maximum(self.counts, 0).cumsum().tolist()
        return zip([0, *ends], ends, strict=False)


class Classifier:
    def __init__(self, weights: Weights) -> None:
        if not weights.arguments.supervised:
            raise Refused(
                "This model has word vectors and no labels. Only a supervised one predicts."
            )
        self.dictionary, self.inputs = weights.dictionary, weights.inputs
        self.outputs = weights.outputs.table
        self.kind = {"hs": _TREE, "softmax": _SOFTMAX}.get(weights.arguments.loss, _SIGMOIDS)
        self.children = np.empty((0, 2), np.int32)
        if self.kind == _TREE:
            self.children = huffman_tree(self.dictionary.class_counts).children

    def most(self, k: int) -> int:
        if not isinstance(k, int | numbers.Integral) or (k < 1 and k != -1):
            raise Refused(f"k must be 1 or more, or -1 for all labels, not {k!r}.")
        return len(self.outputs) if k == -1 else min(int(k), len(self.outputs))

    def block_bytes(self, k: int) -> int:
        return min(BLOCK_BYTES, max(64 * _MOST_PREDICTIONS // self.most(k), 2**10))

    def predict(self, lines: bytes, k: int, threshold: float) -> Predictions:
        stream, count, k = self.dictionary.encode_lines(lines), lines.count(b"\n"), self.most(k)
        hidden = np.empty((count, self.outputs.shape[1]), np.float32)
        self.inputs.fill_means(stream, hidden)
        counts, labels = np.empty(count, np.int32), np.empty(count * k, np.int32)
        chances, work = np.empty(count * k, np.float32), np.empty(len(self.outputs), np.float32)
        model = self.outputs, self.kind, self.children
        stack = np.empty(len(self.outputs), np.int32)
        size = _top(
            stream, hidden, *model, k, float(threshold), work, stack, counts, labels, chances
        )
        return Predictions(counts, labels[:size], chances[:size], stream)

    def over_file[Result](
        self, path: PathLike, k: int, threshold: float, then: Callable[[Predictions], Result]
    ) -> Iterator[Result]:
        """Block by block, on all cores. Reading ahead of standard input would delay its answers."""
        blocks = read_lines(path, self.block_bytes(k))
        threads = 1 if path == STDIN else usable_threads()
        return in_order(lambda lines: then(self.predict(lines, k, threshold)), blocks, threads)


@inner
def _sink(keys: np.ndarray, labels: np.ndarray, size: int, key: np.float32, label: int) -> None:
    """Replaces the top of a heap that has its smallest key there."""
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and keys[child + 1] < keys[child]
        if not keys[child] < key:
            break
        keys[place], labels[place], place = keys[child], labels[child], child
    keys[place], labels[place] = key, label


@inner
def _offer(keys: np.ndarray, labels: np.ndarray, size: int, key: np.float32, label: int) -> int:
    """Keeps the largest keys in a heap, and returns its size."""
    if size == len(keys):
        if key > keys[0]:
            _sink(keys, labels, size, key, label)
        return size
    place = size
    while place and key < keys[(place - 1) // 2]:
        parent = (place - 1) // 2
        keys[place], labels[place], place = keys[parent], labels[parent], parent
    keys[place], labels[place] = key, label
    return size + 1


@inner
def _search_tree(
    hidden: np.ndarray,
    line: int,
    outputs: np.ndarray,
    children: np.ndarray,
    threshold: float,
    chances: np.ndarray,
    stack: np.ndarray,
    keys: np.ndarray,
    labels: np.ndarray,
) -> int:
    """Depth first, likelier side first. No leaf beats its branch, so pruning loses nothing."""
    leaves, size, depth = len(children) + 1, _wide(0), 1
    stack[0], chances[0] = 2 * leaves - 2, 1
    while depth:
        depth -= 1
        vertex, chance = _wide(stack[depth]), chances[depth]
        if not chance >= threshold or (size == len(keys) and chance <= keys[0]):
            continue
        if vertex < leaves:
            size = _offer(keys, labels, size, chance, vertex)
            continue
        score = dot(outputs, vertex - leaves, hidden, line)
        odds, likelier = math.exp(-abs(score)), int(score > 0)
        stack[depth], stack[depth + 1] = (
            children[vertex - leaves, 1 - likelier],
            children[vertex - leaves, likelier],
        )
        chances[depth], chances[depth + 1] = chance * odds / (1 + odds), chance / (1 + odds)
        depth += 2
    return size


@inner
def _probability(kind: int, score: np.float32, highest: np.float32, total: np.float32) -> float:
    if kind == _SOFTMAX:
        return min(exp(score - highest) / total, 1.0)
    # fastText looks its sigmoid up in a table, and users' thresholds are tuned to that.
    if abs(score) > SATURATION:
        return 1.0 if score > 0 else 0.0
    return 1 / (1 + exp(np.float32(-np.floor(score * 32) / 32)))


@kernel
def _top(
    stream: np.ndarray,
    hidden: np.ndarray,
    outputs: np.ndarray,
    kind: int,
    children: np.ndarray,
    k: int,
    threshold: float,
    scores: np.ndarray,
    stack: np.ndarray,
    counts: np.ndarray,
    all_labels: np.ndarray,
    all_keys: np.ndarray,
) -> int:
    filled = index = 0
    for line in range(len(hidden)):
        counts[line] = -1
        while stream[index] != END:
            counts[line] = 0 if stream[index] >= 0 else counts[line]
            index += 1
        index += 1
        if counts[line]:
            continue
        keys, labels = all_keys[filled : filled + k], all_labels[filled : filled + k]
        size, highest, total = _wide(0), np.float32(-np.inf), np.float32(0)
        if kind == _TREE:
            size = _search_tree(
                hidden, line, outputs, children, threshold, scores, stack, keys, labels
            )
        else:
            for label in range(len(scores)):
                scores[label] = dot(outputs, label, hidden, line)
                highest = max(highest, scores[label])
            for label in range(len(scores) if kind == _SOFTMAX else 0):
                total += exp(scores[label] - highest)
            for label in range(len(scores)):
                score = scores[label]
                wanted = size < k or score > keys[0]
                if wanted and _probability(kind, score, highest, total) >= threshold:
                    size = _offer(keys, labels, size, score, label)
        for last in range(size - 1, -1, -1):
            key, label = keys[0], labels[0]
            _sink(keys, labels, last, keys[last], _wide(labels[last]))
            keys[last] = key if kind == _TREE else _probability(kind, key, highest, total)
            labels[last] = label
        counts[line], filled = size, filled + size
    return filled
