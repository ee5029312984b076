"""From what a user names to its rows: where it is, and which format it has."""

import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.data.formats import JSON_SUFFIXES, UNREAD_SUFFIXES
from pretrain.data.labelled import conll, lines, records
from pretrain.data.labelled.example import Columns, Row
from pretrain.data.labelled.layout import SUFFIXES, Layout, Search
from pretrain.data.labelled.roles import find_roles
from pretrain.data.labelled.tables import Table
from pretrain.data.labelled.text_file import TextFile
from pretrain.data.labelled.values import shown, split_words
from pretrain.data.settings import Reading
from pretrain.data.tfds import PREFIX as TFDS
from pretrain.errors import UserError
from pretrain.files import refuse_pointer

# A pipe has no name to tell these by.
_OPENINGS = {
    ".gz": rb"\x1f\x8b",
    ".bz2": rb"BZh\d1AY&SY",
    ".xz": rb"\xfd7zXZ\x00",
    ".zst": rb"\x28\xb5\x2f\xfd",
    ".parquet": rb"PAR1\x15",
}


def name_of(source: Any) -> str:
    """For messages."""
    if not isinstance(source, str | os.PathLike):
        return "The data"
    return "stdin" if os.fspath(source) == "-" else os.fspath(source)


@contextmanager
def copy_of_stdin() -> Iterator[Path]:
    """A format is told by looking ahead, which a pipe does not allow. Errors name it stdin."""
    opening = sys.stdin.buffer.read(16)
    suffix = next((s for s, pattern in _OPENINGS.items() if re.match(pattern, opening)), "")
    with tempfile.NamedTemporaryFile(prefix="stdin-", suffix=suffix) as copy:
        copy.write(opening)
        shutil.copyfileobj(sys.stdin.buffer, copy)
        copy.flush()
        try:
            yield (path := Path(copy.name).resolve())
        except UserError as error:
            raise UserError(str(error).replace(str(path), "stdin")) from error


@dataclass(frozen=True)
class Sources:
    """Opens any source for a task. Rows of a table that are no examples count in `skipped`."""

    task: str
    columns: Columns
    labelled: bool
    skipped: Counter[str]

    def rows(self, source: Any) -> Iterator[Row]:
        if isinstance(source, str | os.PathLike):
            return self._named_rows(os.fspath(source))
        if not isinstance(source, Iterable):
            raise UserError(
                f"The data is a file's name or a list of examples, not {shown(source)}."
            )
        if isinstance(source, Mapping) or hasattr(source, "iterrows"):
            raise UserError("Give the examples as a list with one dict for each, not as columns.")
        return records.python_rows(source, self.task, self.labelled, self._uses_class_names)

    @property
    def _uses_class_names(self) -> bool:
        """A choice's index and a rating are needed as numbers."""
        return self.labelled and self.task not in ("choose", "regress")

    def _named_rows(self, name: str) -> Iterator[Row]:
        if name.startswith(TFDS):
            yield from records.tfds_rows(name, self._uses_class_names)
        elif name == "-":
            with copy_of_stdin() as copy:
                yield from self._file_rows(TextFile(copy, "stdin", self.columns.encoding))
        elif pair := _as_pair(name):
            yield from lines.aligned_rows(*map(self._file, pair))
        elif not (self.labelled or _may_exist(name)):
            raise UserError(
                f"{shown(name)} does not exist, and --data names a file. Pipe a text to --data -, "
                "or in Python pass a list."
            )
        else:
            yield from self._file_rows(self._file(name))

    def _file(self, name: str) -> TextFile:
        from pretrain.data.sources import find_source

        if not _may_exist(name):
            raise UserError(f"{name} does not exist.")
        if "://" not in name and Path(name).expanduser().is_dir():
            raise UserError(f"{name} is a folder. Name the file in it that holds the examples.")
        path, *others = find_source(name, Reading()).files
        if others:
            raise UserError(f"{name} holds several files. Name the one that holds the examples.")
        refuse_pointer(path)
        return TextFile(path, name, self.columns.encoding)

    def _file_rows(self, file: TextFile) -> Iterator[Row]:
        """A suffix that names a format is believed. Any other file is told by its first lines."""
        is_table, is_json = file.suffix in SUFFIXES, file.suffix in JSON_SUFFIXES
        if file.suffix == ".parquet":
            return records.parquet_rows(file.path, file.name, self._uses_class_names)
        if file.suffix in UNREAD_SUFFIXES and not is_table:
            raise UserError(
                f"{file.name}: {file.suffix} files are not read. Save it as CSV, JSONL or Parquet."
            )
        if not file.head:
            if not all(map(str.isspace, file.blocks())):
                raise UserError(f"{file.name} begins with thousands of blank lines. Remove them.")
            return iter(()) if self.labelled or is_table or is_json else lines.plain_rows(file)
        if is_json or (not is_table and records.JSON_OPENING.match(file.opening)):
            return records.json_rows(file)
        if not is_table and lines.is_fasttext(file):
            return lines.fasttext_rows(file, self.labelled)
        return self._rows_in_columns(file, is_table)

    def _rows_in_columns(self, file: TextFile, is_table: bool) -> Iterator[Row]:
        """Those of a table or of CoNLL, or else of plain text where that will do."""
        task, columns, labelled = self.task, self.columns, self.labelled
        search = Search(file, task, columns, labelled)
        layout = None if file.suffix in conll.SUFFIXES else search.layout()
        may_be_text = not (labelled or is_table or task in ("qa", "choose"))
        may_be_conll = task == "tag" and file.suffix != ".csv"
        may_be_conll = may_be_conll and not _lists_sentences(search, layout)
        if may_be_conll and (labelled or conll.is_conll(file)):
            return conll.conll_rows(file, columns, labelled)
        if may_be_text and not search.is_table(layout):
            return lines.plain_rows(file)
        if layout is None:
            raise search.failure()
        try:
            roles = find_roles(task, layout.names, columns, labelled)
        except UserError as error:
            raise UserError(f"{file.name}: {error}") from error
        numbers = [roles.label if task == "regress" else None, roles.weight]
        table = Table(file, layout, keeps_places=not labelled)
        return table.rows(list(filter(None, numbers)), self.skipped)


def _lists_sentences(search: Search, layout: Layout | None) -> bool:
    """Whether a table has a sentence in each row, where CoNLL would have a word."""
    if layout is None or not search.is_regular(layout):
        return False
    rows = [line for number, line in search.file.head if number >= layout.first_line]
    long = sum(" " in row.strip() or len(split_words(row)) > len(layout.names) + 4 for row in rows)
    return layout.delimiter != "\t" or long > len(rows) / 4


def _may_exist(name: str) -> bool:
    # Unlike `Path`, this takes a name that is too long to be a file's.
    return "://" in name or os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


def _as_pair(name: str) -> tuple[str, str] | None:
    """The two files of `A,B`. A comma can also be part of a name."""
    if "://" not in name and _may_exist(name):
        return None
    splits = [(name[:at], name[at + 1 :]) for at, sign in enumerate(name) if sign == ","]
    # Where one of two local files is missing, the message is to name that one.
    tests = (all,) if "://" in name else (all, any)
    return next((pair for test in tests for pair in splits if test(map(_may_exist, pair))), None)
