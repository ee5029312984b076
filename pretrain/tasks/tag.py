"""`tag`: an entity tag or a part of speech for every word, read at the word's first piece."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pretrain import scores
from pretrain.data.framing import windows
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.data.labelled.tags import has_entities, is_entity_tag
from pretrain.tasks import labels
from pretrain.tasks.base import Prediction
from pretrain.tasks.headed import TERM, Headed, HeadSettings, along
from pretrain.training.task import Batch, Totals

# By whether a word opens and closes its entity, the marks that it may have, best first.
_MARKS = {(True, True): "SUBI", (True, False): "BI", (False, True): "ELI", (False, False): "MI"}


@dataclass(frozen=True, kw_only=True)
class TagSettings(HeadSettings):
    family, of_the_head = "tag", ("labels",)
    labels: tuple[str, ...] | None = None
    """The tags in order, which a file may give by number. By default those in --train."""


class Tag(Headed):
    Settings, per_token = TagSettings, True

    @property
    def score_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return _score_names(self.settings.labels or ())

    def defaults(self, examples: Sequence[Example]) -> dict[str, Any]:
        found = {tag for example in examples for tag in example.labels}
        # An entity may be one word in training, and longer in use.
        found |= {f"I-{tag[2:]}" for tag in found if tag.startswith("B-")}
        main = _score_names(self.settings.labels or list(found))[0]
        return super().defaults(examples) | {"labels": labels.in_order(found), "best_by": main}

    def check_labels(self, train: Sequence[Example], valid: Sequence[Example]) -> None:
        labels.check(train, valid, self.settings.labels)

    def suits_head(self, old: Any) -> bool:
        return set(old.labels) == set(self.settings.labels)

    @property
    def outputs(self) -> int:
        return len(self.settings.labels)

    @cached_property
    def _numbering(self) -> labels.Numbering:
        return labels.Numbering(self.settings.labels)

    def _numbers(self, example: Example) -> list[int]:
        """Files are read as BIO, and a model from elsewhere may mark entities in another way."""
        tags, known = list(example.labels), self.settings.labels
        for kind, start, stop in scores.entities(tags) if all(map(is_entity_tag, tags)) else ():
            for index in range(start, stop):
                marks = _MARKS[index == start, index == stop - 1]
                spellings = (f"{mark}-{kind}" for mark in marks)
                tags[index] = next((tag for tag in spellings if tag in known), tags[index])
        return self._numbering(replace(example, label=tuple(tags)))

    def plain_items(self, examples: Sequence[Example], notes: Counter[str]) -> list[list[Item]]:
        encoded = self.tokenizer.encode_words([example.words for example in examples])
        return [
            self._items(example, *both) for example, both in zip(examples, encoded, strict=True)
        ]

    def _items(self, example: Example, pieces: np.ndarray, firsts: np.ndarray) -> list[Item]:
        """A word is scored in just one window: that in which it has the most context."""
        tags, opens = np.zeros(len(pieces), np.int32), np.zeros(len(pieces), bool)
        tags[firsts], opens[firsts] = self._numbers(example) or 0, True
        items = []
        for start, stop, owns in windows(len(pieces), self.frame.room(pair=False)):
            framed = self.frame(pieces[start:stop])
            targets, scored = np.zeros_like(framed.tokens), np.zeros(len(framed.tokens), bool)
            text = slice(framed.start, framed.start + stop - start)
            targets[text], scored[text] = tags[start:stop], opens[start:stop] & owns
            items.append(Item(along(framed, labels=targets, scored=scored)))
        return items

    def counts(self, batch: Batch) -> Totals:
        return {TERM: batch["scored"].sum()}

    def decode(self, example: Example, items: list[Item], outputs: list[np.ndarray]) -> Prediction:
        logits = (output[item.along["scored"]] for item, output in zip(items, outputs, strict=True))
        tags = [self.settings.labels[n] for part in logits for n in part.argmax(-1)]
        prediction: Prediction = {"words": list(example.words), "tags": tags}
        if "f1" in self.score_names:
            names = ("type", "start", "stop")
            prediction["entities"] = [
                dict(zip(names, e, strict=True)) for e in scores.entities(tags)
            ]
        return prediction

    def scores(
        self, examples: Sequence[Example], predictions: list[Prediction]
    ) -> dict[str, float]:
        gold = [[self.settings.labels[n] for n in self._numbers(example)] for example in examples]
        found = scores.tagging(gold, [prediction["tags"] for prediction in predictions])
        return {name: found.get(name, 0.0) for name in self.score_names}


def _score_names(tags: Sequence[str]) -> tuple[str, ...]:
    return ("f1", "precision", "recall", "accuracy") if has_entities(tags) else ("accuracy",)
