"""Which of a file's columns is the text, which the label, and so on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pretrain.data.fields import plain
from pretrain.data.labelled.example import GENERATING, Columns
from pretrain.errors import UserError

# Names are tried line by line. Two from one line in the same file are ambiguous.
_TEXTS = (
    "sentence review content comment comment_text document article body tweet message utterance "
    "question query sms headline 文本 内容 评论 句子"
)
_CLASSES = "class category sentiment polarity intent topic emotion tags target quality 标签 类别"
_NUMBERS = "score rating stars similarity relatedness_score"
_LABELS = ["label", "labels gold_label is_duplicate"]
_INPUTS = ["input", "inputs input_text source source_text src prompt", "text", _TEXTS + " dialogue"]
_TARGETS = [
    "target",
    "targets target_text tgt output response completion reference references",
    "summary highlights translation answer answers answers.text",
]
TEXT_NAMES = {
    "classify": ["text", f"{_TEXTS} input"],
    "regress": ["text", f"{_TEXTS} input"],
    "choose": ["text", "context ctx prompt premise question goal sentence startphrase"],
    "tag": ["tokens words", "text sentence"],
    "qa": ["question", "text query"],
    "text2text": ["instruction", *_INPUTS],
    "instruct": ["instruction", *_INPUTS],
}
LABEL_NAMES = {
    "classify": [*_LABELS, f"{_CLASSES} {_NUMBERS}"],
    "regress": ["label", f"{_NUMBERS} target value"],
    "choose": ["label", "answer answerkey answer_key target"],
    "tag": ["label labels tags", "ner_tags ner", "upos", "pos_tags pos"],
    "qa": ["answers answers.text", "answer answer_text label"],
    "text2text": [*_TARGETS, *_LABELS, f"{_CLASSES} {_NUMBERS}"],
    "instruct": [*_TARGETS, *_LABELS, f"{_CLASSES} {_NUMBERS}"],
}
_PAIRS = (
    "text+text_pair sentence1+sentence2 sentence_1+sentence_2 sentence_a+sentence_b text1+text2 "
    "text_1+text_2 text_a+text_b premise+hypothesis question1+question2 #1_string+#2_string "
    "question+sentence question+passage query+passage"
)
_PROMPTS = f"instruction+input instruction+context question+context {_PAIRS}"
PAIR_NAMES = {
    "classify": _PAIRS,
    "regress": _PAIRS,
    "choose": "sent1+sent2 context+question article+question passage+question text+text_pair",
    "text2text": _PROMPTS,
    "instruct": _PROMPTS,
}
CONTEXT_NAMES = ["context", "passage paragraph text_pair"]
CHOICE_LISTS = ["choices choices.text endings options"]
CHOICE = re.compile(r"(?:ending|choice|option|answer|sol)_?(\d+|[a-h])|([a-h])")
ID_NAMES = ("id", "idx", "index", "guid")


class MissingColumn(UserError):
    pass


@dataclass(frozen=True)
class Roles:
    """The file's own name for each column that is used."""

    text: str
    pair: str | None
    label: str | None
    choices: tuple[str, ...]
    id: str | None
    start: str | None
    """The offset of an answer."""
    weight: str | None


def find_roles(task: str, names: Sequence[str], columns: Columns, labelled: bool) -> Roles:
    """Raises a `UserError` that does not yet say where."""
    free = _Names(names)
    text, pair = free.named(columns.text_column), free.named(columns.pair_column)
    choices = tuple(
        filter(None, map(free.named, columns.choice_columns if task == "choose" else ()))
    )
    label = free.named(columns.label_column, required=labelled)
    weight = free.named(columns.weight_column, required=False)
    for first, second in (both.split("+") for both in PAIR_NAMES.get(task, "").split()):
        if not text and free.has(first) and free.has(second):
            text, pair = free.named(first), pair or free.named(second)
    text = text or free.usual(TEXT_NAMES[task], "the text", "--text-column")
    if task == "qa":
        pair = pair or free.usual(CONTEXT_NAMES, "the context", "--pair-column")
    elif task != "tag":
        pair = pair or free.named("text_pair", required=False)
    if task == "choose" and not choices:
        choices = free.choices()
    if labelled and not label:
        what = "the target" if task in GENERATING else "the label"
        label = free.usual(LABEL_NAMES[task], what, "--label-column")
    starts = (f"{(label or '').removesuffix('.text')}.answer_start", "answer_start", "start")
    return Roles(
        text,
        pair,
        label if labelled else None,
        choices,
        id=free.first(ID_NAMES),
        start=free.first(starts) if task == "qa" else None,
        weight=weight if labelled else None,
    )


def count_known(task: str, names: Sequence[str], columns: Columns) -> int:
    """How many of `names` could have a role, which tells a header from a title."""
    usual = [*TEXT_NAMES[task], *LABEL_NAMES[task], PAIR_NAMES.get(task, ""), *ID_NAMES]
    given = (columns.text_column, columns.pair_column, columns.label_column)
    known = {*" ".join(usual).replace("+", " ").split(), *map(plain, filter(None, given))}
    return len(known.intersection(map(plain, names)))


class _Names:
    """The columns that have no role yet."""

    def __init__(self, names: Sequence[str]) -> None:
        self.listed = ", ".join(repr(name[:40]) for name in names[:40]) or "none"
        self.free: dict[str, list[str]] = {}
        for name in names:
            self.free.setdefault(plain(name), []).append(name)

    def has(self, name: str) -> bool:
        return plain(name) in self.free

    def first(self, names: Sequence[str]) -> str | None:
        return next((self.free[plain(name)][0] for name in names if self.has(name)), None)

    def named(self, name: str | None, required: bool = True) -> str | None:
        return self._take(name) if name and (required or self.has(name)) else None

    def usual(self, lines: list[str], what: str, flag: str) -> str:
        for line in lines:
            found = [name for name in line.split() if name in self.free]
            if len(found) > 1:
                either = " or ".join(repr(self.free[name][0]) for name in found)
                raise UserError(f"{what} could be in {either}. Name its column with {flag}.")
            if found:
                return self._take(found[0])
        raise MissingColumn(
            f"no column is named {lines[0].split()[0]!r}. The columns are {self.listed}. "
            f"Name the one that holds {what} with {flag}."
        )

    def choices(self) -> tuple[str, ...]:
        marks = {
            name: found[1] or found[2] for name in self.free if (found := CHOICE.fullmatch(name))
        }
        if len(marks) < 2:
            return (self.usual(CHOICE_LISTS, "the choices", "--choice-columns"),)
        return tuple(map(self._take, sorted(marks, key=lambda name: marks[name].zfill(9))))

    def _take(self, name: str) -> str:
        if not (found := self.free.pop(plain(name), [])):
            raise MissingColumn(
                f"there is no column {name!r} to use. The columns are {self.listed}."
            )
        if len(found) > 1 and found.count(name) != 1:
            raise UserError(f"{len(found)} columns are named {name!r}. Rename all but one.")
        return name if name in found else found[0]
