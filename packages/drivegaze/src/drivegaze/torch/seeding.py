"""Random generators that depend only on the seed, the epoch and the item index, and not on any process's state."""

import os
from typing import Any

import numpy as np
import torch

from drivegaze.utils.errors import InputError

_MAX_RANKS_PER_MACHINE = 256


class EpochSeeder:
    """Creates the generator of each item. Until `set_epoch` is called, an item's epoch is its count of earlier fetches.

    The epochs and the counts are in shared memory, because DataLoader workers hold copies of all other state. Ranks
    that inherit one dataset object share this memory too and may be in different epochs, so each has its own entry.
    """

    def __init__(self, seed: int | None, item_count: int) -> None:
        self.seed = (torch.initial_seed() if seed is None else seed) % (1 << 64)
        self._fallback_rank = int(os.environ.get("RANK", "0"))
        self._epochs = torch.full((_MAX_RANKS_PER_MACHINE,), -1).share_memory_()
        self._fetch_counts = torch.zeros(item_count, dtype=torch.int32).share_memory_()

    @property
    def _rank(self) -> int:
        return torch.distributed.get_rank() if _is_distributed() else self._fallback_rank

    def __getstate__(self) -> dict[str, Any]:
        """Store the current rank, because a spawned worker does not belong to the process group."""
        return vars(self) | {"_fallback_rank": self._rank}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Share the tensors again, because copying or pickling a shared tensor gives a private one."""
        vars(self).update(state)
        self._epochs.share_memory_()
        self._fetch_counts.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of this rank, or of all ranks if there is no process group."""
        if epoch < 0:
            raise InputError(f"`epoch` must be >= 0, got {epoch}.")
        self._epochs[self._rank % _MAX_RANKS_PER_MACHINE if _is_distributed() else slice(None)] = epoch

    def create_rng(self, index: int) -> np.random.Generator:
        """Return the generator for one fetch of the item `index`."""
        epoch, rank = int(self._epochs[self._rank % _MAX_RANKS_PER_MACHINE]), 0
        if epoch < 0:
            # Ranks count separately. Without `rank` in the key, two ranks would sample an item identically.
            fetch_counts = self._fetch_counts.numpy()
            epoch, rank = int(fetch_counts[index]), self._rank
            fetch_counts[index] += 1
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch, rank, index)))


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
