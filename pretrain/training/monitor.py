"""Follows the steps from a little behind, so that the devices never wait for the host."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import jax

from pretrain.errors import Diverged
from pretrain.training.evaluation import Evaluated
from pretrain.training.metrics import VALID, MetricsLog
from pretrain.training.progress import Display
from pretrain.training.step import Metrics
from pretrain.training.task import Task

log = logging.getLogger(__name__)

MOST_FAILURES = 10
_LAG = 2


class Monitor:
    def __init__(
        self,
        task: Task,
        record: MetricsLog | None,
        display: Display,
        step: int,
        mfu_per_speed: float | None,
    ) -> None:
        self.task = task
        self.record, self.display, self.mfu_per_speed = record, display, mfu_per_speed
        self.failures = 0
        """How many of the latest steps that were read, in a row, were not finite."""
        self._unread: deque[tuple[int, Future[tuple[dict[str, float], float]], bool]] = deque()
        self._watcher = ThreadPoolExecutor(1, "metrics")
        self._logged_step, self._logged_time, self._waited = step, time.perf_counter(), 0.0

    @contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    def add(self, step: int, metrics: Metrics, *, logged: bool) -> None:
        self._unread.append((step, self._watcher.submit(_when_ready, self.task, metrics), logged))
        self.catch_up(behind=_LAG)

    def add_scores(self, evaluate: Callable[[], Evaluated]) -> Evaluated:
        """Logs held-out scores with the newest step. Their time is left out of the speed."""
        self.catch_up(behind=1)
        step, result, _ = self._unread.pop()
        metrics, finished = result.result()
        evaluated = evaluate()
        self._read(step, metrics | {VALID + n: x for n, x in evaluated.scores.items()}, finished)
        self._logged_time = time.perf_counter()
        return evaluated

    def catch_up(self, behind: int = 0) -> None:
        while len(self._unread) > behind:
            step, result, logged = self._unread.popleft()
            self._read(step, *result.result(), logged=logged)

    def close(self) -> None:
        self._watcher.shutdown()

    def _read(self, step: int, metrics: dict[str, float], now: float, logged: bool = True) -> None:
        entry = {"step": step, **metrics}
        self.failures = int(entry.pop("failures"))
        seconds, tokens = now - self._logged_time, self.display.tokens_per_step
        entry["tokens"] = step * tokens
        entry["tokens_per_second"] = (step - self._logged_step) * tokens / seconds
        entry["input_wait"] = min(self._waited / seconds, 1.0)
        if self.mfu_per_speed:
            entry["mfu"] = entry["tokens_per_second"] * self.mfu_per_speed
        self.display.show(entry, logged=logged)
        diverged = self.failures >= min(MOST_FAILURES, self.display.steps)
        if logged or diverged:  # Or the record of such a run could end as if all were well.
            if self.record:
                self.record.write(entry)
            self._logged_step, self._logged_time, self._waited = step, now, 0.0

        cause = f"loss {entry['loss']:.4g}, gradient norm {entry['gradient_norm']:.4g}"
        if diverged:
            raise Diverged(
                f"Training diverged: steps {step - self.failures + 1} to {step} were not finite"
                f" ({cause}, learning rate {entry['learning_rate']:.3g}). None of them was"
                " applied or saved. Try a lower --learning-rate."
            )
        if self.failures == 1:
            log.warning("Step %d was not finite (%s), and was skipped.", step, cause)


def _when_ready(task: Task, metrics: Metrics) -> tuple[dict[str, float], float]:
    """A step's metrics, and when it finished, which may be well before they are read."""
    metrics = jax.device_get(metrics)
    own = task.metrics(*metrics.pop("totals"))
    return {**{name: float(value) for name, value in metrics.items()}, **own}, time.perf_counter()
