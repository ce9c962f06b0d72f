"""Aggregation of per-video values into a score with its confidence interval, overall and for each swap group.

Text in a score's protocol, here and in every scorer, is stored in saved runs and compared verbatim by `compare`.
Rewording it makes earlier saved runs incomparable.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from drivegaze.utils.errors import format_count, format_truncated_list
from vidsyn_eval.inputs.videos import Video
from vidsyn_eval.metrics import intervals
from vidsyn_eval.metrics.intervals import IntervalEstimate, Jackknife, Score

logger = logging.getLogger(__name__)

WILSON_INTERVAL = "95%, Wilson, at the effective size from a jackknife over source clips"
PAIRED_INTERVAL = "95%, jackknife of the paired difference over source clips"
DEFAULT_GROUP = "other"
"""The group of ungrouped videos if any video has a group, so that the group sizes sum to the score's `n`."""


class Observation(NamedTuple):
    """One video's contribution to a score, which is the sum of all totals divided by the sum of all weights."""

    video: Video
    total: float
    weight: float = 1
    partner_clip: str | None = None
    """A second source clip that the observation depends on, such as the clip that defines its chance level."""


class MetricResult(NamedTuple):
    """A metric's score, the jackknife behind its interval, and its value for each video by name."""

    score: Score
    jackknife: Jackknife
    by_video: dict[str, float]
    labels: Mapping[str, str] = {}
    """By video name, the class that the entity judge predicted, or the temporal consistency metric's "frozen" flag."""


_Observations = Sequence[Observation]


def filter_videos(videos: Sequence[Video], included_names: Container[str], metric: str, reason: str) -> list[Video]:
    """Return the videos in `included_names`, and warn that the others are excluded from `metric` for `reason`."""
    if paths := [video.window.path for video in videos if video.name not in included_names]:
        count = format_count(len(paths), "video")
        logger.warning(f"Excluded {count} from {metric}, with {reason}: {format_truncated_list(paths)}.")
    return [video for video in videos if video.name in included_names]


def aggregate_mean(
    observations: _Observations, protocol: dict[str, Any], bounds: tuple[float, float] = intervals.UNBOUNDED
) -> MetricResult:
    """Return the weighted mean, with Student's t interval clamped to `bounds`."""
    return _create_result(
        observations, [], protocol, lambda _, statistic: intervals.compute_t_interval(statistic, bounds)
    )


def aggregate_percentage(observations: _Observations, protocol: dict[str, Any]) -> MetricResult:
    """Return a percentage with Wilson's interval. Each total is 100 times the hits, and each weight counts trials."""

    def estimate_interval(subset: _Observations, statistic: Jackknife) -> IntervalEstimate:
        return intervals.compute_wilson_interval(statistic, sum(observation.weight for observation in subset))

    return _create_result(observations, [], protocol | {"interval": WILSON_INTERVAL}, estimate_interval)


def aggregate_difference(
    observations: _Observations, baseline: _Observations, protocol: dict[str, Any]
) -> MetricResult:
    """Return the percentage of `observations` minus that of `baseline` on the same videos, with a paired interval."""
    protocol = protocol | {"interval": PAIRED_INTERVAL}
    return _create_result(
        observations, baseline, protocol, lambda _, statistic: intervals.compute_difference_interval(statistic)
    )


def _create_result(
    observations: _Observations,
    baseline: _Observations,
    protocol: dict[str, Any],
    estimate_interval: Callable[[_Observations, Jackknife], IntervalEstimate],
) -> MetricResult:
    """Aggregate `observations`, subtracting `baseline` unless it is empty."""
    statistic = _compute_jackknife(observations, baseline)
    default_group = DEFAULT_GROUP if any(observation.video.metadata.group for observation in observations) else None
    groups, baseline_groups = (
        _group_observations(side, lambda video: video.metadata.group or default_group)
        for side in (observations, baseline)
    )
    breakdown = {
        group: estimate_interval(subset, _compute_jackknife(subset, baseline_groups[group]))._asdict()
        | {"n": len({observation.video.name for observation in subset})}
        for group, subset in sorted(groups.items())
    }
    values, baseline_values = _average_by_video(observations), _average_by_video(baseline)
    protocol = protocol | ({"breakdowns": {"group": breakdown}} if breakdown else {})
    by_video = {name: value - baseline_values.get(name, 0) for name, value in values.items()}
    return MetricResult(Score(*estimate_interval(observations, statistic), len(values), protocol), statistic, by_video)


def _compute_jackknife(observations: _Observations, baseline: _Observations) -> Jackknife:
    videos, totals, weights, partner_clips = zip(*observations, strict=True)
    clips = [video.source_key for video in videos]
    statistic = intervals.jackknife_ratio(totals, weights, clips, partner_clips if partner_clips[0] else None)
    return statistic - _compute_jackknife(baseline, []) if baseline else statistic


def _group_observations(
    observations: _Observations, key: Callable[[Video], str | None]
) -> dict[str, list[Observation]]:
    groups = defaultdict(list)
    for observation in observations:
        if name := key(observation.video):
            groups[name].append(observation)
    return groups


def _average_by_video(observations: _Observations) -> dict[str, float]:
    return {
        name: float(sum(item.total for item in subset) / sum(item.weight for item in subset))
        for name, subset in _group_observations(observations, lambda video: video.name).items()
    }
