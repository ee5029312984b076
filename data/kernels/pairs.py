"""Kernels that choose sentence pairs and frame them, for `pretrain.data.pairs`.

`bounds` and `offsets` are those of `Documents`, and `kinds` are sentence edge kinds. A document's
`split` is `[first_start, second_start, second_stop, label]`, in columns of its window.
"""

import numpy as np

from pretrain.data.kernels.random import draw_integer, inner, kernel, to_int64
from pretrain.data.pairs import NO_LABEL

NO_REQUEST = -1
MAX_ATTEMPTS = 10
"""Windows that are searched for one document's false second text."""


@inner
def _count_edges(kinds: np.ndarray, start: int, stop: int, kind: int) -> int:
    """Edges inside a document: those of `kind`, or of any kind if it is 0."""
    count = 0
    for column in range(start + 1, stop):
        count += (kinds[column] != 0) & ((kinds[column] == kind) | (kind == 0))
    return count


@inner
def _find_edge(kinds: np.ndarray, start: int, stop: int, kind: int, index: int) -> int:
    """The column of edge `index` among those that `_count_edges` counts, or `stop`."""
    for column in range(start + 1, stop):
        if kinds[column] != 0 and (kinds[column] == kind or kind == 0):
            if index == 0:
                return column
            index -= 1
    return stop


@inner
def _draw_cut(state: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """A random edge of a document and a random label, or `NO_LABEL` if it has no edge."""
    any_kind = to_int64(0)
    count = _count_edges(kinds, start, stop, any_kind)
    if count == 0:
        return stop, NO_LABEL
    cut = _find_edge(kinds, start, stop, any_kind, draw_integer(state, count))
    return cut, draw_integer(state, to_int64(2))


@kernel
def choose_order_pairs(
    states: np.ndarray,
    kinds: np.ndarray,
    bounds: np.ndarray,
    offsets: np.ndarray,
    splits: np.ndarray,
) -> None:
    """A window starts and ends within sentences, which would reveal the order.

    So a pair lies between the first and the last edge of one kind.
    """
    for row in range(len(states)):
        state, row_kinds = states[row], kinds[row]
        for document in range(offsets[row], offsets[row + 1]):
            start, stop = bounds[document, 0], bounds[document, 1]
            cut, label = _draw_cut(state, row_kinds, start, stop)
            if label == NO_LABEL:
                continue
            kind = to_int64(row_kinds[cut])
            count = _count_edges(row_kinds, start, stop, kind)
            if count >= 3:
                middle = 1 + draw_integer(state, count - 2)
                splits[document, 0] = _find_edge(row_kinds, start, stop, kind, to_int64(0))
                splits[document, 1] = _find_edge(row_kinds, start, stop, kind, middle)
                splits[document, 2] = _find_edge(row_kinds, start, stop, kind, count - 1)
                splits[document, 3] = label


@kernel
def request_candidates(
    states: np.ndarray,
    kinds: np.ndarray,
    bounds: np.ndarray,
    offsets: np.ndarray,
    window_count: int,
    progress: np.ndarray,
    splits: np.ndarray,
    requests: np.ndarray,
) -> None:
    """For each row, draws the number of the next window to search for a false second text.

    A row's `progress` is its current document, and the attempts made for that document.
    """
    for row in range(len(states)):
        document, attempts = progress[row, 0], progress[row, 1]
        if attempts == MAX_ATTEMPTS:
            splits[document, 3] = NO_LABEL
            document, attempts = document + 1, 0
        while attempts == 0 and document < offsets[row + 1]:
            start, stop = bounds[document, 0], bounds[document, 1]
            cut, label = _draw_cut(states[row], kinds[row], start, stop)
            if label != NO_LABEL:
                splits[document, 1], splits[document, 3] = cut, label
                break
            document += 1
        requests[row] = NO_REQUEST
        if document < offsets[row + 1]:
            requests[row] = draw_integer(states[row], window_count)
            attempts += 1
        progress[row, 0], progress[row, 1] = document, attempts


@kernel
def match_candidates(
    rows: np.ndarray,
    candidates: np.ndarray,
    candidate_kinds: np.ndarray,
    candidate_bounds: np.ndarray,
    candidate_offsets: np.ndarray,
    windows: np.ndarray,
    kinds: np.ndarray,
    progress: np.ndarray,
    splits: np.ndarray,
    paired_windows: np.ndarray,
) -> None:
    """Searches each candidate window for other text of the true second text's length and edge kind.

    With label 1, a match replaces the true text in `paired_windows`.
    """
    for index in range(len(rows)):
        row = rows[index]
        document = progress[row, 0]
        cut = splits[document, 1]
        size, kind = splits[document, 2] - cut, to_int64(kinds[row, cut])
        for candidate in range(candidate_offsets[index], candidate_offsets[index + 1]):
            start, stop = candidate_bounds[candidate, 0], candidate_bounds[candidate, 1]
            edge = _find_edge(candidate_kinds[index], start, stop, kind, to_int64(0))
            if edge + size > stop:
                continue
            common = 0
            while common < size and candidates[index, edge + common] == windows[row, cut + common]:
                common += 1
            if common < size:
                for column in range(size * splits[document, 3]):
                    paired_windows[row, cut + column] = candidates[index, edge + column]
                progress[row, 0], progress[row, 1] = document + 1, 0
                break


@inner
def _copy_tokens(source: np.ndarray, start: int, stop: int, output: np.ndarray, size: int) -> int:
    for column in range(stop - start):
        output[np.uint64(size + column)] = source[np.uint64(start + column)]
    return size + stop - start


@kernel
def frame_rows(
    windows: np.ndarray,
    paired_windows: np.ndarray,
    bounds: np.ndarray,
    offsets: np.ndarray,
    splits: np.ndarray,
    is_order: bool,
    cls_id: int,
    sep_id: int,
    output: np.ndarray,
) -> None:
    """Fills `output [5, rows, length]`, the fields of `Framed`. Every row's documents must fit."""
    for row in range(len(windows)):
        tokens, capacity = output[0, row], output.shape[2]
        for document in range(offsets[row], offsets[row + 1]):
            capacity -= bounds[document, 1] - bounds[document, 0] + 1
        size = segment = to_int64(0)
        for document in range(offsets[row], offsets[row + 1]):
            start, stop = bounds[document, 0], bounds[document, 1]
            split = splits[document]
            # Sentence order also frames the text before and after its pair, as single texts.
            has_pair = split[3] != NO_LABEL and capacity >= (6 if is_order else 2)
            example_count = 3 if has_pair and is_order else 1
            capacity += stop - start + 1
            for example in range(example_count):
                first, second, label = (start, stop), (stop, stop), NO_LABEL
                if has_pair and example == example_count // 2:
                    first, second, label = (split[0], split[1]), (split[1], split[2]), split[3]
                    if is_order and label == 1:
                        first, second = second, first
                elif has_pair:
                    first = (start, split[0]) if example == 0 else (split[2], stop)

                origin, first_size = size, first[1] - first[0]
                tokens[size] = cls_id
                size = _copy_tokens(windows[row], first[0], first[1], tokens, size + 1)
                if capacity > first_size + 1:
                    tokens[size] = sep_id
                    size += 1
                if label != NO_LABEL:
                    size = _copy_tokens(paired_windows[row], second[0], second[1], tokens, size)
                    tokens[size] = sep_id
                    size += 1
                segment += 1
                for position in range(size - origin):
                    column = np.uint64(origin + position)
                    output[1, row, column] = position
                    output[2, row, column] = position >= first_size + 2
                    output[3, row, column] = segment
                output[4, row, origin] = label
                capacity -= size - origin
