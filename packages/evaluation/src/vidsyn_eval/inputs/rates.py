"""Sampling videos of different frame rates at one rate, since motion per frame changes every temporal score."""

from drivegaze.dataset.windows import compute_fps_ratio, compute_window_span, select_window_ending_at
from drivegaze.formats.manifest import WINDOW_FPS
from drivegaze.video import VideoInfo

_RATE_TOLERANCE = 0.02


def get_frame_rate(info: VideoInfo) -> float | None:
    """Return the file's rate in frames per second, or None for a directory of frames."""
    return float(info.fps) if info.fps else None


def normalize_fps(fps: float | None) -> float:
    """Return `fps` as an integer where it is within 2% of one, as 29.97 is. An unknown rate is assumed to be 30."""
    fps = fps or WINDOW_FPS
    return float(round(fps)) if abs(round(fps) - fps) < _RATE_TOLERANCE * fps else round(fps, 3)


def count_sampled_frames(frame_count: int, fps: float, scored_fps: float) -> int:
    """Return how many frames remain when `frame_count` frames at `fps` are sampled at the lower `scored_fps`."""
    return int((frame_count - 1) / compute_fps_ratio(fps, scored_fps) + 1e-6) + 1


def select_frames(
    length: int,
    frame_count: int,
    fps: float,
    scored_fps: float,
    last_frame: int | None = None,
    first_frame: int = 0,
) -> list[int] | None:
    """Return the indices of `length` frames sampled at `scored_fps`, or None if the video is too short.

    The window ends at `last_frame` if that is provided, and otherwise starts at `first_frame`.
    """
    equivalent_fps = fps * WINDOW_FPS / scored_fps  # drivegaze.dataset.windows samples at WINDOW_FPS.
    span = compute_window_span(length, equivalent_fps)
    if frame_count < span:
        return None
    last_frame = first_frame + span - 1 if last_frame is None else last_frame
    return select_window_ending_at(last_frame, length, frame_count, equivalent_fps)
