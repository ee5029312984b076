"""The corpus that all cases share, and models with random weights for its tokenizer."""

import json
import random
import sysconfig
import time
from pathlib import Path

import pretrain
from harness.worker import Worker
from pretrain.data.corpus import Corpus, load_corpus
from pretrain.data.sources import is_prepared

TASK_NAME = "corpus"
MAX_FILE_CHARACTERS = 50_000  # Larger files are mostly generated tables.


def write_python_sources(path: Path, character_count: int) -> None:
    """Write a sample of the standard library and the installed packages as JSONL."""
    directories = {sysconfig.get_path(name) for name in ("stdlib", "purelib")}
    files = sorted({file for name in directories for file in Path(name).rglob("*.py")})
    random.Random(0).shuffle(files)
    with path.open("w") as output:
        for file in files:
            text = file.read_text("utf-8", "ignore") if file.is_file() else ""
            if text.strip():
                output.write(json.dumps({"text": text[:MAX_FILE_CHARACTERS]}) + "\n")
            if output.tell() >= character_count:
                return


def prepare_corpus(worker: Worker) -> None:
    """One tokenizer serves all cases. Each model keeps its recipe's larger vocabulary."""
    start_time, options = time.perf_counter(), worker.options
    if not (source := options["data"]):
        source = worker.directory / "sources.jsonl"
        write_python_sources(source, options["character_count"])
    if not is_prepared(path := str(source)):
        path = str(worker.directory / "prepared")
        pretrain.prepare(source, path, vocab_size=options["vocab_size"])
    corpus = load_corpus(path, vocab_size=options["vocab_size"])
    worker.report(
        path=path,
        token_count=sum(map(len, corpus.train)),
        vocab_size=corpus.tokenizer.vocab_size,
        seconds=time.perf_counter() - start_time,
    )


def open_corpus(worker: Worker) -> Corpus:
    result = worker.wait_for_task(TASK_NAME)
    return load_corpus(result["path"], vocab_size=result["vocab_size"])


def sample_texts(corpus: Corpus, text_count: int, min_tokens: int, max_tokens: int) -> list[str]:
    generator, stream = random.Random(0), corpus.train[0]
    starts = (generator.randrange(len(stream) - max_tokens) for _ in range(text_count))
    spans = (stream.read(n, n + generator.randint(min_tokens, max_tokens)) for n in starts)
    return [corpus.tokenizer.decode(span.tolist()) for span in spans]


def make_random_model(recipe_name: str, corpus: Corpus):
    """Weights are drawn with NumPy, which needs no compilation."""
    import jax
    import numpy as np

    from pretrain.model import Model
    from pretrain.recipes import find_recipe

    def draw_array(shape):
        values = np.random.default_rng(0).standard_normal(shape.shape, np.float32)
        return jax.device_put(0.02 * values, shape.sharding)

    recipe = find_recipe(recipe_name, {})
    return Model(recipe, corpus.tokenizer, lambda shapes: jax.tree.map(draw_array, shapes))
