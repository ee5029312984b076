"""The names of classes and tags, and their numbers."""

import logging
import unicodedata
from collections.abc import Iterable, Sequence

from pretrain.data.labelled import Example
from pretrain.data.labelled.limits import MOST_LABELS
from pretrain.data.labelled.values import shown
from pretrain.errors import UserError

log = logging.getLogger(__name__)

_FEW, _MANY = 20, 1000  # Examples.
_LONG_NAME = 50  # Bytes.


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers by their value, so that the label 10 has the number 10."""
    found = sorted(set(names), key=lambda n: (0, len(n), n) if n.isdecimal() else (1, 0, n))
    if len(found) > MOST_LABELS:
        raise UserError(f"There are {len(found):,} labels, and at most {MOST_LABELS:,} can be.")
    return tuple(found)


def check(train: Sequence[Example], valid: Sequence[Example], names: Sequence[str]) -> None:
    """There must be several classes, and none that only validation has."""
    found = {label for example in train for label in example.labels}
    if len(found) < 2:
        file = train[0].where.rpartition(",")[0] or "the training data"
        has = f"the label {found.pop()!r}" if found else "no label"
        raise UserError(f"Every example in {file} has {has}. At least two classes are needed.")
    known = {*found, *names}
    for example in valid:
        for label in example.labels:
            if label not in known:
                raise UserError(
                    f"{example.where}: the label {shown(label)} is in no training example. Those"
                    f" have {_listed(in_order(known))}. Name all with --labels if that is meant."
                )


def require_distinct(train: Sequence[Example]) -> None:
    """`Spam` among many `spam` is far more often a slip than a class."""
    _require_shared(train)
    spellings: dict[str, str] = {}
    for example in train:
        for label in example.labels:
            key = unicodedata.normalize("NFKC", label).casefold().rstrip(".。")
            if (first := spellings.setdefault(key, label)) != label:
                raise UserError(
                    f"{example.where}: the label {label!r} is written {first!r} earlier. Write it"
                    " one way, or name all with --labels if they are two classes."
                )


def _require_shared(train: Sequence[Example]) -> None:
    """One example of each class is plausible only for a few classes with short names."""
    names = {example.label for example in train if isinstance(example.label, str)}
    if len(names) < max(0.9 * len(train), _FEW):
        return
    if len(names) > _MANY or sum(len(name.encode()) for name in names) > _LONG_NAME * len(names):
        raise UserError(
            f"{train[0].where} has the label {shown(train[0].label)}, and nearly every example has"
            " another. If that column holds texts or ids, name the right one with --label-column."
            " For numbers, use regress. If they are classes, name them all with --labels."
        )


class Numbering:
    """A file may also give a label in another letter case, or by its number."""

    def __init__(self, names: Sequence[str]) -> None:
        if len(set(names)) < len(names):
            raise UserError("--labels has a name twice.")
        self.names = names
        self._exact = {name: number for number, name in enumerate(names)}
        self._loose = {name.casefold(): number for name, number in self._exact.items()}
        if len(self._loose) < len(names):
            self._loose = {}
        if not any(name.lstrip("-").replace(".", "").isdecimal() for name in names):
            self._loose |= {str(number): number for number in range(len(names))}

    def __call__(self, example: Example) -> list[int]:
        return [self._number(label, example) for label in example.labels]

    def _number(self, label: str, example: Example) -> int:
        if label not in self._exact:
            if (number := self._loose.get(label.casefold())) is None:
                raise UserError(
                    f"{example.where}: the model has no label {shown(label)}. It has"
                    f" {_listed(self.names)}."
                )
            log.info("Reading the label %s as %s", label, self.names[number])
            self._exact[label] = number
        return self._exact[label]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(name[:60] for name in names[:20]) + (", ..." if len(names) > 20 else "")
