"""A run's `metrics.jsonl` as arrays, and how a long one is thinned for a chart."""

import io
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from pretrain.errors import UserError
from pretrain.training.metrics import step_of

_STRETCHES = 500  # About as many as a chart has pixels.
_NEIGHBOURS = 41
# In place of null, which Arrow would not tell from a figure that is absent. It reads no NaN.
_NOT_FINITE = -1e308


class Series(NamedTuple):
    lines: np.ndarray
    """Those of the file that have this figure, counted from 0."""
    values: np.ndarray
    """NaN where the figure was not finite."""


def read_series(content: bytes, where: object) -> dict[str, Series]:
    """By name. Every line has a `step`."""
    whole = content[: content.rfind(b"\n") + 1].replace(b": null", b": %r" % _NOT_FINITE)
    try:
        table = _table(whole)
    except pa.ArrowInvalid:
        # A crash of the machine can damage a line. A resume drops those too.
        sound = (line for line in whole.splitlines(keepends=True) if step_of(line) != np.inf)
        try:
            table = _table(b"".join(sound))
        except pa.ArrowInvalid as error:
            raise UserError(f"{where} is damaged: {error}.") from error
    if "step" not in table.column_names:
        return {}
    table = table.filter(table["step"].is_valid()) if table["step"].null_count else table
    found = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            lines = np.flatnonzero(column.is_valid().to_numpy())
            values = column.to_numpy()[lines].astype(float)
            found[name] = Series(lines, np.where(values > _NOT_FINITE, values, np.nan))
    return found


def _table(content: bytes) -> pa.Table:
    return pyarrow.json.read_json(io.BytesIO(content)) if content.strip() else pa.table({})


def thinned(values: np.ndarray) -> np.ndarray:
    """The places to draw: both ends, and each stretch's lowest, highest and first NaN."""
    if (count := len(values)) <= 2 * _STRETCHES:
        return np.arange(count)
    size = -(-count // _STRETCHES)
    stretches = np.pad(values, (0, -count % size), "edge").reshape(-1, size)
    broken = np.isnan(stretches)
    lowest = np.where(broken, np.inf, stretches).argmin(1)
    highest = np.where(broken, -np.inf, stretches).argmax(1)
    first_broken = np.where(broken.any(1), broken.argmax(1), lowest)
    places = np.stack([lowest, highest, first_broken]) + size * np.arange(len(stretches))
    return np.union1d(places, [0, count - 1])


def trend(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """At each place, the mean of the values around it, less the outer quarters and so any spike."""
    # It looks no further ahead than back, or a steep start would look better than it was.
    reach = np.minimum(places, len(values) // 40)
    ends = places - reach, np.minimum(places + reach, len(values) - 1)
    around = np.rint(np.linspace(*ends, _NEIGHBOURS, axis=1)).astype(int)
    return np.sort(values[around])[:, _NEIGHBOURS // 4 : -(_NEIGHBOURS // 4)].mean(1)
