"""Splitting a recording into presentations, with labeled samples in screen pixels and times from the stimulus onset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import numpy as np

from drivegaze.dataset.cleaning import PreprocessingConfig
from drivegaze.gaze.alignment import convert_to_video_times_us, get_frame_start_us
from drivegaze.gaze.events import label_events
from drivegaze.logs import Presentation, Recording
from drivegaze.logs.recording import SAMPLE_DTYPE
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest
from drivegaze.video import Size

_FINGERPRINT_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class RecordedPresentation:
    """One presentation of a stimulus in one recording, with the location of its samples in a spill file."""

    log_path: Path
    subject: str
    has_subject_name: bool
    """False if the log names no participant, so that `subject` is derived from its path."""
    recording: str
    fingerprint: str | None
    """The result of `compute_fingerprint` for the recording."""
    rate_hz: float
    accuracy_deg: float | None
    latency_us: int
    screen: Size | None
    presentation: Presentation
    logged_fps: Fraction | None
    """The frame rate of the stimulus, if the log has a timestamp for each frame."""
    spill_path: Path
    first_sample: int
    sample_count: int
    is_frame_indexed: bool = False
    """True if the log has frame numbers instead of timestamps. Sample times then assume `NOMINAL_FPS` (30) and no
    latency, until `convert_frame_indexed_times` converts them."""

    @property
    def duration_us(self) -> int:
        """How long the stimulus was on screen."""
        return self.presentation.end_us - self.presentation.start_us

    def read_samples(self, intervals_us: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """Read the samples of each interval (start, exclusive end), measured from the stimulus onset."""
        if not self.sample_count:
            return [np.empty(0, SAMPLE_DTYPE) for _ in intervals_us]
        times_path = f"{self.spill_path}.times"  # a string, because memmap spends time resolving a Path
        times_us = np.memmap(times_path, np.int64, "r", self.first_sample * 8, self.sample_count)
        arrays = []
        with self.spill_path.open("rb") as file:
            for start, stop in times_us.searchsorted(intervals_us).tolist():
                file.seek((self.first_sample + start) * SAMPLE_DTYPE.itemsize)
                arrays.append(np.frombuffer(file.read((stop - start) * SAMPLE_DTYPE.itemsize), SAMPLE_DTYPE))
        return arrays


def compute_fingerprint(samples: np.ndarray) -> str | None:
    """Return a digest of the first valid samples, which identifies a recording in any export of it.

    Return None if those samples are too few or too uniform to distinguish recordings.
    """
    first_x = samples["x"][~np.isnan(samples["x"])][:_FINGERPRINT_SAMPLE_COUNT]
    is_distinctive = len(first_x) == _FINGERPRINT_SAMPLE_COUNT and len(np.unique(first_x)) > 4
    return compute_digest(first_x.round(4).tobytes()) if is_distinctive else None


def split_recording(
    log_path: Path, recording: Recording, cleaning: PreprocessingConfig
) -> Iterator[tuple[Presentation, Fraction | None, np.ndarray]]:
    """Yield each presentation of `recording` with its `logged_fps` and its samples.

    If the log has frame timestamps, sample times are converted to times in the video, as if playback had been exact.
    """
    if not recording.presentations:
        return
    samples, screen = recording.samples.copy(), recording.screen
    if recording.in_screen_fractions:
        if screen is None:
            raise InputError(
                f"{log_path} has gaze in fractions of the screen, but does not state the screen size. "
                "Pass --screen, as in --screen 1920x1080."
            )
        samples["x"] *= screen[1]
        samples["y"] *= screen[0]
    times_us = samples["time_us"] - (0 if recording.is_frame_indexed else cleaning.latency_us)
    widths = [presentation.picture.width for presentation in recording.presentations if presentation.picture]
    # Without a stimulus width or a screen size, the build fails later and asks for --screen.
    if cleaning.labels == "own" and (width := max(widths, default=screen[1] if screen else 0)):
        samples["event"] = label_events(times_us, samples["x"], samples["y"], width)
    for presentation in recording.presentations:
        start_us, timestamps = presentation.start_us, presentation.frame_timestamps
        rows = slice(*times_us.searchsorted([start_us, presentation.end_us]))
        selected = samples[rows].copy()
        if timestamps:
            selected["time_us"] = convert_to_video_times_us(times_us[rows], timestamps, presentation.end_us)
            duration_us = get_frame_start_us(int(timestamps.frames[-1]) + 1, timestamps.fps)
            presentation = replace(presentation, end_us=start_us + duration_us, end_known=False, frame_timestamps=None)
        else:
            selected["time_us"] = times_us[rows] - start_us
        yield presentation, timestamps.fps if timestamps else None, selected
