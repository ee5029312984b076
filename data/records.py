"""The text in records: those of JSON and Parquet files, and any others that come as dicts."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from pretrain.data import text
from pretrain.data.fields import text_field
from pretrain.errors import UserError
from pretrain.files import Location, open_binary

# Python writes a missing value of pandas as NaN.
DECODER = json.JSONDecoder(parse_constant=lambda _: None)
PARQUET_OPENING = b"PAR1"
BATCH_ROWS, BATCH_BYTES = 256, 2**22
BYTES_PER_CHARACTER = 4  # At most, in UTF-8.


def record_text(record: object, column: str, place: str) -> str:
    """The text of a record, which is empty if that is null or blank."""
    if not isinstance(record, dict):
        raise UserError(f"{place}: expected a record with fields, not a {type(record).__name__}.")
    value = record[column if column in record else text_field(record, column, place)]
    if not isinstance(value, str | bytes | None):
        raise UserError(f"{place}: {column!r} holds a {type(value).__name__}, not text.")
    try:
        if isinstance(value, bytes):
            value = value.decode()
        elif value and not value.isascii():
            value.encode()  # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    except UnicodeError as error:
        raise UserError(f"{place}: {column!r} is not valid Unicode: {error}.") from error
    if not value or value.isspace():
        return ""
    if len(value) > text.LONGEST_RECORD:
        raise text.too_long(place)
    return value


def json_line_documents(blocks: Iterable[str], path: Location, column: str) -> Iterator[str]:
    name = str(path)
    for number, line in text.numbered_lines(blocks, path):
        # Files that were joined keep their byte-order marks.
        if (line := line.removeprefix("\ufeff")) and not line.isspace():
            yield record_text(_parse(line, name, number), column, f"{name}, line {number}")


def json_documents(blocks: Iterable[str], path: Location, column: str) -> Iterator[str]:
    """Of a file that is one JSON value: a record, or a list of them. It is parsed at once."""
    name, whole = str(path), ""
    for block in blocks:
        whole += block
        if len(whole) > text.LONGEST_RECORD:
            raise UserError(f"{name} is over {text.LONGEST_RECORD:,} characters. Save it as JSONL.")
    content = _parse(whole, name, 1)
    del whole
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        yield record_text(record, column, f"{name}, record {number}")


def _parse(written: str, name: str, line: int) -> Any:
    try:
        return DECODER.decode(written)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{name}, line {line + error.lineno - 1}, column {error.colno}: {error.msg}. "
            "The file must have one JSON object on each line, or be one list of them."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name}, line {line}: {error}") from error


def parquet_documents(path: Location, column: str) -> Iterator[str]:
    name = str(path)
    for number, row in enumerate(parquet_rows(path, column), 1):
        yield record_text(row, column, f"{name}, row {number}")


def parquet_rows(path: Location, column: str) -> Iterator[dict[str, Any]]:
    """A Parquet file's rows, with only `column` in them."""
    import pyarrow as pa
    import pyarrow.parquet

    try:
        # By default Arrow reads a whole row group at once, which can be the whole file.
        with (
            _open_parquet(path) as stored,
            pyarrow.parquet.ParquetFile(stored, buffer_size=2**20, pre_buffer=False) as file,
        ):
            column = text_field(file.schema_arrow.names, column, str(path))
            largest = _cell_bytes(file.metadata, column)
            if largest > BYTES_PER_CHARACTER * text.LONGEST_RECORD:
                raise text.too_long(f"{path}, column {column!r}")
            rows = min(BATCH_BYTES // (largest + 1) + 1, BATCH_ROWS)
            for batch in file.iter_batches(rows, columns=[column], use_threads=False):
                yield from batch.to_pylist()
    except (OSError, UnicodeError, MemoryError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {str(error) or 'no memory'}") from error


def _cell_bytes(metadata: Any, column: str) -> int:
    """The mean size of a cell, in the row group that declares the largest."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    own = (chunk for chunk in chunks if chunk.path_in_schema == column and chunk.num_values)
    return max((chunk.total_uncompressed_size // chunk.num_values for chunk in own), default=0)


@contextmanager
def _open_parquet(path: Location) -> Iterator[BinaryIO]:
    """Parquet is read from its end, so one that was compressed as a whole is unpacked first."""
    with open_binary(path) as stored:
        # A name such as `a.parquet.gz` is also given for the compression inside a file.
        if path.suffix.lower() not in text.DECOMPRESSORS or stored.read(4) == PARQUET_OPENING:
            yield stored
            return
    with tempfile.TemporaryFile() as copy:
        with text.open_plain(path) as unpacked:
            copy.write(opening := unpacked.read(4))
            if opening == PARQUET_OPENING:
                shutil.copyfileobj(unpacked, copy)
        yield copy
