"""The settings of some runs, side by side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pretrain import settings
from pretrain.reporting.runs import StoredRun


class Setting(NamedTuple):
    flag: str
    values: list[str | None]
    """None for a run whose family, task or version has no such setting."""
    differs: bool


def settings_of(runs: Sequence[StoredRun]) -> list[Setting]:
    each = list(map(_by_flag, runs))
    rows = []
    for flag in sorted({flag for own in each for flag in own}, key=lambda f: (f[0] == "-", f)):
        values = [own.get(flag) for own in each]
        rows.append(Setting(flag, values, len(set(values) - {None}) > 1))
    return rows


def _by_flag(run: StoredRun) -> dict[str, str]:
    """A run knows its files only by their content, of which this shows a short digest."""
    flat = settings.flatten(run.recipe)
    found = {"task" if run.is_finetuned else "family": flat.pop("family")}
    found |= {settings.flag(name): _shown(value) for name, value in flat.items()}
    digests = dict.fromkeys(["init", "teacher", "replay"]) | run.record.get("digests", {})
    found["--init"] = _shown(digests.pop("init"))
    for name, digest in digests.items():
        parts = digest if isinstance(digest, list) else [digest] * (digest is not None)
        found[f"digest of {settings.flag(name)}"] = _shown([str(part)[:8] for part in parts])
    return found


def _shown(value: Any) -> str:
    if value is None or value == []:
        return "unset"
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    # Quoted, so that the blanks of a template or a prefix show.
    return repr(value) if isinstance(value, str) and value != value.strip() else str(value)
