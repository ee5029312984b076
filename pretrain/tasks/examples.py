"""Sets of examples: their sources, digests, splits and groups, and what is said of them."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import xxhash

from pretrain.data.labelled import Example
from pretrain.errors import UserError

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 2000
_GROUP_EXAMPLES, _GROUP_CHARACTERS = 4096, 2**19


def listed(data: Any) -> list[Any]:
    """A source is a path or an iterable of records, and `data` is one source or a list of them."""
    if data is None:
        return []
    if isinstance(data, list | tuple) and all(
        isinstance(s, str | os.PathLike | list) for s in data
    ):
        return list(data)
    return [data]


def digest(examples: Sequence[Example]) -> str:
    """Of their content, whatever file and format they came from."""
    hashed = xxhash.xxh3_128()
    for e in examples:
        weight = () if e.weight is None else (e.weight,)
        hashed.update(ascii((e.text, e.pair, e.label, e.choices, e.words, *weight)).encode())
    return hashed.hexdigest()


def split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Those to train on and those held out. Copies of a text stay together."""
    keys = [xxhash.xxh3_64_intdigest(ascii((e.text, e.pair, e.words)).encode()) for e in examples]
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        raise UserError(f"{examples[0].where} is the only text, so none can be held out.")
    count = min(max(round(share * len(distinct)), 1), _MOST_HELD_OUT, len(distinct) - 1)
    held = [key < distinct[count] for key in keys]
    pairs = list(zip(examples, held, strict=True))
    return [e for e, out in pairs if not out], [e for e, out in pairs if out]


def in_groups(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """As many as are worked on at a time, so that memory grows with neither count nor length."""
    group, size = list[Example](), 0
    for example in examples:
        group.append(example)
        size += example.characters
        if size >= _GROUP_CHARACTERS or len(group) == _GROUP_EXAMPLES:
            yield group
            group, size = [], 0
    if group:
        yield group


def report(what: str, count: int, notes: Counter[str], skipped: Counter[str]) -> None:
    """Tells the user of each example that was not used as it stands."""
    said = [f"{n:,} {note}" for note, n in notes.items() if n]
    said += [f"{n:,} more skipped ({reason})" for reason, n in skipped.items() if n]
    level = logging.WARNING if said else logging.INFO
    log.log(level, f"{count:,} {what}" + (f": {', '.join(said)}" if said else ""))
