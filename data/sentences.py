"""Finds where sentences start among tokens."""

import re

import numpy as np

from pretrain.data.tokenizer import Tokenizer

# A token that ends a sentence, ends a line, starts with a space, and needs no space after it.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (r"[.!?。！？\n][\"'”’)）」\s]*$", r"\n\s*$", "^ ", r"[。！？]|\s$")
]
_ENDS_SENTENCE, _ENDS_LINE, _HAS_SPACE, _NEEDS_NO_SPACE = 1, 2, 4, 8


class SentenceFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        texts = [spelling.decode(errors="replace") for spelling in tokenizer.describe().spellings()]
        matches = [[bool(pattern.search(text)) for text in texts] for pattern in _PATTERNS]
        self._flags = np.packbits(matches, axis=0, bitorder="little")[0]

    def find_ends(self, tokens: np.ndarray) -> np.ndarray:
        """Whether each token can end a sentence."""
        return self._flags.take(tokens) & _ENDS_SENTENCE > 0

    def find_edges(self, tokens: np.ndarray) -> np.ndarray:
        """uint8 `[..., length]`: 0, or for a token that starts a sentence, the kind of its edge.

        Edges of one kind have the same line break before them and the same leading space.
        """
        flags = self._flags.take(tokens)
        previous, current = flags[..., :-1], flags[..., 1:]
        is_separated = (previous & _NEEDS_NO_SPACE) | (current & _HAS_SPACE) > 0
        is_edge = (previous & ~current & _ENDS_SENTENCE > 0) & is_separated
        kinds = np.zeros(tokens.shape, np.uint8)
        kinds[..., 1:] = is_edge * (1 | previous & _ENDS_LINE | current & _HAS_SPACE)
        return kinds
