"""Distinguishing road users from the background, since SAM 2 segments the sky as readily as a car."""

from contextlib import suppress
from functools import cached_property

import cv2
import numpy as np

from drivegaze.formats.prompts import ENTITY_NOUNS
from drivegaze.utils.errors import InputError
from vidsyn.tracking.geometry import Segment
from vidsyn_eval.settings import Settings
lazy from vidsyn_eval.models.clip import CLIPEncoder
lazy from vidsyn_eval.models.detectors import Detector
lazy from vidsyn_eval.scorers.registry import open_detector

MIN_ROAD_USER_PROBABILITY = 0.7
_ROAD_USER_CLASSES = ("pedestrian", "cyclist", "motorbike with its rider", "car", "van", "truck", "bus", "animal")
_BACKGROUND_CLASSES = (
    *("road", "road marking", "sidewalk", "sky", "cloud", "wall", "building", "house", "window", "door", "tree"),
    *("bush", "lawn", "mountain", "pole", "street light", "traffic light", "traffic sign", "billboard", "fence"),
    *("shadow", "shirt", "pair of trousers", "wheel", "blurry patch", "geometric shape"),
)
_TEMPLATES = ("a photo of a {}.", "a 3D rendering of a {}.")
_CLIP_LOGIT_SCALE = 100
_CLIP_SIDE_PX = 224
_MID_GRAY = 127


class RoadUserRecognizer:
    """The detector and the CLIP model of `settings`, each loaded on first use."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def detect_boxes(self, image: np.ndarray, noun: str | None = None) -> np.ndarray:
        """Return the boxes (count, 4), in fractions of `image`, of `noun` or by default of every road user."""
        detector = self._detector
        if noun is None:
            phrase, entity = ". ".join(self._supported_categories), self._supported_categories[0]
        elif self._is_supported(noun):
            phrase = entity = noun
        else:
            raise InputError(
                f"The detector {detector.name} has no class for the target '{noun}'. "
                "Specify a point or a box, or an English noun with --detector grounding-dino."
            )
        detections = detector.detect(image[None], detector.build_query(phrase))
        return detector.select_regions(phrase, entity, detections, detections)[0].paper

    def is_road_user(self, segment: Segment) -> bool:
        """Return whether zero-shot CLIP classifies the segment, cut out on gray, as a road user."""
        height, width = segment.mask.shape
        side_px = round(1.2 * max(height, width))
        top, left = (side_px - height) // 2, (side_px - width) // 2
        image = np.full((side_px, side_px, 3), _MID_GRAY, np.uint8)
        np.copyto(image[top : top + height, left : left + width], segment.image, where=segment.mask[..., None])
        interpolation = cv2.INTER_AREA if side_px > _CLIP_SIDE_PX else cv2.INTER_CUBIC
        resized = cv2.resize(image, (_CLIP_SIDE_PX, _CLIP_SIDE_PX), interpolation=interpolation)
        similarities = self._class_embeddings @ _normalize_rows(self._clip.encode_frames([resized[None]])[0, 0])
        weights = np.exp(_CLIP_LOGIT_SCALE * (similarities - similarities.max()))
        return bool(weights[: len(_ROAD_USER_CLASSES)].sum() >= MIN_ROAD_USER_PROBABILITY * weights.sum())

    def _is_supported(self, noun: str) -> bool:
        detector = self._detector
        with suppress(InputError):
            detector.check_phrases(noun, noun)
            return True
        return False

    @cached_property
    def _supported_categories(self) -> list[str]:
        if categories := list(filter(self._is_supported, ENTITY_NOUNS)):
            return categories
        raise InputError(f"--detector {self._detector.name} has no class of road user, such as person or car.")

    @cached_property
    def _detector(self) -> Detector:
        return open_detector(self._settings)

    @cached_property
    def _clip(self) -> CLIPEncoder:
        return CLIPEncoder(self._settings)

    @cached_property
    def _class_embeddings(self) -> np.ndarray:
        classes = (*_ROAD_USER_CLASSES, *_BACKGROUND_CLASSES)
        embeddings = [self._clip.encode_texts([template.format(name) for name in classes]) for template in _TEMPLATES]
        return _normalize_rows(_normalize_rows(np.stack(embeddings)).mean(axis=0))


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
