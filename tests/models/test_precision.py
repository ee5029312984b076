"""The hand-written gradients and the bfloat16 path, against plain float32 definitions."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection, cross_entropy
from pretrain.models.layers import ACTIVATIONS, Dense, activate, fan_out
from pretrain.models.norms import normalize
from pretrain.models.rotary import Rotation

GPU = Compute("gpu", "bfloat16")
DTYPES = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 1e-2)])
# XLA otherwise skips roundings that an accelerator's kernels make.
exact_jit = partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


def draw(*shape, seed=0):
    """Values that bfloat16 holds exactly, so that only the computation's rounding is measured."""
    values = np.random.default_rng(seed).normal(size=shape)
    return values.astype(jnp.bfloat16).astype("float32")


def compute_with_gradients(function, *arguments):
    def run(*arguments):
        output, backward = jax.vjp(function, *arguments)
        cotangent = draw(*output.shape, seed=9) if output.ndim else 1
        return output, backward(jnp.asarray(cotangent, output.dtype))

    return [np.asarray(leaf, "float32") for leaf in jax.tree.leaves(exact_jit(run)(*arguments))]


def assert_close(actual, expected, tolerance):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        error = np.linalg.norm(actual_array - expected_array)
        assert error <= tolerance * np.linalg.norm(expected_array)


@DTYPES
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("kind", ["normal", "large_mean", "first_outlier", "constant"])
def test_a_norm_equals_its_definition(kind, centered, dtype, tolerance):
    inputs = draw(3, 5, 256)
    inputs = {
        "normal": inputs,
        "large_mean": 100 + inputs,
        "first_outlier": inputs + 3000 * (np.arange(256) == 0),
        "constant": np.where(np.arange(5)[:, None] == 0, 2.0, inputs),
    }[kind].astype(dtype)

    def define(inputs, scale, bias):
        inputs = inputs - centered * inputs.mean(-1, keepdims=True)
        return inputs / jnp.sqrt(jnp.square(inputs).mean(-1, keepdims=True) + 1e-5) * scale + bias

    scale, bias = draw(2, 256, seed=1)
    norm = partial(normalize, epsilon=1e-5, centered=centered)
    expected = compute_with_gradients(define, inputs.astype("float32"), scale, bias)
    assert_close(compute_with_gradients(norm, inputs, scale, bias), expected, max(tolerance, 2e-4))


@DTYPES
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_equals_its_definition_and_saves_only_its_inputs(
    name, gated, dtype, tolerance
):
    inputs, gate = 4 * draw(2, 8, 64)
    activation, gate = ACTIVATIONS[name], gate if gated else None
    operands = jax.tree.map(lambda array: jnp.asarray(array, dtype), (inputs, gate))

    def define(inputs, gate):
        return activation(inputs) * (1 if gate is None else gate)

    actual = compute_with_gradients(partial(activate, activation), *operands)
    assert_close(actual, compute_with_gradients(define, inputs, gate), tolerance)
    saved = jax.tree.leaves(jax.vjp(partial(activate, activation), *operands)[1])
    assert sum(array.size == inputs.size for array in saved) == 1 + gated


def test_dense_layers_on_one_input_have_float32_parameter_gradients():
    def apply(params, inputs):
        dense = Dense(24, nn.initializers.zeros, GPU)
        copies = zip(params, fan_out(inputs, 3), strict=True)
        return jnp.stack([dense.apply({"params": layer}, copy) for layer, copy in copies])

    def define(params, inputs):
        multiply = partial(jnp.matmul, precision="highest")
        return jnp.stack([multiply(inputs, layer["kernel"]) + layer["bias"] for layer in params])

    params = [{"bias": draw(24, seed=n), "kernel": draw(16, 24, seed=n)} for n in range(3)]
    inputs = draw(4, 300, 16, seed=3)
    actual = compute_with_gradients(apply, params, inputs.astype(jnp.bfloat16))
    expected = compute_with_gradients(define, params, inputs)
    assert_close(actual, expected, 1e-2)
    assert_close(actual[1:-1], expected[1:-1], 1e-5)


def test_both_forms_of_the_rotation_agree():
    rotation, heads = Rotation.along(40, 16, 10_000.0), draw(2, 3, 40, 16)
    expected = compute_with_gradients(partial(rotation, compute=Compute()), heads)
    assert_close(
        compute_with_gradients(partial(rotation, compute=Compute("gpu")), heads), expected, 1e-6
    )
    rounded = compute_with_gradients(partial(rotation, compute=GPU), heads.astype(jnp.bfloat16))
    assert_close(rounded, expected, 1e-2)


def compute_losses(compute, targets, *arguments):
    """Return the loss and its gradients, by `cross_entropy` and by the definition."""

    def compute_chunked(hidden, table, bias):
        weights = np.ones(targets.shape)
        return cross_entropy(hidden, Projection(table, bias), targets, weights, compute).total

    def define(hidden, table, bias):
        logits = jnp.matmul(hidden, table.T, precision="highest") + bias
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).sum()

    return [compute_with_gradients(function, *arguments) for function in (compute_chunked, define)]


@pytest.mark.parametrize(
    ("compute", "tolerance"),
    [
        (Compute(loss_chunk=8), 2e-4),
        (Compute("cpu", "bfloat16", loss_chunk=8), 2e-2),
        (Compute("gpu", "bfloat16", loss_chunk=8), 2e-2),
    ],
    ids=["float32", "cpu", "gpu"],
)
@pytest.mark.parametrize("kind", ["normal", "common_offset", "huge_loss"])
def test_the_loss_equals_its_definition_at_large_logits(kind, compute, tolerance):
    hidden, table, bias = draw(4, 32, 32), draw(200, 32, seed=1) / 4, draw(200, seed=2)
    targets = np.random.default_rng(0).integers(0, 200, (4, 32))
    if kind == "common_offset":  # As in GPT-2, all logits are near -320.
        hidden[..., 0], table[:, 0] = 40, -8
    if (
        kind == "huge_loss"
    ):  # A loss of 400 overflows any exponential that is shifted by the target.
        hidden[..., 0], table[:, 0], table[7, 0] = 40, 0, 10
    actual, expected = compute_losses(compute, targets, hidden, table, bias)
    assert_close(actual[:1], expected[:1], tolerance / 10)
    assert_close(actual, expected, tolerance)


def test_the_gradient_vanishes_with_the_loss():
    """The target's term cancels the matmul's, although both are rounded."""
    table, targets = np.random.default_rng(0).normal(size=(64, 48)), np.arange(64).reshape(2, 32)
    table = table.astype("float32")
    (loss, *gradients), _ = compute_losses(
        GPU, targets, 3 * table[targets], table, np.zeros(64, "f")
    )
    assert loss < 1e-6 and max(abs(gradient).max() for gradient in gradients) < 1e-5


def test_evaluation_has_float32_logits():
    hidden, table = 4 * draw(2, 16, 32), np.concatenate([draw(64, 32), -draw(64, 32)])
    targets = np.zeros((2, 16), int)
    losses = [
        exact_jit(partial(cross_entropy, compute=compute))(
            hidden, Projection(table), targets, targets
        ).losses
        for compute in (GPU, Compute())
    ]
    np.testing.assert_allclose(*losses, atol=1e-3)
