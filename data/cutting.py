"""Cuts plain text into documents of bounded length."""

import re
from collections.abc import Callable, Iterable, Iterator

import xxhash

LONGEST_PART = 32_768

# Where to cut a long text, best first: after a line, after a sentence, before a word.
BREAKS = [re.compile(pattern) for pattern in ("\n", "[.!?](?= )|[。！？]", "[^ ](?= )")]


def split_documents(blocks: Iterable[str], unit: str, longest: int) -> Iterator[str]:
    """Plain text as files, paragraphs or lines, cut into parts of at most `longest` characters."""
    if unit == "file":
        return _split(blocks, lambda text: [text], longest)
    separator = re.compile({"paragraph": r"\n\s*\n", "line": "\n"}[unit])
    parts = _split(blocks, separator.split, longest)
    return (part.strip("\n") for part in parts if not part.isspace())


def _split(blocks: Iterable[str], split: Callable[[str], list[str]], longest: int) -> Iterator[str]:
    pending = ""
    for block in blocks:
        *parts, pending = (part for text in split(pending + block) for part in _cut(text, longest))
        yield from filter(None, parts)
    if pending:
        yield pending


def _cut(text: str, longest: int) -> Iterator[str]:
    start = 0
    while len(text) - start > longest:
        window = text[start : start + longest]
        length = _best_break(window)
        yield window[:length]
        start += length
    yield text[start:]


def _best_break(window: str) -> int:
    """The break whose preceding text has the highest hash.

    It depends on content rather than on offsets, so the cuts in two copies of a passage soon fall
    in step, and the held-out split sees the same parts in both.
    """
    for pattern in BREAKS:
        if ends := [match.end() for match in pattern.finditer(window, len(window) // 4)]:
            hashes = [xxhash.xxh3_64_intdigest(window[end - 32 : end].encode()) for end in ends]
            return max(zip(hashes, ends, strict=True))[1]
    return len(window)
