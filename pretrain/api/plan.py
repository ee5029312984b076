"""`pretrain plan`."""

import math
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, BinaryIO

import jax
from annotated_types import Gt, Interval

from pretrain import settings
from pretrain.api.prepare import check_vocab_size
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.files import PathLike, full_path, replacing_file
from pretrain.hf.hub import load_tokenizer
from pretrain.messages import say, show_messages
from pretrain.model import Model
from pretrain.models.compute import Backend
from pretrain.recipes import Recipe, find_recipe
from pretrain.saved import open_model
from pretrain.start import Start, check_sources_of_tokens
from pretrain.teacher import check_for_text, left_by
from pretrain.training.catalogue import named_hardware
from pretrain.training.gpu_targets import create_compile_only_devices
from pretrain.training.hardware import Hardware
from pretrain.training.kernel_check import FALLBACKS
from pretrain.training.lowering import (
    absent_mesh,
    batch_shapes,
    compile_step,
    get_compiled_memory,
    lower_step,
    stand_in_tokenizer,
)
from pretrain.training.memory import ESTIMATE_ERROR
from pretrain.training.plan import Count, Plan, choose_plan
from pretrain.training.sharding import make_mesh

_SUBPROCESS_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # Compile-only devices cannot load a cached program.
}


@dataclass(frozen=True)
class Forecast:
    slices: Count = 1
    """How many of --hardware: TPU slices, or hosts of GPUs."""
    mfu: Annotated[float, Interval(gt=0, le=1)] = 0.4
    """The share of the chips' peak FLOP/s to assume for the time."""
    tokens: Annotated[float, Gt(0)] | None = None
    """Length of the run, such as 2e10, in place of --steps. With --epochs, that of the corpus."""


