"""The real step, lowered or compiled for hardware that is not here, on text that does not exist."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from pretrain.data.tokenizer import Tokenizer, train_tokenizer
from pretrain.data.vocabulary import SMALLEST_VOCABULARY
from pretrain.models.axes import AXES
from pretrain.training import cudnn_placeholder
from pretrain.training.gpu_targets import GPU_TARGETS
from pretrain.training.hardware import Hardware
from pretrain.training.sharding import batch_sharding
from pretrain.training.step import Trainer
from pretrain.training.task import Text

# Autotuning times kernels on a device, and Triton's matrix multiplications depend on it.
_DEVICELESS_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def stand_in_tokenizer() -> Tokenizer:
    """It has every special token. The step's shapes come from the model, not from it."""
    return train_tokenizer(["a aa aaa"], SMALLEST_VOCABULARY)


@dataclass(frozen=True)
class _Repeated:
    """A stream of one token."""

    token: int

    def __len__(self) -> int:
        return 2**40

    def read_rows(self, starts: Sequence[int], length: int) -> np.ndarray:
        return np.full((len(starts), length), self.token, np.int32)


def batch_shapes(trainer: Trainer, tokenizer: Tokenizer, rows: int) -> Any:
    """Those of a global batch on the trainer's mesh, from one row that its task really reads."""
    stream: Any = _Repeated(tokenizer.encode("a")[-1])
    task: Any = trainer.task
    length = task.window_length(len(stream))
    row = task.read(Text(lambda numbers: stream.read_rows(numbers, length + 1), 2, stream, 0), [0])
    sharding = batch_sharding(trainer.mesh)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=sharding), row
    )


def absent_mesh(shape: tuple[int, int, int], hardware: Hardware) -> AbstractMesh:
    device = AbstractDevice(hardware.kind, 1, hardware.platform)
    return AbstractMesh(shape, AXES, (AxisType.Auto,) * len(AXES), abstract_device=device)


def lower_step(trainer: Trainer, batch: Any) -> jax.export.Exported:
    """The trainer's mesh is an `absent_mesh`."""
    platform = trainer.plan.compute.platform.replace("gpu", "cuda")
    with jax.sharding.use_abstract_mesh(trainer.mesh):
        return jax.export.export(trainer.step, platforms=[platform])(trainer.shapes, batch)


def compile_step(trainer: Trainer, batch: Any) -> jax.stages.Compiled:
    """Compile for the trainer's mesh, whose devices come from `create_compile_only_devices`."""
    target = GPU_TARGETS[trainer.mesh.devices.flat[0].device_kind]
    with (
        jax.sharding.use_abstract_mesh(trainer.mesh.abstract_mesh),
        cudnn_placeholder.replace_cudnn_attention(target.compute_capability),
    ):
        lowered = trainer.step.lower(trainer.shapes, batch)
        return lowered.compile(_DEVICELESS_OPTIONS | cudnn_placeholder.COMPILER_OPTIONS)


def get_compiled_memory(compiled: jax.stages.Compiled) -> dict[str, int]:
    """Return the bytes on each device. An output that reuses a donated argument counts once."""
    analysis: Any = compiled.memory_analysis()
    return {
        "arguments": analysis.argument_size_in_bytes,
        "outputs": analysis.output_size_in_bytes - analysis.alias_size_in_bytes,
        "temporaries": analysis.temp_size_in_bytes,
    }
