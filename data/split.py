"""Which documents are held out. Content alone decides, so duplicates fall on the same side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xxhash

from pretrain.data.cutting import LONGEST_PART
from pretrain.data.sources import Source
from pretrain.errors import UserError

SHORTEST_PART = 256
FEWEST_PARTS = 16


@dataclass(frozen=True)
class Split:
    threshold: int = 0
    """Documents whose 64-bit hash is below this are held out. By default none is."""
    longest: int = LONGEST_PART
    """The number of characters at which plain text is cut."""

    def holds_out(self, document: str) -> bool:
        return _hash(document) < self.threshold


def plan_split(sources: Sequence[Source], share: float) -> Split:
    """Holds out about `share` of the documents, and leaves neither side empty.

    It reads only until it has seen a document on each side.
    """
    longest = _part_length(sources)
    threshold = int(share * 2**64)
    lowest, highest = 2**64, -1
    for document in _documents(sources, longest):
        value = _hash(document)
        lowest, highest = min(lowest, value), max(highest, value)
        if lowest < threshold <= highest:
            return Split(threshold, longest)
    if lowest == highest:
        raise UserError(
            f"There is only one distinct document in {', '.join(each.name for each in sources)}, "
            "so none can be held out. Give more text, or held-out text with --valid."
        )
    return Split(lowest + 1 if threshold <= lowest else highest, longest)


def _part_length(sources: Sequence[Source]) -> int:
    """Cuts a small corpus finer, so that holding out one part leaves most of it for training."""
    characters = 0
    for document in _documents(sources, LONGEST_PART):
        characters += len(document)
        if characters >= FEWEST_PARTS * LONGEST_PART:
            return LONGEST_PART
    return max(SHORTEST_PART, characters // FEWEST_PARTS)


def _documents(sources: Sequence[Source], longest: int) -> Iterator[str]:
    return (document for source in sources for document in source.documents(longest))


def _hash(document: str) -> int:
    # A copy that differs only by its final line end is still a copy.
    return xxhash.xxh3_64_intdigest(document.encode().strip())
