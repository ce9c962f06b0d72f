"""Rendering gaze samples as gaze maps.

A map is defined as follows: count the samples per pixel, apply a Gaussian filter with zero padding, resize by area
averaging, and scale the peak to 255. The filter and the resize are linear and separable, so each sample adds the outer
product of a vertical and a horizontal weight vector, and a map is the product of two narrow matrices.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import cv2
import numpy as np
from threadpoolctl import ThreadpoolController

from drivegaze.utils.errors import InputError
from drivegaze.video import Size

SIGMA_PER_WIDTH = 21.2 / 1280
"""The default sigma as a fraction of the frame width: a full width at half maximum of 50 px on Drive-Gaze's frames."""
MAX_SIDE_PX = 16384
_MAX_BAND_PIXELS = 96 * 1280
_BAND_HEIGHT_TIMES_SAMPLES, _MIN_BAND_HEIGHT = 10_000, 32
"""Bands get narrower as the sample count grows, so that each band skips more of the samples that do not affect it."""
_MAX_SINGLE_BLOCK_PRODUCTS = 128 * 224 * 224
"""Up to this product of samples and pixels, splitting a map into bands costs more than it saves."""

_Block = tuple[tuple[slice, slice], np.ndarray]
"""A rectangular region of a map, and its float32 values before normalization."""


@dataclass(frozen=True)
class GaussianKernel:
    """The Gaussian kernel, in clip pixels. By default, sigma scales with the clip's width and the radius is 4 sigma."""

    sigma_px: float | None = None
    radius_px: int | None = None

    def __post_init__(self) -> None:
        if self.sigma_px is not None and not 0 < self.sigma_px <= MAX_SIDE_PX:
            raise InputError(f"--sigma must be above 0 and at most {MAX_SIDE_PX} pixels, got {self.sigma_px}.")
        if self.radius_px is not None and not 0 <= self.radius_px <= 4 * MAX_SIDE_PX:
            raise InputError(f"--radius must be from 0 to {4 * MAX_SIDE_PX} pixels, got {self.radius_px}.")

    def resolve_for_width(self, width: int) -> tuple[float, int]:
        """Return (sigma, radius) in pixels for a clip of `width` pixels, with the defaults applied."""
        sigma = self.sigma_px or SIGMA_PER_WIDTH * width
        return sigma, int(4 * sigma + 0.5) if self.radius_px is None else self.radius_px


def validate_size(name: str, size: Size, max_size: Size = (MAX_SIDE_PX, MAX_SIDE_PX)) -> Size:
    """Return `size` as integer (height, width), or raise `InputError` for the parameter `name` if it is invalid."""
    if np.shape(size) != (2,) or not all(1 <= side <= limit for side, limit in zip(size, max_size, strict=True)):
        raise InputError(f"{name} must be (height, width), from (1, 1) to {max_size}, got {size}.")
    return int(size[0]), int(size[1])


def to_pixel_indices(fractions: np.ndarray, length: int) -> np.ndarray:
    """Convert coordinates from 0 to 1 into pixel indices on an axis of `length` pixels.

    The offset of 1e-3 prevents float32 rounding from moving a coordinate on a pixel's edge into the previous pixel.
    """
    return np.minimum((fractions.astype(np.float64) * length + 1e-3).astype(np.intp), length - 1)


@dataclass(frozen=True)
class _AxisWeights:
    """A sample on source pixel p adds `weights[p]` along this axis, which is nonzero in `starts[p]:stops[p]`."""

    weights: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def get_extent(self, pixels: np.ndarray) -> slice:
        """Return the range of output pixels that samples on the source `pixels` affect."""
        # On short arrays, argmin and argmax have a fifth of the overhead of min and max.
        return slice(self.starts.item(pixels[pixels.argmin()]), self.stops.item(pixels[pixels.argmax()]))


