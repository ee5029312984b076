"""The XLA options with which steps are compiled. Any that the user has set are left alone."""

import os
from typing import Any

import jax

_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    "gpu": {
        # cuBLASLt needs no tuning of Triton kernels, and has epilogues for biases and sums.
        "xla_gpu_enable_triton_gemm": False,
        # A merged query, key and value matmul would have to be copied apart again for cuDNN.
        "xla_gpu_dot_merger_threshold_mb": 0,
    },
}


def get_compiler_options(platform: str, device_count: int) -> dict[str, Any]:
    """Return the `compiler_options` for `jax.jit`, less any that `XLA_FLAGS` names."""
    user_flags = os.environ.get("XLA_FLAGS", "")
    options = {
        name: value for name, value in _OPTIONS.get(platform, {}).items() if name not in user_flags
    }
    has_user_level = jax.config.values["jax_optimization_level"] != "UNKNOWN"
    if platform == "gpu" and device_count > 1 and not has_user_level:
        # The latency-hiding scheduler and pipelined collectives overlap communication with compute.
        options["optimization_level"] = jax.CompilerEffortLevel.O1
    return options
