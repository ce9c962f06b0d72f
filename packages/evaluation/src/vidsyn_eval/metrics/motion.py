"""Motion magnitude and the detection of frozen videos, which have a perfect temporal consistency (TempC)."""

from itertools import pairwise

import cv2
import numpy as np

from drivegaze.video import resize_image

FLOW_SIZE = (224, 224)
FROZEN_PX = 0.01
"""A video whose mean optical flow is below this value, in pixels per frame, is frozen."""
FROZEN_CONTRAST_FRACTION, FROZEN_GRAY_LEVELS = 0.06, 2
"""A video is also frozen if no thumbnail pixel varies by more than the larger of these two tolerances."""
THUMBNAIL_SIZE = (32, 32)


def create_thumbnails(frames: np.ndarray) -> np.ndarray:
    """Return float32 (frames, 32, 32): the area-averaged gray levels of uint8 (frames, height, width, 3)."""
    gray_frames = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32) for frame in frames)
    return np.stack([cv2.resize(gray, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for gray in gray_frames])


def is_frozen(frames: np.ndarray, motion_px: float) -> bool:
    """Return whether uint8 (frames, height, width, 3), whose mean optical flow is `motion_px`, is static.

    Optical flow detects codec noise on smooth content as motion. Thumbnails average that noise out, while real
    motion accumulates over the frames. Changes of overall brightness do not count as motion.
    """
    thumbnails = create_thumbnails(frames)
    thumbnails -= np.median(thumbnails - thumbnails[0], axis=(1, 2), keepdims=True)
    tolerance = max(FROZEN_CONTRAST_FRACTION * np.ptp(thumbnails[0]), FROZEN_GRAY_LEVELS)
    return bool(motion_px < FROZEN_PX or np.ptp(thumbnails, axis=0).max() <= tolerance)


def compute_mean_flow(frames: np.ndarray) -> float:
    """Return the mean optical flow, in pixels per frame, of uint8 (frames, height, width, 3) resized to 224x224."""
    gray_frames = [resize_image(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), FLOW_SIZE) for frame in frames]
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    flows = (estimator.calc(before, after, np.empty(0, np.float32)) for before, after in pairwise(gray_frames))
    return float(np.mean([np.hypot(flow[..., 0], flow[..., 1]).mean() for flow in flows]))
