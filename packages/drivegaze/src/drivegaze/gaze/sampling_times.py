"""Sampling rates from timestamps, and sampling times from timestamps that were taken when rows were written."""

import numpy as np

MIN_STEP_US = 399
"""The fastest supported trackers run at 2,500 Hz."""
_ROUNDING_US = 1000
_MIN_PATTERN_GAP_COUNT, _MAX_PATTERN_LENGTH, _MAX_PATTERN_GAP_US = 20, 16, 40_000
_MIN_PATTERN_REGULARITY = 0.85
_MAX_CLOCK_TICK_US = 50_000
_MAX_MARKER_FRACTION = 0.05


def estimate_sampling_rate_hz(times_us: np.ndarray) -> float:
    """Return the rate of ascending `times_us` from their mean step, excluding gaps, or 0 if they span no time.

    The median step would turn 300 Hz into 333 Hz in integer milliseconds. Short gaps that recur every few samples, as
    when two cameras interleave their samples, are part of the rate and not data loss.
    """
    steps_us = np.diff(times_us)
    if not len(steps_us):
        return 0.0
    is_gap = _find_gaps(steps_us, np.median(steps_us))
    if _has_periodic_gaps(steps_us, is_gap):
        is_gap = _find_gaps(steps_us, np.median(steps_us[is_gap]))
    mean_step_us = steps_us[~is_gap].mean()
    return float(1e6 / mean_step_us) if mean_step_us else 0.0


def _find_gaps(steps_us: np.ndarray, expected_step_us: float | np.floating) -> np.ndarray:
    return steps_us > 1.5 * expected_step_us + _ROUNDING_US


def _has_periodic_gaps(steps_us: np.ndarray, is_gap: np.ndarray) -> bool:
    """Return whether short gaps recur regularly. Randomly dropped samples reach a regularity of at most 2/3."""
    run_lengths = np.diff(np.flatnonzero(is_gap))
    return bool(
        len(run_lengths) >= _MIN_PATTERN_GAP_COUNT
        and np.median(run_lengths) <= _MAX_PATTERN_LENGTH
        and np.median(steps_us[is_gap]) <= _MAX_PATTERN_GAP_US
        and np.mean(np.abs(np.diff(run_lengths)) <= 1) >= _MIN_PATTERN_REGULARITY
    )


def estimate_write_delays_us(times_us: np.ndarray) -> np.ndarray:
    """Return how long each sample was buffered before its timestamp: 0 outside bursts. `times_us` is in file order.

    A burst is a run of samples after a gap whose timestamps are less than `MIN_STEP_US` apart. Its last sample is
    assumed to have no delay, and the others to precede it at intervals of one sampling period, within the gap.
    """
    delays_us, steps_us = np.zeros(len(times_us)), np.diff(times_us)
    is_burst_step = (steps_us >= 0) & (steps_us < MIN_STEP_US)
    if not is_burst_step.any() or is_burst_step.all():
        return delays_us
    is_rounded_step = (steps_us >= MIN_STEP_US) & (steps_us < _ROUNDING_US + 1)
    if is_burst_step.sum() > 2 * is_rounded_step.sum():  # in integer milliseconds, a burst has some 1 ms steps
        is_burst_step |= is_rounded_step
    last_indices = np.flatnonzero(np.append(~is_burst_step, True))
    sample_counts = np.diff(last_indices, prepend=-1)
    elapsed_us = np.diff(times_us[last_indices].astype(float), prepend=-np.inf)
    elapsed_us[elapsed_us <= 0] = np.inf  # the clock was reset
    is_measured = np.isfinite(elapsed_us)
    if not is_measured.any():
        return delays_us
    if np.mean(steps_us == 0) > 0.7 and np.median(elapsed_us[is_measured]) > _MAX_CLOCK_TICK_US:
        return delays_us  # these timestamps are rounded, in an unknown direction
    spacings_us = elapsed_us / sample_counts
    period_us = np.median(spacings_us[is_measured].repeat(sample_counts[is_measured]))
    min_count = 2 if is_burst_step.mean() > _MAX_MARKER_FRACTION else 3  # a rare pair is a marker row and a sample
    is_burst = ((elapsed_us > 1.5 * period_us) & (sample_counts >= min_count)).repeat(sample_counts)
    last_index_by_sample = last_indices.repeat(sample_counts)
    sample_periods_us = np.minimum(spacings_us, period_us).repeat(sample_counts)
    ages_us = (last_index_by_sample - np.arange(len(times_us))) * sample_periods_us
    return np.where(is_burst, times_us - times_us[last_index_by_sample] + ages_us, 0.0)
