"""Descriptions of GPUs, from which XLA compiles for devices that are absent."""

from typing import Any, NamedTuple

from jax.experimental.topologies import get_topology_desc

from pretrain.errors import UserError
from pretrain.training.hardware import Hardware


class GPUTarget(NamedTuple):
    """The properties that differ between cards, as CUDA's device query reports them."""

    compute_capability: tuple[int, int]
    multiprocessor_count: int
    clock_ghz: float
    memory_bytes: int
    memory_gigabytes_per_second: int
    l2_cache_bytes: int


GPU_TARGETS = {
    "NVIDIA A100-SXM4-40GB": GPUTarget((8, 0), 108, 1.41, 42_331_013_120, 1555, 40 * 2**20),
    "NVIDIA A100-SXM4-80GB": GPUTarget((8, 0), 108, 1.41, 85_100_068_864, 2039, 40 * 2**20),
    "NVIDIA L4": GPUTarget((8, 9), 58, 2.04, 23_612_293_120, 300, 48 * 2**20),
    "NVIDIA H100 80GB HBM3": GPUTarget((9, 0), 132, 1.98, 84_929_347_584, 3352, 50 * 2**20),
    "NVIDIA H200": GPUTarget((9, 0), 132, 1.98, 151_397_597_184, 4800, 50 * 2**20),
    "NVIDIA B200": GPUTarget((10, 0), 148, 1.965, 191_514_411_008, 7672, 132_644_864),
}
# Per multiprocessor, by compute capability: KiB of shared memory, threads and float32 units.
_MULTIPROCESSORS = {
    (8, 0): (164, 2048, 64),
    (8, 9): (100, 1536, 128),
    (9, 0): (228, 2048, 128),
    (10, 0): (228, 2048, 128),
}


def format_target_config(device_kind: str) -> str:
    """Return XLA's `GpuTargetConfigProto` for `device_kind`, in protobuf's text format."""
    target = GPU_TARGETS[device_kind]
    major, minor = target.compute_capability
    shared_kibibytes, thread_count, float_unit_count = _MULTIPROCESSORS[major, minor]
    device_info = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        "core_count": target.multiprocessor_count,
        "clock_rate_ghz": target.clock_ghz,
        "device_memory_size": target.memory_bytes,
        "memory_bandwidth": target.memory_gigabytes_per_second * 10**9,
        "l2_cache_size": target.l2_cache_bytes,
        "fpus_per_core": float_unit_count,
        "threads_per_core_limit": thread_count,
        "shared_memory_per_core": shared_kibibytes * 1024,
        "shared_memory_per_block_optin": (shared_kibibytes - 1) * 1024,  # CUDA reserves 1 KiB.
        "shared_memory_per_block": 48 * 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        # XLA enables some rewrites, such as cuBLASLt's GELU epilogue, by the toolkit's version.
        "runtime_version": '"13.0.0"',
    }
    fields = " ".join(f"{name}: {value}" for name, value in device_info.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{device_kind}"'
        f" runtime_version {{ major: 13 }} gpu_device_info {{ {fields} }}"
    )


def create_compile_only_devices(hardware: Hardware) -> list[Any]:
    """Return devices that stand for `hardware`. A program compiles for them, but cannot run."""
    if hardware.kind not in GPU_TARGETS:
        raise UserError(
            f"--compile supports only GPUs, and --hardware names a {hardware.kind}."
            " Without --compile, the step is lowered and its memory is estimated."
        )
    try:
        topology = get_topology_desc(
            platform="cuda",
            target_config=format_target_config(hardware.kind),
            topology=f"{hardware.slices}x1x{hardware.devices // hardware.slices}",
        )
    except NotImplementedError as error:
        raise UserError(
            "--compile needs JAX's CUDA plugin, though no GPU. Install the cuda extra:"
            " pip install -e '.[cuda]'."
        ) from error
    return topology.devices
