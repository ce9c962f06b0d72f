"""The causal branch, which maps the features of the temporal layers to three sets of answer logits.

It consists of causal token selection (CTS) blocks and the causal token grounding (CTG) answer head.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vidsyn.backbones.base import Backbone, HookPoint
from vidsyn.causal.fusion import GatedFusion
from vidsyn.causal.grounding import AnswerHead
from vidsyn.causal.selection import Selection, TokenSelection
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.encoders.vision import ClipFrameEncoder
from vidsyn.rng import PerSampleGenerator
from vidsyn.settings import CausalSettings

_PARTS_WITHOUT_CTS = {"all": (), "no-down": ("down",), "no-up": ("up",), "last": ("down", "mid", "up")}


def get_selection_hook_points(backbone: Backbone) -> list[HookPoint]:
    """Return the hook points that have a CTS block. The last block is part of CTG, so no ablation removes it."""
    *inner_points, last_point = backbone.get_hook_points()
    excluded_parts = _PARTS_WITHOUT_CTS[backbone.settings.causal.cts]
    return [*(point for point in inner_points if point.part not in excluded_parts), last_point]


class AnswerLogits(NamedTuple):
    """The answer logits, (batch, answers), computed from each of three sets of tokens."""

    causal: Tensor
    background: Tensor
    intervened: Tensor


class CausalBranch(nn.Module):
    """CTS blocks and the CTG answer head. Attribute names of submodules are stored as safetensors keys.

    With `clip`, the initial tokens come from gated fusion. Without it, they are learned positions and need no gaze.
    """

    def __init__(
        self,
        feature_channels: Sequence[int],
        clip: ClipFrameEncoder | None,
        text_hidden_size: int,
        settings: CausalSettings,
    ) -> None:
        super().__init__()
        if clip:
            self.grid, token_size, self.gaze_tokenizer = clip.grid, clip.hidden_size, clip.create_gaze_tokenizer()
            self.fusion = GatedFusion(token_size, settings.gate_temperature)
        else:
            self.grid, token_size = (settings.grid[0], settings.grid[1]), settings.width
            self.positions = nn.Parameter(0.02 * torch.randn(prod(self.grid), token_size))
        self.has_gate, num_tokens = clip is not None, prod(self.grid)
        self.num_causal = min(max(1, round(num_tokens * settings.causal_share)), num_tokens - 1)
        self.blocks = nn.ModuleList(
            TokenSelection(
                channels, token_size, settings.width, self.grid, self.num_causal, use_neighbors=not self.has_gate
            )
            for channels in feature_channels
        )
        self.head = AnswerHead(token_size, text_hidden_size, settings.width)

    def get_blocks(self) -> list[nn.Module]:
        """Return the layers to which gradient checkpointing and `torch.compile` are applied individually."""
        return [self.fusion, *self.blocks] if self.has_gate else [*self.blocks]

    def select_gated(
        self, features: Sequence[Tensor], frames: Tensor, gaze: Tensor, rng: PerSampleGenerator
    ) -> Selection:
        """Select tokens by gated fusion. `frames` holds CLIP's tokens, and `gaze` uint8 maps of CLIP's input size."""
        latent_frames = len(features[0]) // len(frames)
        frames, gaze = (average_by_latent_frame(values.float(), latent_frames) for values in (frames, gaze))
        inputs = frames, self.gaze_tokenizer(gaze), rng.sample_gumbel(frames.shape[1:])
        return self._run_blocks(features, self.compute_gates(*inputs))

    def select_ungated(self, features: Sequence[Tensor], batch_size: int) -> Selection:
        """Select tokens from the denoiser's `features` alone."""
        return self._run_blocks(
            features, repeat(self.positions.expand(batch_size, len(features[0]) // batch_size, -1, -1))
        )

    def _run_blocks(self, features: Sequence[Tensor], contexts: Iterator[Tensor]) -> Selection:
        selection = None
        for block, layer_features, context in zip(self.blocks, features, contexts, strict=False):
            selection = block(layer_features, context, selection)
        assert selection is not None
        return selection

    def compute_gates(self, frames: Tensor, gaze: Tensor, gumbel: Tensor) -> Iterator[Tensor]:
        """Return the gated tokens for each block. The gate's inputs are the same for all blocks, so it runs once."""
        return repeat(self.fusion(frames, gaze, gumbel))

    def compute_logits(
        self, selection: Selection, question: TextEmbeddings, answers: TextEmbeddings, rng: PerSampleGenerator
    ) -> AnswerLogits:
        """Return the logits of `answers` from the causal, the background and the intervened background tokens."""
        # Normalize before masking, because normalizing afterwards would cancel the mask's gradient.
        tokens = nn.functional.layer_norm(selection.tokens, selection.tokens.shape[-1:])
        mask, ranking = selection.mask[..., None], selection.ranking[..., None]
        causal = (tokens * mask).take_along_dim(ranking[:, :, : self.num_causal], dim=2).flatten(1, 2)
        background = (tokens * (1 - mask)).take_along_dim(ranking[:, :, self.num_causal :], dim=2).flatten(1, 2)
        token_sets = (causal, background, apply_intervention(background, rng))
        return AnswerLogits(*(self.head(token_set, question, answers) for token_set in token_sets))


def average_by_latent_frame(values: Tensor, latent_frames: int) -> Tensor:
    """Average `values` (batch, frames, ...) as a causal VAE groups frames: the first alone, then equal groups."""
    if values.shape[1] == latent_frames:
        return values
    return torch.cat([values[:, :1], values[:, 1:].unflatten(1, (latent_frames - 1, -1)).mean(dim=2)], dim=1)


def apply_intervention(tokens: Tensor, rng: PerSampleGenerator) -> Tensor:
    """Replace exactly a quarter of each sample's `tokens` (batch, tokens, hidden size) with noise."""
    _, count, hidden_size = tokens.shape
    indices = rng.sample_uniform((count,)).argsort(dim=1)[:, : count // 4, None].expand(-1, -1, hidden_size)
    return torch.scatter(tokens, 1, indices, rng.sample_normal((count // 4, hidden_size)).to(tokens.dtype))
