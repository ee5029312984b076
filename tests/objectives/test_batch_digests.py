"""Batches are bit-identical to those of earlier releases, so a resumed run sees the same data.

Never regenerate `batch_digests.json`: its digests come from the release that preceded the kernels.
They were taken with ELMo's `tokens` zeroed at padding, where that release left a value that
depended on the other rows and that no loss reads.
"""

import hashlib
import json
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from pretrain.data.batches import TrainingRows
from pretrain.data.stream import StreamWriter, TokenStream
from pretrain.data.tokenizer import Tokenizer
from pretrain.recipes import find_recipe
from pretrain.training.feed import prefetch
from pretrain.training.sharding import own_mesh
from pretrain.training.task import Text
from pretrain.transfer.replay import Replayed

TESTS = Path(__file__).parents[1]
WORDS = "the a red fox didn't U.S. 3.14 café e\u0301 x_y ( \" 北京大学 的 研究生命 T恤 🙂".split()  # noqa: SIM905
SEPARATORS = [" "] * 12 + ["", "", ", ", ". ", ". ", '." ', "?\n", "\n\n", "。", "  "]
# The range of a document's word count, and the number of documents.
CORPORA = {"long": (50, 900, 30), "short": (1, 30, 500), "crowded": (1, 2, 2000), "tiny": (9, 9, 1)}
CASES = {
    "gpt": ("gpt-tiny", {}),
    "prefix": ("gpt-tiny", {"objective": "prefix"}),
    "next": ("bert-tiny", {}),
    "order": ("bert-tiny", {"pairs": "order"}),
    "word": ("bert-tiny", {"masking.unit": "word"}),
    "span": ("roberta-tiny", {"masking.unit": "span"}),
    "infoword": ("bert-tiny", {"objective": "infoword"}),
    "infoword-dense": ("roberta-tiny", {"objective": "infoword", "infoword.rate": 0.5}),
    "electra": ("electra-tiny", {}),
    "xlnet": ("xlnet-tiny", {}),
    "xlnet-memory": ("xlnet-tiny", {"memory": 96}),
    "t5": ("t5-tiny", {}),
    "t5-dense": ("t5-tiny", {"spans.rate": 0.6, "spans.mean_length": 1.5}),
    "mass": ("t5-tiny", {"objective": "mass"}),
    "bart": ("t5-tiny", {"objective": "bart"}),
    "bart-dense": ("t5-tiny", {"objective": "bart", "bart.rate": 0.9, "bart.mean_length": 1.0}),
    "bart-long": ("t5-tiny", {"objective": "bart", "bart.mean_length": 12, "bart.shuffle": False}),
    "elmo": ("elmo-tiny", {}),
    "replay": ("bert-tiny", {}),
    "mixture": ("bert-tiny", {}),
}
ROW_NUMBERS = [*range(150), *range(2**32 - 5, 2**32 + 5)]


@pytest.fixture(scope="module")
def stored_tokenizer():
    return Tokenizer.load(TESTS / "stored/format-1/corpus")


@pytest.fixture(scope="module")
def streams(stored_tokenizer, tmp_path_factory):
    def create_stream(min_words, max_words, document_count):
        draw = random.Random(0).choices
        sizes = draw(range(min_words, max_words + 1), k=document_count)
        documents = [
            "".join(draw(WORDS)[0] + draw(SEPARATORS)[0] for _ in range(size)).strip().encode()
            for size in sizes
        ]
        writer = StreamWriter(tmp_path_factory.mktemp("s"), "tokens", stored_tokenizer.vocab_size)
        writer.write(stored_tokenizer.encode_documents(documents), document_count, text_bytes=1)
        return TokenStream.open(writer.folder, writer.finish())

    return {name: create_stream(*sizes) for name, sizes in CORPORA.items()}


def create_reader(case, corpus, streams, tokenizer):
    recipe, overrides = CASES[case]
    sizes = {"vocab_size": tokenizer.vocab_size, "seq_len": 128, "batch_size": 16}
    task, stream = find_recipe(recipe, sizes | overrides).task(tokenizer), streams[corpus]
    # Sized for long documents, so that the rows of the other corpora run out of capacity.
    length = task.window_length(100)

    def create_text(sources, weights=None):
        rows = TrainingRows(sources, length, tokenizer.end_id, seed=5, weights=weights)
        return Text(rows.read, rows.rows_per_epoch, TokenStream.join(sources), 5)

    if case == "replay":
        task = Replayed(task, create_text([streams["short"], streams["tiny"]]), 0.3)
    if case == "mixture":
        return partial(task.read, create_text([stream, streams["short"]], [0.7, 0.3]))
    return partial(task.read, create_text([stream]))


def compute_digest(batch):
    digest = hashlib.sha256()
    for name, array in sorted(batch.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_batches_have_their_recorded_digests(case, streams, stored_tokenizer):
    expected = json.loads(Path(__file__).with_name("batch_digests.json").read_text())[case]
    readers = {name: create_reader(case, name, streams, stored_tokenizer) for name in CORPORA}
    assert {name: compute_digest(read(ROW_NUMBERS)) for name, read in readers.items()} == expected


@pytest.mark.parametrize("case", CASES)
def test_rows_depend_on_neither_worker_count_nor_batch_size(case, streams, stored_tokenizer):
    expected = create_reader(case, "short", streams, stored_tokenizer)(range(60))
    for worker_count, size in [(1, 20), (4, 3)]:
        read = create_reader(case, "short", streams, stored_tokenizer)
        rows = [range(start, start + size) for start in range(0, 60, size)]
        batches = jax.device_get(list(prefetch(read, rows, own_mesh(), worker_count)))
        for name, array in expected.items():
            np.testing.assert_array_equal(np.concatenate([each[name] for each in batches]), array)


@pytest.mark.slow
def test_every_kernel_runs_in_a_process_that_compiles_nothing():
    """A cached kernel that needed Numba's allocator would crash there, and only there."""
    test = f"{__file__}::test_batches_have_their_recorded_digests"
    for _ in range(2):
        subprocess.run([sys.executable, "-m", "pytest", "-q", test], check=True, cwd=TESTS.parent)
