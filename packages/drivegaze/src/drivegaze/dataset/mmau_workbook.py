"""Reading MM-AU's annotation workbooks by header, since CAP and DADA order their sheets and columns differently."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from drivegaze.tables import MAX_TITLE_LINES, TableRow, normalize_column_name
from drivegaze.tables.workbooks import iter_sheets
from drivegaze.utils.errors import InputError

CLIP_COLUMNS = ("video", "type", "total_frames")
TYPE_COLUMNS = ("类别", "事故类型文本")
"""The headers "category" and "accident type text" of the sheet that names the accident types."""


@dataclass(frozen=True)
class WorkbookClip:
    """One clip's row in a workbook."""

    clip_id: str
    """The path of the clip's directory, such as `11/003380` in CAP or `11/042` in DADA."""
    accident_type: int
    type_name: str | None
    """None unless the workbook is CAP's, because only that one names the accident types."""
    num_frames: int
    row: TableRow
    """All cells of the row, by normalized header."""


def read_workbook(path: Path) -> list[WorkbookClip]:
    """Return the distinct clips of the workbook at `path`, in its row order."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    all_sheets = [list(rows) for _, rows in iter_sheets(path)]
    clip_tables = [rows for sheet in all_sheets if (rows := list(_iter_sheet_rows(path, sheet, CLIP_COLUMNS)))]
    if not clip_tables:
        raise InputError(
            f"{path} has no sheet of clips with MM-AU's columns video, type and total frames. "
            "Save your own annotations as CSV."
        )
    type_rows = (row for sheet in all_sheets for row in _iter_sheet_rows(path, sheet, TYPE_COLUMNS))
    type_names = {row.parse_index(TYPE_COLUMNS[0]): row.get_text(TYPE_COLUMNS[1]) for row in type_rows}
    clips: dict[str, WorkbookClip] = {}
    for rows in clip_tables:
        # CAP's video ids have six digits and DADA's three. If leading zeros were dropped, only CAP's exceed 999.
        digit_count = 6 if any(len(row.cells["video"]) > 3 for row in rows) else 3
        for row in rows:
            video_id, type_id, num_frames = map(row.parse_index, CLIP_COLUMNS)
            if video_id is None or type_id is None or not num_frames:
                raise row.make_error("video, type and total frames must be numbers, and total frames at least 1.")
            clip_id = f"{type_id}/{video_id:0{digit_count}}"
            clip = clips.setdefault(clip_id, WorkbookClip(clip_id, type_id, type_names.get(type_id), num_frames, row))
            if clip.row.cells != row.cells:
                raise row.make_error(f"the clip '{clip_id}' is described differently on line {clip.row.line}.")
    return list(clips.values())


def _iter_sheet_rows(path: Path, sheet: list[list[str]], columns: tuple[str, ...]) -> Iterator[TableRow]:
    """Yield the non-empty rows below the header that has `columns`, or nothing if `sheet` has no such header."""
    keys: list[str] = []
    for line_number, raw_cells in enumerate(sheet, 1):
        cells = [cell.replace("\xa0", " ").strip() for cell in raw_cells]
        if keys:
            cells_by_key = dict(zip(keys, cells, strict=False))
            if any(cells) and normalize_column_name(cells_by_key[columns[0]]) != columns[0]:  # skips repeated headers
                yield TableRow(path, line_number, cells_by_key)
        elif line_number > MAX_TITLE_LINES + 1:
            return
        elif set(columns) <= set(map(normalize_column_name, cells)):
            keys = list(map(normalize_column_name, cells))
