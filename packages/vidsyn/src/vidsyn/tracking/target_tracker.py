"""Locates a target (a point, a box, a noun or gaze) in a window of frames, and tracks its box through the window."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from drivegaze.utils.errors import InputError
from vidsyn.tracking.errors import TrackingError
from vidsyn.tracking.geometry import compute_area
from vidsyn.tracking.localization import GAZE_TOLERANCE, POINT_TOLERANCE, RoadUserLocator, find_gaze_peak
from vidsyn.tracking.propagation import FrameReader, Track, interpolate_track, propagate_box
from vidsyn.tracking.recognition import RoadUserRecognizer
from vidsyn.tracking.targets import Target
from vidsyn_eval.settings import Settings
lazy from vidsyn_eval.models.tracker import Sam2Tracker

DEFAULT_TRACKER = "facebook/sam2.1-hiera-tiny"
DEFAULT_DETECTOR = "detr"
CPU_STRIDE = 4
MAX_STRIDE = 16
SEARCH_FRAME_COUNT = 4
"""The number of frames in which a noun or the gaze is searched."""
_DETECTOR_SIDE_PX = 512


class TargetTracker:
    """Tracks targets with models that are loaded on first use and then cached.

    `tracker` is a SAM 2 video checkpoint (default `facebook/sam2.1-hiera-tiny`). `detector` (default `detr`) and
    `clip_model` (default ViT-B/32) recognize road users, and take the same values as in `vidsyn-eval`. `stride` is the
    maximum distance between key frames, by default 4 on a CPU and 1 on a GPU.
    """

    def __init__(
        self,
        *,
        tracker: str | None = None,
        detector: str | None = None,
        device: str = "auto",
        clip_model: str | None = None,
        stride: int | None = None,
    ) -> None:
        if stride is not None and not 1 <= stride <= MAX_STRIDE:
            raise InputError(f"--stride must be from 1 to {MAX_STRIDE}, got {stride}.")
        self._tracker_name, self._stride = tracker or DEFAULT_TRACKER, stride
        self._settings = Settings(
            device=device,
            detector=detector or DEFAULT_DETECTOR,
            detector_size=_DETECTOR_SIDE_PX,
            clip_model=clip_model or Settings.clip_model,
        )

    def track_frames(self, frames: np.ndarray, target: Target, gaze_maps: np.ndarray | None = None) -> np.ndarray:
        """Track `target` through `frames`, uint8 RGB (frames, height, width, 3).

        Returns float (frames, 4): x0, y0, x1, y1 as fractions of the frame, and NaN where the road user has left the
        frame or not yet entered it. A point or a box refers to the first frame. The target `gaze` needs `gaze_maps`,
        (frames, height, width) of any size. Raises `TrackingError` if no road user matches or the track is lost.
        """
        if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] != 3 or not frames.size:
            raise InputError(f"`frames` must be uint8 (frames, height, width, 3), got {frames.dtype} {frames.shape}.")
        if gaze_maps is not None and (gaze_maps.ndim != 3 or len(gaze_maps) != len(frames)):
            raise InputError(f"`gaze_maps` must have the shape ({len(frames)}, height, width), got {gaze_maps.shape}.")
        read_gaze_map = None if gaze_maps is None else gaze_maps.__getitem__
        return self.track_window(frames.__getitem__, range(len(frames)), target, read_gaze_map).boxes

    def track_window(
        self,
        read_frame: FrameReader,
        frames: range,
        target: Target,
        read_gaze_map: Callable[[int], np.ndarray] | None = None,
    ) -> Track:
        """Like `track_frames`, for consecutive `frames` that are read one at a time by their index."""
        if target.kind == "gaze":
            start_index, box = self._locate_gaze(read_frame, frames, read_gaze_map)
        elif target.kind == "noun":
            start_index, box = self._locate_noun(read_frame, frames, target.noun)
        else:
            start_index, box = frames[0], self._locate_coordinates(read_frame(frames[0]), frames[0], target)
        segmenter, frame_size = self._locator.segmenter, read_frame(start_index).shape[:2]
        stride = self._stride or (CPU_STRIDE if segmenter.device.type == "cpu" else 1)
        key_boxes: dict[int, np.ndarray] = {}
        for end_index in [index for index in (frames[-1], frames[0]) if index != start_index] or [start_index]:
            key_boxes.update(propagate_box(segmenter, read_frame, start_index, box, end_index, stride))
        return interpolate_track(key_boxes, frames, frame_size)

    @cached_property
    def _locator(self) -> RoadUserLocator:
        segmenter = Sam2Tracker(self._tracker_name, self._settings.device)
        return RoadUserLocator(segmenter, RoadUserRecognizer(self._settings))

    def _locate_coordinates(self, frame: np.ndarray, frame_index: int, target: Target) -> np.ndarray:
        pixels = (np.reshape(target.coordinates, (-1, 2)) * frame.shape[1::-1]).ravel()
        if target.kind == "point":
            box = self._locator.locate_point(frame, pixels, POINT_TOLERANCE)
        else:
            box = self._locator.locate_box(frame, pixels)
        if box is None:
            alternative = "a box around it" if target.kind == "point" else "a frame in which it is larger"
            raise TrackingError(
                f"No road user is recognized at the {target.kind} {target.key} in frame {frame_index}. Coordinates are "
                f"fractions of the width and height from the top left. If one is there, specify {alternative}."
            )
        return box

    def _locate_noun(self, read_frame: FrameReader, frames: range, noun: str) -> tuple[int, np.ndarray]:
        """Return the searched frame in which an instance of `noun` is largest, and its box."""
        indices = list(_sample_indices(frames))
        boxes = {index: self._locator.locate_noun(read_frame(index), noun) for index in indices}
        if matches := [(index, box) for index, box in boxes.items() if box is not None]:
            return max(matches, key=lambda match: compute_area(match[1]))
        raise TrackingError(
            f"The detector {self._settings.detector} finds no '{noun}' in frames {', '.join(map(str, indices))}. "
            "If one is there, specify a point on it, or another --detector."
        )

    def _locate_gaze(
        self, read_frame: FrameReader, frames: range, read_gaze_map: Callable[[int], np.ndarray] | None
    ) -> tuple[int, np.ndarray]:
        """Return the last searched frame with a road user under the peak of gaze, and its box.

        Subjects fixate the road until a hazard appears, so only the later half of the frames with gaze is searched.
        """
        gaze_indices = [index for index in frames if read_gaze_map and read_gaze_map(index).any()]
        if read_gaze_map is None or not gaze_indices:
            raise TrackingError(f"The target is gaze, but frames {frames[0]} to {frames[-1]} have no gaze.")
        indices = list(_sample_indices(gaze_indices[len(gaze_indices) // 2 :]))
        for index in reversed(indices):
            frame = read_frame(index)
            peak = find_gaze_peak(read_gaze_map(index)) * frame.shape[1::-1]
            if (box := self._locator.locate_point(frame, peak, GAZE_TOLERANCE)) is not None:
                return index, box
        raise TrackingError(
            f"No road user is recognized at the peak of gaze in frames {', '.join(map(str, indices))}. "
            "Specify a point, a box or a noun."
        )


def _sample_indices(indices: range | list[int]) -> Iterator[int]:
    positions = np.linspace(0, len(indices) - 1, SEARCH_FRAME_COUNT).round().astype(int)
    return (indices[position] for position in np.unique(positions))
