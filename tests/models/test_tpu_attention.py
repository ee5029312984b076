"""The TPU kernels: interpreted on a CPU against plain attention, and lowered for a TPU."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu
from jax.sharding import AbstractDevice, AbstractMesh

from pretrain.models.mask import Mask
from pretrain.models.tpu_attention import compute_tpu_attention

BATCH_SIZE, HEAD_COUNT, HEAD_DIM = 2, 4, 64


class Case(NamedTuple):
    order: str
    query_length: int = 128
    key_length: int = 128
    key_head_count: int = HEAD_COUNT
    window: int | None = None
    bias_batch_size: int | None = None


CASES = {
    "causal-grouped": Case("causal", 256, 256, key_head_count=2),
    "window": Case("none", 768, 768, window=70),
    "causal-window-grouped": Case("causal", 512, 512, key_head_count=1, window=33),
    "across": Case("across", 128, 384),
    "shared-bias": Case("none", bias_batch_size=1),
    "shared-bias-causal-blocks": Case("causal", 1024, 1024, bias_batch_size=1),
    "shared-bias-window": Case("none", window=20, bias_batch_size=1),
    "row-bias-across-grouped": Case("across", 256, 128, 2, bias_batch_size=BATCH_SIZE),
    "ranks-grouped": Case("ranks", key_head_count=2),
    "ranks-row-bias": Case("ranks", 128, 256, bias_batch_size=BATCH_SIZE),
    "ranks-shared-bias": Case("ranks", bias_batch_size=1),
}
QUICK_CASES = ("window", "shared-bias")


def create_inputs(case, dtype=jnp.float32):
    """Return the mask and `(query, key, value, bias)`. One row is packed, and one is padded."""
    random = np.random.default_rng(0)
    lengths = case.query_length, case.key_length

    def create_segments(length):
        fractions = np.arange(length) / length
        return np.stack([1 + np.searchsorted([0.1, 0.15, 0.7], fractions), fractions < 0.8])

    def sample(*shape):
        return jnp.asarray(random.normal(size=shape), dtype)

    segments = [create_segments(length).astype(np.int32) for length in lengths]
    ranks = [np.zeros_like(array) for array in segments]
    if case.order == "causal":
        ranks = [array + np.arange(array.shape[1]) for array in ranks]
    if case.order == "ranks":  # Queries of rank -1 see no key.
        ranks = [random.integers(-1, 9, ranks[0].shape), random.integers(0, 9, ranks[1].shape)]
    if case.order == "across":  # The padded queries see no key.
        segments[1][1] = 1
    query = sample(BATCH_SIZE, HEAD_COUNT, case.query_length, HEAD_DIM) / 8
    key, value = sample(2, BATCH_SIZE, case.key_head_count, case.key_length, HEAD_DIM)
    bias = case.bias_batch_size and sample(case.bias_batch_size, HEAD_COUNT, *lengths)
    return Mask(*segments, *ranks, case.order, case.window), (query, key, value, bias)


def compute_plain_attention(query, key, value, mask, bias):
    key, value = (array.repeat(HEAD_COUNT // array.shape[1], 1) for array in (key, value))
    scores = query @ key.swapaxes(2, 3) + (0 if bias is None else bias)
    return jax.nn.softmax(jnp.where(mask.visible(), scores, -1e30)) @ value


def compute_output_and_gradients(kernel, mask, operands):
    def compute_output(query, key, value, bias):
        output = kernel(query, key, value, mask, bias)
        return jnp.where(mask.visible().any(-1, keepdims=True), output, 0)

    output, backward = jax.vjp(compute_output, *operands)
    return jax.tree.leaves((output, backward(jnp.cos(1000 * operands[0]))))


def assert_matches_plain_attention(case, dtype, tolerance):
    run = jax.jit(compute_output_and_gradients, static_argnums=0)
    with jax.default_device(jax.devices("cpu")[0]):
        mask, operands = create_inputs(case, dtype)
        # `True` selects Pallas's generic interpreter. The default one fails under `vmap`.
        with tpu.force_tpu_interpret_mode(True):
            results = run(partial(compute_tpu_attention, interpret=True), mask, operands)

        def compute_in_float32(query, key, value, mask, bias):
            query, key, value = (array.astype(jnp.float32) for array in (query, key, value))
            return compute_plain_attention(query, key, value, mask, bias).astype(dtype)

        references = run(compute_in_float32, mask, operands)
    for actual, expected in zip(results, references, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = np.float32(actual), np.float32(expected)
        np.testing.assert_allclose(
            actual, expected, atol=tolerance * abs(expected).max(), equal_nan=False
        )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.quick if name in QUICK_CASES else pytest.mark.slow)
        for name in CASES
    ],
)
def test_outputs_and_gradients_match_plain_attention(name):
    assert_matches_plain_attention(CASES[name], jnp.float32, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["across", "ranks-grouped", "ranks-row-bias"])
def test_bfloat16_matches_plain_attention_in_float32(name):
    assert_matches_plain_attention(CASES[name], jnp.bfloat16, 2e-2)


def lower_for_tpu(case, device_kind="TPU v5 lite"):
    kernel = partial(compute_tpu_attention, interpret=False)
    function = jax.jit(partial(compute_output_and_gradients, kernel))
    inputs = jax.eval_shape(partial(create_inputs, case, jnp.bfloat16))
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(device_kind, 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.export.export(function, platforms=["tpu"])(*inputs).mlir_module()


@pytest.mark.parametrize("name", CASES)
def test_each_case_lowers_for_a_tpu_and_splash_is_used_without_a_bias_or_ranks(name):
    case = CASES[name]
    module = lower_for_tpu(case)
    assert "tpu_custom_call" in module
    assert ("splash_mha" in module) == (not case.bias_batch_size and case.order != "ranks")


@pytest.mark.slow
@pytest.mark.parametrize("device_kind", ["TPU v4", "TPU v5", "TPU v6 lite", "TPU7x"])
@pytest.mark.parametrize("name", ["window", "shared-bias-causal-blocks"])
def test_both_kernels_lower_for_every_generation(name, device_kind):
    assert "tpu_custom_call" in lower_for_tpu(CASES[name], device_kind)


@pytest.mark.parametrize(
    ("case", "expected_count"),
    [
        (Case("none", window=64), 0),
        (Case("across"), 0),
        (Case("causal", bias_batch_size=1), HEAD_COUNT),
        (Case("none", window=64, bias_batch_size=1), HEAD_COUNT),
        (Case("ranks"), BATCH_SIZE),
        (Case("ranks", bias_batch_size=BATCH_SIZE), BATCH_SIZE * HEAD_COUNT),
    ],
)
def test_no_broadcast_or_float32_copy_is_saved_for_the_backward_pass(case, expected_count):
    """`expected_count` is the number of `[queries, keys]` matrices among the saved arrays."""
    case = case._replace(query_length=640, key_length=640, key_head_count=2)

    def get_residuals(mask, operands):
        def attend(query, key, value, bias):
            return compute_tpu_attention(query, key, value, mask, bias, interpret=False)

        return jax.tree.leaves(jax.vjp(attend, *operands)[1])

    inputs = jax.eval_shape(partial(create_inputs, case, jnp.bfloat16))
    residuals = jax.eval_shape(get_residuals, *inputs)

    def count_bytes(*trailing_shape):
        matches = (array for array in residuals if array.shape[-2:] == trailing_shape)
        return sum(array.size * array.dtype.itemsize for array in matches)

    assert count_bytes(640, 640) == expected_count * 640 * 640 * 2
    # The query and the output, and the key and the value at their own number of heads.
    head_count = 2 * HEAD_COUNT + 2 * case.key_head_count
    assert count_bytes(640, HEAD_DIM) == math.prod((BATCH_SIZE, head_count, 640, HEAD_DIM, 2))
