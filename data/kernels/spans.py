"""Kernels that corrupt an encoder-decoder's input: T5's spans, MASS and BART."""

import numpy as np

from pretrain.data.kernels.random import (
    draw_integer,
    draw_permutation,
    draw_poisson,
    draw_sample_counts,
    draw_uniform,
    inner,
    kernel,
    to_int64,
)


@inner
def _grow_spans(sizes: np.ndarray, start: int, stop: int, length: int) -> None:
    """Moves clean tokens into spans, one at a time, until the row's input fits `length`."""
    excess = -length
    for document in range(start, stop):
        excess += sizes[document, 0] + sizes[document, 2] + 1
    for _ in range(excess):
        best, best_spare = start, 0
        for document in range(start, stop):
            spare = sizes[document, 0] - sizes[document, 2]
            if sizes[document, 2] > 0 and spare > best_spare:
                best, best_spare = document, spare
        if best_spare == 0:
            return
        sizes[best, 0] -= 1
        sizes[best, 1] += 1


@inner
def _draw_run_ends(
    state: np.ndarray, total: int, count: int, order: np.ndarray, is_end: np.ndarray
) -> None:
    """Splits `total` tokens into `count` nonempty runs. Every such split is equally likely."""
    draw_permutation(state, total - 1, order)
    for index in range(total):
        is_end[index] = index == total - 1
    for index in range(count - 1):
        is_end[order[index]] = True


@inner
def _append_token(row: np.ndarray, size: int, token: int, segment: int) -> int:
    """`row` is `[2, length]`, tokens and segments. A token beyond `length` is dropped."""
    if size < row.shape[1]:
        row[0, np.uint64(size)], row[1, np.uint64(size)] = token, segment
    return size + 1


