"""A search, for a given time, around the best settings so far."""

import logging
import math
import re
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from pretrain.fasttext.arguments import Arguments
from pretrain.fasttext.classifier import Classifier
from pretrain.fasttext.errors import EncounteredNaN, Refused, TooLarge
from pretrain.fasttext.meter import Meter
from pretrain.fasttext.quantization import largest_cutoff, quantize
from pretrain.fasttext.storage import as_bytes, check_rereadable, read_lines
from pretrain.fasttext.training import Corpus, Watch, read_corpus, train
from pretrain.fasttext.weights import Weights

log = logging.getLogger(__name__)

# The least and most of each setting, and the spread of a step early and late in the search.
_SCALED = {
    "epoch": (1, 100, 2.8, 2.5),
    "lr": (0.01, 5.0, 1.9, 1.0),
    "dim": (1, 1000, 1.4, 0.3),
    "bucket": (10_000, 10_000_000, 2.0, 1.5),
}
_LISTED = {
    "wordNgrams": ((1, 2, 3, 4, 5), 4.3, 2.4),
    "dsub": ((2, 4, 8, 16), 2.0, 1.0),
    "minn": ((0, 2, 3), 4.0, 1.4),
}
_OPENINGS: tuple[dict[str, Any], ...] = ({"epoch": 25, "lr": 0.5}, {"wordNgrams": 2})
"""Changes that usually help, tried on the best so far before any random one."""
_TIME_SHARE, _SLOWER = 0.1, 4
"""A trial may take this share of the time, or this many times as long as the best one did."""
_MEMORY_SHARE = 0.3
"""For one trial's matrices. The best so far are in memory too."""
_METRIC = re.compile(r"(?:f1|(precisionAtRecall|recallAtPrecision):(\d+\.?\d*))(?::(.+))?")


class _Dropped(Exception):
    """A trial that cannot end in time, or cannot be made small enough."""


def autotune(arguments: Arguments, fixed: Collection[str]) -> Weights:
    """The settings in `fixed` stay as they are. Ctrl-C ends the search with the best so far."""
    started, duration = time.monotonic(), arguments.autotuneDuration
    size = _size(arguments.autotuneModelSize)
    check_rereadable(arguments.autotuneValidationFile)
    next(read_lines(arguments.autotuneValidationFile), None)
    corpus = read_corpus(arguments)
    score_of = _metric(arguments, corpus)
    fixed = {*fixed, *["dim"] * bool(arguments.pretrainedVectors)}
    fixed |= {"wordNgrams", "minn", "maxn"} if not arguments.bucket else set()
    generator = np.random.default_rng(arguments.seed % 2**32)

    best: Weights | None = None
    centre = trial = arguments.but(verbose=0)
    best_score, trials, problem = -math.inf, 0, "time ran out. Raise autotuneDuration"
    openings = [kept for each in _OPENINGS if (kept := _without(each, fixed))]
    allowed = duration
    try:
        while (spent := time.monotonic() - started) < duration:
            deadline = started + duration
            if trials and openings:
                trial = centre.but(**openings.pop(0))
            elif trials:
                trial = _near(centre, fixed, spent / duration, generator)
                deadline = min(deadline, started + spent + allowed)
            trials += 1
            try:
                weights = _try(corpus, trial, size, deadline)
            except (_Dropped, EncounteredNaN, TooLarge, MemoryError) as error:
                problem = str(error).rstrip(".") or problem
                continue
            score = score_of(weights)
            if arguments.verbose > (1 if score > best_score else 2):
                log.info("Trial %d scores %.4f with %s", trials, score, _describe(weights))
            if score > best_score:
                best, best_score, centre = weights, score, trial
                taken = time.monotonic() - started - spent
                allowed = max(_TIME_SHARE * duration, _SLOWER * taken)
            del weights
    except KeyboardInterrupt:
        if best is None:
            raise
    if best is None:
        raise Refused(f"Autotune finished no trial: {problem}.")
    if arguments.verbose:
        log.info("The best of %d trials scores %.4f with %s", trials, best_score, _describe(best))
    return best


