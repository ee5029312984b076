import random
import signal
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import pretrain

STEPS = 240  # More than an epoch.
FLAGS = ["--steps", STEPS, "--save-every", 20, "--eval-every", 70, "--keep", 2]
FLAGS += ["--model.dropout", 0.1, "--compute.micro-batch", 4]

# Python reports each of its file operations to an audit hook before carrying it out.
KILL_AT = """
import os, re, signal, sys
awaited = {patterns!r}
def hook(event, arguments):
    if event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree"):
        if awaited and re.search(awaited[0], f"{{event}} {{arguments}}"):
            awaited.pop(0)
        if not awaited:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
"""


@pytest.fixture
def outcome(metrics_of):
    def read(run):
        arrays = []
        with ocp.PyTreeCheckpointer() as reader:
            for item in (
                run / "checkpoints" / str(STEPS) / name for name in ("params", "optimizer")
            ):
                tree = reader.metadata(item).item_metadata.tree
                as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
                arrays += jax.tree.leaves(reader.restore(item, restore_args=as_numpy))
        assert len(arrays) == 3 * 20 + 1
        return {
            "arrays": [array.tobytes() for array in arrays],
            "record": [(e["step"], e["loss"], e.get("valid_loss")) for e in metrics_of(run)],
            "checkpoints": sorted(path.name for path in (run / "checkpoints").iterdir()),
        }

    return read


@pytest.fixture
def unbroken(start, train_words, outcome, tmp_path_factory):
    run = tmp_path_factory.getbasetemp() / "unbroken"
    if not run.exists():
        said = (process := start(train_words(run, *FLAGS))).communicate()[1]
        assert (process.returncode, "Warning" in said) == (0, False), said
    return outcome(run)


def wait_for_step(process, step):
    for line in process.stderr:
        if line.startswith("step ") and int(line.split()[1].split("/")[0]) >= step:
            return
    pytest.fail("The run ended early.")


def test_after_kill_9_anywhere_the_same_command_ends_bit_identical(
    start, train_words, unbroken, outcome, tmp_path
):
    words = train_words(tmp_path, *FLAGS)

    def kill_at(*patterns):
        process = start(words, KILL_AT.format(patterns=list(patterns)), stderr=None)
        assert process.wait() == -signal.SIGKILL
        return {path.name for path in tmp_path.glob("checkpoints/*")}

    kill_at("rename .*pretrain-run.json")
    assert kill_at(r"rename .*checkpoints/20\.orbax") == {"20.orbax-checkpoint-tmp"}
    assert "60" not in kill_at(r"rename .*checkpoints/60'")
    # Half of the oldest checkpoint is deleted.
    assert {"20", "40", "60"} <= kill_at(r"rmtree .*checkpoints/20'", *["os.remove"] * 6)
    kill_at("rename .*metrics.jsonl")

    process = start(words)
    wait_for_step(process, 150)
    process.kill()
    process.wait()
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 1')

    assert start(words, stderr=None).wait() == 0
    assert outcome(tmp_path) == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_many_kills_at_random_moments(seed, start, train_words, unbroken, outcome, tmp_path):
    draw, words, kills = random.Random(seed), train_words(tmp_path, *FLAGS), 0
    while True:
        at_a_file = KILL_AT.format(patterns=[f"{tmp_path}|remove|rmdir"] * draw.randint(1, 80))
        process = start(words, at_a_file if kills % 2 else "")
        if not kills % 2 and "Compiling\n" in process.stderr:
            time.sleep(draw.uniform(0, 1.2))
            process.kill()
        _, said = process.communicate()
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL, said
        kills += 1
        assert kills < 200
    assert kills >= 3
    result = outcome(tmp_path)
    # A kill after the last save may leave an old checkpoint undeleted.
    assert (result["arrays"], result["record"]) == (unbroken["arrays"], unbroken["record"])


def test_ctrl_c_and_sigterm_save_and_exit_and_a_live_run_is_not_shared(
    start, train_words, unbroken, outcome, tmp_path, metrics_of
):
    words = train_words(tmp_path, *FLAGS)
    for number, step in ((signal.SIGINT, 5), (signal.SIGTERM, 100)):
        process = start(words)
        wait_for_step(process, step)
        process.send_signal(signal.SIGSTOP)
        if number == signal.SIGINT:
            assert "Another process is training" in start(words).communicate()[1]
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        _, said = process.communicate()
        last = metrics_of(tmp_path)[-1]["step"]
        assert process.returncode == 128 + number
        assert said.endswith(f"The same command resumes from step {last}.\n")
        assert (tmp_path / "checkpoints" / str(last)).is_dir()
    assert start(words, stderr=None).wait() == 0
    assert outcome(tmp_path) == unbroken


def test_a_hang_up_saves_though_nobody_reads_the_messages_any_more(
    start, train_words, tmp_path, metrics_of
):
    process = start(train_words(tmp_path, *FLAGS, "--save-every", 10**6))
    wait_for_step(process, 5)
    process.send_signal(signal.SIGSTOP)
    process.stderr.close()
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGCONT)
    assert process.wait() > 0
    assert (tmp_path / "checkpoints" / str(metrics_of(tmp_path)[-1]["step"])).is_dir()


def test_a_signal_during_the_last_evaluation_is_not_lost(steady, tmp_path, monkeypatch):
    def evaluate(*_):
        signal.raise_signal(signal.SIGTERM)
        return {"loss": 1.0}

    monkeypatch.setattr("pretrain.training.evaluation.Evaluator.__call__", evaluate)
    with pytest.raises(pretrain.Interrupted, match="had finished"):
        steady(tmp_path, steps=2)
    assert (tmp_path / "checkpoints" / "2").is_dir()
