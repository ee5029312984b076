"""Distillation: a task's loss, with a part of it about what a teacher makes of the same batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.models.compute import Compute
from pretrain.models.divergence import divergence, state_distance, taught_entropy
from pretrain.training.frozen import Frozen
from pretrain.training.task import Batch, Guess, Params, Task, Totals, Wrapper, mean
from pretrain.transfer.settings import DistillSettings
from pretrain.transfer.weights import weighed

TEACHER, STATES = "teacher", "states"
Freeze = Callable[[Params], tuple[Params, Frozen | None]]


@dataclass(frozen=True)
class Distilled(Wrapper):
    """The teacher's parameters are frozen ones, so they are sharded, and never saved."""

    teacher: Task
    shapes: Params
    """Of the teacher's parameters."""
    settings: DistillSettings
    compute: Compute = Compute()

    @property
    def term_weights(self) -> Mapping[str, float]:
        hidden = {STATES: self.settings.hidden} if self.settings.hidden else {}
        return {**self.task.term_weights, **hidden}

    @property
    def _term(self) -> str:
        return next(iter(self.task.term_weights))

    def init(self, key: Array) -> Params:
        return self.task.init(key) | {TEACHER: jax.tree.map(jnp.zeros_like, self.shapes)}

    def counts(self, batch: Batch) -> Totals:
        return self.task.counts(batch) | {STATES: (batch["segments"] > 0).sum()}

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        sums, own = self.task.guess(without_teacher(params), batch, keys)
        _, theirs = jax.lax.stop_gradient(self.teacher.guess(params[TEACHER], batch, None))
        if self.settings.weight:
            sums |= self._taught(sums[self._term], own, theirs, batch)
        if self.settings.hidden:
            segments = batch["segments"].reshape(own.states.shape[:2])
            distances = state_distance(own.states, theirs.states, segments, self.compute)
            # With choices, an example's row has several sequences.
            rows = {**batch, "segments": segments.reshape(len(batch["segments"]), -1)}
            distances = jnp.where(segments > 0, distances, 0).reshape(rows["segments"].shape)
            sums[STATES] = weighed(distances, rows, "segments").sum()
        return sums, own

    def _taught(self, plain: Array, own: Guess, theirs: Guess, batch: Batch) -> Totals:
        share, temperature = self.settings.weight, self.settings.temperature
        if own.projection and theirs.projection:
            # This finds the plain loss too, and the compiler drops the task's own work on it.
            total, (plain, apart) = taught_entropy(
                (own.outputs, own.projection),
                (theirs.outputs, theirs.projection),
                jnp.where(own.scored, batch["targets"], 0),
                own.scored,
                share,
                temperature or 1.0,
                self.compute,
            )
        else:
            apart = (divergence(own.outputs, theirs.outputs, temperature or 2.0) * own.scored).sum()
            total = (1 - share) * plain + share * apart
        return {self._term: total, "label": plain, "distill": apart}

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        terms = {"label": self._term, "distill": self._term, STATES: STATES}
        own = {f"{n}_loss": mean(sums[n], counts[term]) for n, term in terms.items() if n in sums}
        return self.task.metrics(sums, counts) | own


def without_teacher(params: Params) -> Params:
    return {name: part for name, part in params.items() if name != TEACHER}


def with_teacher(frozen: Frozen | None, teacher: Params | None) -> Frozen | None:
    if teacher is None:
        return frozen
    frozen = frozen or {}
    return frozen | {"whole": {**frozen.get("whole", {}), TEACHER: teacher}}


def freezing_teacher(freeze: Freeze = lambda params: (params, None)) -> Freeze:
    """Freezes any teacher, and what `freeze` does of the student."""

    def split(params: Params) -> tuple[Params, Frozen | None]:
        trained, frozen = freeze(without_teacher(params))
        return trained, with_teacher(frozen, params.get(TEACHER))

    return split
