"""Fills the template in `page/`. Jinja escapes all that it puts in."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from pretrain.reporting import wording
from pretrain.reporting.charts import charts_of
from pretrain.reporting.confusion import confusion_of
from pretrain.reporting.differences import settings_of
from pretrain.reporting.runs import StoredRun
from pretrain.reporting.samples import samples_of
from pretrain.reporting.summary import summary_of

OPENING = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="pretrain report">\n'
"""By this, a later report knows that it may replace the file."""


def render(runs: Sequence[StoredRun]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": wording.figure, "whole": "{:,}".format}
    environment.filters |= {"percent": "{:.1%}".format, "named": wording.title}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    samples = samples_of(runs)
    return OPENING + environment.get_template("page.html").render(
        runs=runs,
        made=wording.moment(datetime.now(UTC)),
        summaries=list(map(summary_of, runs)),
        groups=_groups(runs),
        samples=samples,
        confusions=list(map(_confusion, runs, samples)),
        style=_asset(__package__, "page/page.css"),
        script=_asset(__package__, "page/page.js"),
        plotly=_asset("plotly", "package_data/plotly.min.js"),
    )


def _groups(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """Pretraining and finetuning share neither scales nor settings, so they are not overlaid."""
    kinds = {"Pretraining": False, "Finetuning": True}
    members = {name: [run for run in runs if run.is_finetuned == kinds[name]] for name in kinds}
    return [
        {"name": name, "runs": own, "charts": charts_of(own), "settings": settings_of(own)}
        for name, own in members.items()
        if own
    ]


def _confusion(run: StoredRun, samples: dict[str, Any]) -> Any:
    if not samples.get("pairs"):
        return None
    several = bool(run.recipe.get("multi_label"))
    return confusion_of(samples["pairs"], run.recipe["labels"], several=several)


def _asset(package: str, path: str) -> Markup:
    return Markup(resources.files(package).joinpath(path).read_text("utf-8"))
