"""Boxes, crops and masks. A box is float (4,): x0, y0, x1, y1 in pixels of the frame."""

from dataclasses import dataclass

import cv2
import numpy as np

from drivegaze.video import Size

CROP_SCALE = 2.5
"""The side of the crop around an object, as a multiple of the object's longer side."""
MIN_CROP_SIDE_PX = 64
MIN_COMPONENT_RATIO = 0.1
"""A connected component with less than this fraction of the largest one's area is noise."""
EDGE_TOLERANCE = 0.015
"""A box touches an edge within this fraction of the crop's side."""


@dataclass(frozen=True)
class Crop:
    """A rectangle inside a frame of `frame_size` (height, width). `box` is int (4,)."""

    box: np.ndarray
    frame_size: Size

    @classmethod
    def from_center(cls, center: np.ndarray, side_px: float, frame_size: Size) -> Crop:
        """Return the square around `center` (x, y), shifted into the frame and limited to its size."""
        limits = np.array(frame_size[::-1])
        sides = np.minimum(round(max(side_px, MIN_CROP_SIDE_PX)), limits)
        origin = np.clip(np.rint(center - sides / 2), 0, limits - sides).astype(int)
        return cls(np.concatenate([origin, origin + sides]), frame_size)

    @classmethod
    def from_object(cls, box: np.ndarray, frame_size: Size) -> Crop:
        """Return the crop in which the object in `box` is segmented."""
        return cls.from_center(get_center(box), CROP_SCALE * get_sides(box).max(), frame_size)

    def extract_image(self, frame: np.ndarray) -> np.ndarray:
        """Return a view of the crop's pixels in `frame`."""
        return frame[self.box[1] : self.box[3], self.box[0] : self.box[2]]

    def to_fractions(self, coordinates: np.ndarray) -> np.ndarray:
        """Convert a point or a box from pixels of the frame to fractions of the crop."""
        return ((coordinates.reshape(-1, 2) - self.box[:2]) / get_sides(self.box)).clip(0, 1).ravel()

    def to_pixels(self, fractions: np.ndarray) -> np.ndarray:
        """Convert a point or a box from fractions of the crop to pixels of the frame."""
        return (fractions.reshape(-1, 2).clip(0, 1) * get_sides(self.box) + self.box[:2]).ravel()

    def is_truncating(self, box: np.ndarray) -> bool:
        """Return whether `box` touches an edge of the crop that is not an edge of the frame."""
        is_inner_edge = self.box != [0, 0, *self.frame_size[::-1]]
        is_touching = np.abs(box - self.box) <= EDGE_TOLERANCE * get_sides(self.box).max()
        return bool((is_inner_edge & is_touching).any())


@dataclass(frozen=True)
class Segment:
    """An object in one frame: its `box`, and its `image` and bool `mask` inside that box."""

    box: np.ndarray
    image: np.ndarray
    mask: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray, crop: Crop, frame: np.ndarray) -> Segment | None:
        """Return the object in a `mask` of `crop`, without small components, or None if the mask is empty."""
        component_count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
        if component_count < 2:
            return None
        areas = statistics[1:, cv2.CC_STAT_AREA]
        mask = np.concatenate([[False], areas >= MIN_COMPONENT_RATIO * areas.max()]).take(np.asarray(labels, int))
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
        region = np.s_[top : top + height, left : left + width]
        box = np.array([left, top, left + width, top + height], float) + np.tile(crop.box[:2], 2)
        return cls(box, crop.extract_image(frame)[region].copy(), mask[region])

    def compute_distance(self, point: np.ndarray) -> float:
        """Return the distance in pixels from `point` (x, y) to the nearest pixel of the mask."""
        return float(np.linalg.norm(np.argwhere(self.mask)[:, ::-1] + self.box[:2] + 0.5 - point, axis=1).min())


def get_center(box: np.ndarray) -> np.ndarray:
    """Return the center (x, y) of `box`."""
    return (box[:2] + box[2:]) / 2


def get_sides(box: np.ndarray) -> np.ndarray:
    """Return the (width, height) of `box`."""
    return box[2:] - box[:2]


def compute_area(box: np.ndarray) -> float:
    """Return the area of `box`, which is 0 if it is inverted."""
    return float(get_sides(box).clip(min=0).prod())


def pad_box(box: np.ndarray, margin_px: float) -> np.ndarray:
    """Move each edge of `box` outwards by `margin_px`."""
    return box + margin_px * np.array([-1, -1, 1, 1])


def compute_intersection(first: np.ndarray, second: np.ndarray) -> float:
    """Return the area that two boxes share."""
    return compute_area(np.concatenate([np.maximum(first[:2], second[:2]), np.minimum(first[2:], second[2:])]))


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Return the intersection over union of two boxes."""
    intersection = compute_intersection(first, second)
    return intersection / (compute_area(first) + compute_area(second) - intersection)
