"""The kernel that chooses InfoWord's n-grams, for `pretrain.data.ngrams`."""

import numpy as np

from pretrain.data.kernels.random import draw_integer, kernel


@kernel
def cut_ngrams(
    states: np.ndarray,
    tokens: np.ndarray,
    segments: np.ndarray,
    sizes: np.ndarray,
    budgets: np.ndarray,
    cls_id: int,
    sep_id: int,
    scratch: np.ndarray,
    is_free: np.ndarray,
    ngram_rows: np.ndarray,
    slots: np.ndarray,
) -> None:
    """Cuts n-grams of up to `sizes [rows, slots]` out of the free tokens, and clears `is_free`.

    `ngram_rows [3, rows, capacity]` gets their tokens, positions and segments. `slots` is
    `[3, rows, slots]`: each n-gram's size, the column of its CLS, and that of its text's CLS.
    `scratch` is int64 `[2, length + 1]`.
    """
    length, free_counts, starts = tokens.shape[1], scratch[0], scratch[1]
    for row in range(len(tokens)):
        row_segments, free = segments[row], is_free[row]
        for segment in range(length + 1):
            free_counts[segment] = 0
        for column in range(length):
            free_counts[row_segments[column]] += free[column]
        used = cut_count = 0
        for slot in range(sizes.shape[1]):
            max_free = 0
            for segment in range(length + 1):
                max_free = max(max_free, free_counts[segment])
            size = min(sizes[row, slot], max_free - 1, ngram_rows.shape[2] - used - 2)
            if size < 1 or (slot > 0 and cut_count + size / 2 > budgets[row]):
                break
            run = start_count = 0
            for column in range(length):
                is_usable = free[column] & (free_counts[np.uint64(row_segments[column])] > size)
                run = (run + 1) * is_usable
                starts[np.uint64(start_count)] = column + 1 - size
                start_count += run >= size
            if start_count == 0:
                continue

            text_start = start = starts[draw_integer(states[row], start_count)]
            while text_start > 0 and row_segments[text_start - 1] == row_segments[start]:
                text_start -= 1
            slots[0, row, slot], slots[1, row, slot], slots[2, row, slot] = size, used, text_start
            ngram_rows[0, row, used], ngram_rows[0, row, used + size + 1] = cls_id, sep_id
            for index in range(size):
                ngram_rows[0, row, used + 1 + index] = tokens[row, start + index]
                free[start + index] = False
                free_counts[row_segments[start + index]] -= 1
            for position in range(size + 2):
                ngram_rows[1, row, used + position] = position
                ngram_rows[2, row, used + position] = slot + 1
            used, cut_count = used + size + 2, cut_count + size
