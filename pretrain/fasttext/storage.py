"""Files as bytes: text in blocks of whole lines, and writing that a crash cannot spoil."""

import codecs
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from pretrain.data.text import LONGEST_RECORD, open_plain
from pretrain.fasttext.errors import Refused, WrongArgument, refusing
from pretrain.files import Location, PathLike, full_path, refuse_pointer, replacing_file

BLOCK_BYTES = 2**18
STDIN = "-"
_MARKS = [codecs.BOM_UTF8, "\ufeff".encode("gb18030")]
_BLANK_LINES = re.compile(rb"\n\s*\n")
_NOT_TEXT = {
    codecs.BOM_UTF16_LE: "UTF-16 text. Save it as UTF-8",
    codecs.BOM_UTF16_BE: "UTF-16 text. Save it as UTF-8",
    b"\x1f\x8b": "compressed. Unpack it, or end its name with .gz",
    b"BZh91AY&SY": "compressed. Unpack it, or end its name with .bz2",
    b"\xfd7zXZ": "compressed. Unpack it, or end its name with .xz",
    b"\x28\xb5\x2f\xfd": "compressed. Unpack it, or end its name with .zst",
    b"PK\x03\x04": "a zip archive. Unpack it",
    b"\xba\x16\x4f\x2f": "a fastText model, where text is needed",
}


def read_lines(path: PathLike, block: int = BLOCK_BYTES, whole: bool = True) -> Iterator[bytes]:
    """Blocks that end in a line feed. Unless lines must be `whole`, long ones are cut at spaces."""
    pending: list[bytes] = []
    size, open_line = 0, False
    for raw in _read_text(path, block):
        open_line = not raw.endswith(b"\n")
        end = raw.rfind(b"\n") + 1 or (0 if whole else raw.rfind(b" ") + 1)
        if end:
            yield _without_marks(b"".join([*pending, raw[:end]]))
            pending, size = [], 0
        pending.append(raw[end:])
        if (size := size + len(raw) - end) > LONGEST_RECORD:
            raise Refused(f"{path} has a line of over {LONGEST_RECORD:,} bytes.")
    if open_line:
        yield _without_marks(b"".join([*pending, b"\n"]))


def filled_lines(path: PathLike, whole: bool) -> Iterator[bytes]:
    """The same without blank lines, each of which would count as an example and a `</s>`."""
    last = b"\n"
    for block in read_lines(path, whole=whole):
        if filled := _BLANK_LINES.sub(b"\n", last + block)[1:]:
            last = filled[-1:]
            yield filled


def _without_marks(text: bytes) -> bytes:
    """Files that were joined have a byte-order mark at the start of each."""
    for mark in _MARKS:
        if mark[0] in text:  # One byte is found far sooner than several.
            text = text.removeprefix(mark).replace(b"\n" + mark, b"\n")
    return text


def _read_text(path: PathLike, block: int) -> Iterator[bytes]:
    with refusing(), _open(path) as file:
        # Whoever is typing, or at the other end of a pipe, waits for the answer to a line.
        read = file.read1 if path == STDIN else file.read
        raw = read(BLOCK_BYTES)
        for mark, what in _NOT_TEXT.items():
            if raw.startswith(mark):
                raise Refused(f"{path} is {what}.")
        # NUL separates words, so UTF-16 without a mark would pass for text. In Chinese or
        # Russian, only its spaces and line ends have one.
        if raw.count(b"\0") > 2 + len(raw) // 50:
            raise Refused(f"{path} is full of NUL bytes, as UTF-16 is. Give it as UTF-8 text.")
        returns_end_lines = b"\n" not in raw and b"\r" in raw[:-1]
        while raw:
            raw = raw.replace(b"\r", b"\n") if returns_end_lines else raw
            yield from (raw[start : start + block] for start in range(0, len(raw), block))
            raw = read(BLOCK_BYTES)


def _open(path: PathLike) -> AbstractContextManager[Any]:
    if path == STDIN:
        return nullcontext(sys.stdin.buffer)
    refuse_pointer(source := _source(path))
    return open_plain(source)


def _source(path: PathLike) -> Location:
    """Not resolved: a link's own name tells the compression, and /dev/fd/63 leads nowhere."""
    return full_path(path) if "://" in os.fspath(path) else Path(path).expanduser()


@refusing()
def check_rereadable(path: str) -> None:
    file = _source(path)
    if not path or path == STDIN or (file.exists() and not file.is_file()):
        raise Refused(f"{path!r} is read more than once, so it must be a file.")


@refusing()
def check_writable(path: PathLike, size: int = 0) -> Location:
    """`size` is the least that the file will have, in bytes."""
    target = full_path(path)
    if target.exists() and not target.is_file():
        raise Refused(f"Cannot write {path}: it is there already, and is not a file.")
    folder = target.parent
    if isinstance(folder, Path) and not (os.access(folder, os.W_OK) and folder.is_dir()):
        raise Refused(f"Cannot write {path}: its folder is missing or read-only.")
    disk = shutil.disk_usage(folder if isinstance(folder, Path) else tempfile.gettempdir())
    if disk.total and size > disk.free:  # Some mounts report no size at all.
        raise Refused(
            f"Cannot write {path}: it takes {size / 1e9:,.1f} GB, and the disk has"
            f" {disk.free / 1e9:,.1f} free. It takes less with a lower dim or bucket."
        )
    return target


@contextmanager
def replacing(path: PathLike, size: int = 0) -> Iterator[IO[bytes]]:
    try:
        with refusing(), replacing_file(check_writable(path, size)) as file:
            yield file
    except OSError as error:
        raise Refused(f"Cannot write {path}: {error.strerror or error}") from error


def as_bytes(text: str | bytes) -> bytes:
    """Words that came out with `on_unicode_error="surrogateescape"` go back in as they were."""
    if isinstance(text, bytes):
        return text
    if not isinstance(text, str):
        raise WrongArgument(f"A text or a word must be a string, not {text!r:.50}.")
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeError:
        return text.encode("utf-8", "surrogatepass")


def as_lines(texts: Iterable[str | bytes]) -> bytes:
    """One line for each text. A line break inside one is a space."""
    return b"".join([as_bytes(text).replace(b"\n", b" ") + b"\n" for text in texts])
