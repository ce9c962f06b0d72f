"""Cached metadata of a video file or frame directory: its size, frame rate, frame locations and content digest."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import av
import numpy as np

from drivegaze.utils.digest_cache import get_cached_digest, get_cached_sha256
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, compute_digest, compute_file_sha256
from drivegaze.video.containers import open_video
from drivegaze.video.images import MAX_CACHED_CLIPS, get_frame_names, read_rgb_image
from drivegaze.video.scanning import StreamIndex, VideoInfo, scan_file

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".f4v", ".flv", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".mxf", ".gif"}
    | {".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts"}
)


@dataclass(frozen=True)
class VideoIndex:
    """A clip's properties, and the information needed to locate any of its frames."""

    info: VideoInfo
    image_names: np.ndarray | None = None
    """The file names of a frame directory, as bytes. None for a video file."""
    stream: StreamIndex | None = None
    """None for a frame directory."""


def read_video_info(path: PathLike) -> VideoInfo:
    """Return the size, frame rate and exact frame count of a video file or frame directory, without decoding it all."""
    return get_video_index(Path(path)).info


def count_frames(path: PathLike) -> int:
    """Return a clip's frame count. Unlike `read_video_info`, this decodes no image of a frame directory."""
    path = Path(path)
    return len(get_frame_names(*get_cache_key(path))) if path.is_dir() else read_video_info(path).num_frames


def read_metadata(path: PathLike) -> dict[str, str]:
    """Return the container's metadata tags of a video file."""
    with open_video(Path(path)) as (container, _):
        return dict(container.metadata)


def compute_content_digest(path: PathLike, frame_indices: Iterable[int] | None = None) -> str:
    """Return a digest that changes with the pixels of `frame_indices`, but not when the clip is moved or renamed.

    A video file is always hashed entirely. For a directory, the default is its first, middle and last image.
    """
    path = Path(path)
    if path.is_dir():
        names = get_frame_names(*get_cache_key(path))
        indices = (0, len(names) // 2, -1) if frame_indices is None else frame_indices
        image_paths = [path / os.fsdecode(names[index]) for index in indices]

        def hash_images() -> str:
            return compute_digest(*map(compute_file_sha256, image_paths))

        # `drivegaze validate` checks the digest of the default images, so it is never cached.
        return hash_images() if frame_indices is None else get_cached_digest(image_paths, "frames", hash_images)
    status = path.stat()
    return _compute_file_digest(path.absolute(), status.st_ctime_ns, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=1 << 16)
def _compute_file_digest(path: Path, *_cache_key: int) -> str:
    return compute_digest(get_cached_sha256(path))


def get_cache_key(path: Path) -> tuple[Path, int, int]:
    """Return the absolute `path`, its modification time and its size. Cached results are valid while these match."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    status = path.stat()
    return path.absolute(), status.st_mtime_ns, status.st_size


def get_video_index(path: Path) -> VideoIndex:
    """Return the index of the clip at `path`, which is cached until the clip is modified."""
    return index_and_decode(path)[0]


def index_and_decode(path: Path, max_pixels: int = 0) -> tuple[VideoIndex, list[av.VideoFrame]]:
    """Return `get_video_index(path)`, and the leading frames that `scan_file` returns for `max_pixels`.

    There are no frames for a directory, or if the index was already cached.
    """
    cache_key = get_cache_key(path)
    entry = _get_cache_entry(*cache_key)
    if entry:
        return entry[0], []
    path = cache_key[0]
    frames: list[av.VideoFrame] = []
    if path.is_dir():
        names = get_frame_names(*cache_key)
        height, width = read_rgb_image(path / os.fsdecode(names[0])).shape[:2]
        entry.append(VideoIndex(VideoInfo(width, height, len(names)), image_names=names))
    else:
        info, stream, frames = scan_file(path, max_pixels)
        entry.append(VideoIndex(info, stream=stream))
    return entry[0], frames


@lru_cache(maxsize=MAX_CACHED_CLIPS)
def _get_cache_entry(*_cache_key: object) -> list[VideoIndex]:
    """Return the list that holds a clip's index once it is built, so that the decoded frames stay out of the cache."""
    return []
