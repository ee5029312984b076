import math
from functools import partial

import jax
import numpy as np
import pytest

from pretrain.models.compute import Compute
from pretrain.models.gpt import GPT, GPTConfig
from pretrain.models.mask import Mask
from pretrain.models.modern_gpt import ModernGPT, ModernGPTConfig
from pretrain.models.stack import unstack_layers
from pretrain.objectives.causal import TERM, CausalLM
from pretrain.recipes import RECIPES

END, VOCABULARY, LENGTH = 1, 64, 24
ROWS = 4  # Tests that keep to this shape share one compiled program.
MODERN = ModernGPTConfig(2, 16, 4, head_size=6, key_heads=2, inner_width=24)


def task_for(compute=Compute(), **config):
    return CausalLM(GPT(GPTConfig(2, 16, 2, **config), VOCABULARY, LENGTH, compute), END)


@pytest.fixture(params=["pre", "post", "modern"])
def task(request):
    if request.param == "modern":
        return CausalLM(ModernGPT(MODERN, VOCABULARY, LENGTH), END)
    return task_for(norm=request.param)


usually_gpt2 = pytest.mark.parametrize(
    "task",
    ["pre", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("post", "modern"))],
    indirect=True,
)


@pytest.fixture
def params(task, randomised):
    return randomised(jax.eval_shape(task.init, jax.random.key(0)), 0.5)


def text(rows=ROWS, seed=0):
    return np.random.default_rng(seed).integers(2, VOCABULARY, (rows, LENGTH + 1), dtype="int32")


@partial(jax.jit, static_argnums=0)
def logits(task, params, batch):
    model = task.model.bind({"params": params})
    hidden, _ = model(batch["tokens"], batch["positions"], Mask.causal(batch["segments"]))
    return model.logits(hidden)


@partial(jax.jit, static_argnums=0)
def loss_and_gradients(task, params, batch, keys=None):
    return jax.value_and_grad(lambda params: task.sums(params, batch, keys)[TERM])(params)


def assert_close(got, right, tolerance=1e-4):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance), got, right)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gpt1-base", 116_534_784),
        ("gpt-small", 124_439_808),
        ("gpt-medium", 354_823_168),
        ("gpt-large", 774_030_080),
        ("gpt-xl", 1_557_611_200),
    ],
)
def test_published_sizes_have_their_parameter_counts(name, count):
    assert RECIPES[name].workload().parameters == count


@pytest.mark.quick
def test_no_token_sees_the_future(task, params):
    rows = text(1).repeat(LENGTH + 1, axis=0)
    for place in range(LENGTH):
        rows[place, place] ^= 1
    *edited, original = np.asarray(logits(task, params, task.collate(rows)))
    for place, row in enumerate(edited):
        np.testing.assert_array_equal(row[:place], original[:place])
        assert (row[place:] != original[place:]).any(axis=-1).all()


def test_no_token_sees_another_document(task, params):
    document = [END, *text(seed=1)[0, :9]]
    rows = text()
    rows[0, :10], rows[0, 10:] = document, -1
    rows[1, 5:16] = [*document, END]
    rows[2, 13:24] = [*document, END]
    alone, early, late, _ = logits(task, params, task.collate(rows))
    assert_close(early[5:15], alone[:10])
    assert_close(late[13:23], alone[:10])


@usually_gpt2
def test_targets_are_shifted_once_and_include_the_end_of_a_document(task, params):
    rows = text()
    rows[0, 7], rows[0, 20], rows[0, 21:] = END, END, -1
    rows[1:] = -1
    batch = task.collate(rows)
    chances = jax.nn.log_softmax(logits(task, params, batch))[0]
    assert task.counts(batch)[TERM] == 20
    assert_close(
        loss_and_gradients(task, params, batch)[0], -chances[np.arange(20), rows[0, 1:21]].sum()
    )


@usually_gpt2
def test_padding_changes_neither_loss_nor_gradients(task, params):
    short = text(1)[:, :10]
    padded = np.pad(short, ((0, ROWS - 1), (0, 15)), constant_values=-1)
    got, right = (loss_and_gradients(task, params, task.collate(rows)) for rows in (padded, short))
    assert_close(got, right)


@pytest.mark.parametrize(
    "compute", [Compute(), Compute(jax.default_backend(), "bfloat16", loss_chunk=8)]
)
def test_a_batch_of_padding_has_no_loss_and_no_gradient(compute, randomised):
    task = task_for(compute)
    params = randomised(jax.eval_shape(task.init, jax.random.key(0)))
    results = loss_and_gradients(task, params, task.collate(np.full_like(text(), -1)))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(results))


@usually_gpt2
def test_the_first_loss_is_that_of_a_uniform_guess(task):
    params = jax.jit(task.init)(jax.random.key(0))
    loss, _ = loss_and_gradients(task, params, task.collate(text()))
    assert loss / (ROWS * LENGTH) == pytest.approx(math.log(VOCABULARY), abs=0.1)
    first, second = params["stack"]["layers"]["mlp"]["up"]["kernel"]
    assert abs(first - second).max() > 0.01


@pytest.mark.quick
@pytest.mark.parametrize(
    "compute",
    [
        pytest.param(Compute(scan=True), marks=pytest.mark.slow),
        Compute(remat="full"),
        Compute(remat="products", scan=True, loss_chunk=5),
    ],
)
def test_how_it_is_computed_changes_nothing_even_with_dropout(compute, randomised):
    plain, other = (task_for(c, dropout=0.2, attention_dropout=0.2) for c in (Compute(), compute))
    params = randomised(jax.eval_shape(plain.init, jax.random.key(0)))
    arguments = (params, plain.collate(text()), jax.random.split(jax.random.key(0), ROWS))
    right = loss_and_gradients(plain, *arguments)
    assert_close(loss_and_gradients(other, *arguments), right)
    assert abs(loss_and_gradients(task_for(), *arguments[:2])[0] - right[0]) > 1e-3


@pytest.mark.parametrize("platform", [jax.default_backend(), "tpu"])
def test_bfloat16_follows_float32_and_gives_float32_gradients(platform, randomised):
    plain = task_for()
    arguments = (randomised(jax.eval_shape(plain.init, jax.random.key(0))), plain.collate(text()))
    got = loss_and_gradients(task_for(Compute(platform, "bfloat16", loss_chunk=8)), *arguments)
    got, right = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result[1])])
        for result in (got, loss_and_gradients(plain, *arguments))
    )
    assert got.dtype == np.float32
    assert 0 < np.linalg.norm(got - right) < 0.03 * np.linalg.norm(right)


@pytest.mark.quick
def test_cached_decoding_equals_a_full_pass(task, params):
    tokens = text()[:, :LENGTH]
    slots, segments = np.tile(np.arange(LENGTH), (ROWS, 1)), np.ones((ROWS, LENGTH), int)

    @jax.jit
    def extend(tokens, places, caches):
        model = task.model.bind({"params": unstack_layers(params)})
        mask = Mask(places * 0 + 1, segments, places, slots)
        hidden, caches = model(tokens, places, mask, caches)
        return model.logits(hidden), caches

    pieces, caches = [], task.model.empty_caches(ROWS, LENGTH)
    for part in [slice(0, 7), *(slice(n, n + 1) for n in range(7, LENGTH))]:
        piece, caches = extend(tokens[:, part], slots[:, part], caches)
        pieces.append(piece)
    assert_close(np.concatenate(pieces, 1), logits(task, params, task.collate(text())))
