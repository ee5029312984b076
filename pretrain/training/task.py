"""What the step and the loop need to know about the thing being learnt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from pretrain.data.batches import WindowReader
from pretrain.data.stream import TokenStream
from pretrain.models.cross_entropy import Projection

MEMORY = "memory"

Params = Any
"""A tree of nested dictionaries with arrays for leaves."""

HostBatch = dict[str, np.ndarray]
Batch = dict[str, Array]
"""Arrays that all have rows as their first dimension. One of them is `tokens`."""

Totals = dict[str, Any]
"""Sums or counts by name."""

EachRow = Callable[[Callable[[Params, Batch, Array | None], Any]], Any]
"""Runs a function on each micro-batch, with no gradient, and joins the rows that it returns."""


class Guess(NamedTuple):
    """What a model makes of a batch: all that a wrapper needs to add a loss of its own."""

    states: Array
    """`[rows, length, width]`: the last ones, along the batch's `tokens`."""
    outputs: Array
    """`[rows, ..., classes]`: logits, or one number. With a `projection`, what that is given."""
    scored: Array
    """`[rows, ...]`: whether, or how much, each output counts in the task's first term."""
    projection: Projection | None = None
    """Onto the vocabulary. The right tokens are then the batch's `targets`."""


class Text(NamedTuple):
    """Windows of a corpus, by number."""

    read_windows: WindowReader
    """For each number: the token before the window, then its own, with -1 for padding."""
    windows: int
    """How many different ones there are."""
    stream: TokenStream
    """The same text in order."""
    seed: int

    def read_tokens(self, numbers: Sequence[int]) -> np.ndarray:
        """Contiguous int32 `[rows, length]`: the windows without the token before each."""
        return np.ascontiguousarray(self.read_windows(numbers)[:, 1:], np.int32)

    def random(self, number: int) -> np.random.Generator:
        """The source of all of a row's host-side randomness, which is the same in any batch."""
        return np.random.default_rng([self.seed, number])

    def create_random_states(self, numbers: Sequence[int]) -> np.ndarray:
        """The same generators as `random` gives, in the form that kernels advance."""
        from pretrain.data.kernels.random import create_states

        return create_states(self.seed, numbers)


class Task(ABC):
    """A loss is made of named terms, each a sum over targets and a count of them.

    The step divides the two once, over the global batch. So neither accumulation nor sharding
    changes the result.
    """

    model: Any

    @property
    @abstractmethod
    def term_weights(self) -> Mapping[str, float]:
        """What each term's mean counts for in the loss."""

    def init(self, key: Array) -> Params:
        return self.model.initial_params(key)

    def active(self, params: Params) -> Params:
        """What a step can change, which is all that `sums` and the optimizer are given."""
        return params

    def with_active(self, params: Params, active: Params) -> Params:
        return active

    def initial_memory(self) -> Array | None:
        """`[rows, ...]` that each step hands to the next, as `MEMORY` in its batch and its sums."""
        return None

    @abstractmethod
    def counts(self, batch: Batch) -> Totals:
        """The number of targets of each term."""

    def sums(self, params: Params, batch: Batch, keys: Array | None) -> Totals:
        """The sum of each term, and any that `metrics` needs. Training gives each row a key."""
        return self.guess(params, batch, keys)[0]

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        """The sums, and what they came from. A task has either this or `sums`."""
        raise NotImplementedError

    def surveyed(self, batch: Batch, each_row: EachRow) -> Batch:
        """Called before a batch is split, to add what each row must know of all the others."""
        return batch

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        """On the host: what to report besides the loss."""
        return {}


class Objective(Task):
    """A task that learns from plain text."""

    @abstractmethod
    def window_length(self, tokens_per_document: float) -> int:
        """How many of a corpus's tokens make a row."""

    @abstractmethod
    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        """On the host: the batch of these rows."""

    def text_scores(self, loss: float, tokens: int, text_bytes: int) -> dict[str, float]:
        """Whatever else the loss on a text of this size is usually reported as."""
        return {}

    def for_model(self, model: Any) -> "Objective":
        """What another model makes of this one's batches."""
        return replace(self, model=model)  # type: ignore[type-var]


@dataclass(frozen=True)
class Wrapper(Objective):
    """Does all that `task` does. A subclass changes a part of that."""

    task: Any

    @property
    def model(self) -> Any:
        return self.task.model

    @property
    def term_weights(self) -> Mapping[str, float]:
        return self.task.term_weights

    def init(self, key: Array) -> Params:
        return self.task.init(key)

    def active(self, params: Params) -> Params:
        return self.task.active(params)

    def with_active(self, params: Params, active: Params) -> Params:
        return self.task.with_active(params, active)

    def initial_memory(self) -> Array | None:
        return self.task.initial_memory()

    def counts(self, batch: Batch) -> Totals:
        return self.task.counts(batch)

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        return self.task.guess(params, batch, keys)

    def surveyed(self, batch: Batch, each_row: EachRow) -> Batch:
        return self.task.surveyed(batch, each_row)

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        return self.task.metrics(sums, counts)

    def window_length(self, tokens_per_document: float) -> int:
        return self.task.window_length(tokens_per_document)

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        return self.task.read(text, numbers)

    def text_scores(self, loss: float, tokens: int, text_bytes: int) -> dict[str, float]:
        return self.task.text_scores(loss, tokens, text_bytes)

    def for_model(self, model: Any) -> Objective:
        return self.task.for_model(model)


def mean(total: Any, count: Any) -> float:
    """Zero where there was nothing to count."""
    return float(total) / max(float(count), 1)
