"""Times tokenising a corpus beside `datasets.map` with a fast tokenizer of the same vocabulary.

    python benchmarks/prepare.py SOURCE

Both read the same JSONL file, use all cores and write the same ids to the disk.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import datasets
import transformers
from turns import python

from pretrain.data.corpus import prepare_corpus
from pretrain.data.settings import Reading
from pretrain.data.sources import find_source
from pretrain.data.tokenizer import Tokenizer, train_tokenizer
from pretrain.hf.tokenizer import write_tokenizer

# A process starts with the peak of its parent, so the command's parent is a small one.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_pretrain(folder: Path, out: Path) -> int:
    tokenizer = Tokenizer.load(folder)
    corpus = prepare_corpus(
        [folder / "text.jsonl"], out, tokenizer=tokenizer, vocab_size=tokenizer.vocab_size
    )
    return sum(len(stream) - stream.documents for stream in [*corpus.train, corpus.valid])


def run_datasets(folder: Path, out: Path) -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = datasets.Dataset.from_json(str(folder / "text.jsonl"), cache_dir=str(out))
    encoded = texts.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False),
        batched=True,
        remove_columns="text",
    )
    return sum(len(chunk.flatten()) for chunk in encoded.data["input_ids"].chunks)


def peak_memory(folder: Path, copies: int) -> float:
    """Of the command, with the tokenizer given. Linux counts it in kilobytes."""
    with (source := folder / f"{copies}.jsonl").open("wb") as file:
        file.writelines([(folder / "text.jsonl").read_bytes()] * copies)
    words = ["prepare", "--data", source, "--tokenizer", folder, "--out", folder / f"out-{copies}"]
    return int(python("-c", MEASURED, sys.executable, "-m", "pretrain", *words)().stdout) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--vocab-size", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    source = find_source(arguments.source, Reading())

    with tempfile.TemporaryDirectory() as scratch:
        folder, megabytes = Path(scratch), 0.0
        with (folder / "text.jsonl").open("w", encoding="utf-8") as file:
            for document in source.documents():
                megabytes += len(document.encode()) / 1e6
                print(json.dumps({"text": document}, ensure_ascii=False), file=file)
        started = time.perf_counter()
        tokenizer = train_tokenizer(source.documents(), arguments.vocab_size)
        print(f"{megabytes:.1f} MB. Tokenizer trained in {time.perf_counter() - started:.1f} s")
        tokenizer.save(folder)
        write_tokenizer(tokenizer, folder, max_length=10**9)

        runs = {"pretrain": run_pretrain, "datasets.map": run_datasets}
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        counts = set()
        for turn in range(arguments.rounds):
            for name, run in runs.items():
                started = time.perf_counter()
                counts.add(run(folder, folder / f"{name}-{turn}"))
                seconds[name].append(time.perf_counter() - started)
        for copies in (1, 10):
            print(
                f"Peak memory for the text {copies} time(s): {peak_memory(folder, copies):.0f} MB"
            )

    if len(counts) > 1:
        raise SystemExit(f"The runs disagree on the number of tokens: {sorted(counts)}.")
    for name, times in seconds.items():
        print(f"{name:14}{megabytes / statistics.median(times):6.1f} MB/s")
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    print(f"ratio {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})")


if __name__ == "__main__":
    main()
