"""Trains one recipe in float32 and in a GPU's bfloat16 arithmetic, on the device at hand.

    python benchmarks/precision.py CORPUS [RECIPE] [--steps 200]

Both runs have the same weights and batches, and XLA's attention. A float32 run with another seed
shows how large a difference is noise.
"""

import argparse
from functools import partial
from unittest.mock import patch

import jax
import numpy as np

from pretrain.data.corpus import load_corpus
from pretrain.models.compute import Compute
from pretrain.recipes import Recipe, find_recipe
from pretrain.text_job import make_job
from pretrain.training.feed import fetch
from pretrain.training.hardware import find_hardware
from pretrain.training.plan import Plan

INTERVAL_COUNT = 5


def train(recipe, corpus, compute):
    """Return the mean loss of each interval, and then the held-out loss."""
    plan = Plan(micro_batch=recipe.batch_size, compute=compute)
    # XLA would otherwise skip roundings that a GPU's kernels make.
    exact_jit = partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    with (
        patch.object(Recipe, "plan", return_value=plan),
        patch.object(Plan, "jit", staticmethod(exact_jit)),
    ):
        job = make_job(recipe, corpus, find_hardware())
    with jax.set_mesh(job.trainer.mesh):
        state, losses = job.trainer.init(), []
        for batch in fetch(job.read, map(job.rows, range(job.steps)), job.trainer.mesh):
            state, metrics = job.trainer.step(state, batch)
            losses.append(float(metrics["loss"]))
        held_out_loss = job.evaluate(state.params).scores["loss"]
    return [*map(np.mean, np.array_split(losses, INTERVAL_COUNT)), held_out_loss]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus")
    parser.add_argument("recipe", nargs="?", default="gpt-modern-mini")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    corpus = load_corpus(
        [arguments.corpus], vocab_size=find_recipe(arguments.recipe, {}).vocab_size
    )
    settings = {"steps": arguments.steps, "vocab_size": corpus.tokenizer.vocab_size}
    runs = {
        "float32": (Compute(), 0),
        "bfloat16": (Compute("gpu", "bfloat16"), 0),
        "float32, seed 1": (Compute(), 1),
    }
    for name, (compute, seed) in runs.items():
        losses = train(find_recipe(arguments.recipe, settings | {"seed": seed}), corpus, compute)
        print(f"{name:16}", *(f"{loss:.3f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
