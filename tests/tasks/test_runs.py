"""The best checkpoint, early stopping, long inputs, and results that no layout changes."""

import json
import subprocess
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import pretrain
from pretrain.data.labelled import Example
from pretrain.handover import Handover
from pretrain.tasks import find_tuning

slow = pytest.mark.slow
EXACT = {"compute": {"precision": "float32"}}


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def rated(records):
    """Examples to classify, with labels that a careless reader would change."""
    names = {"red": "NA", "green": "007", "golden": "1.0"}
    return lambda *given: [r | {"label": names[r["label"]]} for r in records("classify", *given)]


@pytest.fixture(scope="module")
def stopped(finetune, rated, tmp_path_factory):
    """A run that has run out of patience: its folder, its settings and its scores."""
    folder, data = tmp_path_factory.mktemp("stopped"), rated()
    rows = "".join(f"{record['text']};{record['label']}\r\n" for record in data)
    (folder / "train.csv").write_text(f"Reviews\n\nText;Label\n{rows}", "utf-8-sig")
    # What is learnt from the training labels only makes these less likely.
    contrary = [{**a, "label": b["label"]} for a, b in pairwise(data)]
    changes = {"train": folder / "train.csv", "valid": contrary, "take_layers": [1], "steps": 500}
    changes |= {"learning_rate": 2e-2, "best_by": "loss", "patience": 3}
    changes |= {"eval_every": 15, "save_every": 20, "keep": 1}
    return folder / "run", changes, finetune("classify", folder / "run", **changes)


def test_the_best_checkpoint_is_the_model_and_patience_ends_the_run(
    stopped, finetune, rated, metrics_of
):
    run, changes, best = stopped
    scored = {e["step"]: e["valid_loss"] for e in metrics_of(run) if "valid_loss" in e}
    assert best["step"] == min(scored, key=scored.get) == max(scored) - 45
    assert {int(p.name) for p in (run / "checkpoints").iterdir()} == {best["step"], max(scored)}
    assert pretrain.evaluate(run, changes["valid"], **EXACT)["loss"] == pytest.approx(best["loss"])
    assert finetune("classify", run, **changes | {"train": rated()}) == best
    assert metrics_of(run)[-1]["step"] == max(scored)
    with pytest.raises(pretrain.UserError, match="--train had other content"):
        finetune("classify", run, **changes | {"train": rated()[1:]})


def test_labels_are_exported_as_they_were_written(stopped, tmp_path):
    config = json.loads((pretrain.export(stopped[0], tmp_path / "hf") / "config.json").read_text())
    assert config["id2label"] == {"0": "007", "1": "1.0", "2": "NA"}


def test_a_prediction_does_not_depend_on_its_neighbours_and_each_example_counts_once(
    stopped, rated, capsys
):
    model, data = pretrain.load(stopped[0]), rated(101, 5)
    data[7]["text"] = "red apple " * 100
    together = [each["mine"] for each in pretrain.predict({"mine": model}, data, **EXACT)]
    assert "101 examples for mine: 1 truncated" in capsys.readouterr().err
    assert {prediction["label"] for prediction in together} <= {"NA", "007", "1.0"}
    for number in (0, 7, 100):
        (alone,) = pretrain.predict(model, [data[number]["text"]], **EXACT)
        assert alone == pytest.approx(together[number], abs=1e-5)
    scores = pretrain.evaluate(model, data, **EXACT)
    hits = sum(r["label"] == p["label"] for r, p in zip(data, together, strict=True))
    assert (scores["accuracy"], scores["examples"], scores["truncated"]) == (hits / 101, 101, 1)
    assert pretrain.evaluate(model, data, windows=True, **EXACT)["truncated"] == 0


