"""Scoring of an anticipation model's table of per-frame probabilities against a dataset's collision frames."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.formats.clip_ids import ClipIdResolver
from drivegaze.tables import iter_rows
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike, compute_digest
from vidsyn_eval.downstream.windows import labelled_windows, source_clip
from vidsyn_eval.inputs.splits import resolve_split
from vidsyn_eval.metrics.anticipation import ALARM_THRESHOLD, UNSCORED, anticipation_metrics
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.scorers.aggregation import WILSON_INTERVAL
from vidsyn_eval.settings import AUTO_SPLIT

logger = logging.getLogger(__name__)

COLUMNS = ("clip_id", "frame", "score")
_T_INTERVAL = "95%, jackknife over source clips"
_TTA_DEFINITION = f"seconds from the first score of {ALARM_THRESHOLD} or more to the collision, over accidents with one"
_PROTOCOL_TEXTS = {
    "ap": ("average precision of the clips' highest scores, up to the collision where there is one", WILSON_INTERVAL),
    "ap_chance": ("the same for independent random scores on these frames", None),
    "auc": ("area under the ROC curve of the clips' highest scores", WILSON_INTERVAL),
    "auc_chance": ("the same for independent random scores on these frames", None),
    "tta": (_TTA_DEFINITION, _T_INTERVAL),
    "tta_always": ("the same for a model that always raises the alarm", _T_INTERVAL),
    "recall": (f"share of the accidents that reach {ALARM_THRESHOLD} by their collision", WILSON_INTERVAL),
    "false_alarms": (f"share of the accident-free clips that reach {ALARM_THRESHOLD}", WILSON_INTERVAL),
}
"""The `definition` and `interval` of each metric's protocol. These are stored values."""


class _ScoredSegment(NamedTuple):
    """The scores of a clip or of one of its windows. `collision_frame` is an index into `scores`."""

    clip: Clip
    scores: np.ndarray
    collision_frame: int | None


@check_argument_types
def score_anticipation(
    scores: PathLike, dataset: PathLike, *, split: str | None = AUTO_SPLIT, window: int | None = None
) -> dict[str, Score]:
    """Compute an anticipation model's average precision, ROC area and time to accident, with their baselines.

    Args:
        scores: The path of a table with the columns clip_id, frame and score (see `data_specs/frame-scores.md`).
        dataset: The directory of the dataset whose `collision_frame` column labels the clips.
        split: The split to score, or "all" or None for all clips. The default is "test", or all clips of a dataset
            that has no splits.
        window: A length in frames. If specified, each clip's `labelled_windows` of that length are scored instead of
            the entire clip.

    Returns:
        The scores under the keys that `data_specs/scores.md` lists. An alarm is a score of at least 0.5.
    """
    if window is not None and window < 1:
        raise InputError(f"--window must be at least 1 frame, got {window}.")
    annotated = Dataset(dataset)
    split = resolve_split(annotated, split)
    clips, scores_by_clip = annotated.select(split), _read_scores(Path(scores), annotated)
    scored_clips = [clip for clip in clips if clip.clip_id in scores_by_clip]
    if not scored_clips:
        splits = format_truncated_list(sorted({annotated[clip_id].split or "none" for clip_id in scores_by_clip}))
        raise InputError(f"{scores} has no clip of the split '{split}', only of {splits}. Specify --split.")
    segments = [part for clip in scored_clips for part in _iter_segments(clip, scores_by_clip[clip.clip_id], window)]
    evaluated_ids = {segment.clip.clip_id for segment in segments}
    if skipped_ids := [clip.clip_id for clip in clips if clip.clip_id not in evaluated_ids]:
        logger.warning(f"Skipped clips without a score on an evaluated frame: {format_truncated_list(skipped_ids)}.")
    accident_count = sum(segment.collision_frame is not None for segment in segments)
    normal_count = len(segments) - accident_count
    _require_both_classes(scores, accident_count, normal_count, window)

    segment_clips, segment_scores, collision_frames = zip(*segments, strict=True)
    groups = [source_clip(clip) for clip in segment_clips]
    estimates = anticipation_metrics(segment_scores, collision_frames, [clip.fps for clip in segment_clips], groups)
    alarm_count = round(estimates["recall"].value * accident_count)
    sizes = {"tta": alarm_count, "tta_always": accident_count, "recall": accident_count, "false_alarms": normal_count}
    protocol = {
        "split": split,
        "window": window,
        "threshold": ALARM_THRESHOLD,
        "labels": compute_digest([(segment.clip.clip_id, segment.collision_frame) for segment in segments]),
        "counts": {
            "source_clips": len(set(groups)),
            "accidents": accident_count,
            "accident_free": normal_count,
            "synthetic": sum(bool(clip.record.get_column("synthetic")) for clip in segment_clips),
            "clips_left_out": len(skipped_ids),
            "clips_of_other_splits": len(scores_by_clip) - len(scored_clips),
            "clips_with_assumed_fps": sum(clip.record.fps_assumed for clip in clips if clip.clip_id in evaluated_ids),
        },
    }
    return {
        name: Score(*estimates[name], sizes.get(name, len(segments)), {"definition": text, "interval": ci} | protocol)
        for name, (text, ci) in _PROTOCOL_TEXTS.items()
        if name in estimates
    }


