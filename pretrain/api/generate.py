"""`pretrain generate`."""

import logging
from collections.abc import Sequence
from typing import Any, overload

from pretrain import settings
from pretrain.data.tokenizer import Tokenizer
from pretrain.decoding.prompts import continue_ids
from pretrain.decoding.search import Sampling
from pretrain.errors import UserError
from pretrain.files import PathLike
from pretrain.model import Model
from pretrain.saved import open_model
from pretrain.tasks.writing import Writing
from pretrain.training.hardware import inference_compute

log = logging.getLogger(__name__)


@overload
def generate(model: Model | PathLike, prompt: str = "", **changes: Any) -> str: ...
@overload
def generate(model: Model | PathLike, prompt: list[str], **changes: Any) -> list[str]: ...
def generate(
    model: Model | PathLike, prompt: str | Sequence[str] = "", **changes: Any
) -> str | list[str]:
    """The continuation of a prompt, or of each in a list. An empty prompt starts a document.

    T5 writes an answer to the prompt. In both, `<extra_id_0>` and so on are its sentinels.
    """
    sampling = settings.changed(Sampling(), changes)
    model = open_model(model)
    recipe, tokenizer = model.recipe, model.tokenizer
    if (never := recipe.never_written(tokenizer)) is None:
        raise UserError(f"This {recipe.family} model does not generate text.")
    model.require_pretraining_head("generate")
    texts, answers = [prompt] if isinstance(prompt, str) else prompt, recipe.family == "t5"
    if isinstance(task := model.tuning and model.task(), Writing):
        prompts, never = task.prompts(texts), task.never_written()
    elif answers:
        prompts = [[*tokenizer.encode_with_sentinels(text), tokenizer.end_id] for text in texts]
    else:
        prompts = [tokenizer.encode(text) or [tokenizer.end_id] for text in texts]
        if long := sum(len(ids) > recipe.positions for ids in prompts):
            log.warning("%d prompt(s) are cut to their last %d tokens.", long, recipe.positions)

    module, start_id = recipe.module(inference_compute()), tokenizer.pad_id or 0
    end_id = tokenizer.end_id if model.tuning else tokenizer.stop_id
    both_ways = recipe.reads_prompts_both_ways
    added = continue_ids(
        module, model.params, prompts, sampling, end_id, never, start_id, both_ways
    )
    # Learnt prompt tokens lie beyond the tokenizer, and have no text.
    before = [[] if answers else [n for n in ids if n < tokenizer.vocab_size] for ids in prompts]
    results = [_spelt(tokenizer, *both) for both in zip(before, added, strict=True)]
    return results[0] if isinstance(prompt, str) else results


def _spelt(tokenizer: Tokenizer, before: list[int], ids: list[int]) -> str:
    """The text that `ids` add, with the special tokens that say something: decoding drops them."""
    shown = {token: tokenizer.pieces[token] for token in tokenizer.sentinel_ids}
    shown[tokenizer.end_id] = " \n"  # Met only where it ends a line, and not the text.
    text, start = "", 0
    for place in (place for place, token in enumerate(ids) if token in shown):
        text += tokenizer.continuation(before, ids[start:place]) + shown[ids[place]]
        # After any word, the next one keeps its space.
        before, start = tokenizer.encode("a"), place + 1
    return text + tokenizer.continuation(before, ids[start:])
