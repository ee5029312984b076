"""`pretrain select`."""

import itertools
import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from pretrain import settings
from pretrain.data.corpus import Sources
from pretrain.data.settings import Reading
from pretrain.data.sources import find_source
from pretrain.domains import DomainClassifier, separation
from pretrain.files import PathLike
from pretrain.target import Target, records_file, write_records


@dataclass(frozen=True, kw_only=True)
class Selection(Target, Reading):
    share: Annotated[float, Interval(gt=0, le=1)] = 0.1
    """Of the corpus's characters, how many to keep."""


def select(data: Sources, target: Any, out: PathLike, **changes: Any) -> dict[str, float]:
    """Writes the documents of `data` that are most like `target` to a JSONL file, in their order.

    `data` is as for `train`, and `target` is a file or a list of texts.
    """
    wanted, file = settings.changed(Selection(), changes), records_file(out)
    names = [data] if isinstance(data, str | os.PathLike) else data
    sources = [find_source(name, settings.part(wanted, Reading)) for name in names]

    def documents() -> Iterator[str]:
        return (document for source in sources for document in source.documents())

    def measured(document: str) -> str:
        lengths.append(len(document))
        return document

    others, lengths = wanted.texts(target), array("q")
    classifier = DomainClassifier.trained(documents(), others, wanted.seed)
    scores, sizes = classifier.scores(map(measured, documents())), np.array(lengths)

    order = np.argsort(-scores, kind="stable")  # Those without words come last.
    kept = np.zeros(len(scores), bool)
    kept[order[: sizes[order].cumsum().searchsorted(wanted.share * sizes.sum()) + 1]] = True
    records = (
        {"text": text, "score": None if np.isnan(score) else round(float(score), 4)}
        for text, score in itertools.compress(zip(documents(), scores, strict=True), kept)
    )
    write_records(file, records)
    return {
        "documents": len(scores),
        "kept": int(kept.sum()),
        "separation": separation(scores, classifier.scores(others)),
    }
