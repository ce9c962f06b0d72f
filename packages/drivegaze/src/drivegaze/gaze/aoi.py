"""Measures of gaze on moving areas of interest. Boxes are rows of (x0, y0, x1, y1), as fractions of the frame."""

import numpy as np


def find_samples_in_boxes(
    sample_frames: np.ndarray, x: np.ndarray, y: np.ndarray, box_frames: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample index and the box index of each pair in which the sample lies in a box of its frame.

    `sample_frames` is sorted, so a box's candidates are one slice of the samples. Edges are inside the box. The pairs
    are ordered by box, then by sample.
    """
    starts = sample_frames.searchsorted(box_frames)
    counts = sample_frames.searchsorted(box_frames, "right") - starts
    stops = counts.cumsum()
    samples = (starts + counts - stops).repeat(counts)
    samples += np.arange(len(samples))
    is_inside = np.ones(len(samples), bool)
    for axis, positions in enumerate((x, y)):
        candidates = positions.take(samples)
        is_inside &= candidates >= boxes[:, axis].repeat(counts)
        is_inside &= candidates <= boxes[:, axis + 2].repeat(counts)
    pairs = np.flatnonzero(is_inside)
    return samples.take(pairs), np.arange(len(boxes)).repeat(np.diff(pairs.searchsorted(stops), prepend=0))


def compute_map_fractions(gaze_map: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the fraction of the sum of the nonzero `gaze_map` in each box. Pixels count by their covered area."""
    height, width = gaze_map.shape
    rows, columns = _compute_coverage(boxes[:, 1::2], height), _compute_coverage(boxes[:, ::2], width)
    return ((rows @ gaze_map) * columns).sum(axis=1, dtype=np.float64) / gaze_map.sum(dtype=np.float64)


def _compute_coverage(intervals: np.ndarray, pixel_count: int) -> np.ndarray:
    """Return the fraction of each pixel that each of `intervals` (n, 2) covers, with shape (n, `pixel_count`)."""
    covered = np.clip(intervals[:, :, None].astype(np.float64) * pixel_count - np.arange(pixel_count), 0, 1)
    return (covered[:, 1] - covered[:, 0]).astype(np.float32)
