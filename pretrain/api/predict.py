"""`pretrain predict`."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from pretrain import settings
from pretrain.data.labelled.source import copy_of_stdin
from pretrain.errors import UserError
from pretrain.files import PathLike
from pretrain.filling import Filling, fill_masks
from pretrain.model import Model
from pretrain.saved import open_model
from pretrain.use import Use, may_change


def predict(
    model: Model | PathLike | Mapping[str, Model | PathLike], data: Any, **changes: Any
) -> Iterator[dict[str, Any]]:
    """One result for each line or record of a file, or for each text or dict of a list, in order.

    A finetuned model does its task. A masked model fills each `[MASK]` or `<mask>`. Given a
    dict of finetuned models, each result is a dict of theirs.
    """
    if isinstance(model, Mapping):
        return _do_tasks(_uses(model, changes), data)
    if (model := open_model(model)).tuning:
        return _do_task(Use.of(model, changes), data)
    return fill_masks(model, data, settings.changed(Filling(), changes))


def _uses(models: Mapping[str, Model | PathLike], changes: dict[str, Any]) -> dict[str, Use]:
    """Each model gets those of the changes that its task has."""
    uses, flat, taken = {}, settings.flatten(changes), set[str]()
    for name, given in models.items():
        if not (model := open_model(given)).tuning:
            raise UserError(f"{name} is not finetuned, so it cannot predict beside other models.")
        allowed = may_change(type(model.tuning))
        own = {key: value for key, value in flat.items() if key.partition(".")[0] in allowed}
        uses[name] = Use.of(model.held(), own)
        taken |= own.keys()
    if others := sorted(flat.keys() - taken):
        raise UserError(f"{settings.flag(others[0])} is for none of these models.")
    return uses


def _do_tasks(uses: dict[str, Use], data: Any) -> Iterator[dict[str, Any]]:
    """Each task reads the data in its own way, and a pipe or an iterator can be read only once."""
    with ExitStack() as stack:
        if isinstance(data, str) and data == "-":
            data = stack.enter_context(copy_of_stdin())
        copies = (
            itertools.tee(data, len(uses)) if isinstance(data, Iterator) else [data] * len(uses)
        )
        whose = [f"examples for {name}" for name in uses]
        for results in itertools.zip_longest(*map(_do_task, uses.values(), copies, whose)):
            if None in results:
                raise UserError("These tasks find different numbers of examples in the data.")
            yield dict(zip(uses, results, strict=True))


def _do_task(use: Use, data: Any, what: str = "examples") -> Iterator[dict[str, Any]]:
    skipped: Counter[str] = Counter()
    (examples,) = use.runner.task.read([data], skipped, labelled=False)
    yield from use.predict(examples, what, skipped)
