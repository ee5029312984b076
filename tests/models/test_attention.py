from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pretrain.models.attention import attend
from pretrain.models.compute import Compute
from pretrain.models.mask import Mask
from pretrain.training.sharding import make_mesh

PLATFORM = jax.default_backend()
SPLASH = Compute("cpu", attention="splash")
BACKENDS = [
    pytest.param(Compute(PLATFORM), 1e-5, id="xla"),
    pytest.param(Compute(PLATFORM, "bfloat16"), 5e-2, id="xla-bfloat16"),
    pytest.param(SPLASH, 1e-5 if PLATFORM == "cpu" else 1e-2, id="splash"),
    *(
        pytest.param(Compute("gpu", "bfloat16", kernel), 5e-2, id=kernel, marks=pytest.mark.gpu)
        for kernel in ("cudnn", "cudnn_packed")
    ),
]


def inputs(batch, length):
    query, key, value = np.random.default_rng(0).normal(size=(3, batch, 2, length, 64)).astype("f")
    return query / 8, key, value


def by_definition(query, key, value, visible):
    scores = jnp.einsum("bhqd,bhkd->bhqk", query, key, precision="highest")
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("bhqk,bhkd->bhqd", weights, value, precision="highest")


@partial(jax.jit, static_argnums=0)
def with_gradients(function, *arrays):
    output, backward = jax.vjp(function, *arrays)
    return output, *backward(arrays[1])


@pytest.mark.quick
@pytest.mark.parametrize(("compute", "tolerance"), BACKENDS)
def test_packed_documents_give_the_outputs_and_gradients_that_they_give_alone(compute, tolerance):
    edges = [0, 3, 140, 141, 300, 320]
    segments = np.repeat([1, 2, 3, 4, 0], np.diff(edges))[None]

    def packed(*arrays):
        return attend(*arrays, Mask.causal(segments), compute).astype(jnp.float32)

    def alone(*arrays):
        parts = zip(*(jnp.split(array, edges[1:-1], axis=2) for array in arrays), strict=True)
        outputs = [by_definition(*part, np.tri(part[0].shape[2], dtype=bool)) for part in parts]
        return jnp.concatenate(outputs, axis=2)

    results = (with_gradients(function, *inputs(1, 320)) for function in (packed, alone))
    for got, right in zip(*results, strict=True):
        np.testing.assert_allclose(got, right, atol=tolerance * abs(right).max())


def test_ranks_decide_what_a_query_sees():
    ranks, segments = np.array([[2, 0, 0, 1]]), np.ones((1, 4), int)
    visible = np.array([[1, 1, 1, 1], [0, 1, 1, 0], [0, 1, 1, 0], [0, 1, 1, 1]], bool)
    got = attend(*inputs(1, 4), Mask(segments, segments, ranks, ranks), Compute())
    np.testing.assert_allclose(got, by_definition(*inputs(1, 4), visible), atol=1e-5)


def test_a_fused_kernel_runs_on_each_devices_share():
    segments = np.sort(np.random.default_rng(0).integers(1, 4, (4, 128)))
    run = jax.jit(lambda compute, *x: attend(*x, Mask.causal(segments), compute), static_argnums=0)
    with jax.set_mesh(make_mesh((2, 2, 2), jax.devices("cpu"))):
        got = run(SPLASH, *inputs(4, 128))
    assert got.addressable_shards[0].data.shape == (1, 1, 128, 64)
    np.testing.assert_allclose(got, run(Compute(), *inputs(4, 128)), atol=1e-5)


@pytest.mark.parametrize("compute", [Compute(), SPLASH], ids=["xla", "splash"])
def test_grouped_keys_equal_repeated_keys(compute):
    query, key, value = inputs(1, 128)
    query, mask = np.concatenate([query, -query], 1), Mask.causal(np.ones((1, 128), "int32"))
    expected = by_definition(query, key.repeat(2, 1), value.repeat(2, 1), mask.visible())
    np.testing.assert_allclose(attend(query, key, value, mask, compute), expected, atol=1e-2)


@pytest.mark.parametrize(("length", "window"), [(100, 7), (300, 7), (256, 32), (530, 64)])
def test_a_window_gives_the_outputs_and_gradients_of_a_band_mask(length, window):
    segments = np.sort(np.random.default_rng(0).integers(0, 4, (2, length)))
    indices = np.arange(length)
    visible = segments[:, None, :, None] == segments[:, None, None]
    visible &= abs(indices[:, None] - indices) <= window
    windowed = partial(attend, mask=Mask.bidirectional(segments, window), compute=Compute())
    actual = with_gradients(windowed, *inputs(2, length))
    expected = with_gradients(partial(by_definition, visible=visible), *inputs(2, length))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), actual, expected)


def test_the_cost_of_a_window_is_linear_in_the_length():
    def count_flops(length):
        mask = Mask.bidirectional(np.ones((1, length), "int32"), 64)
        windowed = jax.jit(partial(attend, compute=Compute()))
        return windowed.lower(*inputs(1, length), mask).cost_analysis()["flops"]

    assert count_flops(4096) < 4.1 * count_flops(1024)
