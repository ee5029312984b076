"""How the page writes numbers, times and the names of figures."""

import math
import re
from datetime import datetime

from pretrain.training.metrics import VALID

_SPELLINGS = {
    "auc": "AUC",
    "bleu": "BLEU",
    "f1": "F1",
    "l": "L",
    "mfu": "MFU",
    "mse": "MSE",
    "rouge": "ROUGE",
    "replay": "replayed set:",
}


def title(name: str) -> str:
    """`valid_watch1_macro_f1` becomes `Watched set 1: macro F1`."""
    name = re.sub(r"^watch(\d+)_", r"watched set \1: ", name.removeprefix(VALID))
    text = " ".join(_SPELLINGS.get(word, word) for word in re.split("[_ ]", name))
    return text[:1].upper() + text[1:]


def figure(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:#.4g}"


def amount(value: float) -> str:
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if value >= size:
            return f"{value / size:.4g} {unit}"
    return f"{value:,.0f}"


def duration(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s"


def moment(time: datetime) -> str:
    return f"{time:%b} {time.day}, {time:%H:%M} UTC"
