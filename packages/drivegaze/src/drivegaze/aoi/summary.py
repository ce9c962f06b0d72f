"""Hit rates and lead times by group, as Kaplan-Meier estimates with confidence intervals from a bootstrap of clips."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from drivegaze.aoi.sample_measures import get_frame_time_us
from drivegaze.dataset import schema
from drivegaze.dataset.reader import Dataset
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

_RESAMPLE_COUNT, _MIN_CLIPS_FOR_INTERVAL, _Z_95 = 1000, 3, 1.959964
_SAMPLE_ESTIMATES = ("hit_rate", "lead_time_s", "median_lead_time_s")
_MAP_ESTIMATES = ("map_fraction", "area_fraction")
_GROUP_COLUMNS = ("kind", "causal", "subject", "clip_id")

Estimator = Callable[[np.ndarray], list[float]]
"""Computes the estimates of a group from a weight for each of its rows."""


@check_argument_types
def summarize_aoi(
    table: "pd.DataFrame",
    dataset: Dataset | PathLike,
    by: str | None = "kind",
    *,
    causal_only: bool = True,
    seed: int = 0,
) -> "pd.DataFrame":
    """Estimate how often, and how long before the collision, subjects fixated objects.

    An object that was not fixated is censored at the collision, or at the end of a trial that stopped before it.

    Args:
        table: The result of `compute_aoi_table`, or any subset of its rows.
        dataset: The dataset of the table, or its directory.
        by: The column to group by: "kind" (the default), "causal", "subject", "clip_id", or an annotation such as
            "accident_type". Rows without a value form the group "unknown". None selects one group, named "all".
        causal_only: Whether to use only the rows of causal objects, which is the default.
        seed: The seed of the bootstrap. Defaults to 0.

    Returns:
        A DataFrame with a row for each group, which is empty if no row is used. Its columns are `by` ("group" for
        None), `clip_count`, `row_count`, and estimates with the 95% interval in `<name>_low` and `<name>_high`:
        `hit_rate`, the mean `lead_time_s` in which a miss counts as 0, and `median_lead_time_s`, which is NaN if fewer
        than half are hits. For a table of maps, the estimates are the mean `map_fraction` and `area_fraction`.
        Intervals are NaN below three clips.
    """
    import pandas as pd

    source = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
    is_map_table = "map_fraction" in table
    rows = table[table["causal"].astype(bool)] if causal_only else table
    rows = rows.dropna(subset="map_fraction") if is_map_table else rows
    if unknown_ids := [clip_id for clip_id in rows["clip_id"].unique() if clip_id not in source]:
        raise InputError(f"`table` has clips that {source.path} does not have: {format_truncated_list(unknown_ids)}.")
    if not is_map_table:
        rows = _add_event_times(rows, source)
    summaries = []
    for group, group_rows in rows.groupby(_get_groups(rows, source, by)):
        clip_indices, clip_ids = pd.factorize(group_rows["clip_id"], sort=True)
        estimate = _make_map_estimator(group_rows) if is_map_table else _make_sample_estimator(group_rows)
        estimates = _bootstrap_clips(estimate, clip_indices, len(clip_ids), seed)
        if not is_map_table:
            estimates[0] = _widen_degenerate_rate(estimates[0], len(clip_ids))
            estimates[2, estimates[2] == 0] = np.nan
        summaries.append([group, len(clip_ids), len(group_rows), *estimates.ravel()])
    return pd.DataFrame(summaries, columns=list_summary_columns(by or "group", is_map_table))


def list_summary_columns(by: str, is_map_table: bool) -> list[str]:
    """Return the column names of a summary by the column `by`."""
    names = _MAP_ESTIMATES if is_map_table else _SAMPLE_ESTIMATES
    return [by, "clip_count", "row_count", *(name + suffix for name in names for suffix in ("", "_low", "_high"))]


def _get_groups(rows: "pd.DataFrame", dataset: Dataset, by: str | None) -> np.ndarray:
    if by is None:
        return np.full(len(rows), "all")
    if by in _GROUP_COLUMNS and by in rows:
        return rows[by].to_numpy()
    internal_names = {*schema.CLIPS.names, "gap_times_us"} - {*schema.ANNOTATIONS.names} | {"options"}
    annotations = [name for name in dataset.clips if name not in internal_names]
    if by not in annotations:
        choices = [*(name for name in _GROUP_COLUMNS if name in rows), *annotations]
        raise InputError(f"--by must be one of {', '.join(map(str, choices))}, got '{by}'.")
    return rows["clip_id"].map(dataset.clips.set_index("clip_id")[by].astype("string")).fillna("unknown").to_numpy()


def _add_event_times(rows: "pd.DataFrame", dataset: Dataset) -> "pd.DataFrame":
    """Add `time_s`, the time of the hit or of censoring, relative to the collision or else to the clip's end."""
    deadlines_s, has_collision = {}, {}
    for clip in dataset:
        has_collision[clip.clip_id] = clip.collision_frame is not None
        deadline_frame = clip.num_frames if clip.collision_frame is None else clip.collision_frame
        deadlines_s[clip.clip_id] = get_frame_time_us(clip, deadline_frame) / 1e6
    deadline_s = rows["clip_id"].map(deadlines_s).astype(float)
    # Without a collision, only the order of hits and censoring matters, so the first fixation stands for the hit.
    hit_time_s = (-rows["lead_time_s"]).fillna(rows["first_fixation_s"] - deadline_s)
    time_s = hit_time_s.where(rows["hit"], np.minimum(rows["trial_duration_s"] - deadline_s, 0))
    return rows.assign(time_s=time_s, has_collision=rows["clip_id"].map(has_collision))


