from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from pretrain.decoding.prompts import continue_ids
from pretrain.decoding.search import Sampling, choose
from pretrain.models.gpt import GPT, GPTConfig
from pretrain.models.modern_gpt import ModernGPT, ModernGPTConfig

MODEL = GPT(GPTConfig(2, 16, 2), vocab_size=50, max_length=20)
MODERN = ModernGPT(ModernGPTConfig(2, 16, 4, key_heads=2), vocab_size=50, max_length=20)
PROMPTS = [[5, 6, 7], [9], list(range(2, 20)), list(range(10, 45))]
# With 25 more tokens these outgrow the window, in stretches that all compile to one shape.
ALIKE = [list(range(2, 2 + length)) for length in (5, 5, 6, 7) * 2]
NO_END = -5


@pytest.fixture(scope="module")
def params(randomised):
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), np.zeros((1, 1), int))
    params = randomised(shapes["params"], 1.0)
    # A random bias here would make one token the likeliest after any text.
    return {**params, "final_norm": {"scale": np.ones(16, "f"), "bias": np.zeros(16, "f")}}


@partial(jax.jit, static_argnums=0)
def all_logits(model, params, tokens):
    model = model.bind({"params": params})
    return model.logits(model(tokens[None])[0])[0]


def greedy_by_full_passes(model, params, prompt, count):
    text, context = list(prompt), list(prompt[-20:])
    for _ in range(count):
        if len(context) > 20:
            context = text[-10:]
        logits = all_logits(model, params, np.pad(context, (0, 20 - len(context))))
        text.append(int(logits[len(context) - 1].argmax()))
        context.append(text[-1])
    return text[len(prompt) :]


@pytest.mark.quick
def test_a_greedy_batch_equals_full_passes_over_each_prompt_also_past_the_window(params):
    got = continue_ids(MODEL, params, PROMPTS, Sampling(30, temperature=0), NO_END)
    assert got == [greedy_by_full_passes(MODEL, params, prompt, 30) for prompt in PROMPTS]
    assert len({token for row in got for token in row}) > 3


@pytest.mark.slow
def test_rotary_positions_ignore_the_padding_before_a_prompt(randomised):
    params = randomised(jax.eval_shape(MODERN.initial_params, jax.random.key(0)), 1.0)
    got = continue_ids(MODERN, params, PROMPTS, Sampling(8, temperature=0), NO_END)
    assert got == [greedy_by_full_passes(MODERN, params, prompt, 8) for prompt in PROMPTS]


def test_samples_follow_from_the_seed_and_not_from_the_batching(params):
    sampling = Sampling(25, temperature=5)
    first = continue_ids(MODEL, params, ALIKE, sampling, NO_END)
    assert first[0] != first[1]
    assert first == continue_ids(MODEL, params, ALIKE, replace(sampling, batch_size=3), NO_END)
    assert first != continue_ids(MODEL, params, ALIKE, replace(sampling, seed=1), NO_END)


def test_each_text_stops_at_its_own_end_and_banned_tokens_never_come(params):
    sampling, never = Sampling(25, temperature=5), range(10, 50)
    endless = continue_ids(MODEL, params, ALIKE, sampling, NO_END, never)
    assert max(map(max, endless)) < 10
    ended = continue_ids(MODEL, params, ALIKE, sampling, 4, never)
    assert ended == [row[: row.index(4)] if 4 in row else row for row in endless]
    assert len(set(map(len, ended))) > 2


def test_nothing_to_do(params):
    assert continue_ids(MODEL, params, [], Sampling(), NO_END) == []
    assert continue_ids(MODEL, params, [[3]], Sampling(0), NO_END) == [[]]


@pytest.mark.parametrize(
    ("filters", "shares"),
    [
        ((1.0, 0, 1.0), [1, 4, 2, 3]),
        ((0.5, 0, 1.0), [1, 16, 4, 9]),
        ((0.0, 0, 1.0), [0, 1, 0, 0]),
        ((1e-44, 0, 1.0), [0, 1, 0, 0]),
        ((1.0, 2, 1.0), [0, 4, 0, 3]),
        ((1.0, 99, 1.0), [1, 4, 2, 3]),
        ((1.0, 0, 0.75), [0, 4, 2, 3]),
        ((1.0, 0, 0.01), [0, 1, 0, 0]),
        ((1.0, 2, 0.5), [0, 1, 0, 0]),
    ],
)
def test_temperature_top_k_and_top_p_give_their_distributions(filters, shares):
    logits = np.tile(np.log([0.1, 0.4, 0.2, 0.3], dtype="f"), (10_000, 1))
    drawn = choose(logits, jax.random.split(jax.random.key(0), len(logits)), *filters)
    seen = np.bincount(drawn, minlength=4) / len(logits)
    np.testing.assert_allclose(seen, np.divide(shares, sum(shares)), atol=0.02)
    assert list(seen > 0) == [share > 0 for share in shares]
