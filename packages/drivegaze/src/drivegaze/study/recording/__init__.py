"""Session recording: calibrate an eye tracker, play a playlist, and log the gaze and each frame's display time."""

from drivegaze.study.recording.session import SessionSummary, record

__all__ = ["SessionSummary", "record"]
