"""Gaze supervision: a prior on the token scores, and spatial weights for the diffusion loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vidsyn.precision import autocast


def compute_gaze_distribution(maps: Tensor, grid: Sequence[int], spread: Sequence[float]) -> Tensor:
    """Convert `maps` (..., height, width) to each grid cell's fraction of the gaze, (..., rows, columns).

    Gaze covers only one point of a road user, so it is first blurred by a Gaussian whose standard deviations `spread`
    are fractions of the height and width. A frame without gaze is all zeros.
    """
    with autocast(torch.float32, maps.device):
        row_pooling, column_pooling = (
            _create_pooling_matrix(*axis, maps.device) for axis in zip(grid, maps.shape[-2:], spread, strict=True)
        )
        mass = row_pooling @ maps.float() @ column_pooling.T
    return mass / mass.sum(dim=(-2, -1), keepdim=True).clamp_min(1e-20)


def compute_prior_loss(scores: Tensor, distribution: Tensor) -> Tensor:
    """Return KL(`distribution` || softmax(`scores`)) for inputs (batch, frames, tokens), averaged over frames."""
    return (
        torch.nn.functional.kl_div(scores.log_softmax(dim=-1), distribution, reduction="none").sum(dim=-1).mean(dim=-1)
    )


def compute_loss_weights(distribution: Tensor, emphasis: float) -> Tensor:
    """Return weights with mean 1 per frame. The fraction `emphasis` follows the gaze, and the rest is uniform."""
    density = distribution * distribution.shape[-2:].numel()
    return 1 + emphasis * (density - density.mean(dim=(-2, -1), keepdim=True))


def _create_pooling_matrix(cell_count: int, pixel_count: int, spread: float, device: torch.device) -> Tensor:
    """Return the fraction of each pixel's Gaussian that falls in each cell, as (cells, pixels)."""
    edges = torch.linspace(0, 1, cell_count + 1, device=device)
    centers = (torch.arange(pixel_count, device=device) + 0.5) / pixel_count
    return torch.special.ndtr((edges[:, None] - centers) / spread).diff(dim=0)
