"""Times the real training loop, without its final evaluation and checkpoint."""

import importlib
import json
import logging
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax

from harness.kernels import summarize_trace
from harness.worker import Worker
from pretrain.training.evaluation import Evaluated
from pretrain.training.feed import prefetch
from pretrain.training.loop import Job, run_loop
from pretrain.training.metrics import METRICS_FILE

WARMUP_STEPS = 5  # Includes the batches that the input pipeline prefetches during the first step.
MAX_LOOP_SECONDS = 25


class _TimeLimitError(Exception):
    pass


class LoopBenchmark:
    """Compiles a job from shapes alone, so that no state is allocated before it is timed."""

    def __init__(self, job: Job) -> None:
        start_time, trainer = time.perf_counter(), job.trainer
        with jax.set_mesh(trainer.mesh):
            (self._batch,) = prefetch(job.read, [job.rows(0)], trainer.mesh)
            self._step = trainer.step.lower(trainer.shapes, self._batch).compile()
            first_state = job.first_state or trainer.init.lower().compile()
        self.compile_seconds = time.perf_counter() - start_time
        # The loop gets this executable, so that it lowers nothing while the lock is held.
        lowered = SimpleNamespace(compile=lambda: self._step)
        trainer.step = SimpleNamespace(lower=lambda *_: lowered)
        # The loop requires a finite validation loss. Nothing reads its value.
        self._job = replace(job, first_state=first_state, evaluate=lambda _: Evaluated({"loss": 0}))

    def get_memory(self) -> dict[str, int]:
        """The compiler's sizes in bytes: of the step's arguments, and of all that it needs."""
        memory = self._step.memory_analysis()
        new_output_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
        total = memory.argument_size_in_bytes + new_output_bytes + memory.temp_size_in_bytes
        return {"argument_bytes": memory.argument_size_in_bytes, "compiled_bytes": total}

    def acquire_machine(self, worker: Worker, memory_bytes: int) -> None:
        importlib.import_module(
            "tensorboardX"
        )  # The loop's import would hold the lock for seconds.
        worker.acquire_machine(memory_bytes)

    def measure(
        self, worker: Worker, settings, directory: Path, history, peak_floor_bytes: int = 0
    ) -> None:
        """Run the loop, which must log every step, and report its metrics.

        The allocator's peak is reported only if it exceeds `peak_floor_bytes`, an earlier peak.
        """
        logging.getLogger("pretrain").setLevel(logging.WARNING)
        start_time, step_times = time.perf_counter(), []

        def check_time_limit() -> None:
            step_times.append(time.perf_counter())
            is_late = step_times[-1] - step_times[0] > MAX_LOOP_SECONDS
            if is_late and len(step_times) > 2 * WARMUP_STEPS:
                raise _TimeLimitError

        # The loop calls `history.check` once per step.
        patch = mock.patch.multiple(history, save=mock.DEFAULT, check=check_time_limit)
        with patch as mocks, suppress(_TimeLimitError):
            run_loop(self._job, settings, directory, history)
        mocks["save"].reset_mock()  # Its recorded arguments keep the state allocated.
        entries = list(map(json.loads, (directory / METRICS_FILE).read_text().splitlines()))
        peak_bytes = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
        worker.report(
            **summarize_metrics(entries, self._job),
            plan=str(self._job.trainer.plan),
            plan_details=repr(self._job.trainer.plan),
            first_step_seconds=step_times[0] - start_time,
            peak_bytes=peak_bytes if peak_bytes > peak_floor_bytes + 2**26 else None,
            **self.get_memory(),
        )

    def profile(self, worker: Worker) -> None:
        """Trace one further step. It comes last, so that a profiler failure loses no timing."""
        directory, options = worker.directory / "trace", jax.profiler.ProfileOptions()
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        with jax.set_mesh(self._job.trainer.mesh):
            state = jax.block_until_ready(self._job.first_state())
            with jax.profiler.trace(directory, profiler_options=options):
                jax.block_until_ready(self._step(state, self._batch))
        worker.report(kernels=summarize_trace(directory, self._step.as_text()))


def summarize_metrics(entries: list[dict], job: Job) -> dict:
    timed_entries = entries[min(WARMUP_STEPS, len(entries) - 1) :]
    seconds = [job.tokens_per_step / entry["tokens_per_second"] for entry in timed_entries]
    waits = [entry["input_wait"] * n for entry, n in zip(timed_entries, seconds, strict=True)]
    speed = job.tokens_per_step * len(seconds) / sum(seconds)
    return {
        "tokens_per_second": speed,
        "mfu": job.mfu_per_speed and speed * job.mfu_per_speed,
        "input_wait": sum(waits) / sum(seconds),
        "step_ms": 1000 * sum(seconds) / len(seconds),
        "timed_steps": len(seconds),
        "step_seconds": [round(duration, 5) for duration in seconds],
        "losses": [entry["loss"] for entry in entries],
    }
