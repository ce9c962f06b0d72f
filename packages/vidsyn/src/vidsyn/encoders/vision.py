"""Encoding of frames and gaze maps as CLIP patch tokens."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy import open_clip

from drivegaze.utils.errors import InputError
from vidsyn.encoders.base import Encoder
from vidsyn.pretrained import is_meta_device_default, list_component_files
from vidsyn.settings import ClipSettings
from vidsyn_eval.models.model_loading import find_open_clip_weights, load_open_clip, translate_load_errors


def _translate_clip_errors(settings: ClipSettings) -> AbstractContextManager[None]:
    name = f"CLIP {settings.model} ({settings.pretrained})"
    return translate_load_errors(name, "--set clip.pretrained=FILE.safetensors")


def list_clip_files(settings: ClipSettings) -> list[Path]:
    """Return the local files that the CLIP model of `settings` was loaded from."""
    if location := settings.model.partition(":")[2]:  # after "local-dir:" or "hf-hub:"
        return list_component_files(location, "", "open_clip_config.json")
    with _translate_clip_errors(settings):
        return [find_open_clip_weights(settings.model, settings.pretrained)]


def load_clip(settings: ClipSettings, uses_vision: bool = True) -> Any:
    """Load the open_clip model of `settings`, which must have a vision transformer. See `load_open_clip`."""
    with _translate_clip_errors(settings):
        if is_meta_device_default():
            model = open_clip.create_model(settings.model, load_weights=False, device="meta").requires_grad_(False)
        else:
            model = load_open_clip(settings.model, settings.pretrained, uses_vision)
    if not isinstance(model, open_clip.CLIP) or not hasattr(model.visual, "positional_embedding"):
        raise InputError(f"clip.model is {settings.model}, which is not a plain CLIP with a vision transformer.")
    return model


class GazeTokenizer(nn.Module):
    """Applies only CLIP's patch and position embeddings, because deeper layers would lose a nearly black map."""

    kernel: Tensor
    positions: Tensor

    def __init__(self, kernel: Tensor, positions: Tensor) -> None:
        """`kernel` is (hidden size, 3, patch, patch), and `positions` is (tokens, hidden size)."""
        super().__init__()
        # A grayscale map is the same on all three channels.
        self.register_buffer("kernel", kernel.sum(dim=1, keepdim=True), persistent=False)
        self.register_buffer("positions", positions.clone(), persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        """Convert `maps` (batch, frames, height, width) in [0, 255] to (batch, frames, tokens, hidden size)."""
        patches = nn.functional.conv2d(maps.flatten(0, 1)[:, None] / 255, self.kernel, stride=self.kernel.shape[2:])
        return (patches.flatten(2).transpose(1, 2) + self.positions).unflatten(0, maps.shape[:2])


class ClipFrameEncoder(Encoder):
    """An open_clip model's image encoder. Frames are not cropped, so its patches cover the same area as the latents."""

    def __init__(self, settings: ClipSettings, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype)
        self.settings, self.visual = settings, load_clip(settings).visual
        self.size: tuple[int, int] = tuple(self.visual.image_size)
        self.grid: tuple[int, int] = tuple(self.visual.grid_size)
        self.hidden_size: int = self.visual.conv1.out_channels

    def list_weight_files(self) -> list[Path]:
        return list_clip_files(self.settings)

    def get_digest_inputs(self) -> object:
        return repr(self.visual), self.visual.preprocess_cfg["mean"], self.visual.preprocess_cfg["std"]

    def create_gaze_tokenizer(self) -> GazeTokenizer:
        """Create a gaze tokenizer from this model's patch and position embeddings."""
        return GazeTokenizer(self.visual.conv1.weight, self.visual.positional_embedding[1:])

    @torch.no_grad()
    def compute_tokens(self, frames: np.ndarray | Tensor) -> Tensor:
        """Encode uint8 `frames` (frames, *`size`, 3) as (frames, tokens, hidden size) in float16, the cache's dtype."""
        mean, std = (torch.tensor(self.visual.preprocess_cfg[key], device=self.device) for key in ("mean", "std"))
        with self.autocast():
            output = self.visual.forward_intermediates(
                (self.convert_frames(frames) - mean[:, None, None]) / std[:, None, None],
                indices=1,
                normalize_intermediates=True,
                intermediates_only=True,
                output_fmt="NLC",
            )
        return output["image_intermediates"][0].half()
