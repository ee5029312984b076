"""The LSTM against its definition, and what each part of ELMo may see."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pretrain.data.whole_words import TEXT_START, WORD_END, WORD_START, Lexicon, word_pattern
from pretrain.models import hierarchical_softmax
from pretrain.models.elmo import ELMo, ELMoConfig, tree_of
from pretrain.models.lstm import LSTM
from pretrain.recipes import RECIPES
from pretrain.recipes.base import size_of

SEGMENTS = np.array([[1, 1, 1, 2, 2, 0], [1, 1, 1, 1, 1, 1]])
CONFIG = ELMoConfig(layers=2, width=8, cells=6, filters=64, highways=1, letters=8, classes=40)


def plain_lstm(params, inputs, reverse, clip):
    """As the textbook has it, for autodiff."""

    def step(state, now):
        output, cell, before = state
        given, segment = now
        output, cell = (jnp.where((segment == before)[:, None], x, 0) for x in (output, cell))
        gates = given @ params["input"]["kernel"] + params["input"]["bias"]
        i, g, f, o = jnp.split(gates + output @ params["recurrent_kernel"], 4, -1)
        cell = (jax.nn.sigmoid(f + 1) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)).clip(-clip, clip)
        output = jax.nn.sigmoid(o) * jnp.tanh(cell)
        if "projection_kernel" in params:
            output = (output @ params["projection_kernel"]).clip(-clip, clip)
        return (output, cell, segment), output

    start = jnp.zeros((2, len(params["recurrent_kernel"]))), jnp.zeros((2, 5)), jnp.full(2, -1)
    steps = inputs.swapaxes(0, 1), SEGMENTS.T
    return jax.lax.scan(step, start, steps, reverse=reverse)[1].swapaxes(0, 1)


@pytest.mark.parametrize(("reverse", "projection", "clip"), [(False, None, None), (True, 3, 0.6)])
def test_the_lstm_and_its_gradients_are_those_of_the_definition(
    reverse, projection, clip, randomised
):
    lstm = LSTM(5, reverse=reverse, projection=projection, clip=clip)
    inputs = randomised(np.empty((2, 6, 4)), 1.0)
    params = randomised(jax.eval_shape(lstm.init, jax.random.key(0), inputs, SEGMENTS)["params"], 1)

    def results(function):
        def both(*arguments):
            outputs, backward = jax.vjp(function, *arguments)
            return outputs, backward(jnp.cos(3 * outputs))

        return jax.tree.leaves(jax.jit(both)(params, inputs))

    ours = results(lambda params, inputs: lstm.apply({"params": params}, inputs, SEGMENTS))
    plain = results(lambda params, inputs: plain_lstm(params, inputs, reverse, clip or np.inf))
    assert not clip or (abs(ours[0]) == np.float32(clip)).any()
    for got, right in zip(ours, plain, strict=True):
        np.testing.assert_allclose(got, right, atol=1e-4)


def test_each_direction_sees_only_its_own_side_of_its_own_text_and_the_mix_starts_as_the_mean(
    randomised,
):
    model = ELMo(CONFIG, 40)
    params = randomised(jax.eval_shape(model.initial_params, jax.random.key(0)), 0.3)
    params["mix"] = (
        model.bind({"params": params})
        .mix.clone()
        .init(jax.random.key(0), np.ones((3, 1, 1, 1)))["params"]
    )

    @jax.jit
    def run(letters):
        bound = model.bind({"params": params})
        return (layers := bound(letters, SEGMENTS)), bound.mix(layers)

    letters = np.random.default_rng(0).integers(261, size=(2, 8, 6))
    layers, mixed = jax.device_get(run(letters))
    np.testing.assert_allclose(mixed, layers.mean(0), atol=1e-6)
    for place, ahead, back in [(1, [1, 2], [0, 1]), (3, [3, 4], [3]), (5, [5], [5])]:
        other = letters.copy()
        other[0, :, place] = 7
        differs = (np.asarray(run(other)[0]) != layers).reshape(3, 2, 6, 2, -1).any(-1)
        assert not differs[:, 1].any()
        found = [[np.flatnonzero(side).tolist() for side in layer[0].T] for layer in differs]
        assert found == [[[place], [place]], [ahead, back], [ahead, back]]


def test_the_tree_never_changes_since_checkpoints_do_not_hold_it():
    tree = tree_of(4096)
    assert (tree.paths >= 0).sum(1)[[0, 1000, 4095]].tolist() == [10, 12, 14]
    assert int((tree.children.ravel() * np.arange(8190)).sum()) == 161810575027
    nodes = np.random.default_rng(0).normal(size=(40, 3))
    logs = jax.jit(lambda: hierarchical_softmax.log_probabilities(jnp.ones(3), nodes, tree_of(40)))
    assert np.exp(logs()).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("size", "millions"), [("small", 13.6), ("medium", 28.0), ("base", 93.6)])
def test_published_sizes_have_their_parameter_counts(size, millions):
    shapes = RECIPES[f"elmo-{size}"].shapes()
    assert round(size_of([shapes["words"], shapes["stack"]]) / 1e6, 1) == millions


def test_any_word_is_spelt_by_its_first_bytes():
    lexicon = Lexicon(7)
    ids = np.array([lexicon.cls_id, *lexicon.encode("é rivers é")])
    assert lexicon.letters(ids).T.tolist() == [
        [WORD_START, TEXT_START, WORD_END, 0, 0, 0, 0],
        [WORD_START, 0xC4, 0xAA, WORD_END, 0, 0, 0],
        [WORD_START, *(byte + 1 for byte in b"river"), WORD_END],
        [WORD_START, 0xC4, 0xAA, WORD_END, 0, 0, 0],
    ]


def test_words_are_cut_as_treebanks_cut_them_and_no_character_is_lost():
    text = "I don't, she's 3.14 (U.S.) 北京ab हिन्दी e\u0301te n't"
    words = word_pattern().findall(text)
    assert words[:7] == ["I", "do", "n't", ",", "she", "'s", "3.14"]
    assert {"北", "ab", "हिन्दी", "e\u0301te"} < set(words)
    assert "".join(words) == text.replace(" ", "")
