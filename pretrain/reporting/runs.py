"""Runs as their folders show them at this moment."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pretrain import bucket
from pretrain.data.labelled.example import TASKS
from pretrain.errors import UserError
from pretrain.files import Location, PathLike, full_path
from pretrain.reporting.series import Series, read_series
from pretrain.run_file import RUN_FILE, is_run, read_run_file
from pretrain.training.metrics import METRICS_FILE
from pretrain.training.saves import CHECKPOINTS_FOLDER, saved_steps


@dataclass(frozen=True)
class StoredRun:
    number: int
    """Its place on the command line, which decides its colour."""
    name: str
    folder: Location
    record: dict[str, Any]
    saved_step: int
    series: dict[str, Series]
    written: datetime | None
    """When its metrics last were."""

    @property
    def recipe(self) -> dict[str, Any]:
        return self.record["recipe"]

    @property
    def is_finetuned(self) -> bool:
        return self.recipe["family"] in TASKS

    @cached_property
    def axes(self) -> dict[str, np.ndarray]:
        """For each line of the metrics, the `step`, and the `tokens` and `seconds` up to it."""
        step, tokens = self.on_each_line("step"), np.nan_to_num(self.on_each_line("tokens"))
        speed = self.on_each_line("tokens_per_second")
        seconds = np.diff(tokens, prepend=0) / np.where(speed > 0, speed, np.inf)
        return {"step": step, "tokens": tokens, "seconds": seconds.cumsum()}

    def on_each_line(self, name: str) -> np.ndarray:
        """NaN on those that lack the figure."""
        values = np.full(len(self.series["step"].lines) if self.series else 0, np.nan)
        if name in self.series:
            values[self.series[name].lines] = self.series[name].values
        return values


def open_runs(paths: Sequence[PathLike]) -> list[StoredRun]:
    """A run that is named twice counts once."""
    if not paths:
        raise UserError("Name at least one run.")
    folders = list(dict.fromkeys(map(_run_folder, paths)))
    names = _short_names([tuple(str(folder).split("/")) for folder in folders])
    return list(map(_open, range(len(folders)), names, folders))


def _run_folder(path: PathLike) -> Location:
    if is_run(folder := full_path(path)):
        return folder
    if not folder.exists():
        raise UserError(f"There is no run {path}: it does not exist.")
    if folder.is_dir() and any(folder.glob(f"*/{RUN_FILE}")):
        raise UserError(f"{path} is a folder of runs. Name each, as in {str(path).rstrip('/')}/*.")
    raise UserError(f"{path} is not a run. Name the --out folder of pretrain train or finetune.")


def _short_names(paths: list[tuple[str, ...]]) -> list[str]:
    """Of each path, as few of its last parts as tell it from the others."""

    def name(path: tuple[str, ...]) -> str:
        ends = (path[-count:] for count in range(1, len(path) + 1))
        own = (end for end in ends if sum(other[-len(end) :] == end for other in paths) == 1)
        return "/".join(next(own, path))

    return list(map(name, paths))


def _open(number: int, name: str, folder: Location) -> StoredRun:
    record = read_run_file(folder)
    # In this order, a live run's metrics reach at least as far as its checkpoints.
    saved_step = max(saved_steps(folder / CHECKPOINTS_FOLDER), default=0)
    content, written = _read_growing(file := folder / METRICS_FILE)
    return StoredRun(number, name, folder, record, saved_step, read_series(content, file), written)


def _read_growing(file: Location) -> tuple[bytes, datetime | None]:
    """With the time of the last write. A file that is not there yet is empty."""
    if isinstance(file, Path):
        if not file.exists():
            return b"", None
        return file.read_bytes(), datetime.fromtimestamp(file.stat().st_mtime, UTC)
    # An object that was opened could no longer be read once the run had uploaded the next.
    if not (found := bucket.describe(file))["size"]:
        return b"", None
    return bucket.read(str(file), 0, found["size"]), datetime.fromisoformat(found["updated"])
