"""Conversion of tensors, arrays and images to maps of shape (height, width), and checks of their values."""

from typing import Any

import cv2
import numpy as np

from drivegaze.gaze.maps import MAX_SIDE_PX
from drivegaze.utils.errors import InputError

_NATIVE_DTYPES = (np.uint8, np.uint16, np.float32, np.float64)
_MAX_UNDERSHOOT = 0.25
"""The most negative value that interpolation or regression noise explains, as a fraction of a map's maximum."""
_MAX_CHANNEL_DIFFERENCE = 16 / 255
"""The largest difference between channels that compression explains, as a fraction of the maximum pixel value."""


def as_array(values: Any) -> np.ndarray:
    """Convert `values`, which may be a tensor on any device, to an array without importing torch."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    return np.asarray(values)


def as_map(values: Any, name: object) -> np.ndarray:
    """Convert `values` losslessly to (height, width), removing a channel axis of size 1. Errors begin with `name`."""
    array = as_array(values)
    if array.ndim == 3 and 1 in (array.shape[0], array.shape[2]):
        array = array[0] if array.shape[0] == 1 else array[..., 0]
    if array.ndim != 2 or array.dtype.kind not in "buif" or not all(0 < side <= MAX_SIDE_PX for side in array.shape):
        raise InputError(
            f"{name} must be a numeric (height, width) array with sides of 1 to {MAX_SIDE_PX} pixels, "
            f"got {array.dtype} of shape {array.shape}."
        )
    return np.ascontiguousarray(array, None if array.dtype in _NATIVE_DTYPES else np.float64)


def is_finite(image: np.ndarray) -> bool:
    """Return whether `image` is free of NaN, infinity and values whose sum of squares would overflow."""
    return image.dtype.kind == "u" or -1e150 < float(image.min()) <= float(image.max()) < 1e150


def is_density(min_value: float, max_value: float) -> bool:
    """Return whether a map with these extremes can be a density. A strongly negative minimum suggests logits."""
    return -float(min_value) <= _MAX_UNDERSHOOT * float(max_value)


def exponentiate_log_density(image: np.ndarray) -> np.ndarray:
    """Convert log densities or logits to a float64 density with a peak of 1."""
    with np.errstate(invalid="ignore"):
        return np.exp(image.astype(np.float64) - image.max())


def extract_grayscale(image: np.ndarray) -> np.ndarray | None:
    """Return the green channel (height, width) of an RGB(A) or BGR(A) `image`, or a 2D `image` unchanged.

    The result is None if the image has color or a varying alpha channel.
    """
    if image.ndim == 2:
        return image
    first, green, third, *alpha = cv2.split(image)
    max_value = np.iinfo(image.dtype).max if image.dtype.kind in "ui" else np.abs(green).max()
    difference = max(cv2.absdiff(first, green).max(), cv2.absdiff(third, green).max())
    return None if difference > _MAX_CHANNEL_DIFFERENCE * max_value or any(map(np.ptp, alpha)) else green
