"""Determines the unit of a log's timestamps, finds clock restarts, and sorts samples by time."""

from pathlib import Path

import numpy as np

from drivegaze.gaze.sampling_times import MIN_STEP_US
from drivegaze.utils.errors import InputError

US_PER_UNIT = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_MAX_INTERVAL_US = 101_000
_MIN_RESTART_JUMP_US = 1_000_000


def compute_median(values: np.ndarray) -> float:
    """Return the median of at least one number. For a short log, `np.median` takes five times as long."""
    ordered = np.sort(values)
    return float(ordered.item((len(values) - 1) // 2) + ordered.item(len(values) // 2)) / 2


def infer_us_per_unit(path: Path, clock: str, times: np.ndarray, *units: str) -> float:
    """Return the microseconds per unit for the only one of `units` in which `times` has a rate of 10 to 2,500 Hz."""
    intervals, interval = times[1:] - times[:-1], None
    if len(intervals):
        interval = compute_median(intervals) or float(np.ptp(times)) / len(intervals)
    is_mostly_repeated = interval is not None and np.count_nonzero(intervals == 0) / len(intervals) > 0.7
    for scale in (US_PER_UNIT[unit] for unit in units):
        if interval is None or (MIN_STEP_US <= interval * scale <= _MAX_INTERVAL_US and not is_mostly_repeated):
            if (max_time := np.abs(times).max()) * scale >= 2**53:
                raise InputError(f"{path}: {clock} reaches {max_time:g}, which is out of range. Export the file again.")
            return scale
    raise InputError(
        f"{path}: {clock} increases by {0 if is_mostly_repeated else interval:g} per sample, which is not a rate of 10 "
        f"to 2,500 Hz in {' or '.join(_UNIT_NAMES[unit] for unit in units)}. Check the unit, or export the file again "
        "without sorting its rows or rounding its times."
    )


def find_clock_restarts(times_us: np.ndarray) -> list[int]:
    """Return the indices at which the time decreases by over a second, which marks a new recording."""
    return ((times_us[1:] - times_us[:-1] < -_MIN_RESTART_JUMP_US).nonzero()[0] + 1).tolist()


def sort_by_time(samples: np.ndarray) -> np.ndarray:
    """Return `samples` in stable time order, without a copy if they are already sorted."""
    times_us = samples["time_us"]
    return samples[np.argsort(times_us, kind="stable")] if np.count_nonzero(times_us[1:] < times_us[:-1]) else samples
