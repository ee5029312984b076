"""The figures of docs/objectives.md, docs/distilling.md and docs/continual.md.

    pretrain prepare --data train.txt.gz --valid valid.txt.gz --vocab-size 8192 --out corpus
    taskset -c 0 python benchmarks/transfer.py corpus runs teacher objectives compare
    taskset -c 0 python benchmarks/transfer.py corpus runs distil replay finetune
    taskset -c 0 python benchmarks/transfer.py corpus runs speed

A run that has finished is not repeated. `speed` needs a quiet machine.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import pretrain
from pretrain.api.train import make_job
from pretrain.data.batches import Windows
from pretrain.data.corpus import load_corpus
from pretrain.objectives.prefix import PrefixLM
from pretrain.recipes import find_recipe
from pretrain.teacher import Teacher
from pretrain.training.evaluation import Evaluator
from pretrain.training.feed import prefetch
from pretrain.training.hardware import find_hardware
from pretrain.training.runtime import set_up_jax
from pretrain.training.sharding import make_mesh
from pretrain.training.task import Text

DATA = Path(__file__).parents[2] / "shared" / "data"
STUDENT = {"seed": 1, "model.layers": 1}
SETTINGS = {
    "gpt-tiny": {"optimizer.name": "adamw"},
    "roberta-tiny": {"learning_rate": 3e-3, "masking.rate": 0.15},
    "t5-tiny": {"learning_rate": 3e-2},
}
OBJECTIVES = [
    ("gpt-tiny", "usual", 400),
    ("gpt-tiny", "prefix", 400),
    ("roberta-tiny", "usual", 200),
    ("roberta-tiny", "infoword", 200),
    ("t5-tiny", "mass", 200),
    ("t5-tiny", "bart", 200),
]


def show(name, figures):
    print(name, json.dumps({key: round(value, 3) for key, value in figures.items()}), flush=True)


def train(name, recipe, data=None, **changes):
    changes = SETTINGS[recipe] | changes
    last = pretrain.train(recipe, data or CORPUS, RUNS / name, eval_every=10**6, **changes)
    show(name, {key[6:]: value for key, value in last.items() if key.startswith("valid_")})


def teacher():
    train("teacher", "gpt-tiny", steps=1500)


def objectives(only=""):
    corpus = load_corpus(CORPUS, vocab_size=0)
    counts = 1 + np.bincount(corpus.train[0].read(0, len(corpus.train[0])), minlength=8192)
    costs = np.log(counts.sum() / counts)
    for recipe, objective, steps in (case for case in OBJECTIVES if case[0].startswith(only)):
        train(name := f"{recipe}-{objective}", recipe, objective=objective, steps=steps)
        model = pretrain.load(RUNS / name)
        show("  frequencies alone", {"loss": costs[_scored_tokens(model, corpus)].mean()})


def compare():
    """Each model by its alternative's objective."""
    corpus = load_corpus(CORPUS, vocab_size=0)
    for objective in ("usual", "prefix"):
        model = pretrain.load(RUNS / f"gpt-tiny-{objective}")
        kind = PrefixLM if objective == "prefix" else _OneWay
        show(f"{objective}: after a prefix", _score(model, corpus, kind, share=1.0))
    show("prefix: as a causal model", _score(model, corpus, PrefixLM, share=0.0))
    model = pretrain.load(RUNS / "roberta-tiny-infoword")
    show("infoword: BERT's masks", _score(replace(model, recipe=model.recipe.for_tasks()), corpus))


class _OneWay(PrefixLM):
    """The same targets, for a model that reads only from left to right."""

    def mask(self, batch):
        return super().mask(batch | {"ranks": batch["positions"]})


def _score(model, corpus, kind=None, **options):
    recipe, end = model.recipe, model.tokenizer.end_id
    plan = recipe.plan(find_hardware(), training=False)
    task, mesh = recipe.task(model.tokenizer, plan.compute), make_mesh(plan.mesh_shape)
    task = kind(task.model, end, recipe.seq_len, **options) if kind else task
    sample = recipe.batch_size, recipe.eval_batches
    return Evaluator(task, plan, mesh, corpus.valid, end, *sample)(model.params_on(mesh))


