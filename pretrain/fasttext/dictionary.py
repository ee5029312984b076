"""A model's words and labels, and the way from text to rows of its input matrix."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pretrain.data import subwords
from pretrain.data.subwords import ABSENT, EOS, Entries, Hashing
from pretrain.fasttext.arguments import Arguments
from pretrain.fasttext.errors import Refused
from pretrain.fasttext.storage import as_bytes, filled_lines

MOST_ENTRIES = 22_500_000
"""While counting, rarer tokens are forgotten whenever there are this many."""
LEFT_OUT = "{:,} of the {:,} lines of {} have no known label, and are left out."


def as_array(text: bytes) -> np.ndarray:
    # A copy, since each loop would be compiled again for an array that is read-only.
    return np.frombuffer(bytearray(text), np.uint8)


def with_ends(lines: bytes) -> np.ndarray:
    return as_array(lines.replace(b"\n", b" " + EOS + b"\n"))


def joined(tokens: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Their bytes, and where each starts."""
    starts = np.fromiter(itertools.accumulate(map(len, tokens), initial=0), np.int64)
    return as_array(b"".join(tokens)), starts


def _entries(text: np.ndarray, starts: np.ndarray, size: int) -> Entries:
    """A table of the first `size` strings, with room for as many as `starts` can hold."""
    entries = Entries(text, starts, np.full(2 << len(starts).bit_length(), ABSENT, np.int32))
    subwords.fill_table(entries, size)
    return entries


def _tokens(entries: Entries, chosen: np.ndarray) -> list[bytes]:
    text = entries.text.tobytes()
    spans = zip(entries.starts[chosen].tolist(), entries.starts[chosen + 1].tolist(), strict=True)
    return [text[start:end] for start, end in spans]


def _stream(encode: Callable[..., int], guess: int, *arguments: Any) -> np.ndarray:
    out = np.empty(guess, np.int32)
    if (size := encode(*arguments, out)) > guess:
        return _stream(encode, size, *arguments)
    return out[:size]


@dataclass(frozen=True, eq=False)
class Dictionary:
    arguments: Arguments
    tokens: list[bytes]
    """The words, then the labels."""
    counts: np.ndarray
    words: int
    total: int
    """Of all the tokens that were read, including those too rare to keep."""
    kept: np.ndarray | None = None
    """After pruning, `[n, 2]`: the buckets that are left, in order, and their new numbers."""

    @property
    def labels(self) -> int:
        return len(self.tokens) - self.words

    @property
    def buckets(self) -> int:
        """The rows of the input matrix after those of the words."""
        return self.arguments.bucket if self.kept is None else len(self.kept)

    @property
    def class_counts(self) -> np.ndarray:
        """Of whatever the model predicts."""
        return self.counts[self.words :] if self.arguments.supervised else self.counts[: self.words]

    @cached_property
    def entries(self) -> Entries:
        return _entries(*joined(self.tokens), len(self.tokens))

    @cached_property
    def hashing(self) -> Hashing:
        arguments = self.arguments
        kept, fences = np.empty((0, 2), np.int32), np.empty(0, np.int64)
        if self.kept is not None:
            kept, parts = self.kept, len(self.kept) + 1
            part_of = kept[:, 0].astype(np.int64) * parts // max(arguments.bucket, 1)
            fences = np.searchsorted(part_of, np.arange(parts + 1))
        sizes = arguments.bucket, arguments.minn, arguments.maxn, arguments.wordNgrams
        return Hashing(self.words, *sizes, kept, fences)

    @cached_property
    def prefix(self) -> np.ndarray:
        return as_array(as_bytes(self.arguments.label))

    def find(self, token: bytes) -> int:
        return subwords.find(self.entries, as_array(token), 0, len(token))

    def subword_row(self, subword: bytes) -> int:
        if not self.arguments.bucket:
            return ABSENT
        code = subwords.hash_of(as_array(subword), 0, len(subword))
        return subwords.bucket_row(self.hashing, np.uint64(code))

    def pieces(self, word: bytes) -> list[tuple[bytes, int]]:
        """The word itself, if it is known, and then its subwords, each with its row."""
        entry, bracketed = self.find(word), b"<" + word + b">"
        own = [(word, entry)] if 0 <= entry < self.words else []
        spelt = _stream(subwords.spell_subwords, 0, as_array(word), self.hashing).reshape(-1, 3)
        return own + [(bracketed[start:end], row) for row, start, end in spelt.tolist()]

    def encode_lines(self, lines: bytes, training: bool = False) -> np.ndarray:
        text = with_ends(lines)
        codes = np.empty(len(text), np.int32)
        arguments = text, self.entries, self.hashing, self.prefix, training, codes
        return _stream(subwords.encode_lines, self._guess(len(text)), *arguments)

    def encode_sentences(self, lines: bytes) -> np.ndarray:
        text = with_ends(lines)
        return _stream(subwords.encode_sentences, len(text), text, self.entries, self.words)

    def encode_words(self, words: Sequence[bytes]) -> np.ndarray:
        text, starts = joined(words)
        guess = self._guess(len(text) + 2 * len(words))
        return _stream(subwords.encode_words, guess, text, starts, self.entries, self.hashing)

    def _guess(self, characters: int) -> int:
        return characters * (4 if self.arguments.maxn else 1)


