"""Reading and writing `playlists.csv`, which maps the frames of each playlist video to clips."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

from drivegaze.formats.clip_ids import derive_clip_id, normalize_name
from drivegaze.gaze.alignment import PlaylistSegment, parse_frame_rate
from drivegaze.gaze.stimulus import Rectangle
from drivegaze.tables import BLANK_NUMBERS, TableRow, read_rows
from drivegaze.utils.errors import InputError

REQUIRED_PLAYLIST_COLUMNS = ("playlist", "clip_id", "start_frame", "num_frames", "fps")
RECTANGLE_COLUMNS = ("left", "top", "width", "height")
OPTIONAL_PLAYLIST_COLUMNS = ("clip_fps", *RECTANGLE_COLUMNS, "playlist_frames")
_FORMULA_START = r"[-=+@\s]"


@dataclass(frozen=True)
class PlaylistEntry:
    """One clip in one playlist."""

    clip_id: str
    segment: PlaylistSegment
    clip_fps: Fraction | None
    rectangle: Rectangle | None
    """The clip's position, in fractions of the playlist's frame."""
    playlist_frames: int
    """The playlist's frame count if this row states it, or else the end of the segment."""

    def get_playback_fps(self, clip_fps: Fraction, is_fps_assumed: bool) -> Fraction:
        """Return the rate at which the clip was played, given its own `clip_fps` and whether that is a default."""
        return self.clip_fps or (self.segment.fps if is_fps_assumed else clip_fps)

    def is_real_time(self, frame_count: int) -> bool:
        """Return whether a variable-rate clip of `frame_count` frames played at its timestamps, not at a constant rate.

        A `clip_fps` that would need more frames than the clip has is only its nominal rate.
        """
        if self.clip_fps is None:
            return True
        return self.segment.count_clip_frames(self.clip_fps) > frame_count + 2 + self.clip_fps / self.segment.fps


def get_playlist_key(name: str) -> str:
    """Return the lookup key of a playlist `name`, which ignores the file extension and letter case."""
    return normalize_name(derive_clip_id(name))


def read_playlists(path: Path, notes: list[str]) -> dict[str, list[PlaylistEntry]]:
    """Return each playlist's entries in playback order, by `get_playlist_key`. Warnings are appended to `notes`."""
    playlists: dict[str, list[tuple[PlaylistEntry, TableRow]]] = {}
    for row in read_rows(path, REQUIRED_PLAYLIST_COLUMNS, OPTIONAL_PLAYLIST_COLUMNS, notes):
        playlists.setdefault(get_playlist_key(_parse_name(row.cells["playlist"])), []).append((_parse_entry(row), row))
    for entries in playlists.values():
        entries.sort(key=lambda pair: pair[0].segment.start_frame)
        for (previous, previous_row), (entry, row) in pairwise(entries):
            if entry.segment.fps != previous.segment.fps:
                raise row.make_error(
                    f"fps must equal that on line {previous_row.line}. Use clip_fps for a clip's own rate."
                )
            if entry.segment.start_frame < previous.segment.start_frame + previous.segment.num_frames:
                raise row.make_error(f"the clip starts before the one on line {previous_row.line} ends.")
    return {key: [entry for entry, _ in entries] for key, entries in playlists.items()}


def _parse_entry(row: TableRow) -> PlaylistEntry:
    start_frame, num_frames, fps = (
        row.parse_index("start_frame"),
        row.parse_index("num_frames"),
        parse_fps_cell(row, "fps"),
    )
    if start_frame is None or not num_frames or fps is None:
        raise row.make_error("start_frame, num_frames and fps must be numbers, and num_frames at least 1.")
    stop_frame = start_frame + num_frames
    if (playlist_frames := row.parse_index("playlist_frames") or stop_frame) < stop_frame:
        raise row.make_error(
            f"playlist_frames must be >= start_frame + num_frames ({stop_frame}), got {playlist_frames}."
        )
    clip_id, segment = derive_clip_id(_parse_name(row.cells["clip_id"])), PlaylistSegment(start_frame, num_frames, fps)
    return PlaylistEntry(clip_id, segment, parse_fps_cell(row, "clip_fps"), _parse_rectangle(row), playlist_frames)


def iter_playlist_rows(playlists: Mapping[str, Iterable[PlaylistEntry]]) -> Iterator[list[object]]:
    """Yield the header and the rows of the table that `read_playlists` parses back into `playlists`."""
    yield [*REQUIRED_PLAYLIST_COLUMNS, *OPTIONAL_PLAYLIST_COLUMNS]
    for name, entries in playlists.items():
        for entry in entries:
            names, segment = map(_format_name, (name, entry.clip_id)), entry.segment
            rates = [_format_fps(fps) if fps else "" for fps in (segment.fps, entry.clip_fps)]
            rectangle = [f"{value:.10g}" for value in entry.rectangle] if entry.rectangle else [""] * 4
            yield [*names, segment.start_frame, segment.num_frames, *rates, *rectangle, entry.playlist_frames]


def _format_name(name: str) -> str:
    """Escape `name` with an apostrophe if it looks like a formula, and add `.mp4` if reading would alter it."""
    if derive_clip_id(name) != name or name != name.rstrip() or name in BLANK_NUMBERS:
        name += ".mp4"
    return f"'{name}" if re.match(f"'*{_FORMULA_START}", name) else name


def _parse_name(cell: str) -> str:
    return cell[1:] if re.match(f"'+{_FORMULA_START}", cell) else cell


def _format_fps(fps: Fraction) -> str:
    """Return the shortest decimal that parses back to `fps`. A spreadsheet would interpret 25/2 as a date."""
    decimals = (f"{float(fps):.{digits}g}" for digits in range(5, 13))
    return next((text for text in decimals if parse_frame_rate(float(text)) == fps), str(fps))


def parse_fps_cell(row: TableRow, column: str) -> Fraction | None:
    """Return the frame rate in `column`, written as a decimal or a fraction, or None if the cell is blank."""
    text = row.cells.get(column, "")
    value = text if "/" in text and text not in BLANK_NUMBERS else row.parse_number(column)
    try:
        return None if value is None else parse_frame_rate(value)
    except InputError as error:
        raise row.make_error(f"{column}: {error}") from None


def _parse_rectangle(row: TableRow) -> Rectangle | None:
    values = [value for column in RECTANGLE_COLUMNS if (value := row.parse_number(column)) is not None]
    if values and (len(values) < 4 or min(values[2:]) <= 0 or max(map(abs, values)) > 4):
        raise row.make_error(
            f"left, top, width and height must all be fractions of the frame, not pixels; got {values}."
        )
    return Rectangle(*values) if values else None
