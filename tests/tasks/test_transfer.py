"""Freezing, LoRA, adapters and prompts train what they say, and nothing else."""

import re
import shutil

import jax
import numpy as np
import pytest
from flax import traverse_util

import pretrain
from pretrain.transfer.freezing import by_depth

slow = pytest.mark.slow
EXACT = {"compute": {"precision": "float32"}}


def flat(params):
    return traverse_util.flatten_dict(jax.device_get(params), sep="/")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def changed_parts(before, after):
    """Paths, with the layer or the first row that changed."""
    before, after, found = flat(before), flat(after), set()
    for path in before.keys() & after.keys():
        differs = before[path] != after[path][: len(before[path])]
        rows = np.flatnonzero(differs.reshape(len(differs), -1).any(1))
        found |= {f"{path}:{n}" for n in (rows if "layers/" in path else rows[:1])}
    return found


@pytest.mark.parametrize(
    ("family", "changes", "learnt"),
    [
        ("bert", {"freeze.layers": 1, "freeze.pattern": "norm"}, r"layers/(mlp|attention)/.*:1"),
        ("gpt", {"lora.rank": 2, "lora.targets": "query|value"}, r"(query|value)/kernel"),
        pytest.param(
            "bert",
            {"freeze.layers": 1, "lora.rank": 2, "compute.scan": True},
            "kernel:1",
            marks=slow,
        ),
        pytest.param("xlnet", {"freeze.all": True}, None, marks=slow),
        pytest.param("t5", {"adapters.size": 4}, None, marks=slow),
        pytest.param("bert", {"prompt_tokens": 3}, None, marks=slow),
    ],
)
def test_frozen_weights_stay_bit_identical_and_the_model_opens_as_it_was_scored(
    family, changes, learnt, finetune, backbone, records, tmp_path
):
    decay = {"optimizer.weight_decay": 0.1, "learning_rate": 1e-2}
    scores = finetune("classify", tmp_path / "run", family, steps=6, **changes, **decay)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    changed = changed_parts(backbone(family).params, pretrain.load(moved).params)
    assert bool(changed) == bool(learnt)
    assert all(re.search(learnt, part) for part in changed)
    again = pretrain.evaluate(moved, records("classify"), **EXACT)
    assert again["loss"] == pytest.approx(scores["loss"], rel=1e-4)


def test_a_lora_checkpoint_is_small_resumes_and_exports_whole(finetune, records, tmp_path):
    run, changes = tmp_path / "run", {"lora.rank": 1, "take_layers": [1]}
    changes |= {"schedule.shape": "constant", "schedule.warmup": 0}
    finetune("tag", run, steps=2, **changes, best_by="loss")
    resumed = finetune("tag", run, steps=4, **changes, best_by="loss")
    assert resumed == finetune("tag", tmp_path / "unbroken", steps=4, **changes, best_by="loss")
    step = run / "checkpoints" / "4"
    assert size_of(step / "params") < size_of(run / "frozen" / "params") / 4
    moments = (step / "optimizer" / "_METADATA").read_text()
    assert "lora" in moments
    assert "token_table" not in moments

    whole = pretrain.export(run, tmp_path / "whole", "orbax")
    shutil.rmtree(run / "frozen")
    with pytest.raises(pretrain.UserError, match="holds only what was trained"):
        pretrain.load(run)
    scores = pretrain.evaluate(whole, records("tag"), **EXACT)
    assert scores["loss"] == pytest.approx(resumed["loss"], rel=1e-4)


@slow
@pytest.mark.parametrize(("family", "task"), [("gpt", "instruct"), ("t5", "text2text")])
@pytest.mark.parametrize("method", [{"prompt_tokens": 4}, {"adapters.size": 8}, {"lora.rank": 4}])
def test_each_method_learns_to_write(family, task, method, finetune, metrics_of, tmp_path):
    finetune(task, tmp_path, family, steps=30, **method)
    losses = [entry["loss"] for entry in metrics_of(tmp_path)]
    assert losses[-1] < losses[0] - 0.01
    (predicted,) = pretrain.predict(tmp_path, ["red apple"], max_new_tokens=3, **EXACT)
    written = pretrain.generate(tmp_path, "red apple", max_new_tokens=3, temperature=0)
    assert written.strip() == predicted["text"]


def test_each_layer_learns_more_slowly_than_the_one_above():
    ones = {"head": {"kernel": np.ones(1)}, "stack": {"layers": {"bias": np.ones((3, 1))}}}
    scaled, _ = by_depth(0.5, 3).update({**ones, "token_table": np.ones(1)}, None)
    assert {path: leaf.ravel().tolist() for path, leaf in flat(scaled).items()} == {
        "head/kernel": [1],
        "stack/layers/bias": [1 / 8, 1 / 4, 1 / 2],
        "token_table": [1 / 16],
    }


def test_leaving_unseen_tokens_out_of_the_step_changes_no_weight(finetune, monkeypatch, tmp_path):
    finetune("choose", tmp_path / "few", dropout=0.1, take_layers=[1])
    monkeypatch.setattr("pretrain.tuning_job.seen_rows", lambda *_: None)
    finetune("choose", tmp_path / "all", dropout=0.1, take_layers=[1])
    few, every = (flat(pretrain.load(tmp_path / name).params) for name in ("few", "all"))
    assert few["embeddings/token_table"] == pytest.approx(every["embeddings/token_table"], abs=1e-6)
    tables = [
        (tmp_path / n / "checkpoints/3/optimizer/_METADATA").read_text() for n in ("few", "all")
    ]
    assert tables[0] != tables[1]
