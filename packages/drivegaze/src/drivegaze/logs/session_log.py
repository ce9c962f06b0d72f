"""Reads the session logs that `drivegaze record` writes; see `data_specs/sitting.md`."""

import csv
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from drivegaze.gaze.events import OTHER
from drivegaze.gaze.stimulus import FrameTimestamps, Rectangle
from drivegaze.logs.recording import Presentation, Recording, average_eyes, create_samples
from drivegaze.logs.timestamps import sort_by_time
from drivegaze.tables import (
    MAX_TITLE_LINES,
    ColumnBatch,
    TableHeader,
    find_table_header,
    iter_column_batches,
    iter_table_headers,
    normalize_column_name,
)
from drivegaze.utils.errors import InputError, format_count, format_validation_error

T = TypeVar("T")

FORMAT_NAME = "drivegaze record"
SESSION_FORMAT_VERSION = 1
SESSION_SUFFIX = ".sitting.tsv"
SIMULATION_SUFFIX = ".rehearsal.tsv"
SIMULATED_SUBJECT_SUFFIX = " (rehearsal)"
"""Appended to the subject's name in a mouse simulation."""
EYES = ("left", "right")
EYE_COLUMNS = (
    *("x", "y", "point_x_mm", "point_y_mm", "point_z_mm", "valid"),
    *("pupil_mm", "pupil_valid"),
    *("origin_x_mm", "origin_y_mm", "origin_z_mm", "origin_valid"),
)
# The last column is a one-character flag that is not read, so a truncated last line cannot alter a parsed number.
COLUMNS = (
    *("kind", "time_us", "frame", "details", "device_time_us"),
    *(f"{eye}_{name}" for eye in EYES for name in EYE_COLUMNS),
)
ROW_KINDS = ("setup", "calibration", "validation", "sample", "frame", "pause", "warning", "end")

_REQUIRED_COLUMNS = (*COLUMNS[:4], *(f"{eye}_{name}" for eye in EYES for name in ("x", "y", "valid")))
_MAX_TIME_US = 7 * 86_400 * 10**6
_MAX_FRAME_COUNT = 10**8
_MAX_FRACTION = 999
_PLAYBACK_TOLERANCE = 0.05
"""The fraction of dropped frames or of extra time above which playback differs noticeably between subjects."""
_METADATA_BYTES = 1 << 14
_EXPECTED_HEADER = f"the columns of a session log ({', '.join(COLUMNS[:4])})"
_HINT = "Use the unmodified file from `drivegaze record`."


@dataclass(frozen=True)
class SessionSetup:
    """The `details` of the `setup` row. The fields are JSON keys, which `data_specs/sitting.md` describes."""

    format: int
    subject: str
    stimulus: str
    media: str
    started: datetime
    rehearsal: bool
    fps: str
    num_frames: int
    media_px: tuple[int, int]
    screen_px: tuple[int, int]
    picture_px: tuple[float, float, float, float]
    screen_mm: tuple[float, float]
    clock_origin_us: int
    tracker: dict[str, Any]
    display: dict[str, Any]

    def __post_init__(self) -> None:
        numerator, denominator = map(int, self.fps.split("/"))
        if not (0 < numerator < 10**7 and 0 < denominator <= 1001 and 0 < self.num_frames <= _MAX_FRAME_COUNT):
            raise ValueError(f"fps ({self.fps}) or num_frames ({self.num_frames}) is out of range")
        sides = (*self.media_px, *self.screen_px, *self.picture_px[2:])
        if not all(1 <= side < 10**5 for side in sides) or not all(map(math.isfinite, self.picture_px)):
            raise ValueError(f"sizes must be from 1 to 99,999 pixels and positions must be finite, got sizes {sides}")
        if self.started.tzinfo is None or not 1970 <= self.started.year < 9000:
            raise ValueError(f"started must be a time after 1970 with a time zone, got {self.started}")


@dataclass(frozen=True)
class SessionEnd:
    """The `details` of the `end` row. `samples` and `frames` count the rows that were written."""

    finished: bool
    reason: str
    samples: int
    frames: int


@dataclass(frozen=True)
class _VersionDetails:
    format: int


@dataclass(frozen=True)
class _ValidationDetails:
    accuracy_deg: float | None
    faults: list[str]


@dataclass(frozen=True)
class _WarningDetails:
    text: str


