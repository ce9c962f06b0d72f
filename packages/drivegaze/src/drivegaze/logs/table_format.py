"""The base class of tabular log formats, and the header and flag parsing that they share."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import ClassVar

import numpy as np

from drivegaze.gaze import events
from drivegaze.gaze.stimulus import UNIT_RECTANGLE, Rectangle
from drivegaze.logs.lost_gaze import find_placeholders
from drivegaze.logs.recording import average_eyes, round_size
from drivegaze.logs.stimuli import StimulusState
from drivegaze.logs.timestamps import infer_us_per_unit
from drivegaze.tables import ColumnBatch, TableHeader
from drivegaze.tables.ragged_rows import RaggedRowPolicy
from drivegaze.tables.values import parse_number
from drivegaze.utils.errors import InputError
from drivegaze.video import Size

EYES = ("left", "right")
RECTANGLE_COLUMNS = ("left", "top", "width", "height")
GAZE_COLUMNS = [f"{eye}{name}" for eye in ("", "left_", "right_") for name in ("x", "y", "point")]

_MAX_COORDINATE_PX = 50_000
_MOVEMENT_LABELS = {"fixation": events.FIXATION, "pursuit": events.FIXATION, "saccade": events.SACCADE}
_FLAG_VALUES = {"true": 1.0, "yes": 1.0, "valid": 1.0, "false": 0.0, "no": 0.0, "invalid": 0.0, "": np.nan}


@lru_cache(maxsize=1024)
def compact_header(text: str) -> str:
    """Return a column name in lowercase, without spaces, brackets or the dots with which R replaces them."""
    return re.sub(r"[\W_]+", "", text.casefold())


def find_columns(header: TableHeader, names_by_header: Mapping[str, str]) -> dict[str, int]:
    """Return the column index of each standard name, in the order of `names_by_header`, whose keys are compacted."""
    indices: dict[str, int] = {}
    for index, text in enumerate(map(compact_header, header.column_names)):
        if text in names_by_header and indices.setdefault(names_by_header[text], index) != index:
            raise InputError(f"{header.path}: the column '{header.column_names[index]}' appears twice. Remove one.")
    return {name: indices[name] for name in names_by_header.values() if name in indices}


def parse_flags(batch: ColumnBatch, name: str) -> np.ndarray:
    """Parse a column of numbers, or of words such as `true` (1) and `invalid` (0). Blank or absent cells are NaN."""
    codes, labels = batch.encode_labels(name)
    words = [label.casefold() for label in labels]
    if all(word in _FLAG_VALUES for word in words):
        return np.array([_FLAG_VALUES[word] for word in words]).take(codes)
    if any(word and word in _FLAG_VALUES for word in words):
        row_index = int(np.array([word not in _FLAG_VALUES for word in words])[codes].argmax())
        raise batch.make_error(row_index, name, f"'{labels[codes[row_index]][:60]}' is neither true nor false.")
    try:
        return np.array([parse_number(label) for label in labels], float).take(codes)
    except ValueError:
        return batch.parse_numbers(name, max_value=0)  # its error names the line


def find_invalid_rows(batch: ColumnBatch, name: str) -> np.ndarray:
    """Return a mask of the rows whose validity flag `name` is false or blank. Without that column, all are valid."""
    return ~(parse_flags(batch, name) > 0) if name in batch else np.zeros(len(batch), bool)


def find_rows_with_validity(batch: ColumnBatch) -> np.ndarray:
    """Return a mask of the rows with a validity code for either eye. Tobii's event rows have none."""
    return batch.match_rows("left_validity", bool) | batch.match_rows("right_validity", bool)


def is_fractional(x: np.ndarray) -> bool:
    """Return whether the gaze coordinates `x` are too small to be in pixels."""
    if (np.abs(x[::100]) >= 2).any():  # a subset is enough for nearly every log in pixels
        return False
    x = x[~np.isnan(x)]
    return len(x) >= 10 and bool(np.abs(x).max() < 2 and np.any(x % 1))


