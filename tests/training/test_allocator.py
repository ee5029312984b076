import platform
import resource

import jax
import numpy as np
import pytest

from pretrain.training.allocator import keeping_memory


def faults_of_a_large_block():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    np.frombuffer(bytearray(2**26), np.uint8)[::4096] = 1
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's allocator that is set")
def test_large_blocks_are_reused_until_the_outermost_use_ends():
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator has an allocator of its own")
    with keeping_memory():
        with keeping_memory():
            faults_of_a_large_block()
        kept = faults_of_a_large_block()
    assert kept < faults_of_a_large_block() / 4
