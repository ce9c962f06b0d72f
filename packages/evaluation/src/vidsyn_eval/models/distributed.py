"""Sharding and synchronization across the processes of `accelerate launch`, with a single-process fallback."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

lazy from accelerate import PartialState
lazy from accelerate.utils import gather_object, parse_flag_from_env

from drivegaze.utils.errors import InputError

_BARRIER_TIMEOUT = timedelta(days=7)
"""The processes synchronize only before and after their work, and one machine may be much slower than another."""


class DistributedContext:
    """The rank and the device of this process. Unless `is_enabled`, it works alone even if it was launched."""

    def __init__(self, device: str, is_enabled: bool = True) -> None:
        self.rank, self.world_size, self.device, self._state = 0, 1, device, None
        if is_enabled and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            use_cpu = device == "cpu" or parse_flag_from_env("ACCELERATE_USE_CPU")
            self._state = state = PartialState(cpu=use_cpu, timeout=_BARRIER_TIMEOUT)
            self.rank, self.world_size = state.process_index, state.num_processes
            self.device = str(state.device) if device in ("auto", "cuda") else device

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def wait_for_everyone(self) -> None:
        """Block until all processes have called this method."""
        if self._state:
            self._state.wait_for_everyone()

    def gather_values[T](self, value: T) -> list[T]:
        """Return the `value` of every process, in order of rank. All processes must call this method."""
        return gather_object([value]) if self._state else [value]

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on every process if the block raised on any, so that none waits for a process that has failed."""
        try:
            yield
        except Exception as error:
            self.gather_values(str(error) if isinstance(error, InputError) else repr(error))
            raise
        for rank, message in enumerate(self.gather_values(None)):
            if message is not None:
                raise InputError(f"Process {rank} failed: {message}")

    def destroy_process_group(self) -> None:
        """End the communication between the processes. Otherwise NCCL prints a warning at exit."""
        if self._state:
            self._state.destroy_process_group()

    def get_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return the items that this process handles."""
        return items[self.rank :: self.world_size]
