"""Identifying a clip's footage, so that gaze is never paired with other footage of the same name."""

import base64
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from drivegaze.utils.errors import InputError
from drivegaze.video.decoder import decode_frames
from drivegaze.video.images import MAX_CACHED_CLIPS, get_frame_names
from drivegaze.video.index import VideoIndex, compute_content_digest, get_cache_key, get_video_index, index_and_decode
from drivegaze.video.reader import convert_to_rgb, load_frames, validate_frame_indices

_THUMBNAIL = np.dtype([("frame", "<i4"), ("luma", np.uint8, (9, 16))])
_DECODE_SIZE = (72, 128)
_MAX_MEAN_DIFFERENCE, _MAX_DIFFERENCE = 4, 16
"""The limits for matching thumbnails, in gray levels. Real dashcam clips re-encoded at CRF 35 stay below both."""
_MIN_CONTRAST = 48
_MAX_EXTRA_PIXELS = 500_000
"""A frame is replaced by its keyframe if decoding up to it would take more pixels than this."""


class FootageIdentity(NamedTuple):
    """The identity of a video file or a directory of frames, wherever it is stored."""

    digest: str
    """A digest of a file's video packets, or of a directory's first, middle and last image."""
    thumbnails: str
    """A few frames as `_THUMBNAIL` records in base64. They identify a re-encoded copy, whose digest differs."""


def identify_footage(path: Path) -> FootageIdentity:
    """Return the identity of the clip at `path`. It decodes about three keyframes or images."""
    index, leading_frames = index_and_decode(path, _MAX_EXTRA_PIXELS)
    frame_count = index.info.num_frames
    frames = [0, frame_count // 2, frame_count - 1]
    if index.stream is not None:
        keyframes = index.stream.keyframes["frame"]
        max_distance = _MAX_EXTRA_PIXELS // (index.info.width * index.info.height)
        previous_keyframes = keyframes[keyframes.searchsorted(frames, "right") - 1]
        frames = np.where(frames - previous_keyframes <= max_distance, frames, previous_keyframes).tolist()
    thumbnails = _read_thumbnails(path, index, sorted(set(frames)), leading_frames)
    has_contrast = (np.ptp(thumbnails["luma"], axis=(1, 2)) >= _MIN_CONTRAST).any()
    if not has_contrast and frame_count // 2 not in frames:  # a black first frame does not identify a clip
        thumbnails = _read_thumbnails(path, index, sorted({*frames, frame_count // 2}), leading_frames)
    return FootageIdentity(_compute_digest(path, index), base64.b64encode(thumbnails.tobytes()).decode())


def is_same_footage(path: Path, identity: FootageIdentity) -> bool:
    """Return whether `path` holds the footage of `identity`, in any container, codec or size.

    A file whose digest equals `identity.digest` is not decoded. The result is cached until the clip is modified.
    """
    cache_key = get_cache_key(path)
    if path.is_dir():  # overwriting an image does not modify its directory
        names = get_frame_names(*cache_key)
        return _compare_footage(path, identity, cache_key, get_cache_key(path / os.fsdecode(names[len(names) // 2])))
    return _compare_footage(path, identity, cache_key)


@lru_cache(maxsize=MAX_CACHED_CLIPS)
def _compare_footage(path: Path, identity: FootageIdentity, *_cache_keys: object) -> bool:
    if _compute_digest(path, None if path.is_dir() else get_video_index(path)) == identity.digest:
        return True
    try:
        expected = np.frombuffer(base64.b64decode(identity.thumbnails), _THUMBNAIL)
    except ValueError:
        return False
    actual = _read_thumbnails(path, get_video_index(path), expected["frame"].tolist())
    if not 0 < len(expected) == len(actual):
        return False
    differences = np.abs(actual["luma"].astype(np.int16) - expected["luma"])
    return bool(differences.mean(axis=(1, 2)).max() <= _MAX_MEAN_DIFFERENCE and differences.max() <= _MAX_DIFFERENCE)


def _compute_digest(path: Path, index: VideoIndex | None) -> str:
    return index.stream.digest if index and index.stream else compute_content_digest(path)


def _read_thumbnails(
    path: Path, index: VideoIndex, frames: list[int], leading_frames: Sequence[av.VideoFrame] = ()
) -> np.ndarray:
    """Return `_THUMBNAIL` records of the ascending `frames`, up to the first that cannot be decoded.

    `leading_frames` are the video's first frames, if they have been decoded already.
    """
    records, info = [], index.info
    with suppress(InputError):
        if index.stream is None:
            images = iter(load_frames(path, frames, _DECODE_SIZE, (info.height, info.width)))
        else:
            validate_frame_indices(frames, info.num_frames, path)
            decoded = [leading_frames[frame] for frame in frames if frame < len(leading_frames)]
            remaining = decode_frames(path, index, frames[len(decoded) :])
            images = convert_to_rgb(chain(decoded, remaining), index, _DECODE_SIZE)
        for frame, image in zip(frames, images, strict=True):
            luma = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY)
            records.append((frame, cv2.resize(luma, _THUMBNAIL["luma"].shape[::-1], interpolation=cv2.INTER_AREA)))
    return np.array(records, _THUMBNAIL)
