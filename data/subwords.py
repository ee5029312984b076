"""fastText's tokens, hashes and features, as compiled loops over bytes.

Text comes in with the token `</s>` before each line feed. It goes out as a stream of int32: rows of
the input matrix, labels as `FIRST_LABEL - label`, and `END` after each example. A function that
fills a stream returns its full length, even where `out` was too short to hold it.
"""

from typing import Any, NamedTuple

import numpy as np

from pretrain.kernels import compilers

EOS = b"</s>"
END, FIRST_LABEL = -1, -2
ABSENT = -1
LONGEST_SENTENCE = 1024
"""Word vectors learn from longer lines in parts."""

_FNV_START, _FNV_PRIME, _NGRAM_PRIME = 2166136261, 16777619, 116049371
_LINE_FEED, _OPEN, _CLOSE, _SLASH, _S = b"\n<>/s"

_wide: Any = np.int64
"""Numba compiles a function again for each type of integer, and for each constant."""
_signed: Any = np.int8
_kernel, _inner = compilers(__file__)


class Entries(NamedTuple):
    """A hash table of byte strings."""

    text: np.ndarray
    starts: np.ndarray
    table: np.ndarray
    """Entries or `ABSENT`. Its size is a power of two, and it is never full."""


class Hashing(NamedTuple):
    words: int
    """The entries before this are words, and the others labels."""
    buckets: int
    shortest: int
    longest: int
    """Of a subword, in characters."""
    ngrams: int
    kept: np.ndarray
    """`[n, 2]`: the buckets that pruning left, in order, and their new numbers."""
    fences: np.ndarray
    """Where in `kept` each of `len(fences) - 1` equal ranges begins. Empty if nothing is pruned."""


@_inner
def _mix(code: int, byte: int) -> int:
    """A step of FNV-1a. fastText extends the byte's sign first."""
    return ((code ^ _signed(byte)) * _FNV_PRIME) & 0xFFFFFFFF


@_kernel
def hash_of(text: np.ndarray, start: int, end: int) -> int:
    code = _wide(_FNV_START)
    for position in range(start, end):
        code = _mix(code, text[position])
    return code


@_inner
def _separates(byte: int) -> bool:
    return byte <= 32 and (byte == 32 or byte == 0 or 9 <= byte <= 13)


@_kernel
def next_token(text: np.ndarray, start: int) -> tuple[int, int, int]:
    """Its start, end and hash. It is empty where the text has run out."""
    while start < len(text) and _separates(text[start]):
        start += 1
    end, code = start, _wide(_FNV_START)
    while end < len(text) and not _separates(text[end]):
        code = _mix(code, text[end])
        end += 1
    return start, end, code


@_inner
def _is_eos(text: np.ndarray, start: int, end: int) -> bool:
    if end - start != 4 or text[start] != _OPEN:
        return False
    return text[start + 1] == _SLASH and text[start + 2] == _S and text[start + 3] == _CLOSE


@_inner
def _same(text: np.ndarray, start: int, other: np.ndarray, other_start: int, size: int) -> bool:
    offset = 0
    while offset < size and text[start + offset] == other[other_start + offset]:
        offset += 1
    return offset == size


@_inner
def _has_prefix(text: np.ndarray, start: int, end: int, prefix: np.ndarray) -> bool:
    return end - start >= len(prefix) and _same(text, start, prefix, _wide(0), len(prefix))


@_kernel
def mark_prefixed(entries: Entries, prefix: np.ndarray, out: np.ndarray) -> None:
    for entry in range(len(out)):
        start, end = entries.starts[entry], entries.starts[entry + 1]
        out[entry] = _has_prefix(entries.text, start, end, prefix)


@_inner
def _slot(entries: Entries, text: np.ndarray, start: int, end: int, code: int) -> int:
    """Where in the table a token is, or would go."""
    mask = len(entries.table) - 1
    slot = (code ^ (code >> 15)) & mask
    while entries.table[slot] != ABSENT:
        entry = entries.table[slot]
        first, size = entries.starts[entry], entries.starts[entry + 1] - entries.starts[entry]
        if size == end - start and _same(text, start, entries.text, first, size):
            break
        slot = (slot + 1) & mask
    return slot


@_kernel
def find(entries: Entries, text: np.ndarray, start: int, end: int) -> int:
    return _wide(entries.table[_slot(entries, text, start, end, hash_of(text, start, end))])


@_kernel
def fill_table(entries: Entries, size: int) -> None:
    for entry in range(size):
        start, end = entries.starts[entry], entries.starts[entry + 1]
        code = hash_of(entries.text, start, end)
        entries.table[_slot(entries, entries.text, start, end, code)] = entry


@_kernel
def count_tokens(
    text: np.ndarray, position: int, entries: Entries, counts: np.ndarray, size: int
) -> tuple[int, int]:
    """Goes on until the text ends or the entries are full. Returns how far, and their number."""
    while True:
        start, position, code = next_token(text, position)
        if start == position:
            return position, size
        slot = _slot(entries, text, start, position, code)
        if entries.table[slot] == ABSENT:
            free = entries.starts[size]
            if size == len(counts) or free + position - start > len(entries.text):
                return start, size
            for offset in range(position - start):
                entries.text[free + offset] = text[start + offset]
            entries.table[slot], entries.starts[size + 1] = size, free + position - start
            size += 1
        counts[entries.table[slot]] += 1


