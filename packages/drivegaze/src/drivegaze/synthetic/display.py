"""The simulated hardware: a 24-inch screen that shows the stimulus scaled to fit, and a 250 Hz eye tracker."""

from dataclasses import dataclass

import numpy as np

from drivegaze.video import Size

SCREEN_PX = (1920, 1080)
PIXEL_PITCH_MM = 0.275
EYE_DISTANCE_MM = 630.0
PX_PER_DEGREE = float(EYE_DISTANCE_MM * np.tan(np.radians(1)) / PIXEL_PITCH_MM)
RATE_HZ = 250


@dataclass(frozen=True)
class StimulusRect:
    """The video's size, and the size and top left corner of its rectangle on the screen. All pairs are (x, y)."""

    video_size_px: np.ndarray
    size_px: np.ndarray
    origin_px: np.ndarray

    @classmethod
    def fit_to_screen(cls, size: Size) -> "StimulusRect":
        """Center a video of `size` (height, width) on the screen, at the largest scale that fits."""
        video_size_px = np.array(size[::-1])
        size_px = np.rint(video_size_px * (SCREEN_PX / video_size_px).min()).astype(int)
        return cls(video_size_px, size_px, (SCREEN_PX - size_px) // 2)

    def to_screen_px(self, fractions: np.ndarray) -> np.ndarray:
        """Convert `fractions` (..., 2) of the stimulus to screen pixels."""
        return self.origin_px + fractions * self.size_px

    def to_fractions(self, screen_px: np.ndarray) -> np.ndarray:
        """Convert `screen_px` (..., 2) to fractions of the stimulus, which are NaN outside it."""
        fractions = (screen_px - self.origin_px) / self.size_px
        return np.where(((fractions >= 0) & (fractions <= 1)).all(axis=-1, keepdims=True), fractions, np.nan)
