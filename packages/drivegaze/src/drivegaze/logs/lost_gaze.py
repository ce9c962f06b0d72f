"""Detects the placeholder coordinates that trackers write for lost gaze."""

import numpy as np

_MIN_PLAUSIBLE, _MAX_PLAUSIBLE = -999, 9999
_CENTER_RADIUS = 0.01
"""The distance from the center that counts as near it, as a fraction of the screen size."""


def find_placeholders(points: np.ndarray) -> np.ndarray:
    """Return a mask of the (2, samples) `points` whose x and y are both 0, -1, or an extreme value such as -999."""
    x, y = points
    return (x == y) & ((x == 0) | (x == -1) | (x <= _MIN_PLAUSIBLE) | (x >= _MAX_PLAUSIBLE))


def find_centered_placeholders(points: np.ndarray, screen_extent: np.ndarray) -> np.ndarray:
    """Like `find_placeholders`, with (0, 0) at the center of a screen whose (2, 1) size is `screen_extent`.

    A subject can look at exactly the center, but noise then puts more samples near (0, 0) than exactly on it.
    """
    is_placeholder = find_placeholders(points)
    is_near_center = (np.abs(points) <= _CENTER_RADIUS * screen_extent).all(axis=0)
    if np.count_nonzero(is_near_center & is_placeholder) <= np.count_nonzero(is_near_center & ~is_placeholder):
        return is_placeholder & ~is_near_center
    return is_placeholder
