"""Reading files on a few threads, with a bounded lookahead."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREAD_COUNT = min(4, os.cpu_count() or 1)


def prefetch_items(
    read: Callable[[Item], Result], items: Iterable[Item], threads: int = THREAD_COUNT
) -> Iterator[Future[Result]]:
    """Yield a future of `read(item)` for each of `items`, in order, at most `threads` items ahead of the consumer."""
    pool, pending = ThreadPoolExecutor(threads), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > threads:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        # After an error, the garbage collector may run this block in a starting thread, where waiting would deadlock.
        pool.shutdown(wait=False)
