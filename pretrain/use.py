"""A model that is set up to run over examples on the devices at hand."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax

from pretrain import hosts, settings
from pretrain.data.labelled import Columns, Example
from pretrain.errors import UserError
from pretrain.model import Model, placed_on
from pretrain.models.compute import Compute
from pretrain.recipes import Recipe
from pretrain.tasks import Problem, Tuning
from pretrain.tasks.base import Prediction
from pretrain.tasks.examples import in_groups, report
from pretrain.tasks.runner import Runner
from pretrain.training.checkpoint import checksum
from pretrain.training.frozen import joined
from pretrain.training.hardware import Hardware, find_hardware
from pretrain.training.plan import Plan
from pretrain.training.sharding import make_mesh
from pretrain.training.task import Params
from pretrain.transfer.sharing import Apart


def may_change(kind: type[Tuning]) -> set[str]:
    """The settings that a finetuned model may be given when it is used."""
    columns = (each.name for each in fields(Columns))
    return {*columns, "seq_len", "batch_size", "mesh", "compute", *kind.on_use}


_TEXTS_PER_ROW = 8  # Assumed in inference, which packs short texts.


def plan_for(
    recipe: Recipe,
    tuning: Tuning,
    hardware: Hardware,
    rows: int,
    length: int,
    *,
    training: bool,
    texts_per_row: float,
) -> Plan:
    """For batches of about this shape."""
    each = tuning.compute.micro_batch or 1
    # A power of two has a divisor near any size of micro-batch that the plan may want.
    size = hardware.devices * each << (-(-rows // (hardware.devices * each)) - 1).bit_length()
    optimizer = tuning.optimizer
    if tuning.freezes_backbone:
        optimizer = replace(optimizer, name="adafactor")  # Like it, this keeps next to no moments.
    shaped = replace(recipe, seq_len=max(length, recipe.shortest), max_length=recipe.positions)
    shaped = replace(shaped, batch_size=size, optimizer=optimizer)
    plan = replace(shaped, mesh=tuning.mesh, compute=tuning.compute).plan(
        hardware,
        training=training,
        documents_per_row=texts_per_row + 1,  # Padding is one more.
    )
    hosts.agree({"the plan": str(plan)})
    return replace(plan, micro_tokens=plan.micro_batch * length)


@dataclass(frozen=True)
class Use:
    model: Model
    runner: Runner
    kept: dict[str, Params] = field(default_factory=dict)
    """What the model holds on to for this runner."""

    @classmethod
    def of(cls, model: Model, changes: dict[str, Any]) -> "Use":
        """A finetuned model at its own task."""
        assert model.tuning
        allowed = may_change(type(model.tuning))
        for name in settings.flatten(changes):
            if name.partition(".")[0] not in allowed:
                raise UserError(f"{settings.flag(name)} is not for a {model.tuning.family} model.")
        tuning = settings.changed(model.tuning, changes)
        rows = tuning.batch_size if "batch_size" in changes else None
        return cls.at(model, replace(model, tuning=tuning).task, rows, key=(tuning, rows))

    @classmethod
    def at(
        cls, model: Model, task: Callable[[Compute], Problem], rows: int | None, key: Hashable
    ) -> "Use":
        """The model keeps it for the next call with the same `key`."""
        if key not in model.uses:
            model.uses.clear()
            model.uses[key] = cls._runner(model, task, rows), {}
        return cls(model, *model.uses[key])

    @staticmethod
    def _runner(model: Model, task: Callable[[Compute], Problem], rows: int | None) -> Runner:
        tuning, length = task(Compute()).settings, task(Compute()).length
        recipe, hardware = model.recipe.for_tasks(), find_hardware()
        plan = plan_for(
            recipe, tuning, hardware, 1, length, training=False, texts_per_row=_TEXTS_PER_ROW
        )
        plan = replace(plan, compute=replace(plan.compute, scan=False))
        most = rows and -(-rows // math.prod(plan.mesh_shape[:2]))
        mesh = make_mesh(plan.mesh_shape)
        return Runner(task(plan.compute), plan, mesh, tuning.compute.micro_batch or most)

    def predict(
        self, examples: Iterable[Example], what: str, skipped: Counter[str]
    ) -> Iterator[Prediction]:
        """At the end it tells of any that were cut or `skipped`, and calls them `what`."""
        params, notes, count = self.params(), Counter[str](), 0
        for group in in_groups(examples):
            yield from self.runner.predict(params, group, notes)
            count += len(group)
        if notes.total() or skipped.total():
            report(what, count, notes, skipped)

    def params(self) -> Params:
        if apart := self.model.apart:
            return self._beside_others(apart)
        params = self.model.params_on(self.runner.mesh)
        # A program may have put other arrays into `model.params` since the last call.
        leaves = jax.tree.leaves(params)
        if "ready" not in self.kept or not all(map(operator.is_, leaves, self.kept["leaves"])):
            self.kept.clear()
            if jax.process_count() > 1:
                hosts.agree({"the checksum of the model": checksum(params)})
            self.kept.update(ready=self.runner.ready(params), leaves=leaves)
        return self.kept["ready"]

    def _beside_others(self, apart: Apart) -> Params:
        """Merging LoRA would copy the backbone, so here it is applied beside each kernel."""
        runner, shared = self.runner, apart.shared
        if "trained" not in self.kept:
            self.kept.clear()
            if jax.process_count() > 1:
                sums = [checksum(apart.trained), shared.checksum]
                hosts.agree({"the checksum of the model": sums})
            self.kept["trained"] = runner.ready(placed_on(apart.trained, runner.mesh), merged=False)
        compute = runner.plan.compute
        if (form := (runner.mesh, compute.precision, compute.scan)) not in shared.forms:
            shared.forms[form] = runner.ready(placed_on(shared.frozen, runner.mesh), merged=False)
        with jax.set_mesh(runner.mesh):
            return joined(self.kept["trained"], shared.forms[form])
