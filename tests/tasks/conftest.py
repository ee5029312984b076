import json
import random
from functools import cache

import jax
import pytest

import pretrain
from pretrain import settings
from pretrain.data.tokenizer import train_tokenizer
from pretrain.model import Model
from pretrain.recipes import RECIPES

COLOURS = ["red", "green", "golden"]
THINGS = ["apple", "forest", "river", "stone", "北京"]


def pytest_runtest_setup(item):
    """Compiling is most of what these tests do. The slow ones keep the compiler's usual effort."""
    jax.config.update("jax_disable_most_optimizations", not item.get_closest_marker("slow"))


def pytest_runtest_teardown():
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def backbone(stories):
    """A family's tiny model with its first weights, and the tokenizer of the stories."""
    tokenizer = train_tokenizer((json.loads(line)["text"] for line in stories.open()), 450)

    @cache
    def make(name):
        sizes = {"vocab_size": tokenizer.vocab_size, "seq_len": 48, "model.width": 32}
        sizes |= {"model.generator_width": 32} if name == "electra" else {}
        sizes |= {"model.inner_width": 64, "model.head_size": 16} if "t5" in name else {}
        sizes |= {"model.cells": 16, "model.filters": 64} if name == "elmo" else {}
        recipe = settings.changed(RECIPES[f"{name}-tiny"], sizes)
        params = jax.jit(recipe.module().initial_params)(jax.random.key(0))
        return Model(recipe, tokenizer, None).changed(recipe, params)

    return make


@pytest.fixture(scope="session")
def records():
    """For each task, a few examples in which the colour decides the answer."""

    def make(task, count=12, seed=0):
        draw, made = random.Random(seed), []
        for number in range(count):
            colour, things = COLOURS[number % 3], draw.choices(THINGS, k=draw.randint(1, 5))
            words = draw.sample([colour, *things], len(things) + 1)
            text = " ".join(words)
            answers = {"text": [colour], "answer_start": [text.index(colour)]}
            made.append(
                {
                    "classify": {"text": text, "label": colour},
                    "regress": {"text": text, "text_pair": "and", "label": 100.0 * (number % 3)},
                    "choose": {
                        "text": " ".join(things),
                        "choices": [*THINGS[: number % 3], "red apple", "stone"],
                        "label": number % 3,
                    },
                    "tag": {
                        "tokens": words,
                        "tags": ["B-C" if w == colour else "O" for w in words],
                    },
                    "qa": {"question": "and", "context": text, "answers": answers},
                    "text2text": {"input": text, "target": f"{colour} stone"},
                    "instruct": {"input": text, "target": f"{colour} stone"},
                }[task]
            )
        return made

    return make


@pytest.fixture(scope="session")
def finetune(backbone, records):
    """`pretrain.finetune` on one batch, which is also what it is validated on."""

    def run(task, out, family="bert", model=None, train=None, **changes):
        train = train or records(task)
        usual = {"valid": train, "batch_size": 12, "steps": 3, "dropout": 0.0, "log_every": 1}
        usual |= {"compute.precision": "float32", "eval_every": 1000}
        return pretrain.finetune(task, model or backbone(family), train, out, **usual | changes)

    return run
