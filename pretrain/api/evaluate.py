"""`pretrain evaluate`."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from pretrain import hosts, settings
from pretrain.data.corpus import Sources, load_text
from pretrain.data.settings import Reading
from pretrain.errors import UserError
from pretrain.files import PathLike
from pretrain.model import Model
from pretrain.recipes.base import ObjectiveName
from pretrain.saved import open_model
from pretrain.tasks.base import TRUNCATED
from pretrain.tasks.examples import digest, listed, report
from pretrain.tasks.runner import Dataset
from pretrain.training.checkpoint import checksum
from pretrain.training.evaluation import Evaluator
from pretrain.training.hardware import explaining_memory, find_hardware
from pretrain.training.plan import ComputeSettings, Count, MeshSettings
from pretrain.training.sharding import make_mesh
from pretrain.use import Use


@dataclass(frozen=True)
class Evaluation(Reading):
    batch_size: Count | None = None
    """Sequences scored at one time. By default 16 for each device."""
    objective: ObjectiveName | None = None
    """Score by this one, rather than by the one that the model was trained with."""
    mesh: MeshSettings = MeshSettings()
    compute: ComputeSettings = ComputeSettings()


def evaluate(model: Model | PathLike, data: Any, **changes: Any) -> dict[str, float]:
    """The `loss` on all of `data`, and the scores of the model's objective or task."""
    cluster = settings.taken(hosts.ClusterSettings, changes)
    with hosts.joined(cluster):
        hosts.agree({settings.flag(n): str(v) for n, v in settings.flatten(changes).items()})
        if (model := open_model(model)).tuning:
            return _score_task(Use.of(model, changes), data)
        model.require_pretraining_head("evaluate")
        return _score_text(model, data, settings.changed(Evaluation(), changes))


def _score_task(use: Use, data: Any) -> dict[str, float]:
    notes: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    task, sources = use.runner.task, listed(data)
    if not sources:
        raise UserError("The data holds no examples.")
    sets = [list(examples) for examples in task.read(sources, skipped)]
    hosts.agree({"the content of --data": list(map(digest, sets))})
    datasets = [Dataset(examples, task.items(examples, notes)) for examples in sets]
    report("examples", count := sum(map(len, sets)), notes, skipped)
    scores = use.runner.score(use.params(), datasets)
    return {**scores, "examples": count, "truncated": notes[TRUNCATED], "skipped": skipped.total()}


def _score_text(model: Model, data: Sources, wanted: Evaluation) -> dict[str, float]:
    hardware = find_hardware()
    size = wanted.batch_size or 16 * hardware.devices
    recipe = model.recipe.for_evaluation()
    recipe = replace(recipe, objective=wanted.objective or recipe.objective)
    recipe = replace(recipe, batch_size=size, mesh=wanted.mesh, compute=wanted.compute)
    plan = recipe.plan(hardware, training=False)
    mesh, task = make_mesh(plan.mesh_shape), recipe.task(model.tokenizer, plan.compute)
    hosts.agree({**settings.by_flag(recipe), "the plan": str(plan)})
    params = model.params_on(mesh)
    hosts.agree({"the checksum of the model": checksum(params)})

    text = load_text(data, model.tokenizer, settings.part(wanted, Reading))
    hosts.agree({"the content of --data": text.digest})
    with explaining_memory():
        scores = Evaluator(task, plan, mesh, text, model.tokenizer.end_id, size)(params)
    return {**scores, "tokens": len(text), "bytes": text.text_bytes}
