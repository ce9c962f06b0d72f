"""The interface of an eye tracker, and the samples that it delivers."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from drivegaze.logs.recording import average_eyes
from drivegaze.utils.errors import InputError

ScreenPoint = tuple[float, float]
"""(x, y) in fractions of the screen, from its top left corner."""
Point3D = tuple[float, float, float]

_STREAM_TIMEOUT_US = 5_000_000
_BUFFER_CAPACITY = 10_000


class SessionStoppedError(InputError):
    """The session stopped before the end of its video."""


class EyeSample(NamedTuple):
    """The measurements of one eye, in the order of the session log's columns."""

    gaze: ScreenPoint
    point_mm: Point3D
    valid: bool
    pupil_mm: float
    pupil_valid: bool
    origin_mm: Point3D
    origin_valid: bool


class GazeSample(NamedTuple):
    """Both eyes at one instant, with timestamps from the computer's clock and from the device's."""

    time_us: int
    device_time_us: int
    left: EyeSample
    right: EyeSample


def compute_mean_gaze(samples: list[GazeSample]) -> tuple[np.ndarray, np.ndarray]:
    """Return the valid eyes' mean gaze (samples, 2) and position (samples, 3) in mm, or NaN where neither is valid."""
    eyes = np.full((2, len(samples), 5), np.nan)
    for index, sample in enumerate(samples):
        for side, eye in enumerate((sample.left, sample.right)):
            if eye.valid and eye.origin_valid:
                eyes[side, index] = *eye.gaze, *eye.origin_mm
    means = average_eyes(*eyes)
    return means[:, :2], means[:, 2:]


@dataclass(frozen=True)
class DisplayArea:
    """The corners of the screen in the tracker's coordinate system, in millimeters. The fields are JSON keys."""

    top_left: Point3D
    top_right: Point3D
    bottom_left: Point3D

    @property
    def _edge_vectors(self) -> np.ndarray:
        return np.subtract([self.top_right, self.bottom_left], self.top_left)

    @property
    def size_mm(self) -> tuple[float, float]:
        """The width and height of the screen."""
        width, height = np.linalg.norm(self._edge_vectors, axis=1).round(1).tolist()
        return width, height

    def to_mm(self, points: np.ndarray | ScreenPoint) -> np.ndarray:
        """Convert `points` (..., 2) in fractions of the screen to the tracker's coordinates (..., 3)."""
        return np.add(self.top_left, np.asarray(points) @ self._edge_vectors)


class SampleBuffer:
    """Receives samples, warnings and errors on the tracker's thread, which `on_sample` must not block."""

    def __init__(self) -> None:
        self.on_sample: Callable[[GazeSample], None] | None = None
        self.eye_positions: list[Point3D] = []
        """The detected eyes, in fractions of the tracking volume. x increases toward the subject's left."""
        self.warnings: deque[str] = deque()
        self.error_message: str | None = None
        self.latest_timestamp_us: int | None = None
        self._recent_samples: deque[GazeSample] = deque(maxlen=_BUFFER_CAPACITY)
        self._last_activity: tuple[int | None, int] | None = None
        """The value of `latest_timestamp_us` at the last check, and the time at which that value was first observed."""

    def add_sample(self, sample: GazeSample) -> None:
        self._recent_samples.append(sample)
        if on_sample := self.on_sample:
            on_sample(sample)
        self.latest_timestamp_us = sample.time_us

    def get_samples(self, start_us: int, end_us: int) -> list[GazeSample]:
        """Return the buffered samples with `start_us <= time_us < end_us`."""
        return [sample for sample in self._recent_samples.copy() if start_us <= sample.time_us < end_us]

    def check_connection(self, now_us: int) -> None:
        """Raise `SessionStoppedError` on an error or a timeout. Trackers send samples even if they detect no eyes."""
        if self._last_activity is None or self._last_activity[0] != self.latest_timestamp_us:
            self._last_activity = self.latest_timestamp_us, now_us
        if self.error_message or now_us - self._last_activity[1] > _STREAM_TIMEOUT_US:
            raise SessionStoppedError(self.error_message or "the tracker sends no samples; check its cable")


class Calibration(Protocol):
    """A calibration that is in progress."""

    def collect_point(self, target: ScreenPoint) -> bool:
        """Collect gaze while the subject fixates `target`, and return whether that succeeded."""

    def compute_and_apply(self) -> tuple[bool, dict[str, Any]]:
        """Finish the calibration, and return whether it succeeded and the details for the session log."""


class EyeTracker(Protocol):
    """A source of gaze samples. `metadata` describes the device in the session log."""

    buffer: SampleBuffer
    area: DisplayArea
    rate_hz: float
    metadata: dict[str, Any]

    def get_time_us(self) -> int:
        """Return the current time on the clock of `GazeSample.time_us`."""

    def start_streaming(self) -> AbstractContextManager[None]:
        """Deliver samples to `buffer` until the context exits."""

    def start_calibration(self) -> AbstractContextManager[Calibration]:
        """Keep the tracker in calibration mode until the context exits."""
