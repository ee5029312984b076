"""Times `pretrain.train`, in three processes, because XLA's allocator never frees GPU memory.

1. `choose_plan` has the default allocator, so it sees a user's memory limit.
2. `warm_cache` fills the persistent compilation cache, with an allocator that frees the
   autotuner's buffers at once.
3. `measure_training` loads the step from that cache, and allocates nothing until it has the lock.
"""

import importlib
import math
import os
import pickle
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from unittest import mock

import jax
import jax.numpy as jnp

import pretrain
from harness import corpus
from harness.loop import LoopBenchmark
from harness.worker import GIB, Worker
from pretrain.recipes import Recipe, find_recipe
from pretrain.text_job import make_job
from pretrain.training.hardware import Hardware, find_hardware
from pretrain.training.runtime import set_up_jax

PLAN_FILE, COMPILATION_FILE = "plan.pickle", "compilation.pickle"
DEFAULT_MEMORY_FRACTION = 0.75
MIN_STEPS, MAX_STEPS = 20, 60
TARGET_SECONDS, ASSUMED_MFU = 6, 0.35


def choose_step_count(recipe: Recipe, hardware: Hardware) -> int:
    if not hardware.peak_flops:
        return MIN_STEPS
    step_flops = recipe.batch_size * recipe.seq_len * recipe.workload().flops_per_token
    step_count = round(TARGET_SECONDS * ASSUMED_MFU * hardware.peak_flops / step_flops)
    return min(max(step_count, MIN_STEPS), MAX_STEPS)


def choose_plan(worker: Worker) -> None:
    def save_plan(job, *_) -> None:
        plan_data = pickle.dumps((recipe, hardware, job.trainer.plan))
        (worker.directory / PLAN_FILE).write_bytes(plan_data)

    set_up_jax()
    hardware, overrides = find_hardware(), worker.options["overrides"]
    recipe = find_recipe(worker.options["recipe"], overrides)
    step_count = overrides.get("steps") or choose_step_count(recipe, hardware)
    recipe = find_recipe(recipe, {"steps": step_count, "log_every": 1})
    train_with_loop(worker, recipe, hardware, save_plan)


def train_with_stored_plan(worker: Worker, run_loop: Callable) -> None:
    """Planning times attention kernels, so a second plan could differ and miss the cache."""
    recipe, hardware, plan = pickle.loads((worker.directory / PLAN_FILE).read_bytes())
    with mock.patch.object(type(recipe), "plan", return_value=plan):
        train_with_loop(worker, recipe, hardware, run_loop)


def train_with_loop(worker: Worker, recipe: Recipe, hardware: Hardware, run_loop: Callable) -> None:
    """Call `pretrain.train`, with `run_loop` in place of its own."""

    def make_full_size_job(adapted_recipe: Recipe, *arguments):
        """`train` has reduced `vocab_size` to that of the shared tokenizer."""
        vocab_size = max(recipe.vocab_size, adapted_recipe.vocab_size)
        return make_job(replace(adapted_recipe, vocab_size=vocab_size), *arguments)

    replacements = {
        "find_hardware": lambda: hardware,
        "make_job": make_full_size_job,
        "run_loop": run_loop,
    }
    data_path = worker.wait_for_task(corpus.TASK_NAME)["path"]
    with mock.patch.multiple(importlib.import_module("pretrain.api.train"), **replacements):
        pretrain.train(recipe, data_path, worker.directory / run_loop.__name__)


def warm_cache(worker: Worker) -> None:
    def compile_job(job, *_) -> None:
        benchmark = LoopBenchmark(job)
        compilation = {"compile_seconds": benchmark.compile_seconds, **benchmark.get_memory()}
        (worker.directory / COMPILATION_FILE).write_bytes(pickle.dumps(compilation))

    train_with_stored_plan(worker, compile_job)


def reserve_memory_pool(pool_bytes: int) -> int:
    """Make the allocator take `pool_bytes` as one region, as preallocation does for a user.

    It rounds regions up to a power of two or to its limit. Grown on demand, they can leave no
    contiguous range for the step's temporary buffer. Returns the bytes that were allocated.
    """
    block_bytes = min(2 ** int(math.log2(pool_bytes)) + 2**24, int(0.98 * pool_bytes))
    jnp.zeros((block_bytes // 2**22, 2**20), jnp.float32).block_until_ready().delete()
    return block_bytes


def measure_training(worker: Worker) -> None:
    start_time = time.perf_counter()
    if not worker.run_subprocess("harness.training:choose_plan"):
        raise RuntimeError("Planning failed: see the traceback above.")
    recipe, hardware, plan = pickle.loads((worker.directory / PLAN_FILE).read_bytes())
    worker.report(
        hardware=asdict(hardware),
        jax_version=jax.__version__,
        plan=str(plan),
        plan_seconds=time.perf_counter() - start_time,
        batch_size=recipe.batch_size,
        seq_len=recipe.seq_len,
    )
    pool_bytes = hardware.memory
    if worker.run_subprocess("harness.training:warm_cache", XLA_PYTHON_CLIENT_ALLOCATOR="platform"):
        sizes = pickle.loads((worker.directory / COMPILATION_FILE).read_bytes())
        worker.report(**sizes)
        # The waiting workers hold part of the GPU, so the pool is only as large as the step needs.
        margin_bytes = sizes["argument_bytes"] // 2 + 3 * GIB
        pool_bytes = min(sizes["compiled_bytes"] + margin_bytes, pool_bytes)
        fraction = DEFAULT_MEMORY_FRACTION * pool_bytes / hardware.memory
        os.environ["XLA_CLIENT_MEM_FRACTION"] = f"{fraction:.4f}"

    def measure_job(job, *loop_arguments) -> None:
        benchmark = LoopBenchmark(job)
        worker.report(cache_load_seconds=benchmark.compile_seconds)
        benchmark.acquire_machine(worker, pool_bytes + 2 * GIB)
        block_bytes = reserve_memory_pool(pool_bytes) if hardware.platform == "gpu" else 0
        benchmark.measure(worker, *loop_arguments, peak_floor_bytes=block_bytes)
        benchmark.profile(worker)

    train_with_stored_plan(worker, measure_job)
