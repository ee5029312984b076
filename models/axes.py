"""The mesh's axes, and how a model says which of them an array is split over."""

import math

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

DATA, FSDP, TENSOR = AXES = ("data", "fsdp", "tensor")
BATCH = (DATA, FSDP)

Axis = str | tuple[str, ...] | None


def fitting_spec(
    axes: tuple[Axis, ...], shape: tuple[int, ...], mesh: Mesh | AbstractMesh
) -> PartitionSpec:
    """Splits the last dimensions of `shape` over `axes`, wherever they divide evenly."""

    def fits(axis: Axis, size: int) -> bool:
        names = (axis,) if isinstance(axis, str) else axis or ()
        return size % math.prod(mesh.shape[name] for name in names) == 0

    padded = ((None,) * len(shape) + axes)[len(axes) :]
    return PartitionSpec(*(a if fits(a, n) else None for a, n in zip(padded, shape, strict=True)))


def current_mesh() -> AbstractMesh | None:
    """The mesh in force, if it has our axes and anything left to split over."""
    mesh = jax.sharding.get_abstract_mesh()
    splits = set(AXES) <= set(mesh.axis_names) and mesh.size > 1 and not mesh.manual_axes
    return mesh if splits else None


def batch_shards() -> int:
    """Into how many parts the mesh in force splits a batch."""
    mesh = current_mesh()
    return math.prod(mesh.shape[name] for name in BATCH) if mesh else 1


def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows of a table. Gathering its width first leaves the rows split as the batch is."""
    return jax.numpy.take(split_over(table, TENSOR, None), ids, axis=0)


def at_places(hidden: jax.Array, places: jax.Array | None) -> jax.Array:
    """`hidden [batch, length, width]` at `places [batch, count]`, or all of it for None."""
    if places is None:
        return hidden
    return split_over(jax.numpy.take_along_axis(hidden, places[..., None], 1), BATCH, None, None)


def split_over(array: jax.Array, *axes: Axis) -> jax.Array:
    """Pins the layout of an activation. Without a mesh it does nothing."""
    if (mesh := current_mesh()) is None:
        return array
    return jax.lax.with_sharding_constraint(array, fitting_spec(axes, array.shape, mesh))
