"""The kernels' random generator yields the same values as NumPy's."""

import numba
import numpy as np
import pytest

from pretrain.data.kernels.permutation import fill_permutations
from pretrain.data.kernels.random import (
    copy_states,
    create_states,
    draw_poisson,
    draw_sample_counts,
    draw_uniform,
    fill_integers,
)

NUMBERS = [*range(200), 2**32 - 1, 2**32, 2**40 + 5, 2**64 - 1]


def create_both(seed):
    return create_states(seed, NUMBERS), [np.random.default_rng([seed, n]) for n in NUMBERS]


@pytest.mark.quick
@pytest.mark.parametrize("seed", [0, 7, 2**32 - 1])
def test_integers_equal_numpys_on_both_sides_of_32_bits(seed):
    states, generators = create_both(seed)
    output = np.empty(len(NUMBERS), np.int64)
    # About half of the draws below 2**31 + 1 are rejected, and a quarter of those below 2**62 + 1.
    for count in (1, 2, 1000, 2**31 + 1, 2**32 - 1, 2**32, 2**32 + 1, 2**62 + 1, 3):
        fill_integers(states, count, output)
        assert output.tolist() == [generator.integers(count) for generator in generators]


def test_permutations_and_uniform_samples_equal_numpys_when_interleaved():
    states, generators = create_both(3)
    draw = numba.njit(lambda state: draw_uniform(state))
    for count in (0, 1, 2, 3, 16, 17, 512):
        fill_permutations(states, output := np.empty((len(NUMBERS), count), np.int32))
        assert output.tolist() == [each.permutation(count).tolist() for each in generators]
        assert list(map(draw, states)) == [generator.random() for generator in generators]


def test_poisson_samples_equal_numpys_for_both_algorithms():
    states, generators = create_both(4)
    draw = numba.njit(lambda state, mean: draw_poisson(state, mean))
    for mean in (1.0, 3.0, 9.99, 10.0, 37.5, 1e6) * 10:
        assert [draw(state, mean) for state in states] == [g.poisson(mean) for g in generators]


def test_samples_equal_numpys_and_leave_the_same_state():
    states, generators = create_both(5)
    draw = numba.njit(lambda state, n, k, a, b: draw_sample_counts(state, n, k, a, b))
    sizes = [(1, 0), (1, 1), (9, 9), (3, 8), (400, 50), (10_001, 200), (10_001, 201)]
    for population, size in [*sizes, (10_001, 10_001)]:
        scratch, counts = np.empty((2, population), np.int32)
        for state, generator in zip(states, generators, strict=True):
            draw(state, population, size, scratch, counts)
            expected = generator.choice(population, size, replace=size > population)
            assert np.array_equal(counts, np.bincount(expected, minlength=population))
        assert np.array_equal(states, copy_states(generators))
