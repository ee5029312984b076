"""GLUE as T5 was trained on it: a task's name, its named fields, and a word for the label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pretrain.data.fields import plain
from pretrain.data.labelled.values import as_number


@dataclass(frozen=True)
class Glue:
    name: str
    fields: tuple[str, ...]
    """T5's names for the text and its pair."""
    words: tuple[str, ...] = ()
    """For the labels 0, 1 and 2."""
    telltale: str = ""
    """A column that only this task's own files have."""
    columns: tuple[str, ...] = ()
    """The names of the fields in those files, where they are not T5's."""

    def target(self, label: str) -> str:
        if not self.words:
            return f"{round(as_number(label, 'score') * 5) / 5:.1f}"
        return {str(index): word for index, word in enumerate(self.words)}.get(label, label)


_TWO = ("sentence1", "sentence2")
_NLI = ("entailment", "neutral", "contradiction")
TASKS = (
    Glue("cola", ("sentence",), ("unacceptable", "acceptable"), "cola_mark"),
    Glue("sst2", ("sentence",), ("negative", "positive")),
    Glue("mrpc", _TWO, ("not_equivalent", "equivalent"), "#1_id", ("#1_string", "#2_string")),
    Glue("qqp", ("question1", "question2"), ("not_duplicate", "duplicate"), "qid1"),
    Glue("stsb", _TWO, (), "old_index"),
    Glue("mnli", ("premise", "hypothesis"), _NLI, "promptid", _TWO),
    Glue("qnli", ("question", "sentence"), ("entailment", "not_entailment")),
    Glue("rte", _TWO, ("entailment", "not_entailment")),
    Glue("wnli", _TWO, ("not_entailment", "entailment")),
)


def find_task(source: str, names: Sequence[str], used: Sequence[str]) -> Glue | None:
    """The task of a file with the columns `names`, of which `used` hold its texts.

    SST-2's columns are anyone's, and RTE's are WNLI's, so the file or its folder must name those.
    """
    path = "/".join(source.lower().split("/")[-2:])
    words = re.findall(r"[a-z0-9]+", path.replace("sst-2", "sst2").replace("sts-b", "stsb"))
    for task in TASKS:
        is_named = task.name in words or (task.telltale and task.telltale in map(plain, names))
        if is_named and tuple(map(plain, used)) in (task.fields, task.columns):
            return task
    return None
