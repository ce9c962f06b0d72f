"""The numbers in each section of the quality report."""

from dataclasses import dataclass, field

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.report.object_analysis import ObjectSummary
from drivegaze.report.quality import QualitySummary, TrialTable
from drivegaze.report.sample_statistics import COLLISION_BIN_EDGES_S, COLLISION_MEASURES, GRID_SIZE, SampleStatistics
from drivegaze.report.statistics import MeanEstimate, compute_mean, estimate_mean

REFERENCE_PERIOD_S, PRE_COLLISION_PERIOD_S = (-3.0, -1.0), (-1.0, 0.0)


@dataclass(frozen=True)
class Agreement:
    """Means over clips of the `observed` leave-one-out NSS, its chance level (`baseline`), and their difference."""

    observed: MeanEstimate
    baseline: MeanEstimate
    gain: MeanEstimate


@dataclass(frozen=True)
class CenterBias:
    """The spatial distribution of all gaze points. `mean_xy` and `std_xy` are fractions of the frame size."""

    central_fraction: float
    """The fraction of the points in the central quarter of the frame's area."""
    mean_xy: tuple[float, float]
    std_xy: tuple[float, float]
    center_distance_px: MeanEstimate
    """The distance from the center in each time bin after the start of the clip."""


@dataclass(frozen=True)
class CollisionEffect:
    """A measure's `curve` around the collision, and its means in two periods, over the clips that cover both."""

    curve: MeanEstimate
    reference: MeanEstimate
    pre_collision: MeanEstimate
    difference: MeanEstimate


@dataclass(frozen=True)
class QualityReport:
    """The numbers that the report shows. A section that the data cannot support is None or empty."""

    trials: TrialTable
    overall: QualitySummary
    subjects: dict[str, QualitySummary]
    clips: dict[str, QualitySummary]
    """The quality of every clip by id, including clips whose trials are all excluded."""
    agreement: Agreement | None
    center_bias: CenterBias | None
    collision: dict[str, CollisionEffect]
    """The effect on each of `COLLISION_MEASURES` that has data."""
    objects: list[ObjectSummary] = field(default_factory=list)
    """The gaze on objects, if the dataset has boxes."""


def analyze_quality(trials: TrialTable, clips: list[Clip], statistics: SampleStatistics) -> QualityReport:
    """Aggregate the included `trials` and the sample `statistics` by clip, by subject and over the dataset."""
    included = trials.included_rows
    rows_by_clip = {clip.clip_id: included[:0] for clip in clips} | trials.group_rows(included, "clip_id")
    by_clip = {clip_id: trials.summarize_rows(rows) for clip_id, rows in rows_by_clip.items()}
    observed, baseline = np.array([(quality.agreement, quality.baseline_nss) for quality in by_clip.values()]).T
    agreement = Agreement(*map(estimate_mean, (observed, baseline, observed - baseline)))
    center_distances_px = np.array([clip.center_distances for clip in statistics.clips]) * trials.width_px
    return QualityReport(
        trials,
        trials.summarize_rows(included),
        {subject: trials.summarize_rows(rows) for subject, rows in trials.group_rows(included, "subject").items()},
        by_clip,
        agreement if agreement.observed.count else None,
        compute_center_bias(statistics.density, center_distances_px) if statistics.density.any() else None,
        _compute_collision_effects(statistics, trials.width_px) if statistics.clips else {},
    )


def compute_center_bias(density: np.ndarray, center_distances_px: np.ndarray) -> CenterBias:
    """Summarize a (GRID_SIZE, GRID_SIZE) `density` of any scale, and `center_distances_px` of shape (clips, bins)."""
    fractions, cell_centers = density / density.sum(), (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
    marginals = np.array([fractions.sum(axis=0), fractions.sum(axis=1)])
    means = marginals @ cell_centers
    deviations = np.sqrt((marginals * (cell_centers - means[:, None]) ** 2).sum(axis=1))
    center = slice(GRID_SIZE // 4, 3 * GRID_SIZE // 4)
    distance_px = estimate_mean(center_distances_px)
    return CenterBias(fractions[center, center].sum(), tuple(means), tuple(deviations), distance_px)


def _compute_collision_effects(statistics: SampleStatistics, width_px: int) -> dict[str, CollisionEffect]:
    stacked_curves = np.stack([clip.collision_curves for clip in statistics.clips], 1)
    curves = dict(zip(COLLISION_MEASURES, stacked_curves, strict=True))
    curves["dispersion"] *= width_px
    curves["saccades"] *= 100 if (curves["saccades"] > 0).any() else np.nan  # all zero if saccades are not labeled
    return {
        measure: compute_collision_effect(values) for measure, values in curves.items() if not np.isnan(values).all()
    }


def compute_collision_effect(values: np.ndarray) -> CollisionEffect:
    """Summarize a measure's `values`, with shape (clips, bins), in the bins of `COLLISION_BIN_EDGES_S`."""
    bin_centers_s = (COLLISION_BIN_EDGES_S[:-1] + COLLISION_BIN_EDGES_S[1:]) / 2
    periods_s = REFERENCE_PERIOD_S, PRE_COLLISION_PERIOD_S
    period_masks = [(bin_centers_s > start_s) & (bin_centers_s < end_s) for start_s, end_s in periods_s]
    means = np.array([compute_mean(values[:, mask], axis=1) for mask in period_masks])
    reference, pre_collision = means[:, ~np.isnan(means).any(axis=0)]
    return CollisionEffect(*map(estimate_mean, (values, reference, pre_collision, pre_collision - reference)))
