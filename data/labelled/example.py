"""What the readers give, and how a user names its columns. `--help` imports this."""

from dataclasses import dataclass
from typing import Any, NamedTuple

TASKS = ("classify", "regress", "choose", "tag", "qa", "text2text", "instruct")
GENERATING = ("text2text", "instruct")
NO_LABEL = object()
"""In a `Row`, a class of -1 in a data set whose classes have names."""


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Where a labelled file keeps its texts and labels. The usual names need no flag."""

    text_column: str | None = None
    """The column of the text: also the input, prompt, question or words."""
    pair_column: str | None = None
    """The column of a pair's second text, or of a question's context."""
    label_column: str | None = None
    """The column of the label: also the target, answer or tags. In CoNLL-U, upos or xpos."""
    weight_column: str | None = None
    """The column of a number from 0 up, by which an example's loss is multiplied."""
    choice_columns: tuple[str, ...] = ()
    """The column of each choice, or the one that lists them all."""
    header: tuple[str, ...] = ()
    """A name for each column of a file that has no header row."""
    label_separator: str | None = None
    """What stands between several labels in one cell."""
    encoding: str = "utf-8"
    """The encoding of the files, such as gb18030, latin-1 or utf-16."""


@dataclass(frozen=True, kw_only=True)
class TextColumn:
    """Where a file keeps its texts, for a command that needs nothing else of it."""

    text_column: str | None = None
    """The column of the text, in a table or in records."""
    header: tuple[str, ...] = ()
    """A name for each column of a table that has no header row."""
    encoding: str = Columns.encoding
    """The encoding of the file."""


class Answer(NamedTuple):
    text: str
    start: int
    """In characters of the context."""


@dataclass(frozen=True, slots=True)
class Example:
    where: str
    """For messages: `train.csv, line 7`."""
    text: str = ""
    """The text, the context of choices, the question or the input."""
    pair: str | None = None
    """A second text, or a question's context."""
    label: Any = None
    """By task: a name or a tuple of names, a float, the index of a choice, or a tuple of tags, of
    `Answer`s or of references. None where labels were not asked for."""
    choices: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    id: str | None = None
    weight: float | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of its classes or its tags."""
        label = self.label
        return () if label is None else (label,) if isinstance(label, str) else label

    @property
    def characters(self) -> int:
        """Of what a model reads."""
        return sum(map(len, (self.text, self.pair or "", *self.choices, *self.words)))


class Row(NamedTuple):
    """A record of any format, before its columns have been given their roles."""

    where: str
    fields: dict[str, Any]
    has_own_names: bool = True
    """False where the format has no columns to name, so that the user's flags do not apply."""
