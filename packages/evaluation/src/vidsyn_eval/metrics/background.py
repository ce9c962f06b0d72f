"""Background preservation: PSNR and SSIM between an edit and its source, outside the edited region."""

import cv2
import numpy as np

from drivegaze.video import Size

BOX_MARGIN = 0.25
"""The fraction of a box's width and height that is added on each side, since the new entity has a different shape."""
MIN_SQUARED_ERROR = 1 / 12
"""The mean squared error of 8-bit quantization. It limits the PSNR of identical pixels to 58.9 dB."""
_SSIM_WINDOW, _SSIM_SIGMA = (11, 11), 1.5
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2


def rasterize_padded_boxes(boxes: np.ndarray, size: Size) -> np.ndarray:
    """Return a bool (height, width) mask of `boxes` (count, 4), in fractions of the frame, padded by `BOX_MARGIN`."""
    margins = np.tile(boxes[:, 2:] - boxes[:, :2], 2) * [-BOX_MARGIN, -BOX_MARGIN, BOX_MARGIN, BOX_MARGIN]
    edges = (boxes + margins).clip(0, 1) * np.tile(size[::-1], 2)
    mask = np.zeros(size, bool)
    for left, top, right, bottom in np.hstack([np.floor(edges[:, :2]), np.ceil(edges[:, 2:])]).astype(int):
        mask[top:bottom, left:right] = True
    return mask


def compute_background_metrics(video: np.ndarray, source: np.ndarray, region: np.ndarray) -> tuple[float, float] | None:
    """Return PSNR in dB and SSIM of two uint8 (frames, height, width, 3) videos, outside a bool `region`.

    `region` is (frames, height, width). SSIM uses only windows that lie entirely in the background, and the result is
    None if there is no such window.
    """
    squared_error = pixel_count = ssim_sum = window_count = 0.0
    kernel = np.ones(_SSIM_WINDOW, np.uint8)
    for frame, source_frame, mask in zip(video, source, region, strict=True):
        background = (~mask).view(np.uint8)
        squared_error += cv2.norm(frame, source_frame, cv2.NORM_L2SQR, background)
        pixel_count += cv2.countNonZero(background)
        centers = cv2.erode(background, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=[0])
        center_count = cv2.countNonZero(centers)
        ssim_sum += center_count * sum(cv2.mean(_compute_ssim_map(frame, source_frame), centers)) / 3
        window_count += center_count
    if not window_count:
        return None
    psnr_db = 10 * np.log10(255**2 / max(squared_error / pixel_count / 3, MIN_SQUARED_ERROR))
    return float(psnr_db), ssim_sum / window_count


def _compute_ssim_map(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Apply equation 13 of Wang et al. (2004) to each channel."""
    x, y = first.astype(np.float32), second.astype(np.float32)
    mean_x, mean_y, squares, product = (
        cv2.GaussianBlur(image, _SSIM_WINDOW, _SSIM_SIGMA) for image in (x, y, x * x + y * y, x * y)
    )
    mean_product, mean_squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    numerator = (2 * mean_product + _C1) * (2 * (product - mean_product) + _C2)
    return np.asarray(numerator / ((mean_squares + _C1) * (squares - mean_squares + _C2)))
