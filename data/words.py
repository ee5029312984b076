"""Finds where words begin among tokens, for whole-word masking.

The tokens are spelt out and the words found in the characters, so one rule serves every tokenizer,
including those whose tokens hold parts of a character.
"""

import hashlib
import json
import logging
import re
import sys
import unicodedata
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pretrain.data.characters import find_ideograph
from pretrain.data.side_files import read_words
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.files import PathLike

if TYPE_CHECKING:
    import rjieba

UNSEEN, SIGN, LETTER, MARK, IDEOGRAPH = range(5)
# jieba's format: a word, then optionally its frequency and its part of speech.
ENTRY = re.compile(r"(.+?)(?:\s+([0-9]+))?(?:\s+[a-z]+)?")
LONGEST_ENTRY = 1000
_TOKENS_PER_BLOCK = 2**14  # Arrays for this many tokens' characters stay in the CPU's cache.
# The segmenter cuts at these before it looks anything up.
NEVER_IN_A_WORD = re.compile(r"[\s,;，、]")

log = logging.getLogger(__name__)


class WordFinder:
    """A word is a run of letters and digits, a sign, or in Chinese what the segmenter finds.

    A token that spans the edge between two words joins them.
    """

    def __init__(
        self, tokenizer: Tokenizer, dictionary: PathLike | None = None, encoding: str = "utf-8"
    ) -> None:
        self._entries = [] if dictionary is None else _read_dictionary(dictionary, encoding)
        self.digest = hashlib.sha256(json.dumps(self._entries).encode()).hexdigest()

        description = tokenizer.describe()
        # The last entry of each table is that of -1, padding.
        spellings = [*description.spellings(), b""]
        for index in (*tokenizer.special_ids, tokenizer.unk_id):
            if index is not None:
                spellings[index] = b""
        self._is_alone = np.array([not spelling.strip(b"\0") for spelling in spellings])
        self._is_space = np.array([spelling == b" " for spelling in spellings])
        self._opens, self._closes = np.zeros((2, len(spellings)), bool)
        if description.drops_spaces:
            # These spaces were not in the text, and would hide Chinese words from the segmenter.
            self._opens = np.array([spelling.startswith(b" ") for spelling in spellings])
            self._closes = np.array([spelling.endswith(b" ") for spelling in spellings])
            spellings = [spelling.strip(b" ") for spelling in spellings]
        spellings = [spelling or b"\0" for spelling in spellings]
        self._bytes = np.frombuffer(b"".join(spellings), np.uint8)
        self._lengths = np.array([len(spelling) for spelling in spellings])
        self._offsets = np.append(0, np.cumsum(self._lengths))
        self._kinds = np.full(sys.maxunicode + 1, UNSEEN, np.uint8)

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """`int32[rows, length]`, with -1 for padding, to `bool[rows, length]`: begins a word."""
        begins = np.empty(tokens.shape, bool)
        step = max(_TOKENS_PER_BLOCK // max(tokens.shape[1], 1), 1)
        for start in range(0, len(tokens), step):
            begins[start : start + step] = self._find_starts(tokens[start : start + step])
        return begins

    def _find_starts(self, tokens: np.ndarray) -> np.ndarray:
        from pretrain.data.kernels.words import decode_tokens

        # Padding before each row separates it from the previous one.
        padded = np.full((len(tokens), tokens.shape[1] + 1), -1, np.int64)
        padded[:, 1:] = tokens
        flat = padded.ravel()
        codes = np.empty(self._lengths.take(flat).sum(), np.int64)
        flat[flat < 0] = len(self._lengths) - 1
        first_characters = np.empty_like(flat)
        codes = codes[: decode_tokens(flat, self._bytes, self._offsets, codes, first_characters)]
        kinds = self._get_kinds(codes)

        is_chinese = kinds == IDEOGRAPH
        by_chinese = is_chinese | np.roll(is_chinese, 1)
        in_word = (kinds == LETTER) | (kinds == MARK)
        begins = (kinds != MARK) & ~(in_word & np.roll(in_word, 1))
        if is_chinese.any():
            begins &= ~by_chinese | self._segment(codes, is_chinese)

        # A token that starts inside a character gets the appended 0, and so begins no word.
        first = np.append(begins + np.uint8(2) * by_chinese, np.uint8(0)).take(first_characters)
        is_marked = (self._opens.take(flat) | np.roll(self._closes.take(flat), 1)) & (first < 2)
        # A space that is a token of its own belongs to the word after it.
        result = ((first & 1 == 1) | is_marked) & ~np.roll(self._is_space.take(flat), 1)
        is_alone = self._is_alone.take(flat)
        return (result | is_alone | np.roll(is_alone, 1)).reshape(padded.shape)[:, 1:]

    def _get_kinds(self, codes: np.ndarray) -> np.ndarray:
        kinds = self._kinds.take(codes)
        if len(unseen := np.flatnonzero(kinds == UNSEEN)):
            for code in np.unique(codes[unseen]):
                self._kinds[code] = _kind(chr(code))
            kinds[unseen] = self._kinds[codes[unseen]]
        return kinds

    def _segment(self, codes: np.ndarray, is_chinese: np.ndarray) -> np.ndarray:
        """Whether each character begins one of the segmenter's words.

        It never joins across whitespace, so it gets only the chunks that hold an ideograph.
        """
        from pretrain.data.kernels.words import select_chunks

        indices = np.empty_like(codes)
        indices = indices[: select_chunks(codes, is_chinese, indices)]
        words = self._segmenter.cut(codes[indices].astype("<u4").tobytes().decode("utf-32-le"))
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        begins = np.ones(len(codes), bool)
        begins[indices] = False
        begins[indices[np.cumsum(lengths) - lengths]] = True
        return begins

    @cached_property
    def _segmenter(self) -> "rjieba.Jieba":
        import rjieba

        segmenter = rjieba.Jieba()
        for word, frequency in self._entries:
            # An uncased tokenizer shows the segmenter only the lower case.
            for form in dict.fromkeys([word, word.lower()]):
                segmenter.add_word(form, frequency, None)
        return segmenter


def _kind(character: str) -> int:
    if find_ideograph(character):
        return IDEOGRAPH
    return {"L": LETTER, "N": LETTER, "M": MARK}.get(unicodedata.category(character)[0], SIGN)


def _read_dictionary(path: PathLike, encoding: str) -> list[tuple[str, int | None]]:
    lines = read_words(path, encoding)
    if len(longest := max(lines, key=len, default="")) > LONGEST_ENTRY:
        raise UserError(f"{path} is not a list of words: it has the line {longest[:40]!r}...")
    entries = list(filter(None, map(ENTRY.fullmatch, lines)))
    if idle := [entry[0] for entry in entries if NEVER_IN_A_WORD.search(entry[1])]:
        log.warning(
            f"{len(idle):,} of the lines of {path} can match no word, such as {idle[0]!r}. Write a"
            " word, then optionally its frequency and a tag in lower case, with spaces between."
        )
    # The segmenter adds frequencies up in 64 bits.
    return [(entry[1], min(int(entry[2]), 2**32) if entry[2] else None) for entry in entries]
