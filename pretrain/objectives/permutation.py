"""XLNet's objective: spans are predicted in a random order, each token from those before it."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain.data.masking import Masker
from pretrain.data.packing import PADDING
from pretrain.models.xlnet import Inputs, Memory, XLNet
from pretrain.objectives.scores import HiddenTokens, hidden_sums
from pretrain.training.task import MEMORY, Batch, Guess, HostBatch, Params, Text, Totals

_MARKS = 3  # A row is: first text, SEP, second text, SEP, CLS.
_NOT_YET = -1  # The segment of memory that no step has filled.


@dataclass(frozen=True)
class PermutationLM(HiddenTokens):
    """With memory, each row of the batch reads on through its own part of the corpus.

    It advances by the tokens that the model remembers. Those may not see the rest of the row,
    or the memory would hold the answers of the next step.
    """

    masker: Masker
    model: XLNet
    length: int
    slots: int
    """Of memory."""
    batch_size: int

    def initial_memory(self) -> Array | None:
        config = self.model.config
        shape = (self.batch_size, config.layers, self.slots, config.width)
        return jnp.zeros(shape) if self.slots else None

    def window_length(self, tokens_per_document: float) -> int:
        return self.model.remembered or self.length - _MARKS

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        from pretrain.data.kernels.permutation import fill_permutations

        states = text.create_random_states(numbers)
        tokens, types, segments, memory_segments = self._frame_rows(text, numbers, states)
        chosen = self.masker(tokens, states)

        # Other tokens have the lowest rank of their part: all see them, and they see no target.
        tokenizer = self.masker.tokenizer
        ranked = (tokens == tokenizer.sep_id) | (tokens == tokenizer.cls_id)
        ranked[np.nonzero(chosen.scored)[0], chosen.places[chosen.scored]] = True
        fill_permutations(states, order := np.empty_like(tokens))
        later_part = np.arange(self.length) >= self.model.remembered
        return {
            "tokens": tokens.clip(0),
            "types": types,
            "segments": segments,
            "ranks": ranked * (order + 1) + later_part * np.int32(self.length + 1),
            "places": chosen.places,
            "targets": chosen.targets,
            "scored": chosen.scored,
            "hidden": chosen.scored,
            **({"memory_segments": memory_segments} if self.slots else {}),
        }

    def _frame_rows(
        self, text: Text, numbers: Sequence[int], states: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Tokens, types and segments, and the segments of the memory before them."""
        from pretrain.data.kernels.permutation import frame_rows

        tokenizer, slots, stride = self.masker.tokenizer, self.slots, self.model.remembered
        windows = self._read_lanes(text, numbers) if slots else text.read_tokens(numbers)
        ends = windows == tokenizer.end_id
        segments = 1 + ends.cumsum(1, np.int32) - ends
        filled_slots = np.array(numbers) // self.batch_size * stride
        is_empty = np.arange(slots) < slots - filled_slots[:, None]
        memory_segments = np.where(is_empty, _NOT_YET, segments[:, :slots])

        windows, segments = (np.ascontiguousarray(part[:, slots:]) for part in (windows, segments))
        counts = np.count_nonzero(windows[:, : self.length - _MARKS] != PADDING, axis=1)
        output = np.zeros((3, len(numbers), self.length), np.int32)
        output[0] = PADDING
        special_ids = tokenizer.sep_id, tokenizer.cls_id
        frame_rows(states, windows, segments, counts, stride + 1, *special_ids, output)
        return *output, memory_segments

    def _read_lanes(self, text: Text, numbers: Sequence[int]) -> np.ndarray:
        """The tokens of each row's memory, then its own. A lane wraps at the end of the corpus."""
        size, length = len(text.stream), self.slots + self.length - _MARKS
        origin, stride = text.seed * 7919 - self.slots, self.model.remembered
        starts = [
            (origin + lane * size // self.batch_size + step * stride) % size
            for step, lane in (divmod(int(number), self.batch_size) for number in numbers)
        ]
        windows = text.stream.read_rows(starts, length)
        for row in np.flatnonzero(windows[:, -1] == PADDING):
            missing = starts[row] + length - size
            windows[row, -missing:] = np.resize(text.stream.read(0, min(missing, size)), missing)
        return windows

    def sums(self, params: Params, batch: Batch, keys: Array | None) -> Totals:
        return self.guess(params, batch, keys, whole=False)[0]

    def guess(
        self, params: Params, batch: Batch, keys: Array | None, whole: bool = True
    ) -> tuple[Totals, Guess]:
        """Unless `whole`, the last layer computes only what the loss reads."""
        model = self.model.bind({"params": params})
        memory = (
            Memory(batch[MEMORY].swapaxes(0, 1), batch["memory_segments"]) if self.slots else None
        )
        inputs = Inputs(*(batch[name] for name in Inputs._fields))
        content, queries, states = model(inputs, memory, keys, with_content=whole)
        sums = hidden_sums(queries, model.projection(), batch, model.compute)
        sums |= {} if states is None else {MEMORY: states.swapaxes(0, 1)}
        return sums, Guess(content, queries, batch["scored"], model.projection())
