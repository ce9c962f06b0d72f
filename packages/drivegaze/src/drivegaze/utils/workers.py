"""A process pool that needs no `__main__` guard in scripts and does not fork a multithreaded process."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from multiprocessing import resource_tracker
from typing import TypeVar

import loky
from threadpoolctl import ThreadpoolController

from drivegaze.utils.commands import SINGLE_THREAD_ENVIRONMENT, block_pandas_import
from drivegaze.utils.errors import InputError
from drivegaze.utils.logging import show_progress

Task = TypeVar("Task")
Result = TypeVar("Result")

_MALLOC_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(64 << 20), "MALLOC_MMAP_THRESHOLD_": str(16 << 20)}
"""Stops glibc from returning each frame's arrays to the kernel, which would zero the pages again for the next frame."""
_MIN_BATCHES_PER_WORKER = 8


class WorkerPool:
    """A pool of `count` processes (one per core if None), which start on first use."""

    def __init__(self, count: int | None = None) -> None:
        if count is not None and count < 1:
            raise InputError(f"--workers must be at least 1, got {count}.")
        self.count: int = count or loky.cpu_count()
        self._pool: loky.ProcessPoolExecutor | None = None
        self._existing_threads = set(threading.enumerate())

    @cached_property
    def _thread_controller(self) -> ThreadpoolController:
        """Creating a controller scans all loaded libraries, which takes longer than a small job."""
        return ThreadpoolController()

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            # After an error, workers must stop writing at once; after success, they are idle.
            self._pool.shutdown(wait=True, kill_workers=True)
            # loky's feeder thread frees the semaphores. If Python exits before that, it warns of a leak.
            for thread in set(threading.enumerate()) - self._existing_threads:
                if thread.name == "QueueFeederThread":
                    thread.join(1)

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        description: str,
        *,
        small: bool = False,
        max_batch_size: int = 1,
    ) -> Iterator[Result]:
        """Yield `function(task)` for `tasks` in order. A `small` job runs in this process unless workers exist.

        A message to a worker costs about a millisecond, so short tasks can be sent up to `max_batch_size` at a time.
        """
        if not tasks:
            return
        is_serial = self.count == 1 or len(tasks) < 2 or multiprocessing.current_process().daemon
        if is_serial or (small and self._pool is None):
            with self._thread_controller.limit(limits=1):
                yield from show_progress(map(function, tasks), description, len(tasks))
            return
        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(
                self.count,
                initializer=_initialize_worker,
                initargs=(os.getpid(),),
                env=SINGLE_THREAD_ENVIRONMENT | _MALLOC_ENVIRONMENT,
            )
        batch_size = max(1, min(max_batch_size, len(tasks) // (_MIN_BATCHES_PER_WORKER * self.count)))
        batches = list(split_into_batches(tasks, lambda _: 1, batch_size))
        try:
            # Not `map`: it cancels the waiting tasks after an error, and loky cannot shut down with cancelled ones.
            with _block_interrupts():
                futures = deque(self._pool.submit(_run_batch, function, batch) for batch in batches)
            results = chain.from_iterable(futures.popleft().result() for _ in batches)
            yield from show_progress(results, description, len(tasks))
        except BrokenProcessPool:
            raise InputError(
                "A worker process terminated, possibly out of memory. Try again with fewer --workers."
            ) from None


def split_into_batches(tasks: Iterable[Task], get_cost: Callable[[Task], int], cost_limit: int) -> Iterator[list[Task]]:
    """Yield consecutive `tasks` in lists, each of which ends with the task that brings its cost up to `cost_limit`."""
    batch, cost = [], 0
    for task in tasks:
        batch.append(task)
        if (cost := cost + get_cost(task)) >= cost_limit:
            yield batch
            batch, cost = [], 0
    if batch:
        yield batch


def _run_batch(function: Callable[[Task], Result], tasks: list[Task]) -> list[Result]:
    return [function(task) for task in tasks]


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Block SIGINT, so that new workers inherit the mask and are not interrupted during imports. Not on Windows."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # loky needs it, and starting it would reset the mask
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(parent_pid: int) -> None:
    """Ignore Ctrl-C, which the parent process handles, and exit if the parent is killed."""

    def wait_for_parent_exit() -> None:
        if sys.platform == "win32" and (process := multiprocessing.parent_process()):
            process.join()  # on Windows, getppid() does not change when the parent exits
        else:
            while os.getppid() == parent_pid:
                time.sleep(0.2)
        os._exit(1)

    block_pandas_import()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
