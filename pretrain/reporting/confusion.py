"""Which labels a model takes for which, in a form that stays readable with hundreds of them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from pretrain.scores.labels import ratio

_IN_MATRIX, _MIX_UPS, _LISTED = 20, 10, 1000

Pair = tuple[str | None, str | None, int]
"""A true label, the one said for it, and how often. With several labels, either may be absent."""


class LabelScores(NamedTuple):
    label: str
    actual: int
    said: int
    precision: float
    recall: float
    f1: float


class Confusion(NamedTuple):
    labels: int
    matrix: dict[str, Any] | None
    """The `labels`, and the `counts` by true label and by the one said."""
    is_partial: bool
    mix_ups: list[Pair]
    each: list[LabelScores]
    """Those with the most mistakes first."""


def confusion_of(pairs: Sequence[Pair], labels: Sequence[str], *, several: bool) -> Confusion:
    """With `several` labels to a text, no label is said in place of another: there is no matrix."""
    right, actual, said = Counter[Any](), Counter[Any](), Counter[Any]()
    for wanted, found, count in pairs:
        actual[wanted] += count
        said[found] += count
        right[wanted] += count * (wanted == found)
    seen = [label for label in labels if actual[label] or said[label]]
    by_mistakes = sorted(seen, key=lambda n: (2 * right[n] - actual[n] - said[n], -actual[n]))
    each = [
        LabelScores(n, actual[n], said[n], *_scores(right[n], actual[n], said[n]))
        for n in by_mistakes[:_LISTED]
    ]
    if several:
        return Confusion(len(seen), None, False, [], each)
    mix_ups = sorted((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: -pair[2])
    shown = labels if len(labels) <= _IN_MATRIX else seen
    if is_partial := len(shown) > _IN_MATRIX:
        # Both sides of the commonest mix-ups, so that those have a cell of their own.
        chosen = dict.fromkeys([*(n for pair in mix_ups for n in pair[:2]), *by_mistakes])
        shown = [label for label in chosen if label is not None][:_IN_MATRIX]
    matrix = _matrix(pairs, shown, len(seen) - len(shown) if is_partial else 0)
    return Confusion(len(seen), matrix, is_partial, mix_ups[:_MIX_UPS], each)


def _scores(right: int, actual: int, said: int) -> tuple[float, float, float]:
    return ratio(right, said), ratio(right, actual), ratio(2 * right, actual + said)


def _matrix(pairs: Sequence[Pair], shown: Sequence[str], others: int) -> dict[str, Any]:
    """The other labels share a last column. A row of them would mix right answers with wrong."""
    places: dict[str | None, int] = {label: place for place, label in enumerate(shown)}
    counts = [[0] * (len(shown) + bool(others)) for _ in shown]
    for wanted, found, count in pairs:
        if wanted in places:
            counts[places[wanted]][places.get(found, -1)] += count
    return {"labels": [*shown, f"({others:,} others)"] if others else shown, "counts": counts}
