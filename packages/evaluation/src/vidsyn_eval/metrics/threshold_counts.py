"""Exact counts of the pixels at or above a few thresholds, without sorting the image."""

import cv2
import numpy as np

_MAX_EXACT_COUNT = 1 << 24  # OpenCV's histograms are float32
_MAX_BIN = 0xFFFF
_BLOCK_PIXELS = 1 << 15
"""The number of pixels that are processed together, chosen to stay in the CPU cache between operations."""


class ThresholdCounter:
    """Counts the pixels of `image` by threshold. `presort` sorts them once, which is faster for many queries."""

    def __init__(self, image: np.ndarray, presort: bool = False) -> None:
        self.image = image
        self._sorted_values = np.sort(image, axis=None) if presort or image.size > _MAX_EXACT_COUNT else None

    def count_at_least(self, thresholds: np.ndarray) -> np.ndarray:
        """Count the pixels >= each of `thresholds`, which must be strictly increasing values from the image."""
        if self._sorted_values is not None:
            return len(self._sorted_values) - self._sorted_values.searchsorted(thresholds)
        if self.image.dtype.kind == "u":
            return _compute_tail_sums(_compute_histogram(self.image), thresholds)
        mask = self.image >= thresholds[0]
        if len(thresholds) == 1:
            return np.array([np.count_nonzero(mask)])
        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        counts = _count_by_bins(self.image[top : top + height, left : left + width], thresholds[1:], thresholds[0])
        return np.array([np.count_nonzero(mask), *counts])


def _count_by_bins(image: np.ndarray, thresholds: np.ndarray, origin: np.floating) -> np.ndarray:
    """Count the pixels >= each of `thresholds`, using logarithmic bins of the distance above `origin`.

    Only the pixels in a bin that contains a threshold are sorted. A histogram counts the rest.
    """
    bin_offset = max(_extract_leading_bits(thresholds[-1:], origin).item() + 1 - _MAX_BIN, 0)

    def assign_bins(values: np.ndarray) -> np.ndarray:
        bits = _extract_leading_bits(values, origin)
        bits -= bin_offset
        return bits.clip(np.int32(0), np.int32(_MAX_BIN), out=bits)

    threshold_bins, inverse = np.unique(assign_bins(thresholds), return_inverse=True)
    has_threshold = np.zeros(_MAX_BIN + 1, bool)
    has_threshold[threshold_bins] = True
    bins, parts, block_rows = np.empty(image.shape, np.uint16), [], _BLOCK_PIXELS // image.shape[1] + 1
    for top in range(0, len(image), block_rows):
        block = slice(top, top + block_rows)
        bins[block] = assign_bins(image[block])
        parts.append(image[block][has_threshold.take(bins[block])])
    sorted_values = np.sort(np.concatenate(parts))
    binned_counts = _compute_tail_sums(_compute_histogram(bins) * ~has_threshold, threshold_bins)[inverse]
    return binned_counts + len(sorted_values) - sorted_values.searchsorted(thresholds)


def _extract_leading_bits(values: np.ndarray, origin: np.floating) -> np.ndarray:
    """Return the top 20 bits of float32 `values - origin`: negative below `origin`, 2,048 steps per octave above."""
    with np.errstate(over="ignore"):
        bits = (values - origin).astype(np.float32, copy=False).view(np.int32)
    bits >>= 12
    return bits


def _compute_histogram(image: np.ndarray) -> np.ndarray:
    bin_count = 256**image.itemsize
    return cv2.calcHist([image], [0], None, [bin_count], [0, bin_count]).ravel()


def _compute_tail_sums(histogram: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return the sum of `histogram[start:]` for each start in `bins`, which must be increasing."""
    return np.add.reduceat(histogram, bins)[::-1].cumsum(dtype=np.int64)[::-1]