@slow
def test_answers_and_tags_are_found_anywhere_in_a_long_text(finetune, records, tmp_path):
    def long(before, after):
        return ["stone"] * before + ["red"] + ["river"] * after

    sentences = [long(before, 12 - before // 5) for before in range(0, 60, 2)]
    tagged = [{"tokens": s, "tags": ["B-C" if w == "red" else "O" for w in s]} for s in sentences]
    finetune("tag", tmp_path / "tag", train=tagged, steps=300, learning_rate=3e-3)
    (result,) = pretrain.predict(tmp_path / "tag", [{"tokens": ["", *long(700, 300)]}])
    assert (len(result["tags"]), result["entities"]) == (
        1002,
        [{"type": "C", "start": 701, "stop": 702}],
    )

    def asked(context):
        found = ["red"] * ("red" in context)
        answers = {"text": found, "answer_start": [context.find(word) for word in found]}
        return {"question": "and", "context": context, "answers": answers}

    contexts = [*map(" ".join, sentences), "stone stone river river"]
    finetune("qa", tmp_path / "qa", train=list(map(asked, contexts)), steps=300, learning_rate=5e-3)
    context = " ".join(long(333, 55))
    found, none = pretrain.predict(tmp_path / "qa", [asked(context), asked(contexts[-1])])
    assert (found["answer"], found["start"], none["answer"]) == ("red", context.index("red"), "")


@slow
def test_several_labels_for_a_text(finetune, tmp_path):
    kinds = {"red apple": ["fruit", "red"], "apple": ["fruit"], "red": ["red"], "stone": []}
    data = [{"text": text, "label": labels} for text, labels in kinds.items()]
    assert finetune("classify", tmp_path, train=data, steps=200, learning_rate=5e-3)["f1"] == 1
    assert [sorted(p["label"]) for p in pretrain.predict(tmp_path, list(kinds))] == [
        *kinds.values()
    ]


@slow
def test_two_tasks_in_one_run_are_told_apart_by_their_prefixes(finetune, records, tmp_path):
    both = [records("text2text"), records("classify")]
    changes = {"steps": 300, "learning_rate": 2e-2, "prefix": ["river: ", "stone: "]}
    scores = finetune("text2text", tmp_path, "t5", train=both, **changes)
    assert (scores["exact_match_1"], scores["exact_match_2"]) == (1, 1)
    (result,) = pretrain.predict(tmp_path, [both[1][0]["text"]], prefix="stone: ")
    assert result["text"] == "red"


@slow
def test_a_finetuned_head_is_kept_only_for_the_same_labels(finetune, records, tmp_path):
    first = finetune("classify", tmp_path / "first", steps=100, learning_rate=5e-3)
    brief = {"model": tmp_path / "first", "steps": 1, "learning_rate": 1e-9}
    assert finetune("classify", tmp_path / "same", **brief)["loss"] == pytest.approx(
        first["loss"], rel=1e-3
    )
    renamed = [{**record, "label": record["label"][::-1]} for record in records("classify")]
    assert finetune("classify", tmp_path / "other", train=renamed, **brief)["loss"] > 0.5


@pytest.mark.parametrize(("factor", "is_kept"), [(2, True), (1e5, False), (1e-3, False)])
def test_a_regression_head_is_kept_only_for_labels_of_like_size(factor, is_kept, backbone):
    rated = replace(backbone("bert"), tuning=find_tuning("regress", {"centre": 3, "spread": 1}))
    start = Handover.of(rated, find_tuning("regress", {}), None)
    fitted = start.task.fitted([Example("", "red", label=n * factor) for n in (2, 4)])
    centre = start.with_old_head(fitted, start.task.settings).settings.centre
    assert centre == pytest.approx(3 if is_kept else 3 * factor)


def test_only_the_response_and_its_end_are_scored(backbone):
    model = backbone("gpt")
    task, notes = Handover.of(model, find_tuning("instruct", {}), None).task, Counter()
    response = [*model.tokenizer.encode("red apple"), model.tokenizer.end_id]
    for prompt in ("stone", "stone " * 200):
        ((item,),) = task.items([Example("", prompt, label=("red apple",))], notes)
        assert item.along["targets"][item.along["scored"]].tolist() == response
        assert item.length <= 48
    assert notes["truncated"] == 1


@pytest.mark.parametrize(("template", "warns"), [("{}", True), ("{}\n", False)])
def test_a_template_that_leaves_no_token_after_the_prompt_gets_a_warning(
    template, warns, backbone, monkeypatch
):
    said = []
    monkeypatch.setattr("pretrain.tasks.instruct.log.warning", lambda *words: said.append(words))
    task = Handover.of(backbone("gpt"), find_tuning("instruct", {"template": template}), None).task
    task.fitted([Example("", "stone", label=("red",))])
    assert bool(said) == warns


@slow
@pytest.mark.parametrize(
    ("family", "task", "flags"),
    [("bert", "classify", ["--mesh.fsdp=4"]), ("t5", "text2text", ["--lora.rank=2"])],
)
def test_two_real_processes_equal_one(
    family, task, flags, backbone, records, command, start_hosts, finish, metrics_of, tmp_path
):
    model = pretrain.export(backbone(family), tmp_path / "model", "orbax")
    data, exact = written(tmp_path / "data.jsonl", records(task, 45)), "--compute.precision=float32"
    words = ["finetune", task, "--model", model, "--train", data, "--valid", data, exact, *flags]
    words += ["--epochs=2", "--batch-size=16", "--log-every=1", "--learning-rate=3e-3", "--out"]
    results = finish(start_hosts([*words, tmp_path / "two"]))
    assert [result.returncode for result in results] == [0, 0], results
    assert command(*words, tmp_path / "one").returncode == 0
    for one, two in zip(metrics_of(tmp_path / "one"), metrics_of(tmp_path / "two"), strict=True):
        for name in (name for name in one if name.startswith(("loss", "valid"))):
            assert two[name] == pytest.approx(one[name], rel=1e-3)

    words = ["evaluate", tmp_path / "two", "--data", data, "--json", exact]
    first, second = finish(start_hosts(words, stdout=subprocess.PIPE))
    assert json.loads(first.stdout) == pytest.approx(json.loads(command(*words).stdout), rel=1e-4)
    assert (second.returncode, second.stdout) == (0, "")


@pytest.mark.parametrize("family", ["gpt", *(pytest.param(f, marks=slow) for f in ("xlnet", "t5"))])
def test_vectors_of_texts_and_of_all_tokens_from_any_layer(family, backbone, command, tmp_path):
    model, texts = backbone(family), ["red apple", "", "北京 stone " * 40]
    each = pretrain.embed(model, texts, pooling="none", layer=1, **EXACT)
    for text, result in zip(texts, each, strict=True):
        assert result["vectors"].shape == (len(model.tokenizer.encode(text)), 32)
        assert "".join(result["tokens"]) == text.replace(" ", "")
    (last,) = pretrain.embed(model, texts[:1], pooling="none", **EXACT)
    assert not np.allclose(last["vectors"], each[0]["vectors"], atol=1e-3)

    folder, out = pretrain.export(model, tmp_path / "model", "orbax"), tmp_path / "vectors.npy"
    data = written(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    words = ["embed", folder, "--data", data, "--out", out, "--compute.precision=float32"]
    assert command(*words).returncode == 0
    assert np.load(out) == pytest.approx(pretrain.embed(model, texts, **EXACT), abs=1e-5)
    if family == "gpt":  # It has no marks around a text.
        assert np.load(out)[0] == pytest.approx(last["vectors"].mean(0), abs=1e-5)
    assert "already exists" in command(*words).stderr