class _EventRow(NamedTuple):
    time_us: int
    kind: str
    details: str


@dataclass(frozen=True)
class SessionMetadata:
    """The setup and the duration of a session, and whether its video was played to the end."""

    setup: SessionSetup
    duration: timedelta
    finished: bool


def has_session_suffix(path: Path, suffix: str) -> bool:
    """Return whether `path` is a visible file that ends in `suffix`, even if a spreadsheet changed the extension."""
    return path.stem.lower().endswith(suffix.removesuffix(".tsv")) and not path.name.startswith((".", "~$"))


def is_session_log(path: Path) -> bool:
    """Return whether `path` has the name of a session log or, if it was renamed, the header of one."""
    if has_session_suffix(path, SESSION_SUFFIX) or has_session_suffix(path, SIMULATION_SUFFIX):
        return True
    try:
        find_table_header(path, _is_header, _EXPECTED_HEADER)
    except InputError:
        return False
    return True


def read_recordings(path: Path) -> Iterator[Recording]:
    """Yield the recording of a session log, with gaze in screen pixels."""
    notes: list[str] = []
    for header in iter_table_headers(path, _is_header, _EXPECTED_HEADER, notes):
        yield _read_recording(header, notes)


def _read_recording(header: TableHeader, file_notes: list[str]) -> Recording:
    path, keys = header.path, list(map(normalize_column_name, header.column_names))
    if missing_columns := [name for name in _REQUIRED_COLUMNS if name not in keys]:
        raise InputError(f"{path} has no column {missing_columns[0]}. {_HINT}")
    columns = {name: keys.index(name) for name in _REQUIRED_COLUMNS}
    batches = [_parse_batch(path, batch) for batch in iter_column_batches(header, columns, file_notes)]
    events = sorted((event for *_, event_rows in batches for event in event_rows), key=lambda event: event.time_us)
    setup = _parse_setup(path, [event.details for event in events if event.kind == "setup"])
    samples, frame_rows = (np.concatenate([batch[index] for batch in batches]) for index in (0, 1))
    samples = sort_by_time(samples)
    samples["x"] *= setup.screen_px[0]
    samples["y"] *= setup.screen_px[1]
    timestamps = _build_frame_timestamps(path, setup, frame_rows[np.argsort(frame_rows[:, 0])])
    end_us, is_finished, notes = _resolve_end(path, setup, events, samples, timestamps)
    pauses_us = [event.time_us for event in events if event.kind == "pause"]
    notes += _describe_slow_playback(timestamps, pauses_us)
    for pause_us in pauses_us:
        resume_us = timestamps.times_us[timestamps.times_us > pause_us].min(initial=max(end_us, pause_us))
        samples = np.delete(samples, slice(*samples["time_us"].searchsorted([pause_us, resume_us])))
        notes.append(f"paused at {pause_us / 1e6:.0f} s because the window was covered; gaze in the pause is skipped")
    notes += [_parse_details(path, _WarningDetails, event.details).text for event in events if event.kind == "warning"]
    validations = [_parse_details(path, _ValidationDetails, row.details) for row in events if row.kind == "validation"]
    if setup.rehearsal:
        notes.append("a MOUSE SIMULATION: its gaze is the mouse pointer")
    elif validations and validations[-1].faults:
        notes.append(f"a poor validation was accepted ({'; '.join(validations[-1].faults)})")
    presentations = [
        Presentation(
            setup.stimulus,
            int(start_us),
            end_us,
            setup.media,
            Rectangle(*setup.picture_px),
            media_size=setup.media_px[::-1],
            end_known=is_finished,
            frame_timestamps=timestamps,
        )
        for start_us in timestamps.times_us[:1]
    ]
    return Recording(
        setup.subject + SIMULATED_SUBJECT_SUFFIX * setup.rehearsal,
        setup.started.astimezone(timezone.utc).isoformat(timespec="microseconds"),
        samples,
        presentations,
        setup.screen_px[::-1],
        file_notes + [f"{path}: {note}." for note in dict.fromkeys(notes)],
        accuracy_deg=validations[-1].accuracy_deg if validations else None,
        format=FORMAT_NAME,
        clock="'time_us'",
        has_stimulus_names=True,
    )


