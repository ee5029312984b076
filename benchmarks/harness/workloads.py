"""The inputs of the finetuning, `generate`, `embed` and fastText cases, for ours and the peer."""

import numpy as np

from harness.corpus import sample_texts
from pretrain.data.corpus import Corpus

FINETUNE_BATCH_SIZE = 32


def make_prompts(corpus: Corpus, new_token_count: int) -> dict[str, np.ndarray]:
    """By label, `[batch_size, new_token_count // 4]` token ids."""
    length = new_token_count // 4
    tokens = corpus.train[0].read(0, 32 * length).reshape(32, length).astype(np.int64)
    return {f"tokens/s, batch {size}": tokens[:size] for size in (1, 32)}


def make_embedding_texts(corpus: Corpus, options: dict) -> list[str]:
    return sample_texts(corpus, options["text_count"], 16, options["seq_len"] - 16)
