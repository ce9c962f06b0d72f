"""Reading frames by index from a video file or a frame directory."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike
from drivegaze.video.decoder import decode_frames, get_thread_count
from drivegaze.video.images import Size, get_frame_names, read_downscaled_image, read_rgb_image, resize_image
from drivegaze.video.index import VideoIndex, count_frames, get_cache_key, get_video_index, read_video_info
from drivegaze.video.scanning import Orientation

_COLORSPACE_BT709, _COLORSPACE_UNSPECIFIED = 1, 2


@check_argument_types
def read_frames(path: PathLike, frames: Iterable[int] | None = None, size: Size | None = None) -> np.ndarray:
    """Read frames of a clip as players display them, with rotation and color metadata applied.

    Args:
        path: A video file, or a directory of numbered images.
        frames: 0-based frame indices, in any order and with repeats allowed. The default is all frames.
        size: The output (height, width) in pixels, to which frames are stretched. The default is the clip's size.

    Returns:
        A uint8 RGB array of shape (frames, height, width, 3).
    """
    info = read_video_info(path)
    indices = validate_frame_indices(frames, info.num_frames, path)
    return _stack_frames(indices, size or (info.height, info.width), partial(iter_frames, path, size=size))


def stack_decoded_frames(
    decoded: list[av.VideoFrame], index: VideoIndex, indices: np.ndarray, size: Size
) -> np.ndarray:
    """Return the result of `read_frames` for valid `indices`, given all `decoded` frames of the video with `index`."""
    return _stack_frames(indices, size, lambda ascending: convert_to_rgb((decoded[i] for i in ascending), index, size))


def load_frames(path: Path, frames: Iterable[int] | None, size: Size, source_size: Size) -> np.ndarray:
    """Read frames like `read_frames`, optimized for data loaders. `source_size` is the clip's (height, width).

    JPEG images are decoded at reduced resolution, and images are resized by `resize_image_fast`, so pixels differ from
    `read_frames` by one or two gray levels. A video file gives identical pixels, and stays open for the next call.
    """
    indices = validate_frame_indices(frames, count_frames(path), path)
    if not path.is_dir():
        return _stack_frames(indices, size, partial(iter_frames, path, size=size, keep_open=True))
    names = get_frame_names(*get_cache_key(path))

    def read_images(ascending: list[int]) -> Iterator[np.ndarray]:
        return (read_downscaled_image(path / os.fsdecode(names[index]), size, source_size) for index in ascending)

    return _stack_frames(indices, size, partial(_iter_in_requested_order, read_ascending=read_images))


def iter_frames(
    path: PathLike, frames: Iterable[int] | None = None, size: Size | None = None, *, keep_open: bool = False
) -> Iterator[np.ndarray]:
    """Yield the frames of `read_frames` one at a time, as uint8 RGB (height, width, 3), in constant memory.

    A repeated index yields the same array again, so copy a frame before modifying it. A decreasing index causes a seek.
    With `keep_open`, the decoder is cached, and the next such call for this file continues from its position.
    """
    path = Path(path)
    index = get_video_index(path)
    read_ascending = partial(_iter_rgb, path, index, size or (index.info.height, index.info.width), keep_open=keep_open)
    return _iter_in_requested_order(validate_frame_indices(frames, index.info.num_frames, path), read_ascending)


def iter_yuv(path: PathLike, frames: Iterable[int] | None, size: Size) -> Iterator[np.ndarray]:
    """Yield frames in the encoder's format: BT.601 YUV 4:2:0, uint8 (height * 3 / 2, width). `size` must be even.

    When transcoding, a conversion to RGB and back would take longer than decoding and encoding together.
    """
    path = Path(path)
    index = get_video_index(path)
    read_ascending = partial(_iter_yuv, path, index, size)
    return _iter_in_requested_order(validate_frame_indices(frames, index.info.num_frames, path), read_ascending)


def split_yuv_planes(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return views of a YUV 4:2:0 `image`: Y (height, width), and U and V (height / 2, width / 2)."""
    height, width = image.shape[0] * 2 // 3, image.shape[1]
    u, v = image[height:].reshape(2, height // 2, width // 2)
    return image[:height], u, v


def validate_frame_indices(frames: Iterable[int] | None, frame_count: int, clip_name: object) -> np.ndarray:
    """Return `frames` as int64 indices (None means all). Raise `InputError`, naming `clip_name`, if one is invalid."""
    values = np.arange(frame_count) if frames is None else np.array(list(frames))
    if values.dtype == bool:
        raise InputError(f"{clip_name}: `frames` must be frame indices, not a mask. Pass np.flatnonzero(mask).")
    indices = np.fromiter(values, np.int64)
    if len(invalid := indices[(indices < 0) | (indices >= frame_count)]):
        raise InputError(f"{clip_name} has frames 0 to {frame_count - 1}; frame {invalid[0]} was requested.")
    return indices


def _iter_in_requested_order(
    indices: np.ndarray, read_ascending: Callable[[list[int]], Iterator[np.ndarray]]
) -> Iterator[np.ndarray]:
    """Yield the frames at `indices`, calling `read_ascending` once for each ascending run of distinct indices."""
    for run in np.split(indices, np.flatnonzero(np.diff(indices) < 0) + 1):
        unique_indices, repeat_counts = np.unique(run, return_counts=True)
        for image, repeat_count in zip(read_ascending(unique_indices.tolist()), repeat_counts.tolist(), strict=True):
            yield from itertools.repeat(image, repeat_count)


def _stack_frames(indices: np.ndarray, size: Size, read: Callable[[np.ndarray], Iterator[np.ndarray]]) -> np.ndarray:
    """Return the frames at `indices` as one array, reading them in ascending order to avoid seeks."""
    output, order = np.empty((len(indices), *size, 3), np.uint8), np.argsort(indices)
    for output_index, image in zip(order, read(indices[order]), strict=True):
        output[output_index] = image
    return output


def _iter_rgb(
    path: Path, index: VideoIndex, size: Size, frame_indices: list[int], keep_open: bool = False
) -> Iterator[np.ndarray]:
    if (names := index.image_names) is not None:
        return (resize_image(read_rgb_image(path / os.fsdecode(names[frame])), size) for frame in frame_indices)
    return convert_to_rgb(decode_frames(path, index, frame_indices, keep_open), index, size)


def convert_to_rgb(frames: Iterable[av.VideoFrame], index: VideoIndex, size: Size) -> Iterator[np.ndarray]:
    """Yield the decoded `frames` of the video with `index` as `iter_frames` does: uint8 RGB of shape (*size, 3)."""
    return map(_get_orientation(index).apply_to, _convert_frames(frames, index, size, format="rgb24"))


def _iter_yuv(path: Path, index: VideoIndex, size: Size, frame_indices: list[int]) -> Iterator[np.ndarray]:
    if index.image_names is not None or any(_get_orientation(index)):
        return (cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420) for image in _iter_rgb(path, index, size, frame_indices))
    options = {"format": "yuv420p", "dst_colorspace": "ITU601", "dst_color_range": "MPEG"}
    return _convert_frames(decode_frames(path, index, frame_indices), index, size, **options)


def _convert_frames(
    frames: Iterable[av.VideoFrame], index: VideoIndex, size: Size, **options: Any
) -> Iterator[np.ndarray]:
    """Yield arrays in the pixel format of `options`, scaled so that they have `size` after the display rotation."""
    height, width = size[::-1] if _get_orientation(index).transpose else size
    reformat, threads = av.video.reformatter.VideoReformatter().reformat, get_thread_count(index)
    for frame in frames:
        # Players assume BT.709 for untagged video above standard definition; FFmpeg's scaler always assumes BT.601.
        if frame.colorspace == _COLORSPACE_UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
            frame.colorspace = _COLORSPACE_BT709
        interpolation = "AREA" if width * height < frame.width * frame.height else "BICUBIC"
        yield reformat(frame, width, height, interpolation=interpolation, threads=threads, **options).to_ndarray()


def _get_orientation(index: VideoIndex) -> Orientation:
    return index.stream.orientation if index.stream else Orientation()
