"""Tasks that put a head on the backbone's states."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from annotated_types import Ge
from jax import Array

from pretrain.data.framing import Framed
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.errors import UserError
from pretrain.models.cross_entropy import cross_entropy
from pretrain.models.dropout import fold_keys
from pretrain.models.heads import Encoded, Head, Pooler, Pooling
from pretrain.models.lstm import BiLSTM
from pretrain.tasks.base import TRUNCATED, Outputs, Prediction, Problem
from pretrain.tasks.tuning import Tuning
from pretrain.training.task import Batch, Guess, Params, Totals, mean
from pretrain.transfer.weights import weighed

TERM, LANGUAGE = "task", "language"
Passed = tuple[Totals, Array, Encoded]


@dataclass(frozen=True)
class LSTMSettings:
    width: Annotated[int, Ge(0)] = 0
    """Above 0, put a BiLSTM with this many cells each way between the backbone and the head."""
    layers: Annotated[int, Ge(1)] = 1
    """Of that BiLSTM."""


@dataclass(frozen=True, kw_only=True)
class HeadSettings(Tuning):
    lstm: LSTMSettings = LSTMSettings()
    own_head: str | None = None  # The name of a user's class. It has no flag.


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(HeadSettings):
    of_the_head: ClassVar[tuple[str, ...]] = ("pooling", "pooler")
    paired: bool | None = None  # Whether all its examples were pairs, or none. It has no flag.
    pooling: Pooling | None = None
    """Which states sum up a sequence. By default the family's."""
    pooler: Pooler | None = None
    """The activation of a dense layer ahead of the output. By default the family's."""
    language_weight: Annotated[float, Ge(0)] | None = None
    """Of GPT's auxiliary next-token loss. By default 0.5, unless the backbone is frozen."""


