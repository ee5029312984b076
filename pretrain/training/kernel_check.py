"""Selects the attention kernel on the device: the fastest that agrees with plain attention."""

import logging
import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from pretrain.errors import UserError
from pretrain.hosts import gather
from pretrain.models.attention import attend
from pretrain.models.compute import Backend, Compute
from pretrain.models.mask import Mask
from pretrain.training.workload import Workload

log = logging.getLogger(__name__)

FALLBACKS: dict[Backend, Backend] = {"cudnn_packed": "cudnn", "cudnn": "xla", "splash": "xla"}
_TOLERANCE = {"float32": 2e-2, "bfloat16": 4e-2}  # A TPU kernel rounds float32 operands too.
_MAX_LENGTH = 4096  # The plain kernel's memory grows with the square.
_MAX_TIMED_SCORES = 2**27
_MIN_SPEEDUP = 1.2  # A fallback needs more memory, and noise should not change the selection.
_TIMED_CALLS = 8
_REJECTED = "The %s kernel %s, so it is not used."


class AttentionCase(NamedTuple):
    """What decides whether a kernel can compute a stack's attention."""

    length: int
    head_dim: int
    group_size: int = 1
    """Query heads for each key head."""
    has_bias: bool = False
    window: int | None = None


def select_kernel(compute: Compute, work: Workload, *, required: bool, rows: int = 0) -> Compute:
    """Return `compute` with its kernel or, unless that is `required`, a fallback.

    Given the `rows` of a micro-batch, the candidates are ranked by their time for them, unless
    the user has asked XLA for reproducible results.
    Each process tries a device of its own, and a failure on any rejects a kernel for all.
    """
    candidates = [compute]
    while not required and (fallback := FALLBACKS.get(candidates[-1].attention)):
        candidates.append(replace(compute, attention=fallback))
    is_reproducible = re.search(r"deterministic_ops(?!=(false|0))", os.environ.get("XLA_FLAGS", ""))
    if rows and len(candidates) > 1 and work.networks and not is_reproducible:
        candidates = _rank_by_time(candidates, work, rows)
    for candidate in candidates:
        if candidate.attention == "xla":
            return candidate
        failure = next(filter(None, gather(_find_failure(candidate, work))), None)
        if failure is None:
            return candidate
        if required:
            raise UserError(
                f"The {candidate.attention} kernel {failure}. Use --compute.attention xla."
            )
        log.warning(_REJECTED, candidate.attention, failure)
    return replace(compute, attention="xla")


def _rank_by_time(candidates: list[Compute], work: Workload, rows: int) -> list[Compute]:
    """Sort by the slowest process's time, and leave out any candidate that fails at this size."""
    costs = {}
    for index, candidate in enumerate(candidates):
        result: float | str
        try:
            result = _measure_seconds(candidate, work, rows)
        except Exception as error:  # Each kernel has its own way to refuse a device or a shape.
            result = _describe_error(error)
        results = gather(result)
        if failures := [result for result in results if isinstance(result, str)]:
            log.warning(_REJECTED, candidate.attention, failures[0])
        else:
            costs[candidate] = max(results) * _MIN_SPEEDUP**index
    return sorted(costs, key=costs.__getitem__)


def _describe_error(error: Exception) -> str:
    return f"does not run here ({type(error).__name__}: {str(error).strip()[:200]})"


