"""Scores and their 95% confidence intervals, estimated by the jackknife over source clips.

The frames of a video, and the videos made from one clip, are not independent, so the jackknife omits them together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from drivegaze.utils.files import compute_digest

QUANTILE = 0.975
MAX_FOLDS = 32
UNBOUNDED = (-np.inf, np.inf)


class IntervalEstimate(NamedTuple):
    """A value and the bounds of its 95% interval, which are None if there are too few source clips."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Score:
    """The result of one metric.

    Attributes:
        value: The metric's value, in the unit that `data_specs/scores.md` lists.
        low: The lower bound of the 95% interval, or None if there are too few source clips to estimate the variance.
        high: The upper bound of the interval, or None in the same case.
        n: The number of scored videos, clips or windows.
        protocol: The method and settings that produced the value, and the `counts` of this run.
    """

    value: float
    low: float | None
    high: float | None
    n: int
    protocol: dict[str, Any]


@dataclass(frozen=True)
class Jackknife:
    """A statistic and its leave-one-out replicates. Subtracting two of them yields their paired difference.

    The field names are keys of saved runs.
    """

    value: float
    left_out: dict[str, float]
    """The statistic without each source clip. It is empty if too few clips would remain."""
    clips: int
    """The number of independent clips, which determines the degrees of freedom."""

    def __sub__(self, other: Jackknife) -> Jackknife:
        names = sorted(self.left_out | other.left_out) if self.left_out and other.left_out else []
        # Omitting a clip that a statistic does not use leaves its value unchanged.
        values = {name: self.left_out.get(name, self.value) - other.left_out.get(name, other.value) for name in names}
        return Jackknife(self.value - other.value, values, min(self.clips, other.clips))

    @property
    def variance(self) -> float:
        """The jackknife estimate of the variance, or 0 without replicates."""
        return float((len(self.left_out) - 1) * np.var(list(self.left_out.values()))) if self.left_out else 0.0


def jackknife_ratio(
    totals: ArrayLike, counts: ArrayLike, sources: Sequence[str], partners: Sequence[str] | None = None
) -> Jackknife:
    """Jackknife sum(totals) / sum(counts) over clips. `sources` lists the source clip of each entry.

    `partners` lists a second clip for each entry. The entry is then omitted with either of its clips.
    """
    names, indices = np.unique([*sources, *(partners or [])], return_inverse=True)
    clip_totals, clip_counts = (np.bincount(indices, np.resize(values, len(indices))) for values in (totals, counts))
    total, count = np.asarray(totals).sum(), np.asarray(counts).sum()
    return jackknife_clip_sums(total, count, names.tolist(), clip_totals, clip_counts, len(set(sources)))


def jackknife_clip_sums(
    total: float, count: float, names: Sequence[str], clip_totals: np.ndarray, clip_counts: np.ndarray, clip_count: int
) -> Jackknife:
    """Jackknife `total` / `count`, where omitting the clip `names[i]` removes `clip_totals[i]` and `clip_counts[i]`."""
    if (count - clip_counts).min() < 1e-9:
        return Jackknife(float(total / count), {}, clip_count)
    replicates = (total - clip_totals) / (count - clip_counts)
    return Jackknife(float(total / count), dict(zip(names, replicates.tolist(), strict=True)), clip_count)


def jackknife_distance(
    metric: Callable[[np.ndarray, np.ndarray], float],
    features: tuple[np.ndarray, np.ndarray],
    sources: tuple[Sequence[str], Sequence[str]],
) -> Jackknife:
    """Jackknife the distance `metric` between two sets of `features` (videos, hidden_size), without bias correction.

    A clip that is in both sets is omitted from both. Clips are grouped into up to `MAX_FOLDS` folds to limit the cost.
    """
    first, second = map(set, sources)
    clip_ids = sorted(first - second) + sorted(first & second) + sorted(second - first)
    fold_by_clip = {source: index % MAX_FOLDS for index, source in enumerate(clip_ids)}
    folds = [np.array([fold_by_clip[source] for source in side]) for side in sources]
    has_enough_videos = all(len(side) - np.bincount(side).max() >= 2 for side in folds)
    replicates = {
        compute_digest(clip_ids[fold::MAX_FOLDS]): metric(features[0][folds[0] != fold], features[1][folds[1] != fold])
        for fold in range(min(len(clip_ids), MAX_FOLDS) if has_enough_videos else 0)
    }
    return Jackknife(metric(*features), replicates, min(len(first), len(second), MAX_FOLDS))


def compute_t_interval(statistic: Jackknife, bounds: tuple[float, float] = UNBOUNDED) -> IntervalEstimate:
    """Return Student's t interval of `statistic`, clipped to `bounds`."""
    value = statistic.value
    if not statistic.left_out or statistic.clips < 2:
        return IntervalEstimate(value)
    half_width = stdtrit(statistic.clips - 1, QUANTILE) * np.sqrt(statistic.variance)
    return IntervalEstimate(value, float(max(value - half_width, bounds[0])), float(min(value + half_width, bounds[1])))


def compute_wilson_interval(percentage: Jackknife, sample_count: float) -> IntervalEstimate:
    """Return the Wilson interval of `percentage` at its effective sample size, which is at most `sample_count`."""
    p, variance = min(percentage.value / 100, 1), percentage.variance / 100**2
    if variance > 1e-15:
        n, z = min(p * (1 - p) / variance, sample_count), stdtrit(percentage.clips - 1, QUANTILE)
    else:
        # With equal values for all clips, the correlation of their frames is unknown, so a clip counts as one sample.
        n, z = percentage.clips, ndtri(QUANTILE)
    center = (p + z**2 / (2 * n)) / (1 + z**2 / n)
    half_width = z * np.sqrt(p * (1 - p) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    low, high = np.clip(center - half_width, 0, p), np.clip(center + half_width, p, 1)
    return IntervalEstimate(100 * p, 100 * float(low), 100 * float(high))


def compute_difference_interval(difference: Jackknife) -> IntervalEstimate:
    """Return the interval of a `difference` of percentages, in percentage points.

    If all clips have the same value, the variance is 0. The interval then assumes that a fraction of unobserved clips
    has the value -100 or 100. That fraction is the upper bound of the Wilson interval for 0 of `difference.clips`.
    """
    if difference.variance > 1e-11:
        return compute_t_interval(difference, (-100, 100))
    value, fraction = difference.value, float(ndtri(QUANTILE) ** 2 / (difference.clips + ndtri(QUANTILE) ** 2))
    return IntervalEstimate(value, value - fraction * (value + 100), value + fraction * (100 - value))
