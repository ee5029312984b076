"""Joins a recipe, a corpus and the devices at hand into a job for the training loop."""

from collections.abc import Sequence
from functools import partial

from pretrain import hosts
from pretrain.data.batches import TrainingRows
from pretrain.data.corpus import Corpus
from pretrain.data.stream import TokenStream
from pretrain.errors import UserError
from pretrain.recipes import Recipe
from pretrain.teacher import Teacher
from pretrain.training.evaluation import Evaluated, Evaluator, side_scores, side_sets
from pretrain.training.feed import numbered, reader_of
from pretrain.training.hardware import Hardware
from pretrain.training.loop import Job
from pretrain.training.sharding import make_mesh
from pretrain.training.task import Params, Text
from pretrain.transfer.distill import with_teacher, without_teacher
from pretrain.transfer.replay import Replayed, rows_in_an_epoch


def make_job(
    recipe: Recipe,
    corpus: Corpus,
    hardware: Hardware,
    teacher: Teacher | None = None,
    earlier: Corpus | None = None,
    watched: Sequence[TokenStream] = (),
) -> Job:
    size, tokenizer, stream = recipe.batch_size, corpus.tokenizer, TokenStream.join(corpus.train)
    if len(stream) < size * recipe.seq_len:
        raise UserError(
            f"The corpus has {len(stream):,} tokens to train on, fewer than one batch of {size} x"
            f" {recipe.seq_len}. Add text, or lower --batch-size or --seq-len."
        )
    plan = recipe.plan(
        teacher.beside(hardware) if teacher else hardware,
        documents_per_row=1 + recipe.seq_len * stream.documents / len(stream),
    )
    hosts.agree({"the plan": str(plan)})
    mesh, task = make_mesh(plan.mesh_shape), recipe.task(tokenizer, plan.compute)
    streams = [stream, *([TokenStream.join(earlier.train)] if earlier else [])]
    # Rows leave room for the marks of whichever text has the shorter documents.
    length = task.window_length(min(len(each) / max(each.documents, 1) for each in streams))

    def text_of(sources: list[TokenStream], weights: Sequence[float] | None = None) -> Text:
        rows = TrainingRows(sources, length, tokenizer.end_id, seed=recipe.seed, weights=weights)
        whole = TokenStream.join(sources)
        return Text(rows.read, rows.rows_per_epoch, whole, recipe.seed)

    epoch = (text := text_of(corpus.train, recipe.weights)).windows
    if earlier:
        task = Replayed(task, text_of(earlier.train), recipe.replay_rate)
        epoch = rows_in_an_epoch(epoch, recipe.replay_rate)
    task = teacher.teach_text(task, recipe, plan.compute) if teacher else task
    trainer = recipe.trainer(task, plan, mesh, steps := recipe.length_in_steps(epoch))

    scored = recipe.for_evaluation().task(tokenizer, plan.compute)
    main = Evaluator(scored, plan, mesh, corpus.valid, tokenizer.end_id, size, recipe.eval_batches)
    sides = side_sets(main.of(earlier.valid) if earlier else None, list(map(main.of, watched)))

    def evaluate(params: Params) -> Evaluated:
        own = without_teacher(params)
        return Evaluated(main(own) | side_scores(sides, lambda side: side(own)))

    peak = hardware.peak_flops
    return Job(
        trainer,
        read=reader_of(TokenStream.join(streams), partial(task.read, text)),
        rows=partial(numbered, size),
        evaluate=evaluate,
        steps=steps,
        epochs=steps * size / epoch,
        tokens_per_step=size * recipe.seq_len,
        mfu_per_speed=recipe.workload().flops_per_token / peak if peak else None,
        frozen=with_teacher(None, teacher and teacher.params_on(mesh)),
    )
