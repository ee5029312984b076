"""T5's objective: an encoder reads a text with gaps, and a decoder writes what was in them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array

from pretrain.data.spans import Corrupter
from pretrain.models.mask import Mask
from pretrain.models.t5 import T5
from pretrain.objectives.scores import HiddenTokens, hidden_sums
from pretrain.training.task import Batch, Guess, HostBatch, Params, Text, Totals


@dataclass(frozen=True)
class SpanCorruption(HiddenTokens):
    corrupter: Corrupter
    model: T5

    def window_length(self, tokens_per_document: float) -> int:
        return self.corrupter.window(tokens_per_document)

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        states = text.create_random_states(numbers)
        return self.collate(*self.corrupter.corrupt(text.read_tokens(numbers), states))

    def collate(self, input_rows: np.ndarray, target_rows: np.ndarray) -> HostBatch:
        """Each is `[rows, 2, its length]`: tokens and their segments."""
        tokens, segments = input_rows.swapaxes(0, 1)
        targets, target_segments = target_rows.swapaxes(0, 1)
        tokenizer = self.corrupter.tokenizer
        # Each target starts from the padding token.
        opens = np.diff(target_segments, axis=1, prepend=0) != 0
        previous = np.where(opens, tokenizer.pad_id or 0, np.roll(targets, 1, axis=1))
        marks = [*tokenizer.sentinel_ids, tokenizer.end_id]
        return {
            "tokens": tokens.clip(0),
            "segments": segments,
            "previous": previous.clip(0),
            "targets": targets.clip(0),
            "target_segments": target_segments,
            "scored": target_segments > 0,
            "hidden": (target_segments > 0) & ~np.isin(targets, marks),
        }

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        model, segments = self.model.bind({"params": params}), batch["segments"]
        encoded, mask = (
            model(batch["tokens"], segments, keys),
            Mask.causal(batch["target_segments"]),
        )
        states, _ = model.decode(batch["previous"], mask, encoded, segments, dropout_keys=keys)
        sums = hidden_sums(states, model.projection(), batch, model.compute)
        return sums, Guess(encoded, states, batch["scored"], model.projection())