class Headed(Problem):
    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many numbers the head gives for a sequence or a token."""

    def loss(self, outputs: Array, encoded: Encoded, batch: Batch) -> Totals:
        """By default, that of one class for each sequence or scored token."""
        targets, counted = batch["labels"], batch["scored" if self.per_token else "present"]
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs, targets)
        losses = weighed(
            jnp.where(counted, losses, 0), batch, "segments" if self.per_token else None
        )
        return {TERM: losses.sum(), "correct": ((outputs.argmax(-1) == targets) & counted).sum()}

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        return {"accuracy": mean(sums["correct"], counts[TERM])} if "correct" in sums else {}

    @abstractmethod
    def decode(self, example: Example, items: list[Item], outputs: list[np.ndarray]) -> Prediction:
        """On the host, from the outputs for each of its items."""

    @property
    def term_weights(self) -> Mapping[str, float]:
        return {TERM: 1.0}

    @property
    def writes_tokens(self) -> bool:
        return LANGUAGE in self.term_weights

    def head(self) -> Any:
        return Head(self.outputs, None, self.backbone.token_pooler, self.settings.dropout)

    def _head(self) -> Any:
        if self.settings.own_head and not self.own_head:
            raise UserError(
                f"This model has a head of its own, and a checkpoint holds no code. Open it in"
                f" Python with pretrain.load(MODEL, head={self.settings.own_head})."
            )
        return self.own_head(outputs=self.outputs) if self.own_head else self.head()

    def _params(self, pretrained: Params, key: Array) -> Params:
        states = jnp.zeros((1, 3, self.backbone.model.config.width))
        below = {}
        if self.settings.lstm.width:
            arguments = jax.random.fold_in(key, 1), states, jnp.ones((1, 3), int), None
            below["lstm"] = self._lstm().init(*arguments)["params"]
            states = jnp.zeros((1, 3, 2 * self.settings.lstm.width))
        example = Encoded(states, jnp.ones((1, 2, 3), bool), None)
        result, variables = self._head().init_with_output(key, example)
        if jnp.shape(result) != (1, 3 if self.per_token else 2, self.outputs):
            raise UserError(
                f"The head does not fit. Given 1 row of 3 tokens in 2 slots, it returns"
                f" {jnp.shape(result)}, and {self.settings.family} needs"
                f" [rows, {'length' if self.per_token else 'slots'}, {self.outputs}]."
            )
        body = {name: pretrained[name] for name in self.backbone.body if name in pretrained}
        return {**body, "head": variables["params"] | below}

    def _lstm(self) -> Any:
        lstm, compute = self.settings.lstm, self.backbone.model.compute
        return BiLSTM(lstm.width, lstm.layers, self.settings.dropout, compute)

    @property
    def reads_first_states(self) -> bool:
        """Whether the loss needs no state but the first of each sequence."""
        reads_more = self.own_head or self.settings.lstm.width or self.writes_tokens
        return not reads_more and self.head().pooling == "first"

    def encode(
        self, params: Params, batch: Batch, keys: Array | None, whole: bool
    ) -> tuple[Encoded, Array]:
        """What the backbone gives, and what the head makes of it.

        Unless `whole`, the sequences may be cut down to the states that are read.
        """
        belongs, given = members(batch), (params, batch, fold_keys(keys, 0))
        if whole or not self.reads_first_states:
            states = self.backbone.states(*given)
        else:
            states = self.backbone.states_at(belongs.argmax(-1), *given)
            belongs = belongs.any(-1, keepdims=True) & jnp.eye(belongs.shape[1], dtype=bool)
        encoded = Encoded(states.astype("float32"), belongs, fold_keys(keys, 1))
        read = encoded
        if self.settings.lstm.width:
            arguments = encoded.states, batch["segments"], fold_keys(keys, 2)
            states = self._lstm().apply({"params": params["head"]["lstm"]}, *arguments)
            read = encoded._replace(states=states)
        return encoded, self._head().apply({"params": params["head"]}, read)

    def passed(self, params: Params, batch: Batch, keys: Array | None, whole: bool) -> Passed:
        """The sums, the outputs, and what the head was given."""
        encoded, outputs = self.encode(params, batch, keys, whole)
        return self.loss(outputs, encoded, batch), outputs, encoded

    def forward(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Any]:
        return self.passed(params, batch, keys, whole=False)[:2]

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        sums, outputs, encoded = self.passed(params, batch, keys, whole=True)
        return sums, Guess(encoded.states, *self.choices(outputs, encoded, batch))

    def choices(self, outputs: Array, encoded: Encoded, batch: Batch) -> tuple[Array, Array]:
        """The logits of each softmax in the loss, and how much each of those counts."""
        if self.per_token:
            return outputs, weighed(batch["scored"], batch, "segments")
        return outputs, weighed(batch["present"], batch)

    def predictions(
        self,
        examples: Sequence[Example],
        items: list[list[Item]],
        outputs: Callable[[], Outputs],
        params: Params,
    ) -> list[Prediction]:
        return list(map(self.decode, examples, items, outputs()))


class WholeSequence(Headed):
    """One output for each sequence. GPT also goes on learning the language, as in its paper."""

    def check_backbone(self) -> None:
        if self.settings.language_weight and not self.backbone.keeps_language:
            raise UserError("--language-weight is for GPT-1 and GPT-2.")

    def defaults(self, examples: Sequence[Example]) -> dict[str, Any]:
        learns = self.backbone.keeps_language and not self.settings.freezes_backbone
        kinds = {example.pair is not None or bool(example.choices) for example in examples}
        paired = kinds.pop() if len(kinds) == 1 else None
        return super().defaults(examples) | {"language_weight": 0.5 * learns, "paired": paired}

    def head(self) -> Any:
        tuning, backbone = self.settings, self.backbone
        pooling, pooler = tuning.pooling or backbone.pooling, tuning.pooler or backbone.pooler
        return Head(self.outputs, pooling, pooler, tuning.dropout, backbone.head_bias)

    @property
    def term_weights(self) -> Mapping[str, float]:
        weight = self.settings.language_weight
        return {TERM: 1.0, LANGUAGE: weight} if weight else {TERM: 1.0}

    def counts(self, batch: Batch) -> Totals:
        opens = (batch["positions"] == 0) & (batch["segments"] > 0)
        return {TERM: batch["present"].sum(), LANGUAGE: opens.sum()}

    def passed(self, params: Params, batch: Batch, keys: Array | None, whole: bool) -> Passed:
        encoded, outputs = self.encode(params, batch, keys, whole)
        sums = self.loss(outputs, encoded, batch)
        return sums | self.language_loss(params, encoded, batch), outputs, encoded

    def language_loss(self, params: Params, encoded: Encoded, batch: Batch) -> Totals:
        """The mean within each sequence, summed. It is no part of the held-out loss."""
        if encoded.dropout_keys is None or not self.settings.language_weight:
            return {}
        model, segments = self.backbone.model.bind({"params": params}), batch["segments"]
        has_next = jnp.pad(segments[:, 1:] == segments[:, :-1], ((0, 0), (0, 1)))
        weights = encoded._replace(members=encoded.members & has_next[:, None]).weights("mean")
        weights = weighed(weights.sum(1), batch, "segments")
        targets = jnp.roll(batch["tokens"], -1, axis=1)
        scored = cross_entropy(encoded.states, model.projection(), targets, weights, model.compute)
        return {LANGUAGE: scored.total}

    def framed(self, examples: Sequence[Example], notes: Counter[str]) -> list[Framed]:
        """Each text or pair, cut to fit."""
        results = [self.frame.cut_to_fit(*both) for both in self.tokenised(examples)]
        notes[TRUNCATED] += sum(was_cut for _, was_cut in results)
        return [framed for framed, _ in results]

    def tokenised(self, examples: Sequence[Example]) -> list[tuple[np.ndarray, np.ndarray | None]]:
        for example in examples:
            if self.settings.paired == (example.pair is None):
                has, learnt = (
                    ("one text", "pairs") if self.settings.paired else ("a pair", "single texts")
                )
                raise UserError(f"{example.where} has {has}, and the model learnt from {learnt}.")
        firsts = self.tokenizer.encode_many([example.text for example in examples])
        seconds = self.tokenizer.encode_many([example.pair or "" for example in examples])
        return [
            (first, None if example.pair is None else second)
            for example, first, second in zip(examples, firsts, seconds, strict=True)
        ]


def members(batch: Batch) -> Array:
    """`[rows, slots, length]`."""
    return batch["segments"][:, None] == 1 + jnp.arange(batch["present"].shape[1])[:, None]


def along(framed: Framed, **more: np.ndarray) -> dict[str, np.ndarray]:
    return {"tokens": framed.tokens, "types": framed.types, **more}


def chances(logits: np.ndarray) -> np.ndarray:
    """A softmax over the last dimension, on the host."""
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)
