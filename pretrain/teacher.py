"""`--teacher`: a trained model that a run learns from, and whether the two suit each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pretrain import settings
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.handover import Handover
from pretrain.model import Model, placed_on
from pretrain.models.compute import Compute
from pretrain.recipes import Recipe
from pretrain.recipes.base import size_of
from pretrain.tasks import Problem, Tuning
from pretrain.tasks.headed import Headed, SequenceSettings
from pretrain.training.checkpoint import checksum
from pretrain.training.hardware import Hardware
from pretrain.training.kernel_check import select_kernel
from pretrain.training.paths import map_with_path
from pretrain.training.task import Objective, Params, Task
from pretrain.transfer.distill import Distilled
from pretrain.transfer.settings import DistillSettings, Transfer


@dataclass(frozen=True)
class Teacher:
    model: Model
    params: Params
    """In this host's memory."""
    digest: int

    @classmethod
    def for_text(cls, model: Model, student: Recipe, tokenizer: Tokenizer | None) -> "Teacher":
        """`tokenizer` is the student's, if it has one already."""
        check_for_text(model, student, tokenizer)
        return cls(model, params := model.params_on_host(), checksum(params))

    @classmethod
    def for_task(cls, model: Model, student: Problem) -> "Teacher":
        """`student` has been fitted to its examples, and has the teacher's `meaning`."""
        tuning, old = student.settings, model.tuning
        if tuning.prompt_tokens or (old and old.prompt_tokens):
            raise UserError("Neither a --teacher nor its student can have --prompt-tokens.")
        digest = checksum(params := model.params_on_host())
        if old and old.family == tuning.family and tuning.distill.weight:
            _check_prompts(old, tuning)
        elif tuning.distill.weight and isinstance(student, Headed):
            raise UserError(
                f"The --teacher is not finetuned for {tuning.family}. Finetune it first, or"
                " learn only its states: --distill.weight 0 --distill.hidden 1."
            )
        else:
            if tuning.distill.weight:
                model.require_pretraining_head("--teacher")
            model, params = _as_task(model, params, student)
        own = model.task()
        frames = [task.settings.frame or task.backbone.frame for task in (own, student)]
        if frames[0] != frames[1]:
            raise UserError(f"The --teacher frames texts in another way. Give --frame {frames[0]}.")
        _check_spelling(model.recipe.model, student.backbone.model.config)
        readers = (task.backbone.reader(task.tokenizer) for task in (own, student))
        _check_reads(model.recipe, next(readers), next(readers), student.length)
        return cls(model, params, digest)

    def params_on(self, mesh: Mesh) -> Params:
        """A copy, since a step takes over the arrays that it is given."""
        return placed_on(self.params, mesh)

    def beside(self, hardware: Hardware) -> Hardware:
        return left_by(self.model, hardware)

    def teach_text(self, task: Objective, recipe: Recipe, compute: Compute) -> Distilled:
        own = self._compute(compute, recipe.seq_len)
        teacher = task.for_model(self.model.recipe.for_evaluation().module(own))
        return Distilled(task, teacher, self.model.shapes(), recipe.distill, compute)

    def teach_task(
        self, task: Task, wanted: DistillSettings, compute: Compute, length: int
    ) -> Distilled:
        teacher = self.model.task(self._compute(compute, length))
        return Distilled(task, teacher, self.model.shapes(), wanted, compute)

    def _compute(self, compute: Compute, length: int) -> Compute:
        """The student's, if its kernel also passes the check with the teacher's heads."""
        work = replace(self.model.recipe.workload(), length=length)
        return replace(select_kernel(compute, work, required=False), remat="none")


def check_for_text(teacher: Model, student: Recipe, tokenizer: Tokenizer | None) -> None:
    """Refuses one that cannot teach this recipe. It reads no weights."""
    teacher.require_pretraining_head("--teacher")
    own = teacher.recipe.for_evaluation()
    if not student.lesson:
        raise UserError(f"{student.family} takes a --teacher in finetune, but not in train.")
    if own.lesson != student.lesson:
        raise UserError(
            f"The student predicts {student.lesson}, and the --teacher"
            f" {own.lesson or 'something else'}."
        )
    if teacher.tuning and teacher.tuning.prompt_tokens:
        raise UserError("Pretraining has no place for the prompt of the --teacher.")
    student.check_teacher(own)
    _check_reads(own, teacher.tokenizer, tokenizer or teacher.tokenizer, student.seq_len)


