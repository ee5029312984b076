"""The settings of training, under fastText's names."""

import dataclasses
import math
import numbers
import os
from dataclasses import dataclass
from typing import Any

from pretrain.fasttext.errors import Refused, WrongArgument

LOSSES = ("hs", "ns", "softmax", "ova")
MODELS = ("cbow", "skipgram", "supervised")
"""Both in the order in which files number them, from 1."""
LARGEST = 2**31 - 1
CHOICES = {"loss": LOSSES, "model": MODELS, "backend": ("numba", "jax")}
LEAST = {"dim": 1, "ws": 1, "epoch": 1, "dsub": 1, "autotunePredictions": -1, "seed": -LARGEST}
MOST = {"dim": 100_000, "maxn": 1000, "wordNgrams": 1000, "neg": 100_000, "bucket": 10**9}
MOST |= {"batch": 2**20}
SUPERVISED_DEFAULTS: dict[str, Any] = {
    "lr": 0.1,
    "minCount": 1,
    "minn": 0,
    "maxn": 0,
    "loss": "softmax",
}


@dataclass(frozen=True)
class Arguments:
    input: str = ""
    """The training file, which may be compressed."""
    model: str = "skipgram"
    lr: float = 0.05
    """The learning rate at the start."""
    dim: int = 100
    """The size of the vectors."""
    ws: int = 5
    """The size of the context window."""
    epoch: int = 5
    """Passes over the input."""
    minCount: int = 5
    """Rarer words are left out."""
    minCountLabel: int = 0
    """Rarer labels are left out."""
    minn: int = 3
    """The shortest subword, in characters."""
    maxn: int = 6
    """The longest subword, or 0 for none."""
    neg: int = 5
    """Negatives for each target."""
    wordNgrams: int = 1
    """The longest run of words that is a feature."""
    loss: str = "ns"
    """ns, hs, softmax or ova."""
    bucket: int = 2_000_000
    """Rows that subwords and word n-grams are hashed into."""
    thread: int = 0
    """At most this many threads; 0 is one for each core. With 1, a seed fixes the result."""
    lrUpdateRate: int = 100
    """Only stored: the rate moves at every step."""
    t: float = 1e-4
    """More frequent words are subsampled."""
    label: str = "__label__"
    """The prefix of labels."""
    verbose: int = 2
    """0 is silent, 1 gives counts, 2 progress and 3 each trial of autotune."""
    pretrainedVectors: str = ""
    """A .vec file to start from."""
    seed: int = 0
    """Of the first weights, the order and the sampling."""
    autotuneValidationFile: str = ""
    """Search for the settings that score best on this file."""
    autotuneMetric: str = "f1"
    """f1, precisionAtRecall:PERCENT or recallAtPrecision:PERCENT, then optionally :LABEL."""
    autotunePredictions: int = 1
    """The k of the metric."""
    autotuneDuration: float = 300
    """Seconds of search."""
    autotuneModelSize: str = ""
    """Quantise to a file of at most this size, such as 2M."""
    cutoff: int = 0
    """Quantising keeps this many words and n-grams, or all if 0."""
    retrain: bool = False
    """Train again after a cutoff."""
    qnorm: bool = False
    """Quantise the rows' lengths apart from their directions."""
    qout: bool = False
    """Quantise the output matrix too."""
    dsub: int = 2
    """Numbers that share a byte when quantised."""
    backend: str = "numba"
    """numba for CPU threads, or jax for JAX's default device."""
    batch: int = 0
    """Examples in a step of the jax back end; 0 suits the device."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _converted(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)

    @property
    def supervised(self) -> bool:
        return self.model == "supervised"

    @property
    def hashes(self) -> bool:
        """Whether any feature needs a bucket."""
        return self.maxn > 0 or self.wordNgrams > 1

    def but(self, **changes: Any) -> "Arguments":
        return dataclasses.replace(self, **changes)


def arguments_for(model: str, **given: Any) -> Arguments:
    defaults = SUPERVISED_DEFAULTS if model == "supervised" else {}
    return Arguments(model=model, **defaults | given)


def _converted(name: str, value: Any, kind: Any) -> Any:
    if kind is bool:
        return bool(value)
    if kind is str:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif name == "autotuneModelSize" and isinstance(value, numbers.Integral):
            value = str(value)
        elif name == "loss" and value == "one-vs-all":
            value = "ova"
        if not isinstance(value, str):
            raise WrongArgument(f"{name} must be a string, not {value!r}.")
        if value not in CHOICES.get(name, [value]):
            raise Refused(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}.")
        return value
    if not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise WrongArgument(f"{name} must be a {'whole ' * (kind is int)}number, not {value!r}.")
    least, most = LEAST.get(name, 0), MOST.get(name, LARGEST)
    if not least <= kind(value) <= most or math.isnan(value):
        raise Refused(f"{name} must be from {least:,} to {most:,}, not {value}.")
    return kind(value)