@_inner
def _put(out: np.ndarray, size: int, value: int) -> int:
    if size < len(out):
        out[size] = value
    return size + 1


@_kernel
def bucket_row(hashing: Hashing, code: np.uint64) -> int:
    """The row for a hash, or `ABSENT` if pruning dropped it."""
    bucket = _wide(code % np.uint64(hashing.buckets))
    if not len(hashing.fences):
        return hashing.words + bucket
    part = bucket * (len(hashing.fences) - 1) // hashing.buckets
    for index in range(hashing.fences[part], hashing.fences[part + 1]):
        if hashing.kept[index, 0] == bucket:
            return hashing.words + hashing.kept[index, 1]
    return ABSENT


@_inner
def _put_subwords(
    text: np.ndarray, start: int, end: int, hashing: Hashing, out: np.ndarray, size: int, spelt: int
) -> int:
    """The positions `start - 1` and `end` stand for the brackets around the word.

    If `spelt`, each row is followed by its subword's start and end in the word with its brackets.
    """
    if hashing.longest == 0 or hashing.buckets == 0 or _is_eos(text, start, end):
        return size
    for first in range(start - 1, end):
        if first >= start and text[first] & 0xC0 == 0x80:
            continue
        code, length = _wide(_FNV_START), 0
        for at in range(first, end + 1):
            code = _mix(code, _OPEN if at < start else _CLOSE if at == end else text[at])
            if at + 1 < end and text[at + 1] & 0xC0 == 0x80:
                continue
            length += 1
            lone_bracket = length == 1 and first < start
            if length >= hashing.shortest and not lone_bracket:
                row = bucket_row(hashing, np.uint64(code))
                if row != ABSENT:
                    size = _put(out, size, row)
                    if spelt:
                        size = _put(out, size, first - start + 1)
                        size = _put(out, size, at - start + 2)
            if length == hashing.longest:
                break
    return size


@_kernel
def spell_subwords(word: np.ndarray, hashing: Hashing, out: np.ndarray) -> int:
    """Three numbers for each: its row, and its start and end in `<word>`."""
    return _put_subwords(word, _wide(0), len(word), hashing, out, _wide(0), _wide(1))


@_kernel
def encode_words(
    text: np.ndarray, starts: np.ndarray, entries: Entries, hashing: Hashing, out: np.ndarray
) -> int:
    """Each word as an example: its own row if it has one, then its subwords'."""
    size = _wide(0)
    for word in range(len(starts) - 1):
        entry = find(entries, text, starts[word], starts[word + 1])
        if 0 <= entry < hashing.words:
            size = _put(out, size, entry)
        size = _put_subwords(text, starts[word], starts[word + 1], hashing, out, size, _wide(0))
        size = _put(out, size, END)
    return size


@_kernel
def encode_sentences(text: np.ndarray, entries: Entries, words: int, out: np.ndarray) -> int:
    """The known words of each line, and nothing else."""
    size = position = length = _wide(0)
    while True:
        start, position, code = next_token(text, position)
        entry = _wide(entries.table[_slot(entries, text, start, position, code)])
        if 0 <= entry < words:
            size, length = _put(out, size, entry), length + 1
        over = start == position or _is_eos(text, start, position)
        if length == LONGEST_SENTENCE or (length and over):
            size, length = _put(out, size, END), 0
        if start == position:
            return size


@_kernel
def encode_lines(
    text: np.ndarray,
    entries: Entries,
    hashing: Hashing,
    prefix: np.ndarray,
    training: bool,
    codes: np.ndarray,
    out: np.ndarray,
) -> int:
    """A classifier's examples. `codes` has room for the hashes of a line's tokens.

    For `training`, a known word stands for its subwords too, and a `</s>` inside a line starts a
    new example. Otherwise there is exactly one example for each line.
    """
    size = position = tokens = _wide(0)
    while True:
        start, position, code = next_token(text, position)
        if start == position:
            return size
        entry = _wide(entries.table[_slot(entries, text, start, position, code)])
        if entry >= hashing.words:
            size = _put(out, size, FIRST_LABEL - (entry - hashing.words))
        elif entry != ABSENT or not _has_prefix(text, start, position, prefix):
            if entry != ABSENT:
                size = _put(out, size, entry)
            if entry == ABSENT or not training:
                size = _put_subwords(text, start, position, hashing, out, size, _wide(0))
            codes[tokens] = code  # Signed, as fastText has it.
            tokens += 1
        if not _is_eos(text, start, position):
            continue
        for first in range(tokens if hashing.buckets else 0):
            joined = np.uint64(_wide(codes[first]))
            for last in range(first + 1, min(tokens, first + hashing.ngrams)):
                joined = joined * np.uint64(_NGRAM_PRIME) + np.uint64(_wide(codes[last]))
                row = bucket_row(hashing, joined)
                size = size if row == ABSENT else _put(out, size, row)
        size, tokens = _put(out, size, END), 0
        while not training and position < len(text) and text[position] != _LINE_FEED:
            position += 1
