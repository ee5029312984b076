"""One chart for each figure that any of some runs has logged, with a line for each run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pretrain.reporting import wording
from pretrain.reporting.runs import StoredRun
from pretrain.reporting.series import thinned, trend
from pretrain.training.metrics import VALID

_MAIN = ("loss", "learning_rate", "gradient_norm", "tokens_per_second")
_NOISY_FROM = 80  # Points.
_WIDEST_LINEAR = 30  # The highest value, over the middle one.


class Charts(NamedTuple):
    training: list[dict[str, Any]]
    others: list[dict[str, Any]]
    """The rest of what the steps have logged."""
    validation: list[dict[str, Any]]


def charts_of(runs: Sequence[StoredRun]) -> Charts:
    logged = dict.fromkeys(name for run in runs for name in run.series)
    held_out = [name for name in logged if name.startswith(VALID)]
    others = [name for name in logged if name not in {*_MAIN, *held_out, "step", "tokens"}]
    groups = [name for name in _MAIN if name in logged], others, held_out
    return Charts(*([_chart(name, runs) for name in names] for names in groups))


def _chart(name: str, runs: Sequence[StoredRun]) -> dict[str, Any]:
    having = [run for run in runs if name in run.series]
    values = np.concatenate([run.series[name].values for run in having])
    finite = values[np.isfinite(values)]
    # Where a run blows up, a linear scale shows nothing else.
    is_wide = len(finite) and 0 < finite.min() < finite.max() / _WIDEST_LINEAR > np.median(finite)
    return {
        "title": wording.title(name),
        "log": bool(is_wide) and name != "learning_rate",
        "from_zero": name in ("learning_rate", "tokens_per_second"),
        "lines": [_line(name, run) for run in having],
    }


def _line(name: str, run: StoredRun) -> dict[str, Any]:
    lines, values = run.series[name]
    places = thinned(values)
    step, tokens, seconds = (
        run.axes[axis][lines[places]] for axis in ("step", "tokens", "seconds")
    )
    is_noisy = len(values) >= _NOISY_FROM and not name.startswith((VALID, "learning_rate"))
    return {
        "run": run.number,
        "step": step.astype(int).tolist(),
        "tokens": tokens.astype(int).tolist(),
        "seconds": seconds.round(3).tolist(),
        "values": _rounded(values[places]),
        "trend": _rounded(trend(values, places)) if is_noisy else None,
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else float(f"{value:.5g}") for value in values]
