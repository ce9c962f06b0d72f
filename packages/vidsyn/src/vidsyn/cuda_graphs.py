"""Replaying a function as a CUDA graph, which replaces thousands of kernel launches with one."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

logger = logging.getLogger(__name__)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Run the block on the stream that captures graphs, ordered after and before the work on the current stream.

    Autograd and DDP remember the stream on which they first ran, and the default stream cannot take part in a capture.
    """
    stream, current_stream = _get_capture_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current_stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current_stream.wait_stream(stream)


class GraphedFunction[T]:
    """Calls `function` eagerly `warmup_count` times, then captures it and replays the capture on every later call.

    `function` must read its inputs from fixed tensors and never synchronize with the host. Each replay overwrites the
    previous result. If `is_enabled` is False or the capture fails, every call is eager.
    """

    def __init__(self, function: Callable[[], T], device: torch.device, is_enabled: bool, warmup_count: int) -> None:
        self._function, self._device, self._remaining_warmup_count = function, device, warmup_count
        self.is_enabled = is_enabled
        self._capture: tuple[torch.cuda.CUDAGraph, T] | None = None

    def __call__(self) -> T:
        if not self.is_enabled:
            return self._function()
        with use_capture_stream(self._device):
            self._remaining_warmup_count -= 1
            if self._remaining_warmup_count < 0 and self._capture is None:
                self._try_capture()
            if self._capture is None:
                return self._function()
            graph, result = self._capture
            graph.replay()
            return result

    def release_graph(self) -> None:
        """Free the graph's memory for other work. The next call captures again."""
        self._capture = None

    def _try_capture(self) -> None:
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(self._device)
        try:
            # Loader and checkpoint threads may call CUDA meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = self._function()
            self._capture = graph, result
        except RuntimeError as error:
            self.is_enabled = False
            reason = str(error.__context__ or error).splitlines()[0]
            logger.warning(f"CUDA graph capture failed, so kernels are launched one by one, which is slower: {reason}")


def copy_tensors(targets: Any, sources: Any) -> None:
    """Copy each tensor in the nested containers `sources` into the tensor at the same position in `targets`."""
    for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
        if isinstance(target, Tensor):
            target.copy_(source, non_blocking=True)