def plan(
    recipe: Recipe | PathLike,
    hardware: str,
    *,
    tokenizer: PathLike | None = None,
    init: PathLike | None = None,
    add_words: PathLike | None = None,
    teacher: PathLike | None = None,
    compile: bool = False,
    dump_hlo: PathLike | None = None,
    **changes: Any,
) -> dict[str, Any]:
    """What `train` would choose on `hardware`, such as `v5e-16`, and the memory and time it takes.

    `changes` are the recipe's settings, and `slices`, `mfu` and `tokens`. Memory is in bytes.
    With `compile`, the step is compiled for the GPUs, which need not be present, and `fits` follows
    `compiled_memory`. `dump_hlo` is then a file for the optimized HLO.
    """
    # Lowering starts JAX, which would take this machine's accelerator or wait for its pod. Holding
    # JAX to the CPU in this process would hold any later `train` there too.
    arguments = (recipe, hardware, changes, tokenizer, init, add_words, teacher, compile, dump_hlo)
    answer = subprocess.run(
        [sys.executable, "-P", "-c", f"import {__name__} as module; module._answer()"],
        input=pickle.dumps(arguments),
        stdout=subprocess.PIPE,
        env=os.environ | _SUBPROCESS_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    result = pickle.loads(answer.stdout)
    if isinstance(result, BaseException):
        raise result
    return result


def _answer() -> None:
    show_messages()
    result: Any
    try:
        result = figures(*pickle.load(sys.stdin.buffer))
    except (UserError, OSError, KeyboardInterrupt) as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


def figures(
    recipe: Recipe | PathLike,
    name: str,
    changes: dict[str, Any],
    tokenizer: PathLike | None = None,
    init: PathLike | None = None,
    add_words: PathLike | None = None,
    teacher: PathLike | None = None,
    compile: bool = False,
    dump_hlo: PathLike | None = None,
) -> dict[str, Any]:
    """`plan`, in this process."""
    forecast = settings.taken(Forecast, changes := dict(changes))
    recipe, hardware = find_recipe(recipe, changes), named_hardware(name, forecast.slices)
    if forecast.tokens and "steps" in changes:
        raise UserError("Give --steps or --tokens, not both.")
    if dump_hlo is not None and not compile:
        raise UserError("--dump-hlo writes the compiled step, so it needs --compile.")
    devices = create_compile_only_devices(hardware) if compile else None
    check_sources_of_tokens(recipe, init, tokenizer, add_words)
    start = Start.find(init, add_words, recipe.words_encoding) if init else None
    tutor = open_model(teacher) if teacher else None
    given = load_tokenizer(tokenizer) if tokenizer else tutor.tokenizer if tutor else None
    recipe, given = _with_vocabulary(recipe, changes, start, given)
    if tutor:
        check_for_text(tutor, recipe, given)
    recipe.check()
    room = left_by(tutor, hardware) if tutor else hardware
    with nullcontext() if dump_hlo is None else _open_hlo_file(dump_hlo) as hlo_file:
        chosen, lowered, compiled = _build_step(
            recipe, room, given or stand_in_tokenizer(), devices
        )
        if compiled and hlo_file:
            hlo_file.write((compiled.as_text() or "").encode())

    work, tokens_per_step = recipe.workload(), recipe.batch_size * recipe.seq_len
    memory, (data, fsdp, tensor) = chosen.memory(work, recipe.batch_size), chosen.mesh_shape
    taken = _memory_of_teacher(tutor, recipe, chosen) if tutor else 0
    total = memory.total + taken
    compiled_memory = None
    if compiled:
        compiled_memory = get_compiled_memory(compiled) | {"teacher": taken}
        compiled_memory["total"] = sum(compiled_memory.values())
    speed = forecast.mfu * (hardware.peak_flops or 0) / work.flops_per_token
    steps = _steps(recipe, forecast.tokens)
    tokens = steps and steps * tokens_per_step
    return {
        "hardware": {"name": name, "kind": hardware.kind, "chips": hardware.devices},
        "slices": hardware.slices,
        "parameters": work.parameters,
        "flops_per_token": work.flops_per_token,
        "batch_size": recipe.batch_size,
        "seq_len": recipe.seq_len,
        "mesh": {"data": data, "fsdp": fsdp, "tensor": tensor},
        "micro_batch": chosen.micro_batch,
        "micro_batches": recipe.batch_size // (data * fsdp * chosen.micro_batch),
        "compute": asdict(chosen.compute) | ({} if chosen.attends else {"attention": None}),
        "memory": memory._asdict()
        | {"teacher": taken, "total": total, "available": hardware.memory},
        "compiled_memory": compiled_memory,
        "fits": (compiled_memory["total"] if compiled_memory else total / (1 - ESTIMATE_ERROR))
        <= hardware.memory,
        "lowered_attention": lowered if chosen.attends else None,
        "mfu": forecast.mfu,
        "tokens_per_second": speed,
        "steps": steps,
        "tokens": tokens,
        "flops": tokens and float(tokens * work.flops_per_token),
        "seconds": tokens and tokens / speed,
    }


def _with_vocabulary(
    recipe: Recipe, changes: dict[str, Any], start: Start | None, given: Tokenizer | None
) -> tuple[Recipe, Tokenizer | None]:
    if start:
        return start.adapt(recipe, changes), start.tokenizer
    if not given:
        return recipe, None
    if "vocab_size" in changes:
        check_vocab_size(recipe.vocab_size, given)
    return replace(recipe, vocab_size=given.vocab_size), given


def _memory_of_teacher(teacher: Model, student: Recipe, chosen: Plan) -> int:
    """Its weights, and its forward pass over the student's micro-batch."""
    own = teacher.recipe.for_evaluation()
    work = replace(own, seq_len=student.seq_len, max_length=own.positions).workload()
    return chosen.memory(replace(work, training=False), student.batch_size).total


@contextmanager
def _open_hlo_file(path: PathLike) -> Iterator[BinaryIO]:
    """Opened before compilation, so that an unwritable `path` is reported at once."""
    location = full_path(path)
    if location.exists() and not location.is_file():
        raise UserError(f"Cannot write --dump-hlo {path}: it is not a regular file.")
    with ExitStack() as stack:
        try:
            file = stack.enter_context(replacing_file(location))
        except OSError as error:
            raise UserError(
                f"Cannot write --dump-hlo {path}: {error.strerror or error}."
            ) from error
        yield file


def _build_step(
    recipe: Recipe,
    hardware: Hardware,
    tokenizer: Tokenizer,
    devices: list[Any] | None,
    fallback: Backend | None = None,
) -> tuple[Plan, str, jax.stages.Compiled | None]:
    """Lower the step, or compile it if there are compile-only `devices`.

    Returns the plan, the attention with which the step was lowered, and any compiled step.
    """
    work, wanted = recipe.workload(), recipe.compute
    config = replace(wanted, attention=fallback or wanted.attention)
    chosen = choose_plan(work, recipe.batch_size, hardware, recipe.mesh, config)
    compute, shape = chosen.compute, chosen.mesh_shape
    if hardware.platform == "gpu" and compute.attention.startswith("cudnn") and not devices:
        compute = replace(compute, attention="xla")  # cuDNN's lowering needs the CUDA plugin.
    mesh = make_mesh(shape, devices) if devices else absent_mesh(shape, hardware)
    task = recipe.task(tokenizer, compute)
    trainer = recipe.trainer(task, replace(chosen, compute=compute), mesh, recipe.steps or 1000)
    batch = batch_shapes(trainer, tokenizer, recipe.batch_size)
    try:
        if devices:
            return chosen, compute.attention, compile_step(trainer, batch)
        lower_step(trainer, batch)
    except Exception as failure:  # Each kernel has its own way to refuse a shape.
        if compute.attention == "xla":
            raise
        message = (
            f"The {compute.attention} kernel does not lower for this step"
            f" ({str(failure).strip()[:200]})."
        )
        if wanted.attention:
            raise UserError(f"{message} Use --compute.attention xla.") from failure
        fallback = FALLBACKS[compute.attention]
        say(f"{message} Planning with {fallback} attention, as train would.")
        return _build_step(recipe, hardware, tokenizer, devices, fallback)
    return chosen, compute.attention, None


def _steps(recipe: Recipe, tokens: float | None) -> int | None:
    if tokens:
        return math.ceil(tokens * (recipe.epochs or 1) / (recipe.batch_size * recipe.seq_len))
    return None if recipe.epochs else recipe.length_in_steps(rows_per_epoch=sys.maxsize)
