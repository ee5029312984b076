"""The rows of a CSV or TSV file whose layout is known."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pretrain.data.fields import plain
from pretrain.data.labelled.example import Row
from pretrain.data.labelled.layout import Layout
from pretrain.data.labelled.limits import LONGEST_QUOTED
from pretrain.data.labelled.roles import ID_NAMES
from pretrain.data.labelled.text_file import TextFile
from pretrain.data.labelled.values import MAYBE_THOUSANDS, NUMBER, WITH_COMMA, shown
from pretrain.errors import UserError

_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_TOTAL = re.compile(r"\s*((grand |sub-?)?totals?|sum|count|[合总小]计)\s*[:：]?\s*", re.IGNORECASE)
_QUOTE_ADVICE = 'Inside quotes, write a quote as "".'


@dataclass(frozen=True)
class Table:
    file: TextFile
    layout: Layout
    keeps_places: bool
    """Whether results are matched with rows by their order, so that only the last can be totals."""

    def rows(self, numbers: Sequence[str], skipped: Counter[str]) -> Iterator[Row]:
        """`numbers` are the columns in which a comma may be the decimal mark."""
        file, layout, names = self.file, self.layout, self.layout.names
        file.note_title(layout.top)
        with_commas = [name for name in numbers if self._has_decimal_commas(names.index(name))]
        for number, cells in self._records(self._is_quoted):
            if layout.is_lone and cells:
                cells = [layout.delimiter.join(cells)]
            elif not any(map(str.strip, cells)):
                continue
            if not layout.fits(cells):
                raise UserError(
                    f"{file.at(number)}: there are {len(cells)} cells for the {len(names)} columns "
                    f"{', '.join(names)}. A text with {layout.delimiter!r} or a line break in it "
                    "must be in double quotes."
                )
            if len(names) > 1 and (reason := self._why_no_example(cells, number)):
                skipped[reason] += 1
                continue
            fields = dict(zip(names, cells, strict=False))
            for column in with_commas:
                if "." in fields[column]:
                    raise UserError(
                        f"{file.at(number)}: {shown(fields[column])} has a point, where other rows "
                        "have a decimal comma. Write all the numbers one way."
                    )
                fields[column] = fields[column].replace(",", ".")
            yield Row(file.at(number), fields)

    def _records(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """The cells of each record, and the line on which it begins."""
        first = start = self.layout.first_line

        def lines() -> Iterator[str]:
            size = 0
            for number, line in self.file.lines(first):
                size = 0 if number == start else size + len(line) + 1
                if size > LONGEST_QUOTED:
                    raise UserError(
                        f"{self.file.at(start)}: a quote here is not closed within "
                        f"{LONGEST_QUOTED:,} characters. {_QUOTE_ADVICE}"
                    )
                yield f"{line}\n"

        reader = self.layout.reader(lines(), quoted=quoted, strict=True)
        try:
            for cells in reader:
                yield start, cells
                start = first + reader.line_num
        except csv.Error as error:
            raise UserError(
                f"{self.file.at(start)}: a quote here is not closed at the end of a cell "
                f"({error}). {_QUOTE_ADVICE}"
            ) from error

    # Rows that are no examples.

    def _why_no_example(self, cells: list[str], line: int) -> str | None:
        header = self._header
        if len(cells[0]) < self._longest_name and plain(cells[0]) in header:
            if (found := list(map(plain, cells[: len(header)]))) == header:
                return "repeated header"
            if sorted(found) == sorted(header):
                raise UserError(
                    f"{self.file.at(line)}: this header has the columns in another order than the "
                    "first. Give each table a file of its own."
                )
        # "total" can be a text too, but then its numbers are like those of other rows.
        if not _may_be_total(cells) or (self.keeps_places and line < self._last_line):
            return None
        if any(
            number < least or number > most
            for number, (least, most) in zip(map(_number, cells), self._ranges, strict=False)
        ):
            return "row of totals"
        return None

    @cached_property
    def _header(self) -> list[str]:
        return list(map(plain, self.layout.names))

    @cached_property
    def _longest_name(self) -> int:
        """With room for spaces and a byte-order mark."""
        return max(map(len, self.layout.names)) + 9

    def _ordinary(self) -> Iterator[tuple[int, list[str]]]:
        for line, cells in self._records(self._is_quoted):
            if self.layout.fits(cells) and any(map(str.strip, cells)) and not _may_be_total(cells):
                yield line, cells

    @cached_property
    def _last_line(self) -> int:
        return max((line for line, _ in self._ordinary()), default=0)

    @cached_property
    def _ranges(self) -> list[tuple[float, float]]:
        """The least and the greatest number in each column. An id can be any number."""
        ranges = [
            (-math.inf, math.inf) if name in ("", *ID_NAMES) else (math.inf, -math.inf)
            for name in self._header
        ]
        for _, cells in self._ordinary():
            # A NaN that comes second is passed over.
            ranges = [
                (min(least, number), max(most, number))
                for (least, most), number in zip(ranges, map(_number, cells), strict=False)
            ]
        return ranges

    # How the cells are written.

    @cached_property
    def _is_quoted(self) -> bool:
        """Whether quotes are syntax. In a TSV file they are text, as in GLUE, or a spreadsheet's.

        The whole file decides: one stray quote read as syntax would swallow the rows after it.
        """
        layout, has_stray, has_need = self.layout, False, self.layout.quotes_header
        if layout.delimiter != "\t":
            return True
        for number, line in self.file.lines(layout.first_line):
            cells = line.split("\t")
            if not layout.fits(cells) and line.strip():
                # Only quotes can explain a line that is not a whole row.
                return self._faults(quoted=True) < self._faults(quoted=False)
            if '"' in line and not has_stray:
                quoted = [cell for cell in cells if '"' in cell]
                has_stray = not all(map(_QUOTED_CELL.fullmatch, quoted))
                is_all_quoted = number == layout.first_line and len(quoted) == len(layout.names)
                has_need |= is_all_quoted or any(re.search('[",]', cell[1:-1]) for cell in quoted)
        if has_stray and layout.quotes_header:
            return not self._faults(quoted=True)
        return has_need and not has_stray

    def _faults(self, quoted: bool) -> float:
        rows = (cells for _, cells in self._records(quoted) if any(map(str.strip, cells)))
        try:
            return sum(not self.layout.fits(cells) for cells in rows)
        except UserError:
            return math.inf

    def _has_decimal_commas(self, column: int) -> bool:
        """`4,750` has a decimal comma if `2,5` is near it, or if semicolons separate the cells."""
        rows = itertools.islice(self._records(self._is_quoted), 10_000)
        written = [cells[column].strip() for _, cells in rows if len(cells) > column]
        with_comma = list(filter(WITH_COMMA.fullmatch, written))
        if self.layout.delimiter == ";" and not any("." in number for number in written):
            return bool(with_comma)
        return not all(map(MAYBE_THOUSANDS.fullmatch, with_comma))


def _may_be_total(cells: list[str]) -> bool:
    """Whether it is a word such as "Total", and then nothing but numbers."""
    filled = filter(str.strip, cells)
    return bool(_TOTAL.fullmatch(next(filled, ""))) and not any(
        math.isnan(_number(cell)) for cell in filled
    )


def _number(cell: str) -> float:
    written = cell.strip().replace(",", ".")
    return float(written) if NUMBER.fullmatch(written) else math.nan
