"""`pretrain train`."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pretrain import hosts, settings
from pretrain.api.prepare import check_vocab_size
from pretrain.data.corpus import (
    Corpus,
    Sources,
    check_unseen,
    listed_sources,
    load_corpus,
    load_text,
)
from pretrain.data.passages import passages
from pretrain.data.settings import Reading
from pretrain.data.stream import TokenStream
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.files import PathLike
from pretrain.hf.hub import load_tokenizer
from pretrain.model import Model, manifest_of
from pretrain.recipes import Recipe, find_recipe
from pretrain.run import Run
from pretrain.saved import open_model
from pretrain.start import Start, check_sources_of_tokens
from pretrain.teacher import Teacher
from pretrain.text_job import make_job
from pretrain.training.hardware import Hardware, find_hardware
from pretrain.training.loop import Job, run_loop
from pretrain.training.plan import make_plan
from pretrain.training.runtime import set_up_jax
from pretrain.training.samples import PASSAGES, Samples

log = logging.getLogger(__name__)


class _Texts(NamedTuple):
    corpus: Corpus
    replayed: Corpus | None
    watched: list[TokenStream]


def train(
    recipe: Recipe | PathLike,
    data: Sources,
    out: PathLike,
    *,
    valid: Sources = (),
    tokenizer: PathLike | None = None,
    init: PathLike | None = None,
    add_words: PathLike | None = None,
    teacher: Model | PathLike | None = None,
    replay: Sources = (),
    watch: Sources = (),
    **changes: Any,
) -> dict[str, float]:
    """Pretrains into the folder `out`, or resumes the run there. Returns the last metrics.

    `changes` are the recipe's settings, such as `steps=1000` or `optimizer={"name": "muon"}`,
    and those that place this process among several, such as `coordinator`.
    `init` is a model to go on from, and `add_words` a file of words for its vocabulary.
    `teacher` is a model to distil, `replay` earlier text to mix in, and `watch` more held-out
    texts, each of which is scored by itself.
    """
    cluster = settings.taken(hosts.ClusterSettings, changes)
    recipe, run = find_recipe(recipe, changes), Run(out, origin=recipe)
    check_sources_of_tokens(recipe, init, tokenizer, add_words)
    recipe.check_sources(teacher, replay)
    set_up_jax()

    with hosts.joined(cluster):
        # Tokenising can take hours, so whatever can be refused without it is refused first.
        run.check_start(recipe)
        start = Start.find(init, add_words, recipe.words_encoding) if init else None
        hardware = find_hardware()
        recipe = start.adapt(recipe, changes) if start else recipe
        _check_transfer(recipe, teacher, replay)
        named = _named_tokenizer(start, tokenizer)
        tutor = Teacher.for_text(open_model(teacher), recipe, named) if teacher else None
        given = _given_tokenizer(named, tutor, run)
        if run.has_started and not start and "vocab_size" not in changes:
            recipe = replace(recipe, vocab_size=run.tokenizer().vocab_size)
        run.check_settings(recipe)
        _check_feasible(recipe, hardware, given)

        texts = _read(recipe, given, data, valid, replay, watch)
        if not start:
            if "vocab_size" in changes:
                check_vocab_size(recipe.vocab_size, texts.corpus.tokenizer)
            recipe = replace(recipe, vocab_size=texts.corpus.tokenizer.vocab_size)
        metrics = _train(recipe, texts, hardware, run, start, tutor)
        log.info("The model is in %s", out)
        return metrics


def _check_transfer(recipe: Recipe, teacher: object, replay: Sources) -> None:
    if (teacher or replay) and recipe.workload().carried_bytes:
        raise UserError("--teacher and --replay need --memory 0.")
    if teacher and recipe.split_chinese:
        raise UserError("--teacher brings its own tokenizer. Leave --split-chinese out.")


def _named_tokenizer(start: Start | None, path: PathLike | None) -> Tokenizer | None:
    """That of --init or --tokenizer, which a teacher's has to match."""
    if start:
        return start.tokenizer
    return load_tokenizer(path) if path else None


def _given_tokenizer(named: Tokenizer | None, tutor: Teacher | None, run: Run) -> Tokenizer | None:
    """Without one, the corpus brings its own, or one is trained."""
    if tutor:
        return tutor.model.tokenizer
    if named:
        return named
    return run.tokenizer() if run.has_started else None


def _check_feasible(recipe: Recipe, hardware: Hardware, tokenizer: Tokenizer | None) -> None:
    """Refuses settings that do not fit each other, the devices, or the tokenizer."""
    recipe.check()
    make_plan(recipe.workload(), recipe.batch_size, hardware, recipe.mesh, recipe.compute)
    if tokenizer:
        recipe.task(tokenizer)


def _read(
    recipe: Recipe,
    tokenizer: Tokenizer | None,
    data: Sources,
    valid: Sources,
    replay: Sources,
    watch: Sources,
) -> _Texts:
    reading = settings.part(recipe, Reading)
    check_unseen(watch, data, reading, but=valid)
    check_unseen([*listed_sources(valid), *listed_sources(watch)], replay, reading)
    load = partial(
        load_corpus,
        vocab_size=recipe.vocab_size,
        split_chinese=recipe.split_chinese,
        reading=reading,
        held_out=recipe.held_out,
    )
    corpus = load(data, valid=valid, tokenizer=tokenizer)
    earlier = load(replay, tokenizer=corpus.tokenizer) if replay else None
    watched = [load_text(name, corpus.tokenizer, reading) for name in listed_sources(watch)]
    hosts.agree({"the content of --watch": [stream.digest for stream in watched]})
    return _Texts(corpus, earlier, watched)


def _train(
    recipe: Recipe,
    texts: _Texts,
    hardware: Hardware,
    run: Run,
    start: Start | None,
    teacher: Teacher | None,
) -> dict[str, float]:
    corpus, earlier, watched = texts
    job = make_job(recipe, corpus, hardware, teacher, earlier, watched)
    if start and not run.saved_step:
        job = replace(job, first_state=start.loader(job.trainer, recipe.take_layers))
    digests = {
        "data": [stream.digest for stream in corpus.train],
        "valid": corpus.valid.digest,
        "tokenizer": corpus.tokenizer.digest,
        **({"init": start.name} if start else {}),
        **({"teacher": teacher.digest} if teacher else {}),
        **({"replay": [stream.digest for stream in earlier.train]} if earlier else {}),
        **recipe.digests(corpus.tokenizer),
    }
    manifest = manifest_of(recipe, corpus.tokenizer)
    with run.claimed(recipe, corpus.tokenizer, digests, job.steps, manifest) as history:
        if run.saved_step < job.steps:
            _announce(recipe, corpus, hardware, job)
        if hosts.is_leader():
            Samples(run.folder).write(PASSAGES, partial(passages, corpus.valid, corpus.tokenizer))
        return run_loop(job, recipe, run.folder, history)


def _announce(recipe: Recipe, corpus: Corpus, hardware: Hardware, job: Job) -> None:
    tokens = job.steps * job.tokens_per_step
    log.info(
        f"Training {recipe.workload().parameters:,} parameters for {job.steps:,} steps:"
        f" {tokens:,} tokens, {job.epochs:.2f} epochs"
    )
    if unknown := sum(stream.unknown_tokens for stream in corpus.train):
        log.warning(
            f"{unknown / sum(map(len, corpus.train)):.3%} of the corpus's tokens are unknown"
        )
    log.info("On %d x %s: %s", hardware.devices, hardware.kind, job.trainer.plan)
