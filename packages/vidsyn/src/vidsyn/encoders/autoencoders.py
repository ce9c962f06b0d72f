"""VAE wrappers that encode frames to the denoiser's latents, and decode latents to frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drivegaze.utils.errors import InputError
from vidsyn.encoders.base import Encoder, filter_config
from vidsyn.settings import VideoSettings
from vidsyn_eval.models.model_loading import is_out_of_memory

_PIXELS_PER_BATCH = 16 * 256 * 256


class Autoencoder(Encoder):
    """An upstream VAE. The denoiser's latents are (VAE latents - `shift`) * `scale`."""

    frame_stride = 1
    """The number of frames that each latent frame after the first covers."""
    shift: Tensor
    scale: Tensor

    def __init__(
        self,
        vae: Any,
        dtype: torch.dtype,
        channels: int,
        reduction: int,
        scale: float | Sequence[float],
        shift: float | Sequence[float] = 0.0,
    ) -> None:
        super().__init__(dtype)
        self.vae, self.channels, self.reduction = vae, channels, reduction
        self.register_buffer("scale", torch.tensor(scale).view(-1, 1, 1), persistent=False)
        self.register_buffer("shift", torch.tensor(shift).view(-1, 1, 1), persistent=False)

    def get_digest_inputs(self) -> object:
        return filter_config(dict(self.vae.config))

    def list_weight_files(self) -> list[Path]:
        return getattr(self.vae, "weight_files", [])  # set by `Backbone.load_vae`

    def get_upstream_vae(self) -> Any:
        """Return the upstream VAE with contiguous parameters, which safetensors requires."""
        for parameter in self.vae.parameters():
            parameter.data = parameter.data.contiguous()
        return self.vae

    def get_latent_shape(self, video: VideoSettings) -> tuple[int, int, int, int]:
        """Return the shape (channels, latent frames, h, w) of the latents of `video`."""
        frames = 1 + (video.frames - 1) // self.frame_stride
        return self.channels, frames, video.height // self.reduction, video.width // self.reduction

    @torch.no_grad()
    def compute_moments(self, frames: np.ndarray | Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the mean and standard deviation of the scaled latents, as (latent frames, 2, channels, h, w).

        Pixels where the bool `mask` (frames, height, width) is True are replaced by mid gray first.
        """
        pixels = self.convert_frames(frames) * 2 - 1
        if mask is not None:
            pixels = pixels.masked_fill(mask[:, None].to(self.device), 0)
        with self.autocast():
            mean, log_variance = self._encode(pixels).float().chunk(2, dim=1)
        std = (0.5 * log_variance.clamp(-30, 20)).exp()
        return torch.stack([mean - self.shift, std], dim=1) * self.scale

    def encode(self, frames: np.ndarray | Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the mean from `compute_moments` as (channels, latent frames, h, w)."""
        return self.compute_moments(frames, mask)[:, 0].transpose(0, 1)

    @torch.no_grad()
    def decode_pixels(self, latents: Tensor) -> Tensor:
        """Decode (channels, latent frames, h, w) to float32 (frames, 3, height, width) in about [-1, 1]."""
        with self.autocast():
            return self._decode(latents.transpose(0, 1) / self.scale + self.shift).float()

    def decode(self, latents: Tensor) -> np.ndarray:
        """Decode `latents` (channels, latent frames, h, w) to uint8 (frames, height, width, 3)."""
        pixels = self.decode_pixels(latents)
        if not pixels.isfinite().all():
            raise InputError("The model produced non-finite pixels. Lower --guidance, or use another checkpoint.")
        return ((pixels + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()

    def _encode(self, pixels: Tensor) -> Tensor:
        """Return the posterior's mean and log-variance, concatenated by channel.

        Frames are on axis 0, as in `_decode`.
        """
        raise NotImplementedError

    def _decode(self, latents: Tensor) -> Tensor:
        raise NotImplementedError


class FrameAutoencoder(Autoencoder):
    """A 2D VAE. It encodes frames independently, so reversing the latents equals encoding the reversed clip."""

    def __init__(self, vae: Any, dtype: torch.dtype) -> None:
        config = vae.config
        reduction = 2 ** (len(config.block_out_channels) - 1)
        super().__init__(vae, dtype, config.latent_channels, reduction, config.scaling_factor)
        nn.Module.to(self.vae, memory_format=torch.channels_last)

    def _encode(self, pixels: Tensor) -> Tensor:
        batches = pixels.split(max(1, _PIXELS_PER_BATCH // pixels[0, 0].numel()))
        return torch.cat([self.vae.encode(batch).latent_dist.parameters for batch in batches])

    def _decode(self, latents: Tensor) -> Tensor:
        batches = latents.split(max(1, _PIXELS_PER_BATCH // (latents[0, 0].numel() * self.reduction**2)))
        return torch.cat([self.vae.decode(batch).sample for batch in batches])


class CausalAutoencoder(Autoencoder):
    """A temporally causal 3D VAE. A reversed window must be encoded again, since reversing its latents differs."""

    frame_stride = 4

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.vae.encode(pixels.transpose(0, 1)[None]).latent_dist.parameters[0].transpose(0, 1)

    def _decode(self, latents: Tensor) -> Tensor:
        """Decode, and retry in tiles after an out-of-memory error, as for CogVideoX's native size on a 24 GB GPU."""
        try:
            return self._decode_video(latents)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        self.vae.enable_tiling()
        try:
            return self._decode_video(latents)
        finally:
            self.vae.disable_tiling()  # tiling would also apply to the encoder

    def _decode_video(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents.transpose(0, 1)[None]).sample[0].transpose(0, 1)
