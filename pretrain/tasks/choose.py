"""`choose`: the best of several endings or answers. Each is read with the context, alone."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.data.packing import PADDING
from pretrain.tasks.base import TRUNCATED, Prediction
from pretrain.tasks.examples import in_groups
from pretrain.tasks.headed import Passed, SequenceSettings, WholeSequence, chances
from pretrain.training.task import Batch, Params
from pretrain.transfer.weights import WEIGHTS


@dataclass(frozen=True, kw_only=True)
class ChooseSettings(SequenceSettings):
    family = "choose"


class Choose(WholeSequence):
    """Tokens are `[rows, choices, length]`, so that no split of a batch parts an example."""

    Settings, score_names, outputs = ChooseSettings, ("accuracy",), 1

    def _groups(self, examples: Sequence[Example]) -> Iterable[Sequence[Example]]:
        """All need room for as many choices, so that any can share a batch."""
        return [examples]

    def plain_items(self, examples: Sequence[Example], notes: Counter[str]) -> Iterable[list[Item]]:
        most = max(len(example.choices) for example in examples)
        return (own for group in in_groups(examples) for own in self._items(group, most, notes))

    def _items(
        self, examples: list[Example], most: int, notes: Counter[str]
    ) -> Iterator[list[Item]]:
        pairs = [
            replace(example, pair=choice) for example in examples for choice in example.choices
        ]
        results = (self.frame.cut_to_fit(*both) for both in self.tokenised(pairs))
        for example in examples:
            choices, were_cut = zip(*(next(results) for _ in example.choices), strict=True)
            notes[TRUNCATED] += any(were_cut)
            shape = (most, max(len(choice.tokens) for choice in choices))
            tokens, types = np.full(shape, PADDING, np.int32), np.zeros(shape, np.int8)
            for number, choice in enumerate(choices):
                tokens[number, : len(choice.tokens)] = choice.tokens
                types[number, : len(choice.types)] = choice.types
            label = np.array(example.label or 0, np.int32)
            yield [Item({"tokens": tokens, "types": types}, {"labels": label})]

    def passed(self, params: Params, batch: Batch, keys: Array | None, whole: bool) -> Passed:
        rows, choices, _ = batch["tokens"].shape
        flat = {n: batch[n].reshape(-1, *batch[n].shape[2:]) for n in self.backbone.inputs}
        flat |= {n: batch[n].repeat(choices, axis=0) for n in ("present", WEIGHTS) if n in batch}
        if keys is not None:
            keys = jax.vmap(lambda key: jax.random.split(key, choices))(keys).ravel()
        encoded, logits = self.encode(params, flat, keys, whole)
        logits = jnp.where(encoded.members.any(-1), logits[..., 0], -1e9)
        logits = logits.reshape(rows, choices, -1).swapaxes(1, 2)
        sums = self.loss(logits, encoded, batch) | self.language_loss(params, encoded, flat)
        return sums, logits, encoded

    def decode(self, example: Example, items: list[Item], outputs: list[np.ndarray]) -> Prediction:
        best = int(outputs[0].argmax())
        score = float(chances(outputs[0])[best])
        return {"label": best, "score": score, "text": example.choices[best]}

    def scores(
        self, examples: Sequence[Example], predictions: list[Prediction]
    ) -> dict[str, float]:
        hits = [e.label == p["label"] for e, p in zip(examples, predictions, strict=True)]
        return {"accuracy": float(np.mean(hits))}
