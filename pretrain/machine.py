"""How much memory and how many cores this process may take."""

import os
import resource
from contextlib import suppress
from pathlib import Path

_CONTAINERS_LIMIT = Path("/sys/fs/cgroup/memory.max")


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    """In bytes: the machine's, or less under `ulimit` or in a container."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):  # It reads "max" where there is none.
        limits.append(int(_CONTAINERS_LIMIT.read_text()))
    return min(limit for limit in limits if limit != resource.RLIM_INFINITY)
