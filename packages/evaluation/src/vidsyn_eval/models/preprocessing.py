"""Conversion of frames to the input tensors of models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchvision.transforms import v2


def to_channels_first(frames: np.ndarray, device: torch.device) -> torch.Tensor:
    """Convert uint8 (frames, height, width, 3) to a uint8 tensor (frames, 3, height, width) on `device`."""
    return torch.from_numpy(np.ascontiguousarray(frames)).to(device).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class SquarePreprocessor:
    """Stretches frames to a square and normalizes them. A center crop would discard the roadsides."""

    side_px: int
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, frames: np.ndarray, device: torch.device) -> torch.Tensor:
        """Convert uint8 (frames, height, width, 3) to float32 (frames, 3, side_px, side_px) on `device`."""
        size = [self.side_px, self.side_px]
        # Resize on the CPU: on a GPU, torchvision's rounding differs from PIL's by up to 8 intensity levels.
        resized = v2.functional.resize(
            to_channels_first(frames, torch.device("cpu")), size, v2.InterpolationMode.BICUBIC
        )
        return v2.functional.normalize(resized.to(device) / 255, self.mean, self.std)

    def __str__(self) -> str:
        return f"stretched to {self.side_px}x{self.side_px}, bicubic, antialiased"
