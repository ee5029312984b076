"""Word vectors as text: a word and its numbers on each line, after `count dim` in a .vec file."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from pretrain.data.text import DECOMPRESSORS
from pretrain.fasttext.arguments import MOST
from pretrain.fasttext.errors import Refused
from pretrain.fasttext.storage import read_lines, replacing
from pretrain.files import PathLike

Vectors = tuple[list[bytes], np.ndarray]
_NUMBER = rb"[-+]?\.?\d[\d.]*(?:[eE][-+]?\d+)?"
_ENTRY = re.compile(rb"\s*\S+(?:[ \t]+%s){2}\s" % _NUMBER)
_ENDS_IN_A_NUMBER = re.compile(rb"\S\s+%s$" % _NUMBER)


def formatted(vectors: np.ndarray) -> Iterator[bytes]:
    line = b"%.5g " * vectors.shape[1] + b"\n"
    return (line % tuple(vector) for vector in vectors.tolist())


def write_vectors(
    path: PathLike, words: list[bytes], dim: int, blocks: Iterable[np.ndarray]
) -> None:
    if Path(path).suffix.lower() in DECOMPRESSORS:
        raise Refused(f"Vectors are written uncompressed, so their file cannot be named {path}.")
    lines = itertools.chain.from_iterable(map(formatted, blocks))
    with replacing(path) as file:
        file.write(b"%d %d\n" % (len(words), dim))
        file.writelines(word + b" " + line for word, line in zip(words, lines, strict=True))


def read_vectors(path: PathLike, needed_dim: int | None = None) -> Vectors:
    """Memory grows with the lines that are there, whatever the first line claims."""
    blocks = read_lines(path)
    first = next(blocks, b"")
    header, _, rest = first.lstrip().partition(b"\n")
    sizes = header.split(None, 2)
    if len(sizes) != 2 or not all(size.isdigit() and len(size) < 11 for size in sizes):
        raise Refused(f"{path} is no .vec file: its first line must be the word count and the dim.")
    count, dim = map(int, sizes)
    if needed_dim not in (None, dim):
        raise Refused(f"The vectors in {path} have dim {dim}, but dim must be {needed_dim}.")
    skipped = first.count(b"\n") - rest.count(b"\n")
    words, vectors = _read_entries(path, itertools.chain([rest], blocks), dim, skipped, count)
    if len(words) < count:
        raise Refused(f"{path} is cut short: it has {len(words):,} of {count:,} words.")
    return words, vectors


def read_headless(path: PathLike) -> Vectors | None:
    """GloVe's format, or None if the first line is not a word and its numbers."""
    blocks = read_lines(path)
    if not _ENTRY.match(first := next(blocks, b"")):
        return None
    dim = len(first.lstrip().partition(b"\n")[0].split(None, MOST["dim"] + 1)) - 1
    return _read_entries(path, itertools.chain([first], blocks), dim)


def check_dim(path: PathLike, dim: int) -> None:
    if not 0 < dim <= MOST["dim"]:
        raise Refused(f"The vectors in {path} must have from 1 to {MOST['dim']:,} numbers each.")


def _read_entries(
    path: PathLike, blocks: Iterable[bytes], dim: int, before: int = 0, most: int | None = None
) -> Vectors:
    """`before` is how many lines come ahead of the blocks."""
    check_dim(path, dim)
    words: list[bytes] = []
    content = bytearray()
    for block in blocks:
        # Bytes split on ASCII spaces alone, so a word may hold any other kind.
        lines = block.split(b"\n")[:-1]
        entries = [parts for line in lines if (parts := line.split(None, 1))]
        if (numbers := _numbers(entries, dim)) is None:
            entries = [
                _careful_entry(line, dim, f"{path}, line {number}")
                for number, line in enumerate(lines, before + 1)
                if line.strip()
            ]
            numbers = _numbers(entries, dim)
        words += [entry[0] for entry in entries]
        if most is not None and len(words) > most:
            raise Refused(f"{path} has more than the {most:,} words that its first line gives.")
        content += np.asarray(numbers).tobytes()
        before += len(lines)
    return words, np.frombuffer(content, np.float32).reshape(-1, dim)


def _careful_entry(line: bytes, dim: int, place: str) -> list[bytes]:
    """Its word may have spaces. One that ends in a number is a line with too many of them."""
    word, *numbers = line.strip().rsplit(None, dim)
    entry = [word, b" ".join(numbers)]
    if not numbers or _ENDS_IN_A_NUMBER.search(word[-100:]) or _numbers([entry], dim) is None:
        name = word.split(None, 1)[0][:50].decode(errors="replace")
        raise Refused(f"{place}: the word {name!r} is not followed by {dim} finite numbers.")
    return entry


def _numbers(lines: list[list[bytes]], dim: int) -> np.ndarray | None:
    if not lines:
        return np.empty((0, dim), np.float32)
    try:
        numbers = np.loadtxt([line[1] for line in lines], np.float32, comments=None, ndmin=2)
    except (ValueError, IndexError):
        return None
    return numbers if numbers.shape == (len(lines), dim) and np.isfinite(numbers).all() else None