def _get_cases(work: Workload) -> list[AttentionCase]:
    length = min(work.length, _MAX_LENGTH)
    cases = (
        AttentionCase(length, s.attention_width // s.heads, s.group_size, s.has_bias, s.window)
        for s in work.stacks
        if s.attention_width
    )
    return list(dict.fromkeys(cases))


def _find_failure(compute: Compute, work: Workload) -> str | None:
    try:
        error = np.max(
            [measure_kernel_error(compute, case) for case in _get_cases(work)], initial=0
        )
    except Exception as failure:  # Each kernel has its own way to refuse a device or a shape.
        return _describe_error(failure)
    if error <= _TOLERANCE[compute.precision]:
        return None
    return f"disagrees with plain attention on this device (relative error {error:.2g})"


def _attend_with_gradients(
    compute: Compute, mask: Mask, cotangent: Any, *operands: Any
) -> list[jax.Array]:
    """Return the output, and the gradients of `operands`: query, key, value and bias."""
    queries = np.s_[:, :, : mask.query_segments.shape[1]]

    def compute_output(query: Any, key: Any, value: Any, bias: Any) -> jax.Array:
        bias, scale = None if bias is None else bias[queries], query.shape[-1] ** -0.5
        output = attend(query[queries], key, value, mask, compute, bias, scale=scale)
        return output.astype(cotangent.dtype)

    output, backward = jax.vjp(compute_output, *operands)
    return jax.tree.leaves((output, backward(cotangent[queries])))


def measure_kernel_error(compute: Compute, case: AttentionCase) -> float:
    """Return the largest relative error of the output and the gradients, on packed, padded rows."""
    length, random = case.length, np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, "float32")

    cotangent, query = draw(2, 2, 2 * case.group_size, length, case.head_dim)
    key, value = draw(2, 2, 2, length, case.head_dim)
    bias = draw(1, 2 * case.group_size, length, length) if case.has_bias else None
    fractions = np.arange(length) / length
    packed, padded = 1 + np.searchsorted([0.1, 0.15, 0.6], fractions), fractions < 0.7
    segments: Any = np.stack([packed, padded]).astype("int32")
    masks = [Mask.causal(segments), Mask.bidirectional(segments)]
    if case.window:
        masks.append(Mask.bidirectional(segments, case.window))
    if case.has_bias:
        ranks = random.integers(0, 9, segments.shape, "int32")
        fewer = slice(length - length // 4)
        masks.append(Mask(segments[:, fewer], segments, ranks[:, fewer] - 1, ranks))
        masks.append(Mask.across(segments[:, fewer], segments))

    def compute_results(compute: Compute) -> list[np.ndarray]:
        def attend_all(masks: list[Mask], *arrays: Any) -> list[jax.Array]:
            *arrays_without_bias, bias = arrays
            return [
                result
                for mask in masks
                for result in _attend_with_gradients(
                    compute, mask, *arrays_without_bias, None if mask.order == "across" else bias
                )
            ]

        return jax.device_get(jax.jit(attend_all)(masks, cotangent, query, key, value, bias))

    # The rows have six documents, so four slots also test the packed kernel's further calls.
    actual = compute_results(replace(compute, document_slots=2))
    pairs = zip(actual, compute_results(Compute(compute.platform)), strict=True)
    errors = [abs(got - expected).max() / max(abs(expected).max(), 1e-6) for got, expected in pairs]
    return float(np.max(errors))


def _measure_seconds(compute: Compute, work: Workload, rows: int) -> float:
    call, seconds = _prepare_timed_call(compute, work, rows), []
    for _ in range(3):  # The first round compiles.
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(_TIMED_CALLS)])
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _prepare_timed_call(compute: Compute, work: Workload, rows: int) -> Callable[[], Any]:
    """Return both passes of the main stack's attention, on rows of typical documents."""
    stack, case, random = work.stacks[0], _get_cases(work)[0], np.random.default_rng(0)
    length = case.length
    rows = max(1, min(rows, _MAX_TIMED_SCORES // (stack.heads * length**2)))
    starts = random.random((rows, length)) < (work.documents_per_row - 1) / work.length
    segments: Any = 1 + starts.cumsum(1, dtype="int32")
    mask = (Mask.causal if stack.causal else Mask.bidirectional)(segments)

    def draw(*shape: int) -> jax.Array:
        values = random.standard_normal(shape[1:], "float32").astype(compute.activation_dtype)
        return jax.device_put(np.broadcast_to(values, shape))

    # The layout is that of the projections, `[batch, length, heads, head_dim]`.
    query = draw(rows, length, stack.heads, case.head_dim)
    key = draw(rows, length, stack.heads // case.group_size, case.head_dim)
    bias = draw(1, stack.heads, length, length) if case.has_bias else None

    @jax.jit
    def run(mask: Mask, bias: Any, *arrays: jax.Array) -> list[jax.Array]:
        results = _attend_with_gradients(compute, mask, *(x.swapaxes(1, 2) for x in arrays), bias)
        return [result.swapaxes(1, 2) for result in results[:4]] + results[4:]

    return partial(run, jax.device_put(mask), bias, query, query, key, key)
