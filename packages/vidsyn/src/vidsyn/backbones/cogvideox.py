"""CogVideoX-2B: a transformer with joint attention over text and video tokens, with a causal 3D VAE."""

from typing import Any

import torch
from diffusers import AutoencoderKLCogVideoX, CogVideoXDDIMScheduler, CogVideoXTransformer3DModel
from torch import Tensor, nn
from transformers import T5EncoderModel

from drivegaze.utils.errors import InputError
from vidsyn.backbones.architectures import Transformer
from vidsyn.encoders.autoencoders import Autoencoder, CausalAutoencoder
from vidsyn.encoders.text import PipelineTextEncoder, TextEmbeddings, TextEncoder
from vidsyn.pretrained import get_checkpoint_class, load_component, load_scheduler


class CogVideoX(Transformer):
    temporal_layers = "transformer_blocks"
    pipeline_name = "CogVideoXPipeline"
    lora_loader_name = "CogVideoXLoraLoaderMixin"
    frame_multiple = 8  # with a multiple of 4, the VAE would decode a 13-frame video to 16 frames

    def load(self, name: str) -> tuple[Any, Any]:
        transformer = load_component(
            get_checkpoint_class(name, "transformer", CogVideoXTransformer3DModel), name, "transformer"
        )
        if transformer.config.use_rotary_positional_embeddings:
            raise InputError(f"{name} has rotary positions, as CogVideoX-5B does. Only CogVideoX-2B is supported.")
        patch_embed = transformer.patch_embed
        patch_embed.pos_embedding = patch_embed.pos_embedding.float()  # created in float64, which MPS does not support
        # A plain DDIMScheduler would drop the shift of the signal-to-noise ratio.
        return transformer, load_scheduler(CogVideoXDDIMScheduler, name, clip_sample=False)

    def forward(self, noisy: Tensor, timesteps: Tensor, text: TextEmbeddings) -> Tensor:
        return self.denoiser(noisy.transpose(1, 2), text.tokens, timesteps, return_dict=False)[0].transpose(1, 2)

    def get_text_embedder(self) -> nn.Module:
        """Return the text projection. Later layers mix text and video tokens, so their outputs cannot be cached."""
        return self.denoiser.patch_embed.text_proj

    def extract_features(self, output: Any, latent_shape: torch.Size) -> Tensor:
        video, _text = output
        return super().extract_features(video, latent_shape)

    def load_autoencoder(self, dtype: torch.dtype = torch.float32) -> Autoencoder:
        vae = self.load_vae(AutoencoderKLCogVideoX)
        reduction = 2 ** (len(vae.config.block_out_channels) - 1)
        return CausalAutoencoder(vae, dtype, vae.config.latent_channels, reduction, vae.config.scaling_factor)

    def load_text_encoder(self, dtype: torch.dtype = torch.float32) -> TextEncoder:
        length = self.denoiser.config.max_text_seq_length
        return PipelineTextEncoder(T5EncoderModel, self.settings.model.pretrained, dtype, length)

    def get_pipeline_arguments(self) -> dict[str, Any]:
        return super().get_pipeline_arguments() | {"max_sequence_length": self.denoiser.config.max_text_seq_length}
