"""Weights of examples, and the domain classifier that finds them."""

import json
import random
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pretrain
from pretrain.data.items import Row, RowShape, collate
from pretrain.data.labelled import TASKS, Columns, read_examples
from pretrain.data.labelled.written import as_record
from pretrain.domains import importance_weights, log_ratios
from pretrain.handover import Handover
from pretrain.tasks import find_tuning
from pretrain.tasks.examples import digest

slow = pytest.mark.slow
WEIGHTED = Columns(weight_column="weight")
TOPICS = {"hotel": "room bed lobby 房 间 view", "food": "rice soup cold 好 吃 late"}


def reviews(topic, count, seed=0):
    draw, words = random.Random(f"{topic}{seed}"), TOPICS[topic].split()
    return [" ".join([*draw.choices(words, k=6), f"id{draw.random()}"]) for _ in range(count)]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "tag" else [slow]) for name in TASKS]
)
def test_a_weight_counts_as_that_many_copies(name, backbone, records, randomised):
    model = backbone("t5" if name == "text2text" else "gpt")
    tuning = find_tuning(name, {"weight_column": "weight", "dropout": 0.0})
    task = Handover.of(model, tuning, None).task
    made = [record | {"weight": w} for record, w in zip(records(name, 3), [4, 0, 2], strict=True)]
    examples = list(read_examples(name, made, WEIGHTED))
    task = task.fitted(examples)
    params = randomised(jax.eval_shape(task.init, jax.random.key(0)))
    sums = jax.jit(lambda batch: task.sums(params, batch, jax.random.split(jax.random.key(0), 2)))

    def losses(examples):
        items = [item for group in task.items(examples, Counter()) for item in group]
        shape = RowShape(48, 2, 48, items[0])
        found = sums(collate([Row(items[:2], shape), Row(items[2:], shape)]))
        return [float(found[term]) for term in task.term_weights]

    copies = [replace(examples[n], weight=None) for n in (0, 0, 2)]
    assert losses(examples) == pytest.approx(losses(copies), rel=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_examples_come_back_as_they_were_written(task, records):
    made = [record | {"weight": n / 2, "id": str(n)} for n, record in enumerate(records(task))]
    examples = list(read_examples(task, made, WEIGHTED))
    written = json.loads(json.dumps([as_record(task, example) for example in examples]))
    assert list(read_examples(task, written, WEIGHTED)) == examples


def test_a_column_of_weights_is_read_only_when_named(tmp_path):
    (file := tmp_path / "data.csv").write_text("text;label;Weight\na;x;0,250\nb;y;3\n")
    weighted, plain = (list(read_examples("classify", file, c)) for c in (WEIGHTED, Columns()))
    assert [e.weight for e in weighted + plain] == [0.25, 3, None, None]
    assert digest(weighted) != digest(plain)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([{"w": 1}, {"w": -1}], "cannot be negative"),
        ([{"w": 1}, {"w": None}], "Give the row a weight"),
        ([{"w": 1}, {"w": "heavy"}], "not a finite number"),
        ([{"w": 1}, {}], "where the first has"),
        ([{"w": 0}, {"w": 0}], "so have all the others"),
        ([{}, {}], "No --train source has the column 'w'"),
    ],
)
def test_weights_that_make_no_sense_are_refused(weights, message, finetune, records, tmp_path):
    train = [record | more for record, more in zip(records("classify"), weights, strict=False)]
    with pytest.raises(pretrain.UserError, match=message):
        finetune("classify", tmp_path, "gpt", train=train, weight_column="w")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.floats(-900, 900), min_size=1, max_size=30), st.floats(0, 1), st.floats(1, 20))
def test_weights_have_a_mean_of_one_a_limit_and_the_order_of_their_ratios(ratios, power, most):
    weights = importance_weights(np.sort(ratios), power, most)
    assert weights.mean() == pytest.approx(1)
    assert (np.diff([0, *weights, most]) >= 0).all()


def test_calibration_finds_the_true_ratio_whatever_the_scale_of_the_scores():
    draw = np.random.default_rng(0)
    source, target = draw.normal(0, 1, 20_000), draw.normal(1.5, 1, 5000)
    slope, _ = np.polyfit(source, log_ratios(40 * source - 3, 40 * target - 3), 1)
    assert slope == pytest.approx(1.5, rel=0.05)


@slow
def test_weights_find_the_target_among_the_source_and_nothing_where_there_is_no_shift(
    command, finetune, tmp_path
):
    texts = reviews("food", 30) + reviews("hotel", 270)
    source = [{"text": text, "label": n % 2} for n, text in enumerate(texts)]
    (tmp_path / "source.json").write_text(json.dumps(source))
    (tmp_path / "target.txt").write_text("\n".join(reviews("food", 200, 1)))
    words = ["--data", tmp_path / "source.json", "--target", tmp_path / "target.txt", "--power=1"]
    said = command("weigh", "classify", *words, "--out", tmp_path / "shift.jsonl", "--json")
    weights = np.array([record["weight"] for record in read(tmp_path / "shift.jsonl")])
    assert weights[:30].min() > 10 * weights[30:].max()
    assert json.loads(said.stdout)["separation"] > 0.9
    assert command("weigh", "classify", *words, "--out", tmp_path / "shift.jsonl").returncode

    same = pretrain.weigh("classify", source[30:], reviews("hotel", 200, 1), tmp_path / "no.jsonl")
    assert same["effective"] > 260

    changes = {"train": tmp_path / "shift.jsonl", "valid": source, "weight_column": "weight"}
    finetune("classify", tmp_path / "run", **changes)
    assert pretrain.load(tmp_path / "run").tuning.weight_column is None


@pytest.mark.parametrize(
    ("content", "flag"),
    [(b"caf\xe9", "--target-encoding"), (b"1,a\n", "--target-column.*--target-header")],
)
def test_a_fault_in_the_target_names_the_targets_flags(content, flag, records, tmp_path):
    (target := tmp_path / "target.csv").write_bytes(content)
    with pytest.raises(pretrain.UserError, match=flag):
        pretrain.weigh("classify", records("classify"), target, tmp_path / "out.jsonl")


@slow
def test_select_keeps_the_share_that_is_like_the_target_in_order(command, tmp_path):
    wanted = reviews("food", 40)
    lines = [line for n, text in enumerate(wanted) for line in (text, *reviews("hotel", 4, n))]
    (tmp_path / "corpus.txt").write_text("\n".join(lines))
    (tmp_path / "target.txt").write_text("\n".join(reviews("food", 200, 1)))
    words = ["--data", tmp_path / "corpus.txt", "--target", tmp_path / "target.txt"]
    share = (len("".join(wanted)) - 1) / len("".join(lines))
    command("select", *words, "--documents=line", f"--share={share}", "--out", tmp_path / "a.jsonl")
    assert [record["text"] for record in read(tmp_path / "a.jsonl")] == wanted
    with pytest.raises(pretrain.UserError, match="--target has too little text"):
        pretrain.select(tmp_path / "corpus.txt", wanted[:3], tmp_path / "b.jsonl")