def _read_scores(path: Path, dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the scores (frames,) of each clip in the table, with `UNSCORED` for frames that have no row."""
    frame_counts = {clip.clip_id: clip.num_frames for clip in dataset}
    resolver, scores_by_clip = ClipIdResolver(frame_counts), dict[str, np.ndarray]()
    for row in iter_rows(path, COLUMNS):
        if (clip_id := resolver.resolve_row(row)) is None:
            examples = format_truncated_list(frame_counts, 3)
            raise row.make_error(
                f"{dataset.path} has no clip '{row.cells['clip_id']}'. Expected an id such as {examples}."
            )
        frame, score, frame_count = row.parse_index("frame"), row.parse_number("score"), frame_counts[clip_id]
        if frame is None or frame >= frame_count:
            raise row.make_error(
                f"frame must be from 0 to {frame_count - 1} for '{clip_id}', got '{row.cells['frame']}'."
            )
        if score is None or not 0 <= score <= 1:
            raise row.make_error(f"score must be from 0 to 1, not a logit or a percentage, got '{row.cells['score']}'.")
        if clip_id not in scores_by_clip:
            scores_by_clip[clip_id] = np.full(frame_count, UNSCORED)
        if (previous := scores_by_clip[clip_id][frame]) not in (UNSCORED, score):
            raise row.make_error(
                f"frame {frame} of '{clip_id}' already has the score {previous}. Keep one row per frame."
            )
        scores_by_clip[clip_id][frame] = score
    return scores_by_clip


def _iter_segments(clip: Clip, scores: np.ndarray, window: int | None) -> Iterator[_ScoredSegment]:
    """Yield the clip, or each of its windows, if it has a score. An accident's segment ends at the collision."""
    if window is not None:
        spans = [(frames[0], frames[-1], is_accident) for frames, is_accident in labelled_windows(clip, window)]
    elif clip.collision_frame is None:
        spans = [(0, clip.num_frames - 1, False)]
    else:
        spans = [(0, clip.collision_frame, True)]
    for first, last, is_accident in spans:
        if np.any((values := scores[first : last + 1]) != UNSCORED):
            yield _ScoredSegment(clip, values, last - first if is_accident else None)


def _require_both_classes(path: PathLike, accident_count: int, normal_count: int, window: int | None) -> None:
    if accident_count and normal_count:
        return
    if window is not None:
        hint = f"A window needs a score, and {window} frames that end at a collision_frame or before an abnormal_frame."
    elif accident_count:
        hint = "Specify --window 16 to use the frames before each abnormal_frame as accident-free."
    else:
        hint = "An accident is a clip with a collision_frame and a score at or before that frame."
    raise InputError(
        f"{path} has scores for {format_count(accident_count, 'accident')} and "
        f"{format_count(normal_count, 'accident-free clip')}, but AP and AUC need both classes. {hint}"
    )
