"""Masked language modelling, with next-sentence or sentence-order prediction or neither."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pretrain.data.masking import Masker, find_first_columns
from pretrain.data.pairs import NO_LABEL, Framer
from pretrain.models.axes import BATCH, at_places, split_over
from pretrain.models.bert import BERT, Inputs
from pretrain.models.modern_bert import ModernBERT
from pretrain.objectives.scores import HiddenTokens, hidden_sums
from pretrain.training.task import Batch, Guess, HostBatch, Params, Text, Totals, mean

_TOKENS_PER_PAIR = 16  # A row has room to score this many times fewer pairs than it has tokens.


@dataclass(frozen=True)
class MaskedText(HiddenTokens):
    """The host's side of any objective that frames a text and masks it."""

    framer: Framer
    masker: Masker

    def window_length(self, tokens_per_document: float) -> int:
        return self.framer.window(tokens_per_document)

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        from pretrain.data.kernels.random import fill_integers

        states = text.create_random_states(numbers)
        rows = self.framer.frame(text.read_tokens(numbers), states, text.read_tokens, text.windows)
        masked = self.masker(rows.tokens, states)
        pair_count = 1 + self.framer.length // _TOKENS_PER_PAIR
        pair_positions = find_first_columns(rows.labels != NO_LABEL, pair_count)
        fill_integers(states, 2**32, seeds := np.empty(len(numbers), np.uint32))
        return {
            **masked._asdict(),
            "tokens": masked.tokens.clip(0),
            "original": rows.tokens.clip(0),
            "positions": rows.positions,
            "types": rows.types,
            "segments": rows.segments,
            "pair_places": pair_positions,
            "pair_labels": np.take_along_axis(rows.labels, pair_positions, 1),
            "seeds": seeds,
        }


@dataclass(frozen=True)
class MaskedLM(MaskedText):
    model: BERT | ModernBERT

    @property
    def term_weights(self) -> Mapping[str, float]:
        return {**super().term_weights, **({"pair": 1.0} if self.model.has_pair_head else {})}

    def counts(self, batch: Batch) -> Totals:
        return super().counts(batch) | {"pair": (batch["pair_labels"] != NO_LABEL).sum()}

    def sums(self, params: Params, batch: Batch, keys: Array | None) -> Totals:
        return self.guess(params, batch, keys, whole=False)[0]

    def guess(
        self, params: Params, batch: Batch, keys: Array | None, whole: bool = True
    ) -> tuple[Totals, Guess]:
        """Unless `whole`, the last layer computes only what the loss reads."""
        model = self.model.bind({"params": params})
        places, count = batch["places"], batch["places"].shape[1]
        if model.has_pair_head:
            places = jnp.concatenate([places, batch["pair_places"]], 1)
        hidden = model(inputs_of(batch), keys, None if whole else places)
        states = at_places(hidden, places) if whole else hidden
        masked, firsts = (
            split_over(part, BATCH, None, None) for part in jnp.split(states, [count], 1)
        )
        outputs, projection = model.for_tokens(masked)
        sums = hidden_sums(outputs, projection, batch, model.compute)
        if model.has_pair_head:
            labels = batch["pair_labels"]
            logits = model.pair_logits(firsts)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
            sums["pair"] = jnp.where(labels != NO_LABEL, losses, 0).sum()
            sums["pair_correct"] = (logits.argmax(-1) == labels).sum()
        return sums, Guess(hidden, outputs, batch["scored"], projection)

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        metrics = super().metrics(sums, counts)
        if counts["pair"]:
            metrics["pair_accuracy"] = mean(sums["pair_correct"], counts["pair"])
        return metrics


def inputs_of(batch: Batch) -> Inputs:
    return Inputs(*(batch[name] for name in Inputs._fields))
