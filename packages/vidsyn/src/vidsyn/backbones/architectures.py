"""Base classes of the UNet backbones and of the transformer backbones."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
lazy from transformers import CLIPTextModel

from vidsyn.backbones.base import Backbone, HookPoint
from vidsyn.encoders.text import ClipTextEncoder, PipelineTextEncoder, TextEncoder
from vidsyn.pretrained import has_text_encoder


class UNet(Backbone):
    """A Stable Diffusion UNet with temporal layers between its spatial layers."""

    denoiser_name = "unet"
    temporal_layers: ClassVar[str]
    """The attribute in which each UNet block lists its temporal attention layers."""

    def _iter_layers(self, name: str) -> Iterator[tuple[Any, Literal["down", "mid", "up"]]]:
        unet = self.denoiser
        parts: dict[Literal["down", "mid", "up"], Any]
        parts = {"down": unet.down_blocks, "mid": [unet.mid_block], "up": unet.up_blocks}
        return (
            (layer, part) for part, blocks in parts.items() for block in blocks for layer in getattr(block, name, ())
        )

    def get_hook_points(self) -> list[HookPoint]:
        return [HookPoint(layer, layer.in_channels, part) for layer, part in self._iter_layers(self.temporal_layers)]

    def get_blocks(self) -> list[nn.Module]:
        other_layers = [
            layer for name in ("resnets", "temp_convs", "attentions") for layer, _ in self._iter_layers(name)
        ]
        return [*other_layers, *self.get_temporal_attention()]

    def is_text_attention(self, attention: str) -> bool:
        """Only spatial layers receive the text. The second attention of a temporal layer attends to the video."""
        return ".attentions." in attention

    def initialize_as_identity(self, new_weights: Iterable[str]) -> None:
        """Zero the output projection of each new temporal attention, so that an inflated model equals its 2D model."""
        self.new_weights = frozenset(new_weights)
        output_ids = {
            id(parameter)
            for point in self.get_hook_points()
            for parameter in point.module.get_submodule("proj_out").parameters()
        }
        for name, parameter in self.denoiser.named_parameters():
            if name in self.new_weights and id(parameter) in output_ids:
                nn.init.zeros_(parameter)

    def load_text_encoder(self, dtype: torch.dtype = torch.float32) -> TextEncoder:
        name = self.settings.model.pretrained
        has_encoder = name and has_text_encoder(name)
        encoder = (
            PipelineTextEncoder(CLIPTextModel, name, dtype)
            if has_encoder
            else ClipTextEncoder(self.settings.clip, dtype)
        )
        self.check_config_size("cross_attention_dim", encoder.hidden_size, "the text encoder")
        return encoder


class Transformer(Backbone):
    """A stack of identical blocks over 2x2 latent patches. Its first half counts as "down" and the rest as "up"."""

    denoiser_name = "transformer"
    side_multiple = 16
    temporal_layers: ClassVar[str]
    """The attribute that lists the blocks that attend across time."""

    def get_hook_points(self) -> list[HookPoint]:
        config, layers = self.denoiser.config, getattr(self.denoiser, self.temporal_layers)
        hidden_size = config.num_attention_heads * config.attention_head_dim
        return [
            HookPoint(layer, hidden_size, "down" if 2 * index < len(layers) else "up")
            for index, layer in enumerate(layers)
        ]

    def get_blocks(self) -> list[nn.Module]:
        return [point.module for point in self.get_hook_points()]

    def get_temporal_attention(self) -> list[nn.Module]:
        """Return the self-attention of each block, which spans both space and time."""
        return [point.module.get_submodule("attn1") for point in self.get_hook_points()]

    def extract_features(self, output: Any, latent_shape: torch.Size) -> Tensor:
        """Reshape an `output` of shape (batch, frames * rows * columns, channels)."""
        batch, _, frames, height, width = latent_shape
        return output.reshape(batch * frames, height // 2, width // 2, -1).permute(0, 3, 1, 2)
