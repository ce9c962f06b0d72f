"""Kernel video distance (KVD): the unbiased squared maximum mean discrepancy, with a cubic polynomial kernel."""

from collections.abc import Sequence

import numpy as np

from vidsyn_eval.metrics.intervals import Jackknife, jackknife_clip_sums

_BLOCK_ROWS = 512


def compute_kernel_distance(
    features: tuple[np.ndarray, np.ndarray], sources: tuple[Sequence[str], Sequence[str]]
) -> Jackknife:
    """Jackknife KVD between two sets of `features` (videos, hidden_size), each from at least two source clips.

    The kernel is (x.y / hidden_size + 1)^3. Pairs from the same source clip are not independent and would bias the
    estimate, so they are excluded along with the diagonal.
    """
    names, clip_indices = np.unique([*sources[0], *sources[1]], return_inverse=True)
    clips_by_side = np.split(clip_indices, [len(sources[0])])
    sides = [(side.astype(np.float64), clips) for side, clips in zip(features, clips_by_side, strict=True)]
    clip_count = min(len(set(side)) for side in sources)

    def jackknife_kernel_mean(first: int, second: int, weight: int = 1) -> Jackknife:
        (x, x_clips), (y, y_clips) = sides[first], sides[second]
        totals, counts = np.zeros((2, len(names)))
        for start in range(0, len(x), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            is_independent = x_clips[rows, None] != y_clips
            base = x[rows] @ y.T / x.shape[1] + 1
            for sums, pairs in (totals, weight * base * base * base * is_independent), (counts, is_independent):
                sums += np.bincount(x_clips[rows], pairs.sum(1), len(names))
                sums += np.bincount(y_clips, pairs.sum(0), len(names))
        return jackknife_clip_sums(totals.sum() / 2, counts.sum() / 2, names.tolist(), totals, counts, clip_count)

    return jackknife_kernel_mean(0, 0) - jackknife_kernel_mean(0, 1, 2) - jackknife_kernel_mean(1, 1, -1)
