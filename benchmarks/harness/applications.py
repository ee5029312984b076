"""Times our finetuning, `generate`, `embed` and fastText."""

import importlib
from functools import partial
from unittest import mock

import pretrain
from harness.corpus import make_random_model, open_corpus, sample_texts
from harness.timing import measure_rates
from harness.worker import GIB, Worker
from harness.workloads import FINETUNE_BATCH_SIZE, make_embedding_texts, make_prompts
from pretrain.training.runtime import set_up_jax


def measure_finetuning(worker: Worker) -> None:
    """Classification of texts that are all truncated to `seq_len`, so that nothing is padded."""
    import jax

    from harness.loop import LoopBenchmark

    def measure_job(job, settings, directory, history) -> None:
        benchmark = LoopBenchmark(job)
        worker.report(compile_seconds=benchmark.compile_seconds)
        with jax.set_mesh(job.trainer.mesh):
            job.first_state()  # Compiles before the lock is held.
        benchmark.acquire_machine(worker, 2 * benchmark.get_memory()["compiled_bytes"] + GIB)
        history.standing = None  # It selects the best step by validation scores, which are skipped.
        benchmark.measure(worker, settings, directory, history)

    set_up_jax()
    corpus, options = open_corpus(worker), worker.options
    length = options["seq_len"]
    texts = sample_texts(corpus, 64 * FINETUNE_BATCH_SIZE, 2 * length, 2 * length)
    examples = [{"text": text, "label": str("return" in text)} for text in texts]
    with mock.patch.object(
        importlib.import_module("pretrain.api.finetune"), "run_loop", measure_job
    ):
        pretrain.finetune(
            "classify",
            make_random_model(options["recipe"], corpus),
            examples,
            worker.directory / "run",
            valid=examples[:FINETUNE_BATCH_SIZE],
            batch_size=FINETUNE_BATCH_SIZE,
            seq_len=length,
            steps=options["step_count"],
            eval_every=options["step_count"],
            log_every=1,
        )


def measure_generation(worker: Worker) -> None:
    """Greedy decoding with no end token, so that both sides generate the same number of tokens."""
    from pretrain.decoding.prompts import continue_ids
    from pretrain.decoding.search import Sampling
    from pretrain.training.hardware import inference_compute

    set_up_jax()
    corpus, token_count = open_corpus(worker), worker.options["new_token_count"]
    model = make_random_model(worker.options["recipe"], corpus)
    generate = partial(continue_ids, model.recipe.module(inference_compute()), model.params)
    sampling = Sampling(token_count, temperature=0)
    workloads = {
        label: (len(ids) * token_count, {"ours": partial(generate, ids.tolist(), sampling, None)})
        for label, ids in make_prompts(corpus, token_count).items()
    }
    measure_rates(worker, workloads)


def measure_embedding(worker: Worker) -> None:
    set_up_jax()
    corpus, options = open_corpus(worker), worker.options
    model, texts = (
        make_random_model(options["recipe"], corpus),
        make_embedding_texts(corpus, options),
    )
    embed = partial(pretrain.embed, model, texts, seq_len=options["seq_len"])
    measure_rates(worker, {"texts/s": (len(texts), {"ours": embed})})


def measure_fasttext(worker: Worker) -> None:
    """One epoch of skipgram, from the file to the trained model, with `backend`."""
    from pretrain import fasttext

    options, path = worker.options, worker.directory / "text.txt"
    texts = sample_texts(open_corpus(worker), options["line_count"], 256, 256)
    lines = [text.split() for text in texts]
    path.write_text("".join(" ".join(words) + "\n" for words in lines), "utf-8")
    backend = options["backend"]
    train = partial(fasttext.train_unsupervised, str(path), epoch=1, verbose=0, backend=backend)
    measure_rates(worker, {"words/s": (sum(map(len, lines)), {backend: train})})
