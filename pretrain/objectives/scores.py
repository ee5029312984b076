"""What every objective that hides tokens measures. Its loss has a term named `masked`."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection, Scored, cross_entropy
from pretrain.training.task import Batch, Objective, Totals, mean


class HiddenTokens(Objective):
    """A task whose first term is the loss at the targets that its batch marks as `scored`."""

    @property
    def term_weights(self) -> Mapping[str, float]:
        return {"masked": 1.0}

    def counts(self, batch: Batch) -> Totals:
        return {"masked": batch["scored"].sum()}

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        return {
            "masked_accuracy": mean(sums["masked_correct"], counts["masked"]),
            # A sentinel, or a target that was left in place, takes no knowledge of the language.
            "hidden_loss": mean(sums["hidden"], sums["hidden_count"]),
        }


def hidden_sums(states: Array, projection: Projection, batch: Batch, compute: Compute) -> Totals:
    """`states` are those of the targets alone, so the vocabulary is projected only there."""
    result = cross_entropy(states, projection, batch["targets"], batch["scored"], compute)
    return sums_of(result, batch)


def sums_of(result: Scored, batch: Batch) -> Totals:
    scored, hidden = batch["scored"], batch["hidden"]
    return {
        "masked": result.total,
        "masked_correct": (result.correct & scored).sum(),
        "hidden": jnp.where(hidden, result.losses, 0).sum(),
        "hidden_count": hidden.sum(),
    }
