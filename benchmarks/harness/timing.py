"""Times functions that return only when their device work is complete."""

import statistics
import time
import traceback
from collections.abc import Callable

from harness.worker import GIB, Worker

MIN_SECONDS, MAX_REPEATS = 0.7, 9


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_median(function: Callable[[], object]) -> float:
    seconds = [time_call(function)]
    while sum(seconds) < MIN_SECONDS and len(seconds) < MAX_REPEATS:
        seconds.append(time_call(function))
    return statistics.median(seconds)


def measure_rates(
    worker: Worker, workloads: dict[str, tuple[int, dict[str, Callable]]], warmup_calls: int = 1
) -> None:
    """Report items per second. `workloads` maps a label to an item count and named variants.

    The fastest variant counts. One that fails is reported in `variant_errors`.
    """
    warmup_seconds, errors = {}, {}
    for label, (_, variants) in workloads.items():
        for name, function in variants.items():
            try:
                warmup_seconds[label, name] = sum(time_call(function) for _ in range(warmup_calls))
            except Exception:
                if len(variants) == 1:
                    raise
                errors[f"{label}, {name}"] = traceback.format_exc()[-2000:]
    worker.report(compile_seconds=sum(warmup_seconds.values()), variant_errors=errors)
    worker.acquire_machine(4 * GIB)
    variant_rates: dict[str, dict[str, float]] = {}
    for label, name in warmup_seconds:
        item_count, variants = workloads[label]
        variant_rates.setdefault(label, {})[name] = item_count / time_median(variants[name])
        rates = {key: max(values.values()) for key, values in variant_rates.items()}
        worker.report(rates=rates, variant_rates=variant_rates)
    if missing := workloads.keys() - variant_rates.keys():
        raise RuntimeError(f"Every variant failed for {sorted(missing)}.")
