"""`regress`: a number for a text or a pair."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from annotated_types import Gt
from jax import Array

from pretrain import scores
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.errors import UserError
from pretrain.models.heads import Encoded
from pretrain.tasks.base import Prediction
from pretrain.tasks.headed import TERM, SequenceSettings, WholeSequence, along
from pretrain.training.task import Batch, Params, Totals
from pretrain.transfer.weights import weighed

_OTHER_SCALE = 10


@dataclass(frozen=True, kw_only=True)
class RegressSettings(SequenceSettings):
    family, of_the_head = "regress", ("centre", "spread", *SequenceSettings.of_the_head)
    centre: float | None = None
    """The label that an output of 0 stands for. By default the mean in --train."""
    spread: Annotated[float, Gt(0)] | None = None
    """What an output of 1 adds to that. By default the standard deviation in --train."""


class Regress(WholeSequence):
    """The head learns standardised labels, so that prices train as well as ratings."""

    Settings, score_names, outputs = RegressSettings, ("pearson", "spearman", "mse"), 1

    def defaults(self, examples: Sequence[Example]) -> dict[str, Any]:
        values = np.array([example.label for example in examples])
        # Without a bias, an exported head would have no place for a centre.
        centre = values.mean() if self.backbone.head_bias else 0.0
        spread = np.sqrt(np.square(values - centre).mean()) or 1.0
        return super().defaults(examples) | {"centre": float(centre), "spread": float(spread)}

    def check_labels(self, train: Sequence[Example], valid: Sequence[Example]) -> None:
        if len({example.label for example in train}) == 1:
            raise UserError(f"Every training example has the label {train[0].label}.")

    def suits_head(self, old: Any) -> bool:
        """One that gives ratings would never reach prices."""
        (centre, spread), unit = self._scale, old.spread or 1.0
        size = np.hypot(centre - (old.centre or 0.0), spread) / unit
        return bool(size < _OTHER_SCALE and spread / unit > 1 / _OTHER_SCALE)

    @property
    def _scale(self) -> tuple[float, float]:
        return self.settings.centre or 0.0, self.settings.spread or 1.0

    def plain_items(self, examples: Sequence[Example], notes: Counter[str]) -> list[list[Item]]:
        centre, spread = self._scale
        values = (np.array([example.label or 0.0 for example in examples]) - centre) / spread
        return [
            [Item(along(framed), {"labels": np.array(value, np.float32)})]
            for value, framed in zip(values, self.framed(examples, notes), strict=True)
        ]

    def loss(self, outputs: Array, encoded: Encoded, batch: Batch) -> Totals:
        errors = jnp.square(outputs[..., 0] - batch["labels"])
        return {TERM: weighed(jnp.where(batch["present"], errors, 0), batch).sum()}

    def decode(self, example: Example, items: list[Item], outputs: list[np.ndarray]) -> Prediction:
        centre, spread = self._scale
        value = centre + spread * float(outputs[0][0])
        return {"label": value, "score": value}

    def scores(
        self, examples: Sequence[Example], predictions: list[Prediction]
    ) -> dict[str, float]:
        return scores.regression([e.label for e in examples], [p["label"] for p in predictions])

    def exported(self, params: Params) -> Params:
        return _rescaled(params, *self._scale)

    def imported(self, params: Params) -> Params:
        centre, spread = self._scale
        return _rescaled(params, -centre / spread, 1 / spread)


def _rescaled(params: Params, shift: float, factor: float) -> Params:
    output = {name: factor * array for name, array in params["head"]["output"].items()}
    if shift:
        if "bias" not in output:
            raise UserError("transformers' head for this family has no place for --centre.")
        output["bias"] += shift
    return {**params, "head": {**params["head"], "output": output}}
