"""Labeling a generated accident with a detector, and checking that it shows what was requested."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from drivegaze.formats.manifest import Rejection
from drivegaze.video import Size
from vidsyn.entity_boxes import fill_gaps, rasterize_track
from vidsyn.generation.insertion import EntityPath
from vidsyn.generation.trajectories import BUMPER_DISTANCE_M, EGO_WIDTH_M, RoadGeometry
from vidsyn.tracking.geometry import compute_area, compute_iou, get_center
lazy from vidsyn_eval.models.detectors import Detector

MIN_FRAME_IOU, MIN_MEAN_IOU = 0.3, 0.5
MIN_DETECTED_FRACTION, MIN_CONFIDENT_FRACTION, _WEAK_THRESHOLD_FRACTION = 0.7, 0.25, 0.75
MAX_SCENE_ERROR = 30.0
"""The largest mean absolute difference from the source, in gray levels, of generated pixels beside the road user."""
_COLLISION_FRAME_COUNT = 3
"""The road user must be detected in one of this many frames up to the collision."""
_SAME_OBJECT_IOU = 0.6
_MIN_DETECTABLE_SIZE = (0.03, 0.1)
"""A miss does not count where the requested box has a smaller width or height, as a fraction of the frame."""
_MAX_COLLISION_DISTANCE_M, _HOOD_ROW, _MIN_AREA_GROWTH = 4.0, 0.85, 1.2
_CONTACT_AREA_FRACTION, _MAX_GAP_FRAMES = 0.95, 6


class Candidates(NamedTuple):
    """One frame's boxes (count, 4) of a category, and those among them that reach the detector's own threshold."""

    boxes: np.ndarray
    confident_boxes: np.ndarray


type BoxDetector = Callable[[np.ndarray], list[Candidates]]
"""Returns the candidates in each of uint8 (frames, height, width, 3)."""


class CandidateDetector:
    """Lowers the threshold of `detector`, so that weak detections can continue a confident track, as in ByteTrack."""

    def __init__(self, detector: Detector) -> None:
        self._detector, self._confident_score = detector, detector.threshold
        detector.threshold *= _WEAK_THRESHOLD_FRACTION

    def detect_boxes(self, category: str, frames: np.ndarray) -> list[Candidates]:
        """Implement `BoxDetector`, once `category` is bound."""
        detections = self._detector.detect(frames, self._detector.build_query(category))
        is_confident = detections["scores"] >= self._confident_score
        frame_indices = np.repeat(np.arange(len(frames)), detections["counts"])
        confident = {name: values[is_confident] for name, values in detections.items() if name != "counts"}
        confident["counts"] = np.bincount(frame_indices[is_confident], minlength=len(frames))
        regions = (self._detector.select_regions(category, category, item, item) for item in (detections, confident))
        return [Candidates(*(item.paper for item in pair)) for pair in zip(*regions, strict=True)]


class Label(NamedTuple):
    """The road user's `track` (frames, 4), in which gaps between the frames of `is_detected` are interpolated."""

    track: np.ndarray
    is_detected: np.ndarray
    collision_frame: int
    rejection: Rejection | None


class PathVerifier:
    """Verifies that a new road user follows `path`. It receives the video in consecutive parts, and keeps no frames."""

    def __init__(self, detect_boxes: BoxDetector, path: EntityPath) -> None:
        self._detect_boxes, self._path = detect_boxes, path
        self._track, self._frame_count = np.full_like(path.track, np.nan), 0
        self._is_confident, self._is_in_source = np.zeros(len(path.track), bool), False
        self._scene_errors: list[float] = []

    def add_frames(self, frames: np.ndarray, source: np.ndarray, region: np.ndarray) -> None:
        """Examine the next `frames`, which were generated from `source` inside the bool `region`."""
        for offset, candidates in enumerate(self._detect_boxes(frames)):
            index = self._frame_count + offset
            if (box := _find_best_match(candidates.boxes, self._path.track[index], MIN_FRAME_IOU)) is None:
                continue
            self._track[index], self._is_confident[index] = box, _is_confident(box, candidates)
            is_scene = region[offset] & ~rasterize_track(box[None], region.shape[1:])[0]
            if is_scene.any():
                self._scene_errors.append(_compute_error(frames[offset], source[offset], is_scene))
            if 0 <= self._path.collision_frame - index < _COLLISION_FRAME_COUNT:
                (source_candidates,) = self._detect_boxes(source[offset, None])
                self._is_in_source |= _find_best_match(source_candidates.boxes, box, _SAME_OBJECT_IOU) is not None
        self._frame_count += len(frames)

    def create_label(self) -> Label:
        """Return the label, after all frames were added."""
        requested, collision_frame = self._path
        is_detected = ~np.isnan(self._track[:, 0])
        is_required = (requested[:, 2:] - requested[:, :2] >= _MIN_DETECTABLE_SIZE).all(axis=1)
        is_required[collision_frame] = True
        rejection: Rejection | None = None
        if not _is_present(is_detected, self._is_confident, is_required, collision_frame):
            rejection = "not_found"
        elif (
            np.mean(list(map(compute_iou, self._track[is_detected], requested[is_detected], strict=True)))
            < MIN_MEAN_IOU
        ):
            rejection = "off_path"
        elif self._is_in_source:
            rejection = "in_source"
        elif self._scene_errors and np.mean(self._scene_errors) > MAX_SCENE_ERROR:
            rejection = "scene_changed"
        return Label(_interpolate_gaps(self._track), is_detected, collision_frame, rejection)


