"""Times the forward and backward pass of our LSTM beside torch.nn.LSTM of the same shape.

    python benchmarks/lstm.py

Ours also starts afresh at each segment and, with a projection, clips. PyTorch does neither.
"""

import time
import warnings

import jax
import numpy as np
import torch

from pretrain.models.lstm import LSTM
from pretrain.training.hardware import inference_compute
from pretrain.training.plan import Plan

# Rows, length, inputs, cells and projection. The rows are a CPU's micro-batch.
SHAPES = {
    "elmo-tiny": (16, 32, 64, 128, 64),
    "elmo-mini": (16, 32, 128, 512, 128),
    "elmo-small": (8, 64, 128, 1024, 128),
    "--lstm.width 128": (8, 64, 128, 128, 0),
}


def milliseconds(function) -> float:
    seconds = []
    for _ in range(25):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return 1e3 * float(np.median(seconds[5:]))


def ours(inputs: np.ndarray, cells: int, projection: int) -> float:
    compute, segments = inference_compute(), np.ones(inputs.shape[:2], int)
    lstm = LSTM(cells, compute, projection=projection or None, clip=3.0 if projection else None)
    params = jax.jit(lstm.init)(jax.random.key(0), inputs, segments)
    loss = jax.grad(lambda *both: (lstm.apply(*both[:2], both[2]) ** 2).sum(), (0, 1))
    step, given = Plan(compute=compute).jit(loss), jax.device_put((inputs, segments))
    return milliseconds(lambda: jax.block_until_ready(step(params, *given)))


def theirs(inputs: np.ndarray, cells: int, projection: int, bfloat16: bool) -> float:
    lstm = torch.nn.LSTM(inputs.shape[-1], cells, batch_first=True, proj_size=projection)
    given = torch.tensor(inputs, requires_grad=True)

    def step() -> None:
        lstm.zero_grad()
        with torch.autocast("cpu", enabled=bfloat16):
            outputs = lstm(given)[0]
        outputs.float().square().sum().backward()

    return milliseconds(step)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, (*shape, cells, projection) in SHAPES.items():
        sizes = np.random.default_rng(0).normal(size=shape).astype("float32"), cells, projection
        own, plain, rounded = ours(*sizes), theirs(*sizes, False), theirs(*sizes, True)
        print(f"{name:18} ours {own:5.1f} ms, PyTorch {plain:5.1f}, in bfloat16 {rounded:5.1f}")
