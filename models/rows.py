"""Arithmetic on single rows of a table, for loops that Numba compiles.

A table is a C-ordered float32 matrix whose width is a multiple of `LANES`. Spelling out the vectors
lets one compiled loop serve every width, as fast as if the width were a constant.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from pretrain.kernels import compilers

LANES = 16
"""Floats in a cache line. LLVM splits such a vector where registers are narrower."""

# The flags leave out the assumption that there are no NaNs, which must reach the check for them.
kernel, inner = compilers(__file__, fastmath={"contract", "reassoc", "nsz"})

_intrinsic: Callable[..., Any] = intrinsic

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_ZEROS = ir.Constant(_VECTOR, None)
_FUSED = ("contract",)


def new_table(rows: int, width: int) -> np.ndarray:
    """Zeros, with each row padded to whole cache lines. Untouched rows take no memory."""
    width += -width % LANES
    flat = np.zeros(rows * width + LANES, np.float32)
    start = -flat.ctypes.data // 4 % LANES
    return flat[start : start + rows * width].reshape(rows, width)


def as_table(matrix: np.ndarray) -> np.ndarray:
    table = new_table(*matrix.shape)
    table[:, : matrix.shape[1]] = matrix
    return table


class _Row:
    """Emits the code that reaches one row, a vector at a time."""

    def __init__(self, context: Any, builder: Any, kind: Any, table: Any, row: Any) -> None:
        array = context.make_array(kind)(context, builder, table)
        width = builder.extract_value(array.shape, 1)
        first = builder.gep(array.data, [builder.mul(row, width)])
        self.builder, self.first = builder, builder.bitcast(first, _VECTOR.as_pointer())
        self.vectors = builder.udiv(width, width.type(LANES))

    def each(self) -> Any:
        return cgutils.for_range(self.builder, self.vectors)

    def at(self, loop: Any) -> Any:
        return self.builder.gep(self.first, [loop.index])

    def load(self, loop: Any) -> Any:
        return self.builder.load(self.at(loop), align=4)

    def store(self, loop: Any, value: Any) -> None:
        self.builder.store(value, self.at(loop), align=4)


def _multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    return builder.fadd(total, builder.fmul(left, right, flags=_FUSED), flags=_FUSED)


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_ZEROS, value, _INT(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT, LANES), None))


@_intrinsic
def dot(_: Any, table: Any, row: Any, other: Any, other_row: Any) -> Any:
    """`table[row] @ other[other_row]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left = _Row(context, builder, table, *values[:2])
        right = _Row(context, builder, other, *values[2:])
        total = cgutils.alloca_once_value(builder, _ZEROS)
        with left.each() as loop:
            product = left.load(loop), right.load(loop)
            builder.store(_multiply_add(builder, builder.load(total), *product), total)
        kind = ir.FunctionType(_FLOAT, [_FLOAT, _VECTOR])
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(reduce, [_FLOAT(-0.0), builder.load(total)], fastmath=("reassoc",))

    return types.float32(table, types.intp, other, types.intp), emit


@_intrinsic
def add(_: Any, table: Any, row: Any, scale: Any, other: Any, other_row: Any) -> Any:
    """`table[row] += scale * other[other_row]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = _Row(context, builder, table, *values[:2])
        source = _Row(context, builder, other, *values[3:])
        factor = _broadcast(builder, values[2])
        with target.each() as loop:
            target.store(loop, _multiply_add(builder, target.load(loop), factor, source.load(loop)))

    return types.void(table, types.intp, types.float32, other, types.intp), emit


@_intrinsic
def clear(_: Any, table: Any, row: Any) -> Any:
    """`table[row] = 0`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = _Row(context, builder, table, *values)
        with target.each() as loop:
            target.store(loop, _ZEROS)

    return types.void(table, types.intp), emit


@_intrinsic
def prefetch(_: Any, table: Any, row: Any) -> Any:
    """Starts bringing `table[row]` into the cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source = _Row(context, builder, table, *values)
        kind = ir.FunctionType(ir.VoidType(), [source.first.type, _INT, _INT, _INT])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        with source.each() as loop:
            builder.call(fetch, [source.at(loop), _INT(0), _INT(3), _INT(1)])

    return types.void(table, types.intp), emit


@kernel
def exp(x: float) -> np.float32:
    """To five digits from -32 to 32, and constant beyond. Unlike libm's, it vectorises."""
    limit, one = np.float32(32), np.float32(1)
    small = (-limit if x < -limit else limit if x > limit else np.float32(x)) * np.float32(1 / 64)
    power = one
    for order in range(7, 0, -1):
        power = one + power * small * np.float32(1 / order)
    for _ in range(6):
        power *= power
    return power
