"""Following a located road user through key frames, and rejecting predictions that cannot be the same object."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from drivegaze.video import Size
from vidsyn.tracking.errors import TrackingError
from vidsyn.tracking.geometry import Crop, Segment, compute_area, compute_intersection, get_center, get_sides, pad_box
from vidsyn.tracking.localization import start_track
lazy from vidsyn_eval.models.tracker import Sam2Tracker

FrameReader = Callable[[int], np.ndarray]
"""Returns uint8 RGB (height, width, 3) for a frame index."""

MAX_HIDDEN_FRAMES = 24
"""A track is lost if its road user is not segmented again within this many frames."""
MIN_PREDICTED_IOU = 0.4
MIN_OVERLAP = 0.5
"""The minimum intersection of a box with the padded expected box, as a fraction of the smaller of the two."""
MAX_GROWTH = 2.0
"""The maximum factor by which a box's longer side may grow or shrink relative to the recent boxes."""
MIN_COLOR_SIMILARITY = 0.7
"""The minimum Bhattacharyya coefficient between the color histograms of a segment and of a recent one."""
_HISTORY_LENGTH = 4
_MOTION_PER_STEP = 0.3
"""The stride is chosen so that a road user moves at most this fraction of its longer side between key frames."""
_EXIT_FRAMES = 4
"""A road user at an edge is leaving if its trailing edge would exit the frame within this many frames."""


@dataclass(frozen=True)
class Track:
    """One road user in `frames`, the indices of consecutive frames.

    `boxes` is float (frames, 4): x0, y0, x1, y1 as fractions of the frame, and NaN where the road user is outside it.
    `is_tracked`, bool (frames,), is True where a box was segmented and False where it was interpolated or is NaN.
    """

    frames: range
    boxes: np.ndarray
    is_tracked: np.ndarray


class _History:
    """The last accepted segments of a track, from which its next box is extrapolated."""

    def __init__(self, frame_index: int, segment: Segment, frame_size: Size) -> None:
        self._frame_box = np.array([0, 0, *frame_size[::-1]])
        self._boxes = deque([segment.box], _HISTORY_LENGTH)
        self._histograms = deque([_compute_histogram(segment)], _HISTORY_LENGTH)
        self._indices = deque([frame_index], _HISTORY_LENGTH)
        self._velocity = np.zeros(4)  # of each edge, in pixels per frame in the direction of tracking

    @property
    def last_index(self) -> int:
        return self._indices[-1]

    @property
    def side_px(self) -> float:
        """The longest side among the recent boxes, which is robust to a brief partial occlusion."""
        return float(max(get_sides(box).max() for box in self._boxes))

    def append_segment(self, frame_index: int, segment: Segment) -> None:
        reference = -min(2, len(self._boxes))
        self._velocity = (segment.box - self._boxes[reference]) / abs(frame_index - self._indices[reference])
        self._boxes.append(segment.box)
        self._histograms.append(_compute_histogram(segment))
        self._indices.append(frame_index)

    def predict_box(self, frame_index: int) -> np.ndarray:
        return self._boxes[-1] + np.tile(get_center(self._velocity), 2) * abs(frame_index - self.last_index)

    def choose_stride(self, max_stride: int) -> int:
        speed = max(float(np.abs(self._velocity).max()), 1e-6)
        return int(np.clip(_MOTION_PER_STEP * self.side_px / speed, 1, max_stride))

    def find_mismatch(self, frame_index: int, segment: Segment) -> str | None:
        """Return why `segment` cannot be the tracked object, or None if it can."""
        expected_box = pad_box(self.predict_box(frame_index), 0.2 * self.side_px)
        smaller_area = min(compute_area(expected_box), compute_area(segment.box))
        if compute_intersection(expected_box, segment.box) < MIN_OVERLAP * smaller_area:
            return "the mask jumps to another position"
        if get_sides(segment.box).max() > MAX_GROWTH * self.side_px:
            return "the mask spreads to another object"
        if get_sides(segment.box).max() < get_sides(self._boxes[-1]).max() / MAX_GROWTH:
            return "the mask shrinks to a part of the road user"
        if np.sqrt(np.array(self._histograms) * _compute_histogram(segment)).sum(axis=1).max() < MIN_COLOR_SIMILARITY:
            return "the mask moves to an object of other colors"
        return None

    def is_leaving(self) -> bool:
        """Return whether the last box is at an edge of the frame, with its opposite edge about to cross it."""
        box, outwards = self._boxes[-1], np.array([-1, -1, 1, 1])
        gaps, extents = (self._frame_box - box) * outwards, np.tile(get_sides(box), 2)
        trailing_speeds = np.roll(self._velocity, 2) * outwards
        speeds = np.minimum(trailing_speeds, self._velocity * outwards)
        is_at_edge = gaps <= np.maximum(2 * speeds, 0.05 * self.side_px)
        is_narrow = (extents < 0.2 * self.side_px) & (trailing_speeds > 0)
        return bool((is_at_edge & (is_narrow | (extents <= _EXIT_FRAMES * trailing_speeds))).any())


