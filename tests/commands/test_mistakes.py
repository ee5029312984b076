import json
import shutil

import jax
import pytest

from pretrain.training.history import History


@pytest.fixture
def refused(command):
    """Runs a command that must end in one message, before anything is compiled."""

    def run(*words):
        result = command(*words)
        assert (result.returncode, result.stdout) == (1, "")
        assert f"\n{result.stderr}".count("\nError: ") == 1
        assert "Compiling" not in result.stderr
        message = result.stderr.splitlines()[-1]
        assert message.startswith("Error: ")
        return message

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lerning-rate 1", "no --lerning-rate. Did you mean --learning-rate?"),
        ("--micro-batch 1", "Did you mean --compute.micro-batch?"),
        ("--step=5", "Did you mean --steps?"),
        ("--memory 3", "--memory is for xlnet, not gpt"),
        ("--steps many", "--steps cannot be many"),
        ("--steps 0", "greater than 0"),
        ("--steps 1 --epochs 1", "not both"),
        ("--learning-rate nan", "--learning-rate cannot be nan"),
        ("--optimizer.name sgd", "'adamw', 'adafactor' or 'muon'"),
        ("--model.heads 3", "32 cannot be split into 3 heads"),
        ("--mesh.fsdp 3", "does not fit"),
        ("--compute.micro-batch 3", "does not divide"),
        ("--compute.attention cudnn --compute.precision float32", "cudnn kernel does not run"),
        ("--vocab-size 8000", "too little text for a vocabulary of 8000. Use --vocab-size"),
        ("--batch-size 8000", "fewer than one batch"),
        ("--weights 1 2", "one number for each source"),
        ("--seq-len 1000000000000", "less than or equal to 1048576"),
        ("--tokenizer ./nowhere", "Cannot read the tokenizer"),
        ("--valid nowhere.txt", "nowhere.txt does not exist"),
        ("--seed", "expected one argument"),
    ],
)
def test_a_bad_flag_gets_one_message_and_leaves_no_run(
    flags, message, refused, train_words, tmp_path
):
    assert message in refused(*train_words(tmp_path / "run", *flags.split()))
    assert not (tmp_path / "run").exists()


def test_an_empty_or_missing_file(refused, train_words, tmp_path):
    file = tmp_path / "text.txt"
    assert f"{file} does not exist" in refused(*train_words(tmp_path / "run", data=file))
    file.touch()
    assert f"{file} holds no text" in refused(*train_words(tmp_path / "run", data=file))
    assert not (tmp_path / "run").exists()


def test_unknown_names(refused, stories, tmp_path):
    assert "no command trian. Did you mean train?" in refused("trian")
    assert "RECIPE, --data, --out. An example is: pretrain train " in refused("train")
    assert "mean gpt-mini" in refused("train", "gpt-min", "--data", stories, "--out", tmp_path)
    assert "not a config" in refused("train", stories, "--data", stories, "--out", tmp_path)
    assert "--out" in refused("train", "gpt-mini", "--data", stories)
    assert "does not exist" in refused("generate", tmp_path / "nothing")
    assert "none of these" in refused("evaluate", tmp_path, "--data", stories)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train gpt-tiny --lr 1", "Use --learning-rate."),
        ("train gpt-tiny --model runs/first", "with --init."),
        ("finetune classify --data reviews.csv", "Use --train."),
        ("predict --model runs/first", "MODEL is given without --model. An example is: "),
    ],
)
def test_a_flag_from_elsewhere_is_answered_with_ours(words, message, refused):
    assert message in refused(*words.split())


def test_someone_elses_files_are_left_alone(
    refused, train_words, trained, stories, tmp_path, snapshot
):
    (tmp_path / "config.json").write_text("mine")
    before = snapshot(tmp_path)
    assert "holds other files, such as config.json" in refused(*train_words(tmp_path))
    assert "is a file" in refused(*train_words(tmp_path / "config.json"))
    assert "not an empty folder" in refused("export", trained, "--out", tmp_path)
    assert "not a corpus" in refused("prepare", "--data", stories, "--out", tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 1", "--seed from 0 to 1"),
        (
            "--batch-size 16 --model.layers 3",
            "--batch-size from 8 to 16, --model.layers from 2 to 3",
        ),
        ("--vocab-size 440", "--vocab-size from 450 to 440"),
        ("--optimizer.name muon", "--optimizer.name from adamw to muon"),
        ("--steps 20", "already at step 150"),
    ],
)
def test_another_run_is_refused_by_name(flags, message, refused, train_words, trained, snapshot):
    before = snapshot(trained)
    assert message in refused(*train_words(trained, *flags.split()))
    assert snapshot(trained) == before


def test_a_run_is_tied_to_its_texts_content_and_not_to_its_path(
    refused, command, train_words, trained, stories, tmp_path
):
    run, text = shutil.copytree(trained, tmp_path / "run"), tmp_path / "copy.jsonl"
    shutil.copy(stories, text)
    assert command(*train_words(run, "--steps", 150, data=text)).returncode == 0
    text.write_text(stories.read_text().replace("apple", "river", 1))
    assert "--data had other content" in refused(*train_words(run, "--steps", 151, data=text))


def test_a_run_that_never_took_a_step_is_replaced(command, steady_words, trained, tmp_path):
    for name in ("pretrain-run.json", "config.json", "tokenizer.model"):
        shutil.copy(trained / name, tmp_path)
    assert "has not saved a checkpoint yet" in command("generate", tmp_path).stderr
    assert command(*steady_words(tmp_path, "--steps", 1)).returncode == 0


def test_a_vocabulary_size_is_not_ignored(refused, train_words, trained, stories, tmp_path):
    flags = ["--tokenizer", trained, "--vocab-size", 4096]
    assert "has 450 tokens" in refused(*train_words(tmp_path, *flags))
    assert "has 450 tokens" in refused("prepare", "--data", stories, "--out", tmp_path, *flags)


def test_a_damaged_or_later_checkpoint(refused, trained, tmp_path):
    folder = shutil.copytree(trained / "checkpoints" / "150", tmp_path / "checkpoint")
    for file in folder.glob("params/**/d/*"):
        file.write_bytes(file.read_bytes()[:100])
    assert f"{folder} cannot be read" in refused("generate", folder)
    (folder / "manifest" / "metadata").write_text(json.dumps({"format": 2}))
    assert "later version" in refused("generate", folder)


def test_a_path_that_orbax_would_take_for_a_pattern(refused, train_words, trained, tmp_path):
    out = tmp_path / "try[1]" / "run"
    assert "without [" in refused(*train_words(out))
    assert "without [" in refused("export", trained, "--out", out, "--format", "orbax")
    assert not out.parent.exists()


def test_running_out_of_memory_names_the_settings_that_help(
    refused, train_words, tmp_path, monkeypatch
):
    def too_large(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: allocating 9000000000 bytes")

    monkeypatch.setattr(History, "resume", too_large)
    assert "--compute.micro-batch" in refused(*train_words(tmp_path))
