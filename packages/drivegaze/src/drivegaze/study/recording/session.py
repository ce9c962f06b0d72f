"""`record`, which runs one session from calibration to the closed log file."""

import logging
import re
import shutil
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime, timedelta
from fractions import Fraction
from pathlib import Path

from drivegaze.gaze.alignment import parse_frame_rate
from drivegaze.logs.session_log import SESSION_FORMAT_VERSION, SESSION_SUFFIX, SIMULATION_SUFFIX, SessionSetup
from drivegaze.study.recording.calibration import Calibrator
from drivegaze.study.recording.devices import RecordingDevices, capture_termination_signals
from drivegaze.study.recording.mouse import MouseTracker
from drivegaze.study.recording.playback import VideoPlayer, prefetch_frames
from drivegaze.study.recording.playlist_selection import check_rest_period, find_previous_sessions, select_playlist
from drivegaze.study.recording.screen import BLACK, open_screen
from drivegaze.study.recording.tobii import TobiiTracker
from drivegaze.study.recording.tracker import SessionStoppedError
from drivegaze.study.recording.validation import ValidationResult
from drivegaze.study.recording.writer import BYTES_PER_ROW, SessionLogWriter
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count
from drivegaze.utils.files import PathLike
from drivegaze.video import VideoInfo, read_video_info

logger = logging.getLogger(__name__)

_MAX_SUBJECT_LENGTH = 100


@dataclass(frozen=True)
class SessionSummary:
    """The result of `record`. `path` is the session log."""

    path: Path
    subject: str
    stimulus: str
    is_simulation: bool
    validation: ValidationResult
    sample_count: int
    valid_sample_count: int
    """The count of samples in which at least one eye is valid."""
    num_frames: int
    dropped_frame_count: int
    stall_duration_s: float
    rate_hz: float
    """The measured sampling rate, which CPU load or a faulty cable can lower below the configured one."""
    warnings: list[str]

    def __str__(self) -> str:
        lines = [
            f"Recorded {self.subject} on {self.stimulus}{' (mouse simulation)' * self.is_simulation}: {self.path}",
            f"  validation: {'; '.join([str(self.validation), *self.validation.faults])}",
            f"  gaze: {format_count(self.sample_count, 'sample')} at {self.rate_hz:.0f} Hz, "
            f"{self.valid_sample_count / max(1, self.sample_count):.0%} valid",
            f"  video: {format_count(self.num_frames, 'frame')}, {self.dropped_frame_count:,} dropped, "
            f"stalled for {self.stall_duration_s:.1f} s",
        ]
        return "\n".join([*lines, *(f"  warning: {text}" for text in self.warnings)])


