"""Confidence intervals: agreement with scipy, and coverage of the true value. `pytest -s` prints the coverage."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from vidsyn_eval.metrics import intervals
from vidsyn_eval.metrics.frechet import compute_frechet_distance
from vidsyn_eval.metrics.kernel_distance import compute_kernel_distance

CLIP_INDICES = np.repeat(np.arange(20), np.arange(20) % 4 + 1)
"""The source clip of each of 50 videos."""


def make_clip_ids(indices):
    return [f"clip{index}" for index in indices]


def jackknife_mean(values, clips=CLIP_INDICES, frame_count=1):
    return intervals.jackknife_ratio(values, np.full(len(clips), frame_count), make_clip_ids(clips))


def estimate_mean(values, clips=CLIP_INDICES):
    return intervals.compute_t_interval(jackknife_mean(values, clips))


def estimate_percentage(hits, frame_counts, clips):
    statistic = intervals.jackknife_ratio(100 * np.array(hits), frame_counts, make_clip_ids(clips))
    return intervals.compute_wilson_interval(statistic, np.sum(frame_counts))


def measure_coverage(label, estimates, true_value):
    coverage = np.mean([low <= true_value <= high for _, low, high in estimates])
    print(f"\n{label}: {coverage:.1%} of {len(estimates)}")
    return coverage


def test_intervals_of_independent_videos_match_one_sample_and_paired_t_tests():
    first, second = np.random.default_rng(0).normal(size=(2, 7))
    expected = first.mean(), *scipy.stats.ttest_1samp(first, 0).confidence_interval()
    assert estimate_mean(first, range(7)) == pytest.approx(expected)
    paired = intervals.compute_t_interval(jackknife_mean(first, range(7)) - jackknife_mean(second, range(7)))
    assert paired[1:] == pytest.approx(scipy.stats.ttest_rel(first, second).confidence_interval())


def test_more_videos_of_the_same_clips_do_not_narrow_the_interval():
    values, clips = [1.0, 4.0, 2.0], [0, 1, 2]
    assert estimate_mean(values * 9, clips * 9) == pytest.approx(estimate_mean(values, clips))
    assert estimate_mean(values, [0, 0, 0]) == (pytest.approx(7 / 3), None, None)


@pytest.mark.parametrize("hits", [0, 16])
def test_zero_variance_uses_wilson_interval_for_the_clip_count(hits):
    low, high = scipy.stats.binomtest(5 * hits // 16, 5).proportion_ci(method="wilson")
    assert estimate_percentage([hits] * 5, [16] * 5, range(5)) == pytest.approx(100 * np.array([hits / 16, low, high]))
    statistic, half_width = jackknife_mean([100 * hits] * 5, range(5), 16), 100 * (high - low)
    assert intervals.compute_difference_interval(statistic - statistic) == pytest.approx((0, -half_width, half_width))


@given(st.lists(st.tuples(st.integers(0, 16), st.integers(1, 16), st.integers(0, 4)), min_size=1, max_size=10))
def test_wilson_interval_contains_the_percentage(videos):
    hits, frame_counts, clips = np.array(videos).T
    hits = np.minimum(hits, frame_counts)
    value, low, high = estimate_percentage(hits, frame_counts, clips)
    assert value == pytest.approx(100 * hits.sum() / frame_counts.sum())
    assert 0 <= low <= value <= high <= 100
    assert low < high


def test_means_percentages_and_paired_differences_have_nominal_coverage():
    rng, frame_counts = np.random.default_rng(0), np.full(len(CLIP_INDICES), 16)
    clip_effects = rng.normal(size=(1000, 20))[:, CLIP_INDICES]
    first, second = (
        clip_effects + rng.normal(gain, 0.3, (1000, 20))[:, CLIP_INDICES] + rng.normal(0, 0.5, clip_effects.shape)
        for gain in (0, 1)
    )
    assert 0.93 < measure_coverage("mean", list(map(estimate_mean, first)), 0) < 0.97
    paired = [
        intervals.compute_t_interval(jackknife_mean(b) - jackknife_mean(a)) for a, b in zip(first, second, strict=True)
    ]
    assert 0.93 < measure_coverage("difference of means", paired, 1) < 0.97
    hit_rates = rng.beta(0.6, 0.4, (1000, 20))[:, CLIP_INDICES]
    first = rng.binomial(16, hit_rates)
    second = rng.binomial(16, hit_rates * rng.beta(4, 1, (1000, 20))[:, CLIP_INDICES])
    percentages = [estimate_percentage(hits, frame_counts, CLIP_INDICES) for hits in first]
    assert 0.93 < measure_coverage("Afd", percentages, 60) < 0.98
    differences = [
        intervals.compute_difference_interval(
            jackknife_mean(100 * b, frame_count=16) - jackknife_mean(100 * a, frame_count=16)
        )
        for a, b in zip(first, second, strict=True)
    ]
    assert 0.91 < measure_coverage("difference of Afd", differences, -12) < 0.97


def test_afd_baseline_and_gain_have_nominal_coverage_when_gaze_is_reused():
    """The hit probability is a factor for the boxes' clip, times one for the gaze's clip if that is another clip."""
    rng, baselines, gains = np.random.default_rng(0), [], []
    box_clips, gaze_clips = np.nonzero(~np.eye(20, dtype=bool))
    for box_factors, gaze_factors in rng.random((500, 2, 20)):
        hits = rng.binomial(16, box_factors[box_clips] * gaze_factors[gaze_clips]) / 19
        frame_counts = np.full(len(box_clips), 16 / 19)
        baseline = intervals.jackknife_ratio(
            100 * hits, frame_counts, make_clip_ids(box_clips), make_clip_ids(gaze_clips)
        )
        baselines.append(intervals.compute_wilson_interval(baseline, 20 * 16))
        afd = jackknife_mean(100 * rng.binomial(16, box_factors), range(20), 16)
        gains.append(intervals.compute_difference_interval(afd - baseline))
    assert 0.93 < measure_coverage("chance", baselines, 25) < 0.98
    assert 0.92 < measure_coverage("Afd above chance", gains, 25) < 0.98


def simulate_runs(rng, shifts):
    """Return, for each mean shift, the (features, sources) of 80 edits and their 40 real clips, as 6D unit normals."""
    clips, real_features = np.arange(80) // 2, rng.normal(size=(40, 6))
    runs = [0.6 * real_features[clips] + 0.8 * rng.normal(size=(80, 6)) + shift for shift in shifts]
    return [((features, real_features), (make_clip_ids(clips), make_clip_ids(range(40)))) for features in runs]


def compute_true_kvd(shift):
    """Return the exact KVD of `simulate_runs`, from moments: with t = x.y / 6, the kernel is 1 + 3t + 3t^2 + t^3."""
    square = 6 * shift**2
    return 3 * square / 6 + 3 * square**2 / 6**2 + (square**3 + 3 * (6 + 2) * square + 6 * square**2) / 6**3


def test_kernel_distance_and_its_difference_are_unbiased_with_nominal_coverage():
    rng = np.random.default_rng(0)
    trials = [[compute_kernel_distance(*run) for run in simulate_runs(rng, (0, 0.5, 0.7))] for _ in range(400)]
    true_difference = compute_true_kvd(0.7) - compute_true_kvd(0.5)
    for label, statistics, true_value, min_coverage, max_coverage in [
        ("KVD of equal distributions", [a for a, _, _ in trials], 0, 0.93, 1),
        ("KVD", [b for _, b, _ in trials], compute_true_kvd(0.5), 0.92, 0.98),
        ("difference of KVD", [c - b for _, b, c in trials], true_difference, 0.92, 0.98),
    ]:
        values = [statistic.value for statistic in statistics]
        assert np.mean(values) == pytest.approx(true_value, abs=3 * scipy.stats.sem(values))
        coverage = measure_coverage(label, list(map(intervals.compute_t_interval, statistics)), true_value)
        assert min_coverage <= coverage <= max_coverage


def test_frechet_interval_covers_the_expected_value_at_its_sample_size():
    rng = np.random.default_rng(0)
    trials = [
        [intervals.jackknife_distance(compute_frechet_distance, *run) for run in simulate_runs(rng, (0.5, 0.7))]
        for _ in range(200)
    ]
    for label, statistics in ("FVD", [a for a, _ in trials]), ("difference of FVD", [b - a for a, b in trials]):
        expected = np.mean([statistic.value for statistic in statistics])
        assert 0.92 < measure_coverage(label, list(map(intervals.compute_t_interval, statistics)), expected) < 0.99
    assert np.mean([a.value for a, _ in trials]) > 6 * 0.5**2 + 0.1  # the estimate is biased upward


def test_distance_between_sets_of_two_clips_has_no_interval():
    features = tuple(np.random.default_rng(0).normal(size=(2, 2, 4)))
    sources = make_clip_ids([0, 1]), make_clip_ids([2, 3])
    estimate = intervals.compute_t_interval(intervals.jackknife_distance(compute_frechet_distance, features, sources))
    assert estimate == (compute_frechet_distance(*features), None, None)
    assert intervals.compute_t_interval(compute_kernel_distance(features, sources)).low is None
