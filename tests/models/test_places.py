"""The last layer may skip what nothing reads, and small models start facing their neighbours."""

import jax
import numpy as np
import pytest

from pretrain.models import layers, xlnet
from pretrain.models.bert import Inputs
from pretrain.models.compute import Compute
from pretrain.recipes import find_recipe

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("bert-tiny", {"model.dropout": 0.3}),
        pytest.param("bert-tiny", {"model.attention_dropout": 0.3}, marks=pytest.mark.slow),
        ("bert-modern-tiny", {"model.global_every": 2, "model.window": 4}),
    ],
)
def test_states_at_some_places_are_those_of_the_whole_row(name, more):
    recipe = find_recipe(name, {"vocab_size": 450, "model.width": 16, **more})
    params = jax.tree.map(lambda s: RANDOM.normal(0, 0.5, s.shape).astype("f"), recipe.shapes())
    inputs = Inputs.single(RANDOM.integers(450, size=(2, 12)))
    inputs = inputs._replace(segments=np.sort(RANDOM.integers(1, 3, (2, 12))))
    places, keys = np.array([[7, 0, 7], [11, 3, 4]]), jax.random.split(jax.random.key(0), 2)
    states = jax.jit(recipe.module(Compute()).apply)
    whole = np.take_along_axis(states({"params": params}, inputs, keys), places[..., None], 1)
    np.testing.assert_allclose(states({"params": params}, inputs, keys, places), whole, atol=1e-4)


def test_xlnets_query_stream_is_the_same_without_its_last_content():
    recipe = find_recipe("xlnet-tiny", {"vocab_size": 450, "model.width": 16})
    params = jax.tree.map(lambda s: RANDOM.normal(0, 0.5, s.shape).astype("f"), recipe.shapes())
    inputs = xlnet.Inputs(*RANDOM.integers(1, 3, (4, 2, 12)), np.array([[7, 0, 7], [11, 3, 4]]))
    memory = xlnet.Memory(RANDOM.normal(size=(2, 2, 5, 16)).astype("f"), np.ones((2, 5), int))
    streams = jax.jit(recipe.module().apply, static_argnames="with_content")
    whole, alone = (streams({"params": params}, inputs, memory, with_content=c) for c in (1, 0))
    np.testing.assert_allclose(alone[1], whole[1], atol=1e-4)
    np.testing.assert_allclose(alone[2], whole[2], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "offsets"), [("bert-modern-tiny", [1, -1]), ("gpt-modern-tiny", [-1, -2])]
)
def test_each_head_of_a_small_modern_model_starts_facing_a_neighbour(name, offsets, monkeypatch):
    model = find_recipe(name, {"vocab_size": 450, "model.layers": 1}).module()
    params, seen = jax.jit(model.initial_params)(jax.random.key(0)), []
    monkeypatch.setattr(layers, "attend", lambda q, k, v, *_: seen.append(q @ k.mT) or v)

    @jax.jit
    def scores(tokens):
        model.apply({"params": params}, Inputs.single(tokens) if "bert" in name else tokens)
        return seen[0].mean(0)

    in_the_middle = scores(RANDOM.integers(450, size=(256, 17)))[:, 8]
    assert (in_the_middle.argmax(-1) - 8).tolist() == offsets
