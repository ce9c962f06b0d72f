"""`GazeItem`, the dictionary that `GazeClips` returns."""

from typing import TypedDict

import torch


class GazeItem(TypedDict, total=False):
    """One window of `GazeClips`. It also has an entry for each of the requested `columns`."""

    video: torch.Tensor
    """float32 (frames, 3, height, width): RGB in [0, 1], or uint8 if requested."""
    gaze: torch.Tensor
    """float32 (frames, 1, height, width): maps with a peak or a sum of 1, or zeros for a frame without gaze."""
    fixations: torch.Tensor
    """bool (frames, 1, height, width): the fixated pixels. The key is absent if no clip has fixation data."""
    has_fixations: bool
    """Whether the clip has fixation data. If not, its masks are empty."""
    frames: torch.Tensor
    """int64 (frames,): the indices of the frames in the clip."""
    time_to_collision_s: torch.Tensor
    """float32 (frames,): the seconds until the collision frame; negative after it, and NaN if the clip has none."""
    dataset: str
    """The directory name of the dataset, or its path if two datasets have the same name."""
    clip_id: str
    prompt: str
    flipped: bool
    crop_corner: torch.Tensor
    """int64 (2,): the top and left of the crop in the resized frame, before any flip."""
    boxes: torch.Tensor
    """float32 (frames, boxes, 4): x0, y0, x1 and y1 as fractions of the item's width and height, padded with zeros.

    The second dimension is the largest count of boxes on any frame of the datasets. This key and the following ones
    require `boxes=True`.
    """
    box_mask: torch.Tensor
    """bool (frames, boxes): True for a box, and False for padding."""
    box_kinds: torch.Tensor
    """int64 (frames, boxes): the index of each box's kind in `GazeClips.box_kinds`, or -1 for padding."""
    box_tracks: torch.Tensor
    """int64 (frames, boxes): the index of each box's `object` in the clip's sorted object ids, or -1 for padding."""
    box_causal: torch.Tensor
    """bool (frames, boxes): whether the object causes the accident."""
    has_boxes: bool
    """Whether the clip has any box. False can also mean that the clip was not annotated."""
