"""A 3D UNet that also receives the source's latents outside a mask. The built-in `miniature` model uses it."""

from typing import Any

import torch
from torch import Tensor, nn

from drivegaze.utils.errors import InputError
from vidsyn.backbones.base import MaskCondition
from vidsyn.backbones.unet3d import UNet3D
from vidsyn.encoders.text import TextEmbeddings


class MaskedUNet3D(UNet3D):
    """Its input channels are the noisy latents, a keep mask, and the source's latents times the keep mask."""

    pipeline_name = "DiffusionPipeline"  # No upstream pipeline builds this input; the components load one by one.

    def load(self, name: str) -> tuple[Any, Any]:
        unet, scheduler = super().load(name)
        if unet.config.in_channels != (expected := 2 * unet.config.out_channels + 1):
            raise InputError(
                f"The UNet of {name} has {unet.config.in_channels} input channels, but model.backbone "
                f"'masked-unet3d' expects {expected}. Use model.backbone 'unet3d'."
            )
        return unet, scheduler

    def build_components(self) -> tuple[Any, Any]:
        raise InputError("model.backbone 'masked-unet3d' needs model.pretrained, as in the preset miniature.")

    def forward(self, noisy: Tensor, timesteps: Tensor, text: TextEmbeddings, control: Tensor | None = None) -> Tensor:
        assert control is not None
        return super().forward(torch.cat([noisy, control], dim=1), timesteps, text)

    def build_condition(self, source_latents: Tensor, mask: Tensor) -> MaskCondition:
        latent_mask = nn.functional.adaptive_max_pool2d(mask.float(), source_latents.shape[-2:])[:, None] > 0
        return MaskCondition(build_control(source_latents, latent_mask), latent_mask)


def build_control(source_latents: Tensor, latent_mask: Tensor) -> Tensor:
    """Return the control channels for a bool `latent_mask` (batch, 1, frames, h, w) that is True where generated."""
    keep_mask = (~latent_mask).to(source_latents.dtype)
    return torch.cat([keep_mask, source_latents * keep_mask], dim=1)
