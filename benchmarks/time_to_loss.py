"""Held-out loss against training time, for one run of ours or of transformers + PyTorch.

    pretrain prepare --data train.txt.gz --valid valid.txt.gz --vocab-size 8192 --out corpus
    python benchmarks/time_to_loss.py corpus gpt-mini learning_rate=2.5e-3 --peer-minutes 10 >> runs
    python benchmarks/time_to_loss.py corpus gpt-modern-mini steps=840 >> runs
    python benchmarks/loss_plot.py runs loss.png

The peer is GPT-2 or BERT in the recipe's shape, with bf16, torch.compile and fused AdamW. Its rate
follows the recipe's schedule by the clock, so it has finished falling when the time is up. Both
sides are scored on the same rows and masks. Compiling and scoring are off the clock for both, and
so is the peer's input.
"""

import argparse
import itertools
import json
import time
from dataclasses import replace

import jax
import numpy as np

from pretrain import settings
from pretrain.api.train import make_job
from pretrain.data.batches import Windows
from pretrain.data.corpus import load_corpus
from pretrain.recipes import find_recipe
from pretrain.training.allocator import keeping_memory
from pretrain.training.feed import prefetch
from pretrain.training.hardware import find_hardware
from pretrain.training.optimizer import make_schedule
from pretrain.training.runtime import set_up_jax
from pretrain.training.step import make_scorer
from pretrain.training.task import Text

SCORED_TOKENS, SCORED_ROWS = 2**17, 16


def held_out(task, corpus, length: int) -> list[dict]:
    stream, rows = corpus.valid, SCORED_TOKENS // length
    size = task.window_length(len(stream) / stream.documents)
    windows = Windows(stream, size, corpus.tokenizer.end_id)
    text = Text(windows.read, len(windows), stream, seed=0)
    numbers = np.arange(rows) * len(windows) // rows
    return [task.read(text, part.tolist()) for part in numbers.reshape(-1, SCORED_ROWS)]


def ours(job, task, scored: list[dict], points: int):
    """Yields the seconds, the steps and the loss."""
    trainer, (term,) = job.trainer, task.term_weights
    score = make_scorer(task, trainer.plan)
    with jax.set_mesh(trainer.mesh), keeping_memory():
        batches = prefetch(job.read, map(job.rows, range(job.steps)), trainer.mesh)
        jax.block_until_ready(trainer.step(trainer.init(), job.read(job.rows(0))))
        state, seconds = trainer.init(), 0.0
        for stretch in np.array_split(np.arange(job.steps), points):
            started = time.perf_counter()
            for batch in itertools.islice(batches, len(stretch)):
                state, _ = jax.block_until_ready(trainer.step(state, batch))
            seconds += time.perf_counter() - started
            totals = [[each[term] for each in score(state.params, batch)] for batch in scored]
            yield seconds, int(state.step), float(np.divide(*np.sum(totals, 0, np.float64)))


def peer(job, recipe, scored: list[dict], points: int, minutes: float):
    import peers
    import torch

    model = peers.language_model(settings.values(recipe) | {"family": recipe.family}).train()
    betas, decay = (recipe.optimizer.beta1, recipe.optimizer.beta2), recipe.optimizer.weight_decay
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == big],
            "weight_decay": big * decay,
        }
        for big in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 0.0, betas, fused=True)
    rates = np.asarray(make_schedule(recipe.schedule, recipe.learning_rate, 1000)(np.arange(1000)))
    compiled, bfloat16 = torch.compile(model), find_hardware().has_bfloat16

    def loss_of(forward, inputs: dict):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return forward(**inputs).loss

    loss_of(compiled, peers.inputs_of(job.read(job.rows(0)))).backward()
    seconds, step = 0.0, 0
    for until in np.linspace(0, 60 * minutes, points + 1)[1:]:
        while seconds < until:
            inputs, started = peers.inputs_of(job.read(job.rows(step))), time.perf_counter()
            for group in optimizer.param_groups:
                group["lr"] = float(rates[int(seconds / (60 * minutes) * len(rates))])
            optimizer.zero_grad()
            loss_of(compiled, inputs).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            seconds, step = seconds + time.perf_counter() - started, step + 1
        with torch.no_grad():
            losses = [float(loss_of(model, peers.inputs_of(batch))) for batch in scored]
        weights = [batch["scored"].sum() for batch in scored]
        yield seconds, step, float(np.average(losses, weights=weights))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="A prepared one.")
    parser.add_argument("recipe")
    parser.add_argument("changes", nargs="*", help="Such as steps=800 or optimizer.name=adamw.")
    parser.add_argument("--peer-minutes", type=float, help="Run the peer, for so long.")
    parser.add_argument("--points", type=int, default=5, help="How often it is scored.")
    given = parser.parse_args()
    set_up_jax()
    recipe = find_recipe(given.recipe, dict(change.split("=") for change in given.changes))
    corpus = load_corpus(given.corpus, vocab_size=recipe.vocab_size)
    recipe = replace(recipe, vocab_size=corpus.tokenizer.vocab_size)
    job = make_job(recipe, corpus, find_hardware())
    task = recipe.for_evaluation().task(corpus.tokenizer, job.trainer.plan.compute)
    scored = held_out(task, corpus, recipe.seq_len)
    if given.peer_minutes:
        curve = peer(job, recipe, scored, given.points, given.peer_minutes)
    else:
        curve = ours(job, task, scored, given.points)
    seconds, steps, losses = zip(*curve, strict=True)
    result = {"recipe": given.recipe, "peer": bool(given.peer_minutes), "changes": given.changes}
    result |= {"tokens": steps[-1] * job.tokens_per_step, "seconds": np.round(seconds, 1).tolist()}
    print(json.dumps(result | {"losses": np.round(losses, 4).tolist()}))


if __name__ == "__main__":
    main()
