"""NumPy's default random generator, with its state in a plain array that kernels can advance.

Every function yields the same values as its counterpart in `numpy.random.Generator`. Constructing
one of those for each row would take longer than building the row, and would hold the GIL.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from pretrain.kernels import compilers

kernel, inner = compilers(__file__)
_intrinsic: Callable[..., Any] = intrinsic
to_int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
"""A cast. On a constant it also keeps Numba from compiling a callee again for that literal."""

# A state is uint64 `[5]`: PCG64's 128-bit state and increment, each with its low word first, then
# `_HAS_BUFFER` plus the unused half of the last draw, or 0.
_STATE_SIZE, _BUFFER = 5, 4
_HAS_BUFFER, _LOW_HALF, _HALF_BITS = np.uint64(2**32), np.uint64(2**32 - 1), np.uint64(32)
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_INT64, _INT128 = ir.IntType(64), ir.IntType(128)


def _create_hash_constants(first: int, multiplier: int, count: int) -> np.ndarray:
    return np.array([first * multiplier**power % 2**32 for power in range(count + 1)], np.uint32)


# The constants of `numpy.random.SeedSequence`, whose entropy pool has four 32-bit words.
_POOL_SIZE = 4
_INPUT_CONSTANTS = _create_hash_constants(0x43B0D7E5, 0x931E8875, _POOL_SIZE**2)
_OUTPUT_CONSTANTS = _create_hash_constants(0x8B51F9DD, 0x58F38DED, 2 * _POOL_SIZE)
_MIX_LEFT, _MIX_RIGHT = np.uint32(0xCA01F9DD), np.uint32(0x4973F715)


def create_states(seed: int, numbers: Sequence[int]) -> np.ndarray:
    """The state of `default_rng([seed, number])` for each number. `seed` is below 2**32."""
    pool = np.zeros((_POOL_SIZE, len(numbers)), np.uint32)
    pool[0], pool[1:3] = seed, np.array(numbers, "<u8").view("<u4").reshape(-1, 2).T
    pool = _hash_words(pool, _INPUT_CONSTANTS[: _POOL_SIZE + 1])
    for source in range(_POOL_SIZE):
        others = np.arange(_POOL_SIZE) != source
        constants = _INPUT_CONSTANTS[_POOL_SIZE + source * (_POOL_SIZE - 1) :][:_POOL_SIZE]
        mixed = _MIX_LEFT * pool[others] - _MIX_RIGHT * _hash_words(pool[source], constants)
        pool[others] = mixed ^ mixed >> 16
    words = _hash_words(np.tile(pool, (2, 1)), _OUTPUT_CONSTANTS).astype(np.uint64)
    seed_high, seed_low, stream_high, stream_low = words[::2] | words[1::2] << 32

    states = np.zeros((len(numbers), _STATE_SIZE), np.uint64)
    states[:, 2], states[:, 3] = stream_low << 1 | 1, stream_high << 1 | stream_low >> 63
    states[:, 0] = states[:, 2] + seed_low
    states[:, 1] = states[:, 3] + seed_high + (states[:, 0] < seed_low)
    _advance_states(states)
    return states


def copy_states(generators: Sequence[np.random.Generator]) -> np.ndarray:
    """The current states of NumPy's own generators."""
    rows = []
    for generator in generators:
        state = generator.bit_generator.state
        words = [divmod(state["state"][name], 2**64)[::-1] for name in ("state", "inc")]
        rows.append([*words[0], *words[1], state["has_uint32"] * (2**32 + state["uinteger"])])
    return np.array(rows, np.uint64)


def _hash_words(words: np.ndarray, constants: np.ndarray) -> np.ndarray:
    """Row `i` of the result uses `constants[i]` and `constants[i + 1]`."""
    hashed = (words ^ constants[:-1, None]) * constants[1:, None]
    return hashed ^ hashed >> 16


@_intrinsic
def _draw_uint64(_: Any, state: Any) -> Any:
    """One step of PCG64 XSL-RR. Numba has no 128-bit integers, and LLVM does."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(state)(context, builder, values[0]).data
        pointer = builder.bitcast(data, _INT128.as_pointer())
        increment = builder.load(builder.gep(pointer, [_INT64(1)]), align=8)
        product = builder.mul(builder.load(pointer, align=8), _INT128(_MULTIPLIER))
        builder.store(value := builder.add(product, increment), pointer, align=8)
        high = builder.trunc(builder.lshr(value, _INT128(64)), _INT64)
        folded = builder.xor(high, builder.trunc(value, _INT64))
        function_type = ir.FunctionType(_INT64, [_INT64] * 3)
        rotate_right = builder.module.declare_intrinsic("llvm.fshr", [_INT64], function_type)
        return builder.call(rotate_right, [folded, folded, builder.lshr(high, _INT64(58))])

    return types.uint64(state), emit


@_intrinsic
def _multiply_high(_: Any, left: Any, right: Any) -> Any:
    """The upper 64 bits of `left * right`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        product = builder.mul(*(builder.zext(value, _INT128) for value in values))
        return builder.trunc(builder.lshr(product, _INT128(64)), _INT64)

    return types.int64(types.uint64, types.uint64), emit


