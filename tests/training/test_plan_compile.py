"""`pretrain plan --compile`, and what it assumes about JAX's private cuDNN module."""

import json
import re
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import pretrain
from pretrain.api import plan as plan_module
from pretrain.api.plan import figures
from pretrain.api.plan_text import describe
from pretrain.errors import UserError
from pretrain.training import gpu_targets
from pretrain.training.catalogue import CHIPS
from pretrain.training.cudnn_placeholder import PLACEHOLDER_PREFIX, replace_cudnn_attention

GPU_NAMES = {chip.kind: name for name, chip in CHIPS.items() if chip.platform == "gpu"}


def requires_cuda_extra(test):
    is_missing = not any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    skip = pytest.mark.skipif(is_missing, reason="needs the cuda extra")
    return pytest.mark.cuda_compile(pytest.mark.slow(skip(test)))


@requires_cuda_extra
@pytest.mark.parametrize(
    ("recipe", "hardware"),
    [
        ("gpt-small", "h100-1"),
        ("gpt-modern-small", "h100-1"),
        ("bert-base", "h100-1"),
        ("bert-modern-base", "h100-1"),
        ("electra-base", "h100-1"),
        ("xlnet-base", "h100-1"),
        ("t5-base", "h100-1"),
        ("elmo-base", "h100-1"),
        ("gpt-modern-xl", "h100-8"),
    ],
)
def test_each_family_compiles_and_fits(recipe, hardware, tmp_path):
    result = pretrain.plan(recipe, hardware, compile=True, dump_hlo=tmp_path / "step.hlo")
    estimate, compiled = result["memory"], result["compiled_memory"]
    assert result["fits"]
    state_bytes = estimate["parameters"] + estimate["optimizer"] + estimate["carried"]
    assert compiled["arguments"] == pytest.approx(state_bytes, rel=0.05)
    assert estimate["total"] == pytest.approx(compiled["total"], rel=0.15)
    assert compiled["outputs"] < 0.01 * state_bytes, "The state is not donated."
    hlo = (tmp_path / "step.hlo").read_text()
    assert "__cublas" in hlo
    has_attention = not recipe.startswith("elmo")
    assert ("cudnn" in str(result["lowered_attention"])) == has_attention
    assert (PLACEHOLDER_PREFIX in hlo) == has_attention
    assert ("all-gather" in hlo) == (result["mesh"]["fsdp"] > 1)


@requires_cuda_extra
@pytest.mark.parametrize("hardware", [*(f"{name}-1" for name in GPU_NAMES.values()), "h100-16"])
def test_the_command_compiles_for_every_catalogued_gpu(hardware, command):
    flags = f"--hardware {hardware} --model.layers 1 --compile --json"
    result = json.loads(command("plan", "gpt-tiny", *flags.split()).stdout)
    assert result["compiled_memory"]["temporaries"] > 0
    text = describe(result)
    assert "kernel and workspace are left out" in text
    assert re.search(r"GiB by the compiler: fits\n(  .*\n)+estimate ", text)


@requires_cuda_extra
def test_a_step_that_exceeds_the_device_memory_is_a_result():
    settings = {"batch_size": 4096, "compute.micro_batch": 4096, "model.layers": 1}
    result = pretrain.plan("gpt-small", "l4-1", compile=True, **settings)
    assert result["compiled_memory"]["total"] > result["memory"]["available"]
    assert "by the compiler: does not fit" in describe(result)


@pytest.mark.parametrize(("recipe", "gibibytes"), [("gpt-tiny", 100), ("t5-11b", 1)])
def test_fits_follows_the_compiler_where_the_estimate_disagrees(recipe, gibibytes, monkeypatch):
    monkeypatch.setattr(plan_module, "create_compile_only_devices", lambda _: jax.devices()[:1])
    monkeypatch.setattr(plan_module, "compile_step", lambda *_: "compiled step")
    monkeypatch.setattr(plan_module, "get_compiled_memory", lambda _: {"all": gibibytes * 2**30})
    result = figures(recipe, "h100-1", {"compute.attention": "xla"}, compile=True)
    assert result["fits"] == (gibibytes == 1)
    assert result["fits"] != (result["memory"]["total"] <= result["memory"]["available"])


def test_every_catalogued_gpu_has_a_target_with_its_memory():
    assert GPU_NAMES.keys() == gpu_targets.GPU_TARGETS.keys()
    for kind, target in gpu_targets.GPU_TARGETS.items():
        usable_bytes = CHIPS[GPU_NAMES[kind]].gibibytes * 2**30
        assert usable_bytes == pytest.approx(0.75 * target.memory_bytes, rel=0.01)


def test_compile_is_refused_for_a_tpu():
    with pytest.raises(UserError, match="only GPUs, and --hardware names a TPU v5 lite"):
        figures("gpt-tiny", "v5e-8", {}, compile=True)


def test_dump_hlo_is_refused_without_compile(tmp_path):
    with pytest.raises(UserError, match="needs --compile"):
        figures("gpt-tiny", "h100-1", {}, dump_hlo=tmp_path / "step.hlo")


def test_a_missing_cuda_plugin_is_reported(monkeypatch):
    jax.devices()  # Plugins register themselves once.
    monkeypatch.setattr("jax._src.xla_bridge._topology_factories", {})
    with pytest.raises(UserError, match="Install the cuda extra"):
        figures("gpt-tiny", "h100-1", {}, compile=True)


@pytest.mark.parametrize("name", ["missing/step.hlo", "."])
def test_an_unwritable_hlo_file_is_reported_before_compilation(name, tmp_path, monkeypatch):
    monkeypatch.setattr(plan_module, "create_compile_only_devices", lambda _: jax.devices()[:1])
    monkeypatch.delattr(plan_module, "_build_step")
    with pytest.raises(UserError, match="Cannot write --dump-hlo"):
        figures("gpt-tiny", "h100-1", {}, compile=True, dump_hlo=tmp_path / name)


def lower_attention_gradient(variant):
    def compute_loss(query, key, bias):
        options = {"bias": bias} if variant == "bias" else {}
        if variant == "packed":
            lengths, offsets = jnp.array([[64, 64]] * 2), jnp.array([[0, 64, 128]] * 2)
            options = {"q_seqlen": lengths, "kv_seqlen": lengths}
            options |= {"q_offsets": offsets, "kv_offsets": offsets}
            options["mask_type"] = cudnn.MaskType.PADDING_CAUSAL
        return cudnn.dot_product_attention(query, key, key, **options).sum()

    shapes = (2, 128, 4, 64), (2, 128, 2, 64), (1, 4, 128, 128)
    arguments = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    traced = jax.jit(jax.grad(compute_loss, (0, 1, 2))).trace(*arguments)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.quick
@pytest.mark.parametrize("variant", ["plain", "bias", "packed"])
def test_the_placeholder_changes_only_the_targets_of_the_custom_calls(variant, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    with replace_cudnn_attention((9, 0)):
        replaced = lower_attention_gradient(variant)
    jax.clear_caches()
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    original = lower_attention_gradient(variant)
    assert replaced.count(f"@{PLACEHOLDER_PREFIX}") == original.count("@__cudnn$") == 2
    assert replaced.replace(PLACEHOLDER_PREFIX, "__cudnn$") == original


@pytest.mark.quick
def test_the_placeholder_keeps_the_limits_of_the_compute_capability(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    with replace_cudnn_attention((8, 0)), pytest.raises(NotImplementedError, match="Hopper"):
        lower_attention_gradient("packed")
