"""Identifies the columns of a Pro Lab export, in any of its header styles."""

import re
from functools import lru_cache

from drivegaze.logs.table_format import RECTANGLE_COLUMNS, compact_header
from drivegaze.tables import TableHeader
from drivegaze.utils.errors import InputError

_UNITS_BY_SUFFIX = {
    "ms": "ms",
    "us": "us",
    "μs": "us",
    "px": "px",
    "dacspx": "px",
    "rcspx": "px",
    "dacsmm": "mm",
    "rcsmm": "mm",
    "mcsnorm": "norm",
    "mcspx": "media px",
    "degrees": "deg",
    "mm": "mm",
    "pixels": "px",
}
_NAMES_BY_HEADER = {
    "recordingtimestamp": "time",
    "computertimestamp": "computer_time",
    "eyetrackertimestamp": "tracker_time",
    "averagevalidationaccuracy": "accuracy",
    "sensor": "sensor",
    "participantname": "subject",
    "recordingname": "recording",
    "recordingfixationfiltername": "filter",
    "recordingresolutionwidth": "screen_width",
    "recordingresolutionheight": "screen_height",
    "event": "event",
    "eventvalue": "event_value",
    "gazepointx": "x",
    "gazepointy": "y",
    "gazepointleftx": "left_x",
    "gazepointlefty": "left_y",
    "gazepointrightx": "right_x",
    "gazepointrighty": "right_y",
    "validityleft": "left_validity",
    "validityright": "right_validity",
    "presentedstimulusname": "stimulus",
    "presentedmedianame": "media",
    "presentedmediapositionx": "left",
    "presentedmediapositiony": "top",
    "presentedmediawidth": "width",
    "presentedmediaheight": "height",
    "originalmediawidth": "media_width",
    "originalmediaheight": "media_height",
    "eyemovementtype": "movement",
    "mousepositionx": "mouse",
}
_HEADER_PATTERN = re.compile(f"({'|'.join(_NAMES_BY_HEADER)})({'|'.join(_UNITS_BY_SUFFIX)})?")
_UNDECODED_MICRO = re.compile(r"[\ufffd?]s\b")
"""The unit µs in a file that was saved in a Windows code page."""
_TIME_COLUMNS = ("time", "computer_time", "tracker_time")
"""The standard names of the timestamp columns, in order of preference."""


@lru_cache(maxsize=1024)
def parse_header(text: str) -> tuple[str, str] | None:
    """Return the standard name and the unit of the column `text`, or None if the column is not read."""
    match = _HEADER_PATTERN.fullmatch(compact_header(_UNDECODED_MICRO.sub("us", text).replace("°", "degrees")))
    return (_NAMES_BY_HEADER[match[1]], _UNITS_BY_SUFFIX.get(match[2], "")) if match else None


def is_header(cells: list[str]) -> bool:
    """Return whether `cells` has one of Pro Lab's time columns."""
    return any(parsed[0] in _TIME_COLUMNS for parsed in map(parse_header, cells) if parsed)


def select_columns(header: TableHeader) -> tuple[dict[str, int], str]:
    """Return the indices of the columns to read, by standard name, and the time unit if the header states it.

    Gaze is in screen pixels, as `x` and `y` or for each eye. `media_x` and `media_y`, if returned, take precedence.
    """
    columns: dict[str, int] = {}
    units: dict[str, str] = {}
    for index, parsed in enumerate(map(parse_header, header.column_names)):
        if parsed is None or (parsed[1] in ("mm", "media px") and parsed[0] not in _TIME_COLUMNS):
            continue
        name, unit = parsed
        if name == "accuracy" and unit != "deg":
            continue
        name = f"media_{name}" if unit == "norm" and name not in _TIME_COLUMNS else name
        if columns.setdefault(name, index) != index:
            raise InputError(f"{header.path}: the column '{header.column_names[index]}' appears twice. Remove one.")
        units[name] = unit
    clock = next(name for name in _TIME_COLUMNS if name in columns)
    columns = {"time": columns[clock]} | {name: index for name, index in columns.items() if name not in _TIME_COLUMNS}

    def has_columns(*names: str) -> bool:
        return all(name in columns for name in names)

    has_screen = has_columns("screen_width") or has_columns("stimulus")
    if not has_screen and any(compact_header(text).startswith("gazepoint3d") for text in header.column_names):
        raise InputError(f"{header.path} is from Tobii's glasses, whose gaze is relative to a camera, not to a screen.")
    has_screen_gaze = any(has_columns(f"{eye}x", f"{eye}y") for eye in ("", "left_", "right_"))
    unused_names = ["media_left_x", "media_left_y", "media_right_x", "media_right_y"]
    if not has_columns("media_x", "media_y") or (has_screen_gaze and has_columns(*RECTANGLE_COLUMNS)):
        unused_names += ["media_x", "media_y"]
        if not has_screen_gaze:
            raise InputError(f"{header.path} has no gaze columns. Export it with 'Gaze point X' and 'Gaze point Y'.")
    unused_names += ["left_x", "left_y", "right_x", "right_y"] if has_columns("x", "y") else ["x", "y"]
    if has_columns("sensor"):
        unused_names.append("mouse")
    time_unit = units[clock] if units[clock] in ("ms", "us") else ""
    return {name: index for name, index in columns.items() if name not in unused_names}, time_unit
