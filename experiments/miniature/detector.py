"""Training the detector of synthetic road users. Smeared road users are negatives, so that it rejects failed edits."""

from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from drivegaze.formats.manifest import read_manifest
from drivegaze.video import read_frames, resize_image
from optimization import DEVICE, enable_autocast, sample_indices, sample_uniform, train_model
from scenes import STORED_FRAMES, read_shards
from vidsyn_eval.models.synthetic_network import (
    CATEGORIES,
    INPUT_SIZE,
    STRIDE,
    SyntheticDetectorNetwork,
    get_cell_centers,
)

_MIN_HEIGHT, _MIN_VISIBLE_FRACTION, _SMEAR_PROBABILITY = 0.08, 0.45, 0.35


def apply_warp(pixels: Tensor, amplitudes_px: Tensor, grid_size: tuple[int, int]) -> Tensor:
    """Displace each image by a smooth random field with `grid_size` knots and a deviation of `amplitudes_px`."""
    field = functional.interpolate(torch.randn(len(pixels), 2, *grid_size, device=DEVICE), INPUT_SIZE, mode="bicubic")
    y, x = (torch.arange(side, device=DEVICE) + 0.5 for side in INPUT_SIZE)
    offsets = field * amplitudes_px.view(-1, 1, 1, 1)
    grid = torch.stack([(x + offsets[:, 0]) / INPUT_SIZE[1], (y[:, None] + offsets[:, 1]) / INPUT_SIZE[0]], dim=-1)
    return functional.grid_sample(pixels, 2 * grid - 1, padding_mode="border", align_corners=False)


def apply_blur(pixels: Tensor, factor: int) -> Tensor:
    return functional.interpolate(functional.avg_pool2d(pixels, factor), INPUT_SIZE, mode="bilinear")


def read_smear_patches(directory: Path) -> Tensor:
    """Return the regions of a directory of failed local edits, as (patches, 3, 96, 96) in [0, 1]."""
    patches = []
    for entry in read_manifest(directory):
        frames, masks = (read_frames(directory / name) for name in (entry.video, entry.region.masks))
        for frame, mask in zip(frames, masks, strict=True):
            left, top, width, height = cv2.boundingRect(np.ascontiguousarray(mask[..., 0]))
            patches.append(resize_image(frame[top : top + height, left : left + width], (96, 96)))
    return torch.from_numpy(np.stack(patches)).to(DEVICE).permute(0, 3, 1, 2) / 255


def sample_patches(patches: Tensor, boxes: Tensor) -> Tensor:
    """Return frames in which a random patch, randomly mirrored and recolored, is stretched over each box."""
    count = len(boxes)
    channel_order = sample_uniform(count, 3, 1, 1).argsort(dim=1)
    selected = patches[sample_indices(len(patches), count)].take_along_dim(channel_order, dim=1)
    y, x = ((torch.arange(side, device=DEVICE) + 0.5) / side for side in INPUT_SIZE)
    centers, sizes = (
        (boxes[:, :2] + boxes[:, 2:]) / 2,
        (boxes[:, 2:] - boxes[:, :2] + 0.05) * (1 + sample_uniform(count, 2) / 2),
    )
    sizes = torch.stack([sizes[:, 0] * (2 * sample_indices(2, count) - 1), sizes[:, 1]], dim=1)
    grid = (
        2 * (torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1) - centers[:, None, None]) / sizes[:, None, None]
    )
    return functional.grid_sample(selected, grid, padding_mode="reflection", align_corners=False)


def apply_degradation(pixels: Tensor, entity_boxes: Tensor, is_smeared: Tensor, patches: Tensor) -> Tensor:
    """Degrade every image about as much as a good edit is, and smear the entity in those that `is_smeared` marks."""
    count = len(pixels)
    pixels = apply_warp(pixels, 1.3 * sample_uniform(count), (16, 28))
    pixels = pixels.lerp(apply_blur(pixels, 2), sample_uniform(count, 1, 1, 1).square())
    heights_px = (entity_boxes[:, 3] - entity_boxes[:, 1]) * INPUT_SIZE[0]
    amplitudes_px = 1 + 0.12 * heights_px * sample_uniform(count).square()
    smears = apply_warp(pixels, amplitudes_px, (12, 21)).lerp(
        apply_warp(pixels, amplitudes_px, (7, 12)), sample_uniform(count, 1, 1, 1)
    )
    smears = apply_blur(smears, 4).lerp(apply_blur(smears, 8), sample_uniform(count, 1, 1, 1).pow(3))
    # A diffusion model's smears keep the textures of the requested category, and blurred negatives lack those.
    smears = torch.where(sample_uniform(count, 1, 1, 1) < 0.75, sample_patches(patches, entity_boxes), smears)
    x0, y0, x1, y1 = entity_boxes[:, None, None, None].unbind(-1)
    y, x = ((torch.arange(side, device=DEVICE) + 0.5) / side for side in INPUT_SIZE)
    depth = torch.minimum(torch.minimum(x - x0, x1 - x), torch.minimum(y[:, None] - y0, y1 - y[:, None]))
    pixels = pixels.lerp(smears, (1 + depth / 0.05).clamp(0, 1) * is_smeared.view(-1, 1, 1, 1))
    return (pixels * (0.8 + 0.4 * sample_uniform(count, 3, 1, 1)) + 0.01 * torch.randn_like(pixels)).clamp(0, 1)


