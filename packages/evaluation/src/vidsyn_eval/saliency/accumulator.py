"""The per-frame values of one clip's saliency metrics, and the reasons for skipping inputs."""

from array import array
from collections import defaultdict
from enum import StrEnum

import numpy as np

from vidsyn_eval.metrics.saliency import METRIC_LABELS

COMPARISONS = {
    "": "the model against all viewers",
    "_centre": "the centre bias against all viewers",
    "_minus_centre": "the model's score less the centre bias's, frame by frame",
    "_single": "the model against one held-out viewer",
    "_single_centre": "the centre bias against the same viewer",
    "_human": "the others' map at sqrt(2) sigma, with the centre bias as one more viewer, against the same viewer",
}
"""Maps the suffix of a score's key to its protocol field `scored`. Changing a text makes stored scores incomparable."""
MINUS_CENTER = "_minus_centre"
SCORED_SUFFIXES = tuple(suffix for suffix in COMPARISONS if suffix != MINUS_CENTER)
"""The comparisons that are computed on each frame. `MINUS_CENTER` is derived from "" and "_centre"."""
FRAME_SCORE_KEYS = tuple(metric + suffix for suffix in SCORED_SUFFIXES for metric in METRIC_LABELS)


class ClipSkipReason(StrEnum):
    """The reason why a clip is not scored. The values are keys of the protocol's `counts` and `left_out`."""

    NO_PREDICTION = "clips_without_prediction"
    NO_GAZE = "clips_without_gaze"
    OTHER_SPLIT = "clips_of_other_splits"
    UNKNOWN_CLIP = "unknown_clips"


class FrameSkipReason(StrEnum):
    """The reason why a frame is missing from some or all scores. The values are keys of `counts` and `left_out`."""

    NO_PREDICTION = "frames_without_prediction"
    UNREADABLE_PREDICTION = "frames_unreadable"
    NOT_FINITE = "frames_not_finite"
    NO_GAZE = "frames_without_gaze"
    UNREADABLE_GAZE = "frames_with_unreadable_gaze"
    NO_FIXATIONS = "frames_without_fixations"
    SINGLE_SUBJECT = "frames_without_second_viewer"


class ScoreAccumulator:
    """The scored `frames` of one clip, in any order, and their values."""

    def __init__(self) -> None:
        self.frames, self._values = array("i"), array("f")
        self.skipped_frames: dict[FrameSkipReason, list[int]] = defaultdict(list)
        self.negative_map_count = 0
        self.zero_at_fixation_count = 0

    @property
    def values(self) -> np.ndarray:
        """A float32 view of shape (frames, keys), with the columns in the order of `FRAME_SCORE_KEYS`."""
        return np.frombuffer(self._values, np.float32).reshape(-1, len(FRAME_SCORE_KEYS))

    def add_frame(self, frame: int, values: np.ndarray) -> None:
        """Add the `values` (`SCORED_SUFFIXES`, metrics) of `frame`, in which NaN marks an undefined metric."""
        self.frames.append(frame)
        self._values.frombytes(values.astype(np.float32).tobytes())

    def update(self, other: ScoreAccumulator) -> None:
        """Add the scored frames, skipped frames and counts of `other`."""
        self.frames += other.frames
        self._values += other._values
        for reason, frames in other.skipped_frames.items():
            self.skipped_frames[reason] += frames
        self.negative_map_count += other.negative_map_count
        self.zero_at_fixation_count += other.zero_at_fixation_count
