"""The base class of the frozen encoders."""

from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drivegaze.utils.files import compute_digest
from vidsyn.precision import autocast
from vidsyn.weights import get_cached_weights_digest


class Encoder(nn.Module):
    """A frozen encoder that computes in `dtype`. Call it outside any autocast context."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def autocast(self) -> AbstractContextManager[object]:
        """Return the autocast context for this encoder's dtype and device."""
        return autocast(self.dtype, self.device)

    def get_digest_inputs(self) -> object:
        """Return the values, other than weights and dtype, that determine the output. Their `repr` enters `digest`."""
        raise NotImplementedError

    def list_weight_files(self) -> list[Path]:
        """Return the files that the weights were loaded from. Without any, their digest is not cached."""
        return []

    @cached_property
    def digest(self) -> str:
        """The digest of everything that determines the output, which keys the cache."""
        weights_digest = get_cached_weights_digest(self.state_dict(), self.list_weight_files())
        return compute_digest(weights_digest, self.get_digest_inputs(), self.dtype)

    def convert_frames(self, frames: np.ndarray | Tensor) -> Tensor:
        """Convert uint8 `frames` (frames, height, width, 3) to (frames, 3, height, width) in [0, 1]."""
        return torch.as_tensor(frames, device=self.device).permute(0, 3, 1, 2) / 255


def filter_config(config: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the sorted items of a model's `config`, without its source path and library version."""
    return sorted((key, repr(value)) for key, value in config.items() if key[0] != "_" and "version" not in key)
