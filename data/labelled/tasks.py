"""A row as an example of each task. Errors do not yet say where."""

import re
import sys
from dataclasses import dataclass
from typing import Any

from pretrain.data.fields import plain
from pretrain.data.labelled.answers import answer_text, as_answers
from pretrain.data.labelled.choices import meanings
from pretrain.data.labelled.example import GENERATING, NO_LABEL, Example, Row
from pretrain.data.labelled.glue import Glue
from pretrain.data.labelled.limits import MOST_CHOICES
from pretrain.data.labelled.roles import Roles
from pretrain.data.labelled.tags import to_bio
from pretrain.data.labelled.values import (
    as_labels,
    as_list,
    as_name,
    as_number,
    as_tags,
    as_text,
    shown,
    split_words,
)
from pretrain.errors import UserError

Fields = dict[str, Any]
MARK = re.compile(r"[01](\.0*)?|true|false")
# In these a list is several labels of one text, not several references.
CLASS_LISTS = ("label", "labels", "tags")


class Skip(Exception):
    """A row that is of no use for a harmless reason, which is the message."""


@dataclass(frozen=True)
class Builder:
    """Makes examples of rows that have the same columns."""

    task: str
    roles: Roles
    label_separator: str | None
    glue: Glue | None

    def build(self, row: Row) -> Example:
        fields, roles = row.fields, self.roles
        name = (as_text(fields[roles.id], roles.id).strip() or None) if roles.id else None
        if self.task == "tag":
            words, tags = self._tagged(fields)
            return Example(row.where, words=words, label=tags, id=name, weight=self._weight(fields))
        text = as_text(fields[roles.text], roles.text)
        pair = as_text(fields[roles.pair], roles.pair) if roles.pair else None
        choices: tuple[str, ...] = ()
        if self.task == "choose":
            text, choices = self._choices(fields, text, pair)
            pair = None
        label = None
        if roles.label:
            parts = [bool(part.strip()) for part in (text, pair or "", *choices)]
            if not (all(parts) if self.task == "qa" else any(parts)):
                raise Skip("empty text")
            label = self._label(fields, roles.label, pair or "", choices)
        if self.task in GENERATING:
            text, pair = self._prompt(text, pair), None
        return Example(row.where, text, pair, label, choices, id=name, weight=self._weight(fields))

    def _weight(self, fields: Fields) -> float | None:
        if not (column := self.roles.weight):
            return None
        if not as_text(fields[column], column).strip():
            raise UserError(f"{column!r} is empty. Give the row a weight, such as 1.")
        if (weight := as_number(fields[column], column)) < 0:
            raise UserError(f"{column!r} is {weight:g}, and a weight cannot be negative.")
        return weight

    def _label(self, fields: Fields, column: str, pair: str, choices: tuple[str, ...]) -> Any:
        value = fields[column]
        # Elsewhere a minus sign, or -1, is a label like any other.
        if value is NO_LABEL or (
            value in ("-", "-1", -1)
            and self.task != "regress"
            and (plain(column) == "gold_label" or plain(self.roles.text) == "premise")
        ):
            raise Skip("no gold label")
        if self.task == "classify":
            return self._classes(value, column)
        if self.task == "regress":
            return as_number(value, column)
        if self.task == "choose":
            names = as_list(fields.get("choices.label"), column)
            return meanings(as_name(value, column), choices, names)
        if self.task == "qa":
            starts = fields[self.roles.start] if self.roles.start else None
            return as_answers(value, starts, pair, column)
        return self._references(value, column)

    def _classes(self, value: Any, column: str) -> str | tuple[str, ...]:
        """Interned, as are tags and their words, so that examples share one copy of each."""
        if (names := as_labels(value, column)) is None:
            if not self.label_separator:
                return sys.intern(as_name(value, column))
            names = as_text(value, column).split(self.label_separator)
        names = list(filter(None, map(str.strip, names)))
        if len(set(names)) < len(names) and all(map(MARK.fullmatch, names)):
            raise UserError(
                f"{column!r} has a 0 or 1 for each class: {shown(value)}. List the names or the "
                "numbers of the classes that apply instead."
            )
        return tuple(dict.fromkeys(map(sys.intern, names)))

    def _tagged(self, fields: Fields) -> tuple[tuple[str, ...], tuple[str, ...] | None]:
        value, column = fields[self.roles.text], self.roles.label
        tags = as_tags(fields[column], column) if column else None
        if (words := as_list(value, self.roles.text)) is None:
            text = as_text(value, self.roles.text)
            words = split_words(text)
            if tags is not None:
                # The number of tags shows how their author split the text.
                splits = (text.split(), words, list(text), list("".join(text.split())))
                words = next((split for split in splits if len(split) == len(tags)), words)
        if tags is None:
            return tuple(words), None
        if len(words) != len(tags):
            raise UserError(f"there are {len(words)} words but {len(tags)} tags.")
        if not words:
            raise Skip("empty text")
        return tuple(map(sys.intern, words)), tuple(map(sys.intern, to_bio(tags)))

    def _choices(self, fields: Fields, text: str, pair: str | None) -> tuple[str, tuple[str, ...]]:
        first, *others = columns = self.roles.choices
        listed = None if others else as_list(fields[first], first)
        choices = listed or [as_text(fields[column], column) for column in columns]
        while choices and not choices[-1].strip():
            choices.pop()
        if not 2 <= len(choices) <= MOST_CHOICES:
            raise UserError(f"there are {len(choices):,} choices, and not 2 to {MOST_CHOICES:,}.")
        # SWAG keeps the beginning that its endings share in a column of its own.
        if plain(self.roles.pair or "") == "sent2":
            return text, tuple(f"{pair} {choice}" for choice in choices)
        return (f"{text} {pair}" if pair else text), tuple(choices)

    def _prompt(self, text: str, pair: str | None) -> str:
        if self.glue:
            named = sorted(zip(self.glue.fields, (text, pair or ""), strict=False))
            return " ".join([self.glue.name, *(f"{key}: {part.strip()}" for key, part in named)])
        if pair is None:
            return text
        names = [plain(self.roles.text), plain(self.roles.pair or "")]
        if names[0] == "instruction":
            return f"{text}\n\n{pair}" if pair.strip() else text
        named = list(zip(names, (text, pair), strict=True))
        # T5 sorts the fields of every task but SQuAD.
        ordered = named if names == ["question", "context"] else sorted(named)
        return " ".join(f"{key}: {part.strip()}" for key, part in ordered)

    def _references(self, value: Any, column: str) -> tuple[str, ...]:
        if self.glue:
            return (self.glue.target(as_name(value, column)),)
        if isinstance(value, list | tuple):
            texts = [as_text(answer_text(item), column) for item in value]
            if plain(column) in CLASS_LISTS:
                texts = [", ".join(texts)]
        else:
            texts = [as_text(value, column)]
        if not (references := tuple(dict.fromkeys(text for text in texts if text.strip()))):
            raise Skip("empty target")
        return references
