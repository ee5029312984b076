"""How much more likely a text is in a target domain than in a source, by a fastText classifier.

A classifier remembers the texts that it was trained on, and would call each of them the source's.
So there is one for each fold of the texts, which learns from the other folds.
"""

import itertools
import random
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from pretrain.data.whole_words import word_pattern
from pretrain.errors import UserError
from pretrain.fasttext import Model, train_supervised

FOLDS = 3
FEWEST_TEXTS = 20
_PIECE = 64  # Words that are classified together, so that long texts compare with short ones.
_MOST_PIECES = 50_000  # Of each domain, to learn from.
_GROUP = 1024  # Texts that are scored together.
_UPDATES = 200_000
_LABEL = "<label>"  # No word can begin so.
_SOURCE, _TARGET = f"{_LABEL}source", f"{_LABEL}target"


@dataclass(frozen=True)
class DomainClassifier:
    models: list[Model]
    seed: int

    @classmethod
    def trained(cls, source: Iterable[str], target: Iterable[str], seed: int) -> "DomainClassifier":
        """It reads each once, and keeps a bounded sample."""
        samples = {
            _TARGET: _sample(target, seed, "--target"),
            _SOURCE: _sample(source, seed, "--data"),
        }
        return cls([_trained(samples, fold, seed) for fold in range(FOLDS)], seed)

    def scores(self, texts: Iterable[str]) -> np.ndarray:
        """The mean log-odds of the target over each text's pieces. NaN if it has no words."""
        waiting = iter(texts)
        groups = iter(lambda: list(itertools.islice(waiting, _GROUP)), [])
        return np.concatenate(list(map(self._scores, groups)))

    def _scores(self, texts: Sequence[str]) -> np.ndarray:
        totals, counts = np.zeros((2, len(texts)))
        owned = [(n, piece) for n, text in enumerate(texts) for piece in _pieces(text)]
        folds = [_fold(piece, self.seed) for _, piece in owned]
        for fold, model in enumerate(self.models):
            if own := list(itertools.compress(owned, (each == fold for each in folds))):
                owners, pieces = map(list, zip(*own, strict=True))
                labels, chances = model.predict(pieces, k=2)
                logs = np.log(np.array(chances, float).clip(1e-30))
                signs = np.array([1 if best == _TARGET else -1 for best, _ in labels])
                np.add.at(totals, owners, signs * (logs[:, 0] - logs[:, 1]))
                np.add.at(counts, owners, 1)
        return totals / np.where(counts > 0, counts, np.nan)


def log_ratios(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Of the target's density to the source's, up to a constant, from both domains' `scores`.

    fastText is as sure of itself as its training was long. Platt's scaling takes that out.
    """
    source, target = (np.nan_to_num(x, nan=np.nanmedian(source)) for x in (source, target))
    both, sizes = np.concatenate([source, target]), np.array([len(source), len(target)])
    features = np.stack([(both - both.mean()) / (both.std() or 1), np.ones_like(both)], 1)
    # Targets short of 0 and 1 keep the slope finite where the domains do not overlap.
    wanted = np.repeat([1 / (sizes[0] + 2), 1 - 1 / (sizes[1] + 2)], sizes)
    shares, line = np.repeat(1 / sizes, sizes), np.zeros(2)
    for _ in range(50):
        chances = np.exp(-np.logaddexp(0, -features @ line))
        curvature = (features.T * shares * chances * (1 - chances)) @ features + 1e-6 * np.eye(2)
        step = np.linalg.solve(curvature, features.T @ (shares * (wanted - chances)))
        line += step / max(1, np.abs(step).max())
    return max(line[0], 0) * features[: len(source), 0]


def importance_weights(ratios: np.ndarray, power: float, most: float) -> np.ndarray:
    """From `log_ratios`. Their mean is 1, and none is above `most`."""
    weights = np.exp(np.maximum(power * (ratios - ratios.max()), -500))
    ordered = np.sort(weights)
    # With all but the n smallest at the limit, this scale would make the mean 1.
    capped = np.arange(len(weights))[::-1]
    scales = (len(weights) - capped * most) / ordered.cumsum()
    return np.minimum(weights * scales.max(), most)


def separation(source: np.ndarray, target: np.ndarray) -> float:
    """The chance that a text of the target scores above one of the source."""
    ordered, target = np.sort(source[~np.isnan(source)]), target[~np.isnan(target)]
    below = ordered.searchsorted(target, "left") + ordered.searchsorted(target, "right")
    return float(below.mean() / 2 / len(ordered))


def _pieces(text: str) -> list[str]:
    words = word_pattern().findall(text.lower().replace("\0", " "))
    count = -(-len(words) // _PIECE)
    edges = [len(words) * n // max(count, 1) for n in range(count + 1)]
    return [" ".join(words[start:stop]) for start, stop in itertools.pairwise(edges)]


def _fold(piece: str, seed: int) -> int:
    """Copies fall into the same one."""
    return xxhash.xxh3_64_intdigest(piece.encode(), seed) % FOLDS


def _sample(texts: Iterable[str], seed: int, flag: str) -> list[tuple[int, str]]:
    """Pieces from all over the texts, with their folds."""
    kept: list[str] = []
    chance = random.Random(seed)
    for seen, piece in enumerate(piece for text in texts for piece in _pieces(text)):
        if seen < _MOST_PIECES:
            kept.append(piece)
        elif (place := chance.randrange(seen + 1)) < _MOST_PIECES:
            kept[place] = piece
    sample = [(_fold(piece, seed), piece) for piece in kept]
    if len(set(kept)) < FEWEST_TEXTS or len({fold for fold, _ in sample}) < 2:
        raise UserError(
            f"{flag} has too little text to tell domains apart. Give at least {FEWEST_TEXTS}"
            " different texts, and preferably thousands."
        )
    return sample


def _trained(samples: dict[str, list[tuple[int, str]]], without: int, seed: int) -> Model:
    parts = [
        [f"{label} {piece}\n" for fold, piece in sample if fold != without]
        for label, sample in samples.items()
    ]
    # The smaller domain is repeated, so that the two count alike.
    size = max(map(len, parts))
    lines = [line for part in parts for line in itertools.islice(itertools.cycle(part), size)]
    random.Random(seed).shuffle(lines)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "domains.txt")).write_text("".join(lines), "utf-8")
        return train_supervised(
            file,
            label=_LABEL,
            dim=16,
            lr=0.2,
            epoch=min(max(_UPDATES // len(lines), 5), 25),
            wordNgrams=2,
            bucket=2**19,
            thread=1,  # With more, a seed would not fix the result.
            seed=seed,
            verbose=0,
        )
