"""Files of word vectors: fastText's models, word2vec's text and binary formats, and GloVe's."""

import logging
import re
import struct

import numpy as np

from pretrain.data.text import open_plain
from pretrain.data.whole_words import SPECIAL, ListedWords
from pretrain.errors import UserError
from pretrain.fasttext import binary, load_model, vec
from pretrain.fasttext.storage import as_bytes
from pretrain.fasttext.vec import Vectors
from pretrain.files import Location

log = logging.getLogger(__name__)

_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*(\d{1,10})[ \t]+(\d{1,10})[ \t]*(?:\r\n?|\n)")
_NOT_TEXT = re.compile(rb"[\0-\x08]")
_OPENING_BYTES, _BLOCK_BYTES, _LONGEST_WORD = 2**12, 2**22, 2**16


def read_table(path: Location) -> tuple[ListedWords, np.ndarray] | None:
    """A tokenizer and a row for each of its ids, or None if this is some other kind of file."""
    if (found := _read(path)) is None:
        return None
    words, vectors = found
    if not words:
        raise UserError(f"{path} holds no vectors.")
    # word2vec cuts long words in the middle of a character, and so may list one twice.
    rows: dict[str, int] = {}
    broken = 0
    for row, word in enumerate(words):
        rows.setdefault(spelt := word.decode(errors="replace"), row)
        broken += "\ufffd" in spelt
    if broken > len(words) / 2:
        raise UserError(
            f"Most words in {path} are not UTF-8, so no text would match them. Convert it, as with"
            " `iconv -f gb18030 -t utf-8` for a file of text."
        )
    if broken > len(words) / 100:
        log.warning("%d words in %s are not UTF-8, and no text will match them.", broken, path)
    table = vectors[[0] * len(SPECIAL) + list(rows.values())]
    table[: len(SPECIAL)] = vectors.mean(0, np.float64)
    return ListedWords.of(list(rows)), table


def _read(path: Location) -> Vectors | None:
    with open_plain(path) as file:
        opening = file.read(_OPENING_BYTES)
    if opening.startswith(struct.pack("<i", binary.MAGIC)):
        model = load_model(path)
        words = list(map(as_bytes, model.get_words(on_unicode_error="surrogateescape")))
        return words, np.concatenate(list(model.vectors.of_vocabulary()))
    if not (header := _HEADER.match(opening)):
        return vec.read_headless(path)
    if _NOT_TEXT.search(opening):
        return _word2vec(path, header.end(), int(header[1]), int(header[2]))
    return vec.read_vectors(path)


def _word2vec(path: Location, start: int, count: int, dim: int) -> Vectors:
    """Each word, a space and its float32s. Some writers put a line feed before the next."""
    vec.check_dim(path, dim)
    entry = re.compile(rb"\n?([^ ]{0,%d}) (.{%d})" % (_LONGEST_WORD, 4 * dim), re.DOTALL)
    longest = _LONGEST_WORD + 4 * dim + 2
    words: list[bytes] = []
    numbers, pending = bytearray(), b""
    with open_plain(path) as file:
        file.read(start)
        while len(words) <= count and len(pending) < longest and (block := file.read(_BLOCK_BYTES)):
            pending, place = pending + block, 0
            while found := entry.match(pending, place):
                words.append(found[1])
                numbers += found[2]
                place = found.end()
            pending = pending[place:]
    vectors = np.frombuffer(numbers, "<f4").reshape(len(words), dim)
    if len(words) != count or pending.strip() or not np.isfinite(vectors).all():
        raise UserError(
            f"{path} is damaged or cut short. Its first line promises {count:,} words with {dim}"
            f" finite numbers each, and {len(words):,} were read."
        )
    return words, vectors