def left_by(teacher: Model, hardware: Hardware) -> Hardware:
    """What is left for the student. A teacher that takes over half has to be sharded."""
    size, limit = 4 * size_of(teacher.shapes()), hardware.memory // 2
    memory = hardware.memory - min(size, limit)
    return replace(hardware, memory=memory, holds_sharded_teacher=size > limit)


def meaning(teacher: Model | None, tuning: Tuning) -> dict[str, Any]:
    """The settings by which a student's outputs mean what its teacher's do, such as the labels."""
    old = teacher and teacher.tuning
    if not old or old.family != tuning.family or not tuning.distill.weight:
        return {}
    names = [name for name in old.of_the_head if name not in SequenceSettings.of_the_head]
    for name in names:
        given, theirs = getattr(tuning, name), getattr(old, name)
        if given is not None and (given or None) != (theirs or None):
            raise UserError(f"{settings.flag(name)} is {theirs} in the --teacher. Leave it out.")
    return {name: getattr(old, name) for name in names}


def thinned_recipe(recipe: Recipe, layers: Sequence[int] | None) -> Recipe:
    if not layers:
        return recipe
    if max(layers) > recipe.model.layers:
        raise UserError(f"--take-layers has {max(layers)}, and the model {recipe.model.layers}.")
    return settings.changed(recipe, {"model.layers": len(layers)})


def thinned(model: Model, layers: Sequence[int] | None) -> Model:
    """The model with only these layers of each stack, counted from 1."""
    if not layers:
        return model
    recipe, kept = thinned_recipe(model.recipe, layers), [layer - 1 for layer in layers]

    def take(path: str, leaf: np.ndarray) -> np.ndarray:
        if path == "mix/scores":  # ELMo's first is for a word's own vector.
            return leaf[[0, *layers]]
        return leaf[kept] if "layers/" in path else leaf

    return model.changed(recipe, map_with_path(take, jax.device_get(model.params_on_host())))


def _as_task(model: Model, params: Params, student: Problem) -> tuple[Model, Params]:
    """A model with no head for the student's labels, set up to read its batches all the same."""
    old, usual = model.tuning, type(student.settings)()
    if old and old.adapters.size:
        if old.family != usual.family:
            raise UserError("A --teacher with adapters can teach only the task that they are for.")
        usual = replace(usual, adapters=old.adapters)
    plain = ("lora", "adapters", "freeze", "random_weights", *vars(Transfer()))
    tuning = replace(student.settings, **{name: getattr(usual, name) for name in plain})
    if isinstance(tuning, SequenceSettings):
        tuning = replace(tuning, language_weight=0.0)
    start = Handover.of(model, tuning, student.own_head)
    model = replace(model, recipe=start.recipe, tokenizer=start.tokenizer, parts=None)
    model = replace(model, tuning=start.task.settings, own_head=student.own_head, head_shapes=None)
    return model, start.params(start.task, params)


def _check_prompts(teacher: Tuning, student: Tuning) -> None:
    """The teacher reads its student's rows, and must find there the words that it learnt with."""
    for name in ("template", "prefix"):
        known, given = (np.atleast_1d(getattr(each, name, "")) for each in (teacher, student))
        if not np.isin(given, known).all():
            shown = " or ".join(map(repr, known.tolist()))
            raise UserError(f"The --teacher learnt with {settings.flag(name)} {shown}. Give that.")


def _check_spelling(teacher: Any, student: Any) -> None:
    """ELMo's rows hold the letters of words, whatever tokenizer it was pretrained with."""
    its, students = (getattr(config, "letters", None) for config in (teacher, student))
    if its and students and its != students:
        raise UserError(f"The --teacher has --model.letters {its}, and its student {students}.")
    if its != students:
        raise UserError("ELMo reads letters, so it can teach and learn from only another ELMo.")


def _check_reads(teacher: Recipe, its: Tokenizer, students: Tokenizer, length: int) -> None:
    if its.digest != students.digest:
        raise UserError("The --teacher has another tokenizer than its student.")
    if (positions := teacher.backbone().positions) and positions < length:
        raise UserError(f"The --teacher has {positions} positions. Give --seq-len {positions}.")
