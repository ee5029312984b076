"""Chooses the tokens that a masked model predicts, and hides them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import numpy as np
from annotated_types import Interval

from pretrain.data.packing import PADDING
from pretrain.data.tokenizer import Tokenizer
from pretrain.data.words import WordFinder
from pretrain.errors import UserError

Share = Annotated[float, Interval(ge=0, le=1)]

# SpanBERT's lengths in words: geometric, kept to 1..10 and renormalised.
_SPAN_WEIGHTS = tuple(0.8**extra for extra in range(10))


@dataclass(frozen=True)
class MaskingSettings:
    rate: Annotated[float, Interval(gt=0, le=1)] = 0.15
    """Share of each sequence's tokens to predict."""
    unit: Literal["token", "word", "span"] = "token"
    """What is chosen together: a token, a whole word, or a span of up to 10 words."""
    hidden: Share = 0.8
    """Share of the chosen tokens that become the mask token."""
    random: Share = 0.1
    """Share of them that become a random token. The rest stay as they are."""
    dictionary: str | None = None
    """A file of your own words for the Chinese segmenter, one to a line."""

    def __post_init__(self) -> None:
        if self.hidden + self.random > 1 + 1e-9:
            raise UserError("--masking.hidden and --masking.random add up to more than 1.")
        if self.dictionary and self.unit == "token":
            raise UserError("--masking.dictionary needs --masking.unit word or span.")


class Masked(NamedTuple):
    tokens: np.ndarray
    """`[rows, length]`: what the model sees."""
    places: np.ndarray
    """`[rows, most targets]`, like the fields below."""
    targets: np.ndarray
    scored: np.ndarray
    """False for a slot that holds no target."""
    hidden: np.ndarray
    """Whether the mask token stands in a target's place."""


@dataclass(frozen=True)
class Masker:
    tokenizer: Tokenizer
    settings: MaskingSettings
    span_weights: tuple[float, ...] = _SPAN_WEIGHTS
    """How likely a span is to have one word, two words, and so on."""
    words_encoding: str = "utf-8"
    """That of the settings' dictionary."""

    def __call__(self, tokens: np.ndarray, states: np.ndarray) -> Masked:
        """Masks `tokens [rows, length]`, each row with its own random state. Padding is -1."""
        from pretrain.data.kernels import masking as kernels

        settings, length = self.settings, tokens.shape[1]
        is_by_token = settings.unit == "token"
        masked_tokens = tokens.astype(np.int32, order="C")
        chosen, hidden = np.zeros((2, *tokens.shape), bool)
        kernels.mask_rows(
            states,
            self._is_ordinary.take(masked_tokens.view(np.uint32), mode="clip"),
            np.ones(tokens.shape, bool) if is_by_token else self.find_words(tokens),
            self._budget(np.count_nonzero(tokens != PADDING, axis=1)),
            {"token": kernels.TOKEN, "word": kernels.WORD, "span": kernels.SPAN}[settings.unit],
            np.cumsum(self.span_weights)[:-1] / sum(self.span_weights),
            float(settings.hidden),
            float(settings.hidden + settings.random),
            self.tokenizer.mask_id or 0,
            self.tokenizer.ordinary_ids,
            np.empty((4, length)),
            np.empty((3, length + 1), np.int64),
            masked_tokens,
            chosen,
            hidden,
        )
        positions = find_first_columns(chosen, self._budget(np.array(length)).item())
        indices = positions + length * np.arange(len(tokens))[:, None]
        targets, scored, hidden = (array.take(indices) for array in (tokens, chosen, hidden))
        return Masked(masked_tokens, positions, targets.clip(0), scored, hidden)

    def _budget(self, tokens: np.ndarray) -> np.ndarray:
        """A fixed count rather than a coin for each token, so that no text goes without."""
        return np.maximum(np.round(self.settings.rate * tokens), 1).astype(int)

    @cached_property
    def _is_ordinary(self) -> np.ndarray:
        """By token id. The last entry is that of padding, and of any id out of range."""
        return np.isin(np.arange(self.tokenizer.vocab_size + 1), self.tokenizer.ordinary_ids)

    @cached_property
    def find_words(self) -> WordFinder:
        return WordFinder(self.tokenizer, self.settings.dictionary, self.words_encoding)


def find_first_columns(is_marked: np.ndarray, count: int) -> np.ndarray:
    """int32 `[rows, count]`: each row's marked columns in order, followed by its other columns."""
    from pretrain.data.kernels.masking import list_columns

    columns = np.empty((len(is_marked), min(count, is_marked.shape[1])), np.int32)
    list_columns(is_marked, columns)
    return columns