def _describe(weights: Weights) -> str:
    names = ["epoch", "lr", "dim", "wordNgrams", "minn", "maxn", "bucket"]
    names += ["dsub", "cutoff"] * weights.inputs.quantized
    return ", ".join(f"{name} {round(getattr(weights.arguments, name), 4)}" for name in names)


def _try(corpus: Corpus, trial: Arguments, size: int | None, deadline: float) -> Weights:
    weights = train(corpus, trial, _watch(deadline), _MEMORY_SHARE)
    if size is None:
        return weights
    qout = weights.dictionary.labels >= 256
    trial = weights.arguments.but(qnorm=True, qout=qout, retrain=True)
    if (cutoff := largest_cutoff(weights, trial, size)) < min(256, len(weights.inputs)):
        raise _Dropped("no model was small enough. Raise autotuneModelSize")
    return quantize(weights, trial.but(cutoff=cutoff), _watch(deadline))


def _watch(deadline: float) -> Watch:
    """Gives up on a trial as soon as its pace shows that it would not finish."""
    first: list[tuple[float, float]] = []

    def watch(done: float) -> None:
        now = time.monotonic()
        first[:] = first or [(now, done)]
        then, done_then = first[0]
        left = (now - then) * (1 - done) / (done - done_then) if now - then > 0.3 else 0
        if now + left > deadline:
            raise _Dropped

    return watch


def _near(
    best: Arguments, fixed: Collection[str], spent: float, generator: np.random.Generator
) -> Arguments:
    def step(early: float, late: float) -> float:
        return generator.normal(0, np.interp(spent, (0.25, 0.75), (early, late)))

    changes: dict[str, Any] = {}
    for name, (least, most, *spreads) in _SCALED.items():
        value = type(least)(getattr(best, name) * 2 ** step(*spreads))
        changes[name] = min(max(value, least), most)
    for name, (choices, *spreads) in _LISTED.items():
        index = int(np.searchsorted(choices, getattr(best, name)) + step(*spreads))
        changes[name] = choices[min(max(index, 0), len(choices) - 1)]
    shortest = best.minn if "minn" in fixed else changes["minn"]
    changes["maxn"] = shortest + 3 if shortest else 0
    return best.but(**_without(changes, fixed))


def _without(changes: dict[str, Any], fixed: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if name not in fixed}


def _size(text: str) -> int | None:
    if not text:
        return None
    if not (match := re.fullmatch(r"(\d+\.?\d*)([kmg]?)", text.lower())):
        raise Refused(f"autotuneModelSize must be like 500k, 2M or 1G, not {text!r}.")
    return int(float(match[1]) * 1000 ** ["", "k", "m", "g"].index(match[2]))


def _metric(arguments: Arguments, corpus: Corpus) -> Callable[[Weights], float]:
    if not (match := _METRIC.fullmatch(arguments.autotuneMetric)):
        raise Refused(
            "autotuneMetric must be f1, precisionAtRecall:PERCENT or recallAtPrecision:PERCENT,"
            f" with or without :LABEL, not {arguments.autotuneMetric!r}."
        )
    curve, percent, label = match.groups()
    if label and corpus.dictionary.find(as_bytes(label)) < corpus.dictionary.words:
        raise Refused(f"autotuneMetric names the label {label!r}, which the input does not have.")
    path, k = arguments.autotuneValidationFile, arguments.autotunePredictions

    def score_of(weights: Weights) -> float:
        meter = Meter(Classifier(weights), path, k, 0.0, curves=bool(curve))
        if not meter.lines:
            raise Refused(f"No line of {path} has a label that the input has.")
        if curve == "precisionAtRecall":
            return meter.precision_at_recall(float(percent) / 100, label)
        if curve == "recallAtPrecision":
            return meter.recall_at_precision(float(percent) / 100, label)
        return float(np.nan_to_num(meter.scores(label)["f1score"]))

    return score_of
