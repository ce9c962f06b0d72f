"""Estimating where a dashcam's road vanishes, as the point from which the scene's optical flow expands."""

from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from drivegaze.formats.manifest import WINDOW_FPS
from drivegaze.video import read_frames, read_video_info
from drivegaze.video.index import get_cache_key

_WIDTH_PX, _PAIR_COUNT, _PAIR_INTERVAL_S, _MAX_DURATION_S = 480, 10, 0.1, 10
_MIN_FLOW_PX, _MAX_ROUND_TRIP_PX = 1.5, 0.5
_MIN_INLIER_COUNT, _MIN_INLIER_FRACTION, _MIN_SIDE_COUNT = 15, 0.4, 3
_MAX_ANGLE_RAD = 0.12
_CANDIDATES = np.stack(np.meshgrid(np.arange(25, 76), np.arange(20, 91)), axis=-1).reshape(-1, 2) / 100
_TO_COMPLEX = np.array([1, 1j], np.complex64)


def estimate_vanishing_point(video: Path, last_frame: int) -> tuple[float, float] | None:
    """Return (x, y) in fractions of the frame, or None if the ego-car is stationary or turning throughout.

    It is the median focus of expansion of frame pairs from the ten seconds up to `last_frame`.
    """
    return _estimate_cached(get_cache_key(video), last_frame)


@lru_cache(maxsize=4096)
def _estimate_cached(cache_key: tuple[Path, int, int], last_frame: int) -> tuple[float, float] | None:
    video = cache_key[0]
    info = read_video_info(video)
    fps = float(info.fps or WINDOW_FPS)
    step = max(1, round(fps * _PAIR_INTERVAL_S))
    ends = np.linspace(max(step, last_frame - _MAX_DURATION_S * fps), last_frame, _PAIR_COUNT).astype(int)
    indices = [index for end in np.unique(ends) if step <= end <= last_frame for index in (end - step, end)]
    frames = read_frames(video, indices, (max(1, round(_WIDTH_PX * info.height / info.width)), _WIDTH_PX))
    images = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]
    points = [
        point for point in map(_find_focus_of_expansion, images[::2], images[1::2], strict=True) if point is not None
    ]
    return tuple(np.median(points, axis=0).tolist()) if len(points) > 1 else None


def _find_focus_of_expansion(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return the candidate from which most flow vectors point away, or None if too few do."""
    starts, ends = _track_corners(first, second) @ _TO_COMPLEX
    flows, rays = ends - starts, starts - ((_CANDIDATES * first.shape[::-1]).astype(np.float32) @ _TO_COMPLEX)[:, None]
    angles_rad = np.abs(np.angle(flows * rays.conj()))
    best_index = np.exp(-((angles_rad / _MAX_ANGLE_RAD) ** 2)).sum(axis=1).argmax()
    is_inlier, point = angles_rad[best_index] < _MAX_ANGLE_RAD, _CANDIDATES[best_index]
    is_supported = is_inlier.sum() >= max(_MIN_INLIER_COUNT, _MIN_INLIER_FRACTION * len(flows))
    # Flow on one side only locates the point along a line, and a point on the grid's edge may lie beyond it.
    has_both_sides = all(np.sum(is_inlier & (sign * flows.real > 0)) >= _MIN_SIDE_COUNT for sign in (-1, 1))
    is_interior = ((_CANDIDATES[0] < point) & (point < _CANDIDATES[-1])).all()
    return point if is_supported and has_both_sides and is_interior else None


def _track_corners(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (2, count, 2): the positions in both images of the corners that move and can be tracked back."""
    if (starts := cv2.goodFeaturesToTrack(first, 300, 0.005, 6)) is None:
        return np.zeros((2, 0, 2), np.float32)
    ends, is_found, _ = cv2.calcOpticalFlowPyrLK(first, second, starts, starts.copy(), winSize=(11, 11))
    returned, _, _ = cv2.calcOpticalFlowPyrLK(second, first, ends, ends.copy(), winSize=(11, 11))
    flow_px, error_px = (np.linalg.norm(points - starts, axis=2) for points in (ends, returned))
    is_usable = (is_found == 1) & (flow_px >= _MIN_FLOW_PX) & (error_px <= _MAX_ROUND_TRIP_PX)
    return np.stack([starts[is_usable], ends[is_usable]])
