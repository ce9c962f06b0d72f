"""Deterministic subsampling of frames, clips and fixations."""

import numpy as np


def select_evenly_spaced(length: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` indices below `length`, at the centers of equal parts of the range."""
    count = min(length, max_count)
    return (2 * np.arange(count) + 1) * length // max(2 * count, 1)
