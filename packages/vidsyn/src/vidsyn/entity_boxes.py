"""Per-frame boxes of one road user: locating them in score maps, stabilizing them, and resizing them for a swap.

A track is float (frames, 4): x0, y0, x1, y1 as fractions of the frame, with NaN in frames without a box.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
lazy from scipy import ndimage

from drivegaze.formats.prompts import get_entity_category

_SMOOTHING_FRAMES = 5


class Dimensions(NamedTuple):
    height_m: float
    width_m: float
    length_m: float

    @property
    def mean_area_m2(self) -> float:
        """The mean area of the front view and the side view."""
        return self.height_m * (self.width_m + self.length_m) / 2


DIMENSIONS = {
    "pedestrian": Dimensions(1.75, 0.7, 1.0),
    "cyclist": Dimensions(1.8, 0.7, 1.8),
    "motorbike": Dimensions(1.7, 0.85, 2.1),
    "car": Dimensions(1.55, 1.8, 4.3),
    "truck": Dimensions(2.9, 2.3, 6.2),
    "bus": Dimensions(3.1, 2.5, 10.0),
}
_DEFAULT_SIDE_VIEW = 0.3
"""The new road user's orientation, from front view (0) to side view (1), if the old box does not determine it."""


def merge_boxes(frame_boxes: Sequence[Sequence[Sequence[float]]]) -> np.ndarray:
    """Return the track whose box in each frame encloses all of that frame's boxes."""
    track = np.full((len(frame_boxes), 4), np.nan)
    for index, boxes in enumerate(frame_boxes):
        if boxes:
            track[index] = [*np.min(boxes, axis=0)[:2], *np.max(boxes, axis=0)[2:]]
    return track


def locate_peaks(maps: np.ndarray, threshold: float) -> np.ndarray:
    """Return the track of the dominant peak of non-negative `maps` (frames, height, width).

    A frame's box bounds the connected area around the peak that reaches `threshold` times the peak's value. The
    peak is chosen with the neighboring frames, and the track is median-filtered, so one outlier frame is ignored.
    """
    maps = maps.astype(np.float32)
    maps /= np.maximum(maps.max(axis=(1, 2), keepdims=True), 1e-30)
    support = maps * ndimage.gaussian_filter1d(maps, _SMOOTHING_FRAMES / 2, axis=0, mode="nearest")
    track, (height, width) = np.full((len(maps), 4), np.nan), maps.shape[1:]
    for index in np.flatnonzero(maps.any(axis=(1, 2))):
        peak = np.unravel_index(support[index].argmax(), (height, width))
        is_high = maps[index] >= threshold * maps[index][peak]
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_high.astype(np.uint8), connectivity=4)
        left, top, box_width, box_height, _ = statistics[labels[peak]]
        track[index] = left / width, top / height, (left + box_width) / width, (top + box_height) / height
    if np.isnan(track).all():
        return track
    return ndimage.median_filter(fill_gaps(track), (_SMOOTHING_FRAMES, 1), mode="nearest")


def get_relative_area(category: str | None) -> float:
    """Return the typical apparent area of a category as a multiple of a pedestrian's, or 1 for an unknown one."""
    dimensions, pedestrian = DIMENSIONS.get(get_entity_category(category or "") or ""), DIMENSIONS["pedestrian"]
    return dimensions.mean_area_m2 / pedestrian.mean_area_m2 if dimensions else 1.0


def fill_gaps(track: np.ndarray) -> np.ndarray:
    """Interpolate the frames without a box, and repeat the first and last box at the ends."""
    valid_indices = np.flatnonzero(~np.isnan(track[:, 0]))
    return np.stack([np.interp(np.arange(len(track)), valid_indices, edge[valid_indices]) for edge in track.T], axis=1)


def stabilize_track(track: np.ndarray) -> np.ndarray:
    """Return a track without gaps or jitter whose boxes contain those of `track`.

    Each edge takes its outermost position within five frames, and is then averaged over five frames.
    """
    outward = np.array([-1, -1, 1, 1])
    envelope = ndimage.maximum_filter1d(fill_gaps(track) * outward, _SMOOTHING_FRAMES, axis=0, mode="nearest")
    return ndimage.uniform_filter1d(envelope, _SMOOTHING_FRAMES, axis=0, mode="nearest") * outward


def pad_boxes(track: np.ndarray, margin: float, size: tuple[int, int]) -> np.ndarray:
    """Grow each side by `margin` times the shorter side of a frame of `size` (height, width), within the frame."""
    margin_x, margin_y = margin * min(size) / size[1], margin * min(size) / size[0]
    return np.clip(track + np.array([-margin_x, -margin_y, margin_x, margin_y]), 0, 1)


def enlarge_for_category(
    track: np.ndarray, old_category: str | None, new_category: str | None, size: tuple[int, int]
) -> np.ndarray:
    """Enlarge the boxes of an `old_category` until a `new_category` fits at the same distance, on the same ground.

    The old box's height determines the scale, and its width the road user's orientation. An unknown old category
    has a person's height. An unknown new category leaves the boxes unchanged.
    """
    if (new := DIMENSIONS.get(get_entity_category(new_category or "") or "")) is None:
        return track
    old_category = get_entity_category(old_category or "") or "pedestrian"
    old, (frame_height, frame_width) = DIMENSIONS[old_category], size
    x0, y0, x1, y1 = track.T
    pixels_per_m = np.maximum(y1 - y0, 1e-6) * frame_height / old.height_m
    side_view = _DEFAULT_SIDE_VIEW
    if old_category != "pedestrian":
        old_width_m = np.median((x1 - x0) * frame_width / pixels_per_m)
        side_view = float(np.clip((old_width_m - old.width_m) / (old.length_m - old.width_m), 0, 1))
    new_width = (new.width_m + side_view * (new.length_m - new.width_m)) * pixels_per_m / frame_width
    growth_x = np.maximum(new_width - (x1 - x0), 0) / 2
    top = np.minimum(y0, y1 - new.height_m * pixels_per_m / frame_height)
    return np.clip(np.stack([x0 - growth_x, top, x1 + growth_x, y1], axis=1), 0, 1)


def rasterize_track(track: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return bool (frames, height, width) of the pixels that each box touches."""
    x0, y0, x1, y1 = (track * np.array(size[::-1] * 2)).T[..., None, None]
    rows, columns = np.arange(size[0])[:, None], np.arange(size[1])
    return ((rows + 1 > y0) & (rows < y1)) & ((columns + 1 > x0) & (columns < x1))
