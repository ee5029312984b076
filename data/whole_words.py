"""Tokenizers whose tokens are whole words: those of a file of vectors, or any at all."""

import json
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from pretrain.data import vocabulary
from pretrain.data.characters import UNSPACED
from pretrain.data.description import Description
from pretrain.data.tokenizer import IMPORTED_FILE, Tokenizer
from pretrain.errors import UserError

SPECIAL = (vocabulary.PAD, vocabulary.END, vocabulary.UNKNOWN, vocabulary.CLS, vocabulary.SEP)
OPENING = b'{"words":'
# Letters are 1 + a byte, after 0 for an empty slot. These follow.
WORD_START, WORD_END, TEXT_START, TEXT_END = range(257, 261)
_LONGEST_UNSPACED = 8
is_unspaced = re.compile(f"[{UNSPACED}]").match


@cache
def word_pattern() -> re.Pattern[str]:
    """Runs of letters, numbers, English clitics as treebanks cut them, and lone characters."""
    # `\w` leaves out accents that stand alone, and the vowel signs of Indic scripts.
    marks = "".join(c for c in map(chr, range(0x300, 0x3000)) if unicodedata.category(c)[0] == "M")
    letter = rf"(?:[^\W{UNSPACED}]|[{marks}])"
    clitic = r"(?i:n['’]t|['’](?:s|m|d|re|ve|ll))\b"
    general = rf"[{UNSPACED}]|(?<=\w){clitic}|\d+(?:[.,:]\d+)+|(?:(?!{clitic}){letter})+|\S"
    # The first alternative only saves time: such a run holds no clitic to test each letter for.
    return re.compile(rf"[A-Za-z]++(?=[\s,.])|{general}")


class WholeWords(Tokenizer):
    file_name = IMPORTED_FILE
    _mask_takes_space = True

    def __init__(self, content: bytes, words: Sequence[str]) -> None:
        super().__init__(content)
        self.pieces = [*SPECIAL, *words]
        self.pad_id, self.end_id, self.unk_id, self.cls_id, self.sep_id = range(len(SPECIAL))
        self.special_ids = (self.pad_id, self.end_id, self.cls_id, self.sep_id)
        self.mask_id, self.sentinel_ids = None, ()
        self._ids = {word: number for number, word in enumerate(words, len(SPECIAL))}

    @abstractmethod
    def number(self, word: str) -> int: ...

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        return (found.span() for found in word_pattern().finditer(text))

    def encode_words(
        self, sentences: Iterable[Sequence[str]]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Words that come apart already are taken as they are."""
        encoded = (np.array(list(map(self.number, words)), np.int32) for words in sentences)
        return [(ids, np.arange(len(ids), dtype=np.int32)) for ids in encoded]

    def encode_documents(self, documents: Sequence[bytes]) -> np.ndarray:
        ids = (n for text in documents for n in (*self._encode(text.decode()), self.end_id))
        return np.fromiter(ids, np.int32)

    def describe(self) -> Description:
        raise UserError("This needs a tokenizer of pieces, and that of word vectors has words.")

    def _encode(self, text: str) -> list[int]:
        return [self.number(text[start:stop]) for start, stop in self._spans(text)]

    def _encode_many(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(self._encode(text), np.int32) for text in texts]

    def _encode_with_offsets(self, texts: list[str]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        spans = [np.array(list(self._spans(text)), np.int32).reshape(-1, 2) for text in texts]
        return self._encode_many(texts), spans

    def _decode(self, ids: list[int]) -> str:
        return " ".join(self.pieces[number] for number in ids)


class ListedWords(WholeWords):
    """A word that is not listed is looked up in lower case, and is otherwise unknown."""

    def __init__(self, content: bytes) -> None:
        try:
            words = json.loads(content)["words"]
        except ValueError as error:
            raise UserError("This list of words is damaged.") from error
        super().__init__(content, words)

    @classmethod
    def of(cls, words: list[str]) -> "ListedWords":
        return cls(json.dumps({"words": words}, ensure_ascii=False).encode())

    def number(self, word: str) -> int:
        found = self._ids.get(word) or self._ids.get(word.lower().replace("’", "'"))
        return found or SPECIAL.index(vocabulary.UNKNOWN)

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        """In a script without spaces, the longest listed word at each place."""
        reached = 0
        for start, stop in super()._spans(text):
            if stop <= reached:
                continue
            if is_unspaced(text, start):
                ends = range(min(start + _LONGEST_UNSPACED, len(text)), stop, -1)
                stop = next((end for end in ends if text[start:end] in self._ids), stop)
            yield max(start, reached), stop
            reached = stop


class Lexicon(WholeWords):
    """Numbers words as it meets them, and spells them. No word is unknown to it."""

    def __init__(self, slots: int) -> None:
        super().__init__(b"", ())
        self.slots = slots
        self._table = np.zeros((len(SPECIAL), slots), np.int16)
        self._table[:, :3] = WORD_START, TEXT_END, WORD_END
        self._table[self.cls_id, 1] = TEXT_START

    def number(self, word: str) -> int:
        if (number := self._ids.setdefault(word, len(self.pieces))) == len(self.pieces):
            self.pieces.append(word)
        return number

    def letters(self, ids: np.ndarray) -> np.ndarray:
        """`[..., length]` to `[..., slots, length]`. A long word loses its end."""
        if words := [word.encode() for word in self.pieces[len(self._table) :]]:
            room = self.slots - 2
            sizes = np.array([min(len(word), room) for word in words])
            content = np.array(words, f"S{room}").view(np.uint8).reshape(-1, room)
            new = np.zeros((len(words), self.slots), np.int16)
            new[:, 0] = WORD_START
            new[:, 1:-1] = (content.astype(np.int16) + 1) * (np.arange(room) < sizes[:, None])
            new[np.arange(len(words)), sizes + 1] = WORD_END
            self._table = np.concatenate([self._table, new])
        return self._table[np.maximum(ids, 0)].swapaxes(-1, -2)