@kernel
def _advance_states(states: np.ndarray) -> None:
    for row in range(len(states)):
        _draw_uint64(states[row])


@inner
def _draw_uint32(state: np.ndarray) -> np.uint64:
    value = state[_BUFFER]
    if value:
        state[_BUFFER] = 0
    else:
        value = _draw_uint64(state)
        state[_BUFFER] = value >> _HALF_BITS | _HAS_BUFFER
    return value & _LOW_HALF


@inner
def draw_uniform(state: np.ndarray) -> float:
    """`Generator.random()`."""
    return to_int64(_draw_uint64(state) >> np.uint64(11)) * 2.0**-53


@inner
def draw_integer(state: np.ndarray, count: int) -> int:
    """`Generator.integers(count)`, by Lemire's method. A count of 1 consumes no draw."""
    if count <= 1:
        return 0
    bound, is_narrow = np.uint64(count), count <= 2**32
    while True:
        if is_narrow:
            value = _draw_uint32(state) << _HALF_BITS
            remainder, modulus = value * bound >> _HALF_BITS, _HAS_BUFFER
        else:
            value = _draw_uint64(state)
            remainder, modulus = value * bound, np.uint64(0)  # 2**64 wraps to 0.
        if remainder >= bound or remainder >= (modulus - bound) % bound:
            return _multiply_high(value, bound)


@inner
def draw_permutation(state: np.ndarray, count: int, output: np.ndarray) -> None:
    """`output[:count] = Generator.permutation(count)`."""
    for index in range(count):
        output[index] = index
    last, mask = count - 1, 2**32 - 1
    while last > 0:
        while mask >> 1 >= last:
            mask >>= 1
        # A rejected draw swaps `last` with itself, which avoids an unpredictable branch.
        drawn = to_int64(_draw_uint32(state)) & mask
        other = drawn if drawn <= last else last
        output[last], output[other] = output[other], output[last]
        last -= drawn <= last


@inner
def draw_poisson(state: np.ndarray, mean: float) -> int:
    """`Generator.poisson(mean)`: Knuth's product below 10, else Hörmann's transformed rejection."""
    if mean < 10:
        count, product, limit = 0, draw_uniform(state), math.exp(-mean)
        while product > limit:
            count, product = count + 1, product * draw_uniform(state)
        return count
    b = 0.931 + 2.53 * math.sqrt(mean)
    a, scale, squeeze = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4), 0.9277 - 3.6224 / (b - 2)
    while True:
        u = draw_uniform(state) - 0.5
        v, margin = draw_uniform(state), 0.5 - abs(u)
        count = math.floor((2 * a / margin + b) * u + mean + 0.43)
        if margin >= 0.07 and v <= squeeze:
            return count
        if count >= 0 and (margin >= 0.013 or v <= margin):
            log_height = math.log(v) + math.log(scale) - math.log(a / (margin * margin) + b)
            if log_height <= count * math.log(mean) - mean - math.lgamma(count + 1.0):
                return count


@inner
def draw_sample_counts(
    state: np.ndarray, population: int, size: int, scratch: np.ndarray, counts: np.ndarray
) -> None:
    """How often each value occurs in `Generator.choice(population, size, size > population)`."""
    for value in range(population):
        scratch[value], counts[value] = value, 0
    if size > population:
        for _ in range(size):
            counts[draw_integer(state, population)] += 1
    elif population > 10_000 and size > population // 50:  # NumPy shuffles the tail of a range.
        for last in range(population - 1, population - size - 1, -1):
            index = draw_integer(state, last + 1)
            counts[scratch[index]], scratch[index] = 1, scratch[last]
    else:  # NumPy runs Floyd's algorithm, and then shuffles the sample.
        for last in range(population - size, population):
            value = draw_integer(state, last + 1)
            counts[last if counts[value] else value] = 1
        for count in range(size, 1, -1):
            draw_integer(state, count)


@kernel
def fill_integers(states: np.ndarray, count: int, output: np.ndarray) -> None:
    """Draws one integer below `count` for each row."""
    for row in range(len(states)):
        output[row] = draw_integer(states[row], count)
