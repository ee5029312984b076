"""Every backbone does every task that suits it, and is refused the others."""

import pytest

import pretrain

FAMILIES = ["gpt", "bert", "electra", "xlnet", "t5", "gpt-modern", "bert-modern", "elmo"]
HEADED = ["classify", "regress", "choose", "tag", "qa"]
PAIRS = [(f, t) for f in FAMILIES for t in HEADED]
PAIRS += [("gpt-modern", "instruct"), ("t5", "text2text"), ("gpt", "instruct")]
# The default run has each task and each family once.
USUAL = {*zip(["t5", "gpt", "bert", "xlnet", "electra"], HEADED, strict=True), *PAIRS[-2:]}
MAIN = {"classify": "accuracy", "regress": "pearson", "choose": "accuracy", "tag": "f1"}


def answer_of(task, record, prediction):
    """The right answer, and the one that was given."""
    if task == "tag":
        return record["tags"], prediction["tags"]
    if task == "qa":
        assert record["context"][prediction["start"] : prediction["end"]] == prediction["answer"]
        return record["answers"]["text"][0], prediction["answer"]
    if task == "regress":
        return pytest.approx(record["label"], abs=20), prediction["label"]
    if task in ("text2text", "instruct"):
        return record["target"], prediction["text"]
    return record["label"], prediction["label"]


@pytest.mark.parametrize(
    ("family", "task"),
    [pytest.param(*pair, marks=[] if pair in USUAL else [pytest.mark.slow]) for pair in PAIRS],
)
def test_it_overfits_a_batch_saves_loads_and_predicts(family, task, finetune, records, tmp_path):
    rate = 2e-2 if family in ("t5", "elmo") else 5e-3
    # One layer compiles sooner. T5, and the pairs that are slow, keep both.
    layers = {"take_layers": [1]} if (family, task) in USUAL and family != "t5" else {}
    scores = finetune(task, tmp_path, family, steps=150, learning_rate=rate, log_every=50, **layers)
    assert scores[MAIN.get(task, "exact_match" if task != "instruct" else "step")] > 0.98

    data = records(task)
    predictions = pretrain.predict(tmp_path, data, compute={"precision": "float32"})
    for record, prediction in zip(data, predictions, strict=True):
        right, given = answer_of(task, record, prediction)
        assert given == right


@pytest.mark.parametrize(
    ("family", "task"),
    [
        (f, t)
        for f in ("gpt", "bert", "t5")
        for t in ("text2text", "instruct")
        if (f, t) not in PAIRS
    ],
)
def test_a_pairing_that_cannot_work_is_refused(family, task, finetune, tmp_path):
    with pytest.raises(pretrain.UserError, match=f"{task} needs"):
        finetune(task, tmp_path / "run", family)
    assert not (tmp_path / "run").exists()
