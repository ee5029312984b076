"""What `pretrain predict` does with a masked model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from pretrain.data.items import power_of_two, rounded_up
from pretrain.data.labelled import Example, TextColumn, read_texts
from pretrain.data.tokenizer import MASK_SPELLINGS
from pretrain.errors import UserError
from pretrain.files import PathLike
from pretrain.model import Model
from pretrain.models.bert import BERT, Inputs
from pretrain.recipes.base import require_tokens
from pretrain.recipes.bert import MaskedRecipe
from pretrain.tasks.examples import in_groups
from pretrain.training.hardware import inference_compute
from pretrain.training.plan import Count
from pretrain.training.task import Params


@dataclass(frozen=True)
class Filling(TextColumn):
    top_k: Count = 5
    """Candidates to list for each mask."""
    batch_size: Count = 32
    """Texts filled at one time."""


def fill_masks(
    model: Model, data: PathLike | Iterable[str], wanted: Filling
) -> Iterator[dict[str, Any]]:
    """Each result has the filled `text` and, for each mask, the likeliest tokens with scores."""
    model.require_pretraining_head("predict")
    model = model.generator() if model.recipe.family == "electra" else model
    if not isinstance(model.recipe, MaskedRecipe):
        raise UserError(f"This {model.recipe.family} model does not fill masks. Finetune it first.")
    require_tokens(model.tokenizer, "predict", "cls", "sep", "mask")
    groups = in_groups(read_texts(data, wanted))
    return (result for group in groups for result in _fill(model, group, wanted))


def _fill(model: Model, examples: list[Example], wanted: Filling) -> Iterator[dict[str, Any]]:
    tokenizer, module = model.tokenizer, model.recipe.module(inference_compute())
    rows = {}
    for number, example in enumerate(examples):
        if not (text := example.text).strip():
            continue
        if not MASK_SPELLINGS.search(text):
            raise UserError(f"{example.where} has no [MASK] or <mask> to fill: {text!r:.80}")
        rows[number] = np.array(
            [tokenizer.cls_id, *tokenizer.encode_masked(text), tokenizer.sep_id]
        )
        if (length := len(rows[number])) > module.max_length:
            raise UserError(
                f"{example.where} has {length} tokens; the model takes {module.max_length}."
            )
    allowed = np.arange(module.vocab_size) < tokenizer.vocab_size
    allowed[list(tokenizer.special_ids)] = False

    found: dict[int, Any] = {}
    by_length = sorted(rows, key=lambda number: len(rows[number]))
    size = min(wanted.batch_size, power_of_two(len(rows)))
    for numbers in (by_length[start : start + size] for start in range(0, len(rows), size)):
        length = min(rounded_up(len(rows[numbers[-1]]), 16), module.max_length)
        tokens = np.full((size, length), -1, np.int32)
        for row, number in zip(tokens, numbers, strict=False):
            row[: len(rows[number])] = rows[number]
        is_mask = tokens == tokenizer.mask_id
        places = np.argsort(~is_mask, axis=1, kind="stable")[:, : is_mask.sum(1).max()]
        best = _likeliest(
            module, min(wanted.top_k, int(allowed.sum())), model.params, tokens, places, allowed
        )
        found |= dict(zip(numbers, zip(*jax.device_get(best), strict=True), strict=False))

    for number, example in enumerate(examples):
        before, *after = MASK_SPELLINGS.split(example.text)
        masks = [
            [
                {"token": _spelling(model, token), "score": float(score)}
                for score, token in zip(scores, ids, strict=True)
            ]
            for _, scores, ids in zip(after, *found.get(number, ()), strict=False)
        ]
        filled = (f"{mask[0]['token']}{rest}" for mask, rest in zip(masks, after, strict=True))
        yield {"text": before + "".join(filled), "masks": masks}


def _spelling(model: Model, token: int) -> str:
    """Decoded after itself, a token loses any mark that it continues a word."""
    return model.tokenizer.continuation([token], [token]).strip()


@partial(jax.jit, static_argnums=(0, 1))
def _likeliest(
    module: BERT,
    count: int,
    params: Params,
    tokens: jax.Array,
    places: jax.Array,
    allowed: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Probabilities and ids, `[batch, places, count]`. Padding is -1."""
    model = module.bind({"params": params})
    inputs = Inputs.single(tokens.clip(0))._replace(segments=(tokens >= 0).astype(int))
    chances = jax.nn.softmax(model.logits(model(inputs, places=places)))
    scores, ids = jax.lax.top_k(chances - ~allowed, count)
    return scores, ids