def propagate_box(
    segmenter: Sam2Tracker, read_frame: FrameReader, start_index: int, box: np.ndarray, end_index: int, max_stride: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and the box, in pixels, of each key frame from `start_index` to `end_index`, in either direction.

    The road user is in `box` at `start_index`. Key frames are at most `max_stride` frames apart, except across an
    occlusion. The iteration ends early if the road user leaves the frame, and raises `TrackingError` if it is lost.
    """
    frame = read_frame(start_index)
    segment = start_track(segmenter, frame, box)
    if segment is None:
        raise TrackingError(f"The tracker finds no object in the road user's box in frame {start_index}.")
    yield start_index, segment.box
    history = _History(start_index, segment, frame.shape[:2])
    direction = 1 if end_index > start_index else -1
    current_index, stride, first_mismatch = start_index, min(2, max_stride), None
    while current_index != end_index:
        stride = min(stride, abs(end_index - current_index))
        frame_index = current_index + direction * stride
        segment, mismatch = _predict_segment(segmenter, read_frame(frame_index), frame_index, history)
        if segment:
            segmenter.accept_prediction()
            history.append_segment(frame_index, segment)
            yield frame_index, segment.box
            current_index, first_mismatch = frame_index, None
            stride = min(2 * stride, history.choose_stride(max_stride))
        elif stride > 1 and not first_mismatch:
            stride //= 2
        elif history.is_leaving():
            return
        else:  # an occlusion, if the road user reappears where it is expected
            current_index, stride, first_mismatch = frame_index, max_stride, first_mismatch or mismatch
            if frame_index == end_index or abs(frame_index - history.last_index) > MAX_HIDDEN_FRAMES:
                raise TrackingError(
                    f"The track is lost at frame {history.last_index + direction}: {first_mismatch}. "
                    f"It is valid from frame {min(start_index, history.last_index)} "
                    f"to frame {max(start_index, history.last_index)}; choose a window in that range."
                )


def interpolate_track(key_boxes: dict[int, np.ndarray], frames: range, frame_size: Size) -> Track:
    """Interpolate linearly between `key_boxes`, in pixels by frame index. Frames outside their range get NaN."""
    key_indices = sorted(key_boxes)
    edges = (np.array([key_boxes[index] for index in key_indices]) / np.tile(frame_size[::-1], 2)).T
    boxes = np.stack([np.interp(frames, key_indices, edge, left=np.nan, right=np.nan) for edge in edges], axis=1)
    return Track(frames, boxes, np.isin(frames, key_indices))


def _predict_segment(
    segmenter: Sam2Tracker, frame: np.ndarray, frame_index: int, history: _History
) -> tuple[Segment | None, str | None]:
    """Return the tracked object in `frame`, or None and the reason why the prediction is rejected."""
    center = get_center(history.predict_box(frame_index))
    crop = Crop.from_object(pad_box(np.tile(center, 2), history.side_px / 2), frame.shape[:2])
    segmentation = segmenter.predict_next(crop.extract_image(frame))
    segment = Segment.from_mask(segmentation.mask, crop, frame)
    if segment is None or segmentation.predicted_iou < MIN_PREDICTED_IOU:
        return None, "the road user is hidden or no longer recognized"
    if crop.is_truncating(segment.box):
        return None, "the mask extends beyond the search region"
    mismatch = history.find_mismatch(frame_index, segment)
    return (None if mismatch else segment), mismatch


def _compute_histogram(segment: Segment) -> np.ndarray:
    """Return the normalized RGB histogram of the masked pixels, smoothed so that lighting may change gradually."""
    counts = cv2.calcHist([segment.image], [0, 1, 2], segment.mask.astype(np.uint8), [8] * 3, [0, 256] * 3)
    smoothing = np.exp(-np.square(np.subtract.outer(np.arange(8), np.arange(8))))
    smoothed = np.einsum("rgb,ri,gj,bk->ijk", counts.reshape(8, 8, 8), *[smoothing] * 3, optimize=True)
    return smoothed.ravel() / smoothed.sum()
