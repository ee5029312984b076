"""Short texts from a stream of tokens, for a model to continue or to fill gaps in."""

import re

import numpy as np

from pretrain.data.stream import TokenStream
from pretrain.data.tokenizer import Tokenizer

_COUNT, _TOKENS, _CHARACTERS = 4, 400, 300
_BREAK = re.compile(r"[.!?]\s+|[。！？\n]\s*")


def passages(stream: TokenStream, tokenizer: Tokenizer) -> list[str]:
    """From evenly spaced places, and each from the start of a sentence where there is one."""
    found = []
    for start in range(0, len(stream), -(-len(stream) // _COUNT)):
        tokens = stream.read(start, min(start + _TOKENS, len(stream)))
        documents = np.split(tokens, np.flatnonzero(tokens == tokenizer.end_id))
        text = tokenizer.decode(longest := max(documents, key=len))
        # Only the first of them can have lost its start.
        if start and longest is documents[0]:
            text = _BREAK.split(text, 1)[-1] or text
        found.append(text.strip().strip("\ufffd")[:_CHARACTERS])
    return list(filter(None, dict.fromkeys(found)))
