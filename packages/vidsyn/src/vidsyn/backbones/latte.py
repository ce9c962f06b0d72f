"""Latte-1: alternating spatial and temporal transformer blocks, on Stable Diffusion's VAE."""

from typing import Any

import torch
from diffusers import DDIMScheduler, LatteTransformer3DModel
from torch import Tensor, nn
from transformers import T5EncoderModel

from vidsyn.backbones.architectures import Transformer
from vidsyn.encoders.text import PipelineTextEncoder, TextEmbeddings, TextEncoder
from vidsyn.pretrained import get_checkpoint_class, load_component, load_scheduler


def _lower_case(text: str) -> str:
    """Normalize a prompt as `LattePipeline` does. This function's name is part of the text cache's digest."""
    return text.lower().strip()


class Latte(Transformer):
    temporal_layers = "temporal_transformer_blocks"
    pipeline_name = "LattePipeline"

    def load(self, name: str) -> tuple[Any, Any]:
        model_class = get_checkpoint_class(name, "transformer", LatteTransformer3DModel)
        # The temporal position embedding is computed, not stored in the checkpoint, so `video_length` can be any value.
        transformer = load_component(model_class, name, "transformer", video_length=self.settings.video.frames)
        return transformer, load_scheduler(DDIMScheduler, name, clip_sample=False)

    def forward(self, noisy: Tensor, timesteps: Tensor, text: TextEmbeddings) -> Tensor:
        # Masking is equivalent to the pipeline's removal of padding. A float mask would be treated as a bias.
        mask = text.mask[:, None].repeat_interleave(noisy.shape[2], dim=0)
        output = self.denoiser(noisy, timesteps, text.tokens, mask, return_dict=False)[0]
        return output[:, : noisy.shape[1]]  # the other channels are a learned variance

    @staticmethod
    def get_uncond_embeds(empty_embeds: TextEmbeddings, prompt_embeds: TextEmbeddings) -> TextEmbeddings:
        """Use the prompt's mask, because the pipeline truncates the empty text to the prompt's length."""
        return TextEmbeddings(empty_embeds.tokens.expand_as(prompt_embeds.tokens), prompt_embeds.mask)

    def get_blocks(self) -> list[nn.Module]:
        return [*self.denoiser.transformer_blocks, *super().get_blocks()]

    def get_text_embedder(self) -> nn.Module:
        return self.denoiser.caption_projection

    def get_temporal_attention(self) -> list[nn.Module]:
        return [point.module for point in self.get_hook_points()]

    def extract_features(self, output: Any, latent_shape: torch.Size) -> Tensor:
        """Reshape an `output` of shape (batch * rows * columns, frames, channels)."""
        return super().extract_features(output.unflatten(0, (latent_shape[0], -1)).transpose(1, 2), latent_shape)

    def load_text_encoder(self, dtype: torch.dtype = torch.float32) -> TextEncoder:
        name = self.settings.model.pretrained
        return PipelineTextEncoder(T5EncoderModel, name, dtype, 120, masked=True, clean=_lower_case)

    def get_pipeline_arguments(self) -> dict[str, Any]:
        arguments = super().get_pipeline_arguments()
        return {"video_length": arguments.pop("num_frames"), **arguments, "clean_caption": False}
