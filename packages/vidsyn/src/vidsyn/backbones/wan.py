"""Wan2.1: flow matching, with joint attention over space and time, on a causal 3D VAE."""

from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor, nn
from transformers import UMT5EncoderModel

from drivegaze.utils.errors import InputError
from vidsyn.backbones.architectures import Transformer
from vidsyn.backbones.base import NoiseLevel
from vidsyn.encoders.autoencoders import Autoencoder, CausalAutoencoder
from vidsyn.encoders.text import PipelineTextEncoder, TextEmbeddings, TextEncoder
from vidsyn.pretrained import get_checkpoint_class, load_component, load_scheduler, read_model_index
from vidsyn.settings import SamplingSettings

_ALTERNATIVES = "Use a text-to-video or VACE checkpoint of Wan 2.1, such as that of the preset wan-vace."


class Wan(Transformer):
    temporal_layers = "blocks"
    frame_multiple = 4
    predictions = ("flow_prediction",)
    pipeline_name = "WanPipeline"
    lora_loader_name = "WanLoraLoaderMixin"
    model_class: ClassVar[Any] = WanTransformer3DModel

    def load(self, name: str) -> tuple[Any, Any]:
        _check_wan_version(name)
        transformer = load_component(get_checkpoint_class(name, "transformer", self.model_class), name, "transformer")
        if transformer.config.in_channels != transformer.config.out_channels:
            raise InputError(f"{name} is an image-to-video checkpoint of Wan, which is not supported. {_ALTERNATIVES}")
        return transformer, load_scheduler(UniPCMultistepScheduler, name)

    def forward(self, noisy: Tensor, timesteps: Tensor, text: TextEmbeddings) -> Tensor:
        return self.denoiser(noisy, timesteps, text.tokens, return_dict=False)[0]

    def get_noise_level(self, times: Tensor) -> NoiseLevel:
        """Apply the sampler's flow shift, so that training and sampling use the same distribution of noise levels."""
        config = self.scheduler.config
        sigma = config.flow_shift * times / (1 + (config.flow_shift - 1) * times)
        return NoiseLevel(sigma * config.num_train_timesteps, 1 - sigma, sigma)

    def get_sampling_scheduler(self, sampling: SamplingSettings) -> Any:
        config = self.scheduler.config
        return UniPCMultistepScheduler.from_config(config | {"flow_shift": sampling.flow_shift or config.flow_shift})

    def get_sampling_levels(self, sampling: SamplingSettings, step_count: int) -> NoiseLevel:
        scheduler = self.get_sampling_scheduler(sampling)
        scheduler.set_timesteps(step_count)
        sigma = scheduler.sigmas[:-1].double()
        return NoiseLevel(scheduler.timesteps, 1 - sigma, sigma)

    def get_text_embedder(self) -> nn.Module:
        return self.denoiser.condition_embedder.text_embedder

    def load_autoencoder(self, dtype: torch.dtype = torch.float32) -> Autoencoder:
        """Load the VAE in float32 regardless of `dtype`, as its authors recommend."""
        vae = self.load_vae(AutoencoderKLWan)
        if vae.config.get("patch_size"):
            raise InputError(f"The VAE is that of Wan 2.2 TI2V-5B, which is not supported. {_ALTERNATIVES}")
        config, reduction = vae.config, 2 ** (len(vae.config.dim_mult) - 1)
        scale = [1 / std for std in config.latents_std]
        return CausalAutoencoder(vae, torch.float32, config.z_dim, reduction, scale, config.latents_mean)

    def load_text_encoder(self, dtype: torch.dtype = torch.float32) -> TextEncoder:
        name = self.settings.model.pretrained
        return PipelineTextEncoder(
            UMT5EncoderModel, name, dtype, 512, masked=True, zero_padding=True, clean=prompt_clean
        )


def _check_wan_version(name: str) -> None:
    """Reject Wan 2.2, which uses the same transformer class as Wan 2.1 but is sampled differently."""
    index = read_model_index(name)
    if index.get("boundary_ratio") is not None or any(index.get("transformer_2") or ()):
        raise InputError(f"{name} is Wan 2.2 A14B, whose second transformer is not supported. {_ALTERNATIVES}")
    if index.get("expand_timesteps"):
        raise InputError(f"{name} is Wan 2.2 TI2V-5B, whose per-token timesteps are not supported. {_ALTERNATIVES}")
