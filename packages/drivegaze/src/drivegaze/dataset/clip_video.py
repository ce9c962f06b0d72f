"""Verifying and decoding a clip's video."""

import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from drivegaze import video
from drivegaze.dataset.clip_base import ClipBase
from drivegaze.dataset.footage import has_other_footage
from drivegaze.utils.errors import InputError, format_count
from drivegaze.video import Size
from drivegaze.video.index import index_and_decode
from drivegaze.video.reader import stack_decoded_frames

_MAX_SCAN_PIXELS = 500_000
"""A clip of up to this many pixels is decoded while it is indexed, which costs less than opening it again."""


class ClipVideo(ClipBase):
    """The methods of `Clip` that access its video."""

    @property
    def video(self) -> Path | None:
        """The path of the video file or frame directory, or None if the clip has no video."""
        return self.dataset.roots[self.record.video_root or ""] / self.record.video if self.record.video else None

    def get_verified_video(self) -> Path:
        """Return the video's path, after checking that it exists and is the footage that the gaze was aligned to."""
        is_imported, path = self.dataset.metadata.imported, self.video
        if path is None:
            hint = "Download it and import again" if is_imported else "Pass its logs to build-maps again, with --clips"
            raise InputError(f"The clip '{self.clip_id}' has no video. {hint}.")
        if not path.exists():
            command = f"drivegaze build-maps --out {self.dataset.path} --clips NEW_DIRECTORY"
            hint = "import again" if is_imported else f"run `{command}`"
            raise InputError(f"{path} does not exist. If the videos moved, {hint}, or pass `roots=` to drivegaze.open.")
        if (frame_count := video.count_frames(path)) != self.num_frames:
            length = format_count(frame_count, "frame")
            raise InputError(f"{path} has {length}, but had {self.num_frames:,} when the dataset was built.")
        if has_other_footage(path, self.record):
            raise InputError(
                f"{path} is not the footage that the clip '{self.clip_id}' had when the dataset was built. "
                "Restore that video, or build a new dataset."
            )
        return path

    def frames(
        self, frames: Iterable[int] | None = None, size: Size | None = None, *, fast: bool = False
    ) -> np.ndarray:
        """Decode frames of the clip's video.

        Args:
            frames: The frame indices, in any order. Defaults to all frames.
            size: The (height, width) in pixels to stretch the frames to. Defaults to the clip's size.
            fast: Whether to use the faster decoding of `GazeClips` (`video.load_frames`). Defaults to False.

        Returns:
            A uint8 RGB array of shape (frames, height, width, 3).
        """
        is_tiny = self.num_frames * self.height * self.width <= _MAX_SCAN_PIXELS
        if is_tiny and (path := self.video) and path.is_file():
            index, decoded = index_and_decode(path, _MAX_SCAN_PIXELS)
            if len(decoded) == self.num_frames:
                self.get_verified_video()
                return stack_decoded_frames(decoded, index, self._resolve_frames(frames), self._resolve_size(size))
        if fast:
            return video.load_frames(
                self.get_verified_video(), frames, self._resolve_size(size), (self.height, self.width)
            )
        return video.read_frames(self.get_verified_video(), frames, self._resolve_size(size))

    def iter_fast_frames(self, frames: Iterable[int], size: Size) -> Iterator[np.ndarray]:
        """Yield the uint8 RGB (height, width, 3) images of `frames(frames, size, fast=True)`, for a data loader."""
        return iter(self.frames(frames, size, fast=True))

    def _is_video_present(self, path: Path) -> bool:
        """Count the images only in frame directories that are newer than the dataset, since listing all is slow."""
        try:
            status = path.stat()
            if not stat.S_ISDIR(status.st_mode):
                return status.st_size > 0
            return status.st_mtime_ns < self.dataset.modified_time_ns or video.count_frames(path) == self.num_frames
        except (OSError, InputError):
            return False
