"""Hides a few words of a text, and has a model of any family that reads both ways fill them in."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from pretrain.api.generate import generate
from pretrain.data.tokenizer import SENTINEL_SPELLING, Tokenizer
from pretrain.data.whole_words import Lexicon, word_pattern
from pretrain.filling import Filling, fill_masks
from pretrain.model import Model
from pretrain.models import hierarchical_softmax, xlnet
from pretrain.models.elmo import tree_of

Passage = list[dict[str, str]]
"""Parts that have the `text` which was given, or what the model `said` and any `wanted` word."""

_LONGEST, _EVERY = 60, 7  # In tokens, and in words.


class Gapped(NamedTuple):
    text: str
    ids: np.ndarray
    places: list[int]
    """Of the hidden ones among `ids`."""
    spans: list[list[int]]
    """Their characters in `text`."""

    @property
    def around(self) -> list[str]:
        edges = [0, *itertools.chain(*self.spans), len(self.text)]
        return [self.text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]

    def with_words(self, words: list[str]) -> Passage:
        parts: Passage = [{"text": self.around[0]}]
        for word, (start, stop), after in zip(words, self.spans, self.around[1:], strict=True):
            parts += [{"said": word.strip(), "wanted": self.text[start:stop]}, {"text": after}]
        return parts


def filled(model: Model, texts: list[str]) -> dict[str, Any]:
    recipe = model.recipe
    reader = recipe.backbone().reader(model.tokenizer)
    # There must be room for the special tokens, and for cutting to change the tokens a little.
    room = min(_LONGEST, max(recipe.seq_len - 8, 2))
    gapped = [each for text in texts if (each := _gapped(text, reader, room))]
    if recipe.family == "t5" and recipe.objective != "usual":
        return {"examples": _denoised(model, gapped)}
    fill = {"t5": _by_sentinels, "xlnet": _by_queries, "elmo": _by_neighbours}
    words = fill.get(recipe.family, _by_masks)(model, gapped) if gapped else []
    return {"kind": "filled", "passages": list(map(Gapped.with_words, gapped, words))}


def _gapped(text: str, reader: Tokenizer, room: int) -> Gapped | None:
    """It hides tokens that are whole words, where there are any."""
    ((ids, offsets),) = reader.encode_with_offsets([text])
    ids, spans = ids[:room], offsets[:room].tolist()
    words = [word.span() for word in word_pattern().finditer(text)]
    starts, stops = {start for start, _ in words}, {stop for _, stop in words}
    # Tokens that are bytes of one character share a span.
    lone = [n for n, s in enumerate(spans) if text[slice(*s)].isalnum() and spans.count(s) == 1]
    if not (fit := [n for n in lone if spans[n][0] in starts and spans[n][1] in stops] or lone):
        return None
    places = fit[min(_EVERY, len(fit)) // 2 :: _EVERY]
    return Gapped(text[: spans[-1][1]], ids, places, [spans[n] for n in places])


def _by_masks(model: Model, gapped: list[Gapped]) -> list[list[str]]:
    results = fill_masks(model, ["[MASK]".join(each.around) for each in gapped], Filling(top_k=1))
    return [[best["token"] for (best,) in result["masks"]] for result in results]


def _by_sentinels(model: Model, gapped: list[Gapped]) -> list[list[str]]:
    marks = [model.tokenizer.pieces[token] for token in model.tokenizer.sentinel_ids]
    prompts = [
        "".join(map("".join, zip(each.around[:-1], marks, strict=False))) + each.around[-1]
        for each in gapped
    ]
    found = []
    for each, text in zip(gapped, generate(model, prompts, temperature=0), strict=True):
        spans = zip(SENTINEL_SPELLING.findall(text), SENTINEL_SPELLING.split(text)[1:], strict=True)
        first = dict(reversed(list(spans)))
        found.append([first.get(mark, "") for mark in marks[: len(each.places)]])
    return found


def _denoised(model: Model, gapped: list[Gapped]) -> list[dict[str, str]]:
    """MASS and BART have no sentinel for each gap, so their input and output are shown whole."""
    from pretrain.data.kernels.random import create_states

    tokenizer, states = model.tokenizer, create_states(0, [0])
    noise = model.recipe.task(tokenizer).corrupter  # type: ignore[attr-defined]
    examples = []
    for each in gapped:
        rows = noise.corrupt(np.array([each.ids], np.int32), states)
        shown, target = rows.inputs[0, 0], rows.targets[0, 0]  # `decode` drops the end and padding.
        parts = np.split(shown, np.flatnonzero(shown == noise.mask_id))
        text = tokenizer.pieces[noise.mask_id].join(map(tokenizer.decode, parts))
        examples.append({"text": text, "wanted": tokenizer.decode(target)})
    written = generate(model, [example["text"] for example in examples], temperature=0)
    return [{**e, "said": said.strip()} for e, said in zip(examples, written, strict=True)]


def _by_queries(model: Model, gapped: list[Gapped]) -> list[list[str]]:
    """XLNet's hidden tokens share a rank above the others', so none is seen by any query."""
    tokenizer, module = model.tokenizer, model.recipe.for_evaluation().module()
    tokens, segments, ranks, places = np.zeros((4, len(gapped), _LONGEST), np.int32)
    for row, each in enumerate(gapped):
        tokens[row, : len(each.ids)], segments[row, : len(each.ids)] = each.ids, 1
        ranks[row, each.places], places[row, : len(each.places)] = 1, each.places

    @jax.jit
    def logits(params: Any, *inputs: jax.Array) -> jax.Array:
        bound = module.bind({"params": params})
        return bound.logits(bound(xlnet.Inputs(*inputs))[1])

    scores = logits(model.params, tokens, 0 * tokens, segments, ranks, places)
    return [
        _likeliest(tokenizer, row[: len(each.places)])
        for each, row in zip(gapped, np.array(scores), strict=True)
    ]


def _by_neighbours(model: Model, gapped: list[Gapped]) -> list[list[str]]:
    """ELMo's two directions each predict a word's first piece. Their guesses are multiplied."""
    module, lexicon = model.module, Lexicon(model.module.config.letters)
    rows = np.full((len(gapped), _LONGEST + 2), -1, np.int32)
    for row, each in enumerate(gapped):
        ids = np.array([lexicon.cls_id, *lexicon.encode(each.text), lexicon.sep_id])
        rows[row, : len(ids)] = ids
    layers = jax.jit(module.apply)({"params": model.params}, lexicon.letters(rows), 1 * (rows >= 0))
    ahead, back = np.split(np.array(layers[-1]), 2, axis=-1)
    nodes, tree = model.params["output"]["node_table"], tree_of(module.config.classes)

    @jax.jit
    def chances(states: jax.Array, nodes: jax.Array) -> jax.Array:
        return hierarchical_softmax.log_probabilities(states, nodes, tree).sum(0)

    found = []
    for row, each in enumerate(gapped):
        # Past the mark that opens a text, the word before a gap has the gap's own number.
        states = np.stack([ahead[row, each.places], back[row, np.add(each.places, 2)]], axis=1)
        states = np.pad(states, ((0, 0), (0, 0), (0, 1)), constant_values=1)  # For the bias.
        scores = np.stack([chances(both, nodes) for both in states])
        found.append(_likeliest(model.tokenizer, scores[:, :-1]))  # The last is all rare pieces.
    return found


def _likeliest(tokenizer: Tokenizer, scores: np.ndarray) -> list[str]:
    """Of `scores [gaps, tokens]`."""
    ordinary = np.setdiff1d(
        range(min(scores.shape[1], tokenizer.vocab_size)), tokenizer.special_ids
    )
    return [tokenizer.decode([token]) for token in ordinary[scores[:, ordinary].argmax(1)]]
