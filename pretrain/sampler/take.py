"""Opens a run's checkpoint, and picks the kind of sample that suits its model."""

from typing import Any

from pretrain.api.generate import generate
from pretrain.data.tokenizer import MASK_SPELLINGS, SENTINEL_SPELLING
from pretrain.data.whole_words import word_pattern
from pretrain.errors import UserError
from pretrain.files import Location
from pretrain.machine import usable_memory
from pretrain.model import Model
from pretrain.recipes.base import size_of
from pretrain.reporting.samples import Order
from pretrain.sampler.gaps import Passage, filled
from pretrain.saved import open_model

_ATTEMPTS = 3
_PROMPT_WORDS, _NEW_TOKENS, _LONGEST_ANSWER = 8, 64, 128
# For runs of earlier versions, which kept no passages of their own.
_STOCK = (
    [
        "The river rises in the hills to the north of the town, and flows into the sea.",
        "She was born in a small village, and moved to the city at the age of twenty.",
    ],
    ["这条河发源于城市北部的山区，最后流入大海。", "她出生在一个小村庄，二十岁的时候搬到了城市。"],
)


def take_samples(run: Location) -> dict[str, Any]:
    """Of a run that cannot give any, a `note` with the cause."""
    for _ in range(_ATTEMPTS):  # A live run deletes its old checkpoints.
        try:
            order = Order.of(run)
            samples = _samples(_opened(order.checkpoint), order.texts)
        except (UserError, OSError) as error:
            cause = str(error)
            continue
        order.keep(samples := {"step": int(order.checkpoint.name), **samples})
        return samples
    return {"note": cause}


def _opened(checkpoint: Location) -> Model:
    model = open_model(checkpoint)
    # Decoding holds the weights about three times, and a live run may need the rest.
    if 3 * 4 * size_of(model.shapes()) > usable_memory() / 2:
        raise UserError("The model is too large to try in this machine's memory.")
    return model.held()


def _samples(model: Model, texts: list[Any]) -> dict[str, Any]:
    if model.tuning:
        return {"examples": _answered(model, texts)}
    texts = [SENTINEL_SPELLING.sub("", MASK_SPELLINGS.sub("", text)) for text in texts]
    if model.recipe.backbone().writes == "continuations":
        return {"kind": "continued", "passages": _continued(model, texts or [""] * 4)}
    return filled(model, texts or min(_STOCK, key=lambda stock: _tokens_a_byte(model, stock)))


def _answered(model: Model, examples: list[dict[str, str]]) -> list[dict[str, str]]:
    # Reading an example has put the prefix there, and `generate` adds it again.
    prefix, *others = getattr(model.tuning, "prefix", [""])
    prompts = [example["text"].removeprefix("" if others else prefix) for example in examples]
    most = min(getattr(model.tuning, "max_new_tokens", None) or _LONGEST_ANSWER, _LONGEST_ANSWER)
    answers = generate(model, prompts, temperature=0, max_new_tokens=most)
    return [{**e, "said": said.strip()} for e, said in zip(examples, answers, strict=True)]


def _continued(model: Model, texts: list[str]) -> list[Passage]:
    prompts = list(map(_opening, texts))
    written = generate(model, prompts, max_new_tokens=_NEW_TOKENS, top_k=40)
    return [[{"text": p}, {"said": said}] for p, said in zip(prompts, written, strict=True)]


def _opening(text: str) -> str:
    """Counted in words, so that runs with different tokenizers get the same."""
    ends = [0, *(word.end() for word in word_pattern().finditer(text))]
    return text[: ends[min(_PROMPT_WORDS, len(ends) // 2)]]


def _tokens_a_byte(model: Model, texts: list[str]) -> float:
    """Fewest for the language that the tokenizer knows."""
    ids = model.tokenizer.encode(text := " ".join(texts))
    return (len(ids) + 3 * ids.count(model.tokenizer.unk_id or -1)) / len(text.encode())
