import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection, cross_entropy
from pretrain.models.products import matmul
from pretrain.training.hardware import find_hardware

BFLOAT16 = Compute("cpu", "bfloat16")
SHAPES = [
    (1, 1, 1),
    (1, 64, 96),
    (64, 1, 96),
    (64, 96, 1),
    (3, 5, 7),
    (40, 256, 16),
    (256, 32, 512),
]


@partial(jax.jit, static_argnums=(0, 1))
def with_gradients(compute, transpose, left, right):
    output, backward = jax.vjp(
        partial(matmul, compute=compute, transpose_right=transpose), left, right
    )
    return output, *backward(jnp.cos(jnp.arange(output.size)).reshape(output.shape))


@pytest.mark.quick
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("batch", [(), (1, 1), (2, 3)])
def test_bfloat16_products_agree_with_float32_at_any_shape(batch, transpose):
    draw = np.random.default_rng(0)
    for rows, inner, columns in SHAPES:
        left = draw.normal(size=(*batch, rows, inner)).astype("f")
        right = draw.normal(size=(*batch, inner, columns)).astype("f")
        arguments = (transpose, left, right.mT if transpose else right)
        results = with_gradients(BFLOAT16, *arguments), with_gradients(Compute(), *arguments)
        for got, exact in zip(*results, strict=True):
            np.testing.assert_allclose(got, exact, atol=0.02 * abs(exact).max())


def test_a_float32_result_leaves_every_operand_on_a_gpu_in_bfloat16():
    def gradients(compute, *both):
        loss = lambda *both: jnp.sin(matmul(*both, compute, dtype=jnp.float32)).sum()  # noqa: E731
        return jax.grad(loss, (0, 1))(*both)

    both = np.random.default_rng(0).normal(0, 0.3, (2, 16, 16)).astype("f")
    narrow = jax.jit(partial(gradients, Compute("gpu", "bfloat16")))
    text = narrow.trace(both, both[0]).lower(lowering_platforms=("cuda",)).as_text()
    operands = re.findall(r"dot_general.*: \((.*)\) ->", text)
    assert len(operands) == 3 and all(each.count("bf16") == 2 for each in operands)
    for got, exact in zip(narrow(both, both[0]), gradients(Compute(), both, both[0]), strict=True):
        np.testing.assert_allclose(got, exact, atol=0.02 * abs(exact).max())


@pytest.mark.quick
@pytest.mark.parametrize("shapes", [((512, 256), (256, 1024)), ((2, 4, 128, 256), (2, 4, 256, 64))])
def test_no_product_of_either_pass_is_widened_on_a_cpu(shapes):
    if find_hardware().platform != "cpu" or not find_hardware().has_bfloat16:
        pytest.skip("this is about CPUs with bfloat16 instructions")
    text = with_gradients.lower(BFLOAT16, False, *map(jnp.ones, shapes)).compile().as_text()
    operands = re.findall(r" dot\((%[\w.-]+), (%[\w.-]+)\)", text)
    assert len(operands) == 3
    assert all(f"{name} = bf16[" in text for pair in operands for name in pair)


@pytest.mark.parametrize("chunk", [None, 1, 4, 100])
@pytest.mark.parametrize("vocab_size", [128, 50])
def test_the_chunked_loss_equals_the_plain_one(chunk, vocab_size):
    draw = np.random.default_rng(0)
    hidden = draw.normal(size=(3, 10, 16)).astype("f")
    table = draw.normal(size=(vocab_size, 16)).astype("f")
    targets, weights = draw.integers(0, vocab_size, (3, 10)), draw.choice([0, 0.5, 1], (3, 10))

    targets[0] = (hidden[0] @ table.T + table[:, 0]).argmax(-1)

    def plain(hidden, table, bias):
        chances = jax.nn.log_softmax(jnp.matmul(hidden, table.T, precision="highest") + bias)
        losses = -jnp.take_along_axis(chances, targets[..., None], -1)[..., 0]
        return 3 * (losses * weights).sum(), [losses, chances.argmax(-1) == targets]

    def chunked(hidden, table, bias):
        projection, compute = Projection(table, bias), Compute(loss_chunk=chunk)
        total, *each, _ = cross_entropy(hidden, projection, targets, weights, compute)
        return 3 * total, each

    got, right = (
        jax.jit(jax.value_and_grad(function, (0, 1, 2), has_aux=True))(hidden, table, table[:, 0])
        for function in (chunked, plain)
    )
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), got, right)


@pytest.mark.parametrize("compute", [Compute(), BFLOAT16, Compute("gpu", "bfloat16")])
def test_the_loss_and_its_gradients_take_three_matmuls(compute):
    def compute_loss(hidden, table, targets):
        return cross_entropy(hidden, Projection(table), targets, targets, compute).total

    arguments = jnp.ones((2, 8, 16)), jnp.ones((128, 16)), jnp.ones((2, 8), int)
    lowered = jax.jit(jax.value_and_grad(compute_loss, (0, 1))).lower(*arguments)
    assert lowered.as_text().count("dot_general") == 3


def test_the_chunked_loss_never_holds_all_the_logits():
    hidden, table, targets = jnp.ones((4, 512, 16)), jnp.ones((8192, 16)), jnp.ones((4, 512), int)

    def scratch(chunk):
        def loss(hidden, table, *targets):
            return cross_entropy(
                hidden, Projection(table), *targets, Compute(loss_chunk=chunk)
            ).total

        step = jax.jit(jax.grad(loss, (0, 1))).lower(hidden, table, targets, targets).compile()
        return step.memory_analysis().temp_size_in_bytes

    assert scratch(16) < 4 * 512 * 8192 * 4 / 8 < scratch(None)
