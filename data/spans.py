"""T5's span corruption: spans of a text become sentinels, and the target spells them out."""

import bisect
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Ge, Interval

from pretrain.data.packing import create_packed_rows, expected_ends, find_documents
from pretrain.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class SpanSettings:
    rate: Annotated[float, Interval(gt=0, le=0.9)] = 0.15
    """Share of the tokens that T5's spans hide."""
    mean_length: Annotated[float, Ge(1)] = 3.0
    """Tokens in a span, on average."""

    def sizes(self, tokens: int) -> tuple[int, int]:
        """How many of a text's tokens are hidden, and in how many spans."""
        noise = min(max(round(self.rate * tokens), 1), tokens - 1)
        return noise, min(max(round(noise / self.mean_length), 1), noise, tokens - noise)

    def lengths(self, tokens: int) -> tuple[int, int]:
        """Of the input and of the target, each with its end token."""
        noise, spans = self.sizes(tokens)
        return tokens - noise + spans + 1, noise + spans + 1

    def raw_length(self, input_length: int) -> int:
        """The most tokens whose input fits."""
        options = range(1, 20 * input_length)
        return bisect.bisect_right(options, input_length, key=lambda n: self.lengths(n)[0])


@dataclass(frozen=True)
class Corrupter:
    """Each document in a window is corrupted by itself, and is a segment of both rows."""

    tokenizer: Tokenizer
    length: int
    settings: SpanSettings

    def window(self, tokens_per_document: float) -> int:
        """Each further document in a row may round its number of spans up."""
        ends = expected_ends(self.settings.raw_length(self.length), tokens_per_document)
        return self.settings.raw_length(max(self.length - 2 * ends, self.length // 2))

    def target_length(self, window: int) -> int:
        """With room for the end and one more span of each document that `window` allows for."""
        inputs, targets = self.settings.lengths(window)
        return targets + 2 * (self.length - inputs)

    def corrupt(self, windows: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and the targets, each `[rows, 2, its length]`: tokens and their segments.

        In a crowded row, spans grow until the input fits. What still does not fit is truncated.
        """
        from pretrain.data.kernels.spans import corrupt_rows

        end_id, (row_count, window_length) = self.tokenizer.end_id, windows.shape
        documents = find_documents(windows, end_id)
        lengths, inverse = np.unique(documents.sizes, return_inverse=True)
        sizes = np.zeros((len(lengths), 3), np.int64)
        for row, length in zip(sizes, lengths.tolist(), strict=True):
            noise, spans = self.settings.sizes(length)
            row[:] = length - noise, noise, spans
        sentinel_ids = np.array(self.tokenizer.sentinel_ids, np.int64)
        if (max_spans := sizes[:, 2].max(initial=0)) > len(sentinel_ids):
            raise ValueError(f"A text has {max_spans} spans, for {len(sentinel_ids)} sentinels.")

        inputs = create_packed_rows(row_count, self.length)
        targets = create_packed_rows(row_count, self.target_length(window_length))
        arguments = states, windows, *documents, sizes[inverse], sentinel_ids, end_id
        corrupt_rows(*arguments, np.empty((3, window_length), np.int32), inputs, targets)
        return inputs, targets
