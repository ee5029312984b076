"""Trains the same models with pretrain.fasttext, the original fastText and gensim.

    python benchmarks/fasttext_peers.py DATA FOLDER hs softmax --systems ours original --seeds 0 1 2

DATA holds the corpora, and FOLDER gets their normalised copies. Each run has a process of its own,
and prints a line of JSON. `seconds` is the time from the file to the trained model.

gensim 4.4.0 does not build on Python 3.14, so the `peers` extra omits it. Run it on 3.13:

    uv run --no-project --python 3.13 --with gensim \\
        benchmarks/fasttext_peers.py DATA FOLDER skipgram cbow --systems gensim
"""

import argparse
import importlib
import importlib.util
import itertools
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from fasttext_corpora import vector_scores, write_corpora

TOPICS = {"epoch": 25, "lr": 0.5, "wordNgrams": 2}
JOBS = {
    "hs": ("cooking", {"epoch": 100, "lr": 1.0, "wordNgrams": 3, "loss": "hs"}),
    "softmax": ("cooking", {"epoch": 25, "lr": 1.0, "wordNgrams": 2}),
    "ova": ("cooking", {"epoch": 25, "lr": 0.5, "wordNgrams": 2, "loss": "ova"}),
    "ova-long": ("cooking", {"epoch": 150, "lr": 0.3, "wordNgrams": 3, "loss": "ova"}),
    "autotune": ("cooking", {"autotuneDuration": 60}),
    "ag_news": ("ag_news", TOPICS),
    "dbpedia": ("dbpedia", TOPICS),
    "thucnews": ("thucnews", TOPICS),
    "skipgram": ("enwiki", {"model": "skipgram", "epoch": 1}),
    "cbow": ("enwiki", {"model": "cbow", "epoch": 1}),
    "skipgram-long": ("enwiki", {"model": "skipgram"}),
    "cbow-long": ("enwiki", {"model": "cbow"}),
}
MODULES = {
    "ours": "pretrain.fasttext",
    "jax": "pretrain.fasttext",
    "original": "fasttext",
    "gensim": "gensim.models",
}
# Each of the original's threads initialises a tenth of the input matrix.
ORIGINAL_THREADS = 10


def train(module, system: str, path: str, settings: dict):
    if system == "gensim":
        return module.FastText(
            corpus_file=path,
            sg=settings["model"] == "skipgram",
            epochs=settings.get("epoch", 5),
            workers=settings["thread"],
            seed=settings["seed"],
            alpha=0.05,
            sample=1e-4,
            ns_exponent=0.5,
        ).wv
    if "model" not in settings:
        return module.train_supervised(path, **settings)
    if system == "original":
        # Its function takes no seed, though its defaults hold one.
        module.FastText.unsupervised_default["seed"] = settings.pop("seed")
    return module.train_unsupervised(path, **settings)


def seconds_of(function, *arguments) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def prediction_times(model, system: str, folder: Path) -> dict[str, float]:
    large = folder / "cooking.large"
    lines = large.read_text(encoding="utf-8").split("\n")[:-1]
    # The original's predict fails on a string under NumPy 2, so it gets a list of one.
    singles = [[line] if system == "original" else line for line in lines[:3000]]
    return {
        "test_seconds": seconds_of(model.test, str(large)),
        "predict_seconds": seconds_of(model.predict, lines),
        "line_microseconds": seconds_of(list, map(model.predict, singles)) / len(singles) * 1e6,
    }


def measure(options: argparse.Namespace, job: str, seed: int, system: str) -> dict:
    corpus, settings = JOBS[job]
    valid = str(options.folder / f"{corpus}.valid")
    threads = options.threads or (ORIGINAL_THREADS if system == "original" else os.cpu_count())
    settings = settings | {"seed": seed, "thread": threads, "verbose": 0}
    if job == "autotune":
        settings["autotuneValidationFile"] = valid
    if system == "jax":
        settings |= {"backend": "jax", "batch": options.batch}

    result = {"import_seconds": seconds_of(importlib.import_module, MODULES[system])}
    started, used = time.perf_counter(), time.process_time()
    module = sys.modules[MODULES[system]]
    model = train(module, system, str(options.folder / f"{corpus}.train"), settings)
    result["seconds"] = time.perf_counter() - started
    result["cpu_seconds"] = time.process_time() - used
    result["peak_megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    if corpus != "enwiki":
        asked = {"k": -1, "threshold": 0.5} if job == "ova-long" else {}
        _, result["precision"], result["recall"] = model.test(valid, **asked)
    elif job.endswith("-long"):
        words = model.index_to_key if system == "gensim" else model.words
        result |= vector_scores(model.__getitem__, words, options.data)
    if options.predict:
        result |= prediction_times(model, system, options.folder)
    names = {"job": job, "system": system, "seed": seed, "threads": threads}
    return names | {name: round(value, 4) for name, value in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--systems", nargs="+", choices=MODULES, default=["ours", "original"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--batch", type=int, default=0, help="Of the JAX back end.")
    parser.add_argument("--predict", action="store_true", help="Time prediction too.")
    parser.add_argument("--only", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options, *options.only)), flush=True)
        return
    if "gensim" in options.systems and not importlib.util.find_spec("gensim"):
        parser.error("--systems gensim: gensim is not installed. See the uv command in --help.")
    write_corpora(options.data, options.folder)
    for run in itertools.product(options.jobs, options.seeds, options.systems):
        subprocess.run([sys.executable, *sys.argv, "--only", json.dumps(run)], check=True)


if __name__ == "__main__":
    main()
