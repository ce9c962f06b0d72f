"""Batches in reusable shared memory, which a DataLoader worker sends to the main process.

PyTorch copies every batch into new shared memory, whose page faults take longer than decoding a pack's frames. Here a
worker writes its items directly into the rows of the next batch, and reuses that batch's buffer once neither it nor the
receiving process has a tensor or view that refers to it. Any other tensor takes PyTorch's usual path.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

_MIN_POOLED_BYTES = 1 << 18
_MAX_POOLED_BUFFERS = 16
"""Enough for the three image tensors of each prefetched batch. A buffer that leaves the pool is freed as usual."""
_HEADER_BYTES = 64
"""The header holds the in-use flags of the worker and the receiver, and is padded to keep the data aligned."""
_WORKER_FLAG, _RECEIVER_FLAG = 0, 1


class WorkerItem(dict[str, Any]):
    """An item in a DataLoader worker. `default_collate` does not copy its tensors if they already form a batch."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _PooledBatch(torch.Tensor):
    """A batch in a pooled buffer. Operations on it return plain tensors, and so does sending it to another process."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    buffer: torch.Tensor
    rows: list[weakref.ref[np.ndarray]]
    """The rows that have been allocated. Each is alive while its item's tensor is."""


class _BatchPool:
    """A process's buffers, and the batches that its next items belong to."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []
        self._open_batches: dict[tuple[tuple[int, ...], torch.dtype], _PooledBatch] = {}
        self._batch_size = 0  # the previous batch's size, because a dataset has no access to its DataLoader
        self._lock = threading.Lock()

    def allocate_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return an uninitialized tensor for an item. In a worker with large batches, it is the next batch row."""
        byte_count, row = math.prod(shape) * dtype.itemsize, None
        if self._batch_size * byte_count >= _MIN_POOLED_BYTES:
            with self._lock:
                row = self._allocate_row(shape, dtype)
        if row is None:  # NumPy requests huge pages for large arrays, and PyTorch does not
            return torch.from_numpy(np.empty(byte_count, np.uint8)).view(dtype).view(shape)
        return torch.from_numpy(row)

    def collate_items(self, items: Sequence[WorkerItem], *, collate_fn_map: dict[Any, Any]) -> dict[str, Any]:
        """Collate `items` as `default_collate` does dictionaries, and start the next batch."""
        output = collate(list(map(dict, items)), collate_fn_map=collate_fn_map | {torch.Tensor: self._stack_tensors})
        self._batch_size = len(items) if torch.utils.data.get_worker_info() else 0
        self._open_batches.clear()
        return output

    def _stack_tensors(self, tensors: Sequence[torch.Tensor], **options: Any) -> torch.Tensor:
        batch = self._open_batches.pop((tuple(tensors[0].shape), tensors[0].dtype), None)
        if batch is not None and len(batch) == len(tensors) and all(map(_is_same_view, tensors, batch)):
            return batch
        return collate_tensor_fn(tensors, **options)

    def _allocate_row(self, shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray | None:
        batch = self._open_batches.get((shape, dtype))
        if batch is None or len(batch.rows) == len(batch):
            if (buffer := self._acquire_buffer(self._batch_size * math.prod(shape) * dtype.itemsize)) is None:
                return None
            batch = _wrap_buffer(buffer, _WORKER_FLAG, dtype, (self._batch_size, *shape)).as_subclass(_PooledBatch)
            batch.buffer, batch.rows, self._open_batches[shape, dtype] = buffer, [], batch
        row = batch.numpy()[len(batch.rows)]
        batch.rows.append(weakref.ref(row))
        return row

    def _acquire_buffer(self, byte_count: int) -> torch.Tensor | None:
        """Reserve a uint8 buffer for `byte_count` bytes of data, or return None if this process uses every buffer."""
        for buffer in self._buffers:
            if len(buffer) == _HEADER_BYTES + byte_count and not buffer.numpy()[:_HEADER_BYTES].any():
                break
        else:
            if len(self._buffers) == _MAX_POOLED_BUFFERS:
                self._buffers = [buffer for buffer in self._buffers if buffer[_WORKER_FLAG]]
            if len(self._buffers) == _MAX_POOLED_BUFFERS:  # a wrapper that caches items must not fill shared memory
                return None
            storage = torch.UntypedStorage._new_shared(_HEADER_BYTES + byte_count)  # zero-filled
            self._buffers.append(buffer := torch.empty(0, dtype=torch.uint8).set_(storage))
        buffer.numpy()[_WORKER_FLAG] = 1
        return buffer


def _is_same_view(tensor: torch.Tensor, row: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_contiguous()
    return is_plain and (tensor.data_ptr(), tensor.shape, tensor.dtype) == (row.data_ptr(), row.shape, row.dtype)


def _wrap_buffer(buffer: torch.Tensor, flag_index: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """Return the data of `buffer`, and clear its flag when that tensor and all of its views have been deleted."""
    data = buffer.numpy()[_HEADER_BYTES:]  # the storage of the returned tensor holds the only reference to this array
    weakref.finalize(data, _clear_flag, buffer.numpy(), flag_index, os.getpid()).atexit = False
    return torch.from_numpy(data).view(dtype).view(shape)


def _clear_flag(header: np.ndarray, flag_index: int, process_id: int) -> None:
    if os.getpid() == process_id:  # a forked child deletes only its own copy of the tensor
        header[flag_index] = 0


def _reduce_batch(batch: _PooledBatch) -> tuple[Callable[..., torch.Tensor], tuple[Any, ...]]:
    """Send a reference to the buffer, or a copy if it was sent before, its layout changed or an item is still used."""
    memory = batch.buffer.numpy()
    is_intact = batch.is_contiguous() and batch.nbytes == len(memory) - _HEADER_BYTES
    is_intact = is_intact and batch.data_ptr() == batch.buffer.data_ptr() + _HEADER_BYTES
    if memory[_RECEIVER_FLAG] or not is_intact or any(row() is not None for row in batch.rows):
        return torch.as_tensor, (batch.clone(),)
    memory[_RECEIVER_FLAG] = 1
    return _wrap_buffer, (batch.buffer, _RECEIVER_FLAG, batch.dtype, tuple(batch.shape))


_pool = _BatchPool()
allocate_tensor = _pool.allocate_tensor
default_collate_fn_map[WorkerItem] = _pool.collate_items
ForkingPickler.register(_PooledBatch, _reduce_batch)
