"""Classifying gaze samples as fixation, saccade or other. `FIXATION` includes smooth pursuit.

A fixed velocity threshold misclassifies fast pursuit as a saccade, and needs visual angles, which few logs provide.
Speed is therefore measured relative to the local pursuit velocity, in multiples of the recording's noise level.
`docs/cleaning.md` describes the method and its accuracy.
"""

import numpy as np

FIXATION, SACCADE, OTHER = range(3)
EVENT_NAMES = ("fixation", "saccade", "other")

_HALF_WINDOW_RANGE_US = (4000, 32_000)
_TARGET_NOISE, _MIN_NOISE = 0.4, 0.1
"""Velocity noise in stimulus widths per second: the target of smoothing, and a lower bound for prefiltered gaze."""
_PURSUIT_WINDOW_US, _NOISE_WINDOW_US = 200_000, 2_000_000
_PEAK_THRESHOLD, _ONSET_THRESHOLD = 5.0, 2.5
"""In multiples of the noise. A saccade must exceed the peak threshold, and lasts while it exceeds the onset one."""
_POST_SACCADIC_OSCILLATION_US, _MIN_FIXATION_US = 5500, 50_000
_MIN_BLINK_US, _BLINK_MARGIN_US = 50_000, 20_000


def label_events(times_us: np.ndarray, x: np.ndarray, y: np.ndarray, width: float) -> np.ndarray:
    """Return a uint8 label for each sample. `width` is the stimulus width, in the unit of `x` and `y`.

    Invalid (NaN) samples, and those distorted by the eyelid before and after a blink, are `OTHER`.
    """
    labels = np.full(len(times_us), OTHER, np.uint8)
    (valid_indices,) = np.nonzero(np.isfinite(x) & np.isfinite(y))
    if len(valid_indices) < 3 or not (step_us := float(np.median(steps_us := np.diff(times_us)) or steps_us.mean())):
        return labels
    elapsed_us = (times_us[valid_indices] - times_us[0]).astype(float)
    precedes_blink = np.diff(elapsed_us) > _MIN_BLINK_US + step_us
    x, y = x[valid_indices] / width, y[valid_indices] / width
    speed = _compute_relative_speed(elapsed_us, x, y, precedes_blink, step_us)

    # A blink includes a margin on both sides, and any movement that is contiguous with that margin.
    is_blink_edge = np.append(precedes_blink, False) | np.append(False, precedes_blink)
    is_near_blink = _expand_mask(is_blink_edge, elapsed_us, _BLINK_MARGIN_US, _BLINK_MARGIN_US)
    is_moving = _select_runs((speed > _ONSET_THRESHOLD) | is_near_blink, (speed > _PEAK_THRESHOLD) | is_near_blink)
    is_moving = _expand_mask(is_moving, elapsed_us, 0, _POST_SACCADIC_OSCILLATION_US)
    since_us, until_us = _compute_distances_us(is_moving, elapsed_us)
    is_moving |= since_us + until_us < _MIN_FIXATION_US + step_us
    is_blink = _select_runs(is_moving, is_near_blink)
    labels[valid_indices] = np.where(is_blink, OTHER, np.where(is_moving, SACCADE, FIXATION))
    return labels


def _compute_relative_speed(
    times_us: np.ndarray, x: np.ndarray, y: np.ndarray, precedes_blink: np.ndarray, step_us: float
) -> np.ndarray:
    """Return each sample's speed after subtracting the pursuit velocity, divided by the local median of that speed."""
    (last_indices,) = np.nonzero(np.append(precedes_blink, True))
    lengths, indices = np.diff(last_indices, prepend=-1), np.arange(len(times_us))
    half_window = _compute_half_window(x, y, step_us)
    starts = np.maximum(indices - half_window, (last_indices + 1 - lengths).repeat(lengths))  # no window spans a blink
    stops = np.minimum(indices + half_window, last_indices.repeat(lengths)) + 1
    counts_after, counts_before = (stops - indices).astype(float), (indices + 1 - starts).astype(float)

    def compute_difference(values: np.ndarray) -> np.ndarray:
        """Return the mean of the half window after each sample minus the mean of the half window before it."""
        sums = np.append(0, np.cumsum(values))
        return (sums.take(stops) - sums[:-1]) / counts_after - (sums[1:] - sums.take(starts)) / counts_before

    span_s = np.maximum(compute_difference(times_us), step_us / 2) / 1e6
    velocities = [compute_difference(axis) / span_s for axis in (x, y)]
    speed = np.hypot(*(axis - _compute_running_median(axis, _PURSUIT_WINDOW_US / step_us) for axis in velocities))
    return speed / np.maximum(_compute_running_median(speed, _NOISE_WINDOW_US / step_us), _MIN_NOISE)


def _compute_half_window(x: np.ndarray, y: np.ndarray, step_us: float) -> int:
    """Return the number of samples to average on each side, which grows with the tracker's noise."""
    noise = np.median(np.hypot(np.diff(x, 2), np.diff(y, 2))) / step_us * 1e6
    half_window = (noise / _TARGET_NOISE) ** (2 / 3)  # the velocity's noise is proportional to half_window ** -1.5
    return max(1, round(np.clip(half_window, *np.divide(_HALF_WINDOW_RANGE_US, step_us))))


def _compute_running_median(values: np.ndarray, window_length: float) -> np.ndarray:
    """Interpolate between the medians of half-overlapping windows, which is much faster than a median per sample."""
    size = min(max(round(window_length), 9), len(values))
    starts = np.append(np.arange(0, len(values) - size, max(1, size // 2)), len(values) - size)
    windows = np.sort(np.lib.stride_tricks.sliding_window_view(values, size)[starts])
    return np.interp(np.arange(len(values)), starts + (size - 1) / 2, windows[:, size // 2])


def _select_runs(mask: np.ndarray, is_seed: np.ndarray) -> np.ndarray:
    """Return `mask` with only those runs of True that contain a sample for which `is_seed` is True."""
    run_ids = np.cumsum(~mask)
    return mask & (np.bincount(run_ids[is_seed & mask], minlength=run_ids[-1] + 1) > 0)[run_ids]


def _compute_distances_us(mask: np.ndarray, times_us: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each sample, the time since the previous True in `mask` and the time until the next."""
    previous_us = np.maximum.accumulate(np.where(mask, times_us, -np.inf))
    next_us = np.minimum.accumulate(np.where(mask, times_us, np.inf)[::-1])[::-1]
    return times_us - previous_us, next_us - times_us


def _expand_mask(mask: np.ndarray, times_us: np.ndarray, before_us: float, after_us: float) -> np.ndarray:
    since_us, until_us = _compute_distances_us(mask, times_us)
    return (since_us <= after_us) | (until_us <= before_us)
