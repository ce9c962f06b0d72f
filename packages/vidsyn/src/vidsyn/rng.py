"""Random tensors that depend on each sample's own seed, not on its batch or its process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def seed_default_generator(seed: int) -> Iterator[None]:
    """Seed the default generator for initializing weights, and restore the caller's random state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class PerSampleGenerator:
    """A batch of generators, one for each of `seeds`. Each method returns (batch, *shape) on `device`."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self.device = device
        self._generators = [
            torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed) for seed in seeds
        ]

    def _sample_tensor(self, function: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        return torch.stack([function(tuple(shape), generator=rng, device=self.device) for rng in self._generators])

    def sample_normal(self, shape: Sequence[int]) -> Tensor:
        """Sample from the standard normal distribution."""
        return self._sample_tensor(torch.randn, shape)

    def sample_uniform(self, shape: Sequence[int]) -> Tensor:
        """Sample from the standard uniform distribution."""
        return self._sample_tensor(torch.rand, shape)

    def sample_gumbel(self, shape: Sequence[int]) -> Tensor:
        """Sample from the standard Gumbel distribution."""
        return -(-self.sample_uniform(shape).clamp_min(1e-20).log()).log()


class BufferedGenerator(PerSampleGenerator):
    """Returns the values of `PerSampleGenerator` in fixed tensors, so that a CUDA graph can read them.

    The first pass records which tensors are requested. `reset_seeds` then fills them for each later pass.
    """

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        super().__init__(seeds, device)
        self._buffers: list[tuple[Callable[..., Tensor], Tensor]] = []
        self._next_index = 0

    def reset_seeds(self, seeds: Sequence[int]) -> None:
        """Refill the recorded tensors from `seeds`."""
        for rng, seed in zip(self._generators, seeds, strict=True):
            rng.manual_seed(seed)
        for function, buffer in self._buffers:
            buffer.copy_(super()._sample_tensor(function, buffer.shape[1:]))

    def start_pass(self) -> None:
        """Reset the buffer index, so that the next request returns the first recorded tensor."""
        self._next_index = 0

    def _sample_tensor(self, function: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        if self._next_index == len(self._buffers):
            self._buffers.append((function, super()._sample_tensor(function, shape)))
        self._next_index += 1
        return self._buffers[self._next_index - 1][1]
