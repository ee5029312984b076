"""What a report shows of a task's predictions: a few examples, mistakes, and confused labels."""

from collections import Counter
from collections.abc import Sequence
from functools import singledispatch
from typing import Any, NamedTuple

from pretrain import scores
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.tasks.base import Prediction, Problem
from pretrain.tasks.choose import Choose
from pretrain.tasks.classify import Classify
from pretrain.tasks.qa import QA
from pretrain.tasks.regress import Regress
from pretrain.tasks.runner import Answered
from pretrain.tasks.tag import Tag
from pretrain.tasks.writing import Writing

_EXAMPLES, _MISTAKES = 6, 12
_LONGEST = 600  # Characters of a text that are kept.


class Verdict(NamedTuple):
    wanted: str
    said: str
    right: bool | None = None
    """None where a prediction is only nearer or further."""
    miss: float = 0.0
    """Of the predictions that are not right, those with the highest are shown."""
    confidence: float | None = None
    pairs: Sequence[tuple[str | None, str | None]] = ()
    """Each true label, and the one said for it. One of several may lack its partner."""


def review(task: Problem, answered: Sequence[Answered]) -> dict[str, Any]:
    """For JSON. Examples that were not answered keep their whole text, to be answered later."""
    examples = [example for each in answered for example in each.dataset.examples]
    spread = range(0, len(examples), -(-len(examples) // _EXAMPLES))
    if not all(each.predictions for each in answered):
        rows = [{"text": examples[n].text, "wanted": _cut(examples[n].label[0])} for n in spread]
        return {"count": len(examples), "unanswered": rows}
    verdicts = [
        _verdict(task, *case)
        for each in answered
        for case in zip(*each.dataset, each.predictions, strict=True)
    ]
    wrong = [n for n, verdict in enumerate(verdicts) if verdict.miss and not verdict.right]
    wrong.sort(key=lambda n: -verdicts[n].miss)
    pairs = Counter(pair for verdict in verdicts for pair in verdict.pairs)
    return {
        "count": len(examples),
        "wrong": sum(verdict.right is False for verdict in verdicts),
        "examples": [_row(examples[n], verdicts[n]) for n in spread],
        "mistakes": [_row(examples[n], verdicts[n]) for n in wrong[:_MISTAKES]],
        "pairs": [[*pair, count] for pair, count in pairs.most_common()],
    }


def _row(example: Example, verdict: Verdict) -> dict[str, Any]:
    return {
        "text": _cut(example.text or " ".join(example.words)),
        "pair": _cut(example.pair or ""),
        "wanted": _cut(verdict.wanted),
        "said": _cut(verdict.said),
        "right": verdict.right,
        "confidence": verdict.confidence,
    }


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else text[:_LONGEST] + "…"


@singledispatch
def _verdict(task: Problem, example: Example, items: list[Item], said: Prediction) -> Verdict:
    """A task that has no function of its own below is shown as it is."""
    return Verdict(str(example.label), str(said))


def _either(wanted: str, said: str, right: bool, confidence: float) -> Verdict:
    """The surer the model is of a wrong answer, the worse."""
    return Verdict(wanted, said, right, 1 + confidence, confidence)


@_verdict.register
def _classify(task: Classify, example: Example, _: list[Item], said: Prediction) -> Verdict:
    wanted, found = task.labels_of(example), said["label"]
    if not task.settings.multi_label:
        verdict = _either(wanted[0], found, wanted == [found], said["score"])
        return verdict._replace(pairs=[(wanted[0], found)])
    pairs = [
        (name if name in wanted else None, name if name in found else None)
        for name in dict.fromkeys(wanted + found)
    ]
    misses = sum(None in pair for pair in pairs)
    return Verdict(", ".join(wanted), ", ".join(found), not misses, misses, pairs=pairs)


@_verdict.register
def _regress(task: Regress, example: Example, _: list[Item], said: Prediction) -> Verdict:
    wanted, found = example.label, said["label"]
    return Verdict(f"{wanted:g}", f"{found:g}", miss=abs(wanted - found))


@_verdict.register
def _choose(task: Choose, example: Example, _: list[Item], said: Prediction) -> Verdict:
    wanted = example.choices[example.label]
    return _either(wanted, said["text"], example.label == said["label"], said["score"])


@_verdict.register
def _tag(task: Tag, example: Example, items: list[Item], said: Prediction) -> Verdict:
    """It spells the words whose tags are wrong or, if none is, all that have a tag."""
    numbers = (n for item in items for n in item.along["labels"][item.along["scored"]])
    pairs = list(zip((task.settings.labels[n] for n in numbers), said["tags"], strict=True))
    wrong = [n for n, (wanted, found) in enumerate(pairs) if wanted != found]
    shown = wrong or [n for n, (wanted, _) in enumerate(pairs) if wanted != "O"]
    wanted, found = ("  ".join(f"{example.words[n]}/{pairs[n][i]}" for n in shown) for i in (0, 1))
    return Verdict(wanted, found, not wrong, len(wrong), pairs=pairs)


@_verdict.register
def _qa(task: QA, example: Example, _: list[Item], said: Prediction) -> Verdict:
    wanted = [answer.text for answer in example.label]
    right = scores.answers([wanted], [said["answer"]])["exact_match"] == 1
    return _either(wanted[0] if wanted else "", said["answer"], right, said["score"])


@_verdict.register
def _writing(task: Writing, example: Example, _: list[Item], said: Prediction) -> Verdict:
    """Many texts are good, so one that shares few words with its references counts as worse."""
    overlap = scores.answers([example.label], [said["text"]])["f1"]
    return Verdict(example.label[0], said["text"], miss=1 - overlap)