@check_argument_types
def record(
    source: PathLike,
    subject: str,
    out: PathLike,
    *,
    playlist: str | None = None,
    tracker: str | None = None,
    rate_hz: float = 250,
    display: int = 0,
    max_error_deg: float = 1.0,
    ignore_rest: bool = False,
    unattended: bool = False,
) -> SessionSummary:
    """Calibrate an eye tracker, play a video full screen, and write the gaze to a new session log.

    Call it from the main thread, which GUI windows require. A session that stops early keeps its log and raises
    `InputError`.

    Args:
        source: The output directory of `plan_study`, or a video with a constant frame rate.
        subject: The subject's code, as in `schedule.csv`. It appears in the name and the contents of the log.
        out: The directory of the study's session logs, which is also searched for the subject's previous sessions.
        playlist: The name of the playlist, with or without its digest. Defaults to the subject's first unfinished one.
        tracker: The tracker's address or serial number, or "mouse" to simulate gaze with the mouse pointer. Defaults
            to the only connected tracker.
        rate_hz: The sampling rate, which the tracker must support. Defaults to 250.
        display: The index of the display on which the tracker is mounted. Defaults to 0.
        max_error_deg: The mean angular error above which a validation is poor, in degrees. Defaults to 1.
        ignore_rest: Whether to record within an hour of the subject's previous session, which is an error by default.
        unattended: Whether to proceed without key presses, accepting the first good validation of three attempts.
            Defaults to False.

    Returns:
        The log's path and the quality of the session. `str()` of it is the summary that the command prints.
    """
    output_directory, subject = Path(out), subject.strip()
    _check_options(subject, rate_hz, max_error_deg)
    is_simulation = (tracker or "").casefold() == "mouse"
    previous_sessions = find_previous_sessions(output_directory, subject)
    assignment = select_playlist(Path(source), subject, playlist, previous_sessions, is_simulation)
    subject, video_path = assignment.subject, assignment.video_path
    if not is_simulation and not ignore_rest:
        check_rest_period(subject, previous_sessions, datetime.now().astimezone())
    info, fps = _probe_stimulus(video_path)
    duration_s = float(info.num_frames / fps)
    tobii_tracker = None if is_simulation else TobiiTracker(tracker, rate_hz)
    _check_output_directory(output_directory, round(duration_s * (rate_hz + fps) * BYTES_PER_ROW))
    title = f"{'Simulation: ' * is_simulation}{subject}, {video_path.stem} ({timedelta(seconds=round(duration_s))})"
    with ExitStack() as stack:
        interrupted = stack.enter_context(capture_termination_signals())
        screen = stack.enter_context(open_screen(display, (info.height, info.width), show_pointer=is_simulation))
        eye_tracker = tobii_tracker or MouseTracker(lambda: screen.pointer, screen.size, rate_hz)
        stack.enter_context(eye_tracker.start_streaming())
        frames = stack.enter_context(prefetch_frames(video_path, screen))
        devices = RecordingDevices(screen, eye_tracker, interrupted)
        logger.info(f"{title}, with the {eye_tracker.metadata['model']} at {eye_tracker.rate_hz:g} Hz.")
        for warning in _list_display_warnings(devices, fps):
            logger.warning(f"{warning}.")
            eye_tracker.buffer.warnings.append(warning)
        calibrator = Calibrator(devices, title, max_error_deg, unattended, is_simulation)
        try:
            validation = calibrator.run()
        except InputError as error:
            raise SessionStoppedError(f"Nothing was recorded: {str(error).rstrip('.')}.") from None
        setup = _create_setup(subject, video_path, info, fps, devices, is_simulation)
        writer = SessionLogWriter(_choose_log_path(output_directory, setup), setup, calibrator.events)
        player = VideoPlayer(devices, writer, frames, info.num_frames, fps)
        _record_playback(player)
        sample_count = writer.row_counts["sample"]
        measured_rate_hz = sample_count * 1e6 / (eye_tracker.get_time_us() - setup.clock_origin_us)
    counts = sample_count, writer.valid_sample_count, info.num_frames, player.dropped_frame_count
    quality = player.stall_duration_us / 1e6, measured_rate_hz, list(dict.fromkeys(player.warnings))
    return SessionSummary(writer.path, subject, video_path.stem, is_simulation, validation, *counts, *quality)


def _record_playback(player: VideoPlayer) -> None:
    """Play the video and log the gaze. However playback ends, wait for the pending samples and close the log."""
    devices, writer = player.devices, player.writer
    stop_reason: str | None = "an unexpected error"
    devices.tracker.buffer.on_sample = writer.log_sample
    try:
        player.play_video()
        stop_reason = None
        devices.screen.fill_background(BLACK)
        devices.screen.swap_buffers()
    except SessionStoppedError as error:
        stop_reason = str(error)
    finally:
        end_us = devices.tracker.get_time_us()
        devices.wait_for_samples(end_us)
        devices.tracker.buffer.on_sample = None
        writer.close(end_us, stop_reason)
    if reason := writer.error_message or stop_reason:
        raise SessionStoppedError(
            f"The session stopped after {player.position:,} of {format_count(player.num_frames, 'frame')}: {reason}. "
            f"The partial log is {writer.path}."
        )


