"""InfoWord: besides its masked tokens, a text picks its missing n-grams out of all in the batch.

The candidates are those of the global batch, however that is split. Where there are micro-batches,
a first pass finds every row's vectors and the loss's gradient for them, and each micro-batch then
takes its share of that gradient back through the encoder (GradCache, Gao et al. 2021).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain.data.ngrams import Cutter
from pretrain.models.axes import BATCH, split_over
from pretrain.models.bert import Inputs
from pretrain.models.dropout import fold_keys
from pretrain.training.task import (
    Batch,
    EachRow,
    Guess,
    HostBatch,
    Params,
    Text,
    Totals,
    Wrapper,
    mean,
)

TERM = "contrast"
_FIGURES = (TERM, "contrast_correct", "contrast_chance")
_NO_CANDIDATE = -1e30


@dataclass(frozen=True)
class InfoWord(Wrapper):
    """Wraps a masked objective. One pass over the text serves both losses."""

    cutter: Cutter

    @property
    def term_weights(self) -> Mapping[str, float]:
        return {**self.task.term_weights, TERM: self.cutter.settings.weight}

    def read(self, text: Text, numbers: Sequence[int]) -> HostBatch:
        batch = self.task.read(text, numbers)
        grams = self.cutter.cut(batch["original"], batch["segments"], batch["seeds"])
        cut = grams.pop("cut")
        batch["tokens"][cut] = self.cutter.tokenizer.mask_id
        batch["hidden"] |= batch["scored"] & np.take_along_axis(cut, batch["places"], 1)
        return batch | grams

    def counts(self, batch: Batch) -> Totals:
        return self.task.counts(batch) | {TERM: batch["gram_present"].sum()}

    def surveyed(self, batch: Batch, each_row: EachRow) -> Batch:
        vectors = each_row(lambda *part: self._passed(*part)[2])
        pulls, figures = jax.grad(self._contrast, has_aux=True)(vectors, batch)
        return batch | figures | {"pulls": pulls}

    def guess(self, params: Params, batch: Batch, keys: Array | None) -> tuple[Totals, Guess]:
        sums, guess, vectors = self._passed(params, batch, keys)
        figures = batch if "pulls" in batch else self._contrast(vectors, batch)[1]
        sums |= {name: figures[name].sum() for name in _FIGURES}
        if "pulls" in batch:
            # This adds nothing to the loss, and gives it the gradient that the survey found.
            sums[TERM] += ((vectors - jax.lax.stop_gradient(vectors)) * batch["pulls"]).sum()
        return sums, guess

    def _passed(
        self, params: Params, batch: Batch, keys: Array | None
    ) -> tuple[Totals, Guess, Array]:
        """Also the vectors `[rows, 2, slots, width]`: for each n-gram, its text's and its own."""
        sums, guess = self.task.guess(params, batch, keys)
        tokens = batch["gram_tokens"]
        inputs = Inputs(tokens, batch["gram_positions"], 0 * tokens, batch["gram_segments"])
        model = self.model.bind({"params": params})
        grams = model(inputs, fold_keys(keys, 2))
        views = (
            _means(guess.states, batch["segments"], batch["text_places"]),
            _means(grams, batch["gram_segments"], batch["gram_places"]),
        )
        return sums, guess, jnp.stack(views, 1)

    def _contrast(self, vectors: Array, batch: Batch) -> tuple[Array, Totals]:
        """Of the global batch: the summed loss, and each of `_FIGURES` as `[rows, slots]`."""
        rows, _, slots, width = vectors.shape
        texts, grams = vectors.swapaxes(0, 1).reshape(2, -1, width)
        present, digests = batch["gram_present"].ravel(), batch["gram_digests"].ravel()
        owners = (batch["text_places"] * rows + jnp.arange(rows)[:, None]).ravel()
        # Neither another n-gram of the same text nor a copy of the right one is a wrong answer.
        wrong = present & (owners[:, None] != owners) & (digests[:, None] != digests)
        scores = split_over(jnp.matmul(texts, grams.T, precision="highest"), BATCH, None)
        margins = scores - (texts * grams).sum(-1, keepdims=True)
        margins /= self.cutter.settings.temperature or width**0.5
        margins = jnp.where(wrong, margins, _NO_CANDIDATE)
        losses = jnp.logaddexp(0, jax.nn.logsumexp(margins, -1))
        each = losses, margins.max(-1) < 0, jnp.log1p(wrong.sum(-1))
        figures = [jnp.where(present, figure, 0).reshape(rows, slots) for figure in each]
        return figures[0].sum(), dict(zip(_FIGURES, figures, strict=True))

    def metrics(self, sums: Totals, counts: Totals) -> dict[str, float]:
        names = ("contrast_loss", "contrast_accuracy", "contrast_chance_loss")
        own = {name: mean(sums[of], counts[TERM]) for name, of in zip(names, _FIGURES, strict=True)}
        return self.task.metrics(sums, counts) | own


def _means(states: Array, segments: Array, places: Array) -> Array:
    """Of the texts that begin at `places [rows, slots]`.

    The paper takes the first state. Where heads start by attending to neighbours, that one knows
    next to nothing of its text, and the loss stays at chance.
    """
    members = segments[:, None] == jnp.take_along_axis(segments, places, 1)[..., None]
    shares = members / members.sum(-1, keepdims=True)
    return jnp.matmul(shares, states.astype(jnp.float32), precision="highest")
