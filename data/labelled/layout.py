"""Where a table's header is, and what separates its cells."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pretrain.data.labelled.example import Columns
from pretrain.data.labelled.roles import MissingColumn, count_known, find_roles
from pretrain.data.labelled.text_file import TITLE_LINES, TextFile
from pretrain.data.labelled.values import NUMBER
from pretrain.data.text import LONGEST_RECORD
from pretrain.errors import UserError

SUFFIXES = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|"}
"""The delimiters that are tried, in order."""
# Published files that have no header row, by the form of their lines.
_HEADERLESS = {
    ("origin", "label", "cola_mark", "sentence"): r"[\w-]{2,6}\t[01]\t[*?]{0,3}\t[^\t]+",
    ("kinds", "prompt", *(f"ending{n}" for n in range(4)), "label"): (
        r"[a-z]{0,3}(\t[^\t]*){5}\t[0-3]"
    ),
}
_HEADER_LINES = 10  # A spreadsheet's names can have line breaks in them.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    delimiter: str
    top: int
    """The line on which the table begins, under any title."""
    first_line: int
    """The first line after any header."""
    pads_cells: bool = False
    """Whether a space follows each delimiter."""
    quotes_header: bool = False
    is_lone: bool = False
    """Whether there is one column and no other, so that a delimiter is a part of its text."""

    def reader(self, lines: Iterable[str], *, quoted: bool, strict: bool) -> Any:
        quoting, pads = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, self.pads_cells
        return _reader(lines, self.delimiter, quoting=quoting, skipinitialspace=pads, strict=strict)

    def fits(self, cells: Sequence[str]) -> bool:
        width = len(self.names)
        return len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip())


@dataclass(frozen=True)
class Search:
    """Looks for the columns that a task needs among the opening lines of a file."""

    file: TextFile
    task: str
    columns: Columns
    labelled: bool

    def layout(self) -> Layout | None:
        """The header is the first row that holds the wanted columns. None if there is none."""
        if self.columns.header:
            return self._as_named()
        headers = self._headers()
        if (first := next(headers, None)) is None:
            return self._as_published()
        if self._known(first) > 1:
            return first
        # A title can be a word such as "Review".
        wider = (row for row in headers if len(row.names) > len(first.names))
        return next((row for row in wider if self._known(row) > 1 and self.is_regular(row)), first)

    def is_table(self, layout: Layout | None) -> bool:
        """Whether a file that might be plain text is a table, even one with the wrong columns."""
        row, is_named = layout or self._likeliest(), bool(self.columns.text_column)
        is_at_top = row.top == self.file.head[0][0]
        if self.columns.header or len(row.names) < 2:
            return bool(self.columns.header or (layout and is_named and is_at_top))
        # One known word near the end of some texts does not make all those above it a title.
        above = sum(number < row.top for number, _ in self.file.head)
        below = sum(number >= row.first_line for number, _ in self.file.head)
        if above > below and self._known(row) < 2:
            return False
        return self.is_regular(row) or (is_at_top and self._known(row) > 1 and not row.pads_cells)

    def is_regular(self, layout: Layout) -> bool:
        """Whether it has several columns, one with a known name, and most rows have their cells."""
        # Prose has commas too, and a word between two of them may be a column's name.
        if len(layout.names) < 2 or self._known(layout) < 1 + layout.pads_cells:
            return False

        def most_fit(quoted: bool) -> bool:
            lines = (line for number, line in self.file.head if number >= layout.top)
            fits = list(map(layout.fits, layout.reader(lines, quoted=quoted, strict=False)))
            return sum(fits) > max(layout.first_line > layout.top, len(fits) * 0.75)

        return most_fit(quoted=True) or (layout.delimiter == "\t" and most_fit(quoted=False))

    def failure(self) -> UserError:
        """What is wrong with the row that looks most like a header."""
        row = self._likeliest()
        fault = self._fault(row) or MissingColumn("this is not a header row.")
        advice = " If the file has no header row, name its columns with --header."
        advice *= isinstance(fault, MissingColumn)
        return UserError(f"{self.file.at(row.top)}: {fault}{advice}")

    @property
    def _delimiters(self) -> str:
        return SUFFIXES.get(self.file.suffix, SUFFIXES[".tsv"])

    def _readings(self, delimiters: str) -> Iterator[list[Layout]]:
        """For each of the opening lines, the table that it would head with each delimiter."""
        head = self.file.head
        for index in range(min(len(head), TITLE_LINES)):
            yield [_headed_by(head[index : index + _HEADER_LINES], each) for each in delimiters]

    def _headers(self) -> Iterator[Layout]:
        widest = 1
        for rows in self._readings(self._delimiters):
            for row in sorted(rows, key=lambda row: -len(row.names)):
                # One known word under rows that are just as wide is a cell, not a header.
                stands_out = len(row.names) > widest or widest == 1 or self._known(row) > 1
                if stands_out and self._fault(row) is None:
                    yield row
            widest = max(widest, *(sum(map(bool, row.names)) for row in rows))

    def _likeliest(self) -> Layout:
        rows = list(itertools.chain.from_iterable(self._readings(self._delimiters)))
        # Without a known name, it is the first row that has the commonest number of cells.
        widths = Counter(len(row.names) for row in rows if len(row.names) > 1)
        firsts = {len(row.names): row.top for row in reversed(rows)}

        def likeness(row: Layout) -> tuple[int, int]:
            known, width = self._known(row), len(row.names)
            return known if known > 1 or firsts[width] == row.top else 0, widths[width]

        return max(rows, key=likeness)

    def _as_named(self) -> Layout:
        """The columns of --header, which replaces a header that the file has."""
        names, head = self.columns.header, self.file.head

        def fitting(delimiter: str) -> list[tuple[str, ...]]:
            rows = (_cells(line, delimiter) for _, line in head)
            return [cells for cells in rows if len(cells) == len(names)]

        delimiter = max(self._delimiters, key=lambda delimiter: len(fitting(delimiter)))
        own = next((r for (r,) in self._readings(delimiter) if len(r.names) >= len(names)), None)
        if own and sum(line.count('"') for number, line in head if number < own.top) % 2:
            own = None  # It is inside a quoted cell.
        if own and len(own.names) == len(names) and self._is_header(own, fitting(delimiter)[1:]):
            log.info("%s: taking this as a header, which --header replaces", self.file.at(own.top))
            return replace(own, names=names, pads_cells=False)
        return Layout(names, delimiter, head[0][0], head[0][0], is_lone=len(names) == 1)

    def _is_header(self, row: Layout, below: list[tuple[str, ...]]) -> bool:
        """Whether it has known names, or has only words where the rows below have numbers."""
        if any(map(NUMBER.fullmatch, row.names)):
            return False
        return self._known(row) > 1 or any(
            len(cells) > 1 and len(name) > 3 and all(map(NUMBER.fullmatch, cells))
            for name, cells in zip(row.names, zip(*below, strict=True), strict=False)
        )

    def _as_published(self) -> Layout | None:
        """Most lines are enough to tell, so that one with a fault gets its own message."""
        head = self.file.head
        for (names, pattern), delimiter in itertools.product(_HEADERLESS.items(), "\t,;"):
            rows = ["\t".join(_cells(line, delimiter)) for _, line in head]
            if sum(bool(re.fullmatch(pattern, row)) for row in rows) > len(rows) / 2:
                # A short line is a title, unless a quoted cell goes on from it.
                top = next(
                    number
                    for number, line in head
                    if len(_cells(line, delimiter)) > 2 or line.count('"') % 2
                )
                return Layout(names, delimiter, top, top)
        return None

    def _known(self, row: Layout) -> int:
        return count_known(self.task, row.names, self.columns)

    def _fault(self, row: Layout) -> UserError | None:
        try:
            find_roles(self.task, row.names, self.columns, self.labelled)
        except UserError as error:
            return error
        return None


def _headed_by(lines: list[tuple[int, str]], delimiter: str) -> Layout:
    """The table whose header is the record with which `lines` begin."""
    top, line = lines[0]
    reader = _reader((f"{text}\n" for _, text in lines), delimiter, strict=True)
    try:
        names, last = _trimmed(next(reader)), lines[reader.line_num - 1][0]
    except csv.Error:
        names, last = _cells(line, delimiter), top
    pads = line.count(f"{delimiter} ") >= len(names) - 1 > 0
    is_lone = len(names) == 1 and delimiter not in line
    return Layout(names, delimiter, top, last + 1, pads, line.startswith('"'), is_lone)


def _reader(lines: Iterable[str], delimiter: str, **options: Any) -> Any:
    csv.field_size_limit(LONGEST_RECORD)
    return csv.reader(lines, delimiter=delimiter, **{"skipinitialspace": True, **options})


def _cells(line: str, delimiter: str) -> tuple[str, ...]:
    return _trimmed(next(_reader([line], delimiter)))


def _trimmed(cells: list[str]) -> tuple[str, ...]:
    """Without the empty ones at the end."""
    while cells and not cells[-1].strip():
        cells.pop()
    return tuple(cell.strip() for cell in cells)
