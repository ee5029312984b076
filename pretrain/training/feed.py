"""Each host reads its own rows of a batch, and sends them to its devices ahead of the step."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from threading import Event
from typing import Any

from jax.sharding import Mesh

from pretrain.data.ranges import Overlapped
from pretrain.data.stream import TokenStream
from pretrain.machine import count_usable_cores
from pretrain.training.sharding import batch_sharding, place_batch
from pretrain.training.task import Batch, HostBatch

Rows = Sequence[Any]
"""Whatever says what each row of a batch is to hold, such as its number."""
Reader = Callable[[Rows], HostBatch]

_AHEAD = 4
_AHEAD_IN_A_BUCKET = 8  # Now and then a request takes many times as long as the others.


@dataclass(frozen=True)
class _Waiting:
    """A reader that spends most of its time waiting for a bucket."""

    read: Reader

    def __call__(self, numbers: Sequence[int]) -> HostBatch:
        return self.read(numbers)


def reader_of(stream: TokenStream, read: Reader) -> Reader:
    """Tells `prefetch` where the rows of `read` come from."""
    return _Waiting(read) if stream.is_remote else read


@cache
def own_rows(mesh: Mesh, batch_size: int) -> list[int]:
    """The places in a batch of the rows that this host's devices work on."""
    parts = batch_sharding(mesh).addressable_devices_indices_map((batch_size,)).values()
    return sorted({row for part in parts if part for row in range(batch_size)[part[0]]})


def numbered(batch_size: int, batch: int) -> range:
    return range(batch * batch_size, (batch + 1) * batch_size)


def _own(rows: Rows, mesh: Mesh) -> Rows:
    return [rows[place] for place in own_rows(mesh, len(rows))]


def fetch(read: Reader, batches: Iterable[Rows], mesh: Mesh) -> Iterator[Batch]:
    """Reads each batch in its turn, for where there is nothing to overlap that with."""
    return (place_batch(read(_own(rows, mesh)), mesh) for rows in batches)


def prefetch(
    read: Reader, batches: Iterable[Rows], mesh: Mesh, worker_count: int | None = None
) -> Generator[Batch, None, None]:
    """Yields the batches in order. A failed read is raised in its turn.

    `worker_count` threads each build whole batches, so `read` must be thread-safe. The default is
    one for each core, up to `_AHEAD`.
    """
    overlapped = Overlapped(read) if isinstance(read, _Waiting) else None
    pool = ThreadPoolExecutor(worker_count or min(count_usable_cores(), _AHEAD), "prefetch")
    pending: deque[Future[Batch]] = deque()
    first_is_read = Event()

    def load_batch(finish_read: Callable[[], HostBatch], is_first: bool) -> Batch:
        # The first read builds the reader's lazy tables. Concurrent ones would each build them.
        if not is_first:
            first_is_read.wait()
        try:
            return place_batch(finish_read(), mesh)
        finally:
            first_is_read.set()

    try:
        for index, rows in enumerate(batches):
            local_rows = _own(rows, mesh)
            finish_read = overlapped.begin(local_rows) if overlapped else partial(read, local_rows)
            pending.append(pool.submit(load_batch, finish_read, index == 0))
            if len(pending) > (_AHEAD_IN_A_BUCKET if overlapped else _AHEAD):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if overlapped:
            overlapped.close()
        pool.shutdown(cancel_futures=True)
