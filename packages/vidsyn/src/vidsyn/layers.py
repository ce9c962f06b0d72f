"""Faster variants of upstream layers for half precision on a GPU. They keep the weights and their names.

Autocast runs normalization in float32, and PyTorch's GroupNorm converts to the channels-first layout that cuDNN then
converts back. These variants keep activations in half precision and channels-last, and accumulate in float32.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.transformers.transformer_temporal import TransformerTemporalModel
from torch import Tensor, nn

_COMPILER_OPTIONS = {
    "recompile_limit": 256,  # the blocks of one UNet class have many shapes; beyond the limit they run uncompiled
    "optimize_ddp": False,  # DDP exchanges gradients between blocks, so graphs need no splitting at its buckets
    "suppress_errors": True,  # without a C compiler, for example, the code runs eagerly after a warning
}


def compile_function(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    """Return `torch.compile(function)`, with compiler options that apply only while it runs."""
    return torch._dynamo.config.patch(_COMPILER_OPTIONS)(torch.compile(function, dynamic=dynamic))


@cache
def _compile_kernel(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile for all shapes at once, which takes seconds where compiling a UNet's blocks takes minutes."""
    return compile_function(function, dynamic=True)


def _normalize_groups(tokens: Tensor, weight: Tensor, bias: Tensor, eps: Tensor, has_silu: bool) -> Tensor:
    """GroupNorm of `tokens` (batch, positions, channels), with `weight` and `bias` as (groups, channels per group)."""
    values = tokens.float()
    mean, mean_square = (
        moment.mean(dim=1).unflatten(1, weight.shape).mean(dim=2, keepdim=True) for moment in (values, values.square())
    )
    scale = weight * ((mean_square - mean.square()).clamp_min(0) + eps).rsqrt()
    output = values * scale.flatten(1)[:, None] + (bias - mean * scale).flatten(1)[:, None]
    return (F.silu(output) if has_silu else output).to(tokens.dtype)


def _apply_gate(projected: Tensor) -> Tensor:
    values, gate = projected.chunk(2, dim=-1)
    return values * F.gelu(gate)


class _LayerNorm(nn.LayerNorm):
    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = (None if tensor is None else tensor.to(inputs.dtype) for tensor in (self.weight, self.bias))
        with torch.autocast(inputs.device.type, enabled=False):
            return F.layer_norm(inputs, self.normalized_shape, weight, bias, self.eps)


class _GroupNorm(nn.GroupNorm):
    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = self.weight.to(inputs.dtype), self.bias.to(inputs.dtype)
        with torch.autocast(inputs.device.type, enabled=False):
            return F.group_norm(inputs, self.num_groups, weight, bias, self.eps)


class _FusedGroupNorm(nn.GroupNorm):
    has_silu = False
    eps_tensor: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        channels_last = inputs.movedim(1, -1).contiguous()
        weight, bias = (tensor.view(self.num_groups, -1) for tensor in (self.weight, self.bias))
        kernel = _compile_kernel(_normalize_groups)
        output = kernel(channels_last.flatten(1, -2), weight, bias, self.eps_tensor, self.has_silu)
        return output.view_as(channels_last).movedim(-1, 1)


class _TimeEmbeddingSiLU(nn.Module):
    """SiLU of only the 2D time embedding, for a ResNet block whose other SiLUs are fused into its GroupNorms."""

    def forward(self, inputs: Tensor) -> Tensor:
        return F.silu(inputs) if inputs.ndim == 2 else inputs


class _FusedGEGLU(GEGLU):
    def forward(self, inputs: Tensor) -> Tensor:
        return _compile_kernel(_apply_gate)(self.proj(inputs).flatten(0, -2)).unflatten(0, inputs.shape[:-1])


class _TemporalConv(nn.Conv3d):
    """A (k, 1, 1) convolution as a 2D one over (frames, pixels), for which cuDNN has faster kernels."""

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight.squeeze(-1).to(inputs.dtype, memory_format=torch.channels_last)
        return F.conv2d(inputs.flatten(3), weight, self.bias, padding=(int(self.padding[0]), 0)).view_as(inputs)


class _SpatialTransformer(Transformer2DModel):
    def _get_output_for_continuous_inputs(self, hidden_states: Tensor, residual: Tensor, **_: Any) -> Tensor:
        return residual + self.proj_out(hidden_states).unflatten(1, residual.shape[2:]).movedim(-1, 1)


class _TemporalTransformer(TransformerTemporalModel):
    def forward(self, inputs: Tensor, num_frames: int, **_: Any) -> tuple[Tensor]:
        """Attend across time in `inputs` (batch * frames, channels, h, w), without upstream's channels-first copy."""
        video = inputs.unflatten(0, (-1, num_frames))
        pixels = self.norm(video.transpose(1, 2)).permute(0, 3, 4, 2, 1)
        tokens = self.proj_in(pixels.flatten(0, 2))
        for block in self.transformer_blocks:
            tokens = block(tokens)
        return ((video + self.proj_out(tokens).view(pixels.shape).permute(0, 3, 4, 1, 2)).flatten(0, 1),)


def optimize_layers(model: nn.Module, fuse: bool) -> None:
    """Replace the class of each layer of `model` that has a faster variant.

    With `fuse`, GroupNorm, its SiLU and GEGLU become compiled kernels, and activations stay channels-last.
    """
    variants: dict[type, type] = {nn.LayerNorm: _LayerNorm, nn.GroupNorm: _GroupNorm}
    if fuse:
        variants |= {nn.GroupNorm: _FusedGroupNorm, GEGLU: _FusedGEGLU, TransformerTemporalModel: _TemporalTransformer}
    for layer in list(model.modules()):
        if type(layer) is nn.Conv3d and layer.kernel_size == (3, 1, 1) and layer.in_channels == layer.out_channels:
            layer.__class__ = _TemporalConv
        elif fuse and type(layer) is Transformer2DModel and layer.use_linear_projection:
            layer.__class__ = _SpatialTransformer
        elif fuse and type(layer) is nn.Conv2d:
            layer.to(memory_format=torch.channels_last)
        elif fuse:
            _fuse_activations(layer)
        if fuse and type(layer) is nn.GroupNorm:
            layer.register_buffer("eps_tensor", torch.tensor(layer.eps, device=layer.weight.device), persistent=False)
        layer.__class__ = variants.get(type(layer), type(layer))


def _fuse_activations(block: Any) -> None:
    """Move each SiLU of `block` that follows a GroupNorm into that norm."""
    if type(block) is nn.Sequential and [type(layer) for layer in block[:2]] == [nn.GroupNorm, nn.SiLU]:
        vars(block[0])["has_silu"], block[1] = True, nn.Identity()
    elif (
        type(block) is ResnetBlock2D and type(block.nonlinearity) is nn.SiLU and block.time_embedding_norm == "default"
    ):
        vars(block.norm1)["has_silu"] = vars(block.norm2)["has_silu"] = True
        block.nonlinearity = _TimeEmbeddingSiLU()
