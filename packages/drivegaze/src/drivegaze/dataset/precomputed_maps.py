"""Reading the maps and fixation masks that a public dataset provides as images or as a video, without copying them."""

import re
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from drivegaze import video
from drivegaze.dataset.records import ClipRecord
from drivegaze.gaze.alignment import get_frames_at, parse_frame_rate
from drivegaze.utils.errors import InputError
from drivegaze.video import Size
from drivegaze.video.png import decode_grayscale

_CODEC_NOISE_LEVEL = 8
"""The maximum value in a black frame of a lossy video. Such a frame must not be scaled up to a peak of 255."""


def get_numbered_path(first_path: Path, offset: int) -> Path:
    """Add `offset` to the number in the file name of `first_path`: `0009.png` plus 2 is `0011.png`."""
    stem = first_path.stem
    match = re.search(r"\d+(?=\D*$)", stem)
    if not match:
        raise InputError(f"{first_path} has no frame number in its name.")
    digits = str(int(match[0]) + offset).zfill(len(match[0]))
    return first_path.with_stem(stem[: match.start()] + digits + stem[match.end() :])


def list_boundary_files(root: Path, record: ClipRecord) -> list[Path]:
    """Return a clip's map video, or the first and last image of its maps and of its masks."""
    missing, frames = set(record.stored_missing or ()), range(record.num_frames)
    ends = [next((frame for frame in order if frame not in missing), 0) for order in (frames, reversed(frames))]
    sources = [root / name for name in (record.stored_maps, record.stored_fixations) if name]
    paths = (source if is_video(source) else get_numbered_path(source, frame) for source in sources for frame in ends)
    return list(dict.fromkeys(paths))


def get_map_video_frames(record: ClipRecord, frames: np.ndarray, map_video: video.VideoInfo) -> np.ndarray:
    """Return the index of the frame of `map_video` that is displayed at the midpoint of each of the clip's `frames`."""
    if record.stored_fps is None:
        return frames
    if record.frame_edges_us:
        edges_us = np.array(record.frame_edges_us)
        midpoints_us = (edges_us[frames] + edges_us[frames + 1]) // 2
    else:
        midpoints_us = np.rint((frames + 0.5) * 1e6 / record.fps).astype(np.int64)
    return get_frames_at(midpoints_us, parse_frame_rate(record.stored_fps), map_video.uneven_edges_us)


def read_maps(root: Path, record: ClipRecord, frames: np.ndarray, size: Size) -> np.ndarray:
    """Return uint8 maps of shape (frames, height, width), cropped, resized and scaled to a peak of 255."""
    maps = np.zeros((len(frames), *size), np.uint8)
    for index, image in _iter_nonzero_maps(root, record, frames):
        resized = video.resize_image(image.astype(np.float32), size)
        cv2.convertScaleAbs(resized, maps[index], 255 / float(resized.max()))
    return maps


def read_float_maps(root: Path, record: ClipRecord, frames: np.ndarray, size: Size) -> np.ndarray:
    """Return float32 maps with a peak of 1, like `read_maps` but with the faster resizing that loaders use."""
    maps = np.zeros((len(frames), *size), np.float32)
    for index, image in _iter_nonzero_maps(root, record, frames):
        resized = video.resize_image_fast(image.astype(np.float32), size)
        np.divide(resized, resized.max(), out=maps[index])
    return maps


def find_nonzero_maps(root: Path, record: ClipRecord) -> np.ndarray:
    """Return a bool array of shape (frames,) that is True where the map is not black.

    Black images compress to the smallest files, so images are decoded in order of increasing file size, stopping at
    the first size at which no image is black. A map video is decoded completely.
    """
    source, frames = root / (record.stored_maps or ""), np.arange(record.num_frames)
    is_nonzero = np.zeros(len(frames), bool)
    if is_video(source) or record.stored_crop or source.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        is_nonzero[[index for index, _ in _iter_nonzero_maps(root, record, frames)]] = True
        return is_nonzero
    frames = _find_indices_with_maps(record, frames)
    file_sizes = np.array([get_numbered_path(source, frame).stat().st_size for frame in frames.tolist()])
    is_nonzero[frames] = True
    for file_size in np.unique(file_sizes):
        candidates = frames[file_sizes == file_size]
        is_nonzero[candidates] = False
        is_nonzero[candidates[[index for index, _ in _iter_nonzero_maps(root, record, candidates)]]] = True
        if is_nonzero[candidates].all():
            break
    return is_nonzero


def read_fixations(root: Path, record: ClipRecord, frames: np.ndarray, size: Size) -> np.ndarray:
    """Return bool masks of shape (frames, height, width). Coordinates are scaled, since resizing would lose pixels."""
    masks, first_path = np.zeros((len(frames), *size), bool), root / (record.stored_fixations or "")
    for index in _find_indices_with_maps(record, frames):
        image = _crop_image(_read_grayscale(get_numbered_path(first_path, int(frames[index]))), record)
        rows, columns = np.divmod(np.flatnonzero(image > image.max() // 2), image.shape[1])
        masks[index, rows * size[0] // image.shape[0], columns * size[1] // image.shape[1]] = True
    return masks


def is_video(source: Path) -> bool:
    """Return whether `source` has the extension of a video file."""
    return source.suffix.lower() in video.VIDEO_SUFFIXES


def _iter_nonzero_maps(root: Path, record: ClipRecord, frames: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index into `frames` and the cropped image of each map that exists and is not black."""
    source, indices = root / (record.stored_maps or ""), _find_indices_with_maps(record, frames)
    if is_lossy := is_video(source):
        map_frames = get_map_video_frames(record, frames[indices], video.read_video_info(source))
        rgb_images = video.iter_frames(source, map_frames, keep_open=True)
        images = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in rgb_images)
    else:
        images = (_read_grayscale(get_numbered_path(source, frame)) for frame in frames[indices].tolist())
    for index, image in zip(indices.tolist(), images, strict=True):
        if (cropped := _crop_image(image, record)).max() > _CODEC_NOISE_LEVEL * is_lossy:
            yield index, cropped


def _find_indices_with_maps(record: ClipRecord, frames: np.ndarray) -> np.ndarray:
    """Return the indices into `frames` that have a map, sorted by frame so that a video is decoded forward."""
    order = np.argsort(frames, kind="stable")
    return order[~np.isin(frames[order], record.stored_missing or [])]


def _crop_image(image: np.ndarray, record: ClipRecord) -> np.ndarray:
    left, top, width, height = record.stored_crop or (0, 0, *image.shape[::-1])
    return image[top : top + height, left : left + width]


def _read_grayscale(path: Path) -> np.ndarray:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. If the maps moved, pass `roots=` or import them again.") from None
    if (image := decode_grayscale(data)) is None:
        raise InputError(f"{path} is not a readable image.")
    return image
