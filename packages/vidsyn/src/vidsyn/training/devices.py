"""Selection of the training device, for one process or a multi-process launch."""

import os
import re
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from drivegaze.utils.errors import InputError
from vidsyn_eval.models.model_loading import resolve_device

_BARRIER_TIMEOUT = timedelta(hours=6)
"""NCCL's default is ten minutes, and a process can wait longer than that while others download and fill the cache."""


class _FixedDeviceAccelerator(Accelerator):
    """A single-process accelerator on `device`. Accelerate's own choice is global and is made once per process."""

    def __init__(self, device: torch.device, **options: Any) -> None:
        self._device = device
        super().__init__(**options)

    @property
    def device(self) -> torch.device:
        return self._device


def check_device_name(device: str) -> None:
    """Raise an InputError if `device` is not a device name, or names one device in a multi-process launch."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise InputError(f"--device must be auto, cpu, cuda, cuda:N or mps, got '{device}'.")
    if (world_size := _get_world_size()) > 1 and device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f"--device {device} names one device, but the launch has {world_size} processes, each with its own device. "
            "Pass auto, cuda or cpu, and select GPUs with `accelerate launch --gpu_ids`."
        )


def create_accelerator(device: str = "auto") -> Accelerator:
    """Return the accelerator for `device`. "auto" leaves the choice to Accelerate and its launcher."""
    check_device_name(device)
    handlers = [
        InitProcessGroupKwargs(timeout=_BARRIER_TIMEOUT),
        DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
    ]
    # The run's settings determine precision and compilation, and override the launcher's configuration.
    options: dict[str, Any] = {"mixed_precision": "no", "dynamo_backend": "no", "kwargs_handlers": handlers}
    if device != "auto" and _get_world_size() == 1:
        accelerator = _FixedDeviceAccelerator(resolve_device(device), **options)
    else:
        accelerator = Accelerator(cpu=device == "cpu", **options)
    if device == "cuda" and accelerator.device.type != "cuda":
        raise InputError(f"--device cuda contradicts the launch, which runs on {accelerator.device.type}. Pass auto.")
    if (strategy := accelerator.distributed_type.value) != "NO" and not strategy.startswith("MULTI_"):
        raise InputError(f"Accelerate is configured for {strategy}, but vidsyn uses DDP. Launch with --multi_gpu.")
    return accelerator


def _get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))
