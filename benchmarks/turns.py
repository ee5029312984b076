"""Times calls in alternating rounds, and compares ours with the fastest of the peer's."""

import statistics
import subprocess
import sys
import time
from functools import partial

ROUNDS = 3


def python(*words):
    """A call that runs a whole process."""
    command = [sys.executable, *map(str, words)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def compare(title: str, ours, peers: dict) -> None:
    calls = {"ours": ours, **peers}
    seconds = {name: [] for name in calls}
    for _ in range(1 + ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    # The first round compiles.
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    best = min(peers, key=medians.get)
    ratios = [theirs / own for theirs, own in zip(seconds[best], seconds["ours"], strict=True)][1:]
    print(
        f"{title}: {medians['ours']:.3g} s (first {seconds['ours'][0]:.3g}), the peer ({best})"
        f" {medians[best]:.3g} s (first {seconds[best][0]:.3g}), ratio"
        f" {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )
