"""Compiling loops with Numba, and keeping the result between runs."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

Decorator = Callable[..., Any]


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first sets up its compiler and allocator, and imports SciPy's BLAS.

        That is half of a short process, and a kernel that is compiled already needs none of it.
        """
        return self._load_overload(signature, context)


def compilers(shared_source: str, **options: Any) -> tuple[Decorator, Decorator]:
    """A decorator for kernels, and one for the inner functions that only compiled code calls.

    Both may call those in the file `shared_source`. An inner function has no entry from Python and
    no cache of its own, so it compiles sooner.

    A kernel checks no bounds. It allocates nothing, so it counts no references, which threads
    would fight over.
    """
    options |= {"nogil": True, "_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
    shared = zlib.crc32(Path(shared_source).read_bytes())

    def kernel(function: Any) -> Any:
        # Numba notices only changes to a kernel's own file, but also compiles in what that file
        # imports. It files the code under the function's name.
        imported = [
            getattr(value, "_fields", value)
            for value in function.__globals__.values()
            if isinstance(value, int | float) or hasattr(value, "_fields")
        ]
        function.__qualname__ += f"_{zlib.crc32(repr(imported).encode(), shared):08x}"
        compiled = numba.njit(**options)(function)
        # In many containers, neither the package's folder nor the user's is writable.
        with suppress(RuntimeError):
            compiled._cache = _Cache(function)
        return compiled

    return kernel, numba.njit(no_cpython_wrapper=True, **options)
