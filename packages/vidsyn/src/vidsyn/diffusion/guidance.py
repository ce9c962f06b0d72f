"""The denoiser under fixed conditioning, with classifier-free guidance."""

import torch
from torch import Tensor

from vidsyn.backbones import Backbone
from vidsyn.diffusion.inference import Conditioning, run_denoiser
from vidsyn.encoders.text import TextEmbeddings


class ConditionedDenoiser:
    """The denoiser for one batch of prompts and controls. Layers that see only the text run in the first call only."""

    def __init__(self, backbone: Backbone, prompt_embeds: TextEmbeddings, control: Tensor | None = None) -> None:
        self._backbone, self._conditioning = backbone, Conditioning(prompt_embeds, control)

    def __call__(self, latents: Tensor, timestep: Tensor) -> Tensor:
        return run_denoiser(self._backbone, latents, timestep.expand(len(latents)), self._conditioning)


class CFGDenoiser:
    """Classifier-free guidance: `uncond + guidance_scale * (cond - uncond)`, with both predictions in one batch."""

    def __init__(
        self,
        backbone: Backbone,
        prompt_embeds: TextEmbeddings,
        negative_prompt_embeds: TextEmbeddings,
        guidance_scale: float,
        control: Tensor | None = None,
    ) -> None:
        self._guidance_scale = guidance_scale
        self._conditional = ConditionedDenoiser(backbone, prompt_embeds, control)
        self._paired = ConditionedDenoiser(
            backbone, TextEmbeddings.cat([negative_prompt_embeds, prompt_embeds]), duplicate_batch(control)
        )

    def __call__(self, latents: Tensor, timestep: Tensor, is_guided: bool) -> Tensor:
        if not is_guided or self._guidance_scale == 1:
            return self._conditional(latents, timestep)
        noise_pred_uncond, noise_pred_text = self._paired(torch.cat([latents, latents]), timestep).chunk(2)
        return noise_pred_uncond + self._guidance_scale * (noise_pred_text - noise_pred_uncond)


def duplicate_batch(control: Tensor | None) -> Tensor | None:
    """Return `control` for a batch that holds each sample under two prompts."""
    return None if control is None else torch.cat([control, control])
