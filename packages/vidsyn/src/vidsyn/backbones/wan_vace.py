"""Wan2.1-VACE: Wan with a control branch that receives the masked source video and the mask."""

import numpy as np
import torch
from diffusers import WanVACETransformer3DModel
from torch import Tensor, nn

from vidsyn.backbones.base import MaskCondition
from vidsyn.backbones.wan import Wan
from vidsyn.encoders.autoencoders import Autoencoder
from vidsyn.encoders.text import TextEmbeddings


class WanVace(Wan):
    masks_pixels = True
    pipeline_name = "WanVACEPipeline"
    model_class = WanVACETransformer3DModel
    _gray_latents: Tensor | None = None

    def forward(self, noisy: Tensor, timesteps: Tensor, text: TextEmbeddings, control: Tensor | None = None) -> Tensor:
        assert control is not None
        return self.denoiser(noisy, timesteps, text.tokens, control_hidden_states=control, return_dict=False)[0]

    def get_blocks(self) -> list[nn.Module]:
        return [*self.denoiser.vace_blocks, *super().get_blocks()]

    def encode_source(self, autoencoder: Autoencoder, frames: np.ndarray | Tensor, mask: Tensor) -> Tensor:
        """Concatenate the latents of `frames`, with `mask` filled with mid gray, and those of an all-gray video.

        VACE expects the masked pixels in the second half of the channels, as a control signal, and would regenerate
        the source entity from them. That half is therefore gray, and is cached because it is equal for all videos.
        """
        if self._gray_latents is None:
            self._gray_latents = autoencoder.encode(frames, torch.ones_like(mask))
        gray_latents = self._gray_latents.to(autoencoder.device)
        return torch.cat([autoencoder.encode(frames, mask), gray_latents])

    def build_condition(self, source_latents: Tensor, mask: Tensor) -> MaskCondition:
        """Each latent frame takes the mask of its nearest frame, with 8x8 pixel blocks folded into 64 channels."""
        folded = nn.functional.pixel_unshuffle(mask[:, :, None].float(), mask.shape[-1] // source_latents.shape[-1])
        folded = nn.functional.interpolate(folded.transpose(1, 2), source_latents.shape[2:], mode="nearest-exact")
        return MaskCondition(torch.cat([source_latents, folded], dim=1), None)
