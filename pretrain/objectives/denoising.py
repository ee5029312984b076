"""MASS and BART: T5's encoder and decoder, with another kind of noise."""

from collections.abc import Sequence
from dataclasses import dataclass

from pretrain.data.denoising import Noise
from pretrain.objectives.span_corruption import SpanCorruption
from pretrain.training.task import HostBatch, Text


@dataclass(frozen=True)
class Denoising(SpanCorruption):
    corrupter: Noise  # type: ignore[assignment]

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        states = text.create_random_states(numbers)
        inputs, targets, hidden = self.corrupter.corrupt(text.read_tokens(numbers), states)
        # Many targets can be copied from the input, and only the noise knows which.
        return self.collate(inputs, targets) | {"hidden": hidden}
