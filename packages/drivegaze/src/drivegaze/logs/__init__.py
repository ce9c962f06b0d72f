"""Readers of eye-tracker logs. Each supported format is converted to the same `Recording`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from drivegaze.logs.messages import apply_message_onsets
from drivegaze.logs.onsets import OnsetMatcher
from drivegaze.logs.options import TEXT_SUFFIXES, LogOptions
from drivegaze.logs.recording import Presentation, Recording, UnusableReason
from drivegaze.logs.start_onsets import apply_start_onset
from drivegaze.tables.streams import REPLACEMENT_CHARACTER
from drivegaze.tables.workbooks import WORKBOOK_SUFFIXES
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike
from drivegaze.video import Size

__all__ = ["LOG_SUFFIXES", "LogOptions", "Presentation", "Recording", "describe_missing_onsets", "read_log"]

LOG_SUFFIXES = TEXT_SUFFIXES | WORKBOOK_SUFFIXES | {".mat"}
"""The extensions of the files in a directory that may be logs, including the session logs of `drivegaze record`."""
_DEFAULT_OPTIONS = LogOptions()


@check_argument_types
def read_log(path: PathLike, options: LogOptions | None = None) -> Iterator[Recording]:
    """Read the recordings of one log, one at a time, so that an export of an entire study need not fit in memory.

    A recording's presentations come from the first of these sources that has any: its rows in `options.onsets`, its
    messages that match `options.onset_message`, the log's stimulus events or columns, and `options.starts_with_video`.

    Args:
        path: The log file. Its format is detected from its content.
        options: The information that the log may not contain. The default is `LogOptions()`.

    Returns:
        An iterator over the recordings, in file order.

    Raises:
        drivegaze.tables.NoHeaderError: The file is not a log of a supported format.
        drivegaze.InputError: The log is corrupt or inconsistent with `options`.
    """
    from drivegaze.logs.formats import read_recordings  # deferred, because data loaders import this package

    path, options = Path(path), options or _DEFAULT_OPTIONS
    onset_matcher = None if options.onsets is None else OnsetMatcher(options.onsets, path)
    assigned_subjects: set[str] = set()
    for recording in read_recordings(path, options):
        if options.screen is not None and not recording.screen:
            recording = replace(recording, screen=options.screen_size)
        if onset_matcher and (matched_recording := onset_matcher.apply_onsets(recording)):
            recording = matched_recording
        elif options.onset_message and (
            recording.messages or not (recording.presentations or options.starts_with_video)
        ):
            recording = apply_message_onsets(recording, path, options.onset_message)
        elif options.starts_with_video:
            recording = apply_start_onset(recording, path, options.starts_with_video, assigned_subjects)
        _check_screen(path, recording, options.screen_size)
        if recording.is_frame_indexed:
            _check_frame_indexed_onsets(path, recording)
        yield _reject_undecoded_names(path, recording)
    if onset_matcher:
        onset_matcher.check_all_matched()


def describe_missing_onsets(recording: Recording) -> str:
    """Return the options that can provide presentations for a `recording` without any, a colon, and the reason."""
    if recording.is_frame_indexed:
        return "--column stimulus=HEADER or --starts-with-video: the log does not name the video"
    options = ["--onsets", *(["--onset-message"] if recording.messages else [])]
    if not (recording.presentations or recording.has_stimulus_names):
        options.append("--starts-with-video")
    return f"{' or '.join(options)}: the log has no video onset"


def _check_screen(path: Path, recording: Recording, screen_option: Size | None) -> None:
    """Reject a conflicting screen size, unless every presentation has a rectangle in pixels and the size is unused."""
    if screen_option is None or recording.screen in (None, screen_option):
        return
    if recording.in_screen_fractions or any(presentation.picture is None for presentation in recording.presentations):
        assert recording.screen is not None
        raise InputError(
            f"--screen is {screen_option[1]}x{screen_option[0]}, but {path} states a screen of "
            f"{recording.screen[1]}x{recording.screen[0]}. Omit --screen for this log or, if the log is wrong, specify "
            "the video's rectangle on the screen in --onsets."
        )


def _check_frame_indexed_onsets(path: Path, recording: Recording) -> None:
    last_us = recording.samples["time_us"][-1]
    if any(presentation.start_us or presentation.end_us <= last_us for presentation in recording.presentations):
        raise InputError(
            f"{path} has frame numbers instead of times, so no onset or end can be specified. Name the video with "
            "--column stimulus=HEADER, --starts-with-video, or a row of --onsets that has an onset_s of 0 and no end."
        )


def _reject_undecoded_names(path: Path, recording: Recording) -> Recording:
    """Names that differ only in bytes that are not UTF-8 decode to the same text, so they cannot identify anything."""
    for name in (recording.subject, recording.name):
        if REPLACEMENT_CHARACTER in name:
            raise InputError(f"{path}: the name {name!r} is not UTF-8 text. Save the file with the UTF-8 encoding.")
    presentations = [
        replace(presentation, unusable=UnusableReason.UNDECODABLE_NAME)
        if REPLACEMENT_CHARACTER in presentation.stimulus + (presentation.media or "")
        else presentation
        for presentation in recording.presentations
    ]
    return recording if presentations == recording.presentations else replace(recording, presentations=presentations)
