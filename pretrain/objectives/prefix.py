"""A prefix language model, as in UniLM: a text's start is read both ways, and the rest written."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.models.mask import Mask
from pretrain.objectives.causal import CausalLM
from pretrain.training.task import Batch, HostBatch, Text


@dataclass(frozen=True)
class PrefixLM(CausalLM):
    share: float = 0.5
    """Of the texts that have a prefix. The others keep the model able to read one way."""

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        batch = super().read(text, numbers)
        segments, positions = batch["segments"], batch["positions"]
        ends = np.stack(list(map(self._last_of_prefix, segments, map(text.random, numbers))))
        # A prefix's last token predicts the first that is written. The others see their targets.
        scored = batch["scored"] & (positions >= ends)
        return batch | {"ranks": np.maximum(positions, ends), "scored": scored}

    def _last_of_prefix(self, segments: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """For each token, that position in its text."""
        lengths = np.bincount(segments)
        has_prefix, place = random.random((2, len(lengths)))
        return ((has_prefix < self.share) * place * lengths).astype(np.int32)[segments]

    def mask(self, batch: Batch) -> Mask:
        return Mask(batch["segments"], batch["segments"], batch["ranks"], batch["ranks"])

    def text_scores(self, loss: float, tokens: int, text_bytes: int) -> dict[str, float]:
        """A prefix is given, so the loss is not the cost of the whole text."""
        return {}
