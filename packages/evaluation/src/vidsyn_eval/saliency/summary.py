"""Aggregation of per-frame values into scores with intervals, breakdowns and protocols."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.dataset.clip import Clip
from vidsyn_eval.inputs.windows import format_frame_size
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.metrics.saliency import CAUSAL_HIT, EPSILON, JITTER_SEED, JITTER_SIGMA, METRIC_LABELS, METRICS
from vidsyn_eval.saliency.accumulator import (
    COMPARISONS,
    FRAME_SCORE_KEYS,
    MINUS_CENTER,
    ClipSkipReason,
    FrameSkipReason,
    ScoreAccumulator,
)
from vidsyn_eval.saliency.baselines import MAX_NEGATIVES, SplitBaselines
from vidsyn_eval.saliency.estimates import MeanEstimator
from vidsyn_eval.saliency.frame_scores import FrameScores, compute_times_to_collision
from vidsyn_eval.settings import SaliencySettings

# The protocol's texts are stored values: two scores are comparable only if these are equal.
_DEFINITIONS = {
    "kld": f"sum of Q ln(e + Q / (P + e)) over the densities of gaze Q and prediction P, with e = {EPSILON}",
    "cc": "Pearson's correlation of the two maps",
    "sim": "sum of the smaller of the two densities",
    "nss": "mean of the standardised prediction at the fixations",
    "auc_judd": "ROC area of fixations against unfixated pixels, with thresholds at the fixated values",
    "sauc": f"ROC area of fixations against up to {MAX_NEGATIVES:,} of the split's other clips; ties count half",
    "ig": f"bits a fixation above the centre bias; a density of 0 counts as {EPSILON}",
    CAUSAL_HIT: "percentage of the prediction's maximal pixels in a causal object's box, on frames with such a box",
}


@dataclass(frozen=True)
class SaliencyResults:
    """The per-frame values of one evaluation, and the inputs that it skipped."""

    clips: Sequence[Clip]
    """The clips that have both a prediction and gaze."""
    accumulators: Mapping[str, ScoreAccumulator]
    skipped_clips: Mapping[ClipSkipReason, list[str]]
    duplicate_frame_count: int
    baselines: SplitBaselines
    settings: SaliencySettings
    boxes_digest: str | None
    """The digest of the entire split's causal boxes, or None if the split has no boxes."""

    def list_skipped_inputs(self) -> dict[str, Any]:
        """Return the protocol's `left_out`: for each reason that occurred, the clip ids or each clip's frame ranges."""
        ranges: dict[FrameSkipReason, dict[str, str]] = {reason: {} for reason in FrameSkipReason}
        for clip in self.clips:
            for reason, frames in self.accumulators[clip.clip_id].skipped_frames.items():
                ranges[reason][clip.clip_id] = _format_ranges(frames)
        return {str(reason): items for reason, items in (*self.skipped_clips.items(), *ranges.items()) if items}

    def count_issues(self) -> dict[str, int]:
        """Return the protocol's `counts` of skipped and suspicious inputs."""
        accumulators = self.accumulators.values()
        counts = {reason.value: len(clip_ids) for reason, clip_ids in self.skipped_clips.items()}
        for reason in FrameSkipReason:
            counts[reason.value] = sum(len(accumulator.skipped_frames.get(reason, ())) for accumulator in accumulators)
        return counts | {
            "frames_repeated": self.duplicate_frame_count,
            "frames_with_negative_values": sum(accumulator.negative_map_count for accumulator in accumulators),
            "frames_fixated_at_zero": sum(accumulator.zero_at_fixation_count for accumulator in accumulators),
            "clips_with_assumed_fps": sum(
                clip.record.fps_assumed and clip.collision_frame is not None for clip in self.clips
            ),
        }


def collect_frame_scores(results: SaliencyResults, annotations: pa.Table) -> FrameScores | None:
    """Concatenate the values of all clips, or return None without any. `annotations` has a row for each clip."""
    clips = sorted(
        (clip for clip in results.clips if results.accumulators[clip.clip_id].frames), key=lambda clip: clip.clip_id
    )
    if not clips:
        return None
    accumulators = [results.accumulators[clip.clip_id] for clip in clips]
    clip_frames = [np.array(accumulator.frames, np.int32) for accumulator in accumulators]
    clip_indices = np.arange(len(clips)).repeat([len(frames) for frames in clip_frames])
    frames = np.concatenate(clip_frames)
    order = np.lexsort((frames, clip_indices))
    clip_values, values = [accumulator.values for accumulator in accumulators], {}
    for index, key in enumerate(FRAME_SCORE_KEYS):
        if not np.isnan(column := np.concatenate([rows[:, index] for rows in clip_values])).all():
            values[key] = column[order]
    times_s = np.concatenate(list(map(compute_times_to_collision, clips, clip_frames, strict=True)), dtype=np.float32)
    rows = pc.index_in(pa.array([clip.clip_id for clip in clips]), annotations["clip_id"])
    return FrameScores(annotations.take(rows), clip_indices, frames[order], times_s[order], values)


