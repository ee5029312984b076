"""Matrix products at the chosen precision, in the backward pass as in the forward pass."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pretrain.models.compute import Compute


def matmul(
    left: Array,
    right: Array,
    compute: Compute,
    *,
    transpose_right: bool = False,
    dtype: jax.typing.DTypeLike | None = None,
) -> Array:
    """`left @ right`, where `right` is one matrix or has the batch dimensions of `left`."""
    if compute.platform == "cpu" and compute.precision == "bfloat16":
        shape = left.shape
        if right.ndim == 2:
            left = left.reshape(-1, shape[-1])
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
        return _cpu_matmul(left, right, transpose_right).reshape(*shape[:-1], -1)
    right = right.mT if transpose_right else right
    if compute.precision == "float32":
        # Accelerators would otherwise round float32 operands.
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
        return jnp.matmul(left, right, precision="highest")
    dtypes = jnp.dtype(dtype or jnp.bfloat16), left.dtype, right.dtype
    return _accelerator_matmul(left, right, dtypes)


_Dtypes = tuple[jnp.dtype, jnp.dtype, jnp.dtype]
"""Of the result and of the two operands."""


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _accelerator_matmul(left: Array, right: Array, dtypes: _Dtypes) -> Array:
    """Every matmul of both passes reads bfloat16, and writes the dtype that its consumer needs.

    A float32 weight thus gets an unrounded gradient, which the matmul can add to a sum in place.
    """
    return _accelerator_forward(left, right, dtypes)[0]


def _accelerator_forward(
    left: Array, right: Array, dtypes: _Dtypes
) -> tuple[Array, tuple[Array, Array]]:
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    product = jnp.matmul(_flatten_rows(left, right), right, preferred_element_type=dtypes[0])
    return product.reshape(*left.shape[:-1], right.shape[-1]), (left, right)


def _accelerator_backward(
    dtypes: _Dtypes, saved: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    left, right = saved
    cotangent = _flatten_rows(cotangent.astype(jnp.bfloat16), right)
    return (
        jnp.matmul(cotangent, right.mT, preferred_element_type=dtypes[1]).reshape(left.shape),
        jnp.matmul(_flatten_rows(left, right).mT, cotangent, preferred_element_type=dtypes[2]),
    )


def _flatten_rows(array: Array, right: Array) -> Array:
    """cuBLASLt fuses a following sum into a matmul only if its result has two dimensions."""
    return lax.collapse(array, 0, -1) if right.ndim == 2 else array


_accelerator_matmul.defvjp(_accelerator_forward, _accelerator_backward)


# XLA runs one form of product with a CPU's bfloat16 instructions: row-major operands, the left
# one contracted over its last dimension, and a float32 result. Any other takes two to four times
# as long, and the products that autodiff writes are of the other forms.


def _cpu_product(left: Array, right: Array, transpose_right: bool = False) -> Array:
    last, batch = left.ndim - 1, tuple(range(left.ndim - 2))
    dimensions = (((last,), (last if transpose_right else last - 1,)), (batch, batch))
    # The barriers keep the transposes around a product from being folded into it.
    left, right = lax.optimization_barrier(left), lax.optimization_barrier(right)
    product = lax.dot_general(left, right, dimensions, preferred_element_type=jnp.float32)
    return lax.optimization_barrier(product)


def _row_major(array: Array) -> Array:
    """A reshape's result is row-major, if the compiler cannot see that it is undone."""
    return lax.optimization_barrier(array[None])[0]


def _operand(array: Array) -> Array:
    array = array.astype(jnp.bfloat16)
    return array if array.ndim == 2 else _row_major(array)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _cpu_matmul(left: Array, right: Array, transpose_right: bool) -> Array:
    return _forward(left, right, transpose_right)[0]


def _forward(left: Array, right: Array, transpose_right: bool) -> tuple[Array, tuple[Array, Array]]:
    left, right = _operand(left), _operand(right)
    return _cpu_product(left, right, transpose_right), (left, right)


def _backward(transpose_right: bool, saved: tuple[Array, Array], out: Array) -> tuple[Array, Array]:
    left, right = saved
    out = _operand(out)
    first, second = (out, left) if transpose_right else (left, out)
    # One operand has to be transposed in memory. Moving the other and the result may be less work.
    if first.size > second.size + right.size:
        right_gradient = _cpu_product(_row_major(second.mT), first).mT
    else:
        right_gradient = _cpu_product(_row_major(first.mT), second)
    return _cpu_product(out, right, not transpose_right), right_gradient


_cpu_matmul.defvjp(_forward, _backward)
