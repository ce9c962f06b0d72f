"""Parses the MSG lines of an EyeLink file: screen bounds, validations, video frames and experiment messages."""

import re
from dataclasses import dataclass, field

import numpy as np

from drivegaze.gaze.stimulus import Rectangle
from drivegaze.logs.recording import Message, Presentation, UnusableReason, compute_median_interval_us, round_size
from drivegaze.tables.values import parse_number
from drivegaze.video import Size

# An integer between the time and the text is an offset: the event happened that many milliseconds earlier.
_MSG_LINE = re.compile(r"\s*MSG\s+(\d{1,12}(?:[.,]\d+)?)(?:\s+([-+]?\d{1,9})(?=\s+\S))?(?:\s+(.*))?", re.IGNORECASE)
_COORDS = re.compile(r"(GAZE|DISPLAY)_COORDS[\s=]+" + r",?\s+".join([r"(-?\d{1,5}(?:[.,]\d+)?)"] * 4), re.IGNORECASE)
_VALIDATION = re.compile(
    r"!CAL VALIDATION .*\b([LR])(?:EFT|IGHT)\s+\w+\s+ERROR\s+(\d{1,3}[.,]\d+)\s+avg", re.IGNORECASE
)
_VFRAME = re.compile(
    r"!V VFRAME\s+(\d{1,9})\s+(-?\d{1,5})\s+(-?\d{1,5})\s+(.+?)(?: resize (\d{1,5}) (\d{1,5}))?", re.IGNORECASE
)
_TRACKER_MESSAGE = re.compile(
    r"!CAL|!MODE|VALIDATE |DRIFTCORRECT |RECCFG |ELCL|THRESHOLDS |CAMERA_LENS|PUPIL_DATA_TYPE", re.IGNORECASE
)
_TIMING_TOLERANCE_FRAMES = 5


@dataclass
class _Playback:
    """The consecutive VFRAME messages of one video file."""

    name: str
    top_left: tuple[int, int]
    size: Size | None
    frames: list[int] = field(default_factory=list)
    times_us: list[int] = field(default_factory=list)
    has_moved: bool = False


class MessageParser:
    """Accumulates the contents of MSG lines. `messages` holds the experiment software's messages."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.accuracy_deg_by_eye: dict[str, float] = {}
        """The mean error of the latest validation, by `L` or `R`."""
        self._bounds_by_keyword: dict[str, tuple[float, ...]] = {}
        self._playbacks: list[_Playback] = []

    @property
    def screen_bounds(self) -> tuple[float, ...] | None:
        """The most recently stated left, top, right and bottom of the screen, in gaze coordinates."""
        return self._bounds_by_keyword.get("GAZE") or self._bounds_by_keyword.get("DISPLAY")

    def parse_line(self, line: str) -> None:
        """Parse one MSG line, and raise `ValueError` if it is malformed."""
        if not (parts := _MSG_LINE.fullmatch(line.rstrip())):
            raise ValueError(line)
        time_us, text = round(((parse_number(parts[1]) or 0) - int(parts[2] or 0)) * 1000), parts[3] or ""
        if match := _VFRAME.fullmatch(text):
            self._add_frame(time_us, match)
        elif match := _COORDS.match(text):
            left, top, right, bottom = bounds = tuple(parse_number(value) or 0.0 for value in match.groups()[1:])
            if min(abs(right - left), abs(bottom - top)) >= 2:
                self._bounds_by_keyword[match[1].upper()] = bounds
        elif match := _VALIDATION.match(text):
            self.accuracy_deg_by_eye[match[1].upper()] = parse_number(match[2]) or 0.0
        elif text and not _TRACKER_MESSAGE.match(text):
            self.messages.append(Message(time_us, text))

    def _add_frame(self, time_us: int, match: re.Match[str]) -> None:
        frame, top_left = int(match[1]), (int(match[2]), int(match[3]))
        name = re.sub(r"(?i)\.xvd$", "", re.split(r"[\\/]", match[4])[-1])  # Experiment Builder converts videos to XVD
        if not self._playbacks or self._playbacks[-1].name != name or frame < self._playbacks[-1].frames[-1]:
            self._playbacks.append(_Playback(name, top_left, round_size(int(match[6] or 0), int(match[5] or 0))))
        playback = self._playbacks[-1]
        playback.has_moved |= top_left != playback.top_left
        if not playback.frames or frame > playback.frames[-1]:
            playback.frames.append(frame)
            playback.times_us.append(time_us)

    def build_presentations(self, screen: Size | None) -> list[Presentation]:
        """Return a presentation for each sequence of VFRAME messages."""
        presentations = (_build_presentation(playback, screen) for playback in self._playbacks)
        return [presentation for presentation in presentations if presentation.start_us < presentation.end_us]


def _build_presentation(playback: _Playback, screen: Size | None) -> Presentation:
    frames, times_us = np.array(playback.frames), np.array(playback.times_us)
    (left, top), interval_us = playback.top_left, compute_median_interval_us(times_us)
    constant_rate_times_us = np.interp(frames, frames[[0, -1]], times_us[[0, -1]])
    unusable_reason = None
    if frames[0] > 1:
        unusable_reason = UnusableReason.MISSING_START
    elif playback.has_moved:
        unusable_reason = UnusableReason.MOVING_STIMULUS
    elif np.abs(times_us - constant_rate_times_us).max() > _TIMING_TOLERANCE_FRAMES * interval_us:
        unusable_reason = UnusableReason.PLAYBACK_STALLED
    # VFRAME rarely has a size. Without one, the video is assumed to be centered, which the build summary reports.
    centered_size = round_size(screen[0] - 2 * top, screen[1] - 2 * left) if screen and (left or top) else None
    return Presentation(
        playback.name,
        int(times_us[0]),
        int(times_us[-1]) + interval_us,
        playback.name,
        Rectangle(left, top, playback.size[1], playback.size[0]) if playback.size else None,
        display_size=playback.size or centered_size,
        end_known=False,
        unusable=unusable_reason,
    )
