"""Chooses how a model is run on given hardware. It is arithmetic, and touches no device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from pretrain.errors import UserError
from pretrain.models.compute import Backend, Compute, Precision, Remat
from pretrain.training.compiler_options import get_compiler_options
from pretrain.training.hardware import Hardware
from pretrain.training.memory import Memory, estimate_memory
from pretrain.training.mesh_shape import Count, MeshSettings, Shape, divisors, mesh_shapes
from pretrain.training.workload import Workload

SAFE_SHARE = 0.8  # Of a device's memory. The rest allows for the estimate's error.
_CPU_TOKENS = 2048  # More would leave a CPU's caches, and fewer would read the weights too often.
_BUSY_TOKENS = 4096  # A smaller micro-batch leaves an accelerator waiting for weights.
_LOGITS = {"cpu": 2**23, "tpu": 2**27}  # Held at one time, on each device.
_BYTES_PER_LOGIT = 32  # Of a GPU's memory. Each further chunk reads the table's gradient again.
_SLOT_MARGIN = 1.3  # Documents beyond the packed kernel's slots take a further call.
_MAX_SLOTS = 32  # Each takes the workspace of a whole row.


@dataclass(frozen=True)
class ComputeSettings:
    micro_batch: Count | None = None
    """Sequences that one device works on at a time. Gradients are summed over the rest."""
    precision: Precision | None = None
    """Of matmuls and activations: bfloat16 where the hardware has it. Weights stay float32."""
    attention: Backend | None = None
    """By default the fastest kernel that passes a check on the device."""
    remat: Remat | None = None
    """What the backward pass recomputes: nothing, all but the dense products, or everything."""
    scan: bool | None = None
    """Compile one layer and loop over it, rather than unroll."""
    loss_chunk: Count | None = None
    """Positions of each sequence whose logits are held at one time."""


@dataclass(frozen=True)
class Plan:
    mesh_shape: Shape = (1, 1, 1)
    micro_batch: int = 1
    compute: Compute = Compute()
    micro_tokens: int | None = None
    """Where batches differ in shape, the most tokens in a micro-batch."""
    attends: bool = True
    """Whether the model has any use for an attention kernel."""
    gathers_once: bool = False
    """Whether `fsdp` gathers the weights and reduces the gradients once a step, and not for
    each micro-batch. Only the state stays sharded."""

    @property
    def shards_weights(self) -> bool:
        """Whether a device works on a micro-batch with only a shard of the weights."""
        return math.prod(self.mesh_shape[1:]) > 1 and not self.gathers_once

    def parts(self, rows: int, tokens_in_a_row: int) -> int:
        """Into how many micro-batches a batch is split."""
        most = (
            max(self.micro_tokens // tokens_in_a_row, 1) if self.micro_tokens else self.micro_batch
        )
        return -(-rows // (most * math.prod(self.mesh_shape[:2])))

    def padded(self, rows: int, tokens_in_a_row: int) -> int:
        """The least number of rows from this on that devices and micro-batches share evenly."""
        multiple = self.parts(rows, tokens_in_a_row) * math.prod(self.mesh_shape[:2])
        return rows + -rows % multiple

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit` with the platform's compiler options."""
        compiler_options = get_compiler_options(self.compute.platform, math.prod(self.mesh_shape))
        return jax.jit(function, compiler_options=compiler_options, **options)

    def memory(self, work: Workload, batch_size: int) -> Memory:
        rows = batch_size // math.prod(self.mesh_shape[:2])
        return estimate_memory(
            work, rows, self.mesh_shape, self.micro_batch, self.compute, self.gathers_once
        )

    def __str__(self) -> str:
        data, fsdp, tensor = self.mesh_shape
        kernel = self.compute.attention if self.attends else "no"
        return (
            f"mesh data {data} x fsdp {fsdp} x tensor {tensor}, micro-batch {self.micro_batch},"
            f" {self.compute.precision}, {kernel} attention, remat {self.compute.remat}"
        )


def make_plan(
    work: Workload,
    batch_size: int,
    hardware: Hardware,
    mesh: MeshSettings = MeshSettings(),
    wanted: ComputeSettings = ComputeSettings(),
) -> Plan:
    """`choose_plan`, refused if it cannot fit however wrong the estimate of its activations is."""
    plan = choose_plan(work, batch_size, hardware, mesh, wanted)
    if (state := work.state_bytes / math.prod(plan.mesh_shape[1:])) > hardware.memory:
        raise UserError(
            f"The model's state needs {state / 2**30:.1f} GiB on each device, which has"
            f" {hardware.memory / 2**30:.1f}. Use more devices with --mesh.fsdp, a smaller model,"
            " or --optimizer.name adafactor."
        )
    if state + (carried := 2 * plan.memory(work, batch_size).carried) > hardware.memory:
        raise UserError(
            f"The memory of earlier text needs {carried / 2**30:.1f} GiB on each device."
            " Lower --memory or --batch-size, or use more devices."
        )
    return plan


