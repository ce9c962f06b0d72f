"""Accident anticipation metrics: average precision (AP), area under the ROC curve (AUC) and time to accident (TTA)."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from vidsyn_eval.metrics import intervals
from vidsyn_eval.metrics.intervals import IntervalEstimate, Jackknife

ALARM_THRESHOLD = 0.5
UNSCORED = -np.inf
"""Marks a frame without a score. NaN is rejected instead, because it is the output of a diverged model."""
_RANDOM_TRIAL_COUNT = 200

_RankingMetric = Callable[[np.ndarray, np.ndarray], float]
"""A function of the counts of positive and of negative clips at each distinct score, in descending order."""


@check_argument_types
def anticipation_metrics(
    scores: Sequence[ArrayLike] | np.ndarray,
    collision_frames: Sequence[int | None],
    fps: float | Sequence[float] | np.ndarray,
    groups: Sequence[str] | None = None,
) -> dict[str, IntervalEstimate]:
    """Compute AP, AUC and TTA, with their baselines, from per-frame accident probabilities.

    Args:
        scores: For each clip, the probabilities (frames,) from 0 to 1, with -inf for a frame without a score.
        collision_frames: For each clip, the index of the collision frame, or None if the clip is accident-free.
        fps: The frame rate in frames per second, as one value or one value per clip.
        groups: For each clip, the name of its group of dependent clips, such as a source clip and the accident
            generated from it. The jackknife omits a group's clips together. By default, each clip is its own group.

    Returns:
        The `value`, and the `low` and `high` bounds of the 95% interval, under the keys `ap`, `auc`, `tta`,
        `recall` and `false_alarms`, and the baselines `ap_chance`, `auc_chance` and `tta_always`. An alarm is a score
        of at least 0.5. `tta` is absent if no accident raises an alarm.
    """
    groups = [str(index) for index in range(len(scores))] if groups is None else groups
    if not len(scores) == len(collision_frames) == len(groups) or np.shape(fps) not in ((), (len(scores),)):
        raise InputError(
            f"`collision_frames`, `groups` and `fps` (unless scalar) must have the length of `scores`, {len(scores)}, "
            f"got {len(collision_frames)}, {len(groups)} and {np.size(fps)}."
        )
    frame_rates = np.broadcast_to(np.asarray(fps, float), len(scores))
    if len(invalid_rates := frame_rates[~(np.isfinite(frame_rates) & (frame_rates > 0))]):
        raise InputError(f"`fps` must be finite and > 0, got {invalid_rates[0]:g}.")
    is_accident = np.array([frame is not None for frame in collision_frames], bool)
    if is_accident.all() or not is_accident.any():
        raise InputError(
            "AP and AUC need clips both with and without a collision, but `collision_frames` has "
            f"{'no' if is_accident.any() else 'only'} None entries."
        )
    clip_scores = list(map(_trim_scores, range(len(scores)), scores, collision_frames, strict=True))
    max_scores, group_names = np.array([values.max() for values in clip_scores]), np.array(groups, str)
    has_alarm = max_scores >= ALARM_THRESHOLD

    def jackknife_mean(values: np.ndarray, mask: np.ndarray) -> Jackknife:
        return intervals.jackknife_ratio(values[mask], np.ones(mask.sum()), group_names[mask].tolist())

    def estimate_lead_time(threshold: float, mask: np.ndarray) -> IntervalEstimate:
        """Estimate the mean time in seconds from the first score of at least `threshold` to the collision."""
        alarm_frames = [np.argmax(values >= threshold) for values in clip_scores]
        lead_times_s = (np.array([frame or 0 for frame in collision_frames]) - alarm_frames) / frame_rates
        return intervals.compute_t_interval(jackknife_mean(lead_times_s, mask), (0, np.inf))

    estimates = {}
    baselines = _compute_random_baselines(np.array([(values >= 0).sum() for values in clip_scores]), is_accident)
    for name, metric in ("ap", _compute_average_precision), ("auc", _compute_roc_area):
        statistic = _jackknife_ranking_metric(metric, max_scores, is_accident, group_names)
        estimates[name] = _estimate_proportion(statistic, is_accident.sum() * (~is_accident).sum())
        estimates[f"{name}_chance"] = IntervalEstimate(baselines[name])
    if (is_accident & has_alarm).any():
        estimates["tta"] = estimate_lead_time(ALARM_THRESHOLD, is_accident & has_alarm)
    estimates["tta_always"] = estimate_lead_time(0, is_accident)
    for name, mask in ("recall", is_accident), ("false_alarms", ~is_accident):
        estimates[name] = _estimate_proportion(jackknife_mean(has_alarm.astype(float), mask), mask.sum())
    return estimates


def _trim_scores(index: int, scores: ArrayLike, collision_frame: int | None) -> np.ndarray:
    """Validate the `scores` of the clip at `index`, and return those up to and including `collision_frame`."""
    values = np.asarray(scores, float)
    if values.ndim != 1:
        raise InputError(f"`scores[{index}]` must have the shape (frames,), got {values.shape}.")
    if len(invalid := values[~((values == UNSCORED) | ((values >= 0) & (values <= 1)))]):
        raise InputError(f"`scores[{index}]` must be from 0 to 1, or -inf for an unscored frame, got {invalid[0]:g}.")
    if collision_frame is not None:
        if not (0 <= collision_frame < len(values) and collision_frame == int(collision_frame)):
            raise InputError(
                f"`collision_frames[{index}]` must be an integer from 0 to {len(values) - 1}, got {collision_frame}."
            )
        values = values[: int(collision_frame) + 1]
    if not np.any(values >= 0):
        raise InputError(f"`scores[{index}]` has no score{'' if collision_frame is None else ' up to the collision'}.")
    return values


def _compute_average_precision(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return AP without interpolation, which would overestimate it."""
    precision = positives.cumsum() / np.maximum((positives + negatives).cumsum(), 1)
    return float(positives @ precision / positives.sum())


