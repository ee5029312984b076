from dataclasses import dataclass, replace

import numpy as np
import pytest

from pretrain.errors import UserError
from pretrain.models.compute import Compute
from pretrain.recipes import RECIPES
from pretrain.training import hardware as hardware_module
from pretrain.training import kernel_check
from pretrain.training.catalogue import CHIPS, named_hardware
from pretrain.training.hardware import Hardware
from pretrain.training.plan import ComputeSettings, MeshSettings, make_plan
from pretrain.training.sharding import device_grid

GIB = 2**30
LAPTOP = Hardware("cpu", "cpu", 1, 16 * GIB, False)
H100 = Hardware("gpu", "NVIDIA H100 80GB HBM3", 8, 60 * GIB, True)
T4 = Hardware("gpu", "Tesla T4", 1, 11 * GIB, False)
V5E = Hardware("tpu", "TPU v5 lite", 16, 16 * GIB, True)


def plan(name, hardware, batch_size=None, compute=ComputeSettings(), **mesh):
    recipe = RECIPES[name]
    size = batch_size or recipe.batch_size
    return make_plan(recipe.workload(), size, hardware, MeshSettings(**mesh), compute)


@pytest.mark.parametrize(
    ("hardware", "precision", "attention"),
    [
        (LAPTOP, "float32", "xla"),
        (H100, "bfloat16", "cudnn_packed"),
        (named_hardware("a100-8"), "bfloat16", "cudnn"),
        (T4, "float32", "xla"),
        (V5E, "bfloat16", "splash"),
    ],
)
def test_each_platform_gets_its_precision_and_kernel(hardware, precision, attention):
    compute = plan("gpt-small", hardware).compute
    assert (compute.precision, compute.attention) == (precision, attention)


@pytest.mark.parametrize(("name", "kernel"), [("gpt-tiny", "splash"), ("elmo-tiny", "no")])
def test_the_log_names_a_kernel_only_for_a_model_that_attends(name, kernel):
    assert f", {kernel} attention," in str(plan(name, V5E))


def test_state_is_split_and_activations_recomputed_only_when_they_do_not_fit():
    small, large = plan("gpt-small", V5E), plan("gpt-xl", V5E)
    assert (small.mesh_shape, small.compute.remat) == ((16, 1, 1), "none")
    assert (large.mesh_shape, large.compute.remat) == ((2, 8, 1), "products")


def test_layers_are_scanned_only_in_deep_models():
    names = ["gpt-small", "gpt-medium", "electra-base", "xlnet-base", "t5-1.1-small", "t5-base"]
    roomy_tpu = replace(V5E, memory=90 * GIB)
    scanned = [name for name in names if plan(name, roomy_tpu).compute.scan]
    assert scanned == ["gpt-medium", "t5-base"]


def test_gpus_unroll_large_batches_and_gather_small_models_once():
    medium, xl, huge = (plan(name, H100) for name in ("gpt-medium", "gpt-modern-xl", "t5-11b"))
    assert not medium.compute.scan and medium.mesh_shape == (8, 1, 1)
    assert not xl.compute.scan and xl.mesh_shape == (4, 2, 1) and not xl.shards_weights
    assert huge.compute.scan and huge.shards_weights
    assert plan("gpt-modern-xl", replace(H100, holds_sharded_teacher=True)).shards_weights
    work = RECIPES["gpt-medium"].workload()
    assert make_plan(work, 8, H100).compute.scan