@lru_cache(maxsize=16)
def _compute_axis_weights(source_length: int, target_length: int, sigma: float, radius: int) -> _AxisWeights:
    radius = min(radius, source_length - 1)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    kernel[kernel < 1e-15] = 0  # products of such small weights would be denormal floats, which are slow
    pixels = np.arange(source_length)
    if source_length == target_length:
        padded = np.pad(kernel.astype(np.float32), source_length - 1 - radius)
        weights = np.lib.stride_tricks.sliding_window_view(padded, source_length)[::-1]
    else:
        # An output pixel is the integral of the kernel between that pixel's two edges.
        edges = np.arange(target_length + 1) * (source_length / target_length) - (pixels[:, None] - radius)
        integral = np.interp(edges, np.arange(2 * radius + 2), np.append(0, np.cumsum(kernel)))
        weights = np.diff(integral, axis=1).astype(np.float32)
    starts = np.maximum(pixels - radius, 0) * target_length // source_length
    stops = -(-np.minimum(pixels + radius + 1, source_length) * target_length // source_length)
    return _AxisWeights(weights, starts, stops)


def disable_blas_threading() -> AbstractContextManager[object]:
    """Return a context manager that limits BLAS to one thread.

    The matrices are too small to benefit from threads, and oversubscribed DataLoader workers run five times slower.
    """
    blas = _get_blas_controller()
    is_multithreaded = any(library.num_threads > 1 for library in blas.lib_controllers)
    return blas.limit(limits=1) if is_multithreaded else nullcontext()


@lru_cache(maxsize=1)
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _find_peak(blocks: list[_Block]) -> float:
    return max((values.item(values.argmax()) for _, values in blocks), default=0)


class GazeMapRenderer:
    """Renders maps of `size` for a clip of `clip_size`. Both are (height, width); `size` defaults to `clip_size`."""

    def __init__(self, clip_size: Size, kernel: GaussianKernel, size: Size | None = None) -> None:
        self.clip_size, self.size = clip_size, validate_size("size", size or clip_size)
        sigma, radius = kernel.resolve_for_width(clip_size[1])
        self._y_axis = _compute_axis_weights(clip_size[0], self.size[0], sigma, radius)
        self._x_axis = _compute_axis_weights(clip_size[1], self.size[1], sigma, radius)
        self._max_band_height = max(16, _MAX_BAND_PIXELS // self.size[1])

    def to_clip_pixels(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert gaze coordinates from 0 to 1 into (columns, rows) in clip pixels."""
        return to_pixel_indices(x, self.clip_size[1]), to_pixel_indices(y, self.clip_size[0])

    def render_uint8(self, columns: np.ndarray, rows: np.ndarray, output: np.ndarray) -> slice:
        """Render one frame's samples, in clip pixels, into the zeroed uint8 `output`. Return the rows written."""
        if not len(rows):
            return slice(0, 0)
        blocks = self._compute_blocks(columns, rows)
        if len(blocks) == 1:  # the usual case for small maps, whose time is mostly Python's overhead
            ((region, values),) = blocks
            cv2.convertScaleAbs(values, output[region], 255 / values.item(values.argmax()))
            return region[0]
        scale = 255 / _find_peak(blocks)
        for region, values in blocks:
            cv2.convertScaleAbs(values, output[region], scale)
        return slice(min(band.start for (band, _), _ in blocks), max(band.stop for (band, _), _ in blocks))

    def render_float32(self, columns: np.ndarray, rows: np.ndarray, output: np.ndarray) -> None:
        """Render one frame's samples, in clip pixels, into the zeroed float32 `output`, with a peak of 1."""
        blocks = self._compute_blocks(columns, rows) if len(rows) else []
        peak = _find_peak(blocks)
        for region, values in blocks:
            np.divide(values, peak, out=output[region])

    def _compute_blocks(self, columns: np.ndarray, rows: np.ndarray) -> list[_Block]:
        if len(rows) * self.size[0] * self.size[1] <= _MAX_SINGLE_BLOCK_PRODUCTS:
            band, span = self._y_axis.get_extent(rows), self._x_axis.get_extent(columns)
            return [self._compute_block(columns, rows, band, span)]
        groups = self._group_by_columns(columns)
        return [block for group in groups for block in self._iter_bands(columns[group], rows[group])]

    def _compute_block(self, columns: np.ndarray, rows: np.ndarray, band: slice, span: slice) -> _Block:
        return (band, span), self._y_axis.weights[rows, band].T @ self._x_axis.weights[columns, span]

    def _group_by_columns(self, columns: np.ndarray) -> list[np.ndarray] | list[slice]:
        """Split the samples into groups whose kernels share no column, if the map is large enough to benefit."""
        if self._max_band_height >= self.size[0]:
            return [slice(None)]
        order = columns.argsort()
        is_gap = self._x_axis.starts[columns[order[1:]]] >= self._x_axis.stops[columns[order[:-1]]]
        return [order[start:stop] for start, stop in pairwise([0, *(is_gap.nonzero()[0] + 1).tolist(), len(order)])]

    def _iter_bands(self, columns: np.ndarray, rows: np.ndarray) -> Iterator[_Block]:
        """Yield horizontal bands, each computed from only the samples that affect it and cropped to their columns."""
        order, x_axis, y_axis = rows.argsort(), self._x_axis, self._y_axis
        columns, rows = columns[order], rows[order]
        starts, stops = y_axis.starts[rows], y_axis.stops[rows]
        height = min(self._max_band_height, max(_MIN_BAND_HEIGHT, _BAND_HEIGHT_TIMES_SAMPLES // len(rows)))
        for top in range(starts[0], bottom := int(stops[-1]), height):
            band = slice(top, min(top + height, bottom))
            samples = slice(stops.searchsorted(top, "right"), starts.searchsorted(band.stop))
            if len(band_columns := columns[samples]):
                yield self._compute_block(band_columns, rows[samples], band, x_axis.get_extent(band_columns))
