"""The labels of a command's videos: the detector that finds them, and their fields in the manifest."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from drivegaze.formats.manifest import REJECTION_TEXTS, Boxes, GeneratedVideo
from drivegaze.utils.errors import InputError, format_count
from vidsyn.generation.insertion import EntityPath, complete_geometry
from vidsyn.generation.plan import Job
from vidsyn.generation.trajectories import RoadGeometry
from vidsyn.generation.verification import ApproachVerifier, CandidateDetector, Label, PathVerifier
from vidsyn.settings import Settings
from vidsyn_eval.settings import Settings as EvaluationSettings
lazy from vidsyn_eval.scorers.registry import open_detector

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 1000
_DETECTOR_SIDE_PX = 512

type Verifier = PathVerifier | ApproachVerifier


@dataclass(frozen=True)
class LabelOptions:
    """The options of a command whose videos are labeled, as in `vidsyn.n2a`."""

    detector: str | None
    attempts: int
    coco: bool
    geometry: RoadGeometry

    def __post_init__(self) -> None:
        if not 1 <= self.attempts <= MAX_ATTEMPTS:
            raise InputError(f"--attempts must be from 1 to {MAX_ATTEMPTS:,}, got {self.attempts}.")

    def get_detector_name(self, settings: Settings) -> str:
        """Return `detector`, or else the one that suits the model's footage."""
        return self.detector or ("synthetic" if settings.model.backbone == "masked-unet3d" else "detr")

    def needs_retry(self, entry: GeneratedVideo) -> bool:
        """Return whether the video of `entry` was rejected and has attempts left."""
        return entry.verified is False and entry.attempt < self.attempts


class Labeler:
    """Creates each video's verifier. It raises an `InputError` at once if the detector lacks one of `categories`."""

    def __init__(self, options: LabelOptions, settings: Settings, device: str, categories: Iterable[str]) -> None:
        self._geometry, self.needs_retry = options.geometry, options.needs_retry
        name = options.get_detector_name(settings)
        detector = open_detector(EvaluationSettings(device=device, detector=name, detector_size=_DETECTOR_SIDE_PX))
        for category in (distinct_categories := sorted(set(categories))):
            try:
                detector.check_phrases(category, category)
            except InputError:
                raise InputError(
                    f"The detector {detector.name} cannot find '{category}', so no video could be verified. "
                    "Pass an English noun with --detector grounding-dino, or another road user."
                ) from None
        self._detector = CandidateDetector(detector)
        # This loads the weights, before the generator plans its memory or spends any time.
        self._detector.detect_boxes(distinct_categories[0], np.zeros((1, 64, 64, 3), np.uint8))

    def create_verifier(self, job: Job, path: EntityPath | None) -> Verifier:
        """Return the verifier of an insertion along `path`, or without one of a continuation."""
        assert job.entry.entity and job.window
        detect_boxes = partial(self._detector.detect_boxes, job.entry.entity)
        if path:
            return PathVerifier(detect_boxes, path)
        geometry = complete_geometry(self._geometry, job.window)
        return ApproachVerifier(detect_boxes, geometry, len(job.window.frame_indices))


def add_label(entry: GeneratedVideo, label: Label, path: EntityPath | None) -> GeneratedVideo:
    """Return `entry` with the fields of `label`."""
    is_interpolated = ~np.isnan(label.track[:, 0]) & ~label.is_detected
    fields = {
        "collision_frame": label.collision_frame,
        "verified": label.rejection is None,
        "rejection": label.rejection,
        "requested_boxes": _to_boxes(path.track) if path else None,
        "boxes": _to_boxes(label.track),
        "interpolated_frames": np.flatnonzero(is_interpolated).tolist(),
    }
    return entry.model_copy(update=fields)


def log_verification_summary(entries: Sequence[GeneratedVideo]) -> None:
    """Log how many of `entries` are verified, and why the others are not."""
    counts = Counter(entry.rejection for entry in entries if entry.rejection)
    reasons = "".join(f" Rejected {count:,}: {REJECTION_TEXTS[name]}." for name, count in counts.most_common())
    hint = " Run again with more --attempts to retry them." if counts else ""
    logger.info(f"Verified {len(entries) - counts.total():,} of {format_count(len(entries), 'video')}.{reasons}{hint}")


def _to_boxes(track: np.ndarray) -> Boxes:
    return [None if np.isnan(box[0]) else tuple(box.round(5).tolist()) for box in track]
