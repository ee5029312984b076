"""Causal language modelling: every token is predicted from those before it in its document."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array

from pretrain.data.packing import document_layout
from pretrain.models.cross_entropy import cross_entropy
from pretrain.models.gpt import CausalModel
from pretrain.models.mask import Mask
from pretrain.training.task import Batch, Guess, HostBatch, Objective, Params, Text, Totals

TERM = "next_token"


@dataclass(frozen=True)
class CausalLM(Objective):
    model: CausalModel
    end_id: int
    length: int | None = None
    """Of a row. By default all of the model's positions."""

    @property
    def term_weights(self) -> Mapping[str, float]:
        return {TERM: 1.0}

    def window_length(self, tokens_per_document: float) -> int:
        return self.length or self.model.max_length

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        return self.collate(text.read_windows(numbers))

    def collate(self, rows: np.ndarray) -> HostBatch:
        """Rows are `[batch, length + 1]`. This is the one place where targets are shifted."""
        inputs, targets = rows[:, :-1], rows[:, 1:]
        segments, positions = document_layout(inputs, self.end_id)
        return {
            "tokens": np.maximum(inputs, 0),
            "segments": segments,
            "positions": positions,
            "targets": np.maximum(targets, 0),
            "scored": targets >= 0,
        }

    def counts(self, batch: Batch) -> Totals:
        return {TERM: batch["scored"].sum()}

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        model = self.model.bind({"params": params})
        mask = self.mask(batch)
        hidden, _ = model(batch["tokens"], batch["positions"], mask, dropout_keys=keys)
        targets, scored = batch["targets"], batch["scored"]
        total = cross_entropy(hidden, model.projection(), targets, scored, model.compute).total
        return {TERM: total}, Guess(hidden, hidden, scored, model.projection())

    def mask(self, batch: Batch) -> Mask:
        return Mask.causal(batch["segments"])

    def text_scores(self, loss: float, tokens: int, text_bytes: int) -> dict[str, float]:
        """The tokens include each document's end, which costs bits and has no bytes."""
        return {
            "perplexity": math.exp(min(loss, 700)),
            "bits_per_byte": loss * tokens / math.log(2) / text_bytes,
        }
