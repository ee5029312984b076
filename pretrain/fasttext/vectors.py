"""Vectors of words and sentences, and the words that are nearest to them."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from pretrain.fasttext.errors import Refused
from pretrain.fasttext.weights import Weights

_WORDS_AT_A_TIME = 4096


def _units(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


class Vectors:
    def __init__(self, weights: Weights) -> None:
        self.dictionary, self.inputs = weights.dictionary, weights.inputs

    def of_words(self, words: Sequence[bytes]) -> np.ndarray:
        return self.inputs.means(self.dictionary.encode_words(words))

    def of_vocabulary(self) -> Iterator[np.ndarray]:
        words = self.dictionary.tokens[: self.dictionary.words]
        for start in range(0, len(words), _WORDS_AT_A_TIME):
            yield self.of_words(words[start : start + _WORDS_AT_A_TIME])

    def of_lines(self, lines: bytes) -> np.ndarray:
        """A classifier's hidden vectors, or else the means of the words' unit vectors."""
        if self.dictionary.arguments.supervised:
            return self.inputs.means(self.dictionary.encode_lines(lines))
        units = (_units(self.of_words(line.split())) for line in lines.split(b"\n")[:-1])
        return np.array([unit.sum(0) / max(int(unit.any(1).sum()), 1) for unit in units])

    @cached_property
    def _vocabulary(self) -> np.ndarray:
        units, filled = np.empty((self.dictionary.words, self.inputs.dim), np.float32), 0
        for block in self.of_vocabulary():
            units[filled : (filled := filled + len(block))] = _units(block)
        return units

    def nearest(self, words: list[bytes], signs: list[int], k: int) -> list[tuple[float, bytes]]:
        """To a signed sum of the words' unit vectors, by cosine, leaving those words out."""
        if k < 1:
            raise Refused(f"k must be 1 or more, not {k}.")
        query = _units(np.array(signs, np.float32) @ _units(self.of_words(words)))
        cosines, tokens = self._vocabulary @ query, self.dictionary.tokens
        count = min(k + len(words), len(cosines))
        best = np.argpartition(-cosines, count - 1)[:count]
        best = best[np.argsort(-cosines[best], kind="stable")]
        return [(float(cosines[row]), tokens[row]) for row in best if tokens[row] not in words][:k]
