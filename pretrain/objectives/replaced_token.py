"""ELECTRA's objective: a generator fills the masks, and a discriminator finds what it changed."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pretrain.models.cross_entropy import cross_entropy
from pretrain.models.dropout import fold_keys
from pretrain.models.electra import ELECTRA
from pretrain.objectives.masked import MaskedText, inputs_of
from pretrain.objectives.scores import sums_of
from pretrain.training.task import Batch, Params, Totals, mean

_BINS, _WIDEST_LOGIT = 512, 16.0  # Of the histograms that give the area under the ROC curve.


@dataclass(frozen=True)
class ReplacedTokenDetection(MaskedText):
    model: ELECTRA
    discriminator_weight: float

    @property
    def term_weights(self) -> Mapping[str, float]:
        return {**super().term_weights, "detection": self.discriminator_weight}

    def counts(self, batch: Batch) -> Totals:
        return super().counts(batch) | {"detection": (batch["segments"] > 0).sum()}

    def sums(self, params: Params, batch: Batch, keys: Array | None) -> Totals:
        generator = self.model.generator.bind({"params": self.model.generator_params(params)})
        states = generator(inputs_of(batch), fold_keys(keys, 0), batch["places"])
        targets, shape = (batch["targets"], batch["scored"]), (states.shape[1], 2)
        chance = jax.vmap(lambda n: jax.random.uniform(jax.random.key(n), shape))(batch["seeds"])
        guesses = cross_entropy(*generator.for_tokens(states), *targets, generator.compute, chance)
        assert guesses.samples is not None
        sums, tokens = sums_of(guesses, batch), with_samples(batch, guesses.samples)

        model = self.model.bind({"params": params})
        logits = model.logits(model(inputs_of(batch)._replace(tokens=tokens), fold_keys(keys, 1)))
        # A sample that happens to be right is no replacement.
        real, replaced = batch["segments"] > 0, tokens != batch["original"]
        losses = optax.sigmoid_binary_cross_entropy(logits, replaced)
        flagged = real & (logits > 0)
        sums |= {
            "detection": jnp.where(real, losses, 0).sum(),
            "replaced": replaced.sum(),
            "flagged": flagged.sum(),
            "caught": (flagged & replaced).sum(),
        }
        if keys is None:
            bins = ((logits / _WIDEST_LOGIT + 1) * _BINS / 2).astype(int).clip(0, _BINS - 1)
            empty = jnp.zeros((2, _BINS), int)
            sums["histograms"] = empty.at[replaced.astype(int), bins].add(real.astype(int))
        return sums

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        metrics = {
            **super().metrics(sums, counts),
            "discriminator_loss": mean(sums["detection"], counts["detection"]),
            "precision": mean(sums["caught"], sums["flagged"]),
            "recall": mean(sums["caught"], sums["replaced"]),
        }
        if "histograms" in sums:
            kept, replaced = np.asarray(sums["histograms"], float)
            ranked_below = kept.cumsum() - kept / 2
            metrics["auc"] = mean(replaced @ ranked_below, replaced.sum() * kept.sum())
        return metrics


def with_samples(batch: Batch, samples: Array) -> Array:
    """The original tokens, with `samples [batch, targets]` put in."""

    def fill(tokens: Array, places: Array, scored: Array, samples: Array) -> Array:
        return tokens.at[places].set(jnp.where(scored, samples, tokens[places]))

    return jax.vmap(fill)(batch["original"], batch["places"], batch["scored"], samples)
