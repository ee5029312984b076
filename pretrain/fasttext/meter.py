"""Precision and recall on a labelled file."""

import math
from typing import NamedTuple

import numpy as np

from pretrain.data.subwords import END, FIRST_LABEL
from pretrain.fasttext.classifier import Classifier, Predictions
from pretrain.fasttext.errors import Refused
from pretrain.fasttext.storage import as_bytes
from pretrain.files import PathLike

_NOT_PREDICTED = -1.0
"""The score of a true label that was not among the predictions."""


class _Outcomes(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    true: np.ndarray


def _ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else math.nan


class Meter:
    """Lines with no known label are left out. A `label` of None stands for all labels together."""

    def __init__(
        self, classifier: Classifier, path: PathLike, k: int, threshold: float, curves: bool = False
    ) -> None:
        self._dictionary = classifier.dictionary
        self.lines = self.all_lines = 0
        self._tallies = np.zeros((3, self._dictionary.labels), np.int64)
        kept = [_Outcomes(np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, bool))]
        for has_gold, tallies, outcomes in classifier.over_file(path, k, threshold, self._compare):
            self.lines += int(has_gold.sum())
            self.all_lines += len(has_gold)
            self._tallies += tallies
            kept += outcomes if curves else []
        self._outcomes = _Outcomes(*map(np.concatenate, zip(*kept, strict=True)))

    def _compare(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray, list[_Outcomes]]:
        counts, labels, scores, stream = predictions
        classes, marks = self._dictionary.labels, stream[stream < 0]
        gold, gold_lines = FIRST_LABEL - marks, (marks == END).cumsum()
        counted = marks != END
        counted[counted] = counts[gold_lines[counted]] >= 0
        gold, gold_lines = gold[counted], gold_lines[counted]
        has_gold = np.bincount(gold_lines, minlength=len(counts)) > 0

        lines = np.repeat(np.arange(len(counts)), np.maximum(counts, 0))
        counted = has_gold[lines]
        labels, scores, lines = labels[counted], scores[counted], lines[counted]
        pairs, gold_pairs = lines * classes + labels, gold_lines * classes + gold
        true = _among(pairs, gold_pairs)
        missed = gold[~_among(gold_pairs, pairs[true])]
        tallies = [np.bincount(some, minlength=classes) for some in (labels[true], labels, gold)]
        never = np.full(len(missed), _NOT_PREDICTED, np.float32)
        outcomes = [_Outcomes(labels, scores, true), _Outcomes(missed, never, never < 0)]
        return has_gold, np.array(tallies), outcomes

    def _index(self, label: str | bytes) -> int:
        if (index := self._dictionary.find(as_bytes(label)) - self._dictionary.words) < 0:
            raise Refused(f"The model has no label {label!r}.")
        return index

    def _tally(self, label: str | bytes | None) -> np.ndarray:
        """Hits, predictions and true labels."""
        return self._tallies[:, self._index(label)] if label else self._tallies.sum(1)

    def scores(self, label: str | bytes | None = None) -> dict[str, float]:
        hits, predicted, gold = self._tally(label)
        return {
            "precision": _ratio(hits, predicted),
            "recall": _ratio(hits, gold),
            "f1score": _ratio(2 * hits, predicted + gold),
        }

    def score_vs_true(self, label: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The scores, rising, and whether each belonged to a true label."""
        labels, scores, true = self._outcomes
        chosen = labels == self._index(label) if label else slice(None)
        order = np.lexsort((true[chosen], scores[chosen]))
        return scores[chosen][order].astype(float), true[chosen][order].astype(float)

    def precision_recall_curve(self, label: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A point for each score, falling, until recall is full; then (1, 0)."""
        scores, true = (values[::-1] for values in self.score_vs_true(label))
        scores, true = scores[scores >= 0], true[scores >= 0]
        if not len(scores):
            return np.empty(0), np.empty(0)
        last_of_tie = np.flatnonzero(np.diff(scores, append=-1))
        hits, gold = true.cumsum()[last_of_tie], self._tally(label)[2]
        points = np.searchsorted(hits, gold) + 1
        precision, recall = hits / (last_of_tie + 1), hits / (gold or math.nan)
        return np.append(precision[:points], 1.0), np.append(recall[:points], 0.0)

    def precision_at_recall(self, recall: float, label: str | None = None) -> float:
        precisions, recalls = self.precision_recall_curve(label)
        return float(precisions[recalls >= recall].max(initial=0))

    def recall_at_precision(self, precision: float, label: str | None = None) -> float:
        precisions, recalls = self.precision_recall_curve(label)
        return float(np.nan_to_num(recalls[precisions >= precision]).max(initial=0))


def _among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin` for values that are nearly in order, which makes searching several times faster."""
    others = np.append(np.sort(others), np.iinfo(np.int64).max)
    return others[np.searchsorted(others, values)] == values
