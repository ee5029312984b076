"""Tasks whose prediction is a text that the model writes."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from pretrain import hosts, scores
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.decoding.prompts import continue_ids
from pretrain.decoding.search import Sampling
from pretrain.errors import UserError
from pretrain.models.cross_entropy import Projection, cross_entropy
from pretrain.tasks.base import Outputs, Prediction, Problem
from pretrain.tasks.examples import in_groups
from pretrain.tasks.tuning import Tuning
from pretrain.training.plan import Count
from pretrain.training.sharding import own_mesh
from pretrain.training.task import Batch, Guess, Params, Totals
from pretrain.transfer.weights import weighed

TERM = "target"


@dataclass(frozen=True, kw_only=True)
class WritingSettings(Tuning):
    max_new_tokens: Count | None = None
    """Most tokens in a prediction. By default a quarter more than the longest target has."""
    beams: Count = 1
    """Above 1, predictions come from a beam search."""


class Writing(Problem):
    score_names = ("rouge_l", "rouge_1", "rouge_2", "bleu", "exact_match")

    @abstractmethod
    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """All that the model reads before it writes, uncut."""

    def never_written(self) -> list[int]:
        """Unlike a model that is only pretrained, it writes no sentinels."""
        return self.tokenizer.without_text(self.backbone.model.vocab_size, self.tokenizer.end_id)

    def check_backbone(self) -> None:
        if self.own_head:
            raise UserError(f"{self.settings.family} has no head to replace.")

    def defaults(self, examples: Sequence[Example]) -> dict[str, Any]:
        targets = (ids for group in in_groups(examples) for ids in self.targets(group, Counter()))
        longest = max(map(len, targets))
        return super().defaults(examples) | {"max_new_tokens": min(longest * 5 // 4, self.length)}

    def targets(self, examples: Sequence[Example], notes: Counter[str]) -> list[np.ndarray]:
        """Each first reference, and the token that ends it."""
        tokenizer = self.tokenizer
        encoded = tokenizer.encode_many([e.label[0] if e.label else "" for e in examples])
        unknown = sum(tokenizer.unk_id in ids.tolist() for ids in encoded)
        notes["with a target that the tokenizer cannot spell"] += unknown
        return [np.append(ids, tokenizer.end_id).astype(np.int32) for ids in encoded]

    @property
    def term_weights(self) -> Mapping[str, float]:
        return {TERM: 1.0}

    def counts(self, batch: Batch) -> Totals:
        return {TERM: batch["scored"].sum()}

    def forward(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Any]:
        return self.guess(params, batch, keys)[0], None

    def loss(self, model: Any, read: Array, states: Array, batch: Batch) -> tuple[Totals, Guess]:
        """`read` are the states along the input, and `states` those along the targets."""
        # Learnt prompts are rows of the table of tokens, and are never written.
        table = model.projection().table[: model.vocab_size - self.settings.prompt_tokens]
        targets = jnp.where(batch["scored"], batch["targets"], 0)
        segments = "target_segments" if "target_segments" in batch else "segments"
        shares = weighed(batch["scored"], batch, segments)
        scored = cross_entropy(states, Projection(table), targets, shares, model.compute)
        return {TERM: scored.total}, Guess(read, states, shares, Projection(table))

    def predictions(
        self,
        examples: Sequence[Example],
        items: list[list[Item]],
        outputs: Callable[[], Outputs],
        params: Params,
    ) -> list[Prediction]:
        tuning, tokenizer, model = self.settings, self.tokenizer, self.backbone.model
        sampling = Sampling(tuning.max_new_tokens or 100, temperature=0, beams=tuning.beams)
        # Writing takes a token at a time, so each host does its share on one device.
        if len(jax.tree.leaves(params)[0].devices()) > 1:
            params = multihost_utils.process_allgather(params, tiled=True)
        model = model.clone(compute=replace(model.compute, attention="xla", scan=False))
        prompts = [item.note for (item,) in items]
        me, count = jax.process_index(), jax.process_count()
        with hosts.ticking(False), jax.set_mesh(own_mesh()):
            own = continue_ids(
                model,
                jax.device_put(params),
                prompts[me::count],
                sampling,
                tokenizer.end_id,
                self.never_written(),
                tokenizer.pad_id or 0,
            )
        shares = dict(hosts.gather([me, own]))
        written = (shares[n % count][n // count] for n in range(len(prompts)))
        return [{"text": tokenizer.decode(ids).strip()} for ids in written]

    def scores(
        self, examples: Sequence[Example], predictions: list[Prediction]
    ) -> dict[str, float]:
        references = [list(example.label) for example in examples]
        return scores.texts(references, [prediction["text"] for prediction in predictions])
