"""`qa`: the span of a context that answers a question, or none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain import scores
from pretrain.data.framing import windows
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.models.heads import Encoded
from pretrain.tasks.base import TRUNCATED, Prediction
from pretrain.tasks.headed import TERM, Headed, HeadSettings, along, chances
from pretrain.training.plan import Count
from pretrain.training.task import Batch, Totals
from pretrain.transfer.weights import weighed

_LONGEST_QUESTION, _STRIDE, _LONGEST_ANSWER = 64, 128, 30


@dataclass(frozen=True, kw_only=True)
class QASettings(HeadSettings):
    family, on_use = "qa", ("stride", "longest_answer", "abstains", "null_threshold")
    stride: Count | None = None
    """Tokens from one window's start to the next's. By default 128, or half a window if less."""
    longest_answer: Count | None = None
    """In tokens. By default 30, or enough for 99% of the answers in --train."""
    abstains: bool | None = None
    """Whether it may give no answer. By default, if some question in --train has none."""
    null_threshold: float = 0.0
    """It abstains where the logit of no answer is this much above the best span's."""


class _Passage(NamedTuple):
    """The part of the context that a window has."""

    start: int
    offsets: np.ndarray
    owns: np.ndarray


class QA(Headed):
    Settings, score_names = QASettings, ("f1", "exact_match")
    per_token, outputs, longest = True, 2, 384

    def defaults(self, examples: Sequence[Example]) -> dict[str, Any]:
        answers = [example.label[0].text for example in examples if example.label]
        lengths = list(map(len, self.tokenizer.encode_many(answers))) or [0]
        return super().defaults(examples) | {
            # Without marks, the context's last word would also stand for no answer.
            "frame": "bert" if self.backbone.frame == "none" else None,
            "abstains": len(answers) < len(examples),
            "longest_answer": max(_LONGEST_ANSWER, int(np.quantile(lengths, 0.99)) + 2),
        }

    @property
    def _null(self) -> int:
        """The place that stands for no answer: the token that sums up the sequence."""
        return 0 if self.backbone.pooling == "first" else -1

    def plain_items(self, examples: Sequence[Example], notes: Counter[str]) -> list[list[Item]]:
        contexts = list(dict.fromkeys(example.pair or "" for example in examples))
        encoded = dict(zip(contexts, self.tokenizer.encode_with_offsets(contexts), strict=True))
        questions = self.tokenizer.encode_many([example.text.strip() for example in examples])
        most = min(_LONGEST_QUESTION, self.frame.room(pair=True) // 2)
        notes[TRUNCATED] += sum(len(question) > most for question in questions)
        return [
            self._items(example, question[:most], *encoded[example.pair or ""], notes)
            for example, question in zip(examples, questions, strict=True)
        ]

    def _items(
        self,
        example: Example,
        question: np.ndarray,
        context: np.ndarray,
        offsets: np.ndarray,
        notes: Counter[str],
    ) -> list[Item]:
        inside = np.array([], int)
        if example.label:
            text, begins = example.label[0].text, example.label[0].start
            inside = np.flatnonzero((offsets[:, 1] > begins) & (offsets[:, 0] < begins + len(text)))
        room = self.frame.room(pair=True) - len(question)
        items, found = [], False
        for start, stop, owns in windows(
            len(context), room, self.settings.stride or min(_STRIDE, room // 2)
        ):
            framed = self.frame(question, context[start:stop])
            places = np.array([self._null] * 2)
            if len(inside) and start <= inside[0] and inside[-1] < stop:
                places, found = inside[[0, -1]] - start + framed.start, True
            bounds = np.zeros((2, len(framed.tokens)), bool)
            bounds[[0, 1], places] = True
            passage = _Passage(framed.start, offsets[start:stop], owns)
            items.append(Item(along(framed, bounds=bounds), note=passage))
        notes["with an answer that no window holds whole"] += bool(example.label) and not found
        return items

    def counts(self, batch: Batch) -> Totals:
        return {TERM: 2 * batch["present"].sum()}

    def loss(self, outputs: Array, encoded: Encoded, batch: Batch) -> Totals:
        logits = outputs.swapaxes(1, 2)
        each = jnp.where(encoded.members[:, :, None], logits[:, None], -1e9)
        totals = jnp.where(batch["present"][..., None], jax.nn.logsumexp(each, -1), 0)
        right = weighed(jnp.where(batch["bounds"], logits, 0).sum(1), batch, "segments")
        return {TERM: weighed(totals.sum(-1), batch).sum() - right.sum()}

    def choices(self, outputs: Array, encoded: Encoded, batch: Batch) -> tuple[Array, Array]:
        each = jnp.where(encoded.members[:, :, None], outputs.swapaxes(1, 2)[:, None], -1e9)
        return each, weighed(batch["present"], batch)[..., None]

    def decode(self, example: Example, items: list[Item], outputs: list[np.ndarray]) -> Prediction:
        best, start, end, score = max(map(self._best_span, items, outputs))
        null = min(outputs, key=lambda logits: logits[self._null].sum())
        abstains = null[self._null].sum() - best > self.settings.null_threshold
        if best == -np.inf or (self.settings.abstains and abstains):
            start, end, score = 0, 0, float(chances(null.T)[:, self._null].prod())
        answer = (example.pair or "")[start:end]
        identity = {} if example.id is None else {"id": example.id}
        return {**identity, "answer": answer, "score": score, "start": start, "end": end}

    def _best_span(self, item: Item, logits: np.ndarray) -> tuple[float, int, int, float]:
        """Its summed logits, its characters in the context, and its probability in this window."""
        first, offsets, owns = item.note
        has_text = offsets[:, 1] > offsets[:, 0]
        if not (has_text & owns).any():
            return -np.inf, 0, 0, 0.0
        starts, ends = np.where(has_text, logits[first : first + len(offsets)].T, -np.inf)
        longest = min(self.settings.longest_answer or _LONGEST_ANSWER, len(offsets))
        following = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
        spans = np.lib.stride_tricks.sliding_window_view(following, longest)
        spans = spans + np.where(owns, starts, -np.inf)[:, None]
        start, more = divmod(int(spans.argmax()), longest)
        likelihood = chances(logits.T)[[0, 1], [first + start, first + start + more]].prod()
        characters = int(offsets[start, 0]), int(offsets[start + more, 1])
        return float(spans[start, more]), *characters, float(likelihood)

    def scores(
        self, examples: Sequence[Example], predictions: list[Prediction]
    ) -> dict[str, float]:
        gold = [[answer.text for answer in example.label] for example in examples]
        return scores.answers(gold, [prediction["answer"] for prediction in predictions])
