"""How each task's predictions are shown. No model runs."""

import json
from collections import Counter

import pytest

from pretrain.data.tokenizer import Tokenizer
from pretrain.recipes import RECIPES
from pretrain.tasks import TASKS
from pretrain.tasks.review import review
from pretrain.tasks.runner import Answered, Dataset

QUESTION = {
    "question": "Who?",
    "context": "Ann did",
    "answers": {"text": ["Ann"], "answer_start": [0]},
}
# For each: a record, a right prediction, a wrong one, and how that mistake is shown.
CASES = {
    "classify": (
        {"text": "a", "label": "1"},
        {"label": "yes", "score": 0.9},
        {"label": "no", "score": 0.6},
        ("yes", "no", [["yes", "yes", 1], ["yes", "no", 1]]),
    ),
    "classify several": (
        {"text": "a", "label": ["yes"]},
        {"label": ["yes"]},
        {"label": ["no"]},
        ("yes", "no", [["yes", "yes", 1], ["yes", None, 1], [None, "no", 1]]),
    ),
    "regress": ({"text": "a", "label": 2}, {"label": 2.0}, {"label": 2.5}, ("2", "2.5", [])),
    "choose": (
        {"text": "a", "choices": ["b", "c"], "label": 1},
        {"label": 1, "text": "c", "score": 0.9},
        {"label": 0, "text": "b", "score": 0.6},
        ("c", "b", []),
    ),
    "tag": (
        {"tokens": ["Ann", "did"], "tags": ["B-P", "O"]},
        {"tags": ["B-P", "O"]},
        {"tags": ["O", "O"]},
        ("Ann/B-P", "Ann/O", [["O", "O", 2], ["B-P", "B-P", 1], ["B-P", "O", 1]]),
    ),
    "qa": (QUESTION, {"answer": "ann", "score": 1}, {"answer": "", "score": 1}, ("Ann", "", [])),
    "instruct": ({"input": "a", "target": "b c"}, {"text": "b c"}, {"text": "d"}, ("b c", "d", [])),
}
SETTINGS = {
    "classify": {"labels": ("no", "yes")},
    "classify several": {"labels": ("no", "yes"), "multi_label": True},
    "tag": {"labels": ("B-P", "I-P", "O")},
}


@pytest.mark.parametrize("case", CASES)
def test_the_mistake_is_found_and_spelt_as_the_model_would(case, old_run):
    (record, *predictions, expected), kind = CASES[case], TASKS[case.split()[0]]
    backbone = RECIPES["gpt-tiny" if case == "instruct" else "bert-tiny"].backbone()
    task = kind(kind.Settings(**SETTINGS.get(case, {})), backbone, Tokenizer.load(old_run))
    examples = list(task.read([[record, record]], Counter())[0])
    items = task.items(examples, Counter()) if case == "tag" else [[], []]
    found = review(task, [Answered(Dataset(examples, items), predictions, {})])
    (mistake,) = json.loads(json.dumps(found, allow_nan=False))["mistakes"]
    assert (mistake["wanted"], mistake["said"], found["pairs"]) == expected
    assert len(found["examples"]) == found["count"] == 2
