"""Replaying earlier data, and watching what is forgotten."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import pretrain
from pretrain.data.corpus import check_unseen
from pretrain.data.items import Item, collate
from pretrain.data.settings import Reading
from pretrain.errors import UserError
from pretrain.training.task import Text
from pretrain.transfer.replay import Rehearsal, Replayed


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.25, 1 / 3, 0.9])
def test_replayed_rows_come_at_the_rate_and_leave_the_others_in_order(rate):
    reader = SimpleNamespace(read=lambda text, numbers: text.read_windows(numbers))
    task = Replayed(reader, Text(lambda numbers: -1 - np.array(numbers), 9, None, 0), rate)
    text = Text(np.array, 9, None, 0)
    rows = task.read(text, range(1000))
    assert np.abs((rows < 0).cumsum() - rate * np.arange(1, 1001)).max() <= 1
    assert rows[rows >= 0].tolist() == list(range((rows >= 0).sum()))
    assert (-1 - rows[rows < 0]).tolist() == list(range((rows < 0).sum()))
    assert task.read(text, range(700, 710)).tolist() == rows[700:710].tolist()


@pytest.mark.parametrize("earlier", [1, 9, 200])
def test_an_epoch_has_each_new_example_once_and_replay_gets_round_to_all(earlier):
    def items(numbers, longest):
        return [Item({"tokens": np.ones(1 + n % longest, int)}, note=n) for n in numbers]

    new, old = items(range(60), 7), items(range(100, 100 + earlier), 40)
    batches = Rehearsal(new, old, 16, 0.25, seed=0, multiple=8, limit=64)
    drawn = [[item.note for row in batches.batch(n) for item in row.items] for n in range(50)]
    assert all(sum(n >= 100 for n in notes) == 4 for notes in drawn)
    assert Counter(n for notes in drawn[: batches.batches] for n in notes if n < 100) == Counter(
        range(60)
    )
    assert {n for notes in drawn for n in notes} == {item.note for item in new + old}
    assert collate(batches.batch(0))["present"].sum() == 16
    with pytest.raises(UserError, match="is 0 of the 16"):
        Rehearsal(new, old, 16, 0.01, seed=0, multiple=8, limit=64)


@pytest.mark.slow
def test_replay_and_the_earlier_model_each_keep_what_a_plain_run_forgets(
    train, trained, stories, tmp_path
):
    texts = (json.loads(line)["text"] for line in stories.open())
    backwards = (json.dumps({"text": " ".join(text.split()[::-1])}) for text in texts)
    (new := tmp_path / "new.jsonl").write_text("\n".join(backwards))
    options = {"data": new, "init": trained, "steps": 60, "learning_rate": 1e-2, "save_every": 30}
    ways = {"plain": {}, "replay": {"replay": stories}, "teacher": {"teacher": trained}}
    last = {n: train(tmp_path / n, watch=[stories, new], **options | ways[n]) for n in ways}
    for name in ("replay", "teacher"):
        assert last[name]["valid_watch1_loss"] < last["plain"]["valid_watch1_loss"] - 0.5
    assert last["plain"]["valid_watch2_loss"] == pytest.approx(last["plain"]["valid_loss"], abs=0.2)

    broken = tmp_path / "broken"
    shutil.copytree(tmp_path / "replay", broken, ignore=shutil.ignore_patterns("60"))
    with pytest.raises(UserError, match="--replay had other content"):
        train(broken, **options)
    resumed = train(broken, replay=stories, **options)  # What is watched may change.
    assert resumed["valid_replay_loss"] == last["replay"]["valid_replay_loss"]


@pytest.mark.slow
def test_finetuning_keeps_the_classes_that_it_replays(finetune, records, tmp_path):
    examples = records("classify", 90)
    old, new = ([e for e in examples if e["label"] != colour] for colour in ("red", "green"))
    options = {"train": new, "replay": old, "watch": [old, new], "learning_rate": 5e-3}
    scores = finetune("classify", tmp_path, steps=120, **options)
    assert pretrain.load(tmp_path).tuning.labels == ("golden", "green", "red")
    assert scores["watch1_accuracy"] > 0.8 and scores["replay_accuracy"] > 0.6
    assert scores["watch2_accuracy"] == scores["accuracy"]


@pytest.mark.parametrize(
    ("folder", "scored"), [("replay", "watch"), ("replay", "valid"), ("data", "watch")]
)
def test_a_file_to_score_is_not_trained_on_with_its_folder(folder, scored, train, tmp_path):
    (texts := tmp_path / "texts").mkdir()
    for name in ("train.txt", "valid.txt"):
        (texts / name).write_text("A red apple.")
    with pytest.raises(UserError, match=r"valid\.txt is to be scored"):
        train(tmp_path / "run", **{folder: texts, scored: texts / "valid.txt"})
    check_unseen(texts / "valid.txt", texts, Reading(), but=texts / "valid.txt")
    check_unseen(texts, texts, Reading())


@pytest.mark.slow
def test_the_unit_of_the_weights_does_not_drown_the_replay(finetune, records, tmp_path, metrics_of):
    def first_loss(unit):
        new = [record | {"weight": unit} for record in records("classify")]
        options = {"replay": records("classify", 30, seed=1), "weight_column": "weight"}
        finetune("classify", out := tmp_path / str(unit), train=new, **options)
        return metrics_of(out)[0]["loss"]

    assert first_loss(1000) == pytest.approx(first_loss(1), rel=1e-6)
