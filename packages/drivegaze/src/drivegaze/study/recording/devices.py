"""The screen and eye tracker of a session, and the detection of events that stop it."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from drivegaze.study.recording.screen import Screen
from drivegaze.study.recording.tracker import EyeTracker, SessionStoppedError

_SAMPLE_DELIVERY_TIMEOUT_S = 2.0


@dataclass
class RecordingDevices:
    """The `screen` and `tracker` of a session. A termination signal sets `interrupted`."""

    screen: Screen
    tracker: EyeTracker
    interrupted: threading.Event

    def poll_events(self) -> list[str]:
        """Return the pressed keys' names, or raise `SessionStoppedError` to stop. Call it in every session loop."""
        if self.interrupted.is_set():
            raise SessionStoppedError("the process was interrupted")
        self.tracker.buffer.check_connection(self.tracker.get_time_us())
        return self.screen.poll_events()

    def wait_for_samples(self, until_us: int) -> None:
        """Wait until the tracker has delivered the samples up to the timestamp `until_us`, or until the timeout."""
        buffer, deadline = self.tracker.buffer, time.monotonic() + _SAMPLE_DELIVERY_TIMEOUT_S
        while (buffer.latest_timestamp_us or 0) < until_us and time.monotonic() < deadline:
            time.sleep(0.005)


@contextmanager
def capture_termination_signals() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C, a hangup or a shutdown sets, so that no signal interrupts the closing of the log."""
    interrupted = threading.Event()
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if threading.current_thread() is threading.main_thread() else ()
    signal_ids = [getattr(signal, name) for name in names if hasattr(signal, name)]
    previous_handlers = {signal_id: signal.signal(signal_id, lambda *_: interrupted.set()) for signal_id in signal_ids}
    try:
        yield interrupted
    finally:
        for signal_id, handler in previous_handlers.items():
            signal.signal(signal_id, handler)