@kernel
def corrupt_rows(
    states: np.ndarray,
    windows: np.ndarray,
    bounds: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    sentinel_ids: np.ndarray,
    end_id: int,
    scratch: np.ndarray,
    inputs: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Fills `inputs` and `targets`, each `[rows, 2, its length]`.

    A document's `sizes` are its counts of clean tokens, noise tokens and spans. Runs alternate, a
    clean one first. `scratch` is int32 `[3, window length]`.
    """
    order, clean_ends, noise_ends = scratch[0], scratch[1], scratch[2]
    for row in range(len(states)):
        _grow_spans(sizes, offsets[row], offsets[row + 1], inputs.shape[2])
        window, input_row, target_row = windows[row], inputs[row], targets[row]
        input_size = target_size = to_int64(0)
        for document in range(offsets[row], offsets[row + 1]):
            if input_size >= inputs.shape[2]:
                break
            segment, span_count = document - offsets[row] + 1, sizes[document, 2]
            if span_count:
                _draw_run_ends(states[row], sizes[document, 0], span_count, order, clean_ends)
                _draw_run_ends(states[row], sizes[document, 1], span_count, order, noise_ends)
            clean_index = noise_index = span = 0
            in_span = False
            for column in range(bounds[document, 0], bounds[document, 1]):
                token = to_int64(window[column])
                if in_span:
                    target_size = _append_token(target_row, target_size, token, segment)
                    in_span = not noise_ends[noise_index]
                    noise_index += 1
                    continue
                input_size = _append_token(input_row, input_size, token, segment)
                if span_count and clean_ends[clean_index]:
                    input_size = _append_token(input_row, input_size, sentinel_ids[span], segment)
                    target_size = _append_token(
                        target_row, target_size, sentinel_ids[span], segment
                    )
                    in_span, span = True, span + 1
                clean_index += 1
            input_size = _append_token(input_row, input_size, end_id, segment)
            target_size = _append_token(target_row, target_size, end_id, segment)


@kernel
def mask_fragments(
    states: np.ndarray,
    windows: np.ndarray,
    bounds: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    hidden_fraction: float,
    changed_fraction: float,
    ordinary_ids: np.ndarray,
    mask_id: int,
    end_id: int,
    samples: np.ndarray,
    inputs: np.ndarray,
    targets: np.ndarray,
    hidden: np.ndarray,
) -> None:
    """MASS: masks one run of `sizes[document]` tokens. `samples` is float64 `[window length]`."""
    for row in range(len(states)):
        state, input_row, target_row = states[row], inputs[row], targets[row]
        input_size = target_size = to_int64(0)
        for document in range(offsets[row], offsets[row + 1]):
            start, stop, size = bounds[document, 0], bounds[document, 1], sizes[document]
            segment = document - offsets[row] + 1
            first = start + draw_integer(state, stop - start - size + 1)
            for column in range(first, first + size):
                samples[column] = draw_uniform(state)
            for column in range(start, stop):
                token = to_int64(windows[row, column])
                if first <= column < first + size:
                    random_token = ordinary_ids[draw_integer(state, len(ordinary_ids))]
                    is_hidden = samples[column] < hidden_fraction
                    if target_size < hidden.shape[1]:
                        hidden[row, target_size] = is_hidden
                    target_size = _append_token(target_row, target_size, token, segment)
                    if samples[column] < changed_fraction:
                        token = mask_id if is_hidden else random_token
                input_size = _append_token(input_row, input_size, token, segment)
            input_size = _append_token(input_row, input_size, end_id, segment)
            target_size = _append_token(target_row, target_size, end_id, segment)


@inner
def _shuffle_sentences(
    state: np.ndarray, edges: np.ndarray, start: int, stop: int, scratch: np.ndarray
) -> None:
    """Lists a document's columns in `scratch[0]`, with its sentences in a random order."""
    columns, ranks, starts, sentences = scratch[0], scratch[1], scratch[2], scratch[3]
    count = size = to_int64(0)
    for column in range(start, stop):
        starts[count] = column
        count += column == start or edges[column] != 0
    starts[count] = stop
    draw_permutation(state, count, ranks)
    for sentence in range(count):
        sentences[ranks[sentence]] = sentence
    for rank in range(count):
        for column in range(starts[sentences[rank]], starts[sentences[rank] + 1]):
            columns[size] = column
            size += 1


@inner
def _draw_span_ends(state: np.ndarray, budget: int, mean_length: float, ends: np.ndarray) -> int:
    """Span `i` runs from `ends[i]` to `ends[i + 1]`, the last up to `budget`. Returns the count."""
    ends[0] = count = total = 0
    for index in range(budget):
        total += draw_poisson(state, mean_length)
        if ends[count] < budget:
            count += 1
            ends[count] = total if total < budget and index < budget - 1 else budget
    return count


@kernel
def infill_spans(
    states: np.ndarray,
    windows: np.ndarray,
    bounds: np.ndarray,
    offsets: np.ndarray,
    budgets: np.ndarray,
    sentence_edges: np.ndarray,
    mean_length: float,
    mask_id: int,
    end_id: int,
    scratch: np.ndarray,
    inputs: np.ndarray,
    targets: np.ndarray,
    hidden: np.ndarray,
) -> None:
    """BART: replaces spans of `budgets[document]` tokens in all, each with one mask.

    A span of length 0 inserts a mask. `scratch` is int32 `[5, window length + 1]`, and a target
    row is longer than a window.
    """
    columns, order, ends, gap_counts = scratch[0], scratch[1], scratch[2], scratch[3]
    for row in range(len(states)):
        state, window, input_row, target_row = states[row], windows[row], inputs[row], targets[row]
        input_size = target_size = to_int64(0)
        for document in range(offsets[row], offsets[row + 1]):
            start, stop = bounds[document, 0], bounds[document, 1]
            segment, kept_count = document - offsets[row] + 1, stop - start - budgets[document]
            _shuffle_sentences(state, sentence_edges[row], start, stop, scratch)
            span_count = _draw_span_ends(state, budgets[document], mean_length, ends)
            draw_permutation(state, span_count, order)
            # Each span goes in a gap between kept tokens, and alone unless gaps are too few.
            draw_sample_counts(state, kept_count + 1, span_count, scratch[4], gap_counts)
            span = index = 0
            for gap in range(kept_count + 1):
                for _ in range(gap_counts[gap]):
                    input_size = _append_token(input_row, input_size, mask_id, segment)
                    for _ in range(ends[order[span]], ends[order[span] + 1]):
                        hidden[row, target_size + columns[index] - start] = True
                        index += 1
                    span += 1
                token = window[columns[index]] if gap < kept_count else end_id
                input_size = _append_token(input_row, input_size, token, segment)
                index += 1
            for column in range(start, stop + 1):
                token = window[column] if column < stop else end_id
                target_size = _append_token(target_row, target_size, token, segment)