class ApproachVerifier:
    """Verifies a continuation, which has no requested path: a road user must approach until it is at the bumper."""

    def __init__(self, detect_boxes: BoxDetector, geometry: RoadGeometry, context_count: int) -> None:
        self._detect_boxes, self._geometry, self._context_count = detect_boxes, geometry, context_count
        self._candidates: list[Candidates] = []
        self._scene_error, self._size = 0.0, (1, 1)

    def add_frames(self, frames: np.ndarray, source: np.ndarray, region: np.ndarray) -> None:
        """Examine the next `frames`. In the first part, `source` repeats the last real frame throughout `region`."""
        if not self._candidates:
            index, self._size = self._context_count, frames.shape[1:3]
            self._scene_error = _compute_error(frames[index], source[index], region[index])
        self._candidates += self._detect_boxes(frames)

    def create_label(self) -> Label:
        """Return the label, after all frames were added."""
        track, is_confident = self._track_nearest_road_user()
        is_detected, frame_count = ~np.isnan(track[:, 0]), len(track)
        if not is_detected.any():
            return Label(track, is_detected, frame_count - 1, "not_found")
        areas = np.array(
            [compute_area(box) if self._is_colliding(index, box) else 0 for index, box in enumerate(track)]
        )
        # It has reached the ego-car once it stops growing.
        collision_frame = int(np.argmax(areas >= _CONTACT_AREA_FRACTION * areas.max()))
        # It may enter the view late, so only the last frames are required.
        is_required = np.arange(frame_count) > collision_frame - 2 * self._context_count
        rejection: Rejection | None = None
        if not _is_present(is_detected, is_confident, is_required, collision_frame):
            rejection = "not_found"
        elif areas.max() < _MIN_AREA_GROWTH * compute_area(track[is_detected][0]):
            rejection = "off_path"
        elif self._scene_error > MAX_SCENE_ERROR:
            rejection = "scene_changed"
        return Label(_interpolate_gaps(track), is_detected, collision_frame, rejection)

    def _track_nearest_road_user(self) -> tuple[np.ndarray, np.ndarray]:
        """Follow the largest box at the bumper in both directions. Return its track, and where that is confident."""
        frame_count = len(self._candidates)
        track, is_confident = np.full((frame_count, 4), np.nan), np.zeros(frame_count, bool)
        boxes = ((index, box) for index, item in enumerate(self._candidates) for box in item.boxes.clip(0, 1))
        if not (colliding := [(index, box) for index, box in boxes if self._is_colliding(index, box)]):
            return track, is_confident
        start_index, start_box = max(colliding, key=lambda item: compute_area(item[1]))
        for indices in (range(start_index, -1, -1), range(start_index, frame_count)):
            box, last_index = start_box, start_index
            for index in indices:
                if abs(index - last_index) > _MAX_GAP_FRAMES:
                    break
                if (match := _find_best_match(self._candidates[index].boxes, box, MIN_FRAME_IOU)) is not None:
                    box, last_index = match, index
                    track[index], is_confident[index] = box, _is_confident(box, self._candidates[index])
        return track, is_confident

    def _is_colliding(self, index: int, box: np.ndarray) -> bool:
        return index >= self._context_count and _is_at_bumper(box, self._geometry, self._size)


def _is_at_bumper(box: np.ndarray, geometry: RoadGeometry, size: Size) -> bool:
    """Return whether `box` stands close to the ego-car, with its center within the width of the bumper."""
    x_m = np.array([-EGO_WIDTH_M / 2, EGO_WIDTH_M / 2, 0])
    z_m = np.array([BUMPER_DISTANCE_M, BUMPER_DISTANCE_M, _MAX_COLLISION_DISTANCE_M])
    left, right, ahead = geometry.project_points(x_m, 0, z_m, size)
    return bool(left[0] <= get_center(box)[0] <= right[0] and box[3] >= min(ahead[1], _HOOD_ROW))


def _is_confident(box: np.ndarray, candidates: Candidates) -> bool:
    return _find_best_match(candidates.confident_boxes, box, _SAME_OBJECT_IOU) is not None


def _is_present(
    is_detected: np.ndarray, is_confident: np.ndarray, is_required: np.ndarray, collision_frame: int
) -> bool:
    """Return whether there is a detection at the collision, and enough in the required frames up to it."""
    indices = np.flatnonzero(is_required[: collision_frame + 1])
    return bool(
        is_detected[: collision_frame + 1][-_COLLISION_FRAME_COUNT:].any()
        and is_detected[indices].mean() >= MIN_DETECTED_FRACTION
        and is_confident[indices].mean() >= MIN_CONFIDENT_FRACTION
    )


def _find_best_match(candidates: np.ndarray, box: np.ndarray, min_iou: float) -> np.ndarray | None:
    """Return the candidate with the highest IoU of at least `min_iou`. A NaN `box` matches none."""
    matches = (candidate for candidate in candidates.clip(0, 1) if compute_iou(candidate, box) >= min_iou)
    return max(matches, key=lambda candidate: compute_iou(candidate, box), default=None)


def _compute_error(frame: np.ndarray, source_frame: np.ndarray, mask: np.ndarray) -> float:
    return float(np.mean(cv2.mean(cv2.absdiff(frame, source_frame), mask.view(np.uint8))[:3]))


def _interpolate_gaps(track: np.ndarray) -> np.ndarray:
    """Fill the frames between the first and the last box. Nothing is known about the road user outside them."""
    result, indices = track.copy(), np.flatnonzero(~np.isnan(track[:, 0]))
    if len(indices):
        result[indices[0] : indices[-1]] = fill_gaps(track)[indices[0] : indices[-1]]
    return result
