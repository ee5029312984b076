import io
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import pretrain.fasttext as fasttext
from pretrain.fasttext.command import COMMANDS

FLAGS = ["-dim", 4, "-bucket", 100, "-lr", 0.5, "-thread", 1]


@pytest.fixture
def run(command, monkeypatch):
    def with_input(*words, typed=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        return command("fasttext", *words)

    return with_input


@pytest.fixture
def saved(run, labelled, tmp_path):
    words = "-input", labelled, "-output", tmp_path / "m", "-maxn", 3, "-minn", 3, "-saveOutput"
    result = run("supervised", *words, *FLAGS, "-loss", "one-vs-all")
    assert (result.returncode, result.stdout) == (0, "")
    return tmp_path / "m.bin"


def numbers(text):
    return np.array(re.findall(r"(?<!\S)-?\d\S*", text), float)


def test_training_and_quantising_write_their_files(run, saved, labelled):
    model = fasttext.load_model(saved)
    assert fasttext.load_vectors(saved.with_suffix(".vec"))[0] == model.words
    assert fasttext.load_vectors(saved.with_suffix(".output"))[0] == model.labels
    flags = "-output", saved.with_suffix(""), "-input", labelled
    assert run("quantize", *flags, "-cutoff", 300, "-retrain", "-qnorm").returncode == 0
    assert fasttext.load_model(saved.with_suffix(".ftz")).test(labelled)[1] > 0.9
    assert run("cbow", *flags, *FLAGS, "-lr", 0.05).returncode == 0
    assert "model cbow\n" in run("dump", saved, "args").stdout


def test_scores_are_printed_as_the_original_prints_them(run, saved, write):
    path = write(["__label__茶 绿茶 茶叶", "__label__fish __label__茶 trout gill", "wine"])
    summary = "N\t2\nP@1\t1\nR@1\t0.667\n"
    assert run("test", saved, path).stdout == summary
    printed = run("test-label", saved, path).stdout
    assert printed.endswith(summary)
    assert "F1-Score : 0.666667  Precision : 1.000000  Recall : 0.500000   __label__茶\n" in printed
    assert "F1-Score : --------  Precision : --------  Recall : --------   __label__🍷\n" in printed


def test_a_file_stdin_and_python_agree_with_or_without_a_last_line_feed(
    run, saved, texts, tmp_path
):
    model, typed = fasttext.load_model(saved), "\n".join(texts)
    (tmp_path / "unended").write_bytes(typed.encode())
    expected = "".join(
        " ".join(f"{label} {chance:g}" for label, chance in zip(*found, strict=True)) + "\n"
        for found in (model.predict(text, 2, 0.4) for text in texts)
    )
    assert run("predict-prob", saved, "-", 2, 0.4, typed=typed + "\n").stdout == expected
    assert run("predict-prob", saved, tmp_path / "unended", 2, 0.4).stdout == expected
    assert (
        run("predict", saved, "-", typed="trout gill\n绿茶").stdout
        == "__label__fish\n__label__茶\n"
    )


def test_vectors_and_neighbours_are_those_of_python(run, saved):
    model = fasttext.load_model(saved)
    for words, typed, expected in [
        (["print-word-vectors"], "wine 未知", [model["wine"], model["未知"]]),
        (["print-sentence-vectors"], "a wine", model.get_sentence_vector("a wine")),
        (["print-ngrams", "ab"], "", [*map(model.get_input_vector, model.get_subwords("ab")[1])]),
        (["nn", 2], "wine\n", [cosine for cosine, _ in model.get_nearest_neighbors("wine", 2)]),
        (["analogies"], "a of\nwine", [pair[0] for pair in model.get_analogies("a", "of", "wine")]),
        (["dump", "output"], "", [5, 4, *model.get_output_matrix().ravel()]),
    ]:
        printed = run(words[0], saved, *words[1:], typed=typed).stdout
        np.testing.assert_allclose(numbers(printed), np.ravel(expected), rtol=1e-4)
    assert "\n</s> 600 word\n" in run("dump", saved, "dict").stdout


def test_a_pipe_gets_each_answer_at_once_and_may_close_early(start, saved):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = start(["fasttext", "predict", str(saved), "-"], **pipes)
    print("trout gill", file=process.stdin, flush=True)
    assert process.stdout.readline() == "__label__fish\n"
    process.stdout.close()
    print("wine", file=process.stdin, flush=True)
    assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give one of fastText's commands"),
        ("test m.bin", "MODEL DATA [K] [THRESHOLD]"),
        ("test m.bin in.vec many", "K must be a whole number"),
        ("test m.vec in.vec", "not a fastText model"),
        ("test m.bin m.bin", "where text is needed"),
        ("predict m.bin missing", "Cannot read missing"),
        ("supervised -input in.vec", "-output PREFIX is missing"),
        ("supervised -input in.vec -output m -epochs 3", "Did you mean -epoch?"),
        ("supervised -input in.vec -output m -lr", "-lr needs a value"),
        ("supervised -input in.vec -output m -lr 1e6", "learning rate"),
        ("supervised -input - -output m", "must be a file"),
        ("supervised -input in.vec -output nowhere/m", "folder is missing"),
        ("supervised -input in.vec -output in", "would be overwritten"),
        ("supervised -input x -output in -autotune-validation in.vec", "would be overwritten"),
        ("supervised -input s3://bucket/x -output m", "not a local path or a gs:// one"),
        ("test . in.vec", "it is not a file"),
        ("quantize -output m -retrain", "needs the training file"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_no_file(
    run, saved, labelled, monkeypatch, snapshot, words, message
):
    monkeypatch.chdir(saved.parent)
    shutil.copy(labelled, "in.vec")
    before, result = snapshot(saved.parent), run(*words.split())
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert snapshot(saved.parent) == before


def test_every_help_starts_with_an_example_and_fits_two_screens(run):
    overview = run("--help").stdout
    assert overview.startswith("usage: pretrain fasttext supervised -input train.txt")
    for name, command in COMMANDS.items():
        assert name in overview
        lines = run(name, "-h").stdout.splitlines()
        assert lines[0] == f"usage: pretrain fasttext {name} {command.example}"
        assert len(lines) <= 48 and max(map(len, lines)) <= 80
    assert re.search(r"-lr +The learning rate.*Default: 0.1\.", run("supervised", "-h").stdout)
