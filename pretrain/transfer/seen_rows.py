"""Most of a large vocabulary never occurs in a task's examples, and Adam would not move its rows.

Leaving those rows out of the step gives the same weights, with less time and memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain.training.paths import map_with_path
from pretrain.training.task import Batch, Guess, Params, Task, Totals

_MULTIPLE = 128  # So that any mesh can split them.


def seen_rows(tokens: np.ndarray, vocab_size: int) -> np.ndarray | None:
    """The ids that occur, and a few more to make a round number. None if little would be saved."""
    unseen = np.bincount(tokens.clip(0), minlength=vocab_size) == 0
    count = vocab_size - int(unseen.sum())
    count += -count % _MULTIPLE
    return np.sort(np.argsort(unseen, kind="stable")[:count]) if count < 0.75 * vocab_size else None


@dataclass(frozen=True)
class SeenRows(Task):
    whole: Task
    narrowed: Task
    """The same task, on a model whose vocabulary is `rows`."""
    rows: np.ndarray

    def init(self, key: Array) -> Params:
        return self.whole.init(key)

    def active(self, params: Params) -> Params:
        return map_with_path(lambda path, x: x[self.rows] if _is_table(path) else x, params)

    def with_active(self, params: Params, active: Params) -> Params:
        def put(path: str, leaf: Any, new: Any) -> Any:
            return leaf.at[self.rows].set(new, unique_indices=True) if _is_table(path) else new

        return map_with_path(put, params, active)

    def sums(self, params: Params, batch: Batch, keys: Array | None) -> Totals:
        return self.narrowed.sums(params, self._renumbered(batch), keys)

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        return self.narrowed.guess(params, self._renumbered(batch), keys)

    def _renumbered(self, batch: Batch) -> Batch:
        places = np.zeros(self.rows[-1] + 1, np.int32)
        places[self.rows] = np.arange(len(self.rows))
        return {**batch, "tokens": jnp.asarray(places)[batch["tokens"]]}

    @property
    def term_weights(self) -> Mapping[str, float]:
        return self.whole.term_weights

    def counts(self, batch: Batch) -> Totals:
        return self.whole.counts(batch)

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        return self.whole.metrics(sums, counts)


def _is_table(path: str) -> bool:
    return path.endswith("token_table")
