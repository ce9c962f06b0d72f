"""Conversion of a fixed-class detector's labels, such as COCO's, to categories of road users."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from drivegaze.formats.prompts import find_entities, get_entity_category
from vidsyn_eval.metrics.afd import compute_intersection_areas

TWO_WHEELERS = ("cyclist", "motorbike")


class Detections(NamedTuple):
    """One frame's boxes (count, 4), as fractions of the frame, with their scores (count,) and categories (count,)."""

    boxes: np.ndarray
    scores: np.ndarray
    categories: np.ndarray

    def select_categories(self, categories: Collection[str]) -> Detections:
        """Return the detections whose category is in `categories`."""
        return self.apply_mask(np.isin(self.categories, list(categories)))

    def apply_mask(self, mask: np.ndarray) -> Detections:
        """Return the detections for which the bool `mask` (count,) is True."""
        return Detections(self.boxes[mask], self.scores[mask], self.categories[mask])


def get_label_category(label: str) -> str:
    """Return the category of a class `label`, such as "pedestrian" for "person". Other objects keep their label."""
    return get_entity_category(label) or label.lower()


def find_noun_category(noun: str, categories: Collection[str]) -> str | None:
    """Return the one of `categories` that a noun or short phrase names, or None."""
    bare_noun = re.sub(r"^(an?|the) ", "", noun.strip().lower())
    return next((category for category in (bare_noun, *find_entities(noun)) if category in categories), None)


def merge_riders(detections: Detections) -> Detections:
    """Merge each two-wheeler's box with that of the person on it, who is then removed from the pedestrians."""
    boxes, merged_boxes = detections.boxes, detections.boxes.copy()
    is_rider, is_pedestrian = np.zeros(len(boxes), bool), detections.categories == "pedestrian"
    overlaps, centers_x = compute_intersection_areas(boxes, boxes), (boxes[:, 0] + boxes[:, 2]) / 2
    for vehicle_index in np.flatnonzero(np.isin(detections.categories, TWO_WHEELERS)):
        left, top, right, _ = boxes[vehicle_index]
        is_above = (left <= centers_x) & (centers_x <= right) & (boxes[:, 1] < top)
        candidate_overlaps = overlaps[vehicle_index] * (is_above & ~is_rider & is_pedestrian)
        if candidate_overlaps.any():
            rider_index = candidate_overlaps.argmax()
            is_rider[rider_index] = True
            pair = merged_boxes[[vehicle_index, rider_index]]
            merged_boxes[vehicle_index] = [*pair[:, :2].min(0), *pair[:, 2:].max(0)]
    return detections._replace(boxes=merged_boxes).apply_mask(~is_rider)
