"""Text to token ids and back: what both kinds of tokenizer offer, and how one is opened."""

import errno
import hashlib
import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from pretrain.data import hf_files, side_files, vocabulary
from pretrain.data.alignment import as_running_text, without_blanks
from pretrain.data.bulk import gather_runs
from pretrain.data.description import Description, added_token
from pretrain.errors import UserError
from pretrain.files import Location, PathLike, full_path, make_folder, remove, write_atomically

TOKENIZER_FILE = "tokenizer.model"
IMPORTED_FILE = "pretrain-tokenizer.json"
TOKENIZER_FILES = (TOKENIZER_FILE, IMPORTED_FILE)
MASK_SPELLINGS = re.compile(r"\[MASK\]|<mask>")
SENTINEL_SPELLING = re.compile(r"<extra_id_\d+>")
# The tokenizers library spends about a hundred bytes on each token of a call.
CHARACTERS_PER_BATCH = 1_000_000
# What the tokenizers library strips, which is less than `str.strip` does.
BLANKS = "".join(filter(str.isspace, map(chr, [*range(0x1C), *range(0x20, 0x3001)])))


class Tokenizer(ABC):
    """One trained here, or one imported. No text is ever encoded as a special token."""

    file_name: str
    pieces: list[str]
    """The name of each id in the vocabulary."""
    special_ids: tuple[int, ...]
    """The ids with a role, which no text produces."""
    end_id: int
    """What follows each document in a stream."""
    ends_lines: bool = False
    """Whether `end_id` is only the end of a line, as GPT-1's is, after which a text goes on."""
    pad_id: int | None
    unk_id: int | None
    cls_id: int | None
    sep_id: int | None
    mask_id: int | None
    sentinel_ids: tuple[int, ...]
    _mask_takes_space: bool

    def __init__(self, content: bytes) -> None:
        self._content = content
        self.digest = hashlib.sha256(content).hexdigest()

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """Those that are not special, in order."""
        return np.setdiff1d(np.arange(self.vocab_size), self.special_ids)

    @property
    def stop_id(self) -> int | None:
        """The token at which generation stops."""
        return None if self.ends_lines else self.end_id

    @staticmethod
    def from_bytes(content: bytes) -> "Tokenizer":
        """The inverse of `to_bytes`."""
        from pretrain.data.imported import ImportedTokenizer
        from pretrain.data.trained import TrainedTokenizer
        from pretrain.data.whole_words import OPENING, ListedWords

        if content.startswith(OPENING):
            return ListedWords(content)
        return (ImportedTokenizer if content.startswith(b"{") else TrainedTokenizer)(content)

    @staticmethod
    def load(path: PathLike) -> "Tokenizer":
        """Reads a corpus's, run's or Hugging Face model's folder, or the tokenizer's file in it."""
        path = full_path(path)
        try:
            return _load(path)
        except OSError as error:
            cause = os.strerror(errno.ENOENT) if isinstance(error, FileNotFoundError) else error
            raise UserError(
                f"Cannot read the tokenizer {error.filename or path}: {error.strerror or cause}."
            ) from error
        except UserError as error:
            raise UserError(f"{path}: {error}") from error

    def save(self, folder: PathLike) -> None:
        """Writes one file, in place of any tokenizer that was saved there before."""
        make_folder(target := full_path(folder))
        write_atomically(target / self.file_name, self._content)
        for other in set(TOKENIZER_FILES) - {self.file_name}:
            remove(target / other)

    def to_bytes(self) -> bytes:
        return self._content

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone, with no special token before or after."""
        return self._encode(_checked(text))

    def encode_many(self, texts: Iterable[str]) -> list[np.ndarray]:
        """What `encode` gives each text, as int32, on all cores."""
        return [ids for batch in _batches(texts) for ids in self._encode_many(batch)]

    def encode_with_offsets(self, texts: Iterable[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids `[n]`, and the characters `[n, 2]` at which its tokens start and stop.

        A token's span has no whitespace at either end, so that of a blank token is empty.
        Tokens that share a character's bytes each span the whole character.
        """
        encoded: list[tuple[np.ndarray, np.ndarray]] = []
        for batch in _batches(texts):
            ids, offsets = self._encode_with_offsets(batch)
            encoded += zip(ids, map(without_blanks, offsets, batch), strict=True)
        return encoded

    def encode_words(
        self, sentences: Iterable[Sequence[str]]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each sentence's ids `[pieces]`, and where among them each word begins `[words]`.

        No piece spans two words, and a word that has no pieces gets the unknown token.
        """
        numbers: dict[str, int] = {}
        spelt = [
            [numbers.setdefault(word, len(numbers)) for word in self._spaced(words)]
            for words in sentences
        ]
        unknown = np.array([self.end_id if self.unk_id is None else self.unk_id], np.int32)
        pieces = [ids if len(ids) else unknown for ids in self.encode_many(numbers)]
        counts = np.array([len(ids) for ids in pieces], np.int64)
        chosen = np.fromiter(itertools.chain.from_iterable(spelt), np.int64)
        ids, edges = gather_runs(
            np.concatenate([*pieces, unknown]), (np.cumsum(counts) - counts)[chosen], counts[chosen]
        )
        return [
            (ids[edges[start] : edges[stop]], (edges[start:stop] - edges[start]).astype(np.int32))
            for start, stop in itertools.pairwise([0, *itertools.accumulate(map(len, spelt))])
        ]

    def encode_masked(self, text: str) -> list[int]:
        """Like `encode`, but `[MASK]` and `<mask>` both give `mask_id`."""
        *before, last = MASK_SPELLINGS.split(text)
        ids: list[int] = []
        for part in before:
            if self.mask_id is None:
                raise UserError("This tokenizer has no mask token.")
            ids += self.encode(part.rstrip(BLANKS) if self._mask_takes_space else part)
            ids.append(self.mask_id)
        return ids + self.encode(last)

    def encode_with_sentinels(self, text: str) -> list[int]:
        """Like `encode`, but `<extra_id_0>` and so on give their ids.

        A space before a sentinel belongs to the first word of the span that it stands for.
        """
        sentinels = {self.pieces[token]: token for token in self.sentinel_ids}
        ids, start = [], 0
        for found in SENTINEL_SPELLING.finditer(text):
            if found[0] in sentinels:
                ids += self.encode(text[start : found.start()].rstrip(BLANKS))
                ids.append(sentinels[found[0]])
                start = found.end()
        return ids + self.encode(text[start:])

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Special tokens have none, and a broken character gives U+FFFD."""
        special = set(self.special_ids)
        ordinary = [token for token in map(int, ids) if token >= 0 and token not in special]
        return self._decode(ordinary) if ordinary else ""

    def without_text(self, rows: int, *kept: int) -> list[int]:
        """Special tokens, and those of a model's `rows` that have no token."""
        return sorted({*self.special_ids, *range(self.vocab_size, rows)} - {*kept})

    def continuation(self, prompt_ids: Iterable[int], new_ids: Iterable[int]) -> str:
        """The text that `new_ids` add. Decoded alone, they might lose their leading space."""
        prompt = list(prompt_ids)
        before, after = self.decode(prompt), self.decode([*prompt, *new_ids])
        return after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071

    def with_words(self, words: Sequence[str]) -> "Tokenizer":
        """This tokenizer with new ids at the end, for those `words` that are not one token yet.

        Where spaces are part of tokens, a word of a spaced script gets two: with and without one.
        """
        from pretrain.data.added_words import add_words

        description = add_words(self, words)
        return self if description is None else Tokenizer.from_bytes(description.to_bytes())

    def with_roles(self) -> "Tokenizer":
        """This tokenizer with new special ids at the end, for any of cls, sep and pad it lacks."""
        roles = {"cls": self.cls_id, "sep": self.sep_id, "pad": self.pad_id}
        if not (missing := [role for role, token in roles.items() if token is None]):
            return self
        description = self.describe()
        for index, role in enumerate(missing, self.vocab_size):
            name = f"<|{role}|>"
            while name in self.pieces:
                name = f"<{name}>"
            description.added_tokens.append(added_token(name, index, special=True))
            description.config[f"{role}_token"] = name
        return Tokenizer.from_bytes(description.to_bytes())

    def added_pieces(self, old: "Tokenizer") -> list[list[int]]:
        """For each id that `old.with_words` added, the ids in which `old` spells it."""
        spellings = self.describe().spellings()[old.vocab_size :]
        return [old.encode(spelling.decode()) for spelling in spellings]

    @abstractmethod
    def encode_documents(self, documents: Sequence[bytes]) -> np.ndarray:
        """The ids that `encode` gives UTF-8 documents, each followed by `end_id`, as int32."""

    @abstractmethod
    def describe(self) -> Description:
        """This tokenizer in Hugging Face's terms. The caller may change the result."""

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _encode_many(self, texts: list[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def _encode_with_offsets(self, texts: list[str]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The ids of each text, and their spans with any whitespace still in them."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def _spaced(self, words: Sequence[str]) -> Sequence[str]:
        """Each of a sentence's words, with the space before it if this tokenizer needs one."""
        return as_running_text(words)


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, *, split_chinese: bool = False
) -> Tokenizer:
    """Learns from a bounded sample of `texts`. The same texts always give the same tokenizer.

    With `split_chinese`, no token joins a Chinese character to anything else.
    """
    return Tokenizer.from_bytes(vocabulary.learn_model(texts, vocab_size, split_chinese))


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"The text is not valid Unicode: {error}.") from error
    return text


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(_checked(text))
        if (size := size + len(text)) >= CHARACTERS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _load(path: Location) -> Tokenizer:
    if path.is_file() and path.name in hf_files.VOCABULARY_FILES:
        return Tokenizer.from_bytes(hf_files.read(path.parent).to_bytes())
    if not path.is_dir():
        return Tokenizer.from_bytes(side_files.read_bytes(path))
    has_vocabulary = any((path / name).is_file() for name in hf_files.VOCABULARY_FILES)
    for file in (path / name for name in TOKENIZER_FILES if (path / name).is_file()):
        try:
            return Tokenizer.from_bytes(side_files.read_bytes(file))
        except UserError:
            # Other projects give their SentencePiece models the name that ours has.
            if file.name != TOKENIZER_FILE or not has_vocabulary:
                raise
    if not has_vocabulary:
        names = ", ".join([TOKENIZER_FILE, *hf_files.VOCABULARY_FILES])
        raise UserError(f"Cannot read the tokenizer, as this folder has none of {names}.")
    return Tokenizer.from_bytes(hf_files.read(path).to_bytes())