def read_session_metadata(path: Path) -> SessionMetadata:
    """Read a session's metadata from the start and end of its log only, as a study has hundreds of 30 MB logs."""
    header = find_table_header(path, _is_header, _EXPECTED_HEADER)
    with path.open("rb") as file:
        head = file.read(_METADATA_BYTES + 100 * MAX_TITLE_LINES).splitlines()[header.line_number :]
        file.seek(max(0, path.stat().st_size - _METADATA_BYTES))
        tail = file.read().splitlines()[1:]
    head_rows, tail_rows = (list(_iter_complete_rows(header, lines)) for lines in (head, tail))
    setup = _parse_setup(path, [row["details"] for row in head_rows if row["kind"].casefold() == "setup"])
    times_us = [int(row["time_us"]) for row in tail_rows if row["time_us"].isdecimal() and len(row["time_us"]) < 13]
    ends = [_parse_details(path, SessionEnd, row["details"]) for row in tail_rows if row["kind"].casefold() == "end"]
    return SessionMetadata(setup, timedelta(microseconds=max(times_us, default=0)), any(end.finished for end in ends))


def _is_header(cells: list[str]) -> bool:
    return set(COLUMNS[:4]) <= set(map(normalize_column_name, cells))


def _iter_complete_rows(header: TableHeader, lines: list[bytes]) -> Iterator[dict[str, str]]:
    keys = list(map(normalize_column_name, header.column_names))
    for line in lines:
        cells = next(csv.reader([line.decode(errors="replace").replace("\0", "")], delimiter=header.separator), [])
        if len(cells) == len(keys):
            yield dict(zip(keys, map(str.strip, cells), strict=True))


def _parse_batch(path: Path, batch: ColumnBatch) -> tuple[np.ndarray, np.ndarray, list[_EventRow]]:
    """Return the samples in fractions of the screen, the (time_us, frame) pairs of `frame` rows, and the other rows."""
    batch = batch.filter_rows(~batch.find_blank_rows())
    codes, labels = batch.encode_labels("kind")
    _check_version(
        path, batch.filter_rows(batch.match_rows("kind", lambda kind: kind.casefold() == "setup")).get_texts("details")
    )
    kinds = np.array([ROW_KINDS.index(kind) if kind in ROW_KINDS else -1 for kind in map(str.casefold, labels)], int)[
        codes
    ]
    _reject_rows(batch, kinds < 0, "kind", f"one of {', '.join(ROW_KINDS)}")
    is_sample, is_frame = kinds == ROW_KINDS.index("sample"), kinds == ROW_KINDS.index("frame")
    times_us = _parse_integers(batch, "time_us", _MAX_TIME_US)
    frames = _parse_integers(batch.filter_rows(is_frame), "frame", _MAX_FRAME_COUNT)
    is_event = ~is_sample & ~is_frame
    event_kinds = [ROW_KINDS[kind] for kind in kinds[is_event]]
    events = list(
        map(_EventRow, times_us[is_event].tolist(), event_kinds, batch.filter_rows(is_event).get_texts("details"))
    )
    batch = batch.filter_rows(is_sample)
    eye_points = []
    for eye in EYES:
        points = np.array([_parse_fractions(batch, f"{eye}_{axis}") for axis in "xy"])
        is_valid = (_parse_integers(batch, f"{eye}_valid", 1) == 1) & np.isfinite(points).all(axis=0)
        eye_points.append(np.where(is_valid, points, np.nan))
    x, y = average_eyes(*eye_points)
    samples = create_samples(x, y, OTHER)
    samples["time_us"] = times_us[is_sample]
    return samples, np.column_stack([times_us[is_frame], frames]), events


def _parse_fractions(batch: ColumnBatch, column: str) -> np.ndarray:
    values = batch.parse_numbers(column, max_value=_MAX_FRACTION)
    _reject_rows(batch, np.abs(values) > _MAX_FRACTION, column, "a fraction of the screen with a decimal point")
    return values


def _parse_integers(batch: ColumnBatch, column: str, max_value: int) -> np.ndarray:
    values = batch.parse_numbers(column)
    is_invalid = ~(np.abs(values) <= max_value) | (values != np.rint(values))
    _reject_rows(batch, is_invalid, column, f"an integer up to {max_value:,}")
    return values.astype(np.int64)


def _reject_rows(batch: ColumnBatch, is_invalid: np.ndarray, column: str, expected: str) -> None:
    if is_invalid.any():
        text = batch.filter_rows(is_invalid).get_texts(column)[0][:40]
        raise batch.make_error(int(is_invalid.argmax()), column, f"expected {expected}, got {text!r}. {_HINT}")


