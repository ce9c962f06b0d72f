"""Converting the rows of MM-AU's workbooks to the dataset's annotation columns."""

import re
from pathlib import Path
from typing import Any

from drivegaze.dataset.mmau_workbook import CLIP_COLUMNS, TYPE_COLUMNS, WorkbookClip
from drivegaze.tables import NoHeaderError, TableRow, iter_table_headers, normalize_column_name, read_rows
from drivegaze.utils.errors import InputError

_CODED_COLUMNS = {
    "weather": ("weather", ("sunny", "rainy", "snowy", "foggy")),
    "light": ("light", ("day", "night")),
    "scene": ("scenes", ("highway", "tunnel", "mountain", "urban", "rural")),
    "road": ("linear", ("arterial", "curve", "intersection", "T-junction", "ramp")),
}
"""By dataset column, the prefix of the workbook's header and the labels for its codes, which start at 1."""
_KEY_FRAME_HEADERS = {
    "abnormal_frame": "abnormal_start_frame",
    "collision_frame": "accident_frame",
    "end_frame": "abnormal_end_frame",
}


def is_mmau_workbook(path: Path) -> bool:
    """Return whether `path` has MM-AU's columns. Raise `InputError` if it is a single sheet exported as text."""

    def is_header(cells: list[str]) -> bool:
        return {*CLIP_COLUMNS, "accident_frame"} <= set(map(normalize_column_name, cells))

    try:
        header = next(iter_table_headers(path, is_header, "MM-AU's columns", notes=[]))
    except NoHeaderError:
        return False
    if header.sheet is None:
        raise InputError(f"{path} is one sheet of MM-AU's workbook. Specify the workbook, which has the type names.")
    return True


def read_type_names(path: Path) -> dict[int | None, str | None]:
    """Return the accident type names by id. Only the CAP subset's workbook has them, for DADA's types too."""
    id_column, name_column = TYPE_COLUMNS
    try:
        return {row.parse_index(id_column): row.get_text(name_column) for row in read_rows(path, TYPE_COLUMNS)}
    except NoHeaderError:
        return {}


def get_subset_name(clip_id: str) -> str:
    """Return "CAP" if the video id in `clip_id` has six digits, or "DADA" if it has three."""
    return "CAP" if len(clip_id.rpartition("/")[2]) > 3 else "DADA"


def strip_special_tokens(text: str | None) -> str | None:
    """Remove [CLS] (sometimes misspelled [CLE]), [SEP] and stray characters after it, and normalize whitespace."""
    return " ".join(re.sub(r"\[CL[SE]\]", " ", (text or "").partition("[SEP]")[0]).split()) or None


def extract_annotations(clip: WorkbookClip, type_name: str | None) -> dict[str, Any]:
    """Return the annotation values of `clip`, with 0-based frame indices and `type_name` as the collision text."""
    row = clip.row
    frames = {column: _parse_key_frame(row, header) for column, header in _KEY_FRAME_HEADERS.items()}
    has_collision = row.parse_number(_find_column(row, "whether")) != 0 and row.parse_number("accident_frame") != -1
    return {
        "source": get_subset_name(clip.clip_id),
        "accident_type": str(clip.accident_type),
        **frames,
        "collision_frame": frames["collision_frame"] if has_collision else None,
        "collision": strip_special_tokens(type_name) if has_collision else None,
        "cause": strip_special_tokens(row.get_text("causes")),
        "prevention": strip_special_tokens(row.get_text("measures")),
        "description": strip_special_tokens(row.get_text("texts")),
        **{column: _decode_label(row, prefix, labels) for column, (prefix, labels) in _CODED_COLUMNS.items()},
    }


def _find_column(row: TableRow, prefix: str) -> str:
    """Return the column that starts with `prefix`. The rest of such a header is a legend of its codes."""
    return next((key for key in row.cells if key.startswith(prefix)), prefix)


def _parse_key_frame(row: TableRow, column: str) -> int | None:
    """Convert the workbook's 1-based frame number, or -1 for no frame, to a 0-based index or None."""
    frame_number = None if row.parse_number(column) == -1 else row.parse_index(column)
    return None if frame_number is None else max(frame_number - 1, 0)


def _decode_label(row: TableRow, prefix: str, labels: tuple[str, ...]) -> str | None:
    code = row.parse_index(_find_column(row, prefix))
    if code is not None and not 1 <= code <= len(labels):
        raise row.make_error(f"{prefix} must be a code from 1 to {len(labels)}, got {code}.")
    return None if code is None else labels[code - 1]
