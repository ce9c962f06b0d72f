"""Measuring the memory of tensor computations, which also works on fake tensors that have shapes but no values."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

USABLE_FRACTION = 0.8
"""The fraction of device memory for tensors. The rest is reserved for fragmentation and kernel workspaces."""


class PeakMemory(TorchDispatchMode):
    """A context whose `peak` is the maximum size in bytes of the live tensors that were created within it."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._allocated_bytes = 0
        self._tracked_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An input that is not yet tracked was allocated before the context was entered.
        self._tracked_storages.update(argument.untyped_storage() for argument in args if isinstance(argument, Tensor))
        result = function(*args, **kwargs or {})
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, Tensor) and (storage := output.untyped_storage()) not in self._tracked_storages:
                self._tracked_storages.add(storage)
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return result

    def _add_bytes(self, byte_count: int) -> None:
        self._allocated_bytes += byte_count
        self.peak = max(self.peak, self._allocated_bytes)


def count_bytes(module: nn.Module) -> int:
    """Return the size of the parameters and buffers of `module`."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def emulate_cuda_autocast(module: nn.Module) -> None:
    """Run the built-in normalization layers of `module` in float32, as CUDA's autocast does and the CPU's does not."""
    for layer in module.modules():
        if type(layer) in (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())


def get_free_bytes(device: torch.device) -> int | None:
    """Return the memory of a CUDA device that other processes do not hold, or None for any other device."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) if device.type == "cuda" else None
