"""cuDNN's attention: on a GPU, and elsewhere against an emulation of the kernel's contract."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn.fused_attention_stablehlo import MaskType, _fix_seqlen_offsets

from pretrain.models import cudnn_attention, xlnet
from pretrain.models.attention import attend
from pretrain.models.compute import Compute
from pretrain.models.mask import Mask
from pretrain.training.kernel_check import AttentionCase, measure_kernel_error

KERNELS = ["cudnn", "cudnn_packed"]


@jax.custom_vjp
def poison_gradient(array, written):
    return array


poison_gradient.defvjp(
    lambda array, written: (array, written),
    lambda written, cotangent: (jnp.where(written, cotangent, jnp.nan), None),
)


def emulate_cudnn(query, key, value, bias=None, mask=None, *, scale, mask_type, **packing):
    """Converts offsets as JAX does for the kernel, and leaves NaN where that writes nothing."""
    is_causal = mask_type in (MaskType.CAUSAL, MaskType.PADDING_CAUSAL)
    kernel = partial(jax.nn.dot_product_attention, scale=scale, is_causal=is_causal)
    if not packing:
        return kernel(query, key, value, bias, mask)
    assert mask is None
    batch, length, heads, head_dim = query.shape
    lengths, _, offsets, key_offsets = _fix_seqlen_offsets(**packing, query=query, key=key)
    starts = offsets.ravel()[: lengths.size] // (heads * head_dim)
    key_starts = key_offsets.ravel()[: lengths.size] // (key.shape[2] * head_dim)
    indices = jnp.arange(batch * length).reshape(batch, length, 1)
    query_members, key_members = (
        ((indices >= first) & (indices < first + lengths.ravel())).astype(float)
        for first in (starts, key_starts)
    )
    written = query_members.any(-1)[..., None, None]
    operands = (poison_gradient(array, written) for array in (query, key, value))
    output = kernel(*operands, bias, (query_members @ key_members.mT)[:, None] > 0)
    return jnp.where(written, output, jnp.nan)


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setattr(cudnn_attention, "dot_product_attention", emulate_cudnn)


@pytest.mark.quick
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_arguments_for_cudnn_mean_our_mask(kernel, emulated):
    compute = Compute(attention=kernel)
    assert measure_kernel_error(compute, AttentionCase(63, 8, group_size=2, window=5)) < 1e-2
    assert measure_kernel_error(compute, AttentionCase(31, 8, has_bias=True)) < 1e-2


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_any_number_of_documents_gives_the_exact_result(on_gpu, request):
    if not on_gpu:
        request.getfixturevalue("emulated")
    compute = Compute(*(("gpu", "bfloat16") if on_gpu else ()), attention="cudnn_packed")
    random = np.random.default_rng(0)
    cotangent, *operands = random.normal(size=(4, 3, 2, 64, 64)).astype("f")

    @partial(jax.jit, static_argnums=0)
    def compute_results(compute, segments):
        kernel = partial(attend, mask=Mask.causal(segments), compute=compute, scale=1 / 8)
        output, backward = jax.vjp(kernel, *operands)
        return jnp.stack([output, *backward(cotangent.astype(output.dtype))])

    # There are six slots, which the rows share.
    for document_counts in [(1, 1, 1), (4, 1, 1), (1, 1, 5), (4, 4, 4), (1, 64, 2), (64, 64, 64)]:
        segments = np.stack([1 + np.arange(64) * count // 64 for count in document_counts])
        actual, expected = (compute_results(each, segments) for each in (compute, Compute()))
        np.testing.assert_allclose(actual, expected, atol=0.1 if on_gpu else 1e-2)


def test_xlnet_pads_an_odd_number_of_queries_without_changing_its_states(emulated):
    tokens, ones = np.arange(16).reshape(2, 8), np.ones((2, 8), int)
    targets = np.array([[0, 2, 5], [1, 3, 7]])
    inputs = xlnet.Inputs(tokens, 0 * ones, ones, tokens % 5, targets)
    plain = xlnet.XLNet(xlnet.XLNetConfig(1, 16, 2), 16)
    variables = {"params": jax.jit(plain.initial_params)(jax.random.key(0))}
    fused = plain.clone(compute=Compute(attention="cudnn"))
    actual, expected = (jax.jit(model.apply)(variables, inputs) for model in (fused, plain))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-3), actual, expected)


def test_packed_rows_need_no_dense_mask_and_no_repeated_keys(pretend_cudnn):
    def compute_loss(query, key, segments):
        compute = Compute("gpu", "bfloat16", "cudnn_packed")
        return attend(query, key, key, Mask.causal(segments), compute).sum()

    query, key = (jnp.zeros((2, heads, 384, 64), jnp.bfloat16) for heads in (6, 3))
    traced = jax.jit(jax.grad(compute_loss, (0, 1))).trace(query, key, jnp.ones((2, 384), int))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "SoftmaxBackward" in text and "384x384" not in text
    assert "x3x2x384x64" not in text


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "case",
    [
        AttentionCase(127, 64),
        AttentionCase(127, 64, has_bias=True),
        AttentionCase(1024, 128, group_size=3),
        AttentionCase(1024, 64, window=64),
        AttentionCase(512, 64, has_bias=True),
    ],
    ids=str,
)
def test_cudnn_agrees_with_plain_attention(kernel, case):
    assert measure_kernel_error(Compute("gpu", "bfloat16", kernel), case) < 4e-2
