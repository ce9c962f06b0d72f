"""Reads the screen size and the viewing distance from Tobii Pro Lab exports and `drivegaze record` session logs."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from drivegaze.gaze.visual_angle import GEOMETRY_FORMAT_HINT
from drivegaze.logs.session_log import is_session_log, read_session_metadata
from drivegaze.logs.table_format import compact_header
from drivegaze.tables import NoHeaderError, iter_column_batches, iter_table_headers
from drivegaze.utils.errors import InputError

_PRO_LAB_PATTERNS = {
    "width_px": "recordingresolutionwidth(px|pixels)?",
    "height_px": "recordingresolutionheight(px|pixels)?",
    "x_px": "gazepoint{eye}x(dacspx|px|pixels)?",
    "x_mm": "gazepoint{eye}x(dacsmm)+",
    "distance_mm": "eyeposition{eye}z(dacsmm)+",
}
_MIN_SAMPLE_COUNT = 1000


@dataclass(frozen=True)
class _ValidationTarget:
    target: tuple[float, float]
    distance_mm: float | None


@dataclass(frozen=True)
class _ValidationDetails:
    points: list[_ValidationTarget]


def read_log_geometry(path: Path) -> str:
    """Return the geometry at the start of the log `path` as `parse_geometry` reads it, such as "528x297mm@630mm"."""
    try:
        if is_session_log(path):
            lengths_mm = _read_session_lengths(path)
        else:
            lengths_mm = _read_pro_lab_lengths(path, "left") or _read_pro_lab_lengths(path, "right")
    except (NoHeaderError, ValidationError):
        lengths_mm = None
    if lengths_mm is None or not all(1 <= length < np.inf for length in lengths_mm):
        raise InputError(
            f"{path} does not state the viewing geometry. Only the logs of `drivegaze record` do, and Pro Lab exports "
            f"with the eye position and gaze point in DACSmm. Pass --geometry with {GEOMETRY_FORMAT_HINT}."
        )
    return "{:.0f}x{:.0f}mm@{:.0f}mm".format(*lengths_mm)


def _read_session_lengths(path: Path) -> tuple[float, ...] | None:
    """Return the screen's width and height, and the distance to the last validation's most central target, in mm."""
    header = next(iter_table_headers(path, lambda cells: "details" in map(compact_header, cells), "details", []))
    keys, details = list(map(compact_header, header.column_names)), []
    screen_mm = read_session_metadata(path).setup.screen_mm
    for batch in iter_column_batches(header, {name: keys.index(name) for name in ("kind", "details")}, []):
        details += batch.filter_rows(batch.match_rows("kind", lambda kind: kind.casefold() == "validation")).get_texts(
            "details"
        )
    points = TypeAdapter(_ValidationDetails).validate_json(details[-1]).points if details else []
    distances = [
        (np.hypot(*np.subtract(point.target, 0.5)), point.distance_mm) for point in points if point.distance_mm
    ]
    return (*screen_mm, min(distances)[1]) if distances else None


def _find_pro_lab_columns(cells: list[str], eye: str) -> dict[str, int]:
    return {
        name: index
        for name, pattern in _PRO_LAB_PATTERNS.items()
        for index, cell in enumerate(cells)
        if re.fullmatch(pattern.format(eye=eye), compact_header(cell))
    }


def _read_pro_lab_lengths(path: Path, eye: str) -> tuple[float, ...] | None:
    """Return the screen's width and height and the median distance of `eye`, in mm, or None without valid samples.

    The pixel pitch is the ratio of the same gaze positions in millimeters and in pixels.
    """
    headers = iter_table_headers(
        path, lambda cells: len(_find_pro_lab_columns(cells, eye)) == len(_PRO_LAB_PATTERNS), "", []
    )
    header = next(headers)
    columns, rows = _find_pro_lab_columns(header.column_names, eye), np.zeros((0, len(_PRO_LAB_PATTERNS)))
    for batch in iter_column_batches(header, columns, []):
        values = np.column_stack([batch.parse_numbers(name, max_value=0) for name in _PRO_LAB_PATTERNS])
        rows = np.concatenate([rows, values[(values > 0).all(axis=1)]])
        if len(rows) >= _MIN_SAMPLE_COUNT:
            break
    if not len(rows):
        return None
    width_px, height_px, x_px, x_mm, distance_mm = rows.T
    pitch_mm = np.median(x_mm / x_px)
    return width_px[0] * pitch_mm, height_px[0] * pitch_mm, float(np.median(distance_mm))
