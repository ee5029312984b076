"""`pretrain finetune`."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from pretrain import hosts, settings
from pretrain.data.items import Item
from pretrain.data.labelled import Example
from pretrain.errors import UserError
from pretrain.files import PathLike
from pretrain.handover import Handover
from pretrain.model import Model, manifest_of
from pretrain.recipes.base import size_of
from pretrain.run import Run
from pretrain.saved import open_model
from pretrain.tasks import Problem, find_tuning
from pretrain.tasks.examples import digest, listed, report, split
from pretrain.tasks.runner import Dataset
from pretrain.teacher import Teacher, meaning, thinned
from pretrain.training import checkpoint
from pretrain.training.evaluation import side_sets
from pretrain.training.hardware import find_hardware
from pretrain.training.loop import run_loop
from pretrain.training.runtime import set_up_jax
from pretrain.training.sharding import place, shardings_of, with_shardings
from pretrain.training.standing import Standing
from pretrain.transfer.distill import with_teacher
from pretrain.transfer.weights import with_weights
from pretrain.tuning_job import Extras, make_job

log = logging.getLogger(__name__)

Sets = list[list[Example]]
Tallies = tuple[Counter[str], Counter[str]]
"""By reason, of the examples to train on and of those to validate on."""


def finetune(
    task: str,
    model: Model | PathLike,
    train: Any,
    out: PathLike,
    *,
    valid: Any = (),
    head: Callable[..., Any] | None = None,
    teacher: Model | PathLike | None = None,
    replay: Any = (),
    watch: Any = (),
    **changes: Any,
) -> dict[str, float]:
    """Finetunes into the folder `out`, or resumes there. Returns the best `step` and its scores.

    `train` and `valid` are each a file, a list of dicts, or a list of either. `changes` are
    settings, such as `epochs=5` or `lora={"rank": 8}`. `head` is a Flax module's class, to use in
    place of the task's own head. `teacher` is a model to distil, `replay` earlier examples to mix
    in, and `watch` more held-out sets, each of which is scored by itself.
    """
    cluster = settings.taken(hosts.ClusterSettings, changes)
    tuning, run = find_tuning(task, changes), Run(out, origin=model)
    tuning.check_sources(teacher, listed(replay))
    set_up_jax()
    with hosts.joined(cluster):
        run.check_start(tuning)
        expert = open_model(teacher) if teacher else None
        tuning = replace(tuning, **(taught := meaning(expert, tuning)))
        start = Handover.of(thinned(open_model(model), tuning.take_layers), tuning, head)
        skipped: Tallies = Counter(), Counter()
        training, held_out = _read(start.task, listed(train), listed(valid), skipped)
        earlier, aside, watched = _read_more(start.task, listed(replay), listed(watch), skipped)
        seen = [*training, earlier, aside]
        problem = _fitted(start, seen, held_out, taught, own_valid=bool(listed(valid)))
        tutor = Teacher.for_task(expert, problem) if expert else None
        sides = side_sets(aside or None, watched)
        items, datasets, replayed = _encoded(problem, training, held_out, earlier, skipped)
        scored = {n: Dataset(each, problem.items(each, Counter())) for n, each in sides.items()}
        digests = {"train": list(map(digest, training)), "valid": list(map(digest, held_out))}
        digests |= {"replay": [digest(earlier)]} if earlier else {}
        hosts.agree({"the content of --watch": list(map(digest, watched))})
        extras = Extras(tutor, replayed, scored)
        standing = _train(start, problem, items, datasets, extras, run, digests)
        log.info("The model is in %s, and is that of step %d.", out, standing.step)
        return {**standing.scores, "step": standing.step}


def _read(task: Problem, train: list[Any], valid: list[Any], skipped: Tallies) -> tuple[Sets, Sets]:
    if not train:
        raise UserError("Name at least one source of examples with --train.")
    if (repeats := task.settings.repeats) and len(repeats) != len(train):
        raise UserError(f"--repeats needs a number for each of the {len(train)} --train sources.")
    training = _sets(task, train, skipped[0])
    if valid:
        return training, _sets(task, valid, skipped[1])
    return _split(task, training)


def _sets(task: Problem, sources: list[Any], skipped: Counter[str]) -> Sets:
    return list(map(list, task.read(sources, skipped))) if sources else []


def _split(task: Problem, sets: Sets) -> tuple[Sets, Sets]:
    """Of each set, the examples to train on, and those to hold out."""
    parts = [split(examples, task.settings.held_out) for examples in sets]
    return [kept for kept, _ in parts], [held for _, held in parts]


def _joined(sets: Sets) -> list[Example]:
    return [example for examples in sets for example in examples]


def _read_more(
    task: Problem, replay: list[Any], watch: list[Any], skipped: Tallies
) -> tuple[list[Example], list[Example], Sets]:
    """The examples to replay, those that are held out of them, and the sets to watch."""
    kept, held = _split(task, _sets(task, replay, skipped[0]))
    return _joined(kept), _joined(held), _sets(task, watch, skipped[1])


def _fitted(
    start: Handover, training: Sets, held_out: Sets, taught: dict[str, Any], *, own_valid: bool
) -> Problem:
    """What is held out of --train still counts as seen, so that a rare label is no fault."""
    examples = _joined(training if own_valid else training + held_out)
    task = start.with_old_head(start.task.fitted(examples), start.task.settings)
    task = replace(task, settings=replace(task.settings, **taught))
    task.check_labels(examples, _joined(held_out) if own_valid else [])
    numbers = ["", *(f"_{n + 1}" for n in range(len(held_out)) if len(held_out) > 1)]
    names = [name + number for number in numbers for name in ("loss", *task.score_names)]
    if task.settings.best_by not in names:
        raise UserError(f"--best-by is one of {', '.join(names)}, not {task.settings.best_by}.")
    return task


def _encoded(
    task: Problem, training: Sets, held_out: Sets, earlier: list[Example], skipped: Tallies
) -> tuple[list[Item], list[Dataset], list[Item]]:
    notes: Tallies = Counter(), Counter()
    new = _joined(training)
    both = task.items(new + earlier, notes[0])  # Together, so that they get the same shapes.
    own, old = both[: len(new)], both[len(new) :]
    if earlier and task.settings.weight_column:
        # Each has a mean of 1, or the unit of the weights would change the share of the replay.
        own, old = with_weights(own, new, Counter()), with_weights(old, earlier, Counter())
    grouped = iter(own)
    items: list[Item] = []
    for examples, times in zip(training, task.settings.repeats or [1] * len(training), strict=True):
        items += [item for _ in examples for item in next(grouped)] * times
    datasets = [Dataset(examples, task.items(examples, notes[1])) for examples in held_out]
    report("examples to train on", len(both), notes[0], skipped[0])
    report("to validate on", sum(map(len, held_out)), notes[1], skipped[1])
    return items, datasets, [item for group in old for item in group]


def _train(
    start: Handover,
    task: Problem,
    items: list[Item],
    datasets: list[Dataset],
    extras: Extras,
    run: Run,
    digests: dict[str, Any],
) -> Standing:
    hardware = find_hardware()
    job, epoch = make_job(start.recipe, task, items, datasets, hardware, extras)
    tuning, trainer = task.settings, job.trainer
    tuning = replace(tuning, eval_every=tuning.eval_every or min(epoch * -(-20 // epoch), 2000))
    run.check_settings(tuning)

    pretrained = start.model.params_on_host()
    digests["model"] = checkpoint.checksum(pretrained)
    trained, frozen = trainer.freeze(start.params(task, pretrained))
    frozen = jax.tree.map(place, frozen, shardings_of(with_shardings(frozen, trainer.mesh)))
    fixed = frozen
    if extras.teacher:
        digests["teacher"] = extras.teacher.digest
        fixed = with_teacher(frozen, extras.teacher.params_on(trainer.mesh))
    job = replace(job, first_state=partial(trainer.state_of, trained), frozen=fixed)
    manifest = manifest_of(start.recipe, start.tokenizer, tuning)
    manifest |= {"frozen": checkpoint.checksum(frozen)} if frozen else {}
    del pretrained

    standing = Standing(tuning.best_by, tuning.patience)
    with run.claimed(tuning, start.tokenizer, digests, job.steps, manifest, standing) as history:
        if frozen and not run.saved_step:
            checkpoint.save_params(run.frozen, {}, frozen)
        log.info(
            f"Training {size_of(trained):,} of {size_of([trained, frozen]):,} parameters for"
            f" {job.steps:,} steps, {job.epochs:.3g} epochs, at a rate of {tuning.learning_rate:g}"
        )
        log.info("On %d x %s: %s", hardware.devices, hardware.kind, trainer.plan)
        run_loop(job, tuning, run.folder, history)
    return standing
