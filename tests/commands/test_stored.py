"""What a release has stored must open in every later one. Never make these files again.

To store another kind of run, add it to `RUNS`, and run this file with the release's code.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest

import pretrain

STORED = Path(__file__).parents[1] / "stored" / "format-1"
FLOAT32 = {"compute.precision": "float32"}
TEXT = "red apple and quiet river"
EXAMPLES = [
    {"text": f"{colour} {thing}", "label": colour}
    for colour in ("red", "green")
    for thing in ("apple", "river", "stone", "forest")
]
SAVED_STEP, LAST_STEP = 30, 34
TRANSFORMER = {"model.layers": 1, "model.width": 8, "model.heads": 2, "model.inner_width": 8}
RUNS = {
    "gpt-modern": TRANSFORMER,
    "xlnet": TRANSFORMER | {"memory": 8},
    "electra": TRANSFORMER | {"model.generator_width": 4},
    "t5": TRANSFORMER | {"model.head_size": 4, "optimizer.name": "adafactor"},
    "elmo": {"model.layers": 1, "model.width": 8, "model.cells": 4, "model.classes": 32}
    | {"model.filters": 64, "model.highways": 1, "model.letters": 8, "optimizer.name": "adafactor"},
    "lora": {"lora.rank": 2, "dropout": 0.0},
}


def outputs(name, run):
    if name == "lora":
        (result,) = pretrain.predict(run, [TEXT], **FLOAT32)
        return [result["label"], result["score"]]
    return pretrain.embed(run, [TEXT], **FLOAT32)[0].tolist()


def go_on(name, run, settings):
    """The stored corpus and the stored GPT are what all the others were made from."""
    corpus = shutil.copytree(STORED / "corpus", run.parent / "corpus", dirs_exist_ok=True)
    if name == "lora":
        pretrain.finetune("classify", STORED / "run", EXAMPLES, run, valid=EXAMPLES, **settings)
    else:
        pretrain.train(settings.pop("recipe"), corpus, run, **settings)


def resumed_losses(name, run):
    """By the run's own settings, since those of a named recipe may have changed."""
    settings = {"recipe": run / "config.json"}
    if name == "lora":
        settings = json.loads((run / "config.json").read_text())
        del settings["family"]
    go_on(name, run, settings | {"steps": LAST_STEP, "log_every": 1})
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


@pytest.fixture
def stored(name, tmp_path):
    with tarfile.open(STORED / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "run", json.loads((tmp_path / "recorded.json").read_text())


@pytest.mark.quick
def test_a_stored_run_and_corpus_resume_as_they_did_when_they_were_saved(tmp_path, metrics_of):
    run, corpus = (shutil.copytree(STORED / name, tmp_path / name) for name in ("run", "corpus"))
    pretrain.train(run / "config.json", corpus, run, steps=12)
    losses = [entry["loss"] for entry in metrics_of(run)]
    assert losses == pytest.approx(json.loads((STORED / "losses.json").read_text()), rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_each_kind_of_run_opens_and_gives_its_recorded_outputs(name, stored):
    run, recorded = stored
    assert outputs(name, run) == pytest.approx(recorded["outputs"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RUNS if name != "electra"])
def test_each_kind_of_run_resumes_with_its_recorded_losses(name, stored):
    run, recorded = stored
    assert resumed_losses(name, run) == pytest.approx(recorded["losses"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["electra"])
def test_electra_resumes_as_it_did_apart_from_its_random_samples(name, stored, monkeypatch):
    """How samples are drawn is no part of the format. The release ran with this patch too."""
    target = "pretrain.objectives.replaced_token.with_samples"
    monkeypatch.setattr(target, lambda batch, _: batch["tokens"])
    recorded = json.loads((STORED / "electra-without-samples.json").read_text())
    assert resumed_losses(name, stored[0]) == pytest.approx(recorded, rel=1e-4)


def store(name, folder):
    settings = {"steps": SAVED_STEP, "log_every": SAVED_STEP, "batch_size": 8, "seq_len": 16}
    settings |= {"learning_rate": 0.03, "schedule.shape": "constant", "schedule.warmup": 0}
    settings |= {"eval_batches": 1, **FLOAT32, **RUNS[name]}
    go_on(name, folder / "run", settings | ({} if name == "lora" else {"recipe": f"{name}-tiny"}))
    shutil.rmtree(folder / "run" / "tensorboard")
    copy = shutil.copytree(folder / "run", folder / "copy")
    recorded = {"outputs": outputs(name, copy), "losses": resumed_losses(name, copy)}
    (folder / "recorded.json").write_text(json.dumps(recorded))
    # Most of so small a run is Orbax's lists of names, which compress well.
    with tarfile.open(STORED / f"{name}.tar.xz", "x:xz") as archive:
        for part in ("run", "recorded.json"):
            archive.add(folder / part, part)


if __name__ == "__main__":
    for missing in (name for name in RUNS if not (STORED / f"{name}.tar.xz").exists()):
        with tempfile.TemporaryDirectory() as scratch:
            store(missing, Path(scratch))
