"""Encoding and decoding the parts of a frame's record."""

from collections.abc import Iterator

import cv2
import numpy as np
from isal import isal_zlib

from drivegaze.dataset.clip import Clip
from drivegaze.video import Size

_PIXELS_PER_BATCH = 64 * 224 * 224
_PIXEL_INDEX_DTYPE = np.dtype("<u4")


def encode_records(clip: Clip, size: Size, quality: int) -> Iterator[tuple[list[bytes], bool]]:
    """Yield for each frame of `clip` its encoded `RECORD_PARTS`, and whether its gaze map is nonzero."""
    has_gaze = clip.find_frames_with_gaze() if clip.has_points else np.zeros(clip.num_frames, bool)
    for frame_indices in clip.split_frame_indices(max(1, _PIXELS_PER_BATCH // (size[0] * size[1]))):
        images = samples = maps = masks = [b""] * len(frame_indices)
        if clip.video:
            images = [_encode_image(image, quality) for image in clip.frames(frame_indices, size, fast=True)]
        if clip.has_points:
            points = clip.read_points(frame_indices[0], frame_indices[-1] + 1)
            samples = [points.rows[rows].tobytes() for rows in points.get_row_slices(frame_indices)]
        elif clip.has_maps:
            gaze_maps = np.rint(clip.float_maps(frame_indices, size) * 255).astype(np.uint8)
            has_gaze[frame_indices] = gaze_maps.any(axis=(1, 2))
            maps = [isal_zlib.compress(gaze_map.tobytes(), 2) if gaze_map.any() else b"" for gaze_map in gaze_maps]
        if clip.has_fixations and not clip.has_points:
            fixation_masks = clip.fixations(frame_indices, size)
            masks = [np.flatnonzero(mask).astype(_PIXEL_INDEX_DTYPE).tobytes() for mask in fixation_masks]
        for frame_index, *parts in zip(frame_indices, images, samples, maps, masks, strict=True):
            yield parts, bool(has_gaze[frame_index])


def _encode_image(image: np.ndarray, quality: int) -> bytes:
    # Chroma is not subsampled, because a brake light is only two pixels wide at typical pack sizes.
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    options += [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decode_image(data: memoryview) -> np.ndarray:
    """Decode the JPEG `data` to a uint8 RGB array of shape (height, width, 3)."""
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert image is not None  # the record's checksum has been verified
    return image


def decode_map(data: memoryview, size: Size) -> np.ndarray:
    """Decompress `data` to a read-only uint8 array whose shape is `size`. Empty `data` is a map of zeros."""
    byte_count = size[0] * size[1]
    pixels = isal_zlib.decompressobj().decompress(data, byte_count) if data else bytes(byte_count)
    return np.frombuffer(pixels, np.uint8).reshape(size)


def decode_mask(data: memoryview, size: Size) -> np.ndarray:
    """Return a bool array whose shape is `size`, which is True at the pixels that `data` lists."""
    mask = np.zeros(size, bool)
    mask.put(np.frombuffer(data, _PIXEL_INDEX_DTYPE), True)
    return mask
