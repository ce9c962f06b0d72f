"""Reads the `--onsets` table, specified in `data_specs/onsets.md`, and applies its rows to recordings."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from drivegaze.formats.clip_ids import derive_clip_id, normalize_name
from drivegaze.gaze.stimulus import UNIT_RECTANGLE, Rectangle
from drivegaze.logs.options import LogOptions
from drivegaze.logs.recording import Presentation, Recording, compute_end_us
from drivegaze.tables import TableRow, normalize_column_name, read_rows
from drivegaze.tables.streams import strip_compression_suffix
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike

_US_PER_UNIT = {"s": 1_000_000, "ms": 1000, "us": 1}
_RECTANGLE_COLUMNS = ("left_px", "top_px", "width_px", "height_px")
_TIME_COLUMNS = tuple(f"{name}_{unit}" for name in ("onset", "end", "duration") for unit in _US_PER_UNIT)
_NUMERIC_COLUMNS = _TIME_COLUMNS + _RECTANGLE_COLUMNS
COLUMNS = ("log", "subject", "recording", "stimulus", "onset_datetime", "end_datetime", "clock", *_NUMERIC_COLUMNS)
_MAX_STARTUP_DELAY_US = 1_000_000
"""An onset may precede the first sample by this much, because a tracker does not deliver samples immediately."""
_ROUNDING_TOLERANCE_US = 50_000


class Onset(NamedTuple):
    """The start of a presentation, with its end and its rectangle on the screen if they are known."""

    stimulus: str
    start_us: int
    end_us: int | None = None
    stimulus_rect: Rectangle | None = None


def replace_presentations(recording: Recording, onsets: list[Onset]) -> Recording:
    """Return `recording` with one presentation for each of `onsets`, which must be in time order."""
    recording_end_us = compute_end_us(recording.samples["time_us"])
    logged_by_clip = defaultdict(list)
    for logged in recording.presentations:
        logged_by_clip[normalize_name(derive_clip_id(logged.media or logged.stimulus))].append(logged)
    presentations = []
    for onset, next_us in zip(onsets, [*(later.start_us for later in onsets[1:]), recording_end_us], strict=True):
        end_us = min(next_us, recording_end_us, recording_end_us if onset.end_us is None else onset.end_us)
        # A logged presentation of the same clip still provides the geometry, although its onset is replaced.
        candidates = logged_by_clip[normalize_name(derive_clip_id(onset.stimulus))]
        index = bisect_left([candidate.end_us for candidate in candidates], onset.start_us + 1)
        has_overlap = index < len(candidates) and candidates[index].start_us < end_us
        logged = candidates[index] if has_overlap else Presentation("", 0, 0)
        if onset.start_us < end_us:
            presentations.append(
                Presentation(
                    onset.stimulus,
                    onset.start_us,
                    end_us,
                    picture=UNIT_RECTANGLE if recording.in_picture_fractions else onset.stimulus_rect or logged.picture,
                    media_size=logged.media_size,
                    display_size=None if onset.stimulus_rect else logged.display_size,
                    end_known=onset.end_us is not None and onset.end_us <= recording_end_us,
                    open_ended=onset.end_us is None,
                )
            )
    return replace(recording, presentations=presentations)


@dataclass(frozen=True, eq=False)
class _OnsetEntry:
    """A parsed row of the onsets table."""

    row: TableRow
    log: str
    subject: str
    recording: str
    onset: Onset
    is_relative_to_first_sample: bool


_OnsetIndex = dict[tuple[str, ...], list[_OnsetEntry]]
"""The entries by the trailing components of their log's path. Without a log, an entry's subject is the file name."""


class OnsetMatcher:
    """Assigns the rows of the table `onsets_path` that refer to the log `log_path` to the recordings in that log."""

    def __init__(self, onsets_path: PathLike, log_path: Path) -> None:
        self._log_path, self._index = log_path, _load_index(Path(onsets_path))
        self._entries = _find_log_entries(self._index, log_path)
        self._entries_by_subject = defaultdict(list)
        for entry in self._entries:
            self._entries_by_subject[normalize_name(entry.subject)].append(entry)
        self._matched_entries: set[_OnsetEntry] = set()
        self._range_errors: dict[_OnsetEntry, str] = {}
        self._subjects: list[str] = []

    def apply_onsets(self, recording: Recording) -> Recording | None:
        """Return the log's next `recording` with the presentations from its rows, or None if it has no rows."""
        self._subjects.append(recording.subject)
        self._reject_rows_without_log(recording)
        subject, matches = normalize_name(recording.subject), []
        entries = [*self._entries_by_subject[""], *self._entries_by_subject[subject]] if subject else self._entries
        recording_names = ("", normalize_name(recording.name), str(len(self._subjects)))
        first_us, last_us = recording.samples["time_us"][[0, -1]].tolist() if len(recording.samples) else (0, -1 << 62)
        for entry in (entry for entry in entries if normalize_name(entry.recording) in recording_names):
            offset_us, onset = first_us * entry.is_relative_to_first_sample, entry.onset
            start_us, end_us = onset.start_us + offset_us, None if onset.end_us is None else onset.end_us + offset_us
            if not first_us - _MAX_STARTUP_DELAY_US <= start_us <= last_us:
                self._range_errors[entry] = (
                    f"the onset, {start_us / 1e6:.3f} s, is outside {self._log_path}, which spans {first_us / 1e6:.3f} "
                    f"to {last_us / 1e6:.3f} s of {recording.clock or 'its clock'}. Check the unit and the clock. For "
                    "times relative to the start of the log, write 'first sample' in a column 'clock'."
                )
                continue
            if entry in self._matched_entries:
                raise entry.row.make_error(
                    f"the onset matches several recordings in {self._log_path}. Specify one in the columns 'subject' "
                    "and 'recording'; `drivegaze inspect` lists them."
                )
            self._matched_entries.add(entry)
            matches.append((onset._replace(start_us=start_us, end_us=end_us), entry))
        if not matches:
            return None
        matches.sort(key=lambda match: match[0].start_us)
        _reject_conflicts(matches)
        notes, first_row = list(recording.notes), matches[0][1].row
        if recording.presentations:
            notes.append(f"{self._log_path}: the rows of --onsets replace the presentations in the log.")
        if unknown_keys := [key for key in first_row.cells if key not in COLUMNS]:
            notes.append(f"{first_row.path}: unknown columns were not read: {format_truncated_list(unknown_keys)}.")
        subject = recording.subject or next((entry.subject for _, entry in matches if entry.subject), "")
        return replace_presentations(replace(recording, subject=subject, notes=notes), [onset for onset, _ in matches])

    def check_all_matched(self) -> None:
        """Raise `InputError` for a row that matched no recording. Call this after the log's last recording."""
        for entry in self._entries:
            if entry not in self._matched_entries:
                subjects = format_truncated_list(dict.fromkeys(filter(None, self._subjects))) or "no named subject"
                raise entry.row.make_error(
                    self._range_errors.get(entry)
                    or f"{self._log_path} has no such subject or recording (subject '{entry.subject}', recording "
                    f"'{entry.recording}'). It has {format_count(len(self._subjects), 'recording')} of {subjects}."
                )

    def _reject_rows_without_log(self, recording: Recording) -> None:
        subject = normalize_name(recording.subject)
        if subject != normalize_name(strip_compression_suffix(self._log_path).stem):
            for entry in self._index.get((subject,), ()):
                if not entry.log:
                    raise entry.row.make_error(
                        f"'{entry.subject}' could have logs besides {self._log_path}. Name the file in a column 'log'."
                    )


