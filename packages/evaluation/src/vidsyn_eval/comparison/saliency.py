"""Scores and paired differences of several saliency runs, on the frames that all of them share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from drivegaze.dataset.schema import MAX_FRAMES
from drivegaze.utils.errors import InputError, format_count
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.metrics.saliency import METRIC_LABELS
from vidsyn_eval.saliency.estimates import MeanEstimator
from vidsyn_eval.saliency.frame_scores import FrameScores, resolve_breakdown_fields
from vidsyn_eval.saliency.saved_run import SaliencyScores
from vidsyn_eval.saliency.summary import compute_scores

_PAIRED_INTERVAL = "95%, jackknife over clips, of the mean difference over shared frames"
_RESULT_FIELDS = ("counts", "breakdowns", "left_out", "absent")
_FORMAT_FIELDS = ("log_density",)
"""Protocol fields that describe how a model's maps were stored, and may therefore differ between runs."""
_FIELD_DESCRIPTIONS = {
    "dataset_revision": "the dataset, or its revision (--gaze)",
    "split": "the split (--split)",
    "size": "the scored size (--size)",
    "held_out": "the number of held-out subjects (--held-out)",
    "jitter": "the noise in AUC-Judd (--jitter)",
    "centre_bias": "the center bias",
    "causal_boxes": "the digest of the causal objects' boxes",
}


def compare_saliency_runs(
    runs: Mapping[str, SaliencyScores], by: Sequence[str]
) -> tuple[dict[str, SaliencyScores], dict[str, dict[str, Score]], list[str]]:
    """Return the scores of `runs` on their shared frames, the differences from the first run, and notes."""
    _require_same_protocols(runs)
    shared_runs = _restrict_to_shared_frames(runs, by)
    (_, baseline), *other_runs = shared_runs.items()
    differences = {name: _compute_differences(run, baseline) for name, run in other_runs}
    return shared_runs, differences, _describe_shared_frames(runs, baseline)


def _restrict_to_shared_frames(runs: Mapping[str, SaliencyScores], by: Sequence[str]) -> dict[str, SaliencyScores]:
    """Return `runs` with their scores recomputed on the frames that all of them have, and broken down by `by`."""
    first = next(iter(runs.values())).frame_scores
    fields = resolve_breakdown_fields(by, first.clips)
    results = {}
    for (name, run), rows in zip(runs.items(), _find_shared_rows(runs), strict=True):
        frame_scores = run.frame_scores.select_rows(rows)
        protocols = {key: _get_method_fields(score) for key, score in run.items()}
        results[name] = SaliencyScores(name, compute_scores(frame_scores, protocols, fields), frame_scores)
    return results


def _compute_differences(run: SaliencyScores, baseline: SaliencyScores) -> dict[str, Score]:
    """Return each metric of `run` minus that of `baseline`. Both must have the same frames."""
    estimator = MeanEstimator(baseline.frame_scores, list(baseline["kld"].protocol["breakdowns"]))
    differences = {}
    for metric in (metric for metric in METRIC_LABELS if metric in run and metric in baseline):
        values = run.frame_scores.values[metric].astype(np.float64) - baseline.frame_scores.values[metric]
        protocol = _get_method_fields(run[metric], _FORMAT_FIELDS) | {"interval": _PAIRED_INTERVAL}
        if score := estimator.compute_score(values, metric, protocol, is_difference=True):
            differences[metric] = score
    return differences


def _describe_shared_frames(runs: Mapping[str, SaliencyScores], shared: SaliencyScores) -> list[str]:
    """Return sentences that state the frames of `shared`, and how many frames of each of `runs` are excluded."""
    kld, frame_count = shared["kld"], len(shared.frame_scores.frames)
    notes = [
        f"All runs are scored on the same {format_count(frame_count, 'frame')} of {format_count(kld.n, 'clip')} "
        f"(split: {kld.protocol['split']}; size: {kld.protocol['size']})."
    ]
    for name, run in runs.items():
        if (total := len(run.frame_scores.frames)) > frame_count:
            notes.append(
                f"For {name}: {total - frame_count:,} of {total:,} frames are excluded, because another run "
                "has no score for them."
            )
    return notes


def _get_method_fields(score: Score, excluded_fields: Sequence[str] = ()) -> dict[str, Any]:
    """Return the fields of the protocol that describe the method, apart from `excluded_fields`."""
    return {field: value for field, value in score.protocol.items() if field not in (*_RESULT_FIELDS, *excluded_fields)}


def _require_same_protocols(runs: Mapping[str, SaliencyScores]) -> None:
    lines = {}
    for key in dict.fromkeys(key for run in runs.values() for key in run):
        methods = {name: _get_method_fields(run[key], _FORMAT_FIELDS) for name, run in runs.items() if key in run}
        for field in dict.fromkeys(field for method in methods.values() for field in method):
            values = {name: str(method.get(field)) for name, method in methods.items()}
            if len(set(values.values())) > 1:
                details = ", ".join(f"{value} in {name}" for name, value in values.items())
                lines[field] = f"- {_FIELD_DESCRIPTIONS.get(field, field)} differs: {details}"
    if lines:
        raise InputError(
            "\n".join(["The runs cannot be compared, because their datasets or protocols differ:", *lines.values()])
            + "\nScore them again with the same options, against one copy of the dataset."
        )


def _find_shared_rows(runs: Mapping[str, SaliencyScores]) -> list[np.ndarray]:
    """Return, for each run, the indices in its `frame_scores` of the frames that all runs have."""
    clip_ids = sorted({clip_id for run in runs.values() for clip_id in run.frame_scores.clip_ids})
    index_by_id = {clip_id: index for index, clip_id in enumerate(clip_ids)}

    def compute_frame_ids(scores: FrameScores) -> np.ndarray:
        clip_indices = np.array([index_by_id[clip_id] for clip_id in scores.clip_ids], np.int64)
        return clip_indices[scores.clip_indices] * MAX_FRAMES + scores.frames

    frame_ids = [compute_frame_ids(run.frame_scores) for run in runs.values()]
    shared_ids = frame_ids[0]
    for ids in frame_ids[1:]:
        shared_ids = np.intersect1d(shared_ids, ids, assume_unique=True)
    if not len(shared_ids):
        counts = ", ".join(f"{len(ids):,} in {name}" for name, ids in zip(runs, frame_ids, strict=True))
        raise InputError(
            f"The runs cannot be compared, because no frame is scored in all of them (frames: {counts}). Check "
            "--first-number, --start and --step, or predict the same frames with every model."
        )
    return [ids.searchsorted(shared_ids) for ids in frame_ids]
