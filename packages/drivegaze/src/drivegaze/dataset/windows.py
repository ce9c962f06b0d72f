"""Selecting windows of source frames for training, generation and evaluation, subsampled to about `max_fps`.

In all functions, `length` is the window's frame count, and `fps` is the source clip's frame rate (None means 30).
"""

import numpy as np

from drivegaze.formats.manifest import WINDOW_FPS
from drivegaze.utils.errors import InputError


def compute_fps_ratio(fps: float, target_fps: float) -> float:
    """Return `fps / target_fps`, rounded if it or its inverse is nearly an integer: 59.94 fps counts as twice 30."""
    ratio = max(fps, target_fps) / min(fps, target_fps)
    ratio = round(ratio) if abs(ratio - round(ratio)) < 0.02 else ratio
    return ratio if fps >= target_fps else 1 / ratio


def compute_frame_offsets(length: int, step: float) -> np.ndarray:
    """Return the offset of each window frame k from the first, in source frames: floor(k * step)."""
    return (np.arange(length) * step + 1e-6).astype(np.int64)


def get_last_quarter_offsets(length: int) -> range:
    """Return how many window frames can follow a collision frame that is in the last quarter of the window."""
    return range(max(1, length // 4))


def compute_window_step(fps: float | None, max_fps: float = WINDOW_FPS) -> float:
    """Return the distance between consecutive window frames, in source frames. It is 2 for both 59.94 and 60 fps.

    For a `max_fps` below 30, a step within 10% of an integer is rounded, because uneven steps cause judder:
    a 16 fps model takes every second frame of 30 fps footage.
    """
    step = max(1.0, compute_fps_ratio(float(fps or WINDOW_FPS), max_fps))
    return round(step) if max_fps < WINDOW_FPS and abs(step / round(step) - 1) < 0.1 else step


def compute_window_fps(fps: float | None, max_fps: float = WINDOW_FPS) -> float:
    """Return the frame rate of a window after subsampling."""
    return float(fps or WINDOW_FPS) / compute_window_step(fps, max_fps)


def compute_window_span(length: int, fps: float | None, max_fps: float = WINDOW_FPS) -> int:
    """Return the number of source frames from a window's first frame to its last, inclusive."""
    return round((length - 1) * compute_window_step(fps, max_fps)) + 1


def select_window_ending_at(
    last_frame: int, length: int, num_frames: int, fps: float | None, max_fps: float = WINDOW_FPS
) -> list[int]:
    """Return the frame indices of the window that ends at `last_frame`, shifted to fit a clip of `num_frames`."""
    span = compute_window_span(length, fps, max_fps)
    if num_frames < span:
        raise InputError(f"a window of {length} frames needs {span} source frames, but the clip has {num_frames}")
    first_frame = min(max(last_frame + 1, span), num_frames) - span
    return [first_frame + offset for offset in compute_window_offsets(length, compute_window_step(fps, max_fps))]


def compute_window_offsets(length: int, step: float) -> list[int]:
    """Return each window frame's offset from the first, in source frames.

    Unlike in `compute_frame_offsets`, multiples of `step` are counted back from the last frame and rounded to nearest.
    """
    return [round((length - 1) * step) - round(step_count * step) for step_count in reversed(range(length))]


def list_collision_windows(
    collision_frame: int | None, length: int, num_frames: int, fps: float | None, max_fps: float = WINDOW_FPS
) -> list[list[int]]:
    """Return the windows that have `collision_frame` in their last quarter, shifted to fit, or all if it is None."""
    step = compute_window_step(fps, max_fps)
    if collision_frame is None:
        # With an integer stride, all windows of a 60 fps clip use the same half of its frames.
        stride = int(step) if step == int(step) else 1
        last_frames = list(range(num_frames - 1, compute_window_span(length, fps, max_fps) - 2, -stride))
    else:
        last_frames = [collision_frame + round(offset * step) for offset in get_last_quarter_offsets(length)]
    windows = {tuple(select_window_ending_at(frame, length, num_frames, fps, max_fps)) for frame in last_frames or [0]}
    return [list(window) for window in sorted(windows)]
