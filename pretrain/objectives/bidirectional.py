"""ELMo's two language models: each word is predicted from those before it and those after it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from jax import Array

from pretrain.data.packing import PADDING, document_layout
from pretrain.data.tokenizer import Tokenizer
from pretrain.data.whole_words import SPECIAL, Lexicon, is_unspaced, word_pattern
from pretrain.models.elmo import ELMo
from pretrain.training.task import Batch, HostBatch, Objective, Params, Text, Totals, mean

TERMS = ("forward", "backward")
_CACHED_WORDS = 2**17
_LINE_START, _LINE_END, _NO_WORD = " start", " end", " padding"  # No word contains a space.


@dataclass(frozen=True)
class BidirectionalLM(Objective):
    """The corpus holds pieces. They are joined into words, and each line is a text of its own.

    A word's class is its first piece. That is all of a frequent word, and says more of a rare
    one than an unknown token would.
    """

    model: ELMo
    tokenizer: Tokenizer
    length: int
    """Of a row, in words."""

    @property
    def term_weights(self) -> Mapping[str, float]:
        return dict.fromkeys(TERMS, 0.5)

    def window_length(self, tokens_per_document: float) -> int:
        """Enough pieces to fill most rows with words."""
        return self.length * 3 // 2

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        lexicon = Lexicon(self.model.config.letters)
        row_words = []
        for number, window in zip(numbers, text.read_windows(numbers).tolist(), strict=True):
            words = self._split_words(window)
            # What does not fit differs from one epoch to the next.
            excess = len(words) - self.length
            start = text.random(number).integers(excess + 1) if excess > 0 else 0
            row_words += words[start : start + self.length] + [_NO_WORD] * -excess
        ids = {_LINE_START: lexicon.cls_id, _LINE_END: lexicon.sep_id, _NO_WORD: PADDING}
        ids |= {word: lexicon.number(word) for word in dict.fromkeys(row_words) if word not in ids}
        rows = np.fromiter(map(ids.get, row_words), np.int32).reshape(-1, self.length)
        marks = [self.tokenizer.end_id] * len(SPECIAL)
        classes = np.array([*marks, *map(self._get_class, lexicon.pieces[len(marks) :])], np.int32)
        classes = classes[rows]
        classes[rows == PADDING] = 0
        assert lexicon.cls_id is not None
        segments, _ = document_layout(rows, lexicon.cls_id)
        joined = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
        targets = np.full((*rows.shape, 2), PADDING, np.int32)
        targets[:, :-1, 0] = np.where(joined, classes[:, 1:], PADDING)
        targets[:, 1:, 1] = np.where(joined, classes[:, :-1], PADDING)
        letters = lexicon.letters(rows)
        return {"tokens": classes, "letters": letters, "segments": segments, "targets": targets}

    def _split_words(self, window: list[int]) -> list[str]:
        """With a mark at each end of a line."""
        documents, end_id = [], self.tokenizer.end_id
        while end_id in window:
            documents.append(window[: window.index(end_id)])
            window = window[len(documents[-1]) + 1 :]
        lines = "\n".join(map(self.tokenizer.decode, [*documents, window])).split("\n")
        words: list[str] = []
        for number, line in enumerate(lines):
            matches = word_pattern().findall(line)
            # The window's own ends may cut a word in two.
            opens, closes = number > 0, number < len(lines) - 1
            if whole_words := matches[not opens : len(matches) - (not closes)]:
                words += [_LINE_START] * opens + whole_words + [_LINE_END] * closes
        return words

    @cached_property
    def _get_class(self) -> Callable[[str], int]:
        @lru_cache(_CACHED_WORDS)
        def encode_class(word: str) -> int:
            ids = self.tokenizer.encode(word if is_unspaced(word) else f" {word}")
            return next((n for n in ids if n not in self._blanks), self.tokenizer.end_id)

        return encode_class

    @cached_property
    def _blanks(self) -> set[int]:
        lone = {number for number, piece in enumerate(self.tokenizer.pieces) if piece == "▁"}
        return lone | set(self.tokenizer.encode(" "))

    def counts(self, batch: Batch) -> Totals:
        return dict(zip(TERMS, (batch["targets"] >= 0).sum((0, 1)), strict=True))

    def sums(self, params: Params, batch: Batch, keys: Array | None) -> Totals:
        model = self.model.bind({"params": params})
        top = model(batch["letters"], batch["segments"], keys)[-1]
        return dict(zip(TERMS, model.losses(top, batch["targets"], keys).sum((0, 1)), strict=True))

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        return {f"{term}_loss": mean(sums[term], counts[term]) for term in TERMS}

    def text_scores(self, loss: float, tokens: int, text_bytes: int) -> dict[str, float]:
        return {"perplexity": math.exp(min(loss, 700))}
