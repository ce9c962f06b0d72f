"""Means and confidence intervals that ignore NaN, which stands for a missing value or an undefined result."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

MIN_COUNT_FOR_INTERVAL = 3


def divide_or_nan(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """Divide elementwise, with NaN where `denominator` is not positive."""
    return np.divide(numerator, np.where(np.asarray(denominator) > 0, denominator, np.nan))


def compute_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return `np.nanmean` along `axis`, without its warning if all values are NaN."""
    return divide_or_nan(np.nansum(values, axis), (~np.isnan(values)).sum(axis))


def compute_median(values: np.ndarray) -> float:
    """Return `np.nanmedian`, without its warning if all values are NaN."""
    valid_values = values[~np.isnan(values)]
    return float(np.median(valid_values)) if len(valid_values) else np.nan


def compute_binned_means(bin_indices: np.ndarray, values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the mean of `values` in each of the bins 0 to `bin_count` - 1. Other `bin_indices` are ignored."""
    is_valid = (bin_indices >= 0) & (bin_indices < bin_count) & ~np.isnan(values)
    sums = np.bincount(bin_indices[is_valid], values[is_valid], bin_count)
    return divide_or_nan(sums, np.bincount(bin_indices[is_valid], minlength=bin_count))


@dataclass(frozen=True)
class MeanEstimate:
    """The `mean` of `count` values, and its 95% confidence interval from `low` to `high`."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    count: np.ndarray


def estimate_mean(values: np.ndarray) -> MeanEstimate:
    """Return the mean along the first axis with Student's interval, which is NaN below `MIN_COUNT_FOR_INTERVAL`."""
    from scipy.special import stdtrit  # deferred, because worker processes import this module

    count, mean = (~np.isnan(values)).sum(axis=0), compute_mean(values)
    standard_error = np.sqrt(divide_or_nan(np.nansum((values - mean) ** 2, axis=0), count * (count - 1)))
    t_quantile = stdtrit(np.maximum(count - 1, 1), 0.975)
    margin = np.where(count >= MIN_COUNT_FOR_INTERVAL, t_quantile * standard_error, np.nan)
    return MeanEstimate(mean, mean - margin, mean + margin, count)
