"""The text of a file, in pieces of bounded size however large the file or its lines."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO

from pretrain.errors import UserError
from pretrain.files import Location, open_binary

BLOCK_BYTES = 2**20
LONGEST_RECORD = 100_000_000


def _open_zstandard(file: BinaryIO) -> Any:
    import pyarrow as pa

    return pa.input_stream(pa.PythonFile(file, "r"), compression="zstd")


DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
    ".zstd": _open_zstandard,
}


def read_blocks(path: Location, encoding: str, flag: str | None = "--encoding") -> Iterator[str]:
    """A file's text without its byte-order mark. Every line, the last too, ends in a plain LF.

    `flag` is the one that sets `encoding`, or None where the format does.
    """
    try:
        b"\0".decode(encoding, "ignore")
    except LookupError as error:
        raise UserError(f"{flag} {encoding} is not a known text encoding.") from error
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, last = 1, ""
    for raw in _read_bytes(path):
        try:
            block = decoder.decode(raw, final=not raw)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            raise _wrong_encoding(f"{path}, line {line}", encoding, flag) from error
        if not last:
            block = block.removeprefix("\ufeff")
            # Both UTF-16 and binary data can pass for UTF-8 or Latin-1, but are full of NULs.
            if block.count("\0") > 1 + len(block) // 10 or _has_other_mark(raw, encoding):
                raise _wrong_encoding(str(path), encoding, flag)
        if block:
            line, last = line + block.count("\n"), block[-1]
            yield block
    if last not in ("", "\n"):
        yield "\n"


def _has_other_mark(start: bytes, encoding: str) -> bool:
    """Any bytes decode as Latin-1, even those of a file that says it is something else."""
    return any(
        start.startswith(mark) and mark.decode(encoding, "ignore").strip("\ufeff")
        for mark in (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    )


def _read_bytes(path: Location) -> Iterator[bytes]:
    """The decompressed content, then one empty block."""
    with open_plain(path) as file:
        while raw := file.read(BLOCK_BYTES):
            yield raw
    yield b""


@contextmanager
def open_plain(path: Location) -> Iterator[Any]:
    """A file's bytes, decompressed if its name says so."""
    decompress = DECOMPRESSORS.get(path.suffix.lower(), nullcontext)
    try:
        with open_binary(path) as stored, decompress(stored) as file:
            yield file
    except FileNotFoundError as error:
        raise UserError(f"Cannot read {path}: No such file or directory.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _wrong_encoding(place: str, encoding: str, flag: str | None) -> UserError:
    advice = f"name its encoding with {flag}, such as gb18030, latin-1 or utf-16"
    return UserError(
        f"{place}: this is not {encoding} text. If it is text, "
        f"{advice if flag else f'save it as {encoding}'}."
    )


def numbered_lines(blocks: Iterable[str], path: Location) -> Iterator[tuple[int, str]]:
    """Whole lines without their ends, counted from 1."""
    number, pending = 1, ""
    for block in blocks:
        first, *others = block.split("\n")
        pending += first
        check_record_size(len(pending), path, number)
        if others:
            yield from enumerate([pending, *others[:-1]], number)
            number, pending = number + len(others), others[-1]


def check_record_size(characters: int, path: Location, line: int) -> None:
    if characters > LONGEST_RECORD:
        raise too_long(f"{path}, line {line}")


def too_long(place: str) -> UserError:
    return UserError(f"{place}: a record is over {LONGEST_RECORD:,} characters.")