def find_unmatched_logs(options: LogOptions, log_paths: Iterable[PathLike]) -> list[str]:
    """Return the logs in `options.onsets` that are not in `log_paths`. A row that matches several logs is an error."""
    if options.onsets is None:
        return []
    index, paths_by_entry = _load_index(Path(options.onsets)), dict[_OnsetEntry, Path]()
    for path in map(Path, log_paths):
        for entry in _find_log_entries(index, path):
            if (first_path := paths_by_entry.setdefault(entry, path)) != path and not first_path.samefile(path):
                raise entry.row.make_error(
                    f"'{entry.log or entry.subject}' could be {first_path} or {path}. Include the file's extension or "
                    "its directory in the column 'log'."
                )
    unmatched_entries = (entry for entries in index.values() for entry in entries if entry not in paths_by_entry)
    return list(dict.fromkeys(entry.log or entry.subject for entry in unmatched_entries))


def _reject_conflicts(matches: list[tuple[Onset, _OnsetEntry]]) -> None:
    """Raise `InputError` if the sorted onsets of one recording overlap, or if their rows name different subjects."""
    for (previous, previous_entry), (onset, entry) in pairwise(matches):
        overlap_us = (previous.end_us or onset.start_us) - onset.start_us
        if onset.start_us == previous.start_us or overlap_us > _ROUNDING_TOLERANCE_US:
            raise entry.row.make_error(f"the stimulus starts before the one on line {previous_entry.row.line} ends.")
    for previous_entry, entry in pairwise(entry for _, entry in matches if entry.subject):
        if normalize_name(entry.subject) != normalize_name(previous_entry.subject):
            raise entry.row.make_error(
                f"the subject '{entry.subject}' differs from '{previous_entry.subject}' on line "
                f"{previous_entry.row.line}, which is for the same recording."
            )


