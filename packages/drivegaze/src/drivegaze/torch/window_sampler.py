"""The frames at which a clip's windows can start, and the count of items that the clip yields."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.windows import compute_fps_ratio, compute_frame_offsets, get_last_quarter_offsets
from drivegaze.gaze.alignment import MAX_FPS
from drivegaze.torch.clip_filters import ClipExclusionReason
from drivegaze.utils.errors import InputError
from drivegaze.utils.exclusions import Exclusion

WindowMode = Literal["sliding", "random", "collision"]


@dataclass(frozen=True)
class WindowSampler:
    """The fields are the `GazeClips` arguments of the same names. Distances are in frames, at `fps` if it is set."""

    num_frames: int
    stride: float
    hop: float
    fps: float | None
    windows: WindowMode
    per_clip: int | None
    after_collision: int | tuple[int, int] | None

    def __post_init__(self) -> None:
        for name in ("num_frames", "stride", "hop", "per_clip"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"`{name}` must be >= 1, got {value}.")
        if self.windows not in ("sliding", "random", "collision"):
            raise InputError(f"`windows` must be 'sliding', 'random' or 'collision', got {self.windows!r}.")
        if self.fps is not None and not 0.01 <= self.fps <= MAX_FPS:
            raise InputError(f"`fps` must be from 0.01 to {MAX_FPS}, got {self.fps}.")
        if self.per_clip is not None and self.windows == "sliding":
            raise InputError("`per_clip` requires windows='random' or windows='collision', got windows='sliding'.")
        if self.after_collision is not None and self.windows != "collision":
            raise InputError(f"`after_collision` requires windows='collision', got windows={self.windows!r}.")
        if not self._get_post_collision_counts():
            raise InputError(f"`after_collision` must be an integer or a (min, max) pair, got {self.after_collision}.")

    def get_frames(self, clip: Clip, starts: np.ndarray) -> np.ndarray:
        """Return the (windows, num_frames) frame indices of the windows that begin at `starts`."""
        if (edges := self._get_variable_rate_edges(clip)) is None:
            return starts[:, None] + _get_cached_offsets(self.num_frames, self.stride * self._get_rate_ratio(clip))
        return _find_frames(edges, edges[starts, None] + np.arange(self.num_frames) * self.stride)

    def find_starts(self, clip: Clip) -> np.ndarray | Exclusion:
        """Return the first frame of each possible window of `clip`, or an exclusion if there is none."""
        edges = self._get_variable_rate_edges(clip)
        starts = (
            self._find_constant_rate_starts(clip) if edges is None else self._find_variable_rate_starts(clip, edges)
        )
        if isinstance(starts, Exclusion) or not clip.record.stored_missing:
            return starts
        has_maps = clip.find_complete_windows(self.get_frames(clip, starts))
        return starts[has_maps] if has_maps.any() else Exclusion(clip.clip_id, ClipExclusionReason.MISSING_MAPS)

    def count_items(self, clip: Clip, starts: np.ndarray) -> int:
        """Return the count of items that `clip` yields per epoch."""
        if self.windows == "sliding":
            return len(starts)
        return self.per_clip or (1 if self.windows == "collision" else -(-len(starts) // self._get_source_hop(clip)))

    def _find_constant_rate_starts(self, clip: Clip) -> np.ndarray | Exclusion:
        step = self.stride * self._get_rate_ratio(clip)
        offsets = _get_cached_offsets(self.num_frames, step)
        if (start_count := clip.num_frames - int(offsets[-1])) < 1:
            return Exclusion(clip.clip_id, ClipExclusionReason.TOO_SHORT)
        if self.windows != "collision":
            hop = self._get_source_hop(clip) if self.windows == "sliding" else 1
            return np.arange(0, start_count, hop, dtype=np.int32)
        if clip.collision_frame is None:
            return Exclusion(clip.clip_id, ClipExclusionReason.NO_COLLISION_FRAME)
        # Subtracting the window's own offsets makes the collision one of its frames at any frame rate.
        starts = [
            clip.collision_frame - offsets[-1 - count]
            if 0 <= count < self.num_frames
            else clip.collision_frame + math.floor(count * step) - offsets[-1]
            for count in self._get_post_collision_counts()
        ]
        return self._select_valid_starts(clip, np.array(starts, np.int32), start_count)

    def _get_variable_rate_edges(self, clip: Clip) -> np.ndarray | None:
        """Return a variable-rate clip's frame edges in frames at `fps`, or None if frames are selected by index."""
        edges_us = clip.record.frame_edges_us
        return np.array(edges_us) * self.fps / 1e6 if self.fps and edges_us else None

    def _find_variable_rate_starts(self, clip: Clip, edges: np.ndarray) -> np.ndarray | Exclusion:
        last_frames = _find_frames(edges, edges[:-1] + (self.num_frames - 1) * self.stride)
        if not (start_count := int((last_frames < clip.num_frames).sum())):
            return Exclusion(clip.clip_id, ClipExclusionReason.TOO_SHORT)
        if self.windows == "random":
            return np.arange(start_count, dtype=np.int32)
        if self.windows == "sliding":
            starts = np.unique(_find_frames(edges, np.arange(0, edges[-1], self.hop)))
            return starts[starts < start_count].astype(np.int32)
        if clip.collision_frame is None:
            return Exclusion(clip.clip_id, ClipExclusionReason.NO_COLLISION_FRAME)
        candidates = []
        for count in self._get_post_collision_counts():
            # The frame that each possible window has at the collision's position, which increases with its start.
            frames = _find_frames(edges, edges[:-1] + (self.num_frames - 1 - count) * self.stride)
            start = int(frames.searchsorted(clip.collision_frame))
            is_exact = start < len(frames) and frames[start] == clip.collision_frame
            candidates.append(start if is_exact or (start and count >= 0) else start - 1)
        return self._select_valid_starts(clip, np.array(candidates, np.int32), start_count)

    def _select_valid_starts(self, clip: Clip, candidates: np.ndarray, start_count: int) -> np.ndarray | Exclusion:
        starts = candidates[(candidates >= 0) & (candidates < start_count)]
        # Only default positions are clamped: a window requested to end before the collision must never contain it.
        if not len(starts) and self.after_collision is None:
            starts = candidates.clip(0, start_count - 1)
        return np.unique(starts) if len(starts) else Exclusion(clip.clip_id, ClipExclusionReason.NO_COLLISION_WINDOW)

    def _get_rate_ratio(self, clip: Clip) -> float:
        """Return the count of source frames per frame at `fps`."""
        return compute_fps_ratio(clip.fps, self.fps) if self.fps else 1

    def _get_source_hop(self, clip: Clip) -> int:
        return max(1, round(self.hop * self._get_rate_ratio(clip)))

    def _get_post_collision_counts(self) -> range:
        """Return the allowed counts of window frames after the collision, or none if `after_collision` is invalid."""
        if self.after_collision is None:
            return get_last_quarter_offsets(self.num_frames)
        bounds = np.ravel(self.after_collision)
        return range(bounds[0], bounds[-1] + 1) if len(bounds) in (1, 2) and bounds.dtype.kind == "i" else range(0)


def _find_frames(edges: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the frame on screen at each time. The margin keeps timestamp jitter from repeating or skipping frames."""
    margin = 0.4 * min(1.0, float(np.median(np.diff(edges))))
    return edges.searchsorted(times + margin, "right") - 1


_get_cached_offsets = lru_cache(maxsize=256)(compute_frame_offsets)
