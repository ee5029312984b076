"""The share of training time that goes to checkpoints and to input.

    python benchmarks/waiting.py CORPUS [RECIPE] [--stretch STEPS]

One run alternates stretches of steps that follow a save with ones that do not. What a save costs is
then set against the default time between saves.
"""

import argparse
import json
import logging
import tempfile
import time
from pathlib import Path

import numpy as np

import pretrain
from pretrain.training.loop import LoopSettings

SAVES = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus")
    parser.add_argument("recipe", nargs="?", default="gpt-mini")
    parser.add_argument("--stretch", type=int, default=10, help="It must outlast a save.")
    given = parser.parse_args()
    stretch, usual = given.stretch, LoopSettings()
    logging.getLogger("pretrain").setLevel(logging.WARNING)
    steps = 2 * stretch * (SAVES + 1)
    settings = {"steps": steps, "log_every": stretch, "save_every": 2 * stretch, "eval_batches": 1}
    with tempfile.TemporaryDirectory() as out:
        pretrain.train(given.recipe, given.corpus, out, eval_every=steps, **settings)
        lines = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
        started = time.perf_counter()
        pretrain.train(given.recipe, given.corpus, out, eval_every=steps, **settings)
        print(f"Opening the run and restoring it: {time.perf_counter() - started:.2f} s")

    seconds = np.array([lines[0]["tokens"] / line["tokens_per_second"] for line in lines[2:]])
    saving, plain = seconds[::2], seconds[1::2]
    between = min(usual.save_every * np.median(plain) / stretch, 60 * usual.save_minutes)
    for name, values in {
        "A save, in seconds": saving - plain,
        f"Saves every {between:.0f} s, in percent": 100 * (saving - plain) / between,
        "Waiting for input, in percent": [100 * line["input_wait"] for line in lines[2:]],
    }.items():
        print(f"{name}: {np.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