def _compute_roc_area(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return AUC, where a tie counts as one half."""
    return float(negatives @ (positives.cumsum() - positives / 2) / (positives.sum() * negatives.sum()))


def _jackknife_ranking_metric(
    metric: _RankingMetric, max_scores: np.ndarray, is_accident: np.ndarray, groups: np.ndarray
) -> Jackknife:
    thresholds, ranks = np.unique(-max_scores, return_inverse=True)
    names, group_indices = np.unique(groups, return_inverse=True)

    def compute_without(index: int) -> float | None:
        """Return `metric` without the group at `index`, or None if a class is then empty. -1 omits no group."""
        masks = is_accident & (group_indices != index), ~is_accident & (group_indices != index)
        counts = [np.bincount(ranks, mask, len(thresholds)) for mask in masks]
        return metric(*counts) if all(map(np.any, counts)) else None

    replicates = {name: value for i, name in enumerate(names.tolist()) if (value := compute_without(i)) is not None}
    return Jackknife(compute_without(-1) or 0.0, replicates if len(replicates) == len(names) else {}, len(names))


def _compute_random_baselines(frame_counts: np.ndarray, is_accident: np.ndarray) -> dict[str, float]:
    """Return the expected AP and AUC of independent random scores on clips with `frame_counts` scored frames."""
    # The maximum of m random scores exceeds the maximum of n with probability m / (m + n).
    m, m_counts = np.unique(frame_counts[is_accident], return_counts=True)
    n, n_counts = np.unique(frame_counts[~is_accident], return_counts=True)
    auc = m_counts @ (m[:, None] / (m[:, None] + n)) @ n_counts / (m_counts.sum() * n_counts.sum())
    # The maximum of m uniform variates is distributed as U^(1/m). Sorting removes the effect of the clips' order.
    order, rng = np.lexsort((frame_counts, is_accident)), np.random.default_rng(0)
    trials = (rng.random(len(order)) ** (1 / frame_counts[order]) for _ in range(_RANDOM_TRIAL_COUNT))
    ranked_labels = (is_accident[order][np.argsort(-max_scores)].astype(float) for max_scores in trials)
    ap = np.mean([_compute_average_precision(labels, 1 - labels) for labels in ranked_labels])
    return {"ap": float(ap), "auc": float(auc)}


def _estimate_proportion(statistic: Jackknife, sample_size: float) -> IntervalEstimate:
    """Return a Wilson interval, because a t interval has zero width if a few clips are all ranked correctly."""
    if not statistic.left_out:
        return IntervalEstimate(statistic.value)
    replicates = {name: 100 * value for name, value in statistic.left_out.items()}
    _, low, high = intervals.compute_wilson_interval(
        Jackknife(100 * statistic.value, replicates, statistic.clips), sample_size
    )
    assert low is not None and high is not None
    return IntervalEstimate(statistic.value, min(low / 100, statistic.value), max(high / 100, statistic.value))
