import json
import math
import os
import pty
import shutil
import time
from contextlib import redirect_stderr
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import pretrain
from pretrain import cli
from pretrain.training import hardware


def saved_steps(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


@pytest.mark.quick
def test_a_run_learns_and_leaves_its_record(trained, metrics_of):
    metrics = metrics_of(trained)
    assert [entry["step"] for entry in metrics] == list(range(1, 151))
    assert metrics[0]["loss"] == pytest.approx(math.log(450), abs=0.1)
    assert metrics[-1]["valid_loss"] < 1.5
    assert [entry["step"] for entry in metrics if "valid_loss" in entry] == [50, 100, 150]
    assert all(entry["tokens_per_second"] > 0 and entry["input_wait"] <= 1 for entry in metrics)
    assert saved_steps(trained) == [50, 100, 150]
    (events,) = (trained / "tensorboard").iterdir()
    assert events.read_bytes().count(b"gradient_norm") == 150


def test_retention_saving_by_time_profiling_and_mfu(steady, tmp_path, monkeypatch, metrics_of):
    monkeypatch.setitem(hardware.PEAK_FLOPS, jax.devices()[0].device_kind, 1e12)
    steady(tmp_path, steps=11, save_minutes=1e-9, keep=2, keep_every=4, profile=True, log_every=5)
    assert saved_steps(tmp_path) == [4, 8, 10, 11]
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    entries = metrics_of(tmp_path)
    assert [entry["step"] for entry in entries] == [5, 10, 11]
    flops = 6 * 40_896 + 12 * 2 * 32 * 32
    speed = entries[0]["tokens_per_second"]
    assert entries[0]["mfu"] == pytest.approx(speed * flops / (1e12 * jax.device_count()))

    for steps in (12, 13):
        steady(tmp_path, steps=steps, keep=1)
        assert saved_steps(tmp_path) == [4, 8, steps]


def test_a_resume_may_change_how_it_runs_and_says_so(trained, train, tmp_path, capsys, metrics_of):
    run = shutil.copytree(trained, tmp_path / "moved")
    mesh = {"fsdp": 2, "tensor": 2} if jax.device_count() == 8 else {}
    train(run, steps=160, learning_rate=1e-3, mesh=mesh, compute={"micro_batch": 1})
    said = capsys.readouterr().err
    for change in ("--steps from 150 to 160", "--learning-rate from 0.01 to 0.001", "micro-batch"):
        assert change in said
    metrics = metrics_of(run)
    assert [entry["step"] for entry in metrics] == list(range(1, 161))
    assert metrics[150]["loss"] < 1.5


def test_a_finished_run_is_left_as_it_is(trained, train, tmp_path, metrics_of, snapshot):
    run = shutil.copytree(trained, tmp_path / "run")
    before = snapshot(run / "checkpoints")
    assert train(run, steps=150) == metrics_of(trained)[-1]
    assert snapshot(run / "checkpoints") == before
    assert (run / "config.json").read_text() == (trained / "config.json").read_text()


def test_a_saved_config_and_a_prepared_corpus_repeat_a_run(trained, stories, tmp_path, metrics_of):
    pretrain.prepare(stories, tmp_path / "corpus", vocab_size=450)
    pretrain.train(trained / "config.json", tmp_path / "corpus", tmp_path / "run")
    losses = [[entry["loss"] for entry in metrics_of(run)] for run in (trained, tmp_path / "run")]
    assert losses[0] == losses[1]


def test_epochs_and_weights_decide_the_length_and_the_mixture(steady, stories, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("".join(f"{number * 7919 % 1000} " for number in range(5000)))
    corpus = pretrain.prepare([stories, other], tmp_path / "corpus", vocab_size=450)
    rows = sum(-(-len(stream) // 32) for stream in corpus.train)
    losses = []
    for weights in ([1, 0], [0, 1]):
        options = {"valid": stories, "epochs": 0.25, "weights": weights}
        metrics = steady(tmp_path / str(weights[0]), data=tmp_path / "corpus", **options)
        assert metrics["step"] == math.ceil(rows / 4 / 8)
        losses.append(metrics["valid_loss"])
    assert losses[0] < losses[1] - 1


@pytest.mark.parametrize("steps", [5, 100])
def test_a_run_that_diverges_stops_with_the_cause_and_saves_nothing_bad(
    steps, steady, tmp_path, metrics_of
):
    with pytest.raises(pretrain.Diverged, match=r"not finite.*--learning-rate"):
        steady(tmp_path, steps=steps, learning_rate=1e30, save_every=1)
    assert saved_steps(tmp_path) == [1]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(pretrain.load(tmp_path).params))
    assert metrics_of(tmp_path)[-1]["loss"] is None
    assert len(metrics_of(tmp_path)) == min(steps, 11)


def test_beyond_2_to_the_32_tokens_a_late_step_resumes_at_once_with_its_own_rows(
    steady, stories, tmp_path, metrics_of, monkeypatch
):
    from pretrain.data.stream import TokenStream

    corpus, run = tmp_path / "corpus", tmp_path / "run"
    pretrain.prepare(stories, corpus, vocab_size=450)
    manifest = json.loads((corpus / "pretrain-corpus.json").read_text())
    shard = manifest["train"][0]["shards"][0]
    shard[1] = 2**35
    os.truncate(corpus / manifest["build"] / shard[0], 2 * shard[1])
    (corpus / "pretrain-corpus.json").write_text(json.dumps(manifest))

    started, late = time.monotonic(), 10**8
    steady(run, data=corpus, steps=2)
    (run / "checkpoints" / "2").rename(run / "checkpoints" / str(late))
    starts, read = [], TokenStream.read_rows
    monkeypatch.setattr(TokenStream, "read_rows", lambda s, a, b: starts.extend(a) or read(s, a, b))
    steady(run, data=corpus, steps=late + 3)
    assert time.monotonic() - started < 120  # Far from any walk over the rows or the steps.

    assert metrics_of(run)[-1]["tokens"] == (late + 3) * 8 * 32
    rows = pretrain.data.batches.TrainingRows(
        pretrain.data.store.open_corpus(corpus).train, 32, 1, seed=0
    )
    right = {rows.locate(row)[1] * 32 - 1 for row in range(late * 8, (late + 3) * 8)}
    assert right <= set(starts)
    assert sum(start > 2**32 for start in right) > 12


def test_a_terminal_gets_a_bar_and_anything_else_plain_lines(
    command, steady_words, tmp_path, monkeypatch
):
    plain = command(*steady_words(tmp_path / "plain", "--steps", 3)).stderr
    assert "step 2/3  loss" in plain
    assert "\x1b" not in plain

    ours, theirs = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(theirs, "w", encoding="utf-8") as terminal, redirect_stderr(terminal):
        assert cli.run(steady_words(tmp_path / "bar", "--steps", 3)) == 0
        shown = os.read(ours, 2**16).decode()
    assert all(part in shown for part in ("━", "3/3", "loss", "tokens/s", "left"))
    assert "step 2/3" not in shown


def test_the_demo_trains_saves_and_prints(command, tmp_path, monkeypatch):
    # Parsing the whole library takes seconds. The language reference is text enough.
    library = {"stdlib": Path(json.__file__).parent}
    monkeypatch.setattr("pretrain.api.demo.sysconfig", SimpleNamespace(get_path=library.get))
    result = command("demo", "--out", tmp_path, "--steps", 3)
    assert result.returncode == 0
    assert result.stdout.startswith("Held-out loss: ")
    assert "\nSample: Return a" in result.stdout
    assert saved_steps(tmp_path) == [3]
    resumed = command("demo", "--out", tmp_path, "--steps", 3)
    assert "already finished" in resumed.stderr
    assert resumed.stdout == result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bits"), [("enwiki", 2.6), ("zhwiki", 3.2)])
def test_real_text_is_learnt_with_the_defaults(name, bits, shared_data, start, tmp_path):
    data, valid = (str(shared_data / name / f"{part}.txt.gz") for part in ("train", "valid"))
    words = ["train", "gpt-mini", "--data", data, "--valid", valid, "--out", str(tmp_path)]
    assert start([*words, "--steps", "150"], stderr=None).wait() == 0
    assert pretrain.evaluate(tmp_path, valid)["bits_per_byte"] < bits
