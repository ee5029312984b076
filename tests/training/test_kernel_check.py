from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from pretrain.errors import UserError
from pretrain.models import fused_attention
from pretrain.models.attention import attend
from pretrain.models.compute import Compute
from pretrain.models.mask import Mask
from pretrain.recipes import find_recipe
from pretrain.training import kernel_check
from pretrain.training.kernel_check import select_kernel

PACKED = Compute(attention="cudnn_packed")
WORK = find_recipe("gpt-tiny", {"seq_len": 32}).workload()


def attend_correctly(query, key, value, mask, bias, scale):
    return attend(query, key, value, mask, Compute(), bias, scale=scale)


def ignore_segments(query, key, value, mask, bias, scale):
    mask = Mask.causal(jnp.ones_like(mask.key_segments))
    return attend_correctly(query, key, value, mask, bias, scale)


def drop_key_gradient(query, key, *arguments):
    return attend_correctly(query, jax.lax.stop_gradient(key), *arguments)


def return_nan(*arguments):
    return attend_correctly(*arguments).at[0, 0, 0, 0].set(jnp.nan)


def raise_error(*arguments):
    raise RuntimeError("cuDNN is not detected")


@pytest.fixture
def set_kernels(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")

    def replace_cudnn(packed, dense):
        def run_kernel(*arguments, scale, document_slots):
            return (packed if document_slots else dense)(*arguments, scale)

        monkeypatch.setattr(fused_attention, "compute_cudnn_attention", run_kernel)

    return replace_cudnn


@pytest.mark.parametrize("kernel", [ignore_segments, drop_key_gradient, return_nan, raise_error])
def test_a_faulty_kernel_falls_back_in_order(kernel, set_kernels, caplog):
    set_kernels(kernel, attend_correctly)
    assert select_kernel(PACKED, WORK, required=False) == replace(PACKED, attention="cudnn")
    assert "The cudnn_packed kernel" in caplog.text
    with pytest.raises(UserError, match="cudnn_packed kernel"):
        select_kernel(PACKED, WORK, required=True)
    set_kernels(raise_error, kernel)
    assert select_kernel(PACKED, WORK, required=False) == replace(PACKED, attention="xla")


def test_a_correct_kernel_is_accepted():
    splash = Compute("cpu", attention="splash")
    assert select_kernel(splash, replace(WORK, length=128), required=False) == splash


@pytest.mark.parametrize(
    ("seconds", "packed", "expected"),
    [
        ((1.0, 2.0, 3.0), attend_correctly, "cudnn_packed"),
        ((1.1, 1.0, 1.0), attend_correctly, "cudnn_packed"),
        ((2.0, 1.0, 3.0), attend_correctly, "cudnn"),
        ((3.0, 3.0, 1.0), attend_correctly, "xla"),
        ((1.0, 2.0, None), attend_correctly, "cudnn_packed"),
        ((None, 2.0, 3.0), attend_correctly, "cudnn"),
        ((None, None, None), attend_correctly, "xla"),
        ((0.1, 2.0, 3.0), ignore_segments, "cudnn"),
    ],
)
def test_the_fastest_correct_kernel_is_selected(
    seconds, packed, expected, set_kernels, monkeypatch
):
    set_kernels(packed, attend_correctly)
    times = dict(zip(("cudnn_packed", "cudnn", "xla"), seconds, strict=True))
    monkeypatch.setattr(
        kernel_check,
        "_measure_seconds",
        lambda compute, *_: times[compute.attention] or raise_error(),
    )
    assert select_kernel(PACKED, WORK, required=False, rows=4).attention == expected


def test_a_slow_kernel_is_timed_and_passed_over(set_kernels):
    def attend_slowly(query, *arguments):
        def multiply(_, matrix):
            return jnp.sin(matrix @ matrix)

        waste = jax.lax.fori_loop(
            0, 40, multiply, jax.lax.stop_gradient(jnp.resize(query, (256, 256)))
        )
        return attend_correctly(query, *arguments) + 1e-9 * waste[0, 0]

    set_kernels(attend_slowly, attend_correctly)
    assert select_kernel(PACKED, WORK, required=False, rows=2).attention != "cudnn_packed"


@pytest.mark.parametrize("value", ["", "=true"])
def test_a_deterministic_run_does_not_depend_on_timing(value, set_kernels, monkeypatch):
    set_kernels(attend_correctly, attend_correctly)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops" + value)
    monkeypatch.delattr(kernel_check, "_rank_by_time")
    assert select_kernel(PACKED, WORK, required=False, rows=4) == PACKED
