"""The frame range and rectangle of each clip in its playlist, and the rendering of playlist videos."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import numpy as np

from drivegaze.dataset.playlists import PlaylistEntry, iter_playlist_rows
from drivegaze.gaze.alignment import PlaylistSegment, compute_letterbox, map_to_clip_frames
from drivegaze.gaze.stimulus import Rectangle
from drivegaze.study.planning.clip_index import PlannedClip
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest
from drivegaze.video import Size, VideoInfo, iter_yuv, read_metadata, split_yuv_planes, write_video

_CRF = 20
_BLACK_YUV = (16, 128, 128)
_SIGNATURE_PREFIX = "drivegaze plan "


def count_playlist_frames(clip: PlannedClip, playlist_fps: Fraction) -> int:
    """Return the count of playlist frames that show `clip`, which are all that start before the clip ends."""
    return math.ceil(clip.num_frames * playlist_fps / clip.fps)


def _compute_pixel_box(info: VideoInfo, size: Size) -> tuple[int, int, int, int]:
    """Return (left, top, width, height) of a clip letterboxed into `size`. All are even, as 4:2:0 chroma requires."""
    fitted = compute_letterbox((info.height, float(info.width * info.pixel_aspect)), size)
    width, height = (max(2, 2 * round(side / 2)) for side in (fitted.width * size[1], fitted.height * size[0]))
    return (size[1] - width) // 4 * 2, (size[0] - height) // 4 * 2, width, height


@dataclass(frozen=True)
class Playlist:
    """The `clips` of one video in `directory`, separated by `gap_frames` black frames. `ordinal` counts from 1."""

    directory: Path
    ordinal: int
    clips: list[PlannedClip]
    size: Size
    fps: Fraction
    gap_frames: int

    @cached_property
    def name(self) -> str:
        """The file stem. It ends in a digest of `entries`, so that a log cannot match another plan's clips."""
        return f"playlist-{self.ordinal:03}-{compute_digest(list(iter_playlist_rows({'': self.entries})))[:6]}"

    @property
    def video_path(self) -> Path:
        return self.directory / f"{self.name}.mp4"

    @cached_property
    def entries(self) -> list[PlaylistEntry]:
        """The playlist's rows of `playlists.csv`, one for each clip."""
        lengths = [count_playlist_frames(clip, self.fps) for clip in self.clips]
        total_frames = sum(lengths) + self.gap_frames * (len(lengths) - 1)
        entries, start_frame = [], 0
        for clip, length in zip(self.clips, lengths, strict=True):
            segment = PlaylistSegment(start_frame, length, self.fps)
            entries.append(PlaylistEntry(clip.clip_id, segment, clip.fps, self._compute_rectangle(clip), total_frames))
            start_frame += length + self.gap_frames
        return entries

    def _compute_rectangle(self, clip: PlannedClip) -> Rectangle | None:
        if clip.video is None:
            return None
        left, top, width, height = _compute_pixel_box(clip.video.info, self.size)
        return Rectangle(left / self.size[1], top / self.size[0], width / self.size[1], height / self.size[0])

    def compute_signature(self) -> str:
        """Return the comment that is stored in the video, with a digest of everything that determines its frames."""
        keys = [(clip.clip_id, clip.num_frames, str(clip.fps), clip.video and clip.video.digest) for clip in self.clips]
        return _SIGNATURE_PREFIX + compute_digest(keys, self.size, str(self.fps), self.gap_frames)

    def render_frames(self) -> Iterator[np.ndarray]:
        """Yield the YUV 4:2:0 frames, reusing one buffer.

        After a corrupt clip, the remaining clips are still decoded, so that the error lists every corrupt one.
        """
        canvas = np.empty((self.size[0] * 3 // 2, self.size[1]), np.uint8)
        planes = split_yuv_planes(canvas)
        errors: list[str] = []
        for position, clip in enumerate(self.clips):
            assert clip.video is not None
            for plane, black in zip(planes, _BLACK_YUV, strict=True):
                plane[:] = black
            yield from [canvas] * (self.gap_frames if position else 0)
            left, top, width, height = _compute_pixel_box(clip.video.info, self.size)
            regions = [
                plane[top // step : (top + height) // step, left // step : (left + width) // step]
                for plane, step in zip(planes, (1, 2, 2), strict=True)
            ]
            frame_indices = map_to_clip_frames(np.arange(count_playlist_frames(clip, self.fps)), self.fps, clip.fps)
            try:
                for frame in iter_yuv(clip.video.path, frame_indices, (height, width)):
                    for region, plane in zip(regions, split_yuv_planes(frame), strict=True):
                        region[:] = plane
                    if not errors:
                        yield canvas
            except InputError as error:
                errors.append(str(error))
        if errors:
            raise InputError("\n".join(errors))


def render_playlist(playlist: Playlist) -> InputError | None:
    """Write the video of `playlist` atomically. Return any error instead of raising it, so the batch continues."""
    try:
        metadata = {"comment": playlist.compute_signature()}
        write_video(playlist.video_path, playlist.render_frames(), playlist.fps, crf=_CRF, metadata=metadata, fast=True)
    except InputError as error:
        return error
    return None


def read_video_signature(video_path: Path) -> str | None:
    """Return the signature of a playlist video, or None if the file is unreadable or `plan` did not write it."""
    try:
        comment = read_metadata(video_path).get("comment", "")
    except InputError:
        return None
    return comment if comment.startswith(_SIGNATURE_PREFIX) else None
