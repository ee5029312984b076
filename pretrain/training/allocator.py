"""Lets each step on a CPU reuse the memory of the one before.

XLA allocates a step's scratch space anew each time. glibc maps so large a block afresh, and
faulting in its pages takes about a tenth of the step.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import jax

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Where glibc's own adjustment ends. Setting any parameter turns that off.
_USUAL = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
_users = 0


@contextmanager
def keeping_memory() -> Iterator[None]:
    """Freed memory stays with the process until the outermost of these ends."""
    global _users
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    library = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        library.mallopt(*setting)
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            for setting in _USUAL.items():
                library.mallopt(*setting)
            library.malloc_trim(0)
