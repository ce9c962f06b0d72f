"""The Fréchet distance, and the selection of samples for its floor: the distance between two sets of real videos."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return |m1 - m2|^2 + tr C1 + tr C2 - 2 tr sqrt(C1 C2) for two sets of features (samples, dimensions).

    m1 and m2 are the means, and C1 and C2 are the covariances, normalized by N - 1.
    """
    first, second = first.astype(np.float64), second.astype(np.float64)
    mean_shift = first.mean(0) - second.mean(0)
    a, b = _compute_covariance_factor(first), _compute_covariance_factor(second)
    # The singular values of A B^T are the square roots of the eigenvalues of C1 C2, and are real at any rank.
    sqrt_trace = np.linalg.svd(a @ b.T, compute_uv=False).sum()
    return max(0.0, float(mean_shift @ mean_shift + np.vdot(a, a) + np.vdot(b, b) - 2 * sqrt_trace))


def _compute_covariance_factor(features: np.ndarray) -> np.ndarray:
    """Return R, with no more rows than columns, such that R^T R is the covariance of `features`."""
    centered = (features - features.mean(0)) / np.sqrt(len(features) - 1)
    return centered if len(centered) <= centered.shape[1] else np.asarray(np.linalg.qr(centered, mode="r"))


def select_floor_samples(
    sources: Sequence[str], real_sources: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of a set of generated videos and of two sets of real windows, of the largest common size.

    `sources` and `real_sources` identify the source clips. The first real set has no clip in common with the other two
    sets, because an edit is close to its source and would score below the floor. The selection depends only on the
    clips, so it is the same for two runs on the same clips.
    """
    rng, edited_clips = np.random.default_rng(0), set(sources)
    window_indices = _group_indices(real_sources)
    halves: list[list[int]] = [[], []]
    for source in sorted(rng.permutation(sorted(window_indices)), key=lambda source: source not in edited_clips):
        is_held_out = source in edited_clips and 2 * len(halves[1]) < len(real_sources)
        (halves[1] if is_held_out else min(halves, key=len)).extend(window_indices[source])
    video_indices, reference_clips = _group_indices(sources), {real_sources[index] for index in halves[0]}
    eligible_clips = rng.permutation(sorted(edited_clips - reference_clips))
    candidates = [rng.permutation(video_indices[source]) for source in eligible_clips]
    # Videos of one clip are similar, so they are selected round-robin over the clips.
    selected = [index for indices in zip_longest(*candidates) for index in indices if index is not None]
    size = min(len(selected), *map(len, halves))
    return np.array(selected[:size], int), np.array(halves[0][:size], int), np.array(halves[1][:size], int)


def _group_indices(sources: Sequence[str]) -> dict[str, list[int]]:
    indices_by_source = defaultdict(list)
    for index, source in enumerate(sources):
        indices_by_source[source].append(index)
    return indices_by_source