def compute_detection_loss(
    logits: Tensor, predicted_boxes: Tensor, boxes: Tensor, categories: Tensor, is_smeared: Tensor
) -> Tensor:
    """`boxes` is (batch, road users, 5): the corners and the visible fraction. Road user 0 may be smeared."""
    corners, centers = boxes[..., :4], get_cell_centers(DEVICE)
    sizes, midpoints = corners[..., 2:] - corners[..., :2], (corners[..., :2] + corners[..., 2:]) / 2
    radii = torch.stack([(sizes[..., axis] / 4).clamp(min=0.51 * STRIDE / INPUT_SIZE[1 - axis]) for axis in (0, 1)], -1)
    is_near = ((centers - midpoints[:, :, None]).abs() <= radii[:, :, None]).all(-1) & (sizes.prod(-1) > 0)[..., None]
    is_entity = torch.arange(boxes.shape[1], device=DEVICE) == 0
    overlaps_entity = ((corners[..., :2] < corners[:, :1, 2:]) & (corners[..., 2:] > corners[:, :1, :2])).all(-1)
    is_target = (sizes[..., 1] >= _MIN_HEIGHT) & (boxes[..., 4] >= _MIN_VISIBLE_FRACTION)
    is_target = is_target & ~(is_smeared[:, None] & overlaps_entity)
    is_ignored = ~is_target & ~(is_smeared[:, None] & is_entity)
    # Where road users overlap, a cell belongs to the smallest.
    areas, owners = torch.where(is_near & is_target[..., None], sizes.prod(-1)[..., None], 2.0).min(dim=1)
    is_positive = areas < 2
    is_supervised = is_positive | ~(is_near & is_ignored[..., None]).any(dim=1)
    classes = torch.arange(len(CATEGORIES), device=DEVICE)
    targets = ((categories.gather(1, owners)[..., None] == classes) & is_positive[..., None]).float()
    focal = (
        functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        * (logits.sigmoid() - targets).abs()
    )
    true_boxes = corners.take_along_dim(owners[..., None], dim=1)
    scales = (true_boxes[..., 2:] - true_boxes[..., :2]).repeat(1, 1, 2) + 0.05
    box_errors = ((predicted_boxes - true_boxes).abs() / scales).sum(-1)
    return ((focal.sum(-1) * is_supervised).sum() + (box_errors * is_positive).sum()) / is_positive.sum().clamp(min=1)


def train_detector(work_directory: Path, shard_count: int, batch_size: int, duration_s: float) -> None:
    shards = list(read_shards(work_directory, shard_count))
    frames, boxes, categories = (
        torch.cat([torch.from_numpy(shard[name]).to(DEVICE) for shard in shards])
        for name in ("frames", "boxes", "categories")
    )
    patches = read_smear_patches(work_directory / "smears")
    network = SyntheticDetectorNetwork().to(DEVICE, memory_format=torch.channels_last)
    if (weights_path := work_directory / "synthetic_detector.safetensors").exists():  # Continue an earlier run.
        network.load_state_dict(load_file(weights_path))

    def compute_loss() -> Tensor:
        scenes, frame_indices = sample_indices(len(frames), batch_size), sample_indices(STORED_FRAMES, batch_size)
        frame_boxes, is_smeared = boxes[scenes, frame_indices], sample_uniform(batch_size) < _SMEAR_PROBABILITY
        pixels = apply_degradation(
            frames[scenes, frame_indices].permute(0, 3, 1, 2) / 255, frame_boxes[:, 0, :4], is_smeared, patches
        )
        with enable_autocast():
            logits, predicted_boxes = network(pixels)
        return compute_detection_loss(logits, predicted_boxes, frame_boxes, categories[scenes], is_smeared)

    train_model(network, compute_loss, 3e-3, duration_s)
    save_file(network.half().cpu().state_dict(), weights_path)