def _make_map_estimator(rows: "pd.DataFrame") -> Estimator:
    values = rows[list(_MAP_ESTIMATES)].to_numpy()
    return lambda weights: (weights @ values / weights.sum()).tolist()


def _make_sample_estimator(rows: "pd.DataFrame") -> Estimator:
    """Return an estimator of the hit rate and the mean and median lead time. The median is 0 below 50% of hits."""
    order = np.lexsort((~rows["hit"].to_numpy(bool), rows["time_s"].to_numpy()))  # at a tie, hits precede censoring
    is_hit, has_collision = (rows[name].to_numpy(bool)[order] for name in ("hit", "has_collision"))
    lead_times_s = -rows["time_s"].to_numpy()[order]

    def compute_estimates(weights: np.ndarray) -> list[float]:
        weights = weights.take(order)
        hit_rates = compute_cumulative_incidence(is_hit, weights)
        if not (collision_weights := weights * has_collision).any():
            return [hit_rates[-1], np.nan, np.nan]
        rates = hit_rates if has_collision.all() else compute_cumulative_incidence(is_hit, collision_weights)
        median_s = np.append(lead_times_s, 0)[rates.searchsorted(0.5 - 1e-9)]
        return [hit_rates[-1], float(np.diff(rates, prepend=0) @ lead_times_s), median_s]

    return compute_estimates


def compute_cumulative_incidence(is_event: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return one minus the Kaplan-Meier estimate after each row. Rows are in time order, with integer `weights`."""
    at_risk = weights[::-1].cumsum()[::-1]
    return 1 - np.cumprod(1 - weights * is_event / np.maximum(at_risk, 1))


def _bootstrap_clips(estimate: Estimator, clip_indices: np.ndarray, clip_count: int, seed: int) -> np.ndarray:
    """Return the value, lower bound and upper bound of each estimate, with shape (estimates, 3)."""
    values = estimate(np.ones(len(clip_indices), np.int64))
    results = np.column_stack([values, np.full((len(values), 2), np.nan)])
    if clip_count >= _MIN_CLIPS_FOR_INTERVAL:
        rng = np.random.default_rng(seed)
        resamples = (rng.integers(clip_count, size=clip_count) for _ in range(_RESAMPLE_COUNT))
        replicates = [estimate(np.bincount(clips, minlength=clip_count).take(clip_indices)) for clips in resamples]
        for result, samples in zip(results, np.transpose(replicates), strict=True):
            if not np.isnan(result[0]):
                result[1:] = np.nanquantile(samples, [0.025, 0.975], method="inverted_cdf")
    return results


def _widen_degenerate_rate(estimate: np.ndarray, clip_count: int) -> np.ndarray:
    """Return `estimate` with Wilson's interval for `clip_count` if the rate is 0 or 1, where all resamples agree."""
    width = _Z_95**2 / (clip_count + _Z_95**2)
    if np.isnan(estimate[1]) or 0 < estimate[0] < 1:
        return estimate
    return np.array([1, 1 - width, 1] if estimate[0] else [0, 0, width])
