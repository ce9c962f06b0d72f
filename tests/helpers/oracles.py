"""Reference implementations that use other libraries, for comparison with the product's results."""

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter


def compute_reference_map(x, y, clip_size, sigma, radius=None, size=None):
    """Return the gaze map that docs/method.md defines, in float64 from 0 to 255. `x` and `y` are from 0 to 1."""
    height, width = clip_size
    counts = np.zeros(clip_size)
    rows = np.floor(np.asarray(y, np.float32).astype(float) * height + 1e-3).astype(int).clip(max=height - 1)
    columns = np.floor(np.asarray(x, np.float32).astype(float) * width + 1e-3).astype(int).clip(max=width - 1)
    np.add.at(counts, (rows, columns), 1)
    blurred = gaussian_filter(counts, sigma, mode="constant", radius=radius)
    if size:
        blurred = cv2.resize(blurred, size[::-1], interpolation=cv2.INTER_AREA)
    return blurred * 255 / blurred.max() if blurred.any() else blurred
