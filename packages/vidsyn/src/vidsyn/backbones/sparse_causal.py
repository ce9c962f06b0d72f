"""Tune-A-Video's sparse-causal attention: each frame attends to the video's first frame and to its preceding frame.

An exported model contains a copy of this file, so this module imports only torch and diffusers.
"""

from typing import Any

import torch
from diffusers import UNetMotionModel
from torch import Tensor


class SparseCausalProcessor:
    """A diffusers attention processor for videos of `frames` frames."""

    def __init__(self, frames: int) -> None:
        self.frames = frames

    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: None = None, attention_mask: None = None
    ) -> Tensor:
        """Attend over `hidden_states` (batch * frames, tokens, hidden size). diffusers passes arguments by name."""
        keys, values = (self._gather_first_and_previous(layer(hidden_states)) for layer in (attn.to_k, attn.to_v))
        heads = (
            states.unflatten(2, (attn.heads, -1)).transpose(1, 2) for states in (attn.to_q(hidden_states), keys, values)
        )
        return attn.to_out[0](torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    def _gather_first_and_previous(self, tokens: Tensor) -> Tensor:
        video = tokens.unflatten(0, (-1, self.frames))
        first = video[:, :1]
        return torch.cat([first.expand_as(video), torch.cat([first, video[:, :-1]], dim=1)], dim=2).flatten(0, 1)


class SparseCausalUNet(UNetMotionModel):
    """A motion UNet whose spatial self-attention is sparse-causal."""

    _frames = 0

    def forward(self, sample: Tensor, *arguments: Any, **options: Any) -> Any:
        if sample.shape[2] != self._frames:
            self._frames = sample.shape[2]
            for name, module in self.named_modules():
                if ".attentions." in name and name.endswith(".attn1"):
                    module.set_processor(SparseCausalProcessor(self._frames))
        return super().forward(sample, *arguments, **options)
