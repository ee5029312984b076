"""What the page holds for each kind of run, and what the command refuses."""

import json
import subprocess
import sys

import numpy as np
import pytest

import pretrain
from pretrain import lease
from pretrain.reporting.confusion import confusion_of
from pretrain.reporting.series import thinned, trend


@pytest.mark.quick
def test_runs_are_overlaid_and_told_apart(made_up, line, page, tmp_path):
    scored = line(2, valid_loss=4.5, valid_watch1_loss=7.25)
    first = made_up(tmp_path / "a" / "run", [line(1), scored], steps=2)
    second = made_up(tmp_path / "b" / "run", [line(1)], steps=2, learning_rate=0.5)
    shown = page(first, second, first)
    assert "2 runs" in shown.text
    assert "a/run finished" in shown.text
    assert "b/run unfinished" in shown.text
    assert "What differs a/run b/run --learning-rate 0.03 0.5 All" in shown.text
    for title in ("Loss", "Learning rate", "Gradient norm", "Tokens per second"):
        assert [each["step"] for each in shown.lines(title)] == [[1, 2], [1]]
    (watched,) = shown.lines("Watched set 1: loss")
    assert (watched["values"], watched["tokens"], watched["seconds"]) == ([7.25], [256], [1.0])


def test_a_live_run_is_read_as_it_is_and_left_alone(made_up, line, page, tmp_path, snapshot):
    with lease.held(run := made_up(tmp_path / "run"), ".pretrain-run.lock"):
        assert "starting" in page(run).text
        made_up(run, [line(1), "\0\0\0" + line(2)[20:], line(3), line(4)[:30]])
        before = snapshot(run)
        shown = page(run)
    assert shown.lines("Loss")[0]["step"] == [1, 3]
    assert "no checkpoint" in shown.text
    assert snapshot(run) == before


def test_a_diverged_run_says_so_and_shows_where(made_up, line, page, tmp_path):
    lines = [line(1), line(2), line(3, loss=1e30), line(4, loss=None, valid_loss=None)]
    shown = page(made_up(tmp_path / "run", lines))
    assert "diverged" in shown.text
    assert shown.lines("Loss")[0]["values"][2:] == [1e30, None]
    assert shown.figures[0]["log"]


def test_the_best_step_is_the_one_that_finetuning_keeps(made_up, line, page, tmp_path):
    scores = [(0.5, 0.9), (0.75, 0.8), (0.75, 0.7), (0.5, 0.1), (0.25, 0.1)]
    lines = [line(n, valid_loss=x, valid_accuracy=a) for n, (a, x) in enumerate(scores, 1)]
    run = made_up(tmp_path / "tuned", lines, family="classify", best_by="accuracy", patience=2)
    shown = page(run, made_up(tmp_path / "base", [line(1)]))
    assert "stopped early" in shown.text
    assert "Latest step 5 Best step 3 Loss 0.1000 0.7000 Accuracy 0.2500 0.7500" in shown.text
    assert [len(figure["lines"]) for figure in shown.figures] == [1] * 10


def test_a_run_and_a_page_in_a_bucket(made_up, line, page, bucket, storage):
    run = made_up(bucket / "run", [line(1), line(2)])
    storage.requests.clear()
    assert page(str(run)).lines("Loss")[0]["step"] == [1, 2]
    assert {method for method, *_ in storage.requests} == {"GET"}
    for _ in range(2):
        assert pretrain.report(str(run), f"{bucket}/report.html").exists()


def test_thinning_keeps_every_kind_of_outlier():
    values = np.random.default_rng(0).normal(5, 0.1, 1_000_003)
    marked = {123_457: 50.0, 123_458: -50.0, 123_459: np.nan, 1_000_001: 1e30}
    values[list(marked)] = list(marked.values())
    places = thinned(values)
    assert len(places) < 1100
    assert {0, *marked, len(values) - 1} <= set(places)
    assert trend(values, places)[1:] == pytest.approx(5, abs=0.3)


@pytest.mark.slow
def test_a_million_steps_make_a_small_page(made_up, line, page, tmp_path):
    lines = (line(n, loss=99.0) if n == 654_321 else line(n) for n in range(1, 1_000_001))
    (loss,) = page(made_up(tmp_path / "long", lines)).lines("Loss")
    assert loss["step"][loss["values"].index(99)] == 654_321
    size = (tmp_path / "report.html").stat().st_size
    page(made_up(tmp_path / "short", [line(1)]))
    assert size - (tmp_path / "report.html").stat().st_size < 300_000


def test_of_500_labels_the_matrix_has_those_that_are_mixed_up():
    labels = list(map(str, range(500)))
    pairs = [(label, label, 9) for label in labels] + [("400", "7", 5), ("400", "499", 1)]
    pairs += [(str(n), str(n + 1), 2) for n in range(100, 200)]
    found = confusion_of(pairs, labels, several=False)
    assert found.matrix["labels"][:2] == ["400", "7"]
    assert found.matrix["labels"][-1] == "(480 others)"
    assert found.matrix["counts"][0] == [9, 5, *[0] * 18, 1]
    assert found.each[0] == ("400", 15, 9, 1.0, 0.6, 0.75)


def test_with_several_labels_each_is_scored_alone():
    pairs = [("a", "a", 3), ("a", None, 1), (None, "a", 3), ("b", "b", 1)]
    found = confusion_of(pairs, ["a", "b", "c"], several=True)
    assert found.matrix is None
    assert found.each == [("a", 4, 6, 0.5, 0.75, 0.6), ("b", 1, 1, 1.0, 1.0, 1.0)]


def test_only_a_report_is_replaced(made_up, line, command, tmp_path):
    run, out = made_up(tmp_path / "run", [line(1)]), tmp_path / "new" / "report.html"
    assert command("report", run, "--out", out).returncode == 0
    made_up(run, [line(1), line(1234)], steps=2000)
    assert command("report", run, "--out", out).returncode == 0
    assert "<b>1,234</b>" in out.read_text()
    out.write_text("<!doctype html>\nmine")
    for taken in (out, run):
        assert "is not a report" in command("report", run, "--out", taken).stderr
    assert out.read_text().endswith("mine")


def test_what_is_no_run_gets_one_message(made_up, command, tmp_path):
    def said(path):
        result = command("report", run, path, "--out", tmp_path / "report.html")
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        return result.stderr

    run, other = made_up(tmp_path / "run"), made_up(tmp_path / "other")
    assert "does not exist" in said(tmp_path / "nothing")
    assert f"as in {tmp_path}/*" in said(tmp_path)
    assert "is not a run" in said(run / "pretrain-run.json")
    for content, cause in (([], "is damaged"), ({"format": 99}, "later version")):
        (other / "pretrain-run.json").write_text(json.dumps(content))
        assert cause in said(other)
    assert not (tmp_path / "report.html").exists()


def test_the_command_does_not_import_jax(made_up, line, tmp_path):
    words = ["report", str(made_up(tmp_path / "run", [line(1)])), f"--out={tmp_path}/report.html"]
    code = f"import sys, pretrain.cli; sys.exit(pretrain.cli.run({words}) or 'jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_a_run_that_diverges_between_two_logged_steps_says_so(train, page, tmp_path):
    with pytest.raises(pretrain.Diverged):
        train(tmp_path / "run", steps=100, learning_rate=1e30, log_every=50)
    assert "diverged" in page(tmp_path / "run").text
