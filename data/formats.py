"""Which format a file has, and the documents in it."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from pretrain.data import records, text
from pretrain.data.cutting import LONGEST_PART, split_documents
from pretrain.data.settings import Reading
from pretrain.errors import UserError
from pretrain.files import Location, is_remote, refuse_pointer

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
RECORD_SUFFIXES = JSON_SUFFIXES | {".parquet"}
TABLE_SUFFIXES = {".csv", ".tsv"}
# Some of these would decode, and their markup would then be learnt as if it were text.
UNREAD_SUFFIXES = {
    ".xls", ".xlsx", ".xlsm", ".ods", ".numbers", ".ppt", ".pptx", ".odp",
    ".doc", ".docx", ".odt", ".pages", ".pdf", ".epub", ".mobi", ".azw3", ".djvu", ".chm",
    ".zip", ".tar", ".tgz", ".7z", ".rar", ".dmg", ".iso", ".lnk",
    ".arrow", ".feather", ".h5", ".db", ".sqlite", ".sqlite3",
    ".png", ".jpg", ".jpeg", ".gif", ".webp", ".ico", ".bmp", ".tif", ".tiff", ".heic", ".psd",
    ".mp3", ".m4a", ".wav", ".flac", ".ogg", ".mp4", ".mov", ".avi", ".mkv", ".webm",
    ".ttf", ".otf", ".woff", ".woff2", ".pyc", ".so", ".o", ".exe", ".dll",
    ".bin", ".npy", ".npz", ".pkl", ".pickle", ".pt", ".pth", ".safetensors", ".model",
}  # fmt: skip
HEAD_CHARACTERS = text.BLOCK_BYTES // 4
RECORD_OPENING = re.compile(r'\s*\{"')
# A list, or a record that goes on below its first line.
WHOLE_JSON_OPENING = re.compile(r"\s*(\[|\{[ \t]*\n)")
# Files that were joined keep their byte-order marks.
WIKI_OPENING = re.compile(r"[\s\ufeff]*<doc id=")

log = logging.getLogger(__name__)


def format_suffix(path: Location) -> str:
    """The suffix that tells a file's format: `.jsonl` for `part.JSONL.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in text.DECOMPRESSORS else name.suffix


def read_documents(path: Location, reading: Reading, longest: int = LONGEST_PART) -> Iterator[str]:
    """A file's documents. Plain text is cut at `longest` characters.

    Records stay whole, and one that has no text gives an empty document.
    """
    suffix = format_suffix(path)
    if suffix in UNREAD_SUFFIXES:
        raise UserError(
            f"{path}: {suffix} files are not read. Give plain text, JSONL, Parquet or CSV."
        )
    if not is_remote(path):  # There it would take a request for each file.
        refuse_pointer(path)
    if suffix == ".parquet":
        return records.parquet_documents(path, reading.text_column)
    if suffix in TABLE_SUFFIXES:
        return _table_documents(path, reading)
    rest = text.read_blocks(path, reading.encoding)
    head = ""
    while len(head) < HEAD_CHARACTERS and (block := next(rest, "")):
        head += block
    blocks = itertools.chain([head], rest)
    if suffix in JSON_SUFFIXES and WHOLE_JSON_OPENING.match(head):
        return records.json_documents(blocks, path, reading.text_column)
    # WikiExtractor's files have no suffix, in either of its two forms.
    if suffix in JSON_SUFFIXES or (not suffix and RECORD_OPENING.match(head)):
        return records.json_line_documents(blocks, path, reading.text_column)
    if WIKI_OPENING.match(head):
        return _wiki_documents(blocks, path)
    if not head.strip() and len(head) < HEAD_CHARACTERS:
        return iter(())
    if RECORD_OPENING.match(head):
        _warn_of_records(path.parent, suffix)
    return split_documents(blocks, reading.documents, longest)


@cache  # A file is read several times, and a folder may have thousands like it.
def _warn_of_records(folder: Location, suffix: str) -> None:
    log.warning(
        f"A {suffix} file in {folder} begins like JSON, and is read as plain text, braces and all."
        " If it holds records, name it .jsonl."
    )


def _table_documents(path: Location, reading: Reading) -> Iterator[str]:
    # The readers of labelled files import this module.
    from pretrain.data.labelled import TextColumn, read_texts

    column = TextColumn(text_column=reading.text_column, encoding=reading.encoding)
    try:
        yield from (row.text if row.text.strip() else "" for row in read_texts(path, column))
    except UserError as error:
        # The commands that read raw text have no --header.
        message, found = re.subn(r"[^.]*--header\b.*", "", str(error))
        if not found:
            raise
        raise UserError(
            f"{message} Name the one that holds the text with --text-column. A file that has no"
            " header row, and a text on each line, is read if it is named .txt."
        ) from error


def _wiki_documents(blocks: Iterable[str], path: Location) -> Iterator[str]:
    body: list[str] = []
    opened = size = 0
    for number, line in text.numbered_lines(blocks, path):
        if WIKI_OPENING.match(line):
            if opened:
                break
            body, opened, size = [], number, 0
        elif not opened:
            if line.removeprefix("\ufeff").strip():
                raise UserError(f"{path}, line {number}: there is text outside any <doc>.")
        elif line.rstrip() == "</doc>":
            opened = 0
            yield "\n".join(body).strip()
        else:
            body.append(line)
            size += len(line) + 1
            text.check_record_size(size, path, opened)
    if opened:
        raise UserError(f"{path}, line {opened}: this <doc> has no </doc>. Is the file cut short?")
