"""Mapping a gaze sample's time to a clip's frame, and its screen position to coordinates in that frame.

All time arithmetic is exact: times are integer microseconds, and frame rates are fractions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from drivegaze.gaze.stimulus import UNIT_RECTANGLE, FrameTimestamps, Rectangle
from drivegaze.utils.errors import InputError

MAX_FPS = 1000
_US_PER_SECOND = 1_000_000


@lru_cache(maxsize=256)
def parse_frame_rate(value: float | str | Fraction, name: str = "a frame rate") -> Fraction:
    """Return `value` as an exact frame rate. `name` is the parameter to name in an error.

    Rounded NTSC rates, such as 23.976, 29.97 and 59.94, become 24000/1001, 30000/1001 and 60000/1001.
    """
    try:
        fps = Fraction(value)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{name} must be written as 30, 29.97 or 30000/1001; '{value}' is not a frame rate.") from None
    if not Fraction(1, 100) <= fps <= MAX_FPS:
        raise InputError(f"{name} must be from 0.01 to {MAX_FPS}, got {value}.")
    ntsc_fps = Fraction(round(fps) * 1000, 1001)
    return ntsc_fps if round(fps) > 20 and abs(fps - ntsc_fps) < 0.005 else fps.limit_denominator(1001)


def get_frame_start_us(frame_index: int, fps: Fraction) -> int:
    """Return the first integer microsecond at which the frame `frame_index` is displayed."""
    return -(-int(frame_index) * _US_PER_SECOND * fps.denominator // fps.numerator)


def get_duration_us(frame_count: int, fps: Fraction, uneven_edges_us: Sequence[int] | np.ndarray | None) -> int:
    """Return the time from the start of a clip's first frame to the end of its last."""
    return get_frame_start_us(frame_count, fps) if uneven_edges_us is None else int(uneven_edges_us[-1])


def get_frames_at(
    times_us: np.ndarray, fps: Fraction, uneven_edges_us: np.ndarray | list[int] | None = None
) -> np.ndarray:
    """Return the index of the frame displayed at each of `times_us`, which are relative to the video's start."""
    if uneven_edges_us is not None:
        return np.searchsorted(uneven_edges_us, times_us, "right") - 1
    return times_us * fps.numerator // (fps.denominator * _US_PER_SECOND)