def _check_options(subject: str, rate_hz: float, max_error_deg: float) -> None:
    if not 0 < len(subject) <= _MAX_SUBJECT_LENGTH or not subject.isprintable():
        raise InputError(f"--subject must have 1 to {_MAX_SUBJECT_LENGTH} printable characters, got {subject!r:.120}.")
    if not 10 <= rate_hz <= 2500:
        raise InputError(f"--rate must be from 10 to 2,500 Hz, got {rate_hz:g}.")
    if not max_error_deg > 0:
        raise InputError(f"--max-error must be above 0 degrees, got {max_error_deg:g}.")


def _probe_stimulus(video_path: Path) -> tuple[VideoInfo, Fraction]:
    info = read_video_info(video_path)
    if info.fps is None or info.uneven_edges_us is not None:
        raise InputError(f"{video_path} has no constant frame rate. Render it as a playlist with `plan` first.")
    return info, parse_frame_rate(info.fps)


def _check_output_directory(directory: Path, size_bytes: int) -> None:
    """Check that the log can be written, before the subject spends time on a calibration."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file, but --out must be a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    test_path = directory / f".partial-{uuid.uuid4().hex[:12]}"  # on Windows, tempfile retries forever if access fails
    test_path.touch(exist_ok=False)
    test_path.unlink()
    if (free_bytes := shutil.disk_usage(directory).free) < size_bytes:
        raise InputError(f"{directory} has {free_bytes / 1e6:.1f} MB free, but needs {size_bytes / 1e6:.1f} MB.")


def _list_display_warnings(devices: RecordingDevices, fps: Fraction) -> list[str]:
    screen, warnings = devices.screen, list(devices.screen.warnings)
    (height, width), (width_mm, height_mm) = screen.size, devices.tracker.area.size_mm
    if abs(width / height * height_mm / width_mm - 1) > 0.05:
        warnings.append(
            f"the tracker is configured for a screen of {width_mm:.0f}x{height_mm:.0f} mm, whose aspect ratio differs "
            f"from that of this {width}x{height} display; check --display and the tracker's display setup"
        )
    if 0 < screen.refresh_hz < fps - 1:
        warnings.append(f"a {screen.refresh_hz} Hz screen cannot show every frame of a {float(fps):g} fps video")
    return warnings


def _create_setup(
    subject: str, video_path: Path, info: VideoInfo, fps: Fraction, devices: RecordingDevices, is_simulation: bool
) -> SessionSetup:
    screen, tracker = devices.screen, devices.tracker
    return SessionSetup(
        format=SESSION_FORMAT_VERSION,
        subject=subject,
        stimulus=video_path.stem,
        media=video_path.name,
        started=datetime.now().astimezone(),
        rehearsal=is_simulation,
        fps=f"{fps.numerator}/{fps.denominator}",
        num_frames=info.num_frames,
        media_px=(info.width, info.height),
        screen_px=screen.size[::-1],
        picture_px=screen.stimulus_rect,
        screen_mm=tracker.area.size_mm,
        clock_origin_us=tracker.get_time_us(),
        tracker=tracker.metadata | {"rate_hz": tracker.rate_hz, "display_area_mm": vars(tracker.area)},
        display=screen.metadata,
    )


def _choose_log_path(directory: Path, setup: SessionSetup) -> Path:
    names = (re.sub(r"[^\w-]+", "-", name)[:25].strip("-") for name in (setup.subject, setup.stimulus))
    stem, suffix = (
        "_".join([*names, f"{setup.started:%Y%m%d-%H%M%S}"]),
        SIMULATION_SUFFIX if setup.rehearsal else SESSION_SUFFIX,
    )
    while (directory / f"{stem}{suffix}").exists():
        stem += "+"
    return directory / f"{stem}{suffix}"
