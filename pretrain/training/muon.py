"""Muon: momentum, made orthogonal by products at the precision of the rest of the step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from pretrain.models.axes import DATA, FSDP, TENSOR, current_mesh
from pretrain.models.compute import Compute
from pretrain.models.products import matmul

_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_SIZE = 0.2
"""The root mean square of AdamW's updates. With the same, the two can share one learning rate."""


def muon(momentum: float, decay: float, compute: Compute) -> optax.GradientTransformation:
    """For kernels `[layer, in, out]`, at a learning rate of 1."""
    axes = optax.contrib.MuonDimensionNumbers(1, 2)
    # Optax keeps the state. Its own iteration is in float32, whatever the step's precision.
    smoothing = optax.contrib.muon(
        1.0,
        ns_steps=0,
        beta=momentum,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(lambda _: axes, params),
    )

    def change(direction: Array, kernel: Array) -> Array:
        size = _SIZE * max(kernel.shape[1:]) ** 0.5
        orthogonal = _orthogonalize_sharded(direction, compute).astype(kernel.dtype)
        return size * orthogonal - decay * kernel

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        directions, state = smoothing.update(gradients, state, params)
        return jax.tree.map(change, directions, params), state

    return optax.GradientTransformation(smoothing.init, update)


def _orthogonalize_sharded(matrices: Array, compute: Compute) -> Array:
    """Orthogonalize `[layers, rows, columns]` with each device working on a few whole layers.

    Devices then exchange the matrices once, before and after, and not in every iteration.
    """
    norms = jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True)
    matrices = (matrices / (norms + 1e-8)).astype(compute.activation_dtype)
    if (mesh := current_mesh()) is None:
        return _orthogonalize(matrices, compute)
    layer_count, row_count, _ = matrices.shape
    model_axes, model_size = (FSDP, TENSOR), mesh.size // mesh.shape[DATA]
    # Layers for each index of the data axis. With more devices than layers, some get only zeros.
    group_size = model_size * -(-layer_count // mesh.size)

    def orthogonalize_on_device(row_shards: Array) -> Array:
        indices = jax.lax.axis_index(DATA) * group_size + jnp.arange(group_size)
        layers = row_shards.at[indices].get(mode="fill", fill_value=0)
        layers = jax.lax.all_to_all(layers, model_axes, 0, 1, tiled=True)
        layers = _orthogonalize(layers, compute)
        layers = jax.lax.all_to_all(layers, model_axes, 1, 0, tiled=True)
        return jax.lax.psum(jnp.zeros_like(row_shards).at[indices].set(layers, mode="drop"), DATA)

    # Rows of zeros stay zero, and leave the others as they would be.
    padding = -row_count % model_size
    spec = PartitionSpec(None, model_axes)
    sharded = jax.shard_map(orthogonalize_on_device, in_specs=spec, out_specs=spec, check_vma=False)
    return sharded(jnp.pad(matrices, ((0, 0), (0, padding), (0, 0))))[:, :row_count]


def _orthogonalize(matrices: Array, compute: Compute) -> Array:
    """Bring singular values in (0, 1] near 1, by the Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT, compute).mT
    linear, cubic, quintic = _QUINTIC

    def iterate(_: Any, x: Array) -> Array:
        gram = matmul(x, x, compute, transpose_right=True)
        factor = cubic * gram + quintic * matmul(gram, gram, compute)
        return linear * x + matmul(factor, x, compute)

    return jax.lax.fori_loop(0, _ITERATIONS, iterate, matrices)
