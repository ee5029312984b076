"""Which choice a label means: that in its place, such as 0 or A, or that with its text."""

import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pretrain.data.labelled.example import Example
from pretrain.data.labelled.values import WHOLE_NUMBER, shown
from pretrain.errors import UserError


class Meanings(NamedTuple):
    """Of a label such as 2, where the choices are 2, 4 and 6. At least one is an index."""

    written: str
    by_place: int | None
    by_text: int | None


def meanings(written: str, choices: Sequence[str], names: Sequence[str] | None) -> Meanings:
    """ARC `names` its choices: some from A, and some from 1. The error does not yet say where."""
    if names and len(names) == len(choices) and written in names:
        return Meanings(written, names.index(written), None)
    letters, place = list(string.ascii_uppercase[: len(choices)]), None
    if WHOLE_NUMBER.fullmatch(written) and 0 <= float(written) < len(choices):
        place = int(float(written))
    elif written.upper() in letters:
        place = letters.index(written.upper())
    same = [index for index, choice in enumerate(choices) if choice.strip() == written]
    if place is None and not same:
        raise UserError(
            f"the label {shown(written)} is none of the {len(choices)} choices. They are counted "
            f"from 0 to {len(choices) - 1}, or from A to {letters[-1]}."
        )
    return Meanings(written, place, place if place in same else next(iter(same), None))


def settled(examples: Iterable[Example]) -> Iterator[Example]:
    """With an index for each label. One that has two meanings is read as the others must be."""
    held = list(examples)
    by_place = any(example.label.by_text is None for example in held)
    by_text = any(example.label.by_place is None for example in held)
    for example in held:
        written, place, text = example.label
        # Among places, a number beyond the last is likelier to be counted from 1 than a text.
        is_text = place is None and not WHOLE_NUMBER.fullmatch(written)
        if text in (None, place) or (by_place and not by_text):
            yield replace(example, label=place)
        elif is_text or (by_text and not by_place):
            yield replace(example, label=text)
        else:
            other = "letters from A" if WHOLE_NUMBER.fullmatch(written) else "numbers from 0"
            raise UserError(
                f"{example.where}: the label {shown(written)} could be the place of a choice or "
                f"its text, and the other rows do not settle which. Write the labels as {other}."
            )
