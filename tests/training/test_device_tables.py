"""The device tables, compared with JAX's own facts about TPUs."""

import pytest
from jax._src import tpu_info

from pretrain.training.catalogue import CHIPS, named_hardware
from pretrain.training.hardware import PEAK_FLOPS


def get_device_info(device_kind):
    """A v4 or v5p chip is one JAX device with two cores. The sizes are those of one core."""
    version = tpu_info.chip_version_from_device_kind(device_kind)
    core_count = 2 if version.supports_megacore else 1
    return tpu_info.get_tpu_info_for_chip(version, core_count), core_count


@pytest.mark.parametrize("device_kind", [kind for kind in PEAK_FLOPS if kind.startswith("TPU")])
def test_peak_flops_are_those_of_one_jax_device(device_kind):
    info, core_count = get_device_info(device_kind)
    assert PEAK_FLOPS[device_kind] == pytest.approx(core_count * info.bf16_ops_per_second, rel=0.01)


@pytest.mark.parametrize("name", [name for name, chip in CHIPS.items() if chip.platform == "tpu"])
def test_usable_memory_is_just_under_that_of_one_jax_device(name):
    info, core_count = get_device_info(CHIPS[name].kind)
    assert 0.95 < named_hardware(f"{name}-8").memory / (core_count * info.hbm_capacity_bytes) < 1


def test_each_core_of_a_tpu7x_is_a_device():
    assert named_hardware("tpu7x-16", slices=2).devices == 32
