"""Hardware by the name under which it is rented."""

from typing import NamedTuple

from pretrain.errors import UserError
from pretrain.training.gpu_targets import GPU_TARGETS
from pretrain.training.hardware import Hardware

_GPU_SHARE = 0.75  # Of a card's memory, JAX takes this much.
_GPUS_IN_A_HOST = 8


class Chip(NamedTuple):
    platform: str
    kind: str
    """JAX's `device_kind`."""
    gibibytes: float
    """Those that a program may use on one JAX device."""
    cores: int = 1
    """How many each chip counts for in a name."""
    devices: int = 1
    """JAX devices on each chip."""


_V5E = Chip("tpu", "TPU v5 lite", 15.75)
_A100 = Chip("gpu", "NVIDIA A100-SXM4-40GB", 39.5 * _GPU_SHARE)
CHIPS = {
    "v4": Chip("tpu", "TPU v4", 30.75, cores=2),
    "v5e": _V5E,
    "v5litepod": _V5E,
    "v5p": Chip("tpu", "TPU v5", 95.74, cores=2),
    "v6e": Chip("tpu", "TPU v6 lite", 31.25),
    "tpu7x": Chip("tpu", "TPU7x", 94.75, cores=2, devices=2),
    "a100": _A100,
    "a100-40gb": _A100,
    "a100-80gb": Chip("gpu", "NVIDIA A100-SXM4-80GB", 79.2 * _GPU_SHARE),
    "h100": Chip("gpu", "NVIDIA H100 80GB HBM3", 79.2 * _GPU_SHARE),
    "h200": Chip("gpu", "NVIDIA H200", 139.7 * _GPU_SHARE),
    "b200": Chip("gpu", "NVIDIA B200", 178.4 * _GPU_SHARE),
    "l4": Chip("gpu", "NVIDIA L4", 22.0 * _GPU_SHARE),
}
_FLAT_SLICES = (1, 4, 8, 16, 32, 64, 128, 256)


def named_hardware(name: str, slices: int = 1) -> Hardware:
    """`slices` of `name`, which is a chip and a number, such as `v5e-16` or `h100-8`."""
    family, _, number = name.strip().lower().rpartition("-")
    if family not in CHIPS or not (number.isdecimal() and len(number) < 6 and int(number)):
        raise UserError(
            f"--hardware is a chip and a number, such as v5e-16 or h100-8, not {name}."
            f" The chips are {', '.join(CHIPS)}."
        )
    chip, count = CHIPS[family], int(number)
    if chip.cores > 1 and count % 8:
        raise UserError(f"There is no {name}: the number counts cores, and a host has 8.")
    if chip.platform == "tpu" and chip.cores == 1 and count not in _FLAT_SLICES:
        raise UserError(
            f"There is no {name}: a slice has {', '.join(map(str, _FLAT_SLICES))} chips."
            " For more, add --slices."
        )
    devices = slices * count * chip.devices // chip.cores
    if chip.platform == "gpu" and count > _GPUS_IN_A_HOST:
        if count % _GPUS_IN_A_HOST:
            raise UserError(
                f"{name} is no number of hosts with {_GPUS_IN_A_HOST} GPUs. Name the GPUs of one"
                " host, and give the number of hosts as --slices."
            )
        slices *= count // _GPUS_IN_A_HOST
    memory = int(chip.gibibytes * 2**30)
    packed = chip.platform == "gpu" and GPU_TARGETS[chip.kind].compute_capability >= (9, 0)
    return Hardware(chip.platform, chip.kind, devices, memory, True, slices, packed)
