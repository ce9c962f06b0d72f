"""Estimating the GPU memory of generation from the models' configurations, by running them on fake tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from rich.filesize import decimal
from torch._subclasses import FakeTensorMode

from vidsyn.backbones import load_backbone
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.generation.offloading import LARGE_ENCODER_BYTES
from vidsyn.memory import USABLE_FRACTION, PeakMemory, count_bytes
from vidsyn.settings import Settings


@dataclass(frozen=True)
class GenerationEstimate:
    """Sizes in bytes of the tensors on one GPU. The activations are those of one video."""

    dtype: torch.dtype
    text_encoder_bytes: int
    denoiser_bytes: int
    denoiser_activation_bytes: int
    vae_bytes: int
    vae_activation_bytes: int

    def get_peak_bytes(self, offload: bool, batch_size: int = 1) -> int:
        """Return the peak over text encoding, denoising a batch, and decoding one video."""
        denoising_bytes = batch_size * self.denoiser_activation_bytes
        if offload:
            other_bytes = max(self.denoiser_bytes + denoising_bytes, self.vae_bytes + self.vae_activation_bytes)
            return max(self.text_encoder_bytes, other_bytes)
        other_bytes = self.denoiser_bytes + self.vae_bytes + max(denoising_bytes, self.vae_activation_bytes)
        is_exclusive = self.text_encoder_bytes > LARGE_ENCODER_BYTES
        return max(self.text_encoder_bytes, other_bytes) if is_exclusive else self.text_encoder_bytes + other_bytes

    def is_within(self, free_bytes: int, offload: bool, batch_size: int = 1) -> bool:
        """Whether generation fits on a device with `free_bytes`, with headroom for the allocator."""
        return self.get_peak_bytes(offload, batch_size) <= USABLE_FRACTION * free_bytes

    def __str__(self) -> str:
        return (
            f"Estimated GPU memory for one video in {str(self.dtype).removeprefix('torch.')}: "
            f"{decimal(self.get_peak_bytes(offload=False))}, or {decimal(self.get_peak_bytes(offload=True))} "
            f"with --offload.\n  text encoder: {decimal(self.text_encoder_bytes)}\n"
            f"  denoiser: {decimal(self.denoiser_bytes)}, and {decimal(self.denoiser_activation_bytes)} for each "
            f"video in a batch\n  VAE: {decimal(self.vae_bytes)}, and {decimal(self.vae_activation_bytes)} to decode"
        )


@torch.no_grad()
def estimate_memory(settings: Settings, dtype: torch.dtype) -> GenerationEstimate:
    """Estimate generation with `settings` in the compute precision `dtype`. No weights are read."""
    with torch.device("meta"):
        backbone = load_backbone(settings, with_lora=False)
        autoencoder, text_encoder = backbone.load_autoencoder(dtype), backbone.load_text_encoder(dtype)
    backbone.cast_for_inference(dtype)
    # The meta device has no autocast, and its attention would allocate the whole score matrix.
    with FakeTensorMode(allow_non_fake_inputs=True):
        backbone.to_empty(device="cpu")
        autoencoder.to_empty(device="cpu")
        batch_size = 1 if settings.sampling.guidance == 1 else 2
        latents = torch.zeros(batch_size, *autoencoder.get_latent_shape(settings.video))
        tokens = torch.zeros(batch_size, text_encoder.length, text_encoder.hidden_size)
        prompt_embeds = TextEmbeddings(tokens, torch.ones(tokens.shape[:2], dtype=torch.bool))
        condition = backbone.build_unconstrained_condition(autoencoder, batch_size)
        denoising_bytes = _measure_peak(
            lambda: backbone.predict(latents, torch.zeros(batch_size), prompt_embeds, condition and condition.control)
        )
        decoding_bytes = _measure_peak(lambda: autoencoder.decode_pixels(latents[0]))
    weight_bytes = count_bytes(text_encoder), count_bytes(backbone)
    return GenerationEstimate(dtype, *weight_bytes, denoising_bytes, count_bytes(autoencoder), decoding_bytes)


def _measure_peak(function: Callable[[], object]) -> int:
    with PeakMemory() as memory:
        function()
    return memory.peak
