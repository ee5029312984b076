"""Runs a task's model over examples: each once, packed into rows of a few shapes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pretrain import hosts
from pretrain.data.items import Item, Row, RowShape, best_fit, collate, power_of_two, rounded_up
from pretrain.data.labelled import Example
from pretrain.models.stack import unstack_layers
from pretrain.tasks.base import Outputs, Prediction, Problem
from pretrain.training.allocator import keeping_memory
from pretrain.training.feed import fetch, prefetch
from pretrain.training.hardware import explaining_memory
from pretrain.training.plan import Plan
from pretrain.training.program import Program
from pretrain.training.step import round_kernels
from pretrain.training.task import Batch, Params, Totals, mean
from pretrain.transfer.attachments import merge_lora

_SHORT_ROW = 128
_TOKENS = {"cpu": 1024}  # For each device at a time.
_ACCELERATOR_TOKENS = 8192


class Dataset(NamedTuple):
    examples: Sequence[Example]
    items: list[list[Item]]


class Answered(NamedTuple):
    dataset: Dataset
    predictions: list[Prediction]
    """Empty where only the loss was found."""
    scores: dict[str, float]


def joint_scores(answered: Sequence[Answered]) -> dict[str, float]:
    """Of several datasets, each score's mean, and then each one's own, numbered from 1."""
    each = [one.scores for one in answered]
    means = {name: float(np.mean([s.get(name, math.nan) for s in each])) for name in each[0]}
    numbered = {f"{name}_{n}": s[name] for n, s in enumerate(each, 1) for name in s}
    return means | numbered if len(each) > 1 else means


class _Rows(NamedTuple):
    """One batch, as indices of items."""

    rows: list[list[int]]
    shape: RowShape


class Runner:
    def __init__(self, task: Problem, plan: Plan, mesh: Mesh, most_rows: int | None) -> None:
        """`most_rows` are for each device at a time."""
        self.task, self.plan, self.mesh, self.most_rows = task, plan, mesh, most_rows
        everywhere = NamedSharding(mesh, PartitionSpec())
        self._forward = Program(plan.jit(self._on_device, out_shardings=everywhere))
        self._ready = jax.jit(self._for_inference, static_argnums=1)

    def ready(self, params: Params, *, merged: bool = True) -> Params:
        """The form that the other methods take: what every batch would otherwise derive again.

        Unless LoRA is `merged`, it takes a part of the parameters too.
        """
        with jax.set_mesh(self.mesh), hosts.ticking(False):
            return self._ready(params, merged)

    def predict(
        self, params: Params, examples: Sequence[Example], notes: Counter[str]
    ) -> list[Prediction]:
        items = self.task.items(examples, notes)
        return self.task.predictions(examples, items, lambda: self._run(params, items)[1], params)

    def answer(self, params: Params, dataset: Dataset, *, only_loss: bool = False) -> Answered:
        loss, outputs = self._run(params, dataset.items)
        if only_loss or not math.isfinite(loss):
            return Answered(dataset, [], {"loss": loss})
        said = self.task.predictions(*dataset, partial(list, outputs), params)
        return Answered(dataset, said, {"loss": loss, **self.task.scores(dataset.examples, said)})

    def score(self, params: Params, datasets: Sequence[Dataset]) -> dict[str, float]:
        return joint_scores([self.answer(params, dataset) for dataset in datasets])

    def _for_inference(self, params: Params, merged: bool) -> Params:
        params = merge_lora(params) if merged else params
        params = round_kernels(params, self.plan.compute.operand_dtype)
        return params if self.plan.compute.scan else unstack_layers(params)

    def _on_device(self, params: Params, batch: Batch) -> tuple[Totals, Totals, Any]:
        sums, outputs = self.task.forward(params, batch, None)
        return sums, self.task.counts(batch), outputs

    def _run(self, params: Params, grouped: list[list[Item]]) -> tuple[float, Outputs]:
        items = [item for group in grouped for item in group]
        batches = list(self._batches(items))

        packed = ([Row([items[n] for n in row], shape) for row in rows] for rows, shape in batches)
        results: list[Any] = []
        # A thread and a change of malloc's settings would be a quarter of one short text's time.
        feed, memory = (prefetch, keeping_memory) if len(batches) > 1 else (fetch, nullcontext)
        with explaining_memory(), memory(), jax.set_mesh(self.mesh), hosts.ticking():
            for batch in feed(collate, packed, self.mesh):
                results.append(self._forward(params, batch))
                if len(results) > 2:
                    results[-3] = jax.device_get(results[-3])
        sums, counts, outputs = zip(*jax.device_get(results), strict=True)

        found: dict[int, np.ndarray] = {}
        for (rows, _), output in zip(batches, outputs, strict=True):
            for row, numbers in zip(() if output is None else output, rows, strict=False):
                ends = itertools.accumulate(items[number].length for number in numbers)
                for slot, (number, end) in enumerate(zip(numbers, ends, strict=True)):
                    own = slice(end - items[number].length, end) if self.task.per_token else slot
                    found[number] = row[own]
        in_order = (found.get(number) for number in itertools.count())
        total = cache(lambda name: [sum(float(t[name]) for t in each) for each in (sums, counts)])
        loss = sum(w * mean(*total(n)) for n, w in self.task.term_weights.items() if n in sums[0])
        return loss, [list(itertools.islice(in_order, len(group))) for group in grouped]  # type: ignore[arg-type]

    def _batches(self, items: list[Item]) -> Iterator[_Rows]:
        """Short items get short rows, if there are enough of them to pay for a second shape."""
        sizes = [max(item.length, item.target_length) for item in items]
        short = [n for n, size in enumerate(sizes) if size <= _SHORT_ROW]
        groups = [list(range(len(items)))]
        if sum(sizes[n] for n in short) > 32 * 1024:
            groups = [short, [n for n, size in enumerate(sizes) if size > _SHORT_ROW]]
        shards = math.prod(self.plan.mesh_shape[:2])
        tokens = _TOKENS.get(self.plan.compute.platform, _ACCELERATOR_TOKENS)
        for group in filter(None, groups):
            length = rounded_up(max(sizes[n] for n in group), _SHORT_ROW)
            if sum(sizes) <= _SHORT_ROW // 2:  # Someone is waiting for one short answer.
                length = rounded_up(sum(sizes) or 1, _SHORT_ROW // 4)
            length = min(length, self.task.backbone.positions or length)
            shape = RowShape(length, -(-length // 8), length if items[0].target else 0, items[0])
            packed = best_fit([sizes[n] for n in group], length, shape.slots)
            rows = [[group[n] for n in row] for row in packed]
            most = self.most_rows or max(tokens // shape.tokens, 1)
            count = shards * min(most, power_of_two(-(-len(rows) // shards)))
            rows += [[]] * (-len(rows) % count)
            for start in range(0, len(rows), count):
                yield _Rows(rows[start : start + count], shape)
