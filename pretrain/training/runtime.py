"""How JAX is set up for this process: where programs run, and where compiled ones are kept."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache

from pretrain.files import cache_folder
from pretrain.hosts import gather

_ENTRY = "-cache"  # How the names of compiled programs end.
_read_compiled = compilation_cache.get_executable_and_time


def set_up_jax() -> None:
    """Call it before JAX opens its devices."""
    use_compile_cache()
    # For `keeping_memory`: only the main thread's heap can hold large blocks.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def agree_on_compile_cache() -> None:
    """GPU hosts share out the tuning of kernels, and would wait for one that has no need to.

    Only process 0 writes to the cache, so that happens wherever each host has its own.
    """
    if jax.process_count() == 1:
        return
    folder = jax.config.values["jax_compilation_cache_dir"]
    names = sorted(path.name for path in Path(folder).glob(f"*{_ENTRY}")) if folder else []
    if len(set(gather(hashlib.sha256(str(names).encode()).hexdigest()))) > 1:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def _read_or_delete(key: str, *more: Any, **options: Any) -> Any:
    """A kill or a full disk leaves half an entry, which JAX would never replace."""
    try:
        return _read_compiled(key, *more, **options)
    except Exception:  # Each compressor and each runtime has its own.
        with suppress(OSError):
            epath.Path(jax.config.values["jax_compilation_cache_dir"], key + _ENTRY).unlink()
        return None, None


def use_compile_cache() -> None:
    """Keeps compiled programs between runs, in the user's own folder if JAX was given one."""
    compilation_cache.get_executable_and_time = _read_or_delete  # type: ignore[assignment]
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
