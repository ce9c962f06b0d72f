"""Causal token selection (CTS) outside training: scoring the tokens of a video's causal entity without gaze."""

from pathlib import Path

import torch
from torch import Tensor

from drivegaze.utils.errors import InputError
from vidsyn.backbones import Backbone
from vidsyn.causal.branch import CausalBranch, get_selection_hook_points
from vidsyn.causal.selection import Selection
from vidsyn.causal.weights import load_causal_weights
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.rng import seed_default_generator

SELECTION_TIME = 0.1
"""The noise level of the denoiser's input during selection, as a fraction of the noise schedule."""


class TokenSelector:
    """Applies the CTS weights in `weights_path` to the features of `backbone`."""

    def __init__(self, backbone: Backbone, weights_path: Path, text_hidden_size: int, device: torch.device) -> None:
        self._backbone, self._hook_points = backbone, get_selection_hook_points(backbone)
        with seed_default_generator(0):
            channel_counts = [point.channels for point in self._hook_points]
            self._branch = CausalBranch(channel_counts, None, text_hidden_size, backbone.settings.causal)
        if not load_causal_weights(self._branch, weights_path):
            raise InputError(f"The CTS in {weights_path} does not match causal.grid, causal.width and causal.cts.")
        self._branch.eval().to(device)
        self.grid = self._branch.grid

    @torch.no_grad()
    def __call__(
        self, latents: Tensor, noise: Tensor, prompt_embeds: TextEmbeddings, control: Tensor | None
    ) -> Selection:
        """Select the tokens of `latents`. `control` must mask the entire source, as it does when CTS is trained."""
        times = torch.full((len(latents),), SELECTION_TIME, device=latents.device)
        with self._backbone.capture_features(self._hook_points, latents.shape) as features:
            self._backbone.denoise(latents, noise, times, prompt_embeds, control)
        return self._branch.select_ungated(features, len(latents))
