"""Training the miniature's VAE: 8 channels at one eighth of the resolution."""

from pathlib import Path

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from optimization import DEVICE, compile_function, enable_autocast, sample_indices, train_model
from scenes import read_shards

LATENT_CHANNELS = 8


def convert_to_pixels(frames: Tensor) -> Tensor:
    """Convert uint8 (frames, height, width, 3) to (frames, 3, height, width) in [-1, 1] on the device."""
    return frames.to(DEVICE).permute(0, 3, 1, 2) / 127.5 - 1


def train_vae(work_directory: Path, shard_count: int, batch_size: int, duration_s: float) -> None:
    shards = read_shards(work_directory, shard_count)
    frames = torch.cat([torch.from_numpy(shard["frames"]).flatten(0, 1) for shard in shards]).to(DEVICE)
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(24, 48, 72, 96),
        latent_channels=LATENT_CHANNELS,
        norm_num_groups=4,
        mid_block_add_attention=False,
        force_upcast=False,
        scaling_factor=1.0,
    ).to(DEVICE, memory_format=torch.channels_last)

    @compile_function
    def compute_reconstruction_loss(pixels: Tensor) -> Tensor:
        mean, log_variance = vae.quant_conv(vae.encoder(pixels)).float().chunk(2, dim=1)
        latents = mean + (0.5 * log_variance.clamp(-30, 20)).exp() * torch.randn_like(mean)
        # Additional latent noise makes the decoder tolerant of the denoiser's errors.
        latents = latents + 0.1 * mean.detach().std() * torch.rand_like(mean[:, :1, :1, :1]) * torch.randn_like(mean)
        error = vae.decoder(vae.post_quant_conv(latents)).float() - pixels
        edge_error = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        divergence = (mean.square() + log_variance.exp() - log_variance).mean()
        return error.abs().mean() + 2 * error.square().mean() + edge_error / 2 + 3e-4 * divergence

    def compute_loss() -> Tensor:
        with enable_autocast():
            return compute_reconstruction_loss(convert_to_pixels(frames[sample_indices(len(frames), batch_size)]))

    train_model(vae, compute_loss, 3e-3, duration_s)
    latents = vae.encode(convert_to_pixels(frames[sample_indices(len(frames), 16 * batch_size)])).latent_dist.mean
    _normalize_latents(vae, latents.mean(dim=(0, 2, 3)), latents.std(dim=(0, 2, 3)))
    vae.save_pretrained(work_directory / "vae")


def _normalize_latents(vae: AutoencoderKL, mean: Tensor, deviation: Tensor) -> None:
    """Fold each channel's standardization into the 1x1 convolutions, so that `scaling_factor` is 1."""
    vae.post_quant_conv.bias += vae.post_quant_conv.weight[..., 0, 0] @ mean
    vae.post_quant_conv.weight *= deviation[None, :, None, None]
    vae.quant_conv.bias[:LATENT_CHANNELS] = (vae.quant_conv.bias[:LATENT_CHANNELS] - mean) / deviation
    vae.quant_conv.weight[:LATENT_CHANNELS] /= deviation[:, None, None, None]
    vae.quant_conv.bias[LATENT_CHANNELS:] -= 2 * deviation.log()
