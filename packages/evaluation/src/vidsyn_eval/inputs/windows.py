"""The window of frames that is scored, which is defined in the same way for generated and real videos."""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from drivegaze.formats.generated_videos import write_mp4
from drivegaze.formats.manifest import GENERATED_VIDEO_CRF, WINDOW_FPS
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest
from drivegaze.video import (
    Size,
    VideoInfo,
    compute_content_digest,
    iter_frames,
    read_frames,
    read_video_info,
    resize_image,
)

PAPER_LENGTH = 16
MAX_DEFAULT_LENGTH = 128
MAX_WINDOW_BYTES = 1 << 30


@dataclass(frozen=True)
class VideoWindow:
    """The frame indices `frames` of the video at `path`, resized to `size` (height, width)."""

    path: Path
    frames: list[int]
    size: Size
    compress: bool = False
    """Whether the frames are encoded and decoded with the settings of generated videos."""
    crop: Size | None = None
    """The size of the image in the top left corner of the file's frames, if the rest is padding."""

    def __post_init__(self) -> None:
        if len(self.frames) * self.size[0] * self.size[1] * 3 > MAX_WINDOW_BYTES:
            raise InputError(
                f"{self.path}: {len(self.frames)} frames of {format_frame_size(self.size)} exceed the limit of "
                f"{MAX_WINDOW_BYTES >> 30} GiB of pixel data. Specify a smaller --size or --frames."
            )

    def compute_key(self) -> str:
        """Return a digest that changes whenever the result of `read` does, but not if the file is moved or renamed."""
        parts = (
            compute_content_digest(self.path, self.frames),
            self.frames,
            self.size,
            self.compress and GENERATED_VIDEO_CRF,
        )
        return compute_digest(*parts, *self.crop or ())

    @cached_property
    def key(self) -> str:
        """The content digest at the time of the first access."""
        return self.compute_key()

    def read(self) -> np.ndarray:
        """Return the frames as uint8 RGB (frames, height, width, 3)."""
        if self.crop:
            padded_frames = iter_frames(self.path, self.frames)
            frames = np.stack(
                [resize_image(frame[: self.crop[0], : self.crop[1]], self.size) for frame in padded_frames]
            )
        else:
            frames = read_frames(self.path, self.frames, self.size)
        if not self.compress:
            return frames
        with tempfile.TemporaryDirectory() as directory:
            write_mp4(path := Path(directory, "real.mp4"), frames, WINDOW_FPS, is_real=True)
            return read_frames(path)[:, : self.size[0], : self.size[1]]


def get_unpadded_size(info: VideoInfo, mask_directory: Path | None) -> Size | None:
    """Return the size of a local edit's masks if the video `info` has that size padded to even sides, else None."""
    if mask_directory is None or not mask_directory.is_dir():
        return None
    mask = read_video_info(mask_directory)
    size, padded_size = (mask.height, mask.width), (mask.height + mask.height % 2, mask.width + mask.width % 2)
    return size if size != padded_size == (info.height, info.width) else None


def format_frame_size(size: Size) -> str:
    """Format `size` (height, width) as WIDTHxHEIGHT."""
    return f"{size[1]}x{size[0]}"


def get_default_length(lengths: Collection[int]) -> int:
    """Return the common value of `lengths` if it is at most 128 frames, and otherwise the paper's 16 frames."""
    return max(lengths) if min(lengths) == max(lengths) <= MAX_DEFAULT_LENGTH else PAPER_LENGTH
