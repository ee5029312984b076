"""`classify`: one label or several for a text or a pair."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
import optax
from annotated_types import Interval
from jax import Array

from pretrain import scores
from pretrain.data.framing import Framed, windows
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.errors import UserError
from pretrain.models.heads import Encoded
from pretrain.tasks import labels
from pretrain.tasks.base import TRUNCATED, Prediction
from pretrain.tasks.headed import TERM, SequenceSettings, WholeSequence, along, chances
from pretrain.training.task import Batch, Totals
from pretrain.transfer.weights import weighed


@dataclass(frozen=True, kw_only=True)
class ClassifySettings(SequenceSettings):
    family, on_use = "classify", ("windows", "threshold")
    of_the_head = ("labels", "multi_label", *SequenceSettings.of_the_head)
    labels: tuple[str, ...] | None = None
    """The classes in order, which a file may give by number. By default those in --train."""
    multi_label: bool | None = None
    """Whether a text has any number of labels. By default, if one in --train has not just one."""
    threshold: Annotated[float, Interval(gt=0, lt=1)] = 0.5
    """With several labels, the probability from which one is predicted."""
    windows: bool = False
    """Read all of a long text, in overlapping windows whose logits are averaged."""


class Classify(WholeSequence):
    Settings = ClassifySettings

    @property
    def score_names(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.settings.multi_label:
            return "f1", "macro_f1", "precision", "recall", "accuracy"
        return "accuracy", "f1", "matthews"

    def defaults(self, examples: Sequence[Example]) -> dict[str, Any]:
        if self.settings.labels is None:
            labels.require_distinct(examples)
        each = [example.labels for example in examples]
        several = self.settings.multi_label or any(len(names) != 1 for names in each)
        return super().defaults(examples) | {
            "labels": labels.in_order(name for names in each for name in names),
            "multi_label": several,
            "best_by": "f1" if several else "accuracy",
        }

    def check_labels(self, train: Sequence[Example], valid: Sequence[Example]) -> None:
        labels.check(train, valid, self.settings.labels)
        if len({frozenset(example.labels) for example in train}) == 1:
            raise UserError(
                f"Every training example has the same labels as {train[0].where}. A list names"
                " the classes that apply, and is not a 0 or 1 for each."
            )

    def suits_head(self, old: Any) -> bool:
        same_kind = bool(old.multi_label) == self.settings.multi_label
        return same_kind and set(old.labels) == set(self.settings.labels)

    @property
    def outputs(self) -> int:
        return len(self.settings.labels)

    @cached_property
    def _numbering(self) -> labels.Numbering:
        return labels.Numbering(self.settings.labels)

    def labels_of(self, example: Example) -> list[str]:
        """As the model spells them, which a file need not."""
        return [self.settings.labels[number] for number in self._numbering(example)]

    def _target(self, example: Example) -> np.ndarray:
        numbers = self._numbering(example)
        if self.settings.multi_label:
            return np.bincount(np.array(numbers, int), minlength=self.outputs) > 0
        if example.label is not None and len(numbers) != 1:
            raise UserError(f"{example.where} has {len(numbers)} labels, and the model gives one.")
        return np.array(sum(numbers), np.int32)

    def plain_items(self, examples: Sequence[Example], notes: Counter[str]) -> list[list[Item]]:
        if self.settings.windows:
            sequences = [self._windows(*both, notes) for both in self.tokenised(examples)]
        else:
            sequences = [[framed] for framed in self.framed(examples, notes)]
        return [
            [Item(along(framed), {"labels": target}) for framed in each]
            for target, each in zip(map(self._target, examples), sequences, strict=True)
        ]

    def _windows(
        self, first: np.ndarray, second: np.ndarray | None, notes: Counter[str]
    ) -> list[Framed]:
        """They slide over the longer text of a pair, and each has the shorter."""
        room = self.frame.room(pair=second is not None)
        if second is None:
            return [self.frame(first[start:stop]) for start, stop, _ in windows(len(first), room)]
        short, long = sorted((first, second), key=len)
        notes[TRUNCATED] += len(short) > room // 2
        kept = short[: room // 2]
        parts = (long[start:stop] for start, stop, _ in windows(len(long), room - len(kept)))
        return [self.frame(*((kept, part) if long is second else (part, kept))) for part in parts]

    def loss(self, outputs: Array, encoded: Encoded, batch: Batch) -> Totals:
        targets, present = batch["labels"], batch["present"]
        if self.settings.multi_label:
            losses = optax.sigmoid_binary_cross_entropy(outputs, targets).sum(-1)
            correct = ((outputs > 0) == targets).all(-1)
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(outputs, targets)
            correct = outputs.argmax(-1) == targets
        total = weighed(jnp.where(present, losses, 0), batch).sum()
        return {TERM: total, "correct": (correct & present).sum()}

    def choices(self, outputs: Array, encoded: Encoded, batch: Batch) -> tuple[Array, Array]:
        shares = weighed(batch["present"], batch)
        if self.settings.multi_label:
            return jnp.stack([outputs, jnp.zeros_like(outputs)], -1), shares[..., None]
        return outputs, shares

    def decode(self, example: Example, items: list[Item], outputs: list[np.ndarray]) -> Prediction:
        logits, names = sum(outputs) / len(outputs), self.settings.labels
        if not self.settings.multi_label:
            best = int(np.argmax(logits))
            return {"label": names[best], "score": float(chances(np.asarray(logits))[best])}
        likelihoods = np.exp(-np.logaddexp(0, -logits))
        chosen = np.flatnonzero(likelihoods >= self.settings.threshold)
        chosen = chosen[np.argsort(-likelihoods[chosen], kind="stable")]
        return {"label": [names[n] for n in chosen], "score": likelihoods[chosen].tolist()}

    def scores(
        self, examples: Sequence[Example], predictions: list[Prediction]
    ) -> dict[str, float]:
        gold = np.stack(list(map(self._target, examples)))
        said = np.stack([self._target(Example("", label=p["label"])) for p in predictions])
        if self.settings.multi_label:
            return scores.multi_label(gold, said)
        return scores.classification(gold, said, self.settings.labels)
