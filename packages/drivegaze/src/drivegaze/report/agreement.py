"""Measures of the agreement between subjects' gaze on one clip.

`points` has shape (frames, trials, 2) and holds x and y in pixels, or NaN where a trial has no gaze on a frame.
`is_other_subject` has shape (trials, trials) and is true for two trials of different subjects, so that a repeated trial
of one subject does not count as agreement.
"""

import numpy as np
from scipy.special import ndtr

from drivegaze.report.statistics import divide_or_nan

_PAIRS_PER_CHUNK = 1 << 18


def compute_leave_one_out_nss(
    points: np.ndarray, is_other_subject: np.ndarray, baseline_points: np.ndarray, size_xy: np.ndarray, sigma_px: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the normalized scanpath saliency (NSS) of the other subjects' map at `points`, and its chance level.

    The chance level is the mean NSS at `baseline_points`, which has shape (frames, samples, 2). Both results have shape
    (frames, trials), with NaN where the trial or all other subjects have no point. The map is a sum of Gaussians, so
    its mean and variance over the frame have closed forms and it is never rendered.
    """
    weights = is_other_subject.astype(np.float64)
    scores = np.full((2, *points.shape[:2]), np.nan)
    for chunk in _split_frames(points):
        is_valid = ~np.isnan(points[chunk, :, 0])
        x, y = np.moveaxis(np.nan_to_num(points[chunk]), -1, 0)
        masses = is_valid * _average_gaussian(x, size_xy[0], sigma_px) * _average_gaussian(y, size_xy[1], sigma_px)
        # The product of two Gaussians is a narrower Gaussian at their midpoint.
        overlaps = _evaluate_gaussians(x, y, x, y, sigma_px * 2**0.5) * is_valid[:, :, None] * is_valid[:, None, :]
        at_points = overlaps**2
        for centers, length in zip((x, y), size_xy, strict=True):
            overlaps *= _average_gaussian((centers[:, :, None] + centers[:, None, :]) / 2, length, sigma_px / 2**0.5)
        mean = masses @ weights
        variance = ((weights @ overlaps) * weights).sum(axis=2) - mean**2
        baseline_x, baseline_y = np.moveaxis(baseline_points[chunk], -1, 0)
        at_baseline = _evaluate_gaussians(x, y, baseline_x, baseline_y, sigma_px).mean(axis=2) * is_valid
        map_values = np.array([(at_points * weights).sum(axis=2), at_baseline @ weights])
        scores[:, chunk] = divide_or_nan(map_values - mean, np.sqrt(np.maximum(variance, 0)) * is_valid)
    return scores[0], scores[1]


def compute_dispersion(points: np.ndarray, is_other_subject: np.ndarray) -> np.ndarray:
    """Return the mean distance between the points of two subjects on each frame, with shape (frames,)."""
    first_trials, second_trials = np.nonzero(np.triu(is_other_subject))
    means = np.full(len(points), np.nan)
    for chunk in _split_frames(points):
        distances = np.hypot(*np.moveaxis(points[chunk, first_trials] - points[chunk, second_trials], -1, 0))
        means[chunk] = divide_or_nan(np.nansum(distances, axis=1), (~np.isnan(distances)).sum(axis=1))
    return means


def compute_offsets(points: np.ndarray, is_other_subject: np.ndarray) -> np.ndarray:
    """Return each trial's median displacement from the other subjects' points, with shape (trials, 2).

    A large displacement indicates a calibration error.
    """
    medians = np.full((len(is_other_subject), 2), np.nan)
    for trial_index, other_trials in enumerate(is_other_subject):
        displacements = (points[:, trial_index, None] - points[:, other_trials]).reshape(-1, 2)
        displacements = np.sort(displacements[~np.isnan(displacements[:, 0])].T)
        if count := displacements.shape[1]:
            medians[trial_index] = (displacements[:, count // 2] + displacements[:, (count - 1) // 2]) / 2
    return medians


def _split_frames(points: np.ndarray) -> list[slice]:
    """Return chunks of frames that bound the memory of the pairwise arrays."""
    chunk_size = max(1, _PAIRS_PER_CHUNK // max(points.shape[1], 4) ** 2)
    return [slice(start, start + chunk_size) for start in range(0, len(points), chunk_size)]


def _evaluate_gaussians(
    center_x: np.ndarray, center_y: np.ndarray, x: np.ndarray, y: np.ndarray, sigma_px: float
) -> np.ndarray:
    """Return the values of Gaussians with a peak of 1 at (`x`, `y`), with shape (frames, centers, positions)."""
    squared_distances = (center_x[:, :, None] - x[:, None, :]) ** 2 + (center_y[:, :, None] - y[:, None, :]) ** 2
    return np.exp(np.maximum(squared_distances / (-2 * sigma_px**2), -100))  # avoids denormal numbers, which are slow


def _average_gaussian(centers: np.ndarray, length: float, sigma_px: float) -> np.ndarray:
    """Return the mean over [0, `length`] of a one-dimensional Gaussian with a peak of 1 at each of `centers`."""
    return (ndtr((length - centers) / sigma_px) - ndtr(-centers / sigma_px)) * (sigma_px * (2 * np.pi) ** 0.5 / length)
