"""Readers of the two delimited formats: drivegaze's boxes table, and MOTChallenge text."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from drivegaze.formats.box_files.base import BOX_DTYPE, ClipBoxes, format_object_id, parse_causal_flag
from drivegaze.formats.boxes import BOX_FORMAT_HINT, CORNER_COLUMNS
from drivegaze.tables import (
    ColumnBatch,
    TableHeader,
    find_table_header,
    iter_column_batches,
    iter_table_headers,
    normalize_column_name,
    read_lines,
)
from drivegaze.tables.header_detection import split_line
from drivegaze.tables.values import parse_number
from drivegaze.utils.errors import InputError

TRACKED_OBJECT = "track"
"""The id of the one object in a table that `vidsyn track` wrote."""
_REQUIRED_COLUMNS = ("clip_id", "frame", *CORNER_COLUMNS)
_OPTIONAL_COLUMNS = ("object", "kind", "causal", "tracked")
_MOT_COLUMNS = ("frame", "id", "left", "top", "width", "height", "confidence", "class")
_MIN_MOT_CELLS, _MOT_GROUND_TRUTH_CELLS = 6, 9


def read_box_table(path: Path, notes: list[str]) -> list[ClipBoxes]:
    """Read a table with the columns of `data_specs/boxes.md`, as text or as a workbook."""

    def is_header(cells: list[str]) -> bool:
        return set(_REQUIRED_COLUMNS) <= set(map(normalize_column_name, cells))

    clips = []
    for header in iter_table_headers(path, is_header, f"the columns {', '.join(_REQUIRED_COLUMNS)}", notes):
        keys = list(map(normalize_column_name, header.column_names))
        columns = {name: keys.index(name) for name in (*_REQUIRED_COLUMNS[::-1], *_OPTIONAL_COLUMNS) if name in keys}
        if duplicate := next((name for name in columns if keys.count(name) > 1), None):
            raise InputError(f"{header.format_location(header.line_number)}: the column {duplicate} appears twice.")
        for batch in _read_batches(header, columns):
            boxes, (codes, names) = _parse_table_rows(batch), batch.encode_labels("clip_id")
            _reject_rows(batch, batch.match_rows("clip_id", lambda name: not name), "clip_id", "a clip id")
            order = np.argsort(codes, kind="stable")
            for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
                clips.append(ClipBoxes(path, [names[codes[rows[0]]]], boxes[rows], is_in_pixels=False))
    return clips


def _parse_table_rows(batch: ColumnBatch) -> np.ndarray:
    boxes = np.zeros(len(batch), BOX_DTYPE)
    boxes["frame"] = _parse_integers(batch, "frame", 0)
    for name in CORNER_COLUMNS:
        boxes[name] = values = batch.parse_numbers(name, max_value=1)
        _reject_rows(batch, ~((values >= 0) & (values <= 1)), name, f"a number from 0 to 1: {BOX_FORMAT_HINT}")
    for low, high in (("x0", "x1"), ("y0", "y1")):
        _reject_rows(batch, boxes[high] <= boxes[low], high, f"more than {low}: {BOX_FORMAT_HINT}")
    codes, labels = batch.encode_labels("object")
    boxes["object"], boxes["kind"] = (
        np.array(list(map(format_object_id, labels)), object)[codes],
        batch.get_texts("kind"),
    )
    codes, labels = batch.encode_labels("causal")
    flags = np.full(len(labels), None)
    for code, label in enumerate(labels):
        try:
            flags[code] = parse_causal_flag(label)
        except InputError as error:
            raise batch.make_error(int(np.argmax(codes == code)), "causal", str(error)) from None
    boxes["causal"] = flags[codes]
    if "tracked" in batch and "object" not in batch:
        boxes["object"] = TRACKED_OBJECT
        if "causal" not in batch:
            boxes["causal"] = True
    return boxes


def read_mot(path: Path) -> list[ClipBoxes]:
    """Read MOTChallenge text. Class names come from a `labels.txt` in the same directory, as CVAT exports it."""
    expected = f"the columns {', '.join(_REQUIRED_COLUMNS)}, and no MOT row of {', '.join(_MOT_COLUMNS[:6])}"
    first_row = find_table_header(path, _is_mot_row, expected)
    for line_number, line in enumerate(first_row.title_lines, 1):
        if sum(map(bool, split_line(line, first_row.separator))) >= _MIN_MOT_CELLS - 1:
            raise InputError(
                f"{path}, line {line_number}: expected a MOT row of at least {_MIN_MOT_CELLS} numbers, or a header "
                f"with {', '.join(_REQUIRED_COLUMNS)}, got '{line.strip():.80}'."
            )
    cell_count = len(first_row.column_names)
    value_count = sum(map(bool, first_row.column_names))
    column_names = [*_MOT_COLUMNS, *map(str, range(len(_MOT_COLUMNS) + 1, cell_count + 1))][:cell_count]
    header = replace(first_row, line_number=first_row.line_number - 1, column_names=column_names)
    # In the MOT layout with ten columns, the eighth is a world coordinate instead of a class id.
    names = _MOT_COLUMNS if len(_MOT_COLUMNS) <= value_count <= _MOT_GROUND_TRUTH_CELLS else _MOT_COLUMNS[:6]
    labels_path = path.with_name("labels.txt")
    labels = dict(enumerate(map(str.strip, read_lines(labels_path)), 1)) if labels_path.is_file() else {}
    directory = path.resolve().parent
    clip_name = (directory.parent if directory.name in ("gt", "det") else directory).name
    clip_names = [clip_name] if path.stem.lower() in ("gt", "det") else [f"{clip_name}/{path.stem}", path.stem]
    parts = [
        _parse_mot_rows(batch, labels) for batch in _read_batches(header, {name: names.index(name) for name in names})
    ]
    return [ClipBoxes(path, clip_names, np.concatenate(parts), first_frame=1)] if parts else []


def _parse_mot_rows(batch: ColumnBatch, labels: dict[int, str]) -> np.ndarray:
    boxes = np.zeros(len(batch), BOX_DTYPE)
    boxes["frame"], boxes["causal"] = _parse_integers(batch, "frame", 0), None
    boxes["object"] = ["" if track_id < 0 else str(track_id) for track_id in _parse_integers(batch, "id", -1).tolist()]
    class_ids = _parse_integers(batch, "class", -1).tolist() if "class" in batch else [-1] * len(batch)
    boxes["kind"] = ["" if class_id < 0 else labels.get(class_id, f"class {class_id}") for class_id in class_ids]
    values = {name: batch.parse_numbers(name, max_value=0) for name in _MOT_COLUMNS[2:6]}
    for name, column in values.items():
        _reject_rows(batch, ~np.isfinite(column), name, "a number of pixels")
    boxes["x0"], boxes["x1"] = values["left"], values["left"] + values["width"]
    boxes["y0"], boxes["y1"] = values["top"], values["top"] + values["height"]
    return boxes


def _is_mot_row(cells: list[str]) -> bool:
    try:
        return len(cells) >= _MIN_MOT_CELLS and all(parse_number(cell.strip()) is not None for cell in cells[:6])
    except ValueError:
        return False


def _read_batches(header: TableHeader, columns: dict[str, int]) -> list[ColumnBatch]:
    """Return the batches without blank rows. A truncated last line is an error, since its box would be lost."""
    truncation_notes: list[str] = []
    batches = [
        batch.filter_rows(~batch.find_blank_rows()) for batch in iter_column_batches(header, columns, truncation_notes)
    ]
    if truncation_notes:
        raise InputError(f"{header.path} ends with an incomplete line. Restore the file, or delete that line.")
    return [batch for batch in batches if len(batch)]


def _parse_integers(batch: ColumnBatch, name: str, min_value: int) -> np.ndarray:
    values = batch.parse_numbers(name)
    is_valid = (values >= min_value) & (values < 2**31) & (values == np.rint(values))
    _reject_rows(batch, ~is_valid, name, f"an integer from {min_value} to {2**31 - 1:,}")
    return values.astype(np.int64)


def _reject_rows(batch: ColumnBatch, is_invalid: np.ndarray, name: str, expected: str) -> None:
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise batch.make_error(index, name, f"got '{batch.get_texts(name)[index]}', but expected {expected}.")
