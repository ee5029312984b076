"""What the processes of a job do together. Each must make the same calls in the same order."""

import itertools
import json
import logging
import os
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pretrain.errors import Interrupted, PeerLost, UserError
from pretrain.files import Location, make_folder, remove
from pretrain.hosts.cluster import ClusterSettings, connect
from pretrain.hosts.watch import Watch, is_fault, processes
from pretrain.version import VERSION

PROBE = ".pretrain-probe-"
_GLOO = re.compile("[A-Z_]+: .*[Gg]loo")

_watch: Watch | None = None
_jobs = itertools.count()
_meetings = itertools.count()


def is_leader() -> bool:
    """Whether this is the process that writes the logs and the run's records."""
    return global_state.process_id == 0


@contextmanager
def joined(settings: ClusterSettings) -> Iterator[None]:
    """Runs the block as one of a job's processes. If it fails in any, it ends in all.

    Those that can still raise do so. One that waits in a collective has to be ended from outside.
    """
    global _watch, _meetings
    connect(settings)
    if (count := global_state.num_processes) == 1 or _watch:
        yield
        return
    prefix, me = f"pretrain/{next(_jobs)}", global_state.process_id
    _watch = watch = Watch(global_state.client, prefix, me, count, settings.peer_timeout)
    _meetings = itertools.count()
    logger = logging.getLogger("pretrain")
    level = logger.level
    logger.setLevel(level if is_leader() else logging.ERROR)
    try:
        with reporting(), _stdout_to_stderr():
            agree({"the version of pretrain": VERSION, "the version of jax": jax.__version__})
            try:
                yield
            except Interrupted:
                gather(None)
                raise
            gather(None)
    finally:
        if isinstance(watch.failure, PeerLost):
            threading.Event().wait()  # For the watch: JAX would wait at exit for the lost process.
        if watch.failure:
            try:
                watch.client.wait_at_barrier(f"{prefix}/left", 60_000)
            except jax.errors.JaxRuntimeError:
                threading.Event().wait()
        watch.stop()
        logger.setLevel(level)
        _watch = None


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo prints each connection that it makes, and stdout is for results."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextmanager
def reporting() -> Iterator[None]:
    """Tells the others of a failure at once, ahead of any cleaning up that waits for them."""
    try:
        yield
    except Interrupted:
        raise
    except BaseException as error:
        if _watch and _watch.failure is None:
            said = str(error).partition("\n")[0]
            # A chip that is taken away shows as any error of the runtime, and gloo's as ValueError.
            # While the devices start, JAX turns the former into a RuntimeError.
            inner = error.__context__ if type(error) is RuntimeError else error
            if isinstance(inner, jax.errors.JaxRuntimeError) or _GLOO.match(said):
                _watch.report(PeerLost(f"Another process or a device was lost: {said[:300]}"))
            else:
                _watch.report(error)
                if is_fault(error):
                    # The watch may end this process before Python prints the traceback.
                    logging.getLogger(__name__).exception("Process %d failed", _watch.me)
        raise


def gather(value: Any) -> list[Any]:
    """Waits for every process, and returns each one's value. They travel as JSON."""
    if _watch is None:
        return [value]
    client, folder = _watch.client, f"{_watch.prefix}/meeting/{next(_meetings)}/"
    client.key_value_set(f"{folder}{_watch.me}", json.dumps(value))
    tick()
    values: list[Any] = []
    with ticking():  # Serving a few hundred waiting processes keeps the coordinator busy.
        while len(values) < _watch.count:
            try:
                value = client.blocking_key_value_get(f"{folder}{len(values)}", 500)
                values.append(json.loads(value))
            except jax.errors.JaxRuntimeError:
                if _watch.failure:
                    raise _watch.failure from None
    return values


def agree(values: Mapping[str, Any]) -> None:
    """Refuses a job whose processes do not all have these values. The keys name them to users."""
    first, *others = gather(dict(values))
    for process, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise UserError(
                    f"The processes disagree on {name}: {first.get(name)} in process 0, and"
                    f" {theirs.get(name)} in process {process}. All must run the same command on"
                    " the same files."
                )


def check_shared(folder: Location) -> None:
    """Refuses a folder in which a process does not see what the next one writes."""
    if _watch is None:
        return
    probe = folder / f"{PROBE}{secrets.token_hex(8)}"
    make_folder(folder)
    probe.write_bytes(b"")
    try:
        names = gather(probe.name)
        seen = gather((folder / names[(_watch.me + 1) % _watch.count]).exists())
    finally:
        with suppress(OSError, UserError):
            remove(probe)
    if blind := [process for process, saw in enumerate(seen) if not saw]:
        raise UserError(
            f"--out {folder} is not shared. {processes(blind)} cannot see what another writes"
            " there. Use a gs:// bucket, or a file system that all hosts mount."
        )


def delete_probes(folder: Location) -> None:
    """Those that a kill has left. Only the job that holds the folder may do this."""
    for probe in [path for path in folder.iterdir() if path.name.startswith(PROBE)]:
        remove(probe)


def tick() -> None:
    """Notes that this process has come a little further."""
    if _watch:
        _watch.ticks += 1


@contextmanager
def ticking(expected: bool = True) -> Iterator[None]:
    """In this block only ticks count as progress, since a hung collective may keep a core busy."""
    if (watch := _watch) is None:
        yield
        return
    before, watch.only_ticks = watch.only_ticks, expected
    try:
        yield
    finally:
        watch.only_ticks = before


def vote(mesh: Mesh, ballot: Callable[[], Sequence[int]]) -> Callable[[], list[int]]:
    """Starts to find the highest of each of the processes' numbers. The result waits for them.

    It is a collective on the devices, queued between steps, so all learn it at the same step.
    """
    if _watch is None:
        return lambda: list(ballot())
    own = np.array([ballot()], np.int32)
    rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    ballots = jax.make_array_from_callback((mesh.size, own.shape[1]), rows, lambda _: own)
    tick()
    result = _highest(mesh)(ballots)
    return lambda: result.tolist()


@cache
def _highest(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.jit(lambda ballots: ballots.max(0), out_shardings=everywhere)
