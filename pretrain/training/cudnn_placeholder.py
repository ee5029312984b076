"""Lets cuDNN's attention be compiled without a GPU, as an opaque custom call.

cuDNN needs NVIDIA's driver to build a kernel. So JAX's own lowering runs with only the custom
calls' targets renamed: operands, results, layouts and saved arrays stay those of the real step.
The kernel's workspace, whose size only cuDNN knows, is missing from the compiled program.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from jax._src.cudnn import fused_attention_stablehlo

PLACEHOLDER_PREFIX = "placeholder_"
COMPILER_OPTIONS = {"xla_gpu_mock_custom_calls": True}
"""With these, XLA accepts a custom call whose target has no implementation."""


@contextmanager
def replace_cudnn_attention(compute_capability: tuple[int, int]) -> Iterator[None]:
    """Trace, lower and compile inside this context: partitioning lowers the calls again."""

    def parse_capability(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    targets = {
        variant: target.replace("__cudnn$", PLACEHOLDER_PREFIX)
        for variant, target in fused_attention_stablehlo._custom_name_maps.items()
    }
    with patch.multiple(
        fused_attention_stablehlo,
        _custom_name_maps=targets,
        check_compute_capability=lambda text: compute_capability >= parse_capability(text),
        is_cuda_compute_capability_equal=lambda text: compute_capability == parse_capability(text),
    ):
        yield
