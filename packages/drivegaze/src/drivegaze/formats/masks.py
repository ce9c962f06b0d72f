"""Reading users' masks: one image for all frames, or a directory or video with one mask per frame."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from drivegaze.utils.files import compute_digest, compute_file_sha256
from drivegaze.video import IMAGE_SUFFIXES, compute_content_digest, count_frames, iter_frames, validate_frame_indices
from drivegaze.video.images import decode_image, list_image_names, read_rgb_image
from drivegaze.video.index import get_video_index

_LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")
_LOSSY_THRESHOLD = 127


def is_image_file(path: Path) -> bool:
    """Return whether `path` is an existing file with the suffix of an image format."""
    return path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()


def compute_mask_digest(path: Path, frame_indices: list[int]) -> str:
    """Return a digest of the masks that `path` provides for `frame_indices`."""
    if is_image_file(path):
        return compute_digest(compute_file_sha256(path))
    return compute_digest(compute_content_digest(path, frame_indices), frame_indices)


def read_masks(path: Path, frame_indices: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield a bool (height, width) mask for each of `frame_indices`, or only one if `path` is a single image.

    A pixel is in the mask if it is neither black nor transparent, at any bit depth. Lossy formats add noise to black
    pixels, so in those formats a pixel must exceed half of the maximum brightness.
    """
    if is_image_file(path):
        return iter([_read_mask_image(path)])
    if not path.is_dir():
        stream = get_video_index(path).stream
        threshold = 0 if stream and stream.is_lossless else _LOSSY_THRESHOLD
        return (image.max(axis=2) > threshold for image in iter_frames(path, frame_indices))
    indices, names = validate_frame_indices(frame_indices, count_frames(path), path), list_image_names(path)
    size = _read_mask_image(path / names[0]).shape[::-1]
    masks = (_read_mask_image(path / names[index]) for index in indices)
    return (cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT) > 0 for mask in masks)


def _read_mask_image(path: Path) -> np.ndarray:
    if path.suffix.lower() not in _LOSSLESS_SUFFIXES:
        return read_rgb_image(path).max(axis=2) > _LOSSY_THRESHOLD
    channels = np.atleast_3d(decode_image(path, cv2.IMREAD_UNCHANGED)) > 0
    is_colored, is_opaque = channels[..., :3].any(axis=2), channels[..., 3:].all(axis=2)
    if is_opaque.all() or not is_opaque.any():
        return is_colored
    mask = is_colored & is_opaque
    return mask if mask.any() else is_opaque  # a black stroke on a transparent layer