@pytest.mark.parametrize(
    ("mesh", "shape"),
    [({"data": 2}, (2, 4, 1)), ({"fsdp": 2, "tensor": 2}, (2, 2, 2)), ({"tensor": 4}, (2, 1, 4))],
)
def test_an_open_axis_takes_the_devices_that_are_left(mesh, shape):
    assert plan("gpt-small", H100, **mesh).mesh_shape == shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fsdp": 3}, "fsdp 3 x tensor 1 does not fit the 8"),
        ({"data": 2, "fsdp": 2}, "does not fit the 8"),
        ({"tensor": 16}, "does not fit the 8"),
        ({"tensor": 8}, "12 attention heads"),
        ({"batch_size": 12}, "multiple of 8, such as --batch-size 8 or 16"),
        ({"compute": ComputeSettings(micro_batch=5)}, "does not divide the 64"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        plan("gpt-small", H100, **options)


def test_utilisation_is_against_the_exact_device_or_not_given():
    assert H100.peak_flops == 8 * 989e12
    assert Hardware("gpu", "NVIDIA H100 NVL", 1, GIB, True).peak_flops is None
    assert LAPTOP.peak_flops is None


def test_attention_dropout_is_planned_without_a_fused_kernel():
    assert plan("gpt1-base", H100).compute.attention == "xla"
    with pytest.raises(UserError, match="attention-dropout"):
        plan("gpt1-base", H100, compute=ComputeSettings(attention="cudnn"))


def test_a_state_that_cannot_fit_is_refused():
    with pytest.raises(UserError, match=r"needs 23\.2 GiB on each device, which has 11\.0"):
        plan("gpt-xl", T4)


@pytest.mark.parametrize(
    ("name", "slices", "chips", "groups"),
    [
        ("v4-32", 1, 16, 1),
        ("v5p-128", 2, 128, 2),
        ("v5e-16", 1, 16, 1),
        ("v5litepod-16", 1, 16, 1),
        ("v6e-256", 4, 1024, 4),
        ("H100-8", 1, 8, 1),
        ("a100-80gb-32", 1, 32, 4),
        ("l4-2", 3, 6, 3),
    ],
)
def test_names_count_cores_on_v4_and_v5p_and_chips_elsewhere(name, slices, chips, groups):
    hardware = named_hardware(name, slices)
    assert (hardware.devices, hardware.slices) == (chips, groups)


def test_every_chip_has_a_peak():
    assert all(named_hardware(f"{chip}-8").peak_flops for chip in CHIPS)


@pytest.mark.parametrize(
    "name", ["v5e", "v9-8", "v4-4", "v5e-24", "v6e-512", "h100-0", "h100-12", "a100-80gb", ""]
)
def test_hardware_that_does_not_exist_is_refused(name):
    with pytest.raises(UserError, match=name or "such as v5e-16"):
        named_hardware(name)


def test_chips_share_rows_when_there_are_more_chips_than_rows():
    pod = named_hardware("v5e-256")
    assert plan("t5-base", pod).mesh_shape == (128, 1, 2)
    assert plan("t5-base", pod, batch_size=256).mesh_shape == (256, 1, 1)
    with pytest.raises(UserError, match=r"such as --batch-size 256\."):
        plan("gpt-xl", pod, batch_size=128)  # No even number divides 25 heads.
    with pytest.raises(UserError, match=r"such as --batch-size 256\."):
        plan("t5-base", pod, tensor=1)


def test_the_tensor_axis_is_used_when_fsdp_alone_leaves_a_layer_too_large():
    pod, work = named_hardware("v5e-256"), RECIPES["t5-11b"].workload()
    small = replace(pod, memory=2 * GIB)
    assert plan("t5-11b", pod, batch_size=256).mesh_shape[2] == 1
    assert plan("t5-11b", small, batch_size=256, tensor=1).memory(work, 256).total > 2 * GIB
    chosen = plan("t5-11b", small, batch_size=256)
    assert chosen.mesh_shape[2] > 1
    assert chosen.memory(work, 256).total < 2 * GIB


def test_only_the_data_axis_crosses_slices_of_tpus():
    assert plan("t5-11b", named_hardware("v5e-32")).mesh_shape == (1, 32, 1)
    slices = named_hardware("v5e-16", 2)
    assert plan("t5-11b", slices).mesh_shape == (2, 16, 1)
    with pytest.raises(UserError, match="must divide the 16 chips of one"):
        plan("t5-11b", slices, fsdp=32)


def test_fsdp_crosses_hosts_of_gpus_only_when_asked_or_nothing_else_fits():
    assert plan("t5-11b", named_hardware("a100-16")).mesh_shape == (2, 8, 1)
    assert plan("t5-11b", named_hardware("a100-16"), fsdp=16).mesh_shape == (1, 16, 1)
    assert plan("t5-11b", named_hardware("a100-2", 8)).mesh_shape[1] > 2


def test_xlnets_memory_is_refused_only_where_the_estimate_does_not_fit_either():
    work = RECIPES["xlnet-large"].workload()
    assert plan("xlnet-large", V5E).memory(work, 2048).total < V5E.memory
    with pytest.raises(UserError, match="memory of earlier text"):
        plan("xlnet-large", replace(V5E, devices=8))


@dataclass(frozen=True)
class StandIn:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    coords: tuple[int, int, int]
    core_on_chip: int = 0
    process_index: int = 0


@pytest.mark.parametrize(
    ("kind", "box", "shape"),
    [
        ("TPU v4", (2, 2, 4), (4, 4, 2)),
        ("TPU v5", (4, 4, 4), (16, 8, 1)),
        ("TPU v5 lite", (16, 16, 1), (16, 16, 2)),
        ("TPU v6 lite", (4, 4, 1), (2, 16, 1)),
        ("TPU v6 lite", (2, 4, 1), (16, 1, 1)),
        ("NVIDIA H200", (8, 1, 1), (4, 2, 2)),
    ],
)
def test_the_mesh_keeps_fsdp_and_tensor_inside_each_slice(kind, box, shape):
    platform = "tpu" if "TPU" in kind else "gpu"
    places = [(slice_index, place) for place in np.ndindex(box) for slice_index in (1, 0)]
    devices = [StandIn(n, platform, kind, *place) for n, place in enumerate(places)]
    grid = device_grid(shape, devices)
    assert grid.shape == shape
    assert set(grid.flat) == set(devices)
    slices = [{device.slice_index for device in replica.flat} for replica in grid]
    assert slices == [{0}] * (shape[0] // 2) + [{1}] * (shape[0] // 2)


def test_where_fsdp_crosses_hosts_of_gpus_the_tensor_axis_does_not():
    devices = [StandIn(n, "gpu", "NVIDIA L4", n % 4, (0, 0, 0)) for n in range(8)]
    grid = device_grid((1, 4, 2), devices)
    assert [[device.slice_index for device in pair] for pair in grid[0]] == [
        [host, host] for host in range(4)
    ]


def test_hosts_plan_for_the_least_that_any_has(monkeypatch):
    monkeypatch.setattr(hardware_module, "gather", lambda own: [own, [own[0], 12345, False, False]])
    found = hardware_module.find_hardware()
    assert (found.memory, found.has_bfloat16, found.has_packed_attention) == (12345, False, False)


def test_a_kernel_that_fails_on_another_host_is_dropped_here_too(monkeypatch):
    monkeypatch.setattr(kernel_check, "measure_kernel_error", lambda *_: 0.0)
    splash, work = Compute("tpu", "bfloat16", "splash"), RECIPES["gpt-tiny"].workload()
    assert kernel_check.select_kernel(splash, work, required=False) == splash
    monkeypatch.setattr(kernel_check, "gather", lambda own: [own, "does not run here"])
    assert kernel_check.select_kernel(splash, work, required=False).attention == "xla"
