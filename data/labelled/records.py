"""Formats whose records name their own fields: JSON, SQuAD, Parquet, TFDS and Python's values."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pretrain.data import tfds
from pretrain.data.labelled.example import NO_LABEL, Row
from pretrain.data.labelled.limits import LONGEST_JSON
from pretrain.data.labelled.text_file import TextFile
from pretrain.data.labelled.values import shown
from pretrain.errors import UserError
from pretrain.files import Location, open_binary

JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# Numbers stay as they were written, so that the label 1.0 is not the label 1.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
ClassNames = Mapping[str, Sequence[str]]


def as_row(where: str, record: Any, class_names: ClassNames | None = None) -> Row:
    """The fields of an inner record get dotted names, such as `translation.en`."""
    if isinstance(record, str):
        return Row(where, {"text": record}, has_own_names=False)
    if not isinstance(record, Mapping):
        raise UserError(f"{where}: expected a record with named fields, not {shown(record)}.")
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, Mapping):
            fields |= {f"{name}.{key}": _native(inner) for key, inner in value.items()}
        else:
            fields[str(name)] = _native(value)
    for name, classes in (class_names or {}).items():
        if name in fields:
            fields[name] = _named(fields[name], classes, where)
    return Row(where, fields)


def _native(value: Any) -> Any:
    """NumPy's arrays and numbers as Python's."""
    if isinstance(value, list) and value and hasattr(value[0], "tolist"):
        return list(map(_native, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _named(value: Any, classes: Sequence[str], where: str) -> Any:
    if isinstance(value, list):
        return [_named(item, classes, where) for item in value]
    if not isinstance(value, int):
        return value
    if value >= len(classes):
        raise UserError(f"{where}: there is no class {value} among {shown(list(classes))}.")
    return NO_LABEL if value < 0 else classes[value]


def python_rows(
    records: Iterable[Any], task: str, labelled: bool, use_names: bool
) -> Iterator[Row]:
    """Dicts, texts, pairs or lists of words. A `datasets.Dataset` brings its classes' names."""
    features = getattr(records, "features", None) if use_names else None
    names = _class_names(features) if isinstance(features, Mapping) else {}
    for number, record in enumerate(records, 1):
        where, is_list = f"example {number}", isinstance(record, list | tuple)
        if is_list and task == "tag":
            yield Row(where, {"words": record}, has_own_names=False)
        elif is_list and len(record) == 2 and not labelled:
            yield Row(where, {"text": record[0], "text_pair": record[1]}, has_own_names=False)
        else:
            yield as_row(where, record, names)


def _class_names(features: Any) -> ClassNames:
    """From the features of TFDS or of `datasets`, as objects or as JSON."""

    def find(feature: Any) -> Any:
        if isinstance(feature, list):
            return find(feature[0]) if feature else None
        if isinstance(feature, dict):
            return feature.get("names") or find(feature.get("feature", []))
        return getattr(feature, "names", None) or find(getattr(feature, "feature", []))

    found = {name: find(feature) for name, feature in features.items()}
    return {name: classes for name, classes in found.items() if isinstance(classes, list)}


def json_rows(file: TextFile) -> Iterator[Row]:
    """A record on each line, or one document that lists them."""
    is_named_lines = file.suffix in (".jsonl", ".ndjson") and file.opening.lstrip()[0] != "["
    if is_named_lines or re.match(r"\s*\{.*\}[ \t]*\n\s*\S", file.opening):
        for number, line in file.lines():
            if line.strip():
                yield from _json_record(file.at(number), _parse(line, file, number))
        return
    blocks, size = [], 0
    for block in file.blocks():
        blocks.append(block)
        if (size := size + len(block)) > LONGEST_JSON:
            raise UserError(f"{file.name} is over {LONGEST_JSON:,} characters. Save it as JSONL.")
    content = _parse("".join(blocks), file, 1)
    del blocks
    if isinstance(content, dict) and isinstance(content.get("data"), list):
        content = content["data"]
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        yield from _json_record(f"{file.name}, record {number}", record)


def _parse(text: str, file: TextFile, line: int) -> Any:
    try:
        # Files that were joined keep their byte-order marks.
        return DECODER.decode(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        where = f"{file.at(line + error.lineno - 1)}, column {error.colno}"
        raise UserError(f"{where}: this is not valid JSON: {error.msg}.") from error
    except RecursionError as error:
        raise UserError(f"{file.at(line)}: the JSON is nested too deeply.") from error


def _json_record(where: str, record: Any) -> Iterator[Row]:
    """One row, or one for each question of a SQuAD article."""
    if not isinstance(record, dict) or not _lists_records(record.get("paragraphs")):
        yield as_row(where, record)
        return
    for number, paragraph in enumerate(record["paragraphs"], 1):
        place = f"{where}, paragraph {number}"
        if "context" not in paragraph or not (
            paragraph.get("qas") == [] or _lists_records(paragraph.get("qas"))
        ):
            raise UserError(f"{place}: a SQuAD paragraph needs a 'context' and a list of 'qas'.")
        for count, question in enumerate(paragraph["qas"], 1):
            fields = question | {"context": paragraph["context"]}
            if question.get("is_impossible") is True:
                fields["answers"] = []
            yield Row(f"{place}, question {question.get('id', count)}", fields, has_own_names=False)


def _lists_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def parquet_rows(path: Location, name: str, use_names: bool) -> Iterator[Row]:
    """`datasets` leaves the names of the classes in the file's metadata."""
    import pyarrow as pa
    import pyarrow.parquet

    try:
        with (
            open_binary(path) as stored,
            pyarrow.parquet.ParquetFile(stored, buffer_size=2**20, pre_buffer=False) as file,
        ):
            notes = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            names = _class_names(notes.get("info", {}).get("features", {})) if use_names else {}
            batches = file.iter_batches(256, use_threads=False)
            for number, record in enumerate((row for b in batches for row in b.to_pylist()), 1):
                yield as_row(f"{name}, row {number}", record, names)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {name} as Parquet: {error}") from error


def tfds_rows(name: str, use_names: bool) -> Iterator[Row]:
    split = tfds.find_split(name)
    names = _class_names(split.features) if use_names else {}
    records = (record for file in split.lengths for record in split.records(file))
    for number, record in enumerate(records, 1):
        yield as_row(f"{name}, record {number}", record, names)
