"""A faster VAE decoder with the same weights. With few sampling steps, decoding takes most of the time."""

from copy import deepcopy

import torch
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from vidsyn.encoders.autoencoders import Autoencoder, FrameAutoencoder

_CPU_BATCH_PIXELS = 4 * 96 * 96
"""The maximum number of output pixels per batch on a CPU. A larger batch would not fit in the CPU cache."""


def create_fast_decoder(autoencoder: Autoencoder) -> Autoencoder:
    """Return a decoder that differs from `autoencoder` only by rounding. A causal VAE is returned unchanged."""
    return _FoldedDecoder(autoencoder) if isinstance(autoencoder, FrameAutoencoder) else autoencoder


class _FoldedDecoder(FrameAutoencoder):
    def __init__(self, original: FrameAutoencoder) -> None:
        vae = deepcopy(original.vae, {id(original.vae.encoder): None})
        for name, layer in list(vae.named_modules()):
            if isinstance(layer, Upsample2D):
                vae.set_submodule(name, _fold_upsampling(layer.conv))
        super().__init__(nn.Module.to(vae, original.dtype), original.dtype)
        self.to(original.device)

    def _decode(self, latents: Tensor) -> Tensor:
        if latents.device.type != "cpu":
            return super()._decode(latents)
        batches = latents.split(max(1, _CPU_BATCH_PIXELS // (latents[0, 0].numel() * self.reduction**2)))
        return torch.cat([self.vae.decode(batch).sample for batch in batches])


def _fold_upsampling(convolution: nn.Conv2d) -> nn.ConvTranspose2d:
    """Return the 4x4 transposed convolution that equals 2x nearest upsampling and `convolution`, at 4/9 of the cost."""
    weight = convolution.weight
    taps = torch.tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]]).to(weight)
    folded = nn.ConvTranspose2d(convolution.in_channels, convolution.out_channels, 4, 2, 1, device="meta")
    folded.weight = nn.Parameter(torch.einsum("ay,oiyx,bx->ioab", taps, weight, taps), requires_grad=False)
    folded.bias = convolution.bias
    return folded
