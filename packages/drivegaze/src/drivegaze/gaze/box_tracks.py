"""Linking per-frame boxes into tracks, and interpolating tracks. Boxes are rows of (x0, y0, x1, y1)."""

import numpy as np

MIN_LINK_IOU = 0.1
"""The minimum intersection over union of two boxes of one track. It is low because annotations skip frames."""


def compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union (n, m) of the boxes `first` (n, 4) and `second` (m, 4), of positive area."""
    extents = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    intersections = np.maximum(extents, 0).prod(axis=-1)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=-1) for boxes in (first, second))
    return intersections / (first_areas[:, None] + second_areas - intersections)


def link_boxes(frames: np.ndarray, kinds: np.ndarray, boxes: np.ndarray, max_gap: int) -> np.ndarray:
    """Return a track index for each of `boxes`, which are sorted by `frames`. Tracks are numbered as they start.

    Each frame's boxes are assigned to the tracks of the same kind that have a box at most `max_gap` frames earlier, so
    that the total overlap with those tracks' latest boxes is maximal.
    """
    from scipy.optimize import linear_sum_assignment  # deferred, because it takes a second to import

    tracks, latest_rows, track_count = np.full(len(frames), -1), np.zeros(0, np.int64), 0
    for rows in np.split(np.arange(len(frames)), np.flatnonzero(np.diff(frames)) + 1):
        latest_rows = latest_rows[frames[latest_rows] >= frames[rows[0]] - max_gap]
        ious = compute_ious(boxes[latest_rows], boxes[rows]) * (kinds[latest_rows, None] == kinds[rows])
        ious[ious < MIN_LINK_IOU] = 0
        previous, current = linear_sum_assignment(ious, maximize=True)
        is_linked = ious[previous, current] > 0
        tracks[rows[current[is_linked]]] = tracks[latest_rows[previous[is_linked]]]
        new_rows = rows[tracks[rows] < 0]
        tracks[new_rows] = track_count + np.arange(len(new_rows))
        track_count += len(new_rows)
        latest_rows = np.concatenate([np.delete(latest_rows, previous[is_linked]), rows])
    return tracks


def interpolate_tracks(
    frames: np.ndarray, tracks: np.ndarray, boxes: np.ndarray, annotated_frames: np.ndarray, max_gap: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Interpolate each track linearly between consecutive `annotated_frames` that are at most `max_gap` apart.

    `annotated_frames` is sorted, unique and includes all `frames`. Return, for each new box, the index of the box that
    precedes it in its track, its frame, and its corners.
    """
    order = np.lexsort((frames, tracks))
    starts, ends = order[:-1], order[1:]
    gaps, ranks = frames[ends] - frames[starts], annotated_frames.searchsorted(frames)
    is_filled = (tracks[starts] == tracks[ends]) & (ranks[ends] - ranks[starts] == 1) & (gaps <= max_gap)
    counts = np.where(is_filled, gaps - 1, 0)
    steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts) + 1
    starts, ends, weights = starts.repeat(counts), ends.repeat(counts), steps / gaps.repeat(counts)
    return starts, frames[starts] + steps, boxes[starts] + weights[:, None] * (boxes[ends] - boxes[starts])
