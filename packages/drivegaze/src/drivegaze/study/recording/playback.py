"""Real-time video playback, with a logged timestamp for each displayed frame."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import numpy as np

from drivegaze.study.recording.devices import RecordingDevices
from drivegaze.study.recording.screen import BLACK, Screen
from drivegaze.study.recording.tracker import SessionStoppedError
from drivegaze.study.recording.writer import SessionLogWriter
from drivegaze.utils.errors import InputError
from drivegaze.video import iter_frames

INITIAL_BLANK_S = 1.0
_PREFETCH_FRAME_COUNT = 16
_STALL_THRESHOLD_US = 200_000
"""After a longer delay, playback resumes without dropping frames, so that the subject does not miss the collision."""
_POLL_INTERVAL_S = 0.004

FrameQueue = queue.Queue[np.ndarray | Exception]


@contextmanager
def prefetch_frames(video_path: Path, screen: Screen) -> Iterator[FrameQueue]:
    """Yield a queue that a thread fills with frames prepared for `screen`, followed by the exception if one occurs."""
    frames, stop_event = FrameQueue(_PREFETCH_FRAME_COUNT), threading.Event()

    def decode_video() -> None:
        try:
            for frame in iter_frames(video_path):
                frames.put(screen.prepare_frame(frame))
                if stop_event.is_set():
                    return
        except Exception as error:
            frames.put(error)

    thread = threading.Thread(target=decode_video, daemon=True)
    thread.start()
    try:
        yield frames
    finally:
        stop_event.set()
        while not frames.empty():  # unblocks the thread's last `put`
            frames.get()
        thread.join()


@dataclass
class VideoPlayer:
    """Displays `num_frames` of `frames` at `fps`. `position` is the index after the last displayed frame."""

    devices: RecordingDevices
    writer: SessionLogWriter
    frames: FrameQueue
    num_frames: int
    fps: Fraction
    position: int = 0
    dropped_frame_count: int = 0
    stall_duration_us: int = 0
    warnings: list[str] = field(default_factory=list)
    _had_focus: bool = True

    def play_video(self) -> None:
        """Play every frame, and return when the last one has been displayed for one frame period."""
        screen, get_time_us = self.devices.screen, self.devices.tracker.get_time_us
        period_us = float(1_000_000 / self.fps)
        # A buffer swap takes effect at the next refresh, so requesting it half a refresh early minimizes the error.
        lead_us = min(period_us, 1e6 / (screen.refresh_hz or 60)) / 2
        screen.fill_background(BLACK)
        screen.swap_buffers()
        self._wait_until(get_time_us() + INITIAL_BLANK_S * 1e6)
        due_us: float | None = None
        for index in range(self.num_frames):
            frame = self._get_next_frame()
            if due_us is not None:
                due_us += period_us
                if period_us <= get_time_us() - due_us < _STALL_THRESHOLD_US and not self.frames.empty():
                    self.dropped_frame_count += 1
                    continue
            screen.draw_frame(frame)
            self._wait_until((due_us or 0) - lead_us)
            screen.swap_buffers()
            display_us = get_time_us()
            self.writer.log_frame(index, display_us)
            self.position = index + 1
            if due_us is None or display_us - due_us >= _STALL_THRESHOLD_US:
                self.stall_duration_us += round(display_us - (due_us or display_us))
                due_us = display_us
        self._wait_until(max(due_us or 0, display_us) + period_us - lead_us)

    def _get_next_frame(self) -> np.ndarray:
        while True:
            try:
                item = self.frames.get(timeout=_POLL_INTERVAL_S)
            except queue.Empty:
                self._handle_events()
                continue
            if isinstance(item, Exception):
                raise SessionStoppedError(str(item).rstrip(".")) if isinstance(item, InputError) else item
            return item

    def _wait_until(self, time_us: float) -> None:
        self._handle_events()
        while (remaining_s := (time_us - self.devices.tracker.get_time_us()) / 1e6) > 0:
            time.sleep(min(remaining_s, _POLL_INTERVAL_S))
            if remaining_s > _POLL_INTERVAL_S:
                self._handle_events()

    def _handle_events(self) -> None:
        """Raise if the session must stop, block while the window is hidden, and log pending warnings."""
        screen, tracker, is_paused = self.devices.screen, self.devices.tracker, False
        while True:
            self.devices.poll_events()
            if self.writer.error_message:
                raise SessionStoppedError(self.writer.error_message)
            if not screen.is_hidden:
                break
            if not is_paused:
                self.writer.log_event("pause", tracker.get_time_us())
                is_paused = True
            time.sleep(_POLL_INTERVAL_S)
        screen.check_size()
        pending_warnings = tracker.buffer.warnings
        if self._had_focus and not screen.has_focus:
            pending_warnings.append(f"the window lost the focus at frame {self.position}, and may have been hidden")
        self._had_focus = screen.has_focus
        while pending_warnings:
            self.warnings.append(pending_warnings.popleft())
            self.writer.log_event("warning", tracker.get_time_us(), {"text": self.warnings[-1]})
