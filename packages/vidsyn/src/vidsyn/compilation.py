"""Deciding which parts of a model to compile."""

import torch
from torch.utils._triton import has_triton

from vidsyn.backbones import Backbone
from vidsyn.encoders.autoencoders import Autoencoder, FrameAutoencoder
from vidsyn.settings import CompileMode
lazy from vidsyn.layers import compile_function, optimize_layers

_MIN_PARAMETER_COUNT = 200_000_000
"""For a denoiser with fewer parameters, compilation takes more time than it saves."""


def optimize_backbone(
    backbone: Backbone,
    setting: CompileMode,
    dtype: torch.dtype,
    device: torch.device,
    autoencoder: Autoencoder | None = None,
) -> bool:
    """Switch `backbone` and a 2D `autoencoder` to faster layers, and return whether to compile the backbone's blocks.

    `setting` is `train.compile` or `sampling.compile`. "auto" compiles the repeated block of a large transformer on a
    GPU. "kernels" also compiles a UNet's normalization and gating, but not its blocks, which take minutes to compile.
    """
    is_transformer = backbone.denoiser_name == "transformer"
    if device.type == "cuda" and dtype != torch.float32:
        for model in (backbone, autoencoder) if isinstance(autoencoder, FrameAutoencoder) else (backbone,):
            optimize_layers(model, fuse=setting == "kernels" and not is_transformer)
    if isinstance(setting, bool):
        return setting
    is_large = sum(map(torch.numel, backbone.parameters())) >= _MIN_PARAMETER_COUNT
    return is_transformer and is_large and device.type == "cuda" and has_triton()


def compile_for_inference(
    backbone: Backbone,
    setting: CompileMode,
    dtype: torch.dtype,
    device: torch.device,
    autoencoder: Autoencoder | None = None,
) -> None:
    """Apply `optimize_backbone`, and compile the blocks if it returns True. Do not train `backbone` afterwards."""
    if optimize_backbone(backbone, setting, dtype, device, autoencoder):
        for block in backbone.get_blocks():
            block.forward = compile_function(block.forward, dynamic=False)
