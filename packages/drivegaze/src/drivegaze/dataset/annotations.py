"""Reading `annotations.csv`, or an MM-AU workbook: each clip's split, key frames and texts."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from drivegaze.dataset.mmau_annotations import extract_annotations, is_mmau_workbook
from drivegaze.dataset.mmau_workbook import read_workbook
from drivegaze.dataset.records import ClipRecord
from drivegaze.dataset.schema import ANNOTATIONS
from drivegaze.formats.clip_ids import ClipIdResolver, derive_clip_id, normalize_name
from drivegaze.formats.prompts import CAUSAL_CONNECTOR
from drivegaze.tables import NoHeaderError, TableRow, read_rows
from drivegaze.utils.errors import InputError, format_truncated_list

KEY_FRAME_COLUMNS = ("abnormal_frame", "collision_frame", "end_frame")
ID_COLUMNS = ("clip_id", "video", "file_name", "filename")
CAPTION_COLUMNS = ("caption", "prompt", "text")

Annotations = dict[str, tuple[TableRow, dict[str, Any]]]
"""By clip id, the table row and its parsed values for the annotation columns that the file has."""


@dataclass(frozen=True)
class _WorkbookRow(TableRow):
    """A row of an MM-AU workbook. Users cannot be expected to correct it, so mismatches with clips are tolerated."""


def read_annotations(path: Path, notes: list[str], extra_columns: Collection[str] = ()) -> Annotations:
    """Read an annotation table. Unknown columns are reported in `notes`, except the caller's `extra_columns`."""
    try:
        rows = _read_table_rows(path, ID_COLUMNS[0], extra_columns, notes)
    except NoHeaderError:
        if is_mmau_workbook(path):
            return _read_workbook_annotations(path, notes)
        rows = _read_rows_with_id_alias(path, extra_columns, notes)
    annotations: Annotations = {}
    for row in rows:
        values = {column.name: _parse_cell(row, column) for column in ANNOTATIONS if column.name in row.cells}
        if not values.get("collision"):
            values |= _parse_caption(row, values.get("cause"))
        answer, options = values.get("answer"), values.get("options") or []
        if (options or answer is not None) and (answer is None or answer >= len(options) or len(options) < 2):
            expected = "options must be two or more texts joined by '|', and answer the 0-based index of one"
            raise row.make_error(f"{expected}; got options {options} and answer {answer}.")
        first_row, first_values = annotations.setdefault(derive_clip_id(row.cells["clip_id"]), (row, values))
        if first_values != values:
            raise row.make_error(
                f"the clip '{row.cells['clip_id']}' is described differently on line {first_row.line}."
            )
    return annotations


def match_annotations(annotations: Annotations, clips: Mapping[str, ClipRecord], notes: list[str]) -> Annotations:
    """Restrict an MM-AU workbook's `annotations` to `clips`, and clamp its key frames to their videos' lengths.

    The annotations of any other table are returned unchanged.
    """
    first_row = next((row for row, _ in annotations.values()), None)
    if not isinstance(first_row, _WorkbookRow):
        return annotations
    resolver, matches, clamped_ids, path = ClipIdResolver(clips), {}, [], first_row.path
    for workbook_id, (row, values) in annotations.items():
        video_id = workbook_id.partition("/")[2]
        is_unique = values["source"] == "CAP"  # DADA's video ids are unique only within an accident type
        if clip_id := resolver.resolve_name(workbook_id) or (video_id if is_unique and video_id in clips else None):
            matches[clip_id] = row, (values := dict(values))
            if clips[clip_id].video and clamp_key_frames(values, clips[clip_id].num_frames):
                clamped_ids.append(clip_id)
    if not matches:
        raise make_no_match_error(path, annotations, clips)
    if missing_ids := [clip_id for clip_id in clips if clip_id not in matches]:
        notes.append(f"{path} has no row for {format_truncated_list(missing_ids)}.")
    if clamped_ids:
        notes.append(f"{path}: key frames past the end were clamped or cleared: {format_truncated_list(clamped_ids)}.")
    return matches


def make_no_match_error(path: Path, table_ids: Collection[str], clip_ids: Collection[str]) -> InputError:
    """Return the error for an annotation table whose `table_ids` match none of `clip_ids`."""
    actual, expected = format_truncated_list(table_ids, 3), format_truncated_list(clip_ids, 3)
    return InputError(f"{path} matches no clip: it lists {actual}, but the clip ids are {expected}.")


def is_similar_length(frame_count: int, reference_count: int) -> bool:
    """Return whether two lengths differ by at most 3 frames, as DADA's frame directories and its workbook do."""
    return abs(frame_count - reference_count) <= 3


def clamp_key_frames(values: dict[str, Any], frame_count: int) -> list[str]:
    """Correct the key frames in `values` that exceed `frame_count`, in place, and return their column names.

    `end_frame`, and any key frame at most 3 frames past the last frame, becomes the last frame. Others become None.
    """
    columns = [column for column in KEY_FRAME_COLUMNS if (values.get(column) or 0) >= frame_count]
    for column in columns:
        can_clamp = column == "end_frame" or is_similar_length(values[column], frame_count - 1)
        values[column] = frame_count - 1 if can_clamp else None
    return columns


def _read_workbook_annotations(path: Path, notes: list[str]) -> Annotations:
    annotations: Annotations = {}
    clips = read_workbook(path)
    if not any(clip.type_name for clip in clips):
        notes.append(f"{path} has no accident type names, so the prompts consist of the cause only.")
    for clip in clips:
        values = extract_annotations(clip, clip.type_name)
        values = {column: value for column, value in values.items() if column in ANNOTATIONS.names}
        annotations[clip.clip_id] = _WorkbookRow(**vars(clip.row)), values
    return annotations


def _read_table_rows(path: Path, id_column: str, extra_columns: Collection[str], notes: list[str]) -> list[TableRow]:
    rows = read_rows(path, [id_column], [*ANNOTATIONS.names, *CAPTION_COLUMNS, *extra_columns], notes)
    return [replace(row, cells=row.cells | {"clip_id": row.cells[id_column]}) for row in rows]


def _read_rows_with_id_alias(path: Path, extra_columns: Collection[str], notes: list[str]) -> list[TableRow]:
    for id_column in ID_COLUMNS[1:]:
        with suppress(NoHeaderError):
            return _read_table_rows(path, id_column, extra_columns, notes)
    raise NoHeaderError(f"{path} has no header with a column clip_id or video, separated by tab, comma or semicolon.")


def _parse_caption(row: TableRow, explicit_cause: str | None) -> dict[str, str | None]:
    """Use the row's caption as `collision`. A caption in the form of a forward prompt also provides `cause`."""
    columns = [column for column in CAPTION_COLUMNS if column in row.cells]
    caption = next(filter(None, map(row.get_text, columns)), "")
    cause, _, collision = caption.rpartition(f", {CAUSAL_CONNECTOR} ")
    return {"cause": explicit_cause or cause or None, "collision": collision or None} if columns else {}


def _parse_cell(row: TableRow, column: pa.Field) -> Any:
    if pa.types.is_integer(column.type):
        return row.parse_index(column.name)
    text = row.get_text(column.name)
    if text and column.name == "options":
        return [option.strip() for option in text.split("|")]
    return normalize_name(text).rstrip(".") if text and column.name == "split" else text
