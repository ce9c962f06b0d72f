"""The center bias: the mean gaze density of a set of clips, regularized by leave-one-out cross-validation."""

import numpy as np
from scipy.ndimage import gaussian_filter

from vidsyn_eval.metrics.sampling import select_evenly_spaced

GRID_SIZE = (45, 80)
SIGMAS_IN_CELLS = (0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 9.0)
UNIFORM_WEIGHTS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
MAX_HELD_OUT_CLIPS = 100


def fit_center_bias(densities: np.ndarray) -> np.ndarray:
    """Return a strictly positive density of `GRID_SIZE`, fitted to `densities` (clips, *GRID_SIZE).

    The blur and the weight of a uniform component maximize the likelihood of held-out clips.
    """
    total, clip_count = densities.sum(axis=0, dtype=np.float64), len(densities)
    sigma, weight = SIGMAS_IN_CELLS[-1], UNIFORM_WEIGHTS[-1]
    if clip_count > 1:
        held_out = densities[select_evenly_spaced(clip_count, MAX_HELD_OUT_CLIPS)]
        training_means = np.maximum(total - held_out, 0) / (clip_count - 1)
        log_likelihoods: dict[tuple[float, float], float] = {}
        for sigma in SIGMAS_IN_CELLS:
            smoothed = _smooth_densities(training_means, sigma)
            for weight in UNIFORM_WEIGHTS:
                log_likelihoods[sigma, weight] = (held_out * np.log(_add_uniform(smoothed, weight))).sum()
        sigma, weight = max(log_likelihoods, key=log_likelihoods.__getitem__)
    return _add_uniform(_smooth_densities(total / clip_count, sigma), weight)


def _smooth_densities(densities: np.ndarray, sigma: float) -> np.ndarray:
    return gaussian_filter(densities, sigma, mode="reflect", axes=(-2, -1))  # reflection preserves the sum


def _add_uniform(density: np.ndarray, weight: float) -> np.ndarray:
    return (1 - weight) * density + weight / (GRID_SIZE[0] * GRID_SIZE[1])