def _split_path(text: str) -> tuple[str, ...]:
    return tuple(part for part in re.split(r"[\\/]", normalize_name(text)) if part not in ("", ".", "..")) or ("",)


def _find_log_entries(index: _OnsetIndex, path: Path) -> list[_OnsetEntry]:
    """Return the entries that name trailing components of `path`, with or without its extension, in table order."""
    directories = _split_path(str(path.absolute()))[:-1]
    names = (path.name, path.stem, strip_compression_suffix(path).stem)
    variants = dict.fromkeys((*directories, normalize_name(name)) for name in names)
    keys = (parts[start:] for parts in variants for start in range(len(parts)))
    return sorted((entry for key in keys for entry in index.get(key, ())), key=lambda entry: entry.row.line)


def _load_index(path: Path) -> _OnsetIndex:
    """Return the parsed table from a cache, so that a worker process reads it once for all of its logs."""
    if not path.is_file():
        raise InputError(f"--onsets: {path} is not a file.")
    status = path.stat()
    return _read_index(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=1)
def _read_index(path: Path, _cache_key: tuple[int, ...]) -> _OnsetIndex:
    try:
        rows = read_rows(path, ["stimulus"])
    except InputError as error:  # a NoHeaderError would be attributed to the log, which would then be skipped
        raise InputError(f"--onsets: {error}") from None
    index = defaultdict(list)
    for entry in map(_parse_entry, rows):
        index[_split_path(entry.log or entry.subject)].append(entry)
    return dict(index)


def _parse_entry(row: TableRow) -> _OnsetEntry:
    row = replace(row, cells={key.replace("_\u03bcs", "_us"): text for key, text in row.cells.items()})
    for key in row.cells:
        if key not in COLUMNS and re.fullmatch(r"(onset|offset|end|duration|left|top|width|height)(_[a-z]+)?", key):
            raise row.make_error(f"the column '{key}' must state its unit, as one of {', '.join(_NUMERIC_COLUMNS)}.")
    log, subject = row.get_text("log") or "", row.get_text("subject") or ""
    if not log and not subject:
        raise row.make_error("the row could belong to any log. Name the file in a column 'log'.")
    start_us, end_us, duration_us = (_parse_time_us(row, name) for name in ("onset", "end", "duration"))
    if start_us is None:
        raise row.make_error("the row has no onset. Expected a value in onset_s, onset_ms, onset_us or onset_datetime.")
    if duration_us is not None:
        if end_us is not None and abs(start_us + duration_us - end_us) > _ROUNDING_TOLERANCE_US:
            raise row.make_error(
                "the end differs from the onset plus the duration. Specify only the end or the duration."
            )
        end_us = start_us + duration_us if end_us is None else end_us
    if end_us is not None and end_us <= start_us:
        raise row.make_error("the stimulus ends before it starts. The end must be on the same clock as the onset.")
    clock = normalize_column_name(row.get_text("clock") or "log")
    if clock not in ("log", "first_sample"):
        raise row.make_error(f"clock must be 'log' or 'first sample', got '{row.cells['clock']}'.")
    onset = Onset(row.cells["stimulus"], start_us, end_us, _parse_rectangle(row))
    return _OnsetEntry(row, log, subject, row.get_text("recording") or "", onset, clock == "first_sample")


def _parse_time_us(row: TableRow, name: str) -> int | None:
    times_us = [
        value * scale
        for unit, scale in _US_PER_UNIT.items()
        if (value := row.parse_number(f"{name}_{unit}", may_exceed_1000=unit != "s")) is not None
    ]
    if (datetime_us := row.parse_datetime_us(f"{name}_datetime")) is not None:
        times_us.append(datetime_us)
    if len(times_us) > 1 or any(abs(time_us) >= 2**53 for time_us in times_us):
        raise row.make_error(f"the {name} is specified in two units, or is too large for its unit.")
    return round(times_us[0]) if times_us else None


def _parse_rectangle(row: TableRow) -> Rectangle | None:
    values = [
        value for name in _RECTANGLE_COLUMNS if (value := row.parse_number(name, may_exceed_1000=True)) is not None
    ]
    if values and (len(values) < 4 or min(values[2:]) < 5):
        raise row.make_error(
            f"a rectangle needs all of {', '.join(_RECTANGLE_COLUMNS)} in screen pixels, got {values}."
        )
    return Rectangle(*values) if values else None
