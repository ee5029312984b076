"""Times pretraining beside transformers + PyTorch, in alternating runs on a CPU.

    python benchmarks/step.py [--recipes bert-mini t5-mini ...] [--rounds 5]

Ours is `pretrain.train` with AdamW, reading a corpus and writing metrics. The peer gets the same
model and optimizer, no dropout, and a batch that is already in memory. For a GPU, see
accelerator.py.
"""

import argparse
import functools
import json
import logging
import multiprocessing
import os
import random
import resource
import statistics
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.table import Table

OURS, FASTEST, DEFAULT = "pretrain", "PyTorch, bf16 + compile + fused", "PyTorch, f32 eager"
KEEPING = "The same, with our setting of malloc"
GIB = 2**30


def as_published(name: str) -> dict:
    """Small recipes have their own optimizer and masks. The peer is matched with the papers'."""
    masks = {"masking.rate": 0.15} if name.startswith("bert") else {}
    return {"optimizer.name": "adamw", "optimizer.relative": False, **masks}


def describe(name: str) -> dict:
    from peers import describe_recipe

    from pretrain.recipes import find_recipe
    from pretrain.training.hardware import find_hardware

    recipe = find_recipe(name, as_published(name))
    work, case = recipe.workload(), describe_recipe(recipe)
    if work.parameters > 5e7:
        # The peers stay loaded side by side, and PyTorch in f32 needs 2 GiB for a long sequence.
        case["batch_size"] = 2048 // recipe.seq_len
    return {
        **case,
        "name": name,
        "steps": max(1, 40_960 // (case["batch_size"] * recipe.seq_len)),
        "flops_per_token": work.flops_per_token,
        "has_bfloat16": find_hardware().has_bfloat16,
    }


def write_text(path: Path) -> None:
    """Made-up words, enough for any vocabulary, in documents of a few hundred tokens."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=6)) for _ in range(60_000)]

    def sentence() -> str:
        return " ".join(draw.choices(words, k=10)) + "."

    documents = (" ".join(sentence() for _ in range(draw.randint(2, 60))) for _ in range(4000))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


def process_peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def time_ours(case: dict, text: Path) -> tuple[float, int]:
    """Tokens a second between two lines of metrics.jsonl, and the peak memory."""
    import pretrain

    logging.getLogger("pretrain").setLevel(logging.WARNING)
    steps = case["steps"]
    with tempfile.TemporaryDirectory() as out:
        # The first stretch warms up, and the steps after the second keep the device as busy.
        settings = {"steps": 2 * steps + 3, "log_every": steps, "eval_batches": 1}
        settings |= as_published(case["name"])
        pretrain.train(case["name"], text, out, batch_size=case["batch_size"], **settings)
        entry = json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[1])
    return entry["tokens_per_second"], process_peak()


@functools.cache
def peer_step(case_json: str, fastest: bool):
    import torch
    import transformers
    from peers import LOSSES, make_step

    transformers.logging.set_verbosity_error()
    case = json.loads(case_json)
    model = LOSSES[case["family"]](case).train()
    forward = torch.compile(model) if fastest else model
    # Without the instructions for it, bfloat16 would slow the peer down.
    return make_step(model, forward, bfloat16=fastest and case["has_bfloat16"], fused=fastest)


def time_peer(case: dict, fastest: bool) -> tuple[float, int]:
    step = peer_step(json.dumps(case), fastest)
    for steps in (3, case["steps"]):  # The first stretch warms up.
        start = time.perf_counter()
        for _ in range(steps):
            step()
    speed = steps * case["batch_size"] * case["seq_len"] / (time.perf_counter() - start)
    return speed, process_peak()


def time_peer_keeping_memory(case: dict) -> tuple[float, int]:
    from pretrain.training.allocator import keeping_memory

    with keeping_memory():
        return time_peer(case, True)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def compare(name: str, text: Path, rounds: int, peers: list[str]) -> None:
    with new_process() as worker:  # Ours opens JAX's devices itself, as the command does.
        case = worker.submit(describe, name).result()
    with ExitStack() as stack:
        workers = {who: stack.enter_context(new_process()) for who in (OURS, *peers)}
        jobs = {
            OURS: (time_ours, case, text),
            FASTEST: (time_peer, case, True),
            KEEPING: (time_peer_keeping_memory, case),
            DEFAULT: (time_peer, case, False),
        }
        speeds: dict[str, list[float]] = {who: [] for who in workers}
        memory = {}
        for number in range(rounds):
            for who, worker in workers.items():
                speed, memory[who] = worker.submit(*jobs[who]).result()
                speeds[who].append(speed)
                print(f"{name}, round {number + 1}: {who} {speed:,.0f}", file=sys.stderr)
    report(case, speeds, memory)


def report(case: dict, speeds: dict[str, list[float]], memory: dict[str, int]) -> None:
    title = (
        f"{case['name']}: vocabulary {case['vocab_size']}, length {case['seq_len']},"
        f" batch {case['batch_size']}, {len(speeds[OURS])} rounds"
    )
    table = Table("", "Tokens/s", "Ours / this (range)", "TFLOP/s", "Peak GiB", title=title)
    for who, measured in speeds.items():
        ratios = [ours / theirs for ours, theirs in zip(speeds[OURS], measured, strict=True)]
        flops = statistics.median(measured) * case["flops_per_token"]
        table.add_row(
            who,
            f"{statistics.median(measured):,.0f}",
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{flops / 1e12:.3g}",
            f"{memory[who] / GIB:.2f}",
        )
    Console(width=110).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", default=["gpt-mini"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fastest-only", action="store_true", help="Leave out f32 eager.")
    arguments = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    peers = [FASTEST, KEEPING] + [DEFAULT] * (not arguments.fastest_only)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PRETRAIN_CACHE"] = folder
        write_text(text := Path(folder, "text.jsonl"))
        for name in arguments.recipes:
            compare(name, text, arguments.rounds, peers)


if __name__ == "__main__":
    main()
