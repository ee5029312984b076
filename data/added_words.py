"""Gives words ids of their own, at the end of a vocabulary.

The library's added tokens are cut out of the text before anything else. That suits Chinese, and
pipelines that drop spaces. Elsewhere such a token would either strand the space before it or
swallow it for good, so there a word becomes pieces of the model, with and without its space.
"""

import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Sequence

from pretrain.data import vocabulary
from pretrain.data.characters import UNSPACED
from pretrain.data.description import BYTE_LETTERS, WORD_END, Description, Json, added_token
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError

# The patterns below are in the tokenizers library's dialect, Oniguruma's.
LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}&&[^{UNSPACED}]]"
EDGE = f"(?:(?<!{LETTER})|(?!{LETTER}))"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Cuts `<0x41>` and `<pad>` where no learnt piece spans, so that neither is looked up whole.
RESERVED_NAMES = "(?<=<)0(?=x)|(?<=<|</)[a-z]+(?=[>_])"
LONGEST_WORD = 100

is_unspaced = re.compile(f"[{UNSPACED}](.*[{UNSPACED}])?").fullmatch
log = logging.getLogger(__name__)


def add_words(tokenizer: Tokenizer, words: Sequence[str]) -> Description | None:
    """The description of `tokenizer` with `words`, or None if it needs none of them."""
    description = tokenizer.describe()
    normalise = _normaliser(description)
    special = {tokenizer.pieces[index] for index in tokenizer.special_ids}
    wanted: dict[str, None] = {}
    for word in filter(None, map(str.strip, words)):
        if len(word.split()) > 1 or len(word) > LONGEST_WORD or word in special:
            raise UserError(
                f"Cannot add {word[:LONGEST_WORD]!r}: a word has no spaces, has at most "
                f"{LONGEST_WORD} characters, and is not a special token."
            )
        ids = tokenizer.encode(word if is_unspaced(word) else f" {word}")
        if ids and (len(ids) > 1 or ids == [tokenizer.unk_id]):
            wanted["".join(normalise(word).split())] = None

    if description.drops_spaces:
        _add_tokens(description, wanted)
    elif description.model["type"] == "Unigram":
        _add_to_unigram(description, wanted)
    else:
        _add_to_bpe(description, wanted, tokenizer)
    return description if len(description.pieces()) > tokenizer.vocab_size else None


def _add_tokens(description: Description, words: Iterable[str]) -> None:
    ids, new_ids, added = description.ids(), itertools.count(len(description.pieces())), []
    for word in words:
        if word in ids:
            log.warning("Not adding %r, which is already the name of a part of a word", word)
            continue
        spaced = not is_unspaced(word)
        token = added_token(word, next(new_ids), single_word=spaced, normalized=spaced)
        description.added_tokens.append(token)
        added.append(word)
    if added and (suffix := description.model.get("end_of_word_suffix")):
        # Without its suffix, a word would be decoded as the beginning of the next.
        ending = _replace(rf"\A{_any_of(added)}\z\K", suffix)
        description.set_steps("decoder", [ending, *description.steps("decoder")])


def _add_to_unigram(description: Description, words: Iterable[str]) -> None:
    """A piece is found inside any word, so a spaced one ends in a mark that only it is given."""
    vocab, ids, spaced = description.model["vocab"], description.ids(), []
    vocab += [[piece, 0.0] for piece in description.pieces()[len(vocab) :]]
    for word in words:
        if not is_unspaced(word):
            spaced.append(word)
        forms = [word] if is_unspaced(word) else [f"▁{word}{WORD_END}", word + WORD_END]
        # Scores are logarithms of probabilities, so no other way to spell the word beats this.
        vocab += [[form, 0.0] for form in forms if form not in ids]
    # This also keeps the export from a class that would put the old steps back.
    description.set_steps("decoder", [_replace(WORD_END, ""), *description.steps("decoder")])
    if spaced:
        marking = _replace(rf"{EDGE}{_any_of(spaced)}{EDGE}(?!{WORD_END})\K", WORD_END)
        description.set_steps("normalizer", [*description.steps("normalizer"), marking])


def _add_to_bpe(description: Description, words: Iterable[str], old: Tokenizer) -> None:
    """A spaced word is split off, and then looked up whole before any merge is tried."""
    # The library numbers added tokens from the end of the model's own pieces, unless among them.
    vocab = description.model["vocab"] = description.ids()
    new_ids, spaced = itertools.count(old.vocab_size), []
    for word in words:
        if is_unspaced(word):
            if word not in vocab:
                vocab[word] = next(new_ids)
            description.added_tokens.append(added_token(word, vocab[word]))
            continue
        spaced.append(word)
        for form in (f" {word}", word):
            if description.is_byte_level:
                form = "".join(BYTE_LETTERS[byte] for byte in form.encode())
            if form not in vocab:
                vocab[form] = next(new_ids)
    if spaced:
        _split_off(description, f" ?{EDGE}{_any_of(spaced)}{EDGE}", old)


def _split_off(description: Description, pattern: str, old: Tokenizer) -> None:
    steps = description.steps("pre_tokenizer")
    first = steps[0] if steps else {}
    if not steps and not description.steps("normalizer"):
        others = RESERVED_NAMES
        # A piece that merges never reach is now found, but only where text is cut around it.
        learnt = old.pieces[vocabulary.RESERVED :]
        description.cuts_at_spaces &= all(len(old.encode(piece)) == 1 for piece in learnt)
    elif first.get("behavior") == "Isolated" and "Regex" in first.get("pattern", ()):
        others, steps = first["pattern"]["Regex"], steps[1:]
    elif first.get("type") == "ByteLevel" and not first["add_prefix_space"]:
        others, steps = GPT2_WORDS, [first | {"use_regex": False}, *steps[1:]]
    else:
        raise UserError(
            "Words of a spaced script cannot be added to a BPE tokenizer that rewrites spaces "
            "or has add_prefix_space."
        )
    split = {"type": "Split", "pattern": {"Regex": f"{pattern}|{others}"}, "behavior": "Isolated"}
    description.set_steps("pre_tokenizer", [split | {"invert": False}, *steps])
    description.model["ignore_merges"] = True


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`, in the form of a tree, so that many are not slow."""
    branches = [
        rf"\x{{{ord(first):x}}}{_any_of(word[1:] for word in group)}" if first else ""
        for first, group in itertools.groupby(sorted(words, reverse=True), lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _normaliser(description: Description) -> Callable[[str], str]:
    """What the model sees of a word, such as its lower case."""
    import tokenizers

    empty = {"type": "BPE", "vocab": {}, "merges": []}
    pipeline = {"normalizer": description.pipeline.get("normalizer"), "model": empty}
    normalizer = tokenizers.Tokenizer.from_str(json.dumps(pipeline)).normalizer
    return lambda word: normalizer.normalize_str(word).replace(WORD_END, "") if normalizer else word
