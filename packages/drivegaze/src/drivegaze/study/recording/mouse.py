"""A simulated eye tracker that reports the mouse pointer as the gaze."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from drivegaze.study.recording.tracker import DisplayArea, EyeSample, GazeSample, SampleBuffer, ScreenPoint
from drivegaze.video import Size

_SCREEN_WIDTH_MM, _EYE_DISTANCE_MM = 530.0, 650.0
_UNKNOWN_POSITION = (math.nan, math.nan, math.nan)


class MouseTracker:
    """Implements `EyeTracker` and `Calibration`, assuming a 24-inch screen at a distance of 65 cm."""

    def __init__(self, get_pointer: Callable[[], ScreenPoint], screen_size: Size, rate_hz: float) -> None:
        self._get_pointer, self.rate_hz = get_pointer, rate_hz
        right, top = _SCREEN_WIDTH_MM / 2, _SCREEN_WIDTH_MM / 2 * screen_size[0] / screen_size[1]
        self.area = DisplayArea((-right, top, 0), (right, top, 0), (-right, -top, 0))
        self.metadata: dict[str, Any] = {"model": "mouse"}
        self.buffer = SampleBuffer()

    def get_time_us(self) -> int:
        return time.perf_counter_ns() // 1000

    @contextmanager
    def start_streaming(self) -> Iterator[None]:
        stop_event = threading.Event()
        thread = threading.Thread(target=self._generate_samples, args=(stop_event,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def _generate_samples(self, stop_event: threading.Event) -> None:
        next_sample_us = float(self.get_time_us())
        while not stop_event.wait(1 / self.rate_hz):
            x, y = self._get_pointer()
            self.buffer.eye_positions = [(1 - x + offset, y, 0.5) for offset in (0.08, -0.08)]
            eye = EyeSample((x, y), _UNKNOWN_POSITION, True, math.nan, False, (0, 0, _EYE_DISTANCE_MM), True)
            now_us = self.get_time_us()
            while next_sample_us <= now_us:  # on some systems the timer resolution exceeds the sampling period
                self.buffer.add_sample(GazeSample(round(next_sample_us), round(next_sample_us), eye, eye))
                next_sample_us += 1e6 / self.rate_hz

    @contextmanager
    def start_calibration(self) -> Iterator["MouseTracker"]:
        yield self

    def collect_point(self, target: ScreenPoint) -> bool:
        return True

    def compute_and_apply(self) -> tuple[bool, dict[str, Any]]:
        return True, {"status": "rehearsed", "points": []}
