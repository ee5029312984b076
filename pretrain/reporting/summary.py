"""What a run is, how far it has come, and how well it does."""

from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from pretrain.reporting import wording
from pretrain.reporting.runs import StoredRun
from pretrain.training.metrics import VALID
from pretrain.training.standing import Standing


class Score(NamedTuple):
    title: str
    latest: float
    at_best: float


class Summary(NamedTuple):
    recipe: str
    state: str
    step: int
    steps: int | None
    facts: dict[str, str]
    scores: list[Score]
    scored_step: int
    standing: Standing


def summary_of(run: StoredRun) -> Summary:
    steps = run.record.get("steps") or run.recipe.get("steps")
    step, standing = int(run.axes["step"].max(initial=0)), _standing(run)
    scored = run.series[VALID + "loss"].lines[-1] if VALID + "loss" in run.series else None
    best = np.flatnonzero(run.axes["step"] == standing.step)
    scores = [
        Score(wording.title(name), values[scored], values[best[-1]] if len(best) else np.nan)
        for name in run.series
        if name.startswith(VALID) and scored is not None
        for values in [run.on_each_line(name)]
    ]
    state = _state(run, step, steps, standing)
    scored_step = 0 if scored is None else int(run.axes["step"][scored])
    return Summary(_recipe(run), state, step, steps, _facts(run), scores, scored_step, standing)


def _recipe(run: StoredRun) -> str:
    recipe, origin = run.recipe, PurePath(run.record.get("origin") or "").name
    if run.is_finetuned:
        return recipe["family"] + (f", finetuned from {origin}" if origin else ", finetuned")
    name = origin if origin.startswith(recipe["family"]) else recipe["family"]
    layers, width = recipe["model"]["layers"], recipe["model"]["width"]
    return f"{name}, {layers} layer{'s' * (layers > 1)} of width {width:,}"


def _standing(run: StoredRun) -> Standing:
    """As the run found it. One that pretrains picks no step, so there the loss decides."""
    standing = Standing(run.recipe.get("best_by") or "loss", run.recipe.get("patience"))
    names = ("step", VALID + standing.score, VALID + "loss", "loss", "gradient_norm")
    lines = np.stack([run.on_each_line(name) for name in names], axis=1)
    for step, score, loss, *_ in lines[np.isfinite(lines).all(1)].tolist():
        standing.note(int(step), {standing.score: score, "loss": loss})
    return standing


def _state(run: StoredRun, step: int, steps: int | None, standing: Standing) -> str:
    """Only its lock would tell a live run from a stopped one, and a reader must not take that."""
    if not step:
        return "starting"
    watched = (run.series.get(name) for name in ("loss", "gradient_norm", VALID + "loss"))
    if any(np.isnan(series.values[-1]) for series in watched if series):
        return "diverged"
    if 0 < run.saved_step < step:
        return "unfinished"
    if steps and step >= steps:
        return "finished"
    if standing.exhausted:
        return "stopped early"
    return "saved" if not steps and run.saved_step else "unfinished"


def _facts(run: StoredRun) -> dict[str, str]:
    if not run.series or not run.written:
        return {}
    tokens, seconds = run.axes["tokens"][-1], run.axes["seconds"][-1]
    return {
        "Tokens": wording.amount(tokens),
        "Training time": wording.duration(seconds),
        "Tokens a second": wording.amount(tokens / seconds if seconds else 0),
        "Training loss": wording.figure(run.on_each_line("loss")[-1]),
        "Checkpoint": f"step {run.saved_step:,}" if run.saved_step else "none",
        "Last logged": wording.moment(run.written),
    }
