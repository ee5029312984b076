"""The one training loop."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Annotated

import jax
from annotated_types import Gt

from pretrain import hosts
from pretrain.errors import Diverged, Interrupted
from pretrain.files import Location
from pretrain.training.allocator import keeping_memory
from pretrain.training.evaluation import Evaluated
from pretrain.training.feed import Reader, Rows, prefetch
from pretrain.training.frozen import Frozen, joined
from pretrain.training.hardware import explaining_memory
from pretrain.training.history import History
from pretrain.training.metrics import TENSORBOARD_FOLDER, MetricsLog
from pretrain.training.monitor import Monitor
from pretrain.training.plan import Count
from pretrain.training.program import Program
from pretrain.training.progress import Display
from pretrain.training.samples import Samples
from pretrain.training.signals import deferred_signals
from pretrain.training.standing import Standing
from pretrain.training.step import State, Trainer
from pretrain.training.task import Params

log = logging.getLogger(__name__)

_PROFILED = range(4, 9)  # Steps, counted from where this process starts.


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    log_every: Count = 10
    """Steps between lines of metrics.jsonl."""
    eval_every: Count = 500
    """Steps between scores on held-out text. The last step is always scored."""
    eval_batches: Count = 32
    """Most batches of held-out text in each of those scores."""
    save_every: Count = 1000
    """Steps between checkpoints. The last step is always saved."""
    save_minutes: Annotated[float, Gt(0)] = 10.0
    """Most minutes between checkpoints."""
    keep: Count = 3
    """How many of the newest checkpoints stay."""
    keep_every: Count | None = None
    """Also save each multiple of this step, and never delete it."""
    profile: bool = False
    """Trace five steps into the run's tensorboard folder."""


@dataclass(frozen=True)
class Job:
    """Everything that one run of the loop works with."""

    trainer: Trainer
    read: Reader
    rows: Callable[[int], Rows]
    """Of the batch that follows the given number of steps."""
    evaluate: Callable[[Params], Evaluated]
    steps: int
    epochs: float
    tokens_per_step: int
    mfu_per_speed: float | None
    """The share of the devices' peak that one token a second uses."""
    first_state: Callable[[], State] | None = None
    """In place of freshly drawn parameters."""
    frozen: Frozen | None = None


def run_loop(
    job: Job, settings: LoopSettings, folder: Location, history: History
) -> dict[str, float]:
    """Trains from the newest checkpoint to the last step, and returns that step's metrics."""
    trainer, record = job.trainer, None
    with ExitStack() as stack:
        stack.enter_context(explaining_memory())
        stack.enter_context(jax.set_mesh(trainer.mesh))
        state = history.resume(trainer.shapes) or (job.first_state or trainer.init)()
        state, standing = state._replace(frozen=job.frozen), history.standing
        if hosts.is_leader():
            record = stack.enter_context(closing(MetricsLog(folder, history.latest_step)))
            Samples(folder).forget_after(history.latest_step)
        if (first := history.latest_step) == job.steps or (standing and standing.exhausted):
            log.info("The run has already finished its %d steps.", first)
            return hosts.gather(record and record.latest)[0]
        if first:
            log.info("Resuming from step %d", first)
        log.info("Compiling")
        take_step = Program(trainer.step)
        take_step.compiled_for(state, *prefetch(job.read, [job.rows(first)], trainer.mesh))

        signals = stack.enter_context(deferred_signals())
        stack.callback(history.wait)  # While a signal still cannot cut it short.
        batches = prefetch(job.read, map(job.rows, range(first, job.steps)), trainer.mesh)
        stack.enter_context(closing(batches))
        display = stack.enter_context(closing(Display(first, job.steps, job.tokens_per_step)))
        monitor = Monitor(trainer.task, record, display, first, job.mfu_per_speed)
        stack.callback(monitor.close)
        tracing = stack.enter_context(ExitStack())
        for context in (hosts.reporting(), explaining_memory(), keeping_memory(), hosts.ticking()):
            stack.enter_context(context)
        saved_at, save_due = time.monotonic(), False

        def ballot() -> tuple[int, bool]:
            overdue = time.monotonic() - saved_at >= 60 * settings.save_minutes
            return (signals[0] if signals else 0), overdue

        for step in range(first + 1, job.steps + 1):
            if settings.profile and record and step - first in (_PROFILED.start, _PROFILED.stop):
                jax.block_until_ready(state)
                tracing.close()
                if step - first in _PROFILED:
                    tracing.enter_context(jax.profiler.trace(str(folder / TENSORBOARD_FOLDER)))
            with monitor.waiting_for_input():
                batch = next(batches)
            # Queued ahead of the step, so that the devices have work while it is counted.
            count_votes = hosts.vote(trainer.mesh, ballot)
            state, metrics = take_step(state, batch)
            last = step == job.steps
            monitor.add(step, metrics, logged=step % settings.log_every == 0)

            if last or step % settings.eval_every == 0:
                evaluated = _evaluate(job, state, step, monitor)
                if standing and not monitor.failures:
                    save_due |= _is_best(standing, step, evaluated, folder)
                    if standing.exhausted and not last:
                        log.info(
                            "Stopping early: no better %s since step %d",
                            standing.score,
                            standing.step,
                        )
                        last = True

            history.check()
            stop_signal, overdue = count_votes()
            save_due |= any(n and step % n == 0 for n in (settings.save_every, settings.keep_every))
            if save_due or overdue or last or stop_signal:
                # The record must be whole up to any step that a run can resume from.
                monitor.catch_up()
                # Weights whose steps are failing must not push good checkpoints out.
                if last or not monitor.failures:
                    if record:
                        record.flush()
                    with hosts.ticking(False):
                        history.save(step, state)
                    saved_at, save_due = time.monotonic(), False
            if stop_signal and not last:
                raise Interrupted(
                    f"Stopped after step {step}. The same command resumes from step"
                    f" {history.latest_step}.",
                    stop_signal,
                )
            if last:
                break
        with hosts.ticking(False):
            history.wait()
        return hosts.gather(record and record.latest)[0]


def _evaluate(job: Job, state: State, step: int, monitor: Monitor) -> Evaluated:
    evaluated = monitor.add_scores(lambda: job.evaluate(joined(state.params, state.frozen)))
    if not math.isfinite(evaluated.scores["loss"]):
        raise Diverged(
            f"Training diverged: the held-out loss at step {step} is not finite."
            " That step was not saved. Try a lower --learning-rate."
        )
    return evaluated


def _is_best(standing: Standing, step: int, evaluated: Evaluated, folder: Location) -> bool:
    """The best step is the run's model, so its predictions are the ones that a report shows."""
    is_best = standing.note(step, evaluated.scores)
    if is_best and evaluated.samples and hosts.is_leader():
        Samples(folder).write(step, evaluated.samples)
    return is_best
