"""Reads small, user-written tables one row at a time."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from drivegaze.tables import values
from drivegaze.tables.header_detection import (
    NotTextError,
    TableHeader,
    format_location,
    iter_table_headers,
    normalize_column_name,
)
from drivegaze.tables.streams import open_bytes
from drivegaze.tables.workbooks import format_cell
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import check_file_size

_MAX_TABLE_MEGABYTES = 2000
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class TableRow:
    """A row of a small table. Getters return None for a blank or absent cell, and errors include the line number."""

    path: Path
    line: int
    cells: dict[str, str]
    """The text of each cell, by normalized column name."""
    sheet: str | None = None

    def make_error(self, message: str) -> InputError:
        """Return an error that prefixes `message` with the file and line of this row."""
        return InputError(f"{format_location(self.path, self.sheet, self.line)}: {message}")

    def get_text(self, column: str) -> str | None:
        """Return the cell's text, or None if it is a missing value as R, pandas or Excel write one."""
        cell = self.cells.get(column, "")
        return None if cell in ("", "NA", "NaN", "#N/A") else cell

    def parse_number(self, column: str, may_exceed_1000: bool = False) -> float | None:
        """Return the cell as a float. With `may_exceed_1000`, a value such as `1,234` is rejected as ambiguous."""
        cell = self.cells.get(column, "")
        if may_exceed_1000 and re.match(values.AMBIGUOUS_NUMBER_PATTERN, cell):
            raise self.make_error(f"{column}: {values.describe_ambiguous_number(cell)}")
        try:
            return values.parse_number(cell)
        except ValueError:
            raise self.make_error(
                f"{column} is '{cell}'; expected a number without units or thousands separators."
            ) from None

    def parse_datetime_us(self, column: str) -> float | None:
        """Return an ISO 8601 date-time as microseconds since 1970; see `parse_datetimes_us`."""
        if (cell := self.get_text(column)) is None:
            return None
        (time_us,) = values.parse_datetimes_us(
            pa.array([cell]), lambda _, message: self.make_error(f"{column}: {message}")
        )
        return None if np.isnan(time_us) else float(time_us)

    def parse_index(self, column: str) -> int | None:
        """Return the cell as a non-negative integer, such as a count or a frame index."""
        value = self.parse_number(column, True)
        if value is not None and not (value.is_integer() and 0 <= value < 2**31):
            raise self.make_error(f"{column} is '{self.cells[column]}'; expected an integer from 0 to {2**31 - 1:,}.")
        return None if value is None else int(value)


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file, which may be compressed, with their line endings."""
    check_file_size(path, _MAX_TABLE_MEGABYTES, "a list or table")
    content = io.BytesIO()
    with open_bytes(path) as file:
        while chunk := file.read(_READ_BYTES):
            if content.tell() + content.write(chunk) > _MAX_TABLE_MEGABYTES * 10**6:
                raise InputError(f"{path} decompresses to over {_MAX_TABLE_MEGABYTES:,} MB, the limit for a table.")
    content.seek(0)
    try:
        return io.TextIOWrapper(content, encoding="utf-8-sig", newline="").readlines()
    except UnicodeDecodeError:
        raise NotTextError(path) from None


def read_rows(
    path: Path, required: Collection[str], optional: Collection[str] = (), notes: list[str] | None = None
) -> list[TableRow]:
    """Return the rows of a text file, or of all sheets of a workbook that have the `required` columns.

    Every row needs a value in those columns. Columns that are neither required nor `optional` are listed in `notes`.
    """
    return list(iter_rows(path, required, optional, notes))


def iter_rows(
    path: Path, required: Collection[str], optional: Collection[str] = (), notes: list[str] | None = None
) -> Iterator[TableRow]:
    """Yield the rows that `read_rows` returns, for a table that may be long."""

    def is_header(cells: list[str]) -> bool:
        return set(required) <= set(map(normalize_column_name, cells))

    notes = [] if notes is None else notes
    is_empty = True
    for header in iter_table_headers(path, is_header, f"the columns {', '.join(required)}", notes):
        keys = [normalize_column_name(text) for text in header.column_names]
        if duplicate := next((key for key in keys if key and keys.count(key) > 1), None):
            raise InputError(f"{header.format_location(header.line_number)}: the column {duplicate} appears twice.")
        if unknown_keys := [key for key in keys if key and key not in (*required, *optional)]:
            notes.append(f"{path}: unknown columns were not read: {format_truncated_list(unknown_keys)}.")
        for row in _iter_data_rows(header, keys):
            if blank_column := next((column for column in required if not row.get_text(column)), None):
                raise row.make_error(f"{blank_column} is blank.")
            is_empty = False
            yield row
    if is_empty:
        raise InputError(f"{path} has a header but no rows.")


def _iter_data_rows(header: TableHeader, keys: list[str]) -> Iterator[TableRow]:
    """Yield the rows below `header`, without empty rows and repetitions of the header."""
    for line_number, raw_cells in _iter_raw_rows(header):
        cells = [cell.replace("\xa0", " ").strip() for cell in raw_cells]
        if not any(cells) or (
            len(cells) == len(keys) and all(map(str.__eq__, map(normalize_column_name, cells), keys))
        ):
            continue
        cells_by_key = {key: cell for key, cell in zip(keys, cells + [""] * len(keys), strict=False) if key}
        row = TableRow(header.path, line_number, cells_by_key, header.sheet)
        if any(cells[len(keys) :]):
            raise row.make_error(
                f"{len(cells)} cells, but the header has {len(keys)}. Quote cells that contain {header.separator!r}."
            )
        if header.has_embedded_rows(raw_cells):
            raise row.make_error("a quote on an earlier line is never closed, so several rows are parsed as one cell.")
        yield row


def _iter_raw_rows(header: TableHeader) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each line below `header`."""
    if header.sheet_rows is not None:
        yield from enumerate((list(map(format_cell, row)) for row in header.sheet_rows), header.line_number + 1)
        return
    lines = (line.strip(" \x1a") for line in read_lines(header.path)[header.line_number :])
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield header.line_number + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{header.format_location(header.line_number + reader.line_num)}: {error}.") from None
