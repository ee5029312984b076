"""Kernels that lay out XLNet's rows and draw their factorization orders."""

import numpy as np

from pretrain.data.kernels.random import draw_integer, draw_permutation, kernel


@kernel
def frame_rows(
    states: np.ndarray,
    windows: np.ndarray,
    segments: np.ndarray,
    counts: np.ndarray,
    min_cut: int,
    sep_id: int,
    cls_id: int,
    output: np.ndarray,
) -> None:
    """Writes `first SEP second SEP CLS` from the first `counts[row]` tokens of each window.

    `output` is `[3, rows, length]`: tokens, types and segments. A special token has the segment of
    the token before it.
    """
    for row in range(len(states)):
        count = counts[row]
        if count == 0:
            continue
        lowest = min_cut if min_cut < count else count
        cut = lowest + draw_integer(states[row], count + 1 - lowest)
        source = -1
        for column in range(count + 3):
            if column == cut or column > count:
                output[0, row, column] = cls_id if column == count + 2 else sep_id
            else:
                source += 1
                output[0, row, column] = windows[row, source]
            output[1, row, column] = 2 if column == count + 2 else column > cut
            output[2, row, column] = segments[row, source]


@kernel
def fill_permutations(states: np.ndarray, output: np.ndarray) -> None:
    """Draws a permutation of the columns into each row of `output`."""
    for row in range(len(states)):
        draw_permutation(states[row], output.shape[1], output[row])
