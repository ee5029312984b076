"""Work for several cores. The compiled loops release the interpreter's lock."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from pretrain.machine import count_usable_cores


def usable_threads(asked: int = 0) -> int:
    """More threads than cores would only push each other's rows out of the caches."""
    return min(asked or 2**16, count_usable_cores())


def in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`map` on several threads, which stay only a few items ahead of the reader."""
    if threads == 1:
        yield from map(function, items)
        return
    pool, running = ThreadPoolExecutor(threads), deque[Future[Result]]()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
