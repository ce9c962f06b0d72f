"""Gated fusion of frames and gaze (equation 5)."""

import torch
from torch import Tensor, nn


class GatedFusion(nn.Module):
    """Gates the frames' tokens with a Gumbel-softmax of logits from the frames and the gaze."""

    def __init__(self, hidden_size: int, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature
        self.mix = nn.Sequential(
            nn.Conv1d(2 * hidden_size, hidden_size, 1), nn.ReLU(), nn.Conv1d(hidden_size, hidden_size, 1)
        )

    def forward(self, frames: Tensor, gaze: Tensor, gumbel: Tensor) -> Tensor:
        """Multiply `frames` by a Gumbel-softmax over its channels.

        All tensors are (batch, frames, tokens, hidden size).
        """
        concatenated = torch.cat([frames, gaze], dim=-1).flatten(1, 2)
        logits = self.mix(concatenated.transpose(1, 2)).transpose(1, 2).reshape(frames.shape)
        return frames * ((logits + gumbel) / self.temperature).softmax(dim=-1)
