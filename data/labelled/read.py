"""The examples of a source: what each of its rows becomes."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pretrain.data.fields import plain
from pretrain.data.labelled import chat, choices, glue
from pretrain.data.labelled.example import GENERATING, TASKS, Columns, Example, Row, TextColumn
from pretrain.data.labelled.limits import within_limits
from pretrain.data.labelled.roles import Roles, find_roles
from pretrain.data.labelled.source import Sources, name_of
from pretrain.data.labelled.tasks import Builder, Skip
from pretrain.errors import UserError
from pretrain.files import PathLike

_MOST_BUILDERS = 1000  # Each record may have fields of its own, and all would be remembered.

log = logging.getLogger(__name__)


def read_examples(
    task: str,
    source: PathLike | Iterable[Mapping[str, Any] | str],
    columns: Columns,
    *,
    labelled: bool = True,
    skipped: Counter[str] | None = None,
) -> Iterator[Example]:
    """The examples of one source, in order. Without `labelled`, labels are not looked at.

    Rows that are left out are counted in `skipped`, or without that are logged.
    """
    if task not in TASKS:
        raise UserError(f"There is no task {task!r}. Choose from {', '.join(TASKS)}.")
    name, left_out = name_of(source), Counter[str]()
    rows = Sources(task, columns, labelled, left_out).rows(source)
    examples = _built(rows, name, task, columns, labelled, left_out)
    if labelled:
        examples = within_limits(examples, name, task, left_out)
    try:
        yield from choices.settled(examples) if labelled and task == "choose" else examples
    except MemoryError as error:
        raise UserError(f"{name} does not fit in the memory that is left.") from error
    if skipped is not None:
        skipped.update(left_out)
        return
    for reason, count in left_out.items():
        log.warning("%s: %d skipped (%s)", name, count, reason)


def read_texts(source: PathLike | Iterable[Any], given: TextColumn) -> Iterator[Example]:
    """An example for each line or record, of which only the `text` counts."""
    columns = Columns(text_column=given.text_column, header=given.header, encoding=given.encoding)
    for example in read_examples("classify", source, columns, labelled=False):
        if example.pair is not None and not given.text_column:
            raise UserError(f"{example.where} has two texts. Name one with --text-column.")
        yield example


def _built(
    rows: Iterator[Row],
    source: str,
    task: str,
    columns: Columns,
    labelled: bool,
    skipped: Counter[str],
) -> Iterator[Example]:
    builders: dict[tuple[object, ...], Builder] = {}
    for row in rows:
        try:
            if task in GENERATING:
                row = chat.as_exchange(row, columns, labelled)
            if (builder := builders.get(key := (row.has_own_names, *row.fields))) is None:
                if len(builders) == _MOST_BUILDERS:
                    builders.popitem()
                builder = builders[key] = _builder(source, task, row, columns, labelled)
                _check_alike(builder.roles, next(iter(builders.values())).roles)
            example = builder.build(row)
        except Skip as reason:
            skipped[str(reason)] += 1
            continue
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from error
        yield example


def _builder(source: str, task: str, row: Row, columns: Columns, labelled: bool) -> Builder:
    names = list(row.fields)
    if names == ["text"] and not row.has_own_names and (labelled or task in ("qa", "choose")):
        needed = {"qa": "a context", "choose": "choices"}.get(task, "a label")
        raise UserError(f"this is only a text, and {task} needs {needed} with it.")
    roles = find_roles(task, names, columns if row.has_own_names else Columns(), labelled)
    used = [name for name in (roles.text, roles.pair) if name]
    known = glue.find_task(source, names, used) if task in GENERATING else None
    return Builder(task, roles, columns.label_separator, known)


def _check_alike(roles: Roles, first: Roles) -> None:
    """A record that lacks a field must not be read by some other field that it has."""

    def used(roles: Roles) -> list[str]:
        # Many instructions have no input.
        pair = None if plain(roles.text) == "instruction" else roles.pair
        return [plain(name) for name in (roles.text, pair, roles.label, roles.weight) if name]

    if used(roles) != used(first):
        raise UserError(f"this record has {used(roles)}, where the first has {used(first)}.")
