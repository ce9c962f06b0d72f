"""The fixed rectangle of a source that a mask-conditioned model edits at its own resolution."""

from typing import NamedTuple

import cv2
import numpy as np

from drivegaze.video import Size, resize_image

_MAX_UPSCALING = 2
_ASPECT_TOLERANCE = 0.03


class Crop(NamedTuple):
    """A rectangle in source pixels. It extends past the frame if the model's aspect ratio requires that."""

    top: int
    left: int
    height: int
    width: int

    def extract_frames(self, frames: np.ndarray, size: Size) -> np.ndarray:
        """Cut the crop from (frames, height, width, ...) and resize it. Past the frame, edge pixels are repeated."""
        return np.stack([resize_image(self.extract_image(frame), size) for frame in frames])

    def extract_image(self, image: np.ndarray) -> np.ndarray:
        """Cut the crop from one image at its own scale. The result is a view if the crop is inside the image."""
        top, left = max(self.top, 0), max(self.left, 0)
        part = image[top : self.top + self.height, left : self.left + self.width]
        if part.shape[:2] == (self.height, self.width):
            return part
        rows = np.clip(np.arange(self.height) + self.top, 0, image.shape[0] - 1)
        columns = np.clip(np.arange(self.width) + self.left, 0, image.shape[1] - 1)
        return image.take(rows, axis=0).take(columns, axis=1)

    def extract_mask(self, mask: np.ndarray, size: Size) -> np.ndarray:
        """Like `extract_frames` for a bool mask. Every output pixel that a masked pixel contributes to is masked."""
        return np.stack([self.extract_frames(frame[None].astype(np.float32), size)[0] > 0 for frame in mask])

    def restore_area(self, image: np.ndarray, area: Crop) -> np.ndarray:
        """Invert `extract_frames` for one image, and return the source's `area`, which is valid inside the crop."""
        if self.height * self.width > image.shape[0] * image.shape[1]:
            image = cv2.resize(image, (self.width, self.height), interpolation=cv2.INTER_CUBIC)
        else:
            image = resize_image(image, (self.height, self.width))
        return area._replace(top=area.top - self.top, left=area.left - self.left).extract_image(image)


def find_bounding_crop(mask: np.ndarray) -> Crop:
    """Return the smallest rectangle that contains the nonzero pixels of a bool or uint8 image. It may be empty."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return Crop(top, left, height, width)


def choose_crop(region: np.ndarray, model_size: Size, context: float) -> Crop:
    """Return a crop with the model's aspect ratio that contains the non-empty bool `region` of every frame.

    It is `context` times as large as the region, where the frame allows, and at least half of the model's size.
    A frame no larger than `model_size` is cropped only as far as the model's aspect ratio requires.
    """
    frame_height, frame_width = region.shape[1:]
    top, left, height, width = find_bounding_crop(region.any(axis=0))
    aspect_ratio = model_size[1] / model_size[0]
    region_height = max(height, width / aspect_ratio)
    inscribed_height = min(frame_height, frame_width / aspect_ratio)
    preferred_height = max(context * region_height, model_size[0] / _MAX_UPSCALING)
    if preferred_height >= inscribed_height or inscribed_height <= model_size[0]:
        if abs(frame_width / frame_height / aspect_ratio - 1) < _ASPECT_TOLERANCE:
            return Crop(0, 0, frame_height, frame_width)
        preferred_height = max(inscribed_height, region_height)
    crop_height, crop_width = round(preferred_height), max(1, round(preferred_height * aspect_ratio))
    return Crop(
        _get_offset(top, height, crop_height, frame_height),
        _get_offset(left, width, crop_width, frame_width),
        crop_height,
        crop_width,
    )


def _get_offset(region_start: int, region_length: int, crop_length: int, frame_length: int) -> int:
    """Center the crop on the region along one axis, then shift it to overlap the frame as much as possible."""
    margin = frame_length - crop_length
    return int(np.clip(region_start - (crop_length - region_length) // 2, min(0, margin), max(0, margin)))
