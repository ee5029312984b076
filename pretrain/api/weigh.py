"""`pretrain weigh`."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Interval

from pretrain import settings
from pretrain.data.labelled import Columns, Example, read_examples
from pretrain.data.labelled.written import as_record
from pretrain.domains import DomainClassifier, importance_weights, log_ratios, separation
from pretrain.errors import UserError
from pretrain.files import PathLike
from pretrain.target import Target, records_file, write_records
from pretrain.tasks.examples import listed, report


@dataclass(frozen=True, kw_only=True)
class Weighing(Target, Columns):
    power: Annotated[float, Interval(ge=0, le=1)] = 0.5
    """Of the ratio of densities. 1 corrects the shift in full, and less has less variance."""
    most: Annotated[float, Ge(1)] = 10.0
    """The largest weight. Their mean is 1."""


def weigh(task: str, data: Any, target: Any, out: PathLike, **changes: Any) -> dict[str, float]:
    """Writes the examples of `data` as JSONL, with a `weight` for their likeness to `target`.

    `data` is as `train` is for `finetune`, and `target` is unlabelled: a file, or a list of texts.
    """
    wanted, file = settings.changed(Weighing(), changes), records_file(out)
    columns, sources = settings.part(wanted, Columns), listed(data)
    skipped: Counter[str] = Counter()
    if not sources:
        raise UserError("Name at least one source of examples with --data.")
    examples = [e for s in sources for e in read_examples(task, s, columns, skipped=skipped)]
    report("examples", len(examples), Counter(), skipped)
    if columns.weight_column and all(example.weight is None for example in examples):
        raise UserError(f"--data has no column {columns.weight_column!r}.")

    others = wanted.texts(target)
    classifier = DomainClassifier.trained(map(_text_of, examples), others, wanted.seed)
    scores = classifier.scores(map(_text_of, examples)), classifier.scores(others)
    weights = importance_weights(log_ratios(*scores), wanted.power, wanted.most)
    weights *= [1.0 if example.weight is None else example.weight for example in examples]
    rounded = (replace(e, weight=float(f"{w:.4g}")) for e, w in zip(examples, weights, strict=True))
    write_records(file, (as_record(task, example) for example in rounded))
    return {
        "examples": len(examples),
        "effective": round(weights.sum() ** 2 / (np.square(weights).sum() or 1)),
        "separation": separation(*scores),
    }


def _text_of(example: Example) -> str:
    return " ".join([example.text, example.pair or "", *example.choices, *example.words])
