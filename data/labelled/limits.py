"""How much, and how little, a labelled source may hold."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pretrain.data.labelled.example import Example
from pretrain.errors import UserError
from pretrain.machine import usable_memory

LONGEST_JSON = 500_000_000
LONGEST_QUOTED = 20_000_000
"""Characters in the further lines of a table's row. The csv module holds four bytes for each."""
MOST_WORDS = 2_000_000
"""In a sentence of CoNLL."""
MOST_LABELS = 100_000
MOST_CHOICES = 1_000

_EXAMPLE_BYTES = 500  # The least that one takes beside its text, once it is ready to train on.
_MANY_SENTENCES = 10


def within_limits(
    examples: Iterable[Example], source: str, task: str, skipped: Counter[str]
) -> Iterator[Example]:
    """Whoever reads labelled examples holds them all, so too many are refused on the way."""
    room, labels = usable_memory() // 2, set[str]()
    count = held = most_words = 0
    for example in examples:
        count, most_words = count + 1, max(most_words, len(example.words))
        if (held := held + _EXAMPLE_BYTES + example.characters) > room:
            raise UserError(
                f"{example.where}: the examples up to here need {room / 2**30:.1f} GiB, half of "
                "the memory, and all are held at once. Use a part of them, or a larger machine."
            )
        if task in ("classify", "tag"):
            labels.update(example.labels)
            if len(labels) > MOST_LABELS:
                raise UserError(
                    f"{example.where}: there are over {MOST_LABELS:,} different labels up to here. "
                    "If their column holds texts or ids, name the right one with --label-column."
                )
        yield example
    if not count:
        reasons = "".join(f" Skipped for {why}: {n:,}." for why, n in skipped.items())
        raise UserError(f"{source} holds no examples.{reasons}")
    if most_words == 1 and count >= _MANY_SENTENCES:
        raise UserError(
            f"{source}: every sentence is one word. Give each row a whole sentence, or save the "
            "file as CoNLL, with a word on each line and a blank line only after a sentence."
        )
