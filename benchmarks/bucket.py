"""Requests and waiting for each batch of a corpus on gs://, against an emulator with latency.

    python benchmarks/bucket.py TEXT

The device is a sleep. The emulator runs in a process of its own, on the same cores.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import time
from functools import partial
from pathlib import Path

LATENCY_SECONDS, STEP_SECONDS = 0.03, 0.1
LENGTH, ROWS, LAST_STEPS, STEPS = 512, 64, 10, 30
CASES = [("gpt", {}), ("bert", {"pairs": "next"}), ("xlnet", {"memory": 256}), ("t5", {})]


def serve(pipe):
    sys.path.append(str(Path(__file__).parents[1] / "tests/storage"))
    import emulator

    storage = emulator.Emulator()
    storage.latency = LATENCY_SECONDS
    pipe.send((storage.environment, storage.new_bucket()))
    while pipe.recv():
        pipe.send(len(storage.requests))


def measure(corpus, family, changes, requests, overlapped=True, steps=STEPS, last=LAST_STEPS):
    from pretrain.data.batches import TrainingRows
    from pretrain.recipes import find_recipe
    from pretrain.training.feed import numbered, prefetch, reader_of
    from pretrain.training.sharding import make_mesh
    from pretrain.training.task import Text

    sizes = {"seq_len": LENGTH, "batch_size": ROWS, "vocab_size": corpus.tokenizer.vocab_size}
    task = find_recipe(f"{family}-mini", sizes | changes).task(corpus.tokenizer)
    stream = corpus.train[0]
    length = task.window_length(len(stream) / stream.documents)
    rows = TrainingRows([stream], length, corpus.tokenizer.end_id, seed=0)
    text = Text(rows.read, rows.rows_per_epoch, stream, 0)
    read = reader_of(stream, partial(task.read, text)) if overlapped else partial(task.read, text)
    batches = (numbered(ROWS, step) for step in range(last + steps))
    before, times = requests(), []
    for _ in prefetch(read, batches, make_mesh((1, 1, 1))):
        times.append(time.monotonic())
        time.sleep(STEP_SECONDS)
    # Batches are read ahead, so the last ones never keep a step waiting.
    waited = (times[steps] - times[0]) / steps - STEP_SECONDS
    return (requests() - before) / len(times), 1000 * waited


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    text = parser.parse_args().text
    pipe, far_end = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=[far_end], daemon=True).start()
    environment, bucket = pipe.recv()
    os.environ.update(environment)

    from pretrain.data import ranges
    from pretrain.data.corpus import load_corpus, prepare_corpus

    def requests():
        pipe.send(True)
        return pipe.recv()

    logging.disable(logging.INFO)
    prepare_corpus(text, bucket, vocab_size=8192)
    print("| Corpus | Family | Requests a batch | Wait a step |\n|---|---|---|---|")

    def report(kind, family, changes, **options):
        figures = measure(load_corpus(bucket, vocab_size=0), family, changes, requests, **options)
        print(f"| {kind} | {family} | {figures[0]:.1f} | {figures[1]:.0f} ms |", flush=True)

    report("small", *CASES[0])
    # In a large corpus no two rows share a block. Here the cache is shrunk to the same effect.
    ranges.SMALL_CORPUS_BYTES, ranges.SMALL_BLOCKS_KEPT = 0, 0
    for family, changes in CASES:
        ranges.SMALL_BLOCKS_KEPT = 2 * ROWS * ("memory" in changes)
        report("large", family, changes)
    report("large, one row at a time", *CASES[0], overlapped=False, steps=2, last=1)


if __name__ == "__main__":
    main()
