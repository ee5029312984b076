"""What the devices at hand can do."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from pretrain.errors import UserError
from pretrain.hosts import gather
from pretrain.machine import usable_memory
from pretrain.models.compute import Compute
from pretrain.training.runtime import agree_on_compile_cache

# Dense bfloat16 FLOP/s of one JAX device, by its whole `device_kind`. The variants of a card
# differ, so a kind that is not listed gets no utilisation figure.
PEAK_FLOPS = {
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5e": 197e12,
    "TPU v5": 459e12,
    "TPU v5p": 459e12,
    "TPU v6 lite": 918e12,
    "TPU v6e": 918e12,
    "TPU7x": 2307e12 / 2,  # Each of a chip's two cores is a JAX device.
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA A100-PCIE-40GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200": 989e12,
    "NVIDIA B200": 2250e12,
    "NVIDIA L4": 121e12,
}


@dataclass(frozen=True)
class Hardware:
    platform: str
    kind: str
    devices: int
    memory: int
    """Bytes that JAX may use on each device."""
    has_bfloat16: bool
    slices: int = 1
    """Equal groups of devices, joined by a slower network: TPU slices, or hosts of GPUs."""
    has_packed_attention: bool = True
    """Whether a GPU is Hopper or later, as cuDNN's packed layout requires."""
    holds_sharded_teacher: bool = False
    """Whether the devices also hold a model that is too large to replicate."""

    @property
    def peak_flops(self) -> float | None:
        """Of all devices together, if known."""
        return PEAK_FLOPS[self.kind] * self.devices if self.kind in PEAK_FLOPS else None


def slice_of(device: Any) -> int:
    """CPUs count as one slice: no link between them is faster than another by design."""
    if device.platform == "cpu":
        return 0
    return getattr(device, "slice_index", 0 if device.platform == "tpu" else device.process_index)


def find_hardware() -> Hardware:
    """That of the whole job. Every process calls this, and all get the least that any has."""
    agree_on_compile_cache()
    own = _own_hardware()
    properties = gather([own.kind, own.memory, own.has_bfloat16, own.has_packed_attention])
    kinds, memories, bfloat16, packed = zip(*properties, strict=True)
    sizes = Counter(map(slice_of, jax.devices()))
    if len(set(sizes.values())) > 1:
        counts = ", ".join(map(str, sizes.values()))
        raise UserError(f"Every slice or host needs as many devices, and they have {counts}.")
    return Hardware(
        own.platform,
        kinds[0],
        jax.device_count(),
        min(memories),
        all(bfloat16),
        len(sizes),
        all(packed),
    )


def _own_hardware() -> Hardware:
    device = jax.local_devices()[0]
    # NVIDIA's capability is a number: bfloat16 came with 8.0, and packed attention with 9.0.
    capability = str(getattr(device, "compute_capability", ""))
    packed = not re.fullmatch(r"[0-8]\.\d", capability)
    if device.platform == "cpu":
        memory = usable_memory() // jax.local_device_count()
        details = Path("/proc/cpuinfo")
        bfloat16 = details.exists() and bool(re.search(r"(avx512|amx)_bf16", details.read_text()))
    else:
        # Only JAX's default allocator reports a limit. Few accelerators have less than this.
        memory = (device.memory_stats() or {}).get("bytes_limit", 12 * 2**30)
        bfloat16 = not re.fullmatch(r"[0-7]\.\d", capability)
    return Hardware(device.platform, device.device_kind, 1, memory, bfloat16, 1, packed)


def inference_compute() -> Compute:
    """With few tokens at a time, a CPU gains nothing from bfloat16."""
    hardware = _own_hardware()
    fast = hardware.has_bfloat16 and hardware.platform != "cpu"
    return Compute(hardware.platform, "bfloat16" if fast else "float32")


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)):
            raise
        raise UserError(
            "A device ran out of memory. Try a smaller --compute.micro-batch, --compute.remat full,"
            f" or a larger --mesh.fsdp. It said: {str(error).splitlines()[0][:200]}"
        ) from error
