"""Weights of examples. They scale the sum of a loss, and leave its count alone.

With a mean of 1 over all the examples, a batch's loss is then an unbiased estimate of the weighted
mean, and the learning rate keeps its meaning.
"""

from collections import Counter
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.errors import UserError
from pretrain.training.task import Batch

WEIGHTS = "weights"


def require_weights(examples: Sequence[Example], column: str | None) -> None:
    """Some files may lack the column, as those to validate on usually do."""
    if column and all(example.weight is None for example in examples):
        raise UserError(f"No --train source has the column {column!r} that --weight-column names.")


def with_weights(
    grouped: list[list[Item]], examples: Sequence[Example], notes: Counter[str]
) -> list[list[Item]]:
    weights = np.array([1.0 if example.weight is None else example.weight for example in examples])
    notes["with no weight, taken as 1"] += sum(
        example.weight is None and example.label is not None for example in examples
    )
    if not weights.any():
        raise UserError(f"{examples[0].where} has the weight 0, and so have all the others.")
    weights /= weights.max()
    return [
        [item._replace(whole={**item.whole, WEIGHTS: np.array(weight)}) for item in group]
        for group, weight in zip(grouped, (weights / weights.mean()).astype("float32"), strict=True)
    ]


def weighed(values: Array, batch: Batch, segments: str | None = None) -> Array:
    """`values` are `[rows, slots]`, or run along the array of the batch that `segments` names."""
    if WEIGHTS not in batch:
        return values
    if segments is None:
        return values * batch[WEIGHTS]
    return values * jnp.take_along_axis(batch[WEIGHTS], jnp.maximum(batch[segments] - 1, 0), 1)