def compute_scores(
    frame_scores: FrameScores, protocols: Mapping[str, dict[str, Any]], fields: Sequence[str]
) -> dict[str, Score]:
    """Return the mean over frames for each key of `protocols` that is defined, broken down by each of `fields`."""
    estimator, columns, scores = MeanEstimator(frame_scores, fields), frame_scores.values, {}
    for metric in METRIC_LABELS:
        for suffix in COMPARISONS:
            key, values = metric + suffix, columns.get(metric + suffix)
            if suffix == MINUS_CENTER and {metric, f"{metric}_centre"} <= columns.keys():
                values = columns[metric].astype(np.float64) - columns[f"{metric}_centre"]
            if values is None or key not in protocols:
                continue
            if score := estimator.compute_score(values, metric, protocols[key], suffix == MINUS_CENTER):
                scores[key] = score
    return scores


def aggregate_scores(results: SaliencyResults, frame_scores: FrameScores, fields: Sequence[str]) -> dict[str, Score]:
    """Return the score of each metric and comparison, with the skipped inputs and the reasons for absent scores."""
    metrics = list(METRIC_LABELS) if results.boxes_digest else METRICS
    keys = {metric + suffix: (metric, suffix) for metric in metrics for suffix in COMPARISONS}
    protocols = {key: _build_protocol(*parts, results) for key, parts in keys.items()}
    scores = compute_scores(frame_scores, protocols, fields)
    absent = {key: _describe_absence(*parts, results) for key, parts in keys.items() if key not in scores}
    issue_counts, skipped_inputs = results.count_issues(), results.list_skipped_inputs()
    for metric in scores.keys() & metrics:
        scores[metric].protocol["counts"] |= issue_counts
        scores[metric].protocol.update({"left_out": skipped_inputs, "absent": absent})
    return scores


def _build_protocol(metric: str, suffix: str, results: SaliencyResults) -> dict[str, Any]:
    settings, dataset = results.settings, results.clips[0].dataset
    protocol: dict[str, Any] = {
        "definition": _DEFINITIONS[metric],
        "scored": COMPARISONS[suffix],
        "dataset_revision": dataset.metadata.revision,
        "split": settings.split,
        "size": format_frame_size(settings.size) if settings.size else "each clip's own",
        "resize": "bilinear, corners aligned",
        "log_density": bool(settings.log_density),
        "centre_bias": f"fitted on {results.baselines.fit_description}",
        "held_out": settings.held_out,
        "interval": "95%, jackknife over clips, of the mean over frames",
    }
    if metric == "auc_judd":
        protocol["jitter"] = f"Gaussian, sigma {JITTER_SIGMA}, seed {JITTER_SEED}" if settings.jitter else "none"
    if metric == CAUSAL_HIT:
        protocol["causal_boxes"] = results.boxes_digest
    if metric == CAUSAL_HIT and suffix != MINUS_CENTER:
        protocol["interval"] = "95%, Wilson, at the effective sample size from a jackknife over clips"
    return protocol


def _describe_absence(metric: str, suffix: str, results: SaliencyResults) -> str:
    """Return the reason why the score `metric + suffix` is undefined, as the protocol's `absent` stores it."""
    clips, baselines = results.clips, results.baselines
    is_single_subject = suffix in ("_single", "_single_centre", "_human")
    if is_single_subject and not any(clip.has_viewers for clip in clips):
        return "the dataset does not say which viewer looked where"
    if is_single_subject and not results.settings.held_out:
        return "--held-out is 0"
    if metric not in ("kld", "cc", "sim", CAUSAL_HIT) and not any(clip.has_fixations for clip in clips):
        return "the dataset has maps but no fixations"
    if (suffix or metric == "ig") and all(baselines.get_center_bias(clip.clip_id) is None for clip in clips):
        return "there is no other clip to fit the centre bias on"
    if metric == "sauc" and len(baselines.rows_by_clip) < 2:
        return "no other clip of the split has fixations"
    if metric == CAUSAL_HIT:
        return "no scored frame has a box of a causal object" + " and fixations of two viewers" * is_single_subject
    return "no scored frame has fixations of two viewers" if is_single_subject else "no scored frame has fixations"


def _format_ranges(frames: list[int]) -> str:
    """Format `frames` as inclusive ranges, such as "0-14, 16"."""
    sorted_frames = np.sort(frames)
    runs = np.split(sorted_frames, np.flatnonzero(np.diff(sorted_frames) > 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
