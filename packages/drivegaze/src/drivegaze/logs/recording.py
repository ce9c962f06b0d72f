"""The data structures that every log reader returns, and helpers for building them."""

import hashlib
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from drivegaze.gaze.sampling_times import estimate_sampling_rate_hz
from drivegaze.gaze.stimulus import FrameTimestamps, Rectangle
from drivegaze.logs.timestamps import compute_median
from drivegaze.video import Size

SAMPLE_DTYPE = np.dtype([("time_us", "<i8"), ("x", "<f8"), ("y", "<f8"), ("event", "u1")])
"""The time on the log's clock, the gaze position (NaN if lost), and the log's eye movement label."""
NOMINAL_FPS = 30
"""The frame rate at which frame numbers are converted to times, for a log that has no timestamps."""


class UnusableReason(str, Enum):
    """The reason why the samples of a presentation cannot be mapped to the frames of a video."""

    MISSING_START = "its start is not in the log"
    MISSING_NAME = "it has no name; export the event values or the stimulus name"
    UNDECODABLE_NAME = "its name is not UTF-8 text; save the log with the UTF-8 encoding"
    MOVING_STIMULUS = "the stimulus moves on the screen"
    SINGLE_SAMPLE = "it is named on a single sample; if that marks its onset, use --onsets"
    RECORDING_PAUSED = "the recording pauses for over a second, so the video's position is unknown; use --onsets"
    PLAYBACK_STALLED = "its VFRAME messages show that playback stalled"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Presentation:
    """One interval during which a stimulus was on the screen.

    Attributes:
        stimulus: The name of the clip or playlist.
        start_us: The onset, in microseconds on the log's clock.
        end_us: The exclusive end, on the same clock.
        media: The name of the media file, if the log has it.
        picture: The stimulus rectangle (left, top, width, height) in screen pixels, or None if the log omits it.
        media_size: The original (height, width) of the media file in pixels, if the log has it.
        display_size: The (height, width) of the stimulus in screen pixels. A log may have this without `picture`.
        end_known: False if the log has no end time, so that `end_us` is only the last time that it covers.
        unusable: The reason why the samples cannot be mapped to frames, or None if they can.
        open_ended: Whether only the onset is known. The stimulus then lasts as long as its video, up to `end_us`.
        frame_timestamps: The display time of every frame, if the log has them. The first one equals `start_us`.
    """

    stimulus: str
    start_us: int
    end_us: int
    media: str | None = None
    picture: Rectangle | None = None
    media_size: Size | None = None
    display_size: Size | None = None
    end_known: bool = True
    unusable: UnusableReason | None = None
    open_ended: bool = False
    frame_timestamps: FrameTimestamps | None = None


class Message(NamedTuple):
    """A text that the experiment software wrote into the log, with its time on the log's clock."""

    time_us: int
    text: str


@dataclass(frozen=True)
class Recording:
    """The gaze samples of one subject on one continuous clock, and the stimuli that were presented.

    Attributes:
        subject: The subject's name, or an empty string if the log has none.
        name: The recording's name in the log, or otherwise a digest of its first gaze positions.
        samples: A structured array of shape (samples,) in time order. Its fields are `time_us`, `x` and `y` (NaN if
            lost), and `event`, an index into `drivegaze.gaze.events.EVENT_NAMES`. Gaze is in screen pixels from the
            top left corner, unless `in_screen_fractions` or `in_picture_fractions` is true.
        presentations: The stimuli that were on the screen, in time order.
        screen: The (height, width) of the screen in pixels, if known.
        notes: Warnings about what the reader skipped or assumed.
        in_screen_fractions: Whether gaze is in fractions of the screen. Stimulus rectangles remain in pixels.
        accuracy_deg: The mean validation error in degrees, if the log has it.
        format: The name of the log's format.
        clock: The name of the time column or clock. Onsets must be on this clock.
        messages: The log's events and messages, which `onset_message` is matched against.
        in_picture_fractions: Whether gaze is in fractions of the stimulus, so that every rectangle is (0, 0, 1, 1).
        is_frame_indexed: Whether the log has frame numbers instead of times. Times are then those of a video at
            `NOMINAL_FPS` that starts at 0.
        has_stimulus_names: Whether the log states what was on the screen, even if that was only a calibration.
    """

    subject: str
    name: str
    samples: np.ndarray
    presentations: list[Presentation]
    screen: Size | None = None
    notes: list[str] = field(default_factory=list)
    in_screen_fractions: bool = False
    accuracy_deg: float | None = None
    format: str = ""
    clock: str = ""
    messages: list[Message] = field(default_factory=list)
    in_picture_fractions: bool = False
    is_frame_indexed: bool = False
    has_stimulus_names: bool = False

    @property
    def rate_hz(self) -> float:
        """The sampling rate, estimated from the timestamps."""
        return estimate_sampling_rate_hz(self.samples["time_us"])


def compute_end_us(times_us: np.ndarray) -> int:
    """Return the time that is one median interval after the last of `times_us`."""
    return int(times_us.max()) + compute_median_interval_us(times_us)


def compute_median_interval_us(times_us: np.ndarray) -> int:
    """Return the median difference between consecutive times, with a minimum of 1."""
    return max(1, int(compute_median(times_us[1:] - times_us[:-1]))) if len(times_us) > 1 else 1


def average_eyes(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the elementwise mean of `left` and `right`, or the value of one eye where the other is NaN."""
    return (np.fmin(left, right) + np.fmax(left, right)) / 2


def create_samples(x: np.ndarray, y: np.ndarray, event: np.ndarray | int) -> np.ndarray:
    """Return a structured array of samples with times of 0. If either coordinate is NaN, both become NaN."""
    samples, is_lost = np.zeros(len(x), SAMPLE_DTYPE), np.isnan(x) | np.isnan(y)
    samples["x"], samples["y"], samples["event"] = np.where(is_lost, np.nan, x), np.where(is_lost, np.nan, y), event
    return samples


def derive_recording_name(samples: np.ndarray) -> str:
    """Return a digest of the first gaze positions, which is the same for a truncated export of the recording."""
    return hashlib.sha256(samples["x"][~np.isnan(samples["x"])][:64].tobytes()).hexdigest()[:12]


def round_size(height: float, width: float) -> Size | None:
    """Return (height, width) as integers, or None if either is NaN or less than 1."""
    return (round(height), round(width)) if height >= 1 and width >= 1 else None
