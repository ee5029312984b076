"""Scores held-out text."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from pretrain import hosts
from pretrain.data.batches import Windows
from pretrain.data.stream import TokenStream
from pretrain.training.allocator import keeping_memory
from pretrain.training.feed import numbered, prefetch, reader_of
from pretrain.training.hardware import explaining_memory
from pretrain.training.plan import Plan
from pretrain.training.program import Program
from pretrain.training.step import make_scorer
from pretrain.training.task import HostBatch, Objective, Params, Text, mean


class Evaluated(NamedTuple):
    scores: dict[str, float]
    samples: Callable[[], Any] | None = None
    """Gives what a report shows of the predictions. It is called only for a best step."""


def side_scores[Set](
    sets: Mapping[str, Set], score: Callable[[Set], dict[str, float]]
) -> dict[str, float]:
    """Each set's, after its name."""
    return {f"{name}_{n}": value for name in sets for n, value in score(sets[name]).items()}


def side_sets[Set](replayed: Set | None, watched: Sequence[Set]) -> dict[str, Set]:
    """The held-out sets that are only looked at, by the names that their scores get."""
    named = {} if replayed is None else {"replay": replayed}
    return named | {f"watch{number}": each for number, each in enumerate(watched, 1)}


class Evaluator:
    """Scores each window once or, given `most_batches`, a fixed and evenly spaced sample.

    Masks depend on the window alone, so that any two evaluations of a text compare.
    """

    def __init__(
        self,
        task: Objective,
        plan: Plan,
        mesh: Mesh,
        stream: TokenStream,
        end_id: int,
        batch_size: int,
        most_batches: int | None = None,
    ) -> None:
        self.task, self.mesh, self.batch_size = task, mesh, batch_size
        self._end_id, self._most_rows = end_id, most_batches and most_batches * batch_size
        self._score = Program(make_scorer(task, plan))
        self._take(stream)

    def of(self, stream: TokenStream) -> "Evaluator":
        """The same for another text, with no more compiling."""
        other = copy.copy(self)
        other._take(stream)
        return other

    def _take(self, stream: TokenStream) -> None:
        self.stream, length = stream, self.task.window_length(len(stream) / stream.documents)
        windows = Windows(stream, length, self._end_id)
        count = len(windows)
        self._text = Text(windows.read, count, stream, seed=0)
        self._rows = min(count, self._most_rows or count)

    def __call__(self, params: Params) -> dict[str, float]:
        results = []
        batches = (numbered(self.batch_size, n) for n in range(-(-self._rows // self.batch_size)))
        with explaining_memory(), keeping_memory(), jax.set_mesh(self.mesh), hosts.ticking():
            read = reader_of(self.stream, self._read)
            for batch in prefetch(read, batches, self.mesh):
                results.append(self._score(params, batch))
                if len(results) > 2:
                    results[-3] = jax.device_get(results[-3])
        # A long text is beyond both float32 and int32.
        sums, counts = jax.tree.map(lambda *parts: np.array(parts, np.float64).sum(0), *results)
        task, stream = self.task, self.stream
        loss = sum(w * mean(sums[name], counts[name]) for name, w in task.term_weights.items())
        per_text = task.text_scores(loss, len(stream), stream.text_bytes)
        return {"loss": loss, **task.metrics(sums, counts), **per_text}

    def _read(self, rows: Sequence[int]) -> HostBatch:
        return self.task.read(self._text, [row * self._text.windows // self._rows for row in rows])
