"""Tokens per second at which `prefetch` delivers each family's batches, at its base recipe.

    python benchmarks/input_pipeline.py TEXT [--cases NAME...] [--workers N] [--seconds S] [--json]

No step runs, so this is the most that the host can supply. The time includes reading the shards and
placing each batch on the device. Kernels are compiled or loaded before it starts. On a busy
machine, compare the tokens per CPU second, which sums the time of all threads.
"""

import argparse
import itertools
import json
import logging
import time
from contextlib import closing
from functools import partial

import jax

from pretrain.data.batches import TrainingRows
from pretrain.data.corpus import load_corpus
from pretrain.data.stream import TokenStream
from pretrain.recipes import find_recipe
from pretrain.training.feed import numbered, prefetch, reader_of
from pretrain.training.sharding import own_mesh
from pretrain.training.task import Text
from pretrain.transfer.replay import Replayed

VOCAB_SIZE = 30522
WARMUP_BATCHES = 6
CASES = {
    "gpt": ("gpt-base", {}),
    "gpt-modern": ("gpt-modern-base", {}),
    "bert": ("bert-base", {}),
    "roberta": ("roberta-base", {}),
    "bert-modern": ("bert-modern-base", {}),
    "electra": ("electra-base", {}),
    "xlnet": ("xlnet-base", {}),
    "xlnet-no-memory": ("xlnet-base", {"memory": 0}),
    "t5": ("t5-base", {}),
    "elmo": ("elmo-base", {}),
    "prefix": ("gpt-base", {"objective": "prefix"}),
    "sentence-order": ("bert-base", {"pairs": "order"}),
    "whole-word": ("bert-base", {"masking.unit": "word"}),
    "span-masking": ("bert-base", {"masking.unit": "span"}),
    "infoword": ("bert-base", {"objective": "infoword"}),
    "mass": ("t5-base", {"objective": "mass"}),
    "bart": ("t5-base", {"objective": "bart"}),
    "replay": ("bert-base", {}),
}


def measure_throughput(case, corpus, worker_count, min_seconds):
    name, overrides = CASES[case]
    tokenizer, stream = corpus.tokenizer, TokenStream.join(corpus.train)
    recipe = find_recipe(name, {"vocab_size": tokenizer.vocab_size, **overrides})
    task = recipe.task(tokenizer)
    length = task.window_length(len(stream) / stream.documents)

    def create_text(source):
        rows = TrainingRows([source], length, tokenizer.end_id, seed=0)
        return Text(rows.read, rows.rows_per_epoch, source, 0)

    if case == "replay":
        task = Replayed(task, create_text(corpus.valid), 0.25)
    read = reader_of(stream, partial(task.read, create_text(stream)))
    rows = map(partial(numbered, recipe.batch_size), itertools.count())
    with closing(prefetch(read, itertools.islice(rows, WARMUP_BATCHES), own_mesh())) as batches:
        jax.block_until_ready(list(batches))

    # The queue starts empty and is drained, so exactly the timed batches are counted.
    start, cpu_start, batch_count = time.perf_counter(), time.process_time(), 0
    rows = itertools.takewhile(lambda _: time.perf_counter() - start < min_seconds, rows)
    for batch in prefetch(read, rows, own_mesh(), worker_count):
        jax.block_until_ready(batch)
        batch_count += 1
    tokens = batch_count * recipe.batch_size * recipe.seq_len
    return {
        "case": case,
        "tokens_per_second": tokens / (time.perf_counter() - start),
        "tokens_per_cpu_second": tokens / (time.process_time() - cpu_start),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", help="Raw text or a prepared corpus.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workers", type=int, help="By default, as many as training uses.")
    parser.add_argument("--seconds", type=float, default=2.0, help="The time for each case.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object for each case.")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    corpus = load_corpus(arguments.text, vocab_size=VOCAB_SIZE)
    if not arguments.json:
        print("| Case | Tokens/s | Tokens per CPU second |\n|---|---|---|")
    for case in arguments.cases:
        result = measure_throughput(case, corpus, arguments.workers, arguments.seconds)
        wall, cpu = result["tokens_per_second"] / 1e6, result["tokens_per_cpu_second"] / 1e6
        line = json.dumps(result) if arguments.json else f"| {case} | {wall:.1f}M | {cpu:.1f}M |"
        print(line, flush=True)


if __name__ == "__main__":
    main()