def convert_to_video_times_us(times_us: np.ndarray, timestamps: FrameTimestamps, end_us: int) -> np.ndarray:
    """Convert tracker times to video times, mapping each frame's display interval linearly onto its nominal one.

    `end_us` is the tracker time at which the last frame disappeared.
    """
    edges_us = np.append(timestamps.times_us, end_us)
    indices = edges_us.searchsorted(times_us, "right") - 1
    period, frames = timestamps.fps.denominator * _US_PER_SECOND, timestamps.frames.astype(np.int64)[indices]
    start_us, stop_us = (-(-frame * period // timestamps.fps.numerator) for frame in (frames, frames + 1))
    return start_us + (times_us - edges_us[indices]) * (stop_us - start_us) // np.diff(edges_us)[indices]


def convert_to_variable_rate(times_us: np.ndarray, fps: Fraction, edges_us: np.ndarray) -> np.ndarray:
    """Convert `times_us` at the constant rate `fps` to times in a video whose frames start at `edges_us`."""
    period = fps.denominator * _US_PER_SECOND
    frames, phases = np.divmod(times_us * fps.numerator, period)
    frames = np.minimum(frames, len(edges_us) - 1)
    return edges_us[frames] + phases * np.diff(edges_us, append=edges_us[-1])[frames] // period


def map_to_clip_frames(segment_frames: np.ndarray, fps: Fraction, clip_fps: Fraction) -> np.ndarray:
    """Return the clip frame that each frame k of a playlist segment displays: floor(k * clip_fps / fps)."""
    if clip_fps == fps:
        return segment_frames
    ratio = clip_fps / fps
    return segment_frames * ratio.numerator // ratio.denominator


@dataclass(frozen=True)
class PlaylistSegment:
    """The range of frames in a playlist video that displays one clip. `fps` is the playlist's frame rate."""

    start_frame: int
    num_frames: int
    fps: Fraction

    @property
    def start_us(self) -> int:
        return get_frame_start_us(self.start_frame, self.fps)

    @property
    def end_us(self) -> int:
        return get_frame_start_us(self.start_frame + self.num_frames, self.fps)

    def count_clip_frames(self, clip_fps: Fraction) -> int:
        """Return the number of clip frames that the segment covers if the clip plays at `clip_fps`."""
        if clip_fps == self.fps:
            return self.num_frames
        last, stop = map_to_clip_frames(np.array([self.num_frames - 1, self.num_frames], np.int64), self.fps, clip_fps)
        return int(max(last + 1, stop))

    def get_clip_frames_at(self, times_us: np.ndarray, clip_fps: Fraction) -> np.ndarray:
        """Return the clip frame for each of `times_us`, which are relative to the playlist's start.

        If one playlist frame covers several frames of a faster clip, its samples are distributed among them by time.
        """
        if clip_fps == self.fps:
            return get_frames_at(times_us, self.fps) - self.start_frame
        period = self.fps.denominator * _US_PER_SECOND
        playlist_frames, phases = np.divmod(times_us * self.fps.numerator, period)
        segment_frames = playlist_frames - self.start_frame
        first, stop = (map_to_clip_frames(segment_frames + offset, self.fps, clip_fps) for offset in (0, 1))
        return first + phases * (stop - first) // period

    def get_variable_rate_frames_at(self, times_us: np.ndarray, edges_us: np.ndarray) -> np.ndarray:
        """Return the clip frame for each time since the playlist's start, for a clip that plays at its own timestamps.

        `edges_us` contains each clip frame's start, then the last one's end. A clip frame first appears on the playlist
        frame that starts nearest to it. If several appear on one playlist frame, its samples are distributed by time.
        """
        period = self.fps.denominator * _US_PER_SECOND
        playlist_frames, phases = np.divmod(times_us * self.fps.numerator, period)
        segment_frames = playlist_frames - self.start_frame
        # Ties round down, with a margin for containers that store integer milliseconds.
        first_appearances = ((edges_us - 1000) * self.fps.numerator + period // 2) // period
        first, stop = (first_appearances.searchsorted(segment_frames, side) for side in ("left", "right"))
        return np.where(stop > first, first + phases * (stop - first) // period, first - 1)


def compute_letterbox(inner_size: tuple[float, float], outer_size: tuple[float, float]) -> Rectangle:
    """Return the rectangle, in fractions of `outer_size`, of an image that is scaled to fit it and centered.

    Both sizes are (height, width). A margin below one pixel, which results from rounding a scaled size, is ignored.
    """
    scale = min(outer_size[0] / inner_size[0], outer_size[1] / inner_size[1])
    if max(outer_size[0] - inner_size[0] * scale, outer_size[1] - inner_size[1] * scale) < 1:
        return UNIT_RECTANGLE
    height, width = inner_size[0] * scale / outer_size[0], inner_size[1] * scale / outer_size[1]
    return Rectangle((1 - width) / 2, (1 - height) / 2, width, height)


def normalize_to_stimulus(
    x: np.ndarray, y: np.ndarray, stimulus_rect: Rectangle
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `x` and `y` as unclamped float32 fractions of `stimulus_rect`, and whether each sample is inside it."""
    with np.errstate(over="ignore"):
        u = ((x - stimulus_rect.left) / stimulus_rect.width).astype(np.float32)
        v = ((y - stimulus_rect.top) / stimulus_rect.height).astype(np.float32)
    return u, v, (u >= 0) & (u < 1) & (v >= 0) & (v < 1)
