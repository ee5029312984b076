"""Encodes many documents at once, and each distinct word in them only once."""

from collections.abc import Callable, Sequence

import numpy as np

SPACE = ord(" ")


def encode_by_word(
    documents: Sequence[bytes],
    find_cuts: Callable[[np.ndarray], np.ndarray],
    encode_words: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]],
    end_id: int,
) -> np.ndarray:
    """The ids of UTF-8 documents, each followed by `end_id`. Nearly all of it frees the GIL.

    `find_cuts(text)` tells, for each byte but the first, whether a cut before it changes no id.
    `encode_words(text, edges)` encodes each `text[edges[i]:edges[i + 1]]`, and returns all the
    tokens, and where each word's start and how many they are.
    """
    import pyarrow as pa

    text = np.frombuffer(b"".join(documents), np.uint8)
    document_ends = np.cumsum([len(document) for document in documents], dtype=np.int64)
    is_edge = np.ones(len(text) + 1, bool)
    is_edge[1:-1] = find_cuts(text)
    is_edge[document_ends] = True
    edges = np.flatnonzero(is_edge)
    words = pa.Array.from_buffers(
        pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), pa.py_buffer(text)]
    ).dictionary_encode()

    _, offsets, letters = words.dictionary.buffers()
    tokens, starts, counts = encode_words(
        np.frombuffer(letters, np.uint8),
        np.frombuffer(offsets, np.int64, len(words.dictionary) + 1),
    )
    # `to_numpy` would import pandas, where that is installed.
    chosen = np.frombuffer(words.indices.buffers()[1], np.int32, len(words))
    ids, places = gather_runs(tokens, starts[chosen], counts[chosen])
    return np.insert(ids, places[np.searchsorted(edges, document_ends)], end_id)


def gather_runs(
    values: np.ndarray, starts: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each `values[starts[i]:][:counts[i]]` end to end, and the edges of those runs."""
    edges = np.concatenate([[0], np.cumsum(counts)])
    return values[np.repeat(starts - edges[:-1], counts) + np.arange(edges[-1])], edges
