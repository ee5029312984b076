"""MASS's and BART's noise: what an encoder is shown of a text, and what a decoder must write."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from annotated_types import Interval

from pretrain.data.items import rounded_up
from pretrain.data.packing import Documents, create_packed_rows, find_documents
from pretrain.data.sentences import SentenceFinder
from pretrain.data.tokenizer import Tokenizer

Rate = Annotated[float, Interval(gt=0, le=0.9)]
_MASKED, _RANDOM = 0.8, 0.1  # Of a fragment's tokens. The rest stay.


@dataclass(frozen=True)
class MASSSettings:
    rate: Rate = 0.5
    """Share of each text that MASS's fragment takes."""


@dataclass(frozen=True)
class BARTSettings:
    rate: Rate = 0.3
    """Share of the tokens that BART's spans hide."""
    mean_length: Annotated[float, Interval(ge=1, le=2**31)] = 3.0
    """Of the Poisson distribution of their lengths."""
    shuffle: bool = True
    """Also shuffle the sentences of each text."""


class Noised(NamedTuple):
    inputs: np.ndarray
    """`[rows, 2, length]`: tokens and their segments."""
    targets: np.ndarray
    """`[rows, 2, target length]`, likewise."""
    hidden: np.ndarray
    """`[rows, target length]`: whether a mask stands for a target token."""


@dataclass(frozen=True)
class Noise(ABC):
    """Each document in a window is a segment of both rows. No input is longer than its text."""

    tokenizer: Tokenizer
    length: int

    @property
    def mask_id(self) -> int:
        """The first sentinel, which every T5 has and which a prompt can spell."""
        return self.tokenizer.sentinel_ids[0]

    @property
    @abstractmethod
    def target_length(self) -> int: ...

    @abstractmethod
    def _fill_rows(
        self, windows: np.ndarray, documents: Documents, states: np.ndarray, output: Noised
    ) -> None: ...

    def window(self, tokens_per_document: float) -> int:
        """The last text gets an end token, like those that end within the window."""
        return self.length - 1

    def corrupt(self, windows: np.ndarray, states: np.ndarray) -> Noised:
        """Corrupts int32 `windows [rows, tokens]`, each with its row of the random `states`."""
        row_count, window_length = windows.shape
        if window_length >= self.length:
            raise ValueError(f"Windows of {window_length} do not fit rows of {self.length}.")
        output = Noised(
            create_packed_rows(row_count, self.length),
            create_packed_rows(row_count, self.target_length),
            np.zeros((row_count, self.target_length), bool),
        )
        self._fill_rows(windows, find_documents(windows, self.tokenizer.end_id), states, output)
        return output


@dataclass(frozen=True)
class Fragment(Noise):
    """MASS: one run of tokens is masked one for one, and the target is that run alone."""

    settings: MASSSettings

    @property
    def target_length(self) -> int:
        return self.room(self.length, self.settings)

    @staticmethod
    def room(length: int, settings: MASSSettings) -> int:
        """For the fragments, and for the ends of texts as short as four tokens."""
        return min(rounded_up(math.ceil(settings.rate * length) + length // 8, 8), length)

    def _fill_rows(
        self, windows: np.ndarray, documents: Documents, states: np.ndarray, output: Noised
    ) -> None:
        from pretrain.data.kernels.spans import mask_fragments

        sizes = np.rint(self.settings.rate * documents.sizes).astype(np.int64).clip(1)
        fractions, samples = (_MASKED, _MASKED + _RANDOM), np.empty(windows.shape[1])
        ids = self.tokenizer.ordinary_ids, self.mask_id, self.tokenizer.end_id
        mask_fragments(states, windows, *documents, sizes, *fractions, *ids, samples, *output)


@dataclass(frozen=True)
class Infilling(Noise):
    """BART: sentences are shuffled, each span becomes one mask, and the target is the text."""

    settings: BARTSettings

    @property
    def target_length(self) -> int:
        return self.length

    def _fill_rows(
        self, windows: np.ndarray, documents: Documents, states: np.ndarray, output: Noised
    ) -> None:
        from pretrain.data.kernels.spans import infill_spans

        settings = self.settings
        budgets = np.rint(settings.rate * documents.sizes).astype(np.int64)
        # Without edges a document is one sentence, and shuffling that consumes no draw.
        edges = np.zeros(windows.shape, np.uint8)
        if settings.shuffle:
            edges = self._sentences.find_edges(windows)
        options = float(settings.mean_length), self.mask_id, self.tokenizer.end_id
        scratch = np.empty((5, windows.shape[1] + 1), np.int32)
        infill_spans(states, windows, *documents, budgets, edges, *options, scratch, *output)

    @cached_property
    def _sentences(self) -> SentenceFinder:
        return SentenceFinder(self.tokenizer)
