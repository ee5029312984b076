"""InfoWord's n-grams: cut out of a row, and packed into a short row of their own."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import xxhash
from annotated_types import Ge, Gt, Interval

from pretrain.data.items import rounded_up
from pretrain.data.tokenizer import Tokenizer

_MEAN, _SPREAD, _LONGEST = 5, 1, 10  # Of an n-gram's length in tokens.


@dataclass(frozen=True)
class InfoWordSettings:
    weight: Annotated[float, Ge(0)] = 1.0
    """Of InfoWord's contrastive loss beside the masked one."""
    rate: Annotated[float, Interval(gt=0, le=0.5)] = 0.15
    """Share of the tokens that its n-grams hide."""
    temperature: Annotated[float, Gt(0)] | None = None
    """Divides its scores. By default the root of the width; 1 is a plain dot product."""

    def slots(self, length: int) -> int:
        """The most n-grams in a row."""
        return math.ceil(self.rate * length / _MEAN) + 1

    def room(self, length: int) -> int:
        """The length of the row that holds them, each between CLS and SEP."""
        tokens = math.ceil(self.rate * length) + _MEAN + 2 * self.slots(length)
        return min(rounded_up(tokens, 8), length)


@dataclass(frozen=True)
class Cutter:
    tokenizer: Tokenizer
    settings: InfoWordSettings

    def cut(
        self, tokens: np.ndarray, segments: np.ndarray, seeds: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Of framed rows. An n-gram lies within one text, and leaves some of it to be read."""
        from pretrain.data.kernels.ngrams import cut_ngrams
        from pretrain.data.kernels.random import copy_states

        tokenizer, settings, (row_count, length) = self.tokenizer, self.settings, tokens.shape
        slot_count = settings.slots(length)
        generators = list(map(np.random.default_rng, seeds.tolist()))
        samples = [generator.normal(_MEAN, _SPREAD, slot_count) for generator in generators]
        is_text = ~np.isin(tokens, tokenizer.special_ids) & (segments > 0)
        is_free = is_text.copy()
        rows = np.zeros((3, row_count, settings.room(length)), np.int32)
        slots = np.zeros((3, row_count, slot_count), np.int32)
        cut_ngrams(
            copy_states(generators),
            tokens,
            segments,
            np.rint(samples).astype(np.int64).clip(1, _LONGEST),
            settings.rate * is_text.sum(1),
            tokenizer.cls_id,
            tokenizer.sep_id,
            np.empty((2, length + 1), np.int64),
            is_free,
            rows,
            slots,
        )
        sizes, ngram_positions, text_positions = slots
        is_present, digests = sizes > 0, np.zeros_like(sizes)
        starts = (ngram_positions + 1 + rows.shape[2] * np.arange(row_count)[:, None])[is_present]
        content = rows[0].ravel().data
        digests[is_present] = [
            xxhash.xxh3_64_intdigest(content[start : start + size]) % 2**31
            for start, size in zip(starts.tolist(), sizes[is_present].tolist(), strict=True)
        ]
        return {
            "cut": is_text & ~is_free,
            **dict(zip(("gram_tokens", "gram_positions", "gram_segments"), rows, strict=True)),
            "gram_present": is_present,
            # The CLS of each n-gram, that of the text it came from, and a hash of its tokens.
            "gram_places": ngram_positions,
            "text_places": text_positions,
            "gram_digests": digests,
        }
