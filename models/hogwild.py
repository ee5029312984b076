"""fastText's update loop for CPU threads, which share the two tables without locks.

It is the Numba twin of `hierarchical_softmax.train`, and takes one example at a time.
"""

import math
from typing import NamedTuple

import numpy as np

from pretrain.models.huffman import NO_TURN
from pretrain.models.rows import add, clear, dot, exp, inner, kernel, new_table, prefetch
from pretrain.models.updates import MOST_ERRORS, ONE_VERSUS_ALL, PATHS, SATURATION, SOFTMAX, Updates

_HIDDEN, _GRADIENT, _TOTAL, _RING = range(4)
"""The rows of a thread's own small table."""
_AHEAD = 16
"""How many input rows are on their way from memory."""
_MEASURE_EVERY = 16
"""The loss costs a logarithm for each decision and is only shown, so a sample will do."""
_GOLDEN_RATIO = (1 + 5**0.5) / 2
SMALL_ERROR = 1 / 128
"""The `least` with which threads gain from each other, and scores stay the same."""


class _Scratch(NamedTuple):
    work: np.ndarray
    scores: np.ndarray
    least: np.float32
    phase: np.ndarray
    """Its first number, from 0 to 1, says where the sampling of small errors starts."""


def train(
    inputs: np.ndarray,
    outputs: np.ndarray,
    updates: Updates,
    layer: int,
    averaged: bool,
    least: float = 0,
) -> float:
    """Changes both tables in place, and returns an estimate of the mean loss.

    `averaged` divides the gradient among an example's rows. Otherwise each gets all of it.

    Writing an output row takes it out of the other cores' caches, and most errors are tiny. So
    errors below `least` are sampled in proportion to their size, and then count as `least`. That
    leaves the expected update as it was.
    """
    count = updates.paths.shape[1] if layer == PATHS else len(outputs)
    # Small arrays of their own could share a cache line with another thread's.
    scores, phase = new_table(1, count)[0, :count], new_table(1, 1)[0]
    phase[0] = updates.first_rate * 1e9 % 1
    steps = np.arange(len(updates.windows))[:, None]
    reach = int(np.abs(updates.windows - steps).max(initial=0))
    work = new_table(_RING + 2 * (1 << (2 * reach).bit_length()), inputs.shape[1])
    scratch = _Scratch(work, scores, np.float32(least), phase)
    if len(updates.windows):
        return _train_windows(inputs, outputs, updates, layer, reach, scratch)
    return _train_bags(inputs, outputs, updates, layer, averaged, scratch)


@inner
def _sigmoid(score: float) -> np.float32:
    one, limit = np.float32(1), np.float32(SATURATION)
    return np.float32(0) if score < -limit else one if score > limit else one / (one + exp(-score))


@inner
def _softplus(score: float) -> float:
    return (abs(score) + score) / 2 + math.log1p(math.exp(-abs(score)))


@inner
def _learn(
    outputs: np.ndarray,
    updates: Updates,
    layer: int,
    first: int,
    last: int,
    rate: np.float32,
    scratch: _Scratch,
    measure: bool,
) -> float:
    """Predicts `targets[first:last]`, moves the output rows, and leaves the hidden's gradient."""
    targets, paths, loss = updates.targets, updates.paths, 0.0
    target, work, scores = targets[first], scratch.work, scratch.scores
    clear(work, _GRADIENT)
    phase = scratch.phase[0] + np.float32(_GOLDEN_RATIO)
    scratch.phase[0] = phase - np.floor(phase)
    owed = scratch.phase[0] * scratch.least
    if layer == PATHS:
        upcoming = targets[min(first + 1, len(targets) - 1)]
        depth = 0
        while depth < paths.shape[1] and paths[target, depth] != NO_TURN:
            prefetch(outputs, paths[upcoming, depth] >> 1)
            scores[depth] = dot(outputs, paths[target, depth] >> 1, work, _HIDDEN)
            depth += 1
        for level in range(depth):
            right = paths[target, level] & 1
            if measure:
                loss += _softplus(-scores[level] if right else scores[level])
            scores[level] = np.float32(right) - _sigmoid(scores[level])
        for level in range(depth):
            owed = _move(outputs, paths[target, level] >> 1, scores[level], rate, scratch, owed)
        return loss

    highest = np.float32(-np.inf)
    for row in range(len(scores)):
        scores[row] = dot(outputs, row, work, _HIDDEN)
        highest = max(highest, scores[row])
    if layer == SOFTMAX:
        loss, total = highest - scores[target], np.float32(0)
        for row in range(len(scores)):
            scores[row] = exp(scores[row] - highest)
            total += scores[row]
        for row in range(len(scores)):
            scores[row] /= -total
        scores[target] += 1
        loss += math.log(total)
    else:
        if measure:
            for row in range(len(scores)):
                loss += _softplus(scores[row]) if not scores[row] < -SATURATION else 0.0
            for index in range(first, last):
                loss -= scores[targets[index]]
        for row in range(len(scores)):
            scores[row] = -_sigmoid(scores[row])
        for index in range(first, last):
            # Worked out afresh, so that a label which is there twice counts once.
            row = targets[index]
            scores[row] = 1 - _sigmoid(dot(outputs, row, work, _HIDDEN))
    for row in range(len(scores)):
        owed = _move(outputs, row, scores[row], rate, scratch, owed)
    wrong = np.float32(0)
    for row in range(len(scores) if layer == ONE_VERSUS_ALL else 0):
        wrong += abs(scores[row])
    if wrong > MOST_ERRORS:
        add(work, _GRADIENT, MOST_ERRORS / wrong - 1, work, _GRADIENT)
    return loss