class TableFormat:
    """The interpretation of one table of gaze samples. A subclass overrides what differs from these defaults.

    `columns` maps standard names, such as `time`, `left_x` and `stimulus`, to column indices. `read_gaze`,
    `read_movement_labels` and `iter_stimulus_states` receive batches that contain only sample rows.
    """

    format: str
    time_unit: str = ""
    """A key of `US_PER_UNIT`, or empty if the unit must be inferred from the sampling interval."""
    inferable_time_units: tuple[str, ...] = ("ms", "us")
    is_script_output = False
    """Whether the table may have short message rows, and timestamps that were taken when its rows were written."""
    is_frame_indexed = False
    in_screen_fractions = False
    in_stimulus_fractions = False
    stimulus_event_pattern: ClassVar[re.Pattern[str] | None] = None
    """Matches the events that delimit a stimulus, with `start` or `end` as group 1."""
    has_uniform_rows = False
    """Whether every line is a sample, so that a truncated last line is a lost sample."""
    subject = recording_name = ""
    """The subject and the recording's name, for tables that state them above the header instead of in columns."""

    def __init__(self, header: TableHeader, columns: dict[str, int]) -> None:
        self.header, self.columns = header, columns

    def has_columns(self, *names: str) -> bool:
        """Return whether the table has a column for each of the standard `names`."""
        return all(name in self.columns for name in names)

    def require_gaze_columns(self, expected: str) -> None:
        """Raise `InputError` if the table has no pair of x and y columns. `expected` names the vendor's columns."""
        if not any(self.has_columns(f"{eye}x", f"{eye}y") for eye in ("", "left_", "right_")):
            raise InputError(f"{self.header.path} has no gaze columns. Export it with {expected}.")

    @property
    def clock(self) -> str:
        """The quoted name of the time column."""
        return f"'{self.header.column_names[self.columns['time']].strip()}'"

    @property
    def has_pixel_columns(self) -> bool:
        """Whether the values in the gaze columns are pixels."""
        return not self.in_screen_fractions

    @property
    def ragged_row_policy(self) -> RaggedRowPolicy:
        """The rows that may have more or fewer cells than the header."""
        if not self.is_script_output:
            return RaggedRowPolicy()
        gaze_columns = [self.columns[name] for name in GAZE_COLUMNS if name in self.columns]
        return RaggedRowPolicy(self.columns.get("message"), gaze_columns)

    def get_us_per_unit(self, clock: str, times: np.ndarray) -> float:
        """Return the microseconds in one unit of a recording's `times`, after checking the implied sampling rate."""
        units = (self.time_unit,) if self.time_unit else self.inferable_time_units
        return infer_us_per_unit(self.header.path, clock, times, *units)

    def read_timestamps(self, batch: ColumnBatch) -> np.ndarray:
        """Return each row's time on each of the table's clocks, with shape (rows, clocks)."""
        return batch.parse_numbers("time", max_value=0 if self.time_unit == "s" else np.inf)[:, None]

    def resolve_times(self, timestamps: np.ndarray) -> tuple[np.ndarray, str, list[str]]:
        """Reduce a recording's `timestamps` to one clock, and return the times, the clock's name and any notes."""
        return timestamps[:, 0], self.clock, []

    def find_sample_rows(self, batch: ColumnBatch) -> np.ndarray:
        """Return a mask of the rows that are gaze samples, whether tracked or lost."""
        return np.ones(len(batch), bool)

    def read_events(self, batch: ColumnBatch) -> tuple[np.ndarray, Iterable[str], Iterable[str]]:
        """Return a mask of the rows that have an event, and the names and values of those events."""
        has_event = batch.match_rows("event", bool)
        event_rows = batch.filter_rows(has_event)
        return has_event, event_rows.get_texts("event"), event_rows.get_texts("event_value")

    def find_lost_rows(self, batch: ColumnBatch, eye: str) -> np.ndarray:
        """Return a mask of the rows in which `eye` is lost. Tobii's codes range from 0 (certain) to 4 (not found)."""
        return batch.match_rows(f"{eye}_validity", _is_invalid_code)

    def read_points(self, batch: ColumnBatch, prefix: str) -> np.ndarray:
        """Return the x and y columns, or the column of pairs, whose names start with `prefix`, with shape (2, rows)."""
        if f"{prefix}point" in batch:
            return batch.parse_pairs(f"{prefix}point")
        max_value = _MAX_COORDINATE_PX if self.has_pixel_columns else 0
        return np.array([batch.parse_numbers(f"{prefix}{axis}", max_value) for axis in "xy"])

    def read_tracked_points(self, batch: ColumnBatch, prefix: str) -> np.ndarray:
        """Return `read_points`, with NaN for placeholders such as (0, 0) if the table has no validity column."""
        points = self.read_points(batch, prefix)
        if any(name.endswith("validity") for name in self.columns):
            return points
        return np.where(find_placeholders(points), np.nan, points)

    def read_gaze(self, batch: ColumnBatch) -> np.ndarray:
        """Return the combined gaze of both eyes, with shape (2, rows) and NaN for lost samples."""
        if self.has_columns("x", "y") or self.has_columns("point"):
            left_lost_indices = self.find_lost_rows(batch, "left").nonzero()[0]
            gaze = self.read_tracked_points(batch, "")
            gaze[:, left_lost_indices[self.find_lost_rows(batch.select_rows(left_lost_indices), "right")]] = np.nan
            return gaze
        eye_points = []
        for eye in EYES:
            is_lost, points = self.find_lost_rows(batch, eye), self.read_tracked_points(batch, f"{eye}_")
            eye_points.append(np.where(is_lost | np.isnan(points[0]) | np.isnan(points[1]), np.nan, points))
        return average_eyes(*eye_points)

    def read_movement_labels(self, batch: ColumnBatch) -> np.ndarray:
        """Return the log's eye movement label for each row, as a constant of `drivegaze.gaze.events`."""
        return batch.map_labels("movement", lambda name: _MOVEMENT_LABELS.get(name.casefold(), events.OTHER), np.uint8)

    def read_screen_size(self, first_row: ColumnBatch) -> Size | None:
        """Return the screen's (height, width) from a recording's first sample row, or None if it is not stated."""
        return round_size(first_row.parse_numbers("screen_height")[0], first_row.parse_numbers("screen_width")[0])

    def check_gaze_unit(self, samples: np.ndarray) -> None:
        """Raise `InputError` if the range of a recording's gaze contradicts the table's unit."""
        x = samples["x"]
        if not (self.in_screen_fractions or self.in_stimulus_fractions) and is_fractional(x):
            raise InputError(
                f"{self.header.path} has the headers of {self.format}, but x ranges from {np.nanmin(x):g} to "
                f"{np.nanmax(x):g}, which is not in pixels. Specify its columns and their units with --column."
            )

    def iter_stimulus_states(self, batch: ColumnBatch, first_sample_index: int) -> Iterator[StimulusState]:
        """Yield the stimulus state of the first row, and of each row at which the name or the rectangle changes."""
        is_change = batch.find_changed_rows("stimulus", "media", *RECTANGLE_COLUMNS)
        changes = batch.filter_rows(is_change)
        rectangles = zip(*(changes.parse_numbers(name).tolist() for name in RECTANGLE_COLUMNS), strict=True)
        media_sizes = map(round_size, changes.parse_numbers("media_height"), changes.parse_numbers("media_width"))
        indices = (is_change.nonzero()[0] + first_sample_index).tolist()
        for index, stimulus, media, values, media_size in zip(
            indices, changes.get_texts("stimulus"), changes.get_texts("media"), rectangles, media_sizes, strict=True
        ):
            display_size = round_size(values[3], values[2])
            stimulus_rect = Rectangle(*values) if display_size and not any(map(math.isnan, values)) else None
            stimulus_rect = UNIT_RECTANGLE if self.in_stimulus_fractions else stimulus_rect
            yield StimulusState(index, stimulus or media, media, stimulus_rect, media_size, display_size)


@lru_cache(maxsize=64)
def _is_invalid_code(text: str) -> bool:
    return re.fullmatch(r"invalid|[234]([.,]0*)?", text.casefold()) is not None
