"""Means over frames with 95% intervals over clips, overall and for each group of a breakdown."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vidsyn_eval.metrics import intervals
from vidsyn_eval.metrics.intervals import UNBOUNDED, Score
from vidsyn_eval.metrics.saliency import CAUSAL_HIT
from vidsyn_eval.saliency.frame_scores import FrameScores, sum_by_index

_BOUNDS = {"kld": (0, np.inf), "cc": (-1, 1), "sim": (0, 1), "auc_judd": (0, 1), "sauc": (0, 1)}


class _Grouping:
    """Assigns each frame to a cell, which is the part of one clip that lies in one of the groups `names`."""

    def __init__(self, names: Sequence[str], group_indices: np.ndarray, frame_scores: FrameScores) -> None:
        clip_count = len(frame_scores.clips)
        cells, self._cell_indices = np.unique(
            group_indices.astype(np.int64) * clip_count + frame_scores.clip_indices, return_inverse=True
        )
        self._names, self._offsets = names, cells.searchsorted(np.arange(len(names) + 1) * clip_count)
        self._clip_ids = np.array(frame_scores.clip_ids)[cells % clip_count]

    def estimate_means(self, values: np.ndarray, metric: str, is_difference: bool) -> dict[str, dict[str, Any]]:
        """Return `value`, `low`, `high`, `n` and `frames` for each group in which some of `values` are defined."""
        totals, counts = sum_by_index(values, self._cell_indices, len(self._clip_ids))
        means = {}
        for name, start, stop in zip(self._names, self._offsets, self._offsets[1:], strict=False):
            if not len(cells := start + np.flatnonzero(counts[start:stop])):
                continue
            statistic = intervals.jackknife_ratio(totals[cells], counts[cells], self._clip_ids[cells].tolist())
            frame_count = int(counts[cells].sum())
            if metric != CAUSAL_HIT:
                bounds = UNBOUNDED if is_difference else _BOUNDS.get(metric, UNBOUNDED)
                estimate = intervals.compute_t_interval(statistic, bounds)
            elif is_difference:
                estimate = intervals.compute_difference_interval(statistic)
            else:
                estimate = intervals.compute_wilson_interval(statistic, frame_count)
            means[name] = {**estimate._asdict(), "n": len(cells), "frames": frame_count}
        return means


class MeanEstimator:
    """Averages per-frame values of the frames in `frame_scores`, with a breakdown by each of `fields`."""

    def __init__(self, frame_scores: FrameScores, fields: Sequence[str]) -> None:
        self._overall = _Grouping([""], np.zeros_like(frame_scores.frames), frame_scores)
        self._breakdowns = {field: _Grouping(*frame_scores.assign_groups(field), frame_scores) for field in fields}

    def compute_score(
        self, values: np.ndarray, metric: str, protocol: dict[str, Any], is_difference: bool = False
    ) -> Score | None:
        """Return the mean of `values` with `protocol`, its `counts` and its `breakdowns`, or None if all are NaN."""
        if (overall := self._overall.estimate_means(values, metric, is_difference).get("")) is None:
            return None
        counts = {"frames": overall.pop("frames")}
        breakdowns = {
            field: grouping.estimate_means(values, metric, is_difference)
            for field, grouping in self._breakdowns.items()
        }
        return Score(**overall, protocol=protocol | {"counts": counts, "breakdowns": breakdowns})
