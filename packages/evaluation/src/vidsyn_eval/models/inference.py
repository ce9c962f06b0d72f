"""Model inference in batches and in full float32 precision, with a check for non-finite outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vidsyn_eval.errors import ModelError
from vidsyn_eval.models.cpu_optimizations import enable_onednn_kernels
from vidsyn_eval.models.model_loading import translate_oom_errors
from vidsyn_eval.models.preprocessing import SquarePreprocessor

MAX_CPU_BATCH_SIZE = 8


def clamp_batch_size(batch_size: int, device: torch.device) -> int:
    """Return `batch_size`, limited on a CPU, where large batches are slower and use more memory."""
    return min(batch_size, MAX_CPU_BATCH_SIZE) if device.type == "cpu" else batch_size


@contextmanager
def enable_inference_mode(device: torch.device) -> Iterator[None]:
    """Run models on `device` in float32 without gradients, and report running out of memory as an `InputError`."""
    # A caller's autocast, as in a training loop, would store different values under the same cache key.
    no_autocast = torch.autocast(device.type, enabled=False)
    with (
        translate_oom_errors("--batch-size"),
        torch.inference_mode(),
        no_autocast,
        enable_onednn_kernels(device),
        _disable_tf32(),
    ):
        yield


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disable TF32, whose 10-bit mantissa makes the scores on recent GPUs differ from those on a CPU."""
    torch_backends: Any = torch.backends
    backends = torch_backends.cudnn.conv, torch_backends.cuda.matmul, torch_backends.mkldnn.matmul
    previous_precisions = {backend: backend.fp32_precision for backend in backends}
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in previous_precisions.items():
            backend.fp32_precision = precision


def require_finite(values: torch.Tensor, model_name: object) -> torch.Tensor:
    """Return `values`, or raise `ModelError` if they contain NaN or infinity."""
    if not values.isfinite().all():
        raise ModelError(f"The model {model_name} returned values that are not finite. Check its checkpoint.")
    return values


@dataclass(frozen=True)
class FrameEncoder:
    """Applies the image encoder `network` to every frame of several videos, in batches that may span videos."""

    name: str
    network: Callable[[torch.Tensor], torch.Tensor]
    preprocessor: SquarePreprocessor
    device: torch.device
    batch_size: int

    def __call__(self, videos: list[np.ndarray]) -> np.ndarray:
        """Return embeddings (videos, frames, hidden_size) of equally long videos, whose frame sizes may differ."""
        with enable_inference_mode(self.device):
            pixels = torch.cat([self.preprocessor(video, self.device) for video in videos])
            batches = pixels.split(clamp_batch_size(self.batch_size, self.device))
            embeddings = torch.cat([self.network(batch) for batch in batches])
            return require_finite(embeddings, self.name).unflatten(0, (len(videos), -1)).cpu().numpy()
