"""Where documents begin in rows of packed tokens."""

from typing import NamedTuple

import numpy as np

PADDING = -1


def document_layout(tokens: np.ndarray, end_id: int) -> tuple[np.ndarray, np.ndarray]:
    """The segments and positions of `tokens`, each int32 `[rows, length]`.

    An `end_id` is the first input of the next document, so it opens a segment at position 0.
    Segments count from 1 in each row. Padding has segment 0 and position 0.
    """
    opens = tokens == end_id
    opens[:, :1] = True
    columns = np.arange(tokens.shape[1], dtype=np.int32)
    segments = np.cumsum(opens, axis=1, dtype=np.int32)
    positions = columns - np.maximum.accumulate(columns * opens, axis=1)
    real = tokens != PADDING
    return segments * real, positions * real


class Documents(NamedTuple):
    """The parts of documents in a batch of windows, without their end tokens and padding."""

    bounds: np.ndarray
    """int64 `[documents, 2]`: the columns at which each starts and stops."""
    offsets: np.ndarray
    """int64 `[rows + 1]`: row `i` has the documents from `offsets[i]` to `offsets[i + 1]`."""

    @property
    def rows(self) -> np.ndarray:
        """The row of each document."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @property
    def sizes(self) -> np.ndarray:
        return self.bounds[:, 1] - self.bounds[:, 0]


def find_documents(windows: np.ndarray, end_id: int) -> Documents:
    row_count, length = windows.shape
    is_text = np.zeros((row_count, length + 2), bool)
    is_text[:, 1:-1] = (windows != end_id) & (windows != PADDING)
    rows, columns = np.divmod(np.flatnonzero(is_text[:, 1:] != is_text[:, :-1]), length + 1)
    return Documents(columns.reshape(-1, 2), np.searchsorted(rows[::2], np.arange(row_count + 1)))


def create_packed_rows(row_count: int, length: int) -> np.ndarray:
    """int32 `[rows, 2, length]`: tokens and their segments, all of them padding."""
    rows = np.zeros((row_count, 2, length), np.int32)
    rows[:, 0] = PADDING
    return rows


def expected_ends(length: int, tokens_per_document: float) -> int:
    """A number of documents' ends that few windows of this length exceed."""
    mean = length / tokens_per_document
    return int(np.ceil(mean + mean**0.5))
