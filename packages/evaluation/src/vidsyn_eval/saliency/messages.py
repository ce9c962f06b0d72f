"""Warnings about the inputs that a saliency evaluation skipped, and about the scores that it could not compute."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from drivegaze.utils.errors import format_truncated_list
from vidsyn_eval.metrics.saliency import METRIC_LABELS

_COUNT_LABELS = {
    "clips_without_prediction": "Skipped clips without a prediction",
    "clips_without_gaze": "Skipped clips without gaze in the dataset",
    "clips_of_other_splits": "Skipped predicted clips of other splits",
    "unknown_clips": "Skipped predictions that do not match exactly one clip of the dataset",
    "frames_without_prediction": "Skipped frames without a prediction",
    "frames_unreadable": "Skipped frames with an unreadable prediction",
    "frames_not_finite": "Skipped frames whose prediction contains NaN or infinity",
    "frames_without_gaze": "Skipped frames without gaze",
    "frames_with_unreadable_gaze": "Skipped frames with an unreadable gaze map",
    "frames_without_fixations": "Frames without fixations, which count only in KLD, CC and SIM",
    "frames_without_second_viewer": "Frames with only one subject's fixations, which have no human ceiling",
    "frames_repeated": "Duplicate frames, for which the first map is scored",
    "frames_with_negative_values": "Maps with negative values, whose minimum was subtracted",
    "frames_fixated_at_zero": "Maps that are 0 at a fixation, which KLD and IG penalize heavily",
    "clips_with_assumed_fps": "Clips whose time to collision depends on an assumed frame rate",
}
# KLD is defined wherever any metric is, so its keys indicate whether an entire comparison is absent.
_SCORE_LABELS = METRIC_LABELS | {"kld_centre": "center bias", "kld_human": "human ceiling"}


def format_warnings(
    counts: Mapping[str, int], skipped_inputs: Mapping[str, Any], absent: Mapping[str, str]
) -> list[str]:
    """Return a warning for each nonzero entry of `counts`, and for each distinct reason in `absent` (by score key)."""
    messages = []
    for key, label in _COUNT_LABELS.items():
        items = skipped_inputs.get(key, ())
        if isinstance(items, Mapping):
            items = [f"{clip_id} ({format_truncated_list(ranges.split(', '), 3)})" for clip_id, ranges in items.items()]
        if count := counts.get(key):
            messages.append(f"{label}: {count:,}{f'; {format_truncated_list(items, 3)}' if items else ''}.")
    labels_by_reason = defaultdict(list)
    for key, label in _SCORE_LABELS.items():
        if key in absent:
            labels_by_reason[absent[key]].append(label)
    return messages + [f"Cannot compute {', '.join(labels)}: {reason}." for reason, labels in labels_by_reason.items()]
