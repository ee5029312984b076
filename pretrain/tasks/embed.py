"""Vectors of texts or of their tokens. It runs as a task does, and is never trained."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from pretrain.data.framing import windows
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.models.heads import Encoded, Pooling
from pretrain.tasks.base import TRUNCATED, Outputs, Prediction, Problem
from pretrain.tasks.headed import along, members
from pretrain.training.task import Batch, Params, Totals


@dataclass(frozen=True, kw_only=True)
class Embed(Problem):
    layer: int | None
    """From 0, the embeddings. None is the model's final states."""
    pooling: Pooling | None
    """None gives a vector for each token."""

    @property
    def per_token(self) -> bool:  # type: ignore[override]
        return self.pooling is None

    def plain_items(self, examples: Sequence[Example], notes: Counter[str]) -> list[list[Item]]:
        texts = [example.text for example in examples]
        if self.per_token:
            return [self._windows(*both) for both in self.tokenizer.encode_with_offsets(texts)]
        results = [self.frame.cut_to_fit(ids, None) for ids in self.tokenizer.encode_many(texts)]
        notes[TRUNCATED] += sum(was_cut for _, was_cut in results)
        return [[Item(along(framed))] for framed, _ in results]

    def _windows(self, ids: np.ndarray, offsets: np.ndarray) -> list[Item]:
        items = []
        for start, stop, owns in windows(len(ids), self.frame.room(pair=False)):
            framed = self.frame(ids[start:stop])
            note = framed.start + np.flatnonzero(owns), offsets[start:stop][owns]
            items.append(Item(along(framed), note=note))
        return items

    def forward(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Any]:
        if self.layer is None:
            states = self.backbone.states(params, batch, None)
        else:
            states = self.backbone.states_after(self.layer, params, batch)
        encoded = Encoded(states.astype("float32"), members(batch), None)
        return {}, encoded.pooled(self.pooling) if self.pooling else encoded.states

    def predictions(
        self,
        examples: Sequence[Example],
        items: list[list[Item]],
        outputs: Callable[[], Outputs],
        params: Params,
    ) -> list[Prediction]:
        if not self.per_token:
            return [{"vectors": np.stack(own)} for own in outputs()]
        results = []
        for example, parts, states in zip(examples, items, outputs(), strict=True):
            vectors = [own[part.note[0]] for part, own in zip(parts, states, strict=True)]
            offsets = np.concatenate([part.note[1] for part in parts]).tolist()
            tokens = [example.text[start:stop] for start, stop in offsets]
            results.append(
                {"vectors": np.concatenate(vectors), "tokens": tokens, "offsets": offsets}
            )
        return results

    @property
    def term_weights(self) -> Mapping[str, float]:
        return {}

    def counts(self, batch: Batch) -> Totals:
        return {}

    def scores(
        self, examples: Sequence[Example], predictions: list[Prediction]
    ) -> dict[str, float]:
        return {}
