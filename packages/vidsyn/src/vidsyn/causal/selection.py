"""Causal token selection (CTS), equation 6 of the paper."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vidsyn.precision import autocast


class Selection(NamedTuple):
    """The tokens of one CTS block, their scores, and which of them are causal."""

    tokens: Tensor
    """(batch, frames, tokens, hidden size)"""
    mask: Tensor
    """(batch, frames, tokens): 1 on causal tokens and 0 elsewhere, with the gradient of the scores' softmax."""
    ranking: Tensor
    """(batch, frames, tokens): each frame's token indices in order of descending score."""
    scores: Tensor
    """(batch, frames, tokens)"""

    def compute_next_input(self) -> Tensor:
        """Return the next block's input, with causal tokens doubled so that this block's scorer receives a gradient.

        Normalization is per frame, because normalization per token would undo the doubling.
        """
        weighted = self.tokens * (1 + self.mask[..., None])
        return nn.functional.rms_norm(weighted, weighted.shape[-2:], eps=1e-6)


class TokenSelection(nn.Module):
    """A CTS block, which selects the `num_causal` highest-scoring tokens of each frame."""

    def __init__(
        self,
        channels: int,
        token_size: int,
        hidden_size: int,
        grid: tuple[int, int],
        num_causal: int,
        use_neighbors: bool,
    ) -> None:
        """`use_neighbors` adds a 3x3 convolution, so that a token can detect that it is part of a large road user."""
        super().__init__()
        self.grid, self.num_causal = grid, num_causal
        self.adapter: nn.Module = nn.Conv2d(channels, token_size, 1)
        if use_neighbors:
            self.adapter = nn.Sequential(self.adapter, nn.GELU(), nn.Conv2d(token_size, token_size, 3, padding=1))
        self.scorer = nn.Sequential(
            nn.LayerNorm(token_size),
            nn.Linear(token_size, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, 1, bias=False),
        )

    def forward(self, features: Tensor, initial_tokens: Tensor, previous: Selection | None) -> Selection:
        """Add a temporal layer's `features` (batch * frames, channels, h, w) to `initial_tokens`, and select tokens."""
        context = initial_tokens if previous is None else initial_tokens + previous.compute_next_input()
        resized = nn.functional.interpolate(features, self.grid, mode="bilinear")
        tokens = self.adapter(resized).flatten(2).transpose(1, 2).reshape(context.shape) + context
        hidden = self.scorer[:-1](tokens)
        with autocast(torch.float32, tokens.device):  # bfloat16 scores tie, which favors the top left
            scores = self.scorer[-1](hidden.float()).squeeze(-1)
        ranking = scores.argsort(dim=-1, descending=True, stable=True)
        hard_mask = torch.zeros_like(scores).scatter_(-1, ranking[..., : self.num_causal], 1.0)
        soft_mask = scores.softmax(dim=-1) * self.num_causal
        return Selection(tokens, hard_mask + (soft_mask - soft_mask.detach()), ranking, scores)
