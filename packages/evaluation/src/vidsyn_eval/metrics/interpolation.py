"""Bilinear resizing of predicted maps that reproduces pysaliency's results."""

from functools import lru_cache

import cv2
import numpy as np
from scipy import sparse

from drivegaze.video import Size

_BLOCK_ROWS = 48
"""The number of rows that are processed together, chosen to fit in the CPU cache."""


def resize_bilinear(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize a 2D `image` to `size` (height, width) by bilinear interpolation with aligned corners.

    This equals pysaliency's `scipy.ndimage.zoom` and is several times faster. The four terms are added in the same
    order as in `zoom`, because rounding in the last bit determines which pixels tie.
    """
    if image.shape == size:
        return image
    if image.min() == image.max():  # rounding errors would create a pattern, which NSS and CC would score
        return np.full(size, image[0, 0])
    rows, weights = _compute_neighbors(image.shape[0], size[0])
    column_matrix, resized = _build_column_matrix(image.shape[1], size[1]), np.empty(size)
    for top in range(0, size[0], _BLOCK_ROWS):
        block = slice(top, top + _BLOCK_ROWS)
        weighted_rows = np.hstack(list(image[rows[:, block]] * weights[:, block, None]))
        cv2.transpose(column_matrix @ cv2.transpose(weighted_rows), resized[block])
    return resized


@lru_cache(maxsize=16)
def _compute_neighbors(source_length: int, target_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the weights, both (2, target_length), of the source pixels around each target pixel."""
    positions = np.arange(target_length) * ((source_length - 1) / (target_length - 1) if target_length > 1 else 1)
    lower = np.floor(positions)
    weight = 1 - (positions - lower)
    return np.minimum([lower, lower + 1], source_length - 1).astype(np.intp), np.array([weight, 1 - weight])


@lru_cache(maxsize=16)
def _build_column_matrix(source_width: int, target_width: int) -> sparse.csr_array:
    """Return the matrix that maps the concatenation of two weighted source rows to one target row."""
    columns, weights = _compute_neighbors(source_width, target_width)
    entries = np.tile(weights, (2, 1)).T.ravel(), np.concatenate([columns, columns + source_width]).T.ravel()
    return sparse.csr_array((*entries, np.arange(target_width + 1) * 4), shape=(target_width, 2 * source_width))