def _scored_tokens(model, corpus):
    """Those behind a run's held-out `hidden_loss`, or else its `loss`."""
    task, stream = model.recipe.task(model.tokenizer), corpus.valid
    length = task.window_length(len(stream) / stream.documents)
    windows = Windows(stream, length, model.tokenizer.end_id)
    rows = model.recipe.batch_size * model.recipe.eval_batches
    text = Text(windows.read, len(windows), stream, 0)
    batch = task.read(text, [row * len(windows) // rows for row in range(rows)])
    return batch["targets"][batch.get("hidden", batch["scored"])]


def distil():
    big = RUNS / "teacher"
    ways = {
        "alone": STUDENT,
        "taught": {**STUDENT, "teacher": big},
        "states": {**STUDENT, "teacher": big, "distill.hidden": 1.0},
        "layer": {"init": big, "take_layers": [1]},
        "layer-taught": {"init": big, "take_layers": [1], "teacher": big},
        "alone-seed-2": {**STUDENT, "seed": 2},
    }
    for name, changes in ways.items():
        # With the teacher's seed, a student would read just what its teacher did.
        train(f"student-{name}", "gpt-tiny", steps=300, **{"seed": 1} | changes)


def replay():
    ways = {
        "plain": {},
        "5": {"replay": CORPUS, "replay_rate": 0.05},
        "25": {"replay": CORPUS},
        "teacher": {"teacher": RUNS / "teacher"},
    }
    plays = DATA / "tinyshakespeare" / "input.txt.gz"
    options = {"init": RUNS / "teacher", "watch": CORPUS, "held_out": 0.1, "steps": 150, "seed": 1}
    for name, changes in ways.items():
        train(f"plays-{name}", "gpt-tiny", plays, **options | changes)


def finetune():
    """The teacher has all 14,000 DBpedia texts but those held out, and the students 1,400."""
    import csv
    import gzip

    with gzip.open(DATA / "dbpedia" / "sample.csv.gz", "rt") as file:
        examples = [{"label": label, "text": text} for label, text in csv.reader(file)]
    examples = np.random.default_rng(0).permutation(examples).tolist()
    valid, many, few = examples[:2000], examples[2000:], examples[2000:3400]

    def run(name, train, **changes):
        options = {"valid": valid, "seq_len": 48, "eval_every": 10**6, **changes}
        model, out = RUNS / "roberta-tiny-usual", RUNS / f"dbpedia-{name}"
        show(out.name, pretrain.finetune("classify", model, train, out, **options))

    run("teacher", many, epochs=2)
    for seed in (0, 1):
        options = {"take_layers": [1], "epochs": 6, "seed": seed}
        run(f"alone-{seed}", few, **options)
        run(f"taught-{seed}", few, teacher=RUNS / "dbpedia-teacher", **options)


def speed(only=""):
    """The median of 10 steps, with the reading of their batches."""
    set_up_jax()
    corpus, hardware = load_corpus(CORPUS, vocab_size=0), find_hardware()
    cases = [(recipe, {"objective": name, "steps": n}, "") for recipe, name, n in OBJECTIVES]
    cases += [
        ("t5-tiny", {}, ""),
        ("gpt-tiny", {"steps": 400}, "replay"),
        ("gpt-tiny", STUDENT, ""),
    ]
    cases += [("gpt-tiny", STUDENT, "teacher")]
    for name, changes, source in (case for case in cases if case[0].startswith(only)):
        recipe = find_recipe(name, {"vocab_size": 8192, "steps": 300, **SETTINGS[name], **changes})
        big = source == "teacher" and Teacher.for_text(pretrain.load(RUNS / source), recipe, None)
        job = make_job(
            recipe, corpus, hardware, big or None, corpus if source == "replay" else None
        )
        with jax.set_mesh(job.trainer.mesh):
            state, times = job.trainer.init()._replace(frozen=job.frozen), []
            for batch in prefetch(job.read, map(job.rows, range(13)), job.trainer.mesh):
                state, _ = jax.block_until_ready(job.trainer.step(state, batch))
                times.append(time.perf_counter())
        show(
            f"{name} {changes} {source}",
            {"tokens/s": job.tokens_per_step / np.median(np.diff(times[2:]))},
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("runs", type=Path)
    parser.add_argument(
        "parts", nargs="+", help="Each is a function here, or objectives:RECIPE or speed:RECIPE."
    )
    given = parser.parse_args()
    CORPUS, RUNS = given.corpus, given.runs
    for part in given.parts:
        function, *arguments = part.split(":")
        globals()[function](*arguments)
