"""The amplitude, displacement, peak velocity and precision of events, in the unit of the gaze positions."""

from typing import NamedTuple

import numpy as np

from drivegaze.gaze.event_runs import EventRuns
from drivegaze.gaze.events import FIXATION, SACCADE


class EventMeasures(NamedTuple):
    """Float64 arrays of shape (runs,), with NaN where undefined. `data_specs/events.md` defines each measure."""

    amplitude: np.ndarray
    displacement: np.ndarray
    peak_velocity: np.ndarray
    precision: np.ndarray


def count_sampling_periods(times_us: np.ndarray, periods_us: np.ndarray, runs: EventRuns) -> np.ndarray:
    """Return the length of each step between samples in sampling periods, shape (samples - 1,), or 0 across trials.

    A step across a long gap is also 0. Rounding to integers removes the error of timestamps in integer milliseconds,
    which would otherwise raise peak velocities by 11% at 300 Hz.
    """
    is_measured = runs.is_contiguous & (periods_us[1:] > 0)
    return np.maximum(np.rint(np.diff(times_us) / np.maximum(periods_us[1:], 1)), 1) * is_measured


def find_truncated_runs(runs: EventRuns, period_counts: np.ndarray) -> np.ndarray:
    """Return whether the sample before or after each run is missing, so that the event may have lasted longer."""
    has_previous = np.pad(period_counts == 1, 1)
    return ~(has_previous[runs.first] & has_previous[runs.last + 1])


def measure_events(
    positions: np.ndarray, runs: EventRuns, period_counts: np.ndarray, periods_us: np.ndarray
) -> EventMeasures:
    """Measure each of `runs`.

    Args:
        positions: The float64 x and y of at least one sample, with shape (2, samples), in pixels or in degrees.
        runs: The partition of these samples into events.
        period_counts: The result of `count_sampling_periods`.
        periods_us: The sampling period of each sample's trial, with shape (samples,).

    Returns:
        The measures in the unit of `positions`, and the peak velocity in that unit per second.
    """
    first, last = runs.first, runs.last
    extents = np.maximum.reduceat(positions, first, axis=1) - np.minimum.reduceat(positions, first, axis=1)

    # Index n of the padded arrays is the step from sample n - 1 to sample n.
    step_counts, steps = np.zeros(len(periods_us) + 1), np.zeros((2, len(periods_us) + 1))
    step_counts[1:-1], steps[:, 1:-1] = period_counts, np.diff(positions) * (period_counts > 0)
    is_adjacent, is_saccade = step_counts == 1, runs.labels == SACCADE
    starts, ends = first - (is_saccade & is_adjacent[first]), last + (is_saccade & is_adjacent[last + 1])

    is_within_run = is_adjacent[:-1].copy()
    is_within_run[first] = False
    squared_steps = np.square(steps[:, :-1]).sum(axis=0) * is_within_run
    with np.errstate(invalid="ignore"):  # 0 / 0 is NaN for a sample without a neighbor
        spans_us = (step_counts[:-1] + step_counts[1:]) * periods_us
        squared_speeds = np.square(steps[:, :-1] + steps[:, 1:]).sum(axis=0) / np.square(spans_us)
        mean_squared_steps = runs.compute_means(squared_steps) / runs.compute_means(is_within_run)
    return EventMeasures(
        amplitude=np.hypot(*extents),
        displacement=np.hypot(*(positions[:, ends] - positions[:, starts])),
        peak_velocity=np.sqrt(np.fmax.reduceat(squared_speeds, first)) * 1e6,
        precision=np.where(runs.labels == FIXATION, np.sqrt(mean_squared_steps), np.nan),
    )
