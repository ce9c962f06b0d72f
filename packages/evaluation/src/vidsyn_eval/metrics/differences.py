"""Difference maps between a generated video and its source, and the fraction of their mass on the causal entity."""

from collections.abc import Sequence

import numpy as np

from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from vidsyn_eval.metrics import intervals
from vidsyn_eval.metrics.intervals import IntervalEstimate


@check_argument_types
def difference_maps(source: np.ndarray, generated: np.ndarray) -> np.ndarray:
    """Compute the absolute difference of two videos or frames, averaged over the color channels.

    Args:
        source: The source frames, as uint8 RGB (..., height, width, 3).
        generated: The generated frames, with the same shape and dtype.

    Returns:
        The maps, as uint8 (..., height, width).
    """
    if source.shape != generated.shape or source.shape[-1:] != (3,) or not source.dtype == generated.dtype == np.uint8:
        actual = " and ".join(f"{frames.dtype} {frames.shape}" for frames in (source, generated))
        raise InputError(f"`source` and `generated` must be uint8 RGB arrays of the same shape, got {actual}.")
    difference = np.maximum(source, generated) - np.minimum(source, generated)
    return ((difference.sum(axis=-1, dtype=np.uint16) + 1) // 3).astype(np.uint8)


@check_argument_types
def mass_on_region(maps: np.ndarray, region: np.ndarray) -> tuple[float, float] | None:
    """Compute the percentages of the difference maps' sum and of their area that lie in a region.

    Both are means over the frames that have a region and a nonzero difference. A spatially uniform difference therefore
    produces two equal values, even if its magnitude varies with the region's area.

    Args:
        maps: The difference maps (frames, height, width).
        region: A bool mask of the same shape.

    Returns:
        The mass and the area in percent, or None if no frame has both a region and a difference.
    """
    if maps.ndim != 3 or region.shape != maps.shape or region.dtype != bool:
        actual = f"{maps.shape} and {region.dtype} {region.shape}"
        raise InputError(f"`maps` must be (frames, height, width) and `region` bool of the same shape, got {actual}.")
    totals, areas = maps.sum(axis=(1, 2), dtype=float), region.mean(axis=(1, 2))
    if not (is_valid := (totals > 0) & (areas > 0)).any():
        return None
    region_totals = maps.sum(axis=(1, 2), dtype=float, where=region)
    return 100 * float(np.mean(region_totals[is_valid] / totals[is_valid])), 100 * float(areas[is_valid].mean())


@check_argument_types
def difference_metrics(shares: Sequence[tuple[float, float]], groups: Sequence[str]) -> dict[str, IntervalEstimate]:
    """Average the results of `mass_on_region` over videos.

    Args:
        shares: For each video, the mass and the area in percent from `mass_on_region`. None is not allowed.
        groups: For each video, the id of its source clip. The jackknife omits the videos of a clip together.

    Returns:
        `entity_mass`, `entity_mass_chance` (the area) and their paired difference `entity_mass_above_chance`, each
        with its `value` and the `low` and `high` bounds of the 95% interval.
    """
    if not len(shares) == len(groups) > 0:
        raise InputError(f"`shares` and `groups` must have the same length >= 1, got {len(shares)} and {len(groups)}.")
    if any(percentages is None for percentages in shares):
        raise InputError("`shares` must not contain None. Remove those videos from `shares` and `groups`.")
    mass, area = (intervals.jackknife_ratio(values, np.ones(len(values)), groups) for values in np.transpose(shares))
    return {
        "entity_mass": intervals.compute_t_interval(mass, (0, 100)),
        "entity_mass_chance": intervals.compute_t_interval(area, (0, 100)),
        "entity_mass_above_chance": intervals.compute_t_interval(mass - area, (-100, 100)),
    }
