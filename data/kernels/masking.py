"""Kernels that choose and hide a masked model's targets, for `pretrain.data.masking`."""

import numpy as np

from pretrain.data.kernels.random import draw_uniform, inner, kernel, to_int64

TOKEN, WORD, SPAN = range(3)
_NONE = -1


@inner
def _find_units(
    word_starts: np.ndarray,
    unit: int,
    span_thresholds: np.ndarray,
    samples: np.ndarray,
    unit_starts: np.ndarray,
) -> int:
    """Unit `i` is the columns from `unit_starts[i]` to `unit_starts[i + 1]`. Returns the count."""
    length, count = len(word_starts), 1
    unit_starts[0] = 0
    for column in range(1, length):
        unit_starts[count] = column
        count += word_starts[column]
    if unit == SPAN:
        word_count, word, count = count, 0, 0
        while word < word_count:
            unit_starts[count] = unit_starts[word]
            word += 1
            for index in range(len(span_thresholds)):
                word += span_thresholds[index] < samples[count]
            count += 1
    unit_starts[count] = length
    return count


@inner
def _choose_units(
    allowed: np.ndarray,
    priorities: np.ndarray,
    unit_count: int,
    budget: int,
    keep_whole: bool,
    scratch: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """Takes units by ascending priority until `budget` tokens are chosen.

    A unit that exceeds the budget is skipped with `keep_whole`, and is otherwise truncated.
    Priorities are uniform, so a bucket sort takes linear time, and few buckets need sorting.
    """
    unit_starts, heads, links = scratch[0], scratch[1], scratch[2]
    for bucket in range(unit_count + 1):
        heads[bucket] = _NONE
    for unit in range(unit_count):
        bucket = to_int64(priorities[unit] * unit_count)
        links[unit], heads[bucket] = heads[bucket], unit
    for bucket in range(unit_count + 1):
        while heads[bucket] != _NONE:
            if budget == 0:
                return
            unit = other = heads[bucket]
            predecessor = _NONE
            while links[other] != _NONE:
                if priorities[links[other]] <= priorities[unit]:
                    unit, predecessor = links[other], other
                other = links[other]
            if predecessor == _NONE:
                heads[bucket] = links[unit]
            else:
                links[predecessor] = links[unit]

            size = 0
            for column in range(unit_starts[unit], unit_starts[unit + 1]):
                size += allowed[column]
            if size <= budget or not keep_whole:
                for column in range(unit_starts[unit], unit_starts[unit + 1]):
                    if allowed[column] and budget > 0:
                        chosen[column] = True
                        budget -= 1


@kernel
def mask_rows(
    states: np.ndarray,
    allowed: np.ndarray,
    word_starts: np.ndarray,
    budgets: np.ndarray,
    unit: int,
    span_thresholds: np.ndarray,
    hidden_fraction: float,
    changed_fraction: float,
    mask_id: int,
    ordinary_ids: np.ndarray,
    samples: np.ndarray,
    scratch: np.ndarray,
    tokens: np.ndarray,
    chosen: np.ndarray,
    hidden: np.ndarray,
) -> None:
    """Masks `tokens` in place, and sets `chosen` and `hidden`. All are `[rows, length]`.

    `samples` is float64 `[4, length]` and `scratch` is int64 `[3, length + 1]`.
    """
    length = tokens.shape[1]
    for row in range(len(tokens)):
        state = states[row]
        for purpose in range(4):
            for column in range(length):
                samples[purpose, column] = draw_uniform(state)
        count = _find_units(word_starts[row], unit, span_thresholds, samples[1], scratch[0])
        budget = budgets[row]
        _choose_units(allowed[row], samples[0], count, budget, unit == WORD, scratch, chosen[row])

        run = -1
        for column in range(length):
            if not chosen[row, column]:
                continue
            # Adjacent spans form one run, whose tokens all get the same treatment.
            run += column == 0 or not chosen[row, column - 1]
            treatment = samples[2, run if unit == SPAN else column]
            if treatment < hidden_fraction:
                tokens[row, column], hidden[row, column] = mask_id, True
            elif treatment < changed_fraction:
                tokens[row, column] = ordinary_ids[to_int64(samples[3, column] * len(ordinary_ids))]


@kernel
def list_columns(is_marked: np.ndarray, output: np.ndarray) -> None:
    """Fills each row of `output` with the marked columns in order, followed by the others."""
    for row in range(len(output)):
        count = 0
        for phase in range(2):
            for column in range(is_marked.shape[1]):
                if count == output.shape[1]:
                    break
                output[row, np.uint64(count)] = column
                count += is_marked[row, column] == (phase == 0)