def choose_plan(
    work: Workload, batch_size: int, hardware: Hardware, mesh: MeshSettings, wanted: ComputeSettings
) -> Plan:
    """Fills in what the settings leave open: the first choice that fits, or else the nearest."""
    precision = wanted.precision or ("bfloat16" if hardware.has_bfloat16 else "float32")
    attention = wanted.attention or _get_default_kernel(work, hardware, precision)
    if work.drops_attention and attention != "xla":
        raise UserError(f"The {attention} kernel does not take --model.attention-dropout.")
    slots = min(math.ceil(_SLOT_MARGIN * work.documents_per_row), _MAX_SLOTS)
    compute = Compute(hardware.platform, precision, attention, document_slots=max(slots, 2))

    shapes = mesh_shapes(work, batch_size, hardware, mesh)
    rows = batch_size // math.prod(shapes[0][:2])
    if wanted.micro_batch and rows % wanted.micro_batch:
        raise UserError(
            f"--compute.micro-batch {wanted.micro_batch} does not divide the {rows} sequences"
            f" that each device gets from --batch-size {batch_size}."
        )
    room = SAFE_SHARE * hardware.memory
    plans = (
        p for shape in shapes for p in _plans_on(shape, work, batch_size, hardware, compute, wanted)
    )
    return min(plans, key=lambda plan: max(plan.memory(work, batch_size).total, room))


def _get_default_kernel(work: Workload, hardware: Hardware, precision: Precision) -> Backend:
    if hardware.platform == "tpu" and not work.drops_attention:
        return "splash"
    if hardware.platform != "gpu" or precision == "float32" or work.drops_attention:
        return "xla"
    can_pack = hardware.has_packed_attention and not work.stacks[0].has_bias
    return "cudnn_packed" if can_pack else "cudnn"


def _plans_on(
    shape: Shape,
    work: Workload,
    batch_size: int,
    hardware: Hardware,
    compute: Compute,
    wanted: ComputeSettings,
) -> list[Plan]:
    """Fastest first: the least recomputation that keeps a device busy, and the most rows."""
    data, fsdp, tensor = shape
    rows, on_cpu = batch_size // (data * fsdp), compute.platform == "cpu"
    on_gpu, memory = compute.platform == "gpu", hardware.memory
    # A device then holds bfloat16 weights and float32 gradients of the whole model.
    fits_whole = 6 * work.parameters < memory / 4 and not hardware.holds_sharded_teacher
    gathers_once = on_gpu and fsdp > 1 and tensor == 1 and fits_whole
    # A scan copies every saved activation twice. Large batches repay the compilation without it.
    max_unrolled = 48 if on_gpu and work.training and batch_size * work.length >= 2**15 else 12
    scan = work.depth > max_unrolled or (fsdp > 1 and not gathers_once)
    scan = scan if wanted.scan is None else wanted.scan
    logits = _LOGITS.get(compute.platform, memory // _BYTES_PER_LOGIT) * tensor

    def plan(remat: Remat, micro_batch: int) -> Plan:
        # Below a few hundred tokens, reading the table again for each chunk would dominate.
        chunk = -(-max(logits // work.vocab_size, 256) // micro_batch)
        chunk = wanted.loss_chunk or 2 ** int(math.log2(chunk))
        chosen = replace(compute, remat=remat, scan=scan, loss_chunk=chunk)
        return Plan(
            shape, micro_batch, chosen, attends=work.networks > 0, gathers_once=gathers_once
        )

    most = max(_CPU_TOKENS // work.length, 1) if on_cpu else rows
    sizes = [wanted.micro_batch] if wanted.micro_batch else divisors(rows, most)[::-1]
    if rows % sizes[0]:
        return []
    busy = 1 if on_cpu else min(sizes[0], -(-_BUSY_TOKENS // work.length))
    remats: tuple[Remat, ...] = (wanted.remat,) if wanted.remat else ("none", "products", "full")
    return [plan(r, n) for r in remats for n in sizes if n >= busy or r == remats[-1]]
