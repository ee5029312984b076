"""Joins a task, its items and the devices at hand into a job for the training loop."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import optax
from jax.sharding import Mesh

from pretrain.data.items import Item, Row, collate
from pretrain.data.strata import Strata
from pretrain.recipes import Recipe
from pretrain.tasks import Problem
from pretrain.tasks.review import review
from pretrain.tasks.runner import Dataset, Runner, joint_scores
from pretrain.tasks.writing import Writing
from pretrain.teacher import Teacher
from pretrain.training.evaluation import Evaluated, side_scores
from pretrain.training.hardware import Hardware
from pretrain.training.loop import Job
from pretrain.training.optimizer import make_optimizer, make_schedule
from pretrain.training.plan import Plan
from pretrain.training.sharding import make_mesh
from pretrain.training.step import Trainer
from pretrain.training.task import Params, Task
from pretrain.transfer.distill import freezing_teacher, without_teacher
from pretrain.transfer.freezing import by_depth
from pretrain.transfer.replay import Rehearsal
from pretrain.transfer.seen_rows import SeenRows, seen_rows
from pretrain.use import plan_for

_EPOCHS = 3


class Extras(NamedTuple):
    """What a run may have besides its own examples."""

    teacher: Teacher | None
    replayed: list[Item]
    sides: dict[str, Dataset]
    """Held-out sets that have no say in which step is best."""


def make_job(
    recipe: Recipe,
    task: Problem,
    items: list[Item],
    datasets: list[Dataset],
    hardware: Hardware,
    extras: Extras,
) -> tuple[Job, int]:
    """Also returns the steps in an epoch."""
    tuning, (teacher, replayed, sides) = task.settings, extras
    # The kernels of accelerators work in blocks of 128 positions.
    multiple, limit = 8 if hardware.platform == "cpu" else 128, task.backbone.positions
    if teacher:
        limits = filter(None, (limit, teacher.model.recipe.backbone().positions))
        limit, hardware = min(limits, default=None), teacher.beside(hardware)
    options = {"seed": tuning.seed, "multiple": multiple, "limit": limit or 2**30}
    strata: Strata | Rehearsal = (
        Rehearsal(items, replayed, tuning.batch_size, tuning.replay_rate, **options)
        if replayed
        else Strata(items, tuning.batch_size, **options)
    )
    (count, length), planes = strata.largest, items[0].along["tokens"].size // items[0].length
    plan = plan_for(
        recipe,
        tuning,
        hardware,
        planes * count,
        length,
        training=True,
        texts_per_row=tuning.batch_size / count,
    )
    mesh, task = make_mesh(plan.mesh_shape), replace(task, backbone=recipe.backbone(plan.compute))
    steps = tuning.steps or math.ceil((tuning.epochs or _EPOCHS) * strata.batches)

    def rows(step: int) -> list[Row]:
        batch = strata.batch(step)
        shape = batch[0].shape
        return batch + [Row([], shape)] * (plan.padded(len(batch), shape.tokens) - len(batch))

    runner = Runner(task, plan, mesh, tuning.compute.micro_batch)
    # Writing takes long, and is left out where it decides nothing.
    only_loss = tuning.best_by == "loss" and isinstance(task, Writing)

    def evaluate(params: Params) -> Evaluated:
        answer = partial(runner.answer, runner.ready(without_teacher(params)), only_loss=only_loss)
        answered = list(map(answer, datasets))
        scores = joint_scores(answered) | side_scores(sides, lambda side: answer(side).scores)
        return Evaluated(scores, partial(review, task, answered))

    learnt = _on_seen_rows(task, items + replayed)
    if teacher:
        learnt = teacher.teach_task(learnt, tuning.distill, plan.compute, length)
    tokens = _tokens(items) // strata.batches
    if replayed:
        tokens += round(_tokens(replayed) / len(replayed) * tuning.replay_rate * tuning.batch_size)
    job = Job(
        _trainer(task, learnt, plan, mesh, steps),
        read=collate,
        rows=rows,
        evaluate=evaluate,
        steps=steps,
        epochs=steps / strata.batches,
        tokens_per_step=max(tokens, 1),
        mfu_per_speed=None,
    )
    return job, strata.batches


def _tokens(items: list[Item]) -> int:
    return sum(item.along["tokens"].size + item.target_length for item in items)


def _trainer(task: Problem, learnt: Task, plan: Plan, mesh: Mesh, steps: int) -> Trainer:
    tuning, model = task.settings, task.backbone.model
    optimizer = make_optimizer(tuning.optimizer, plan.compute)
    if tuning.layer_decay < 1:
        optimizer = optax.chain(optimizer, by_depth(tuning.layer_decay, model.config.layers))
    return Trainer(
        learnt,
        optimizer,
        make_schedule(tuning.schedule, tuning.learning_rate, steps),
        plan,
        mesh,
        clip=tuning.optimizer.clip,
        seed=tuning.seed,
        freeze=freezing_teacher(tuning.freezing(model.vocab_size)),
    )


def _on_seen_rows(task: Problem, items: list[Item]) -> Task:
    """The task itself, where a row with no gradient would still change or the table is frozen."""
    tuning, model = task.settings, task.backbone.model
    optimizer = tuning.optimizer
    moves_all = optimizer.weight_decay or optimizer.relative or optimizer.name == "adafactor"
    freezes = tuning.freezes_backbone or tuning.freeze != type(tuning.freeze)()
    if task.writes_tokens or moves_all or freezes:
        return task
    tokens = np.concatenate([item.along["tokens"].ravel() for item in items])
    if (rows := seen_rows(tokens, model.vocab_size)) is None:
        return task
    backbone = replace(task.backbone, model=model.clone(vocab_size=len(rows)))
    return SeenRows(task, replace(task, backbone=backbone), rows)
