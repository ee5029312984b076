"""What real runs record for their report, and what their checkpoints add."""

import shutil

import pytest

import pretrain
from pretrain.sampler.take import take_samples
from pretrain.training.samples import PASSAGES, Samples

slow = pytest.mark.slow
COLOURS = {"red apple": "红", "green forest": "绿", "quiet river": "静"}
LABELLED = [
    {"text": f"{text} and " * n, "label": COLOURS[text]} for text in COLOURS for n in (1, 2)
]
QUICK = {"batch_size": 6, "log_every": 1, "compute.precision": "float32"}


def test_pretraining_keeps_a_few_held_out_passages(trained, stories):
    passages = Samples(trained).read(PASSAGES)
    assert 1 <= len(passages) <= 4
    assert all(text.split("北京")[0] in stories.read_text() for text in passages)


def test_a_resume_forgets_later_steps(tmp_path, bucket):
    for samples in map(Samples, (tmp_path, bucket)):
        for name in (PASSAGES, 2, 10, 30):
            samples.write(name, lambda: ["体育"])
        samples.forget_after(10)
        assert (samples.steps(), samples.read(PASSAGES)) == ([2, 10], ["体育"])


def test_no_fault_in_samples_stops_a_run(tmp_path, monkeypatch):
    samples = Samples(tmp_path)
    samples.write(1, lambda: 1 / 0)
    samples.write(2, object)
    samples.write(3, list)
    assert samples.steps() == [3]
    blocked = Samples(tmp_path / "samples" / "3.json")
    blocked.write(1, list)
    assert blocked.read(1) is None
    monkeypatch.setattr("pretrain.training.samples.remove", lambda path: path.rmdir())
    samples.forget_after(0)


@slow
def test_a_checkpoint_is_sampled_once_and_the_run_is_untouched(
    trained, old_run, page, snapshot, monkeypatch
):
    before = snapshot(trained), snapshot(old_run)
    first = page(trained, old_run).text.partition("All ")[2]
    assert first.count("The model wrote") == 2
    assert (snapshot(trained), snapshot(old_run)) == before
    monkeypatch.delattr("subprocess.run")
    assert page(trained, old_run).text.partition("All ")[2] == first


@slow
def test_a_damaged_checkpoint_costs_only_its_samples(old_run, page, tmp_path):
    run = shutil.copytree(old_run, tmp_path / "run")
    (run / "checkpoints/6/manifest/metadata").write_text("{")
    assert "cannot be read" in (shown := page(run)).text
    assert shown.lines("Loss")


@slow
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("bert-tiny", {}),
        ("bert-modern-tiny", {}),
        ("electra-tiny", {"model.generator_width": 32}),
        ("xlnet-tiny", {"memory": 16}),
        ("t5-tiny", {}),
        ("t5-tiny", {"objective": "mass"}),
        ("elmo-tiny", {}),
    ],
)
def test_every_family_that_reads_both_ways_fills_gaps(recipe, changes, train, tmp_path):
    train(tmp_path, recipe, steps=2, **changes)
    samples, passages = take_samples(tmp_path), Samples(tmp_path).read(PASSAGES)
    if "objective" in changes:
        assert all("<extra_id_0>" in example["text"] for example in samples["examples"])
        return
    for parts, passage in zip(samples["passages"], passages, strict=True):
        assert any("said" in part for part in parts)
        assert passage.startswith("".join(p.get("text", p.get("wanted")) for p in parts))


@slow
def test_a_classifiers_matrix_is_that_of_the_step_which_is_kept(trained, page, tmp_path):
    run, options = tmp_path / "run", QUICK | {"valid": LABELLED, "eval_every": 2}
    for steps in (4, 8):
        best = pretrain.finetune("classify", trained, LABELLED, run, steps=steps, **options)
    assert Samples(run).steps()[-1] == best["step"]
    matrix = page(run).figures[-1]
    place, counts = matrix["labels"].index, [[0] * 3 for _ in COLOURS]
    for example, said in zip(LABELLED, pretrain.predict(run, LABELLED), strict=True):
        counts[place(example["label"])][place(said["label"])] += 1
    assert matrix["counts"] == counts


@slow
def test_a_model_that_writes_is_asked_when_the_report_is_made(trained, tmp_path):
    examples = [{"input": text, "target": "heavy stone"} for text in COLOURS]
    pretrain.finetune("instruct", trained, examples, tmp_path, valid=examples, steps=2, **QUICK)
    said = [example["said"] for example in take_samples(tmp_path)["examples"]]
    assert said == [answer["text"] for answer in pretrain.predict(tmp_path, examples)]


@slow
def test_a_checkpoint_in_a_bucket_is_sampled(train, bucket, page):
    train(run := f"{bucket}/run", steps=2)
    assert Samples(bucket / "run").read(PASSAGES)
    assert "The model wrote" in page(run).text