def tokenize(text: bytes) -> list[bytes]:
    array, tokens, end = with_ends(text), list[bytes](), 0
    while True:
        start, end, _ = subwords.next_token(array, end)
        if start == end:
            return tokens
        tokens.append(array[start:end].tobytes())


class _Counter:
    def __init__(self) -> None:
        self.entries = _entries(np.empty(0, np.uint8), np.zeros(1, np.int64), 0)
        self.counts = np.zeros(0, np.int64)
        self.size, self.forgotten, self.least = 0, 0, 1

    def add(self, text: np.ndarray) -> None:
        position = 0
        while True:
            arguments = text, position, self.entries, self.counts, self.size
            position, self.size = subwords.count_tokens(*arguments)
            if position == len(text):
                return
            self._make_room(len(text))

    def _make_room(self, more_bytes: int) -> None:
        counts, starts = self.counts[: self.size], self.entries.starts[: self.size + 1]
        text = self.entries.text[: starts[-1]]
        while len(counts) >= MOST_ENTRIES:
            self.least += 1
            stays, lengths = counts >= self.least, np.diff(starts)
            self.forgotten += int(counts[~stays].sum())
            counts, text = counts[stays], text[np.repeat(stays, lengths)]
            starts = np.concatenate([[0], lengths[stays].cumsum()])
        self.size = len(counts)
        more = min(max(self.size, 2**15), MOST_ENTRIES - self.size)
        self.counts = np.pad(counts, (0, more))
        text = np.pad(text, (0, len(text) + more_bytes))
        self.entries = _entries(text, np.pad(starts, (0, more)), self.size)


def count_dictionary(arguments: Arguments, more_words: Iterable[bytes] = ()) -> Dictionary:
    """Reads the input. `more_words` are kept however rare they are, and counted once more."""
    counter = _Counter()
    for lines in filled_lines(arguments.input, whole=False):
        counter.add(with_ends(lines))
    counts, is_label = counter.counts[: counter.size], np.empty(counter.size, bool)
    subwords.mark_prefixed(counter.entries, as_array(as_bytes(arguments.label)), is_label)

    def counted(chosen: np.ndarray) -> dict[bytes, int]:
        tokens = _tokens(counter.entries, np.flatnonzero(chosen))
        return dict(zip(tokens, counts[chosen].tolist(), strict=True))

    words = counted(~is_label & (counts >= arguments.minCount))
    labels = counted(is_label & (counts >= arguments.minCountLabel))
    if not words.keys() - {EOS} and not (arguments.supervised and arguments.hashes and counts.size):
        raise Refused(
            f"No word is in {arguments.input} {arguments.minCount} or more times (minCount)."
        )
    if arguments.supervised and not labels:
        raise Refused(
            f"{arguments.input} has no labels that start with {arguments.label!r} and occur"
            f" {max(arguments.minCountLabel, 1)} or more times (label, minCountLabel)."
        )
    total = int(counts.sum()) + counter.forgotten
    for word in more_words:
        # No text has a word with a NUL, and in a model file it would end the entry.
        if not word.startswith(as_bytes(arguments.label)) and b"\0" not in word:
            words[word], total = words.get(word, 0) + 1, total + 1
    tokens = [
        t for part in (words, labels) for t in sorted(part, key=part.__getitem__, reverse=True)
    ]
    counts = np.array([words.get(token) or labels[token] for token in tokens], np.int64)
    return Dictionary(arguments, tokens, counts, len(words), total)
