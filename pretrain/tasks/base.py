"""What a finetuning task adds to a `Task`: examples in, predictions and scores out."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from pretrain import settings
from pretrain.backbones import Backbone
from pretrain.data.framing import Frame
from pretrain.data.items import Item
from pretrain.data.labelled import Columns, Example, read_examples
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.tasks.examples import in_groups
from pretrain.tasks.tuning import Tuning
from pretrain.training.task import Batch, Params, Task, Totals
from pretrain.transfer.attachments import attach
from pretrain.transfer.weights import require_weights, with_weights

Prediction = dict[str, Any]
Outputs = list[list[np.ndarray]]
"""For each example, the model's output for each of its items."""
TRUNCATED = "truncated"
LONGEST_SEQUENCE = 65_536
"""For a model with no limit of its own. What a row needs grows with the square of its length."""


@dataclass(frozen=True)
class Problem(Task):
    settings: Any
    backbone: Backbone
    tokenizer: Tokenizer
    own_head: Callable[..., Any] | None = None
    """A user's Flax module, in place of the task's head."""

    Settings: ClassVar[type[Tuning]]
    score_names: ClassVar[tuple[str, ...]]
    """Besides the loss. The main one comes first."""
    per_token: ClassVar[bool] = False
    """Whether outputs run along the tokens, rather than one to a sequence."""
    longest: ClassVar[int] = 512

    # Before training.

    def check_backbone(self) -> None:
        """Refuses a model that cannot do this task."""

    def defaults(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Values for the settings that are None, from the model and the training examples."""
        return {"learning_rate": float(f"{self._usual_rate():.2g}"), "best_by": self.score_names[0]}

    def _usual_rate(self) -> float:
        """Narrower models bear, and need, a higher rate. So do a few new weights."""
        tuning, backbone, config = self.settings, self.backbone, self.backbone.model.config
        full = min(backbone.usual_rate * (768 / config.width) ** 1.5, 1e-3)
        if tuning.lora.rank or tuning.adapters.size:
            return min(15 * full, 2e-3)
        if tuning.prompt_tokens:
            return 0.3 if backbone.writes == "answers" else 1e-2  # T5's embeddings are large.
        return 3e-3 if tuning.freeze.all or tuning.freeze.layers == config.layers else full

    def fitted(self, examples: Sequence[Example]) -> "Problem":
        require_weights(examples, self.settings.weight_column)
        found = self.defaults(examples)
        unset = {name: found[name] for name in found if getattr(self.settings, name) is None}
        return replace(self, settings=replace(self.settings, **unset))

    def check_labels(self, train: Sequence[Example], valid: Sequence[Example]) -> None:
        """Refuses labels that cannot be learnt or scored."""

    def suits_head(self, old: Any) -> bool:
        """Whether a head that was trained for this task with the `old` settings is a good start."""
        return True

    def init(self, key: Array) -> Params:
        body, head, attachments = jax.random.split(key, 3)
        params = self._params(self.backbone.model.initial_params(body), head)
        return attach(params, self.settings.lora, self.settings.adapters, attachments)

    @property
    def writes_tokens(self) -> bool:
        """Whether its loss has a term over the whole vocabulary."""
        return True

    def _params(self, pretrained: Params, key: Array) -> Params:
        return pretrained

    # On the host.

    @cached_property
    def frame(self) -> Frame:
        rows, tuning = self.backbone.model.vocab_size, self.settings
        prompt = range(rows - tuning.prompt_tokens, rows)
        return Frame.of(tuning.frame or self.backbone.frame, self.tokenizer, self.length, prompt)

    @property
    def length(self) -> int:
        given, positions = self.settings.seq_len, self.backbone.positions
        if given and positions and given > positions:
            raise UserError(f"--seq-len is {given}, and the model has {positions} positions.")
        return given or min(self.longest, positions or self.longest)

    def read(
        self, sources: Sequence[Any], skipped: Counter[str], *, labelled: bool = True
    ) -> list[Iterator[Example]]:
        """The examples of each source."""
        name, columns = self.settings.family, settings.part(self.settings, Columns)
        return [
            read_examples(name, s, columns, labelled=labelled, skipped=skipped) for s in sources
        ]

    def items(self, examples: Sequence[Example], notes: Counter[str]) -> list[list[Item]]:
        """Those of each example. It counts in `notes` what the user should hear of."""
        reader = self.backbone.reader(self.tokenizer)
        reading = self if reader is self.tokenizer else replace(self, tokenizer=reader)
        plain = (own for part in self._groups(examples) for own in reading.plain_items(part, notes))
        grouped = []
        for example, own in zip(examples, plain, strict=True):
            if (longest := max(item.length for item in own)) > LONGEST_SEQUENCE:
                raise UserError(
                    f"{example.where} has {longest:,} tokens, and a sequence can have"
                    f" {LONGEST_SEQUENCE:,}. Lower --seq-len."
                )
            grouped.append([self.backbone.completed(item, reader).compact() for item in own])
        if not self.settings.weight_column:
            return grouped
        return [list(map(Item.compact, own)) for own in with_weights(grouped, examples, notes)]

    def _groups(self, examples: Sequence[Example]) -> Iterable[Sequence[Example]]:
        """Plain items are large, so only some are made at a time."""
        return in_groups(examples)

    @abstractmethod
    def plain_items(self, examples: Sequence[Example], notes: Counter[str]) -> Iterable[list[Item]]:
        """Those of each example, with tokens and labels alone."""

    @abstractmethod
    def predictions(
        self,
        examples: Sequence[Example],
        items: list[list[Item]],
        outputs: Callable[[], Outputs],
        params: Params,
    ) -> list[Prediction]:
        """One for each example, from the `outputs` of `forward` or by running the model itself."""

    @abstractmethod
    def scores(
        self, examples: Sequence[Example], predictions: list[Prediction]
    ) -> dict[str, float]:
        """Fractions of 1."""

    def exported(self, params: Params) -> Params:
        """The parameters with which transformers' class gives this task's predictions."""
        return params

    def imported(self, params: Params) -> Params:
        """The reverse of `exported`."""
        return params

    # On the devices.

    @abstractmethod
    def forward(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Any]:
        """The sums, and outputs `[rows, slots or length, ...]`."""

    def sums(self, params: Params, batch: Batch, keys: Array | None) -> Totals:
        return self.forward(params, batch, keys)[0]
