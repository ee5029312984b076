"""Seeded kills of any process at any moment change nothing in the result."""

import json
import os
import random
import signal

import pytest

FLAGS = ["--save-every", 5, "--eval-every", 12, "--keep", 2, "--peer-timeout", 20]
FLAGS += ["--model.dropout", 0.1, "--mesh.fsdp", 2]

# The victim signals itself, some time after the given occurrence of an event.
KILL = """
import os, re, sys, threading
left = {occurrence}
def count():
    global left
    left -= 1
    if left == 0:
        threading.Timer({delay}, os.kill, [os.getpid(), {signal}]).start()
def counted(function):
    return lambda *given, **named: (count(), function(*given, **named))[1]
if PROCESS == {victim}:
    from pretrain.hosts import team
    from pretrain.training import history, monitor
    owner, name = {{
        "start-up": (team.Watch, "__init__"),
        "restore": (history.History, "resume"),
        "step": (monitor.Monitor, "add"),
        "save": (history.History, "save"),
    }}[{moment!r}]
    setattr(owner, name, counted(getattr(owner, name)))
"""
MOMENTS = {"start-up": (1, 0.5), "restore": (1, 0.5), "step": (7, 0.01), "save": (2, 0.25)}


def outcome(run, steps, metrics_of):
    manifest = json.loads((run / "checkpoints" / str(steps) / "manifest" / "metadata").read_text())
    record = [(e["step"], e["loss"], e.get("valid_loss")) for e in metrics_of(run)]
    assert [step for step, _, _ in record] == list(range(1, steps + 1))
    return manifest["checksums"], record


def kill_at(moment, victim, occurrence, delay, number):
    return KILL.format(
        victim=victim, moment=moment, occurrence=occurrence, delay=delay, signal=int(number)
    )


def test_a_run_that_is_killed_in_a_save_repeats_its_steps_exactly(
    start_hosts, finish, train_words, metrics_of, tmp_path
):
    words = train_words(tmp_path, "--steps=17", *FLAGS, "--peer-timeout=8", "--model.layers=1")
    # These few steps take far less time than optimising their code would.
    flags = os.environ["XLA_FLAGS"] + " --xla_backend_optimization_level=0"
    options = {"devices": 1, "env": os.environ | {"XLA_FLAGS": flags}}
    # As the third save begins, the first is whole and the second is usually under way.
    kill = kill_at("save", 1, 3, 0, signal.SIGKILL)
    results = finish(start_hosts(words, before=kill, **options), 120)
    assert [result.returncode for result in results] == [75, -signal.SIGKILL], results
    first = [entry["loss"] for entry in metrics_of(tmp_path)]

    results = finish(start_hosts(words, **options), 120)
    assert [result.returncode for result in results] == [0, 0], results
    assert "Resuming from step" in results[0].stderr
    assert not list((tmp_path / "checkpoints").glob("damaged*"))
    _, record = outcome(tmp_path, 17, metrics_of)
    assert len(first) > 10 and [loss for _, loss, _ in record[: len(first)]] == first


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 5))
def test_a_run_that_is_killed_again_and_again_ends_as_the_unbroken_one(
    seed, start_hosts, finish, train_words, metrics_of, tmp_path
):
    draw, kills = random.Random(seed), 14
    steps = 15 * kills + 20
    kinds = [(m, s) for m in MOMENTS for s in (signal.SIGKILL, signal.SIGTERM)]
    plan = (kinds * 2)[-kills:]
    draw.shuffle(plan)

    def run(name, before=""):
        words = train_words(tmp_path / name, "--steps", steps, *FLAGS)
        return finish(start_hosts(words, devices=1, before=before), 120)

    for moment, signal_number in plan:
        most, longest = MOMENTS[moment]
        drawn = draw.randrange(2), draw.randint(1, most), draw.uniform(0, longest)
        results = run("broken", kill_at(moment, *drawn, signal_number))
        # Each says "start me again". JAX aborts a process whose coordinator has died.
        statuses = {result.returncode for result in results}
        assert statuses <= {75, 143, -signal_number, -signal.SIGABRT}, (moment, results)

    for name in ("broken", "unbroken"):
        results = run(name)
        assert [result.returncode for result in results] == [0, 0], results
    assert not list((tmp_path / "broken" / "checkpoints").glob("damaged*"))
    assert outcome(tmp_path / "broken", steps, metrics_of) == outcome(
        tmp_path / "unbroken", steps, metrics_of
    )