@inner
def _move(
    outputs: np.ndarray,
    row: int,
    error: np.float32,
    rate: np.float32,
    scratch: _Scratch,
    owed: np.float32,
) -> np.float32:
    """`owed` adds up the small errors that have been passed over. Returns its new value."""
    least = scratch.least
    if abs(error) <= least:
        owed += abs(error)
        if owed <= least:
            return owed
        owed, error = owed - least, least if error > 0 else -least
    add(scratch.work, _GRADIENT, rate * error, outputs, row)
    add(outputs, row, rate * error, scratch.work, _HIDDEN)
    return owed


@inner
def _rate(updates: Updates, step: int) -> np.float32:
    done = step / (len(updates.row_starts) - 1)
    return np.float32(updates.first_rate + done * (updates.last_rate - updates.first_rate))


@kernel
def _train_bags(
    inputs: np.ndarray,
    outputs: np.ndarray,
    updates: Updates,
    layer: int,
    averaged: bool,
    scratch: _Scratch,
) -> float:
    """Classification and skipgram.

    Adding a gradient to every row adds it to their mean. So the mean follows a word's targets one
    by one, and the rows are read and written once for all of them.
    """
    rows, final, work = updates.rows, len(updates.rows) - 1, scratch.work
    loss, measured = 0.0, 0
    for step in range(len(updates.row_starts) - 1):
        start, end = updates.row_starts[step], updates.row_starts[step + 1]
        first, last = updates.target_starts[step], updates.target_starts[step + 1]
        if first == last:
            continue
        rate, measure = _rate(updates, step), step % _MEASURE_EVERY == 0
        share = 1 / (end - start)
        scale = share if averaged else 1.0
        clear(work, _HIDDEN)
        clear(work, _TOTAL)
        for index in range(start, end):
            prefetch(inputs, rows[min(index + _AHEAD, final)])
            add(work, _HIDDEN, share, inputs, rows[index])
        together = last - first if layer == ONE_VERSUS_ALL else 1
        for at in range(first, last, together):
            lost = _learn(outputs, updates, layer, at, at + together, rate, scratch, measure)
            add(work, _HIDDEN, scale, work, _GRADIENT)
            add(work, _TOTAL, scale, work, _GRADIENT)
            if measure:
                loss, measured = loss + lost, measured + 1
        for index in range(start, end):
            add(inputs, rows[index], 1.0, work, _TOTAL)
    return loss / max(measured, 1)


@kernel
def _train_windows(
    inputs: np.ndarray,
    outputs: np.ndarray,
    updates: Updates,
    layer: int,
    reach: int,
    scratch: _Scratch,
) -> float:
    """Cbow.

    A word's rows are read as it comes within reach and written as it leaves. In between, a ring
    holds their sum and the gradient that they are owed.
    """
    rows, starts, final = updates.rows, updates.row_starts, len(updates.rows) - 1
    work = scratch.work
    steps, ring = len(starts) - 1, (len(work) - _RING) // 2
    loss, measured = 0.0, 0
    for step in range(-reach, steps + reach):
        word = step + reach
        if word < steps:
            held = _RING + (word & (ring - 1))
            clear(work, held)
            clear(work, held + ring)
            for index in range(starts[word], starts[word + 1]):
                prefetch(inputs, rows[min(index + _AHEAD, final)])
                add(work, held, 1.0, inputs, rows[index])
        if 0 <= step < steps and updates.target_starts[step] < updates.target_starts[step + 1]:
            at = updates.target_starts[step]
            first, last = updates.windows[step, 0], updates.windows[step, 1]
            share = 1 / (starts[last] - starts[first] - starts[step + 1] + starts[step])
            clear(work, _HIDDEN)
            for word in range(first, last):
                if word != step:
                    add(work, _HIDDEN, share, work, _RING + (word & (ring - 1)))
            rate, measure = _rate(updates, step), step % _MEASURE_EVERY == 0
            lost = _learn(outputs, updates, layer, at, at + 1, rate, scratch, measure)
            if measure:
                loss, measured = loss + lost, measured + 1
            for word in range(first, last):
                if word != step:
                    held = _RING + (word & (ring - 1))
                    add(work, held, starts[word + 1] - starts[word], work, _GRADIENT)
                    add(work, held + ring, 1.0, work, _GRADIENT)
        word = step - reach
        if word >= 0:
            for index in range(starts[word], starts[word + 1]):
                add(inputs, rows[index], 1.0, work, _RING + ring + (word & (ring - 1)))
    return loss / max(measured, 1)
