"""Frames windows of a corpus for an encoder: `CLS text SEP`, or `CLS first SEP second SEP`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from pretrain.data.packing import PADDING, Documents, expected_ends, find_documents
from pretrain.data.sentences import SentenceFinder
from pretrain.data.tokenizer import Tokenizer

Pairs = Literal["next", "order", "none"]

NO_LABEL = -1


class Framed(NamedTuple):
    """Each is `[rows, length]`. `labels` is 0 or 1 at the CLS of a pair, else `NO_LABEL`."""

    tokens: np.ndarray
    positions: np.ndarray
    types: np.ndarray
    segments: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Framer:
    """Each document in a window becomes a segment of the row.

    With `next`, half of the pairs have a second text from elsewhere. With `order`, half are
    swapped. Either is label 1. Pairs are cut between sentences, and a text that has too few of
    them stays single.
    """

    tokenizer: Tokenizer
    length: int
    pairs: Pairs

    def window(self, tokens_per_document: float) -> int:
        """How many of the corpus's tokens a row can nearly always frame in full."""
        ends = expected_ends(self.length, tokens_per_document)
        # A document's end is a token of the corpus, and pays for the next document's CLS.
        marks = {"none": 2 + ends, "next": 3 + 2 * ends, "order": 7 + 2 * ends}[self.pairs]
        return max(self.length - marks, self.length // 2)

    def frame(
        self,
        windows: np.ndarray,
        states: np.ndarray,
        read_windows: Callable[[Sequence[int]], np.ndarray],
        window_count: int,
    ) -> Framed:
        """Frames int32 `windows [rows, tokens]`, each with its row of the random `states`.

        False second texts come from `read_windows`, at numbers below `window_count`. Where a row
        is short of capacity, texts go without pairing, and then without their SEP.
        """
        from pretrain.data.kernels import pairs as kernels

        tokenizer, paired_windows = self.tokenizer, windows
        documents = find_documents(windows, tokenizer.end_id)
        if np.bincount(documents.rows, documents.sizes + 1).max(initial=0) > self.length:
            raise ValueError(f"Windows of {windows.shape[1]} do not fit rows of {self.length}.")
        splits = np.full((len(documents.bounds), 4), NO_LABEL)
        if self.pairs == "order":
            kinds = self._sentences.find_edges(windows)
            kernels.choose_order_pairs(states, kinds, *documents, splits)
        elif self.pairs == "next":
            paired_windows = self._choose_next_pairs(
                windows, documents, states, read_windows, window_count, splits
            )
        output = np.zeros((len(Framed._fields), len(windows), self.length), np.int32)
        output[0], output[-1] = PADDING, NO_LABEL
        options = self.pairs == "order", tokenizer.cls_id, tokenizer.sep_id
        kernels.frame_rows(windows, paired_windows, *documents, splits, *options, output)
        return Framed(*output)

    def _choose_next_pairs(
        self,
        windows: np.ndarray,
        documents: Documents,
        states: np.ndarray,
        read_windows: Callable[[Sequence[int]], np.ndarray],
        window_count: int,
        splits: np.ndarray,
    ) -> np.ndarray:
        """Fills `splits`, and returns `windows` with the false second texts substituted.

        Only meaning may distinguish the labels, so a true pair also needs a false text to exist.
        A row's next request depends on its last candidate, so all rows advance in rounds.
        """
        from pretrain.data.kernels import pairs as kernels

        kinds, paired_windows = self._sentences.find_edges(windows), windows.copy()
        splits[:, [0, 2]] = documents.bounds
        progress, requests = np.zeros((len(windows), 2), np.int64), np.empty(len(windows), np.int64)
        progress[:, 0] = documents.offsets[:-1]
        while True:
            kernels.request_candidates(
                states, kinds, *documents, window_count, progress, splits, requests
            )
            if not len(rows := np.flatnonzero(requests != kernels.NO_REQUEST)):
                break
            candidates = read_windows(requests[rows].tolist())
            layout = find_documents(candidates, self.tokenizer.end_id)
            searched = rows, candidates, self._sentences.find_edges(candidates), *layout
            kernels.match_candidates(*searched, windows, kinds, progress, splits, paired_windows)

        # Only a true second text would tend to end with its sentence, so neither does.
        rows, paired = documents.rows, np.flatnonzero(splits[:, 3] != NO_LABEL)
        while len(paired):
            last_tokens = paired_windows[rows[paired], splits[paired, 2] - 1]
            paired = paired[self._sentences.find_ends(last_tokens)]
            splits[paired, 2] -= 1
        return paired_windows

    @cached_property
    def _sentences(self) -> SentenceFinder:
        return SentenceFinder(self.tokenizer)
