"""The definition of an event: a run of consecutive samples of one trial that have the same label and no long gap."""

from dataclasses import dataclass

import numpy as np

MAX_GAP_US = 75_000
"""The longest step between two samples of one event. It is also the limit of Tobii's I-VT filter."""


@dataclass(frozen=True)
class EventRuns:
    """A partition of gaze samples into runs with the same label.

    Attributes:
        first: The index of each run's first sample, with shape (runs,).
        last: The index of each run's last sample.
        labels: Each run's label: `FIXATION`, `SACCADE` or `OTHER`.
        is_contiguous: Whether samples n and n + 1 are in the same trial and without a long gap, shape (samples - 1,).
    """

    first: np.ndarray
    last: np.ndarray
    labels: np.ndarray
    is_contiguous: np.ndarray

    @property
    def sample_counts(self) -> np.ndarray:
        """The number of samples in each run."""
        return self.last + 1 - self.first

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return the float64 mean of `values`, shape (samples,), over each run."""
        return np.add.reduceat(values, self.first, dtype=np.float64) / self.sample_counts


def compute_max_step_us(periods_us: np.ndarray) -> np.ndarray:
    """Return the longest time between two samples of one event, for each of the sampling periods `periods_us`."""
    return np.maximum(MAX_GAP_US, 1.25 * periods_us)  # at 10 Hz, every step exceeds the fixed limit


def find_event_runs(
    trial_ids: np.ndarray, times_us: np.ndarray, labels: np.ndarray, periods_us: np.ndarray
) -> EventRuns:
    """Partition samples into runs. Each argument has one value per sample, sorted by trial and then by time.

    `labels` has the codes of `drivegaze.gaze.events`, and `periods_us` is the sampling period of each sample's trial.
    """
    max_steps_us = compute_max_step_us(periods_us[1:])
    is_contiguous = (trial_ids[1:] == trial_ids[:-1]) & (np.diff(times_us) <= max_steps_us)
    is_boundary = np.ones(len(labels) + 1, bool)
    is_boundary[1:-1] = ~is_contiguous | (labels[1:] != labels[:-1])
    boundaries = np.flatnonzero(is_boundary)
    return EventRuns(boundaries[:-1], boundaries[1:] - 1, labels[boundaries[:-1]], is_contiguous)
