"""Content fingerprints, which identify the real window that a generated video was made from."""

import cv2
import numpy as np

from vidsyn_eval.metrics.motion import create_thumbnails

MIN_CORRELATION = 0.6
"""Ten unrelated dashcam clips correlate by at most 0.21. Local edits exceed this threshold unless they are large."""
_BLUR_SIGMA_PX = 1.5


def compute_fingerprint(frames: np.ndarray) -> np.ndarray:
    """Return a unit vector of the high frequencies of the first, middle and last of uint8 RGB `frames`.

    Low frequencies are removed, because all dashcam frames share a bright sky above a dark road.
    """
    thumbnails = create_thumbnails(frames[[0, len(frames) // 2, -1]])
    detail = np.stack([image - cv2.GaussianBlur(image, (0, 0), _BLUR_SIGMA_PX) for image in thumbnails]).ravel()
    return detail / max(float(np.linalg.norm(detail)), 1.0)
