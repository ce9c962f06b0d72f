"""Locating a road user's full bounding box in one frame, from a point, a box or a noun."""

from collections.abc import Iterator

import cv2
import numpy as np

from vidsyn.tracking.geometry import Crop, Segment, compute_area, compute_intersection, compute_iou, get_center
from vidsyn.tracking.recognition import RoadUserRecognizer
lazy from vidsyn_eval.models.tracker import Sam2Tracker

POINT_TOLERANCE, GAZE_TOLERANCE = 0.01, 0.04
"""How far outside its road user a point or the peak of gaze may lie, as a fraction of the frame's shorter side."""
MIN_BOX_IOU = 0.3
"""The minimum IoU of a box with the box of the object that is segmented in it."""
MIN_DETECTION_IOU = 0.5
_SEARCH_SCALES = (1 / 3, 1)
"""The sides of the crops in which a point is searched, as fractions of the frame's shorter side."""


class RoadUserLocator:
    """Each `locate_` method returns a box in pixels, or None if there is no such road user in `frame`."""

    def __init__(self, segmenter: Sam2Tracker, recognizer: RoadUserRecognizer) -> None:
        self.segmenter, self.recognizer = segmenter, recognizer

    def locate_point(self, frame: np.ndarray, point: np.ndarray, tolerance: float) -> np.ndarray | None:
        """Locate the road user at `point` (x, y in pixels).

        The detector's boxes are tried first, since they contain an entire person or a rider with the bicycle. If none
        matches, as in synthetic scenes, SAM 2's segments at `point` are classified in order of decreasing area.
        """
        frame_size = frame.shape[:2]
        tolerance_px = max(1.0, tolerance * min(frame_size))
        crops = [Crop.from_center(point, scale * min(frame_size), frame_size) for scale in _SEARCH_SCALES]
        full_frame = Crop.from_center(point, max(frame_size), frame_size)
        for crop in (*crops, full_frame):
            for box in sorted(self._detect_boxes(frame, crop), key=lambda box: _rank_box(box, point)):
                if _compute_distance(box, point) > tolerance_px:
                    break
                segment = start_track(self.segmenter, frame, box)
                if segment and segment.compute_distance(point) <= tolerance_px:
                    return box
        for crop in reversed(crops):
            for box in sorted(self._propose_boxes(frame, crop, point), key=compute_area, reverse=True):
                segment = start_track(self.segmenter, frame, box)
                is_at_point = segment and segment.compute_distance(point) <= tolerance_px
                if segment and is_at_point and self.recognizer.is_road_user(segment):
                    return box
        return None

    def locate_box(self, frame: np.ndarray, box: np.ndarray) -> np.ndarray | None:
        """Return `box` if the detector or the classifier recognizes its object as a road user."""
        segment = start_track(self.segmenter, frame, box)
        if segment is None:
            return None
        detections = self._detect_boxes(frame, Crop.from_object(box, frame.shape[:2]))
        is_detected = any(compute_iou(detection, segment.box) >= MIN_DETECTION_IOU for detection in detections)
        return box if is_detected or self.recognizer.is_road_user(segment) else None

    def locate_noun(self, frame: np.ndarray, noun: str) -> np.ndarray | None:
        """Locate the largest instance of `noun` that is not the camera's own vehicle."""
        height, width = frame.shape[:2]
        full_frame = Crop(np.array([0, 0, width, height]), (height, width))
        # The hood of the ego-car is often detected as a car: a wide box along the bottom edge.
        hood_region = np.array([0, 0.6 * height, width, height])
        boxes = (
            box
            for box in self._detect_boxes(frame, full_frame, noun)
            if box[2] - box[0] < 0.5 * width or compute_intersection(box, hood_region) < 0.9 * compute_area(box)
        )
        return max(boxes, key=compute_area, default=None)

    def _detect_boxes(self, frame: np.ndarray, crop: Crop, noun: str | None = None) -> list[np.ndarray]:
        boxes = map(crop.to_pixels, self.recognizer.detect_boxes(crop.extract_image(frame), noun))
        return [box for box in boxes if compute_area(box) >= 1 and not crop.is_truncating(box)]

    def _propose_boxes(self, frame: np.ndarray, crop: Crop, point: np.ndarray) -> Iterator[np.ndarray]:
        for segmentation in self.segmenter.segment_point(crop.extract_image(frame), crop.to_fractions(point)):
            segment = Segment.from_mask(segmentation.mask, crop, frame)
            if segment and not crop.is_truncating(segment.box):
                yield segment.box


def start_track(segmenter: Sam2Tracker, frame: np.ndarray, box: np.ndarray) -> Segment | None:
    """Prompt `segmenter` with `box`, and return the object, or None if its IoU with `box` is below `MIN_BOX_IOU`."""
    crop = Crop.from_object(box, frame.shape[:2])
    segmentation = segmenter.start_track(crop.extract_image(frame), crop.to_fractions(box))
    segment = Segment.from_mask(segmentation.mask, crop, frame)
    return segment if segment and compute_iou(segment.box, box) >= MIN_BOX_IOU else None


def find_gaze_peak(gaze_map: np.ndarray) -> np.ndarray:
    """Return (x, y), as fractions, where most subjects look in a `gaze_map` (height, width) that is not all zero."""
    # Smoothing makes a cluster of subjects outweigh a single one.
    smoothed = cv2.GaussianBlur(gaze_map.astype(np.float32), (0, 0), GAZE_TOLERANCE * min(gaze_map.shape))
    row, column = np.unravel_index(smoothed.argmax(), smoothed.shape)
    return (np.array([column, row]) + 0.5) / smoothed.shape[::-1]


def _compute_distance(box: np.ndarray, point: np.ndarray) -> float:
    return float(np.linalg.norm(point - point.clip(box[:2], box[2:])))


def _rank_box(box: np.ndarray, point: np.ndarray) -> tuple[float, float]:
    """Return the sort key of `box`: the distance from `point` to the box, then to its center."""
    return _compute_distance(box, point), float(np.linalg.norm(point - get_center(box)))
