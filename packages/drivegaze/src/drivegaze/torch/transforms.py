"""Crops and horizontal flips. They use integer offsets after resizing, so video, maps and masks remain aligned."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from drivegaze.video import Size

MIN_CROPPED_PEAK = 0.1
"""A cropped map with a lower peak is set to zero, because normalizing would turn the tail of a Gaussian into gaze."""

_NON_DIRECTIONAL_PHRASES = (
    r"rights?[\s-]+of[\s-]+way|all\s+right|right\s+(?:after|ahead|away|before|behind|in\s+front|now)"
    r"|(?:be|been|being|is|are|was|were|has|have|had)\s+left(?!\s+of\b)"
    r"|left(?=\s+(?:the|its|his|her|their)\s+(?:road|lane|scene|carriageway)\b)"
)
_DIRECTION_PATTERN = re.compile(
    rf"\b(?:{_NON_DIRECTIONAL_PHRASES})\b|\b(left|right)(?=(?:most|wards?|hand)?\b)", re.IGNORECASE
)


def swap_left_and_right(text: str) -> str:
    """Swap the words "left" and "right" in `text`, except in phrases such as "right of way" or "left the road"."""

    def get_replacement(match: re.Match[str]) -> str:
        if not (word := match[1]):
            return match[0]
        opposite = "right" if word.lower() == "left" else "left"
        return opposite.upper() if word.isupper() else opposite.capitalize() if word[0].isupper() else opposite

    return _DIRECTION_PATTERN.sub(get_replacement, text)


@dataclass(frozen=True)
class CropAndFlip:
    """A crop of `size` at (`top`, `left`) in frames of `source_size`, followed by an optional horizontal flip."""

    source_size: Size
    top: int
    left: int
    size: Size
    is_flipped: bool

    def transform_images(self, images: np.ndarray) -> np.ndarray:
        """Return a transformed view of `images`, which has shape (..., height, width)."""
        cropped = images[(..., *self._region)]
        return cropped[..., ::-1] if self.is_flipped else cropped

    @property
    def _region(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.size[0]), slice(self.left, self.left + self.size[1])

    def transform_boxes(self, corners: np.ndarray) -> np.ndarray:
        """Transform (boxes, 4) edges x0, y0, x1, y1 in fractions of the frame, clipped to the crop, as float32."""
        pixels = corners.reshape(-1, 2, 2) * np.array(self.source_size[::-1], np.float64) - (self.left, self.top)
        fractions = (pixels / self.size[::-1]).clip(0, 1)
        if self.is_flipped:
            fractions[:, :, 0] = 1 - fractions[:, ::-1, 0]
        return fractions.reshape(-1, 4).astype(np.float32)

    def transform_video(self, frames: Iterable[np.ndarray], output: np.ndarray) -> None:
        """Transform uint8 (height, width, 3) `frames` into the contiguous `output`, (frames, 3, height, width).

        If `output` is float32, its values are in [0, 1].
        """
        as_float, planes = output.dtype != np.uint8, np.empty((3, *self.size), np.uint8)
        # All steps run on one frame at a time, while it is in the CPU cache.
        for frame, output_frame in zip(frames, output, strict=True):
            cropped = frame[self._region]
            cv2.split(cv2.flip(cropped, 1) if self.is_flipped else cropped, list(planes if as_float else output_frame))
            if as_float:
                _divide_by_255(planes.reshape(-1, self.size[1]), output_frame.reshape(-1, self.size[1]))

    def transform_maps(self, maps: Iterable[np.ndarray], as_density: bool, output: np.ndarray) -> None:
        """Transform float32 `maps` with a peak of 1 into `output`, and normalize each to a peak or a sum of 1."""
        for source_map, gaze_map in zip(maps, output, strict=True):
            gaze_map[:] = self.transform_images(source_map)
            if as_density or self.size != self.source_size:
                if (peak := gaze_map.max()) < MIN_CROPPED_PEAK:
                    gaze_map[:] = 0
                else:
                    gaze_map /= gaze_map.sum() if as_density else peak


def _divide_by_255(pixels: np.ndarray, output: np.ndarray) -> None:
    """Write the float32 quotients of the uint8 `pixels` to `output`, in two thirds of the time of `np.divide`.

    The factor is split into an exact term and a small one, because a product with 1 / 255 is rounded differently.
    """
    cv2.addWeighted(pixels, 1 / 256, pixels, 1 / 255 - 1 / 256, 0, output, cv2.CV_32F)


def sample_transform(
    size: Size,
    crop: Size | None,
    flip_probability: float,
    rng: np.random.Generator | None,
    is_centered: bool,
    target_map: np.ndarray | None,
) -> CropAndFlip:
    """Sample a transform for frames of `size`. A random crop contains the peak of `target_map`, if there is one."""
    output_size = crop or size
    min_corner, max_corner = np.zeros(2, int), np.subtract(size, output_size)
    if rng is None or is_centered or not crop:
        top, left = max_corner // 2
    else:
        if target_map is not None:
            peak = np.array(np.unravel_index(target_map.argmax(), size))
            min_corner, max_corner = np.maximum(min_corner, peak - output_size + 1), np.minimum(max_corner, peak)
        top, left = rng.integers(min_corner, max_corner, endpoint=True)
    is_flipped = rng is not None and bool(rng.random() < flip_probability)
    return CropAndFlip(size, int(top), int(left), output_size, is_flipped)
