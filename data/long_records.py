"""Slices a long record where that changes no id, so that it need not be encoded at once.

Both libraries take many times the size of a text to encode it.
"""

import itertools
import re
from collections.abc import Iterator

from pretrain.data.tokenizer import Tokenizer

SLICE_CHARACTERS = 100_000
WORD_END = re.compile(r"(?<=[^\W_])[ \n.,。，]")
CONTEXT = 128  # Longer than any piece or added word.
TRIES = 20


def slices(document: str, tokenizer: Tokenizer) -> Iterator[str]:
    """Texts that, encoded one by one, give the ids of `document`."""
    start = 0
    for offset in range(SLICE_CHARACTERS, len(document), SLICE_CHARACTERS):
        ends = WORD_END.finditer(document, offset, offset + SLICE_CHARACTERS)
        for cut in (end.start() for end in itertools.islice(ends, TRIES)):
            # Some tokenizers put a space before every text, and an added word may hold a point.
            before, after = document[max(cut - CONTEXT, 0) : cut], document[cut : cut + CONTEXT]
            if tokenizer.encode(before) + tokenizer.encode(after) == tokenizer.encode(
                before + after
            ):
                yield document[start:cut]
                start = cut
                break
    yield document[start:]
