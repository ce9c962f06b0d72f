"""Affordance (Afd): the fraction of frames in which the objects that a prompt names overlap the drivers' gaze.

Boxes have the shape (count, 4): left, top, right and bottom, as fractions of the frame.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np


class AfdRegions(NamedTuple):
    """The detected boxes or the gaze boxes of one frame, under the paper's rule and under the strict rule."""

    paper: np.ndarray
    strict: np.ndarray


def compute_gaze_regions(gaze_map: np.ndarray) -> AfdRegions | None:
    """Return the gaze regions of a uint8 (height, width) `gaze_map`, or None if it is all zero.

    The paper's region is the bounding box of the nonzero pixels. The strict region is the pixels above half the peak.
    """
    left, top, width, height = cv2.boundingRect(gaze_map)
    if not width:
        return None
    cropped_map = gaze_map[top : top + height, left : left + width]
    # Run-length encoding, with one box per horizontal run, is exact and much smaller than the mask.
    padded_mask = np.pad(cropped_map > cropped_map.max() // 2, ((0, 0), (1, 1)))
    rows, edges = np.divmod(np.flatnonzero(padded_mask[:, 1:] != padded_mask[:, :-1]), width + 1)
    run_boxes = np.stack([edges[::2], rows[::2], edges[1::2], rows[::2] + 1], axis=1)
    origin, scale = np.tile([left, top], 2), np.tile(gaze_map.shape[::-1], 2)
    bounding_box = np.array([[0, 0, width, height]])
    return AfdRegions(*(((boxes + origin) / scale).astype(np.float32) for boxes in (bounding_box, run_boxes)))


def select_detected_regions(
    clause_boxes: np.ndarray, entity_boxes: np.ndarray, entity_scores: np.ndarray
) -> AfdRegions:
    """Return all boxes of the collision clause (paper's rule) and the entity's top-scoring box (strict rule)."""
    return AfdRegions(clause_boxes, entity_boxes[np.argsort(-entity_scores, kind="stable")[:1]])


def compute_intersection_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection area of every pair of boxes, with the shape (len(first), len(second))."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(min=0).prod(axis=2)


def count_hits(detections: Sequence[AfdRegions], gaze_regions: Sequence[AfdRegions | None]) -> np.ndarray:
    """Return a video's hit counts under the paper's rule and the strict rule, and its count of frames with gaze."""
    counts = np.zeros(3)
    for detection, gaze in zip(detections, gaze_regions, strict=True):
        if gaze is not None:
            counts += _has_overlap(detection.paper, gaze.paper), _has_overlap(detection.strict, gaze.strict), 1
    return counts


def _has_overlap(boxes: np.ndarray, gaze_boxes: np.ndarray) -> bool:
    return len(boxes) > 0 and bool(compute_intersection_areas(boxes, gaze_boxes).any())


def sample_unrelated_videos(sources: Sequence[str], max_count: int) -> list[np.ndarray]:
    """For each video, sample the indices of up to `max_count` videos from other source clips, with a fixed seed."""
    _, clip_indices = np.unique(sources, return_inverse=True)
    rng = np.random.default_rng(0)
    candidates = (np.flatnonzero(clip_indices != clip_index) for clip_index in clip_indices)
    return [rng.choice(indices, min(max_count, len(indices)), replace=False) for indices in candidates]