def _check_version(path: Path, setup_texts: list[str]) -> None:
    for text in setup_texts:
        if (version := _parse_details(path, _VersionDetails, text).format) != SESSION_FORMAT_VERSION:
            raise InputError(
                f"{path} is in format {version}, but this release reads {SESSION_FORMAT_VERSION}. Upgrade drivegaze."
            )


def _parse_setup(path: Path, setup_texts: list[str]) -> SessionSetup:
    _check_version(path, setup_texts)
    if len(setup_texts) > 1:
        raise InputError(f"{path} contains {len(setup_texts)} concatenated sessions. Use one file per session.")
    if not setup_texts:
        raise InputError(f"{path} has no complete setup row, so it was truncated or edited. {_HINT}")
    return _parse_details(path, SessionSetup, setup_texts[0])


def _parse_details(path: Path, details_class: type[T], text: str) -> T:
    from pydantic import TypeAdapter, ValidationError  # deferred, because workers that read other formats import this

    try:
        return TypeAdapter(details_class).validate_python(json.loads(text))
    except (ValueError, RecursionError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else "not JSON"
        raise InputError(f"{path}: the details that start with {text[:40]!r} are invalid ({cause}). {_HINT}") from None


def _build_frame_timestamps(path: Path, setup: SessionSetup, frame_rows: np.ndarray) -> FrameTimestamps:
    times_us, frames = np.ascontiguousarray(frame_rows.T)
    is_invalid = (frames < 0) | (frames >= setup.num_frames)
    is_invalid[1:] |= (np.diff(frames) <= 0) | (np.diff(times_us) <= 0)
    if is_invalid.any():
        raise InputError(
            f"{path}: frame {frames[is_invalid][0]} at time_us {times_us[is_invalid][0]} is out of order, repeated or "
            f"not in the video. A spreadsheet may have rounded the times. {_HINT}"
        )
    return FrameTimestamps(frames, times_us, Fraction(*map(int, setup.fps.split("/"))))


def _describe_slow_playback(timestamps: FrameTimestamps, pauses_us: list[int]) -> list[str]:
    """Return a note if frames were dropped or late. Gaze stays aligned, but the subject saw degraded playback."""
    is_playing = ~np.isin(np.arange(1, len(timestamps.frames)), timestamps.times_us.searchsorted(pauses_us, "right"))
    frame_count = int(np.diff(timestamps.frames)[is_playing].sum())
    elapsed_s, expected_s = np.diff(timestamps.times_us)[is_playing].sum() / 1e6, float(frame_count / timestamps.fps)
    dropped_count = frame_count - int(is_playing.sum())
    if dropped_count > _PLAYBACK_TOLERANCE * frame_count or elapsed_s > expected_s * (1 + _PLAYBACK_TOLERANCE) + 0.5:
        dropped = format_count(dropped_count, "frame")
        return [f"the display fell behind: {expected_s:.0f} s of video took {elapsed_s:.0f} s, with {dropped} dropped"]
    return []


def _resolve_end(
    path: Path, setup: SessionSetup, events: list[_EventRow], samples: np.ndarray, timestamps: FrameTimestamps
) -> tuple[int, bool, list[str]]:
    """Return the end time of the last frame, whether the video was played to its end, and a note if it was not."""
    last_frame_us, played_count = int(timestamps.times_us.max(initial=0)), int(timestamps.frames.max(initial=-1)) + 1
    extent = f"after {played_count:,} of {format_count(setup.num_frames, 'frame')}, and is used up to that point"
    if (row := next((event for event in events if event.kind == "end"), None)) is None:
        return last_frame_us + math.ceil(10**6 / timestamps.fps), False, [f"the session log is truncated {extent}"]
    end, counts = _parse_details(path, SessionEnd, row.details), (len(samples), len(timestamps.frames))
    if (end.samples, end.frames) != counts or (played_count and row.time_us <= last_frame_us):
        raise InputError(
            f"{path} has {format_count(counts[0], 'sample')} and {format_count(counts[1], 'frame')}, but its end row "
            f"states {end.samples:,} and {end.frames:,} at time_us {row.time_us}. Rows were changed. {_HINT}"
        )
    return row.time_us, end.finished, [] if end.finished else [f"the session was stopped ({end.reason}) {extent}"]
