"""Finds the header row and the separator of a table, in a text file or in the sheets of a workbook."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from drivegaze.tables.streams import open_text
from drivegaze.tables.workbooks import format_cell, is_workbook, iter_verified_sheets
from drivegaze.utils.errors import InputError, format_truncated_list

MAX_TITLE_LINES = 100
_SEPARATORS = "\t,;|"
_MAX_LINE_CHARACTERS = 1 << 20

HeaderPredicate = Callable[[list[str]], bool]


def normalize_column_name(text: str) -> str:
    """Return a column name in snake case, so that `Clip ID`, `clip-id` and `clip_id` are equal."""
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_")


@dataclass(frozen=True)
class TableHeader:
    """The location, separator and column names of a table in a file."""

    path: Path
    separator: str
    line_number: int
    """The 1-based line of the header, or 0 if the file has no header row."""
    column_names: list[str]
    title_lines: Sequence[str] = ()
    """The lines above the header."""
    sheet: str | None = None
    sheet_rows: Iterator[Sequence[object]] | None = None
    """The rows below the header of a workbook's sheet, which can be iterated once."""

    def format_location(self, line_number: int) -> str:
        """Return the file, the sheet and `line_number` as the prefix of an error message."""
        return format_location(self.path, self.sheet, line_number)

    def has_embedded_rows(self, cells: Iterable[str]) -> bool:
        """Return whether a quoted cell contains complete rows, which parsers accept if the cell count matches."""
        return any("\n" in cell and 0 < len(self.column_names) - 1 <= cell.count(self.separator) for cell in cells)


def format_location(path: Path, sheet: str | None, line_number: int) -> str:
    """Return a line of a text file, or a row of a sheet, as the prefix of an error message."""
    return f"{path}, line {line_number}" if sheet is None else f"{path}, sheet '{sheet}', row {line_number}"


class NoHeaderError(InputError):
    """The file is readable, but does not contain the expected table or log."""


class NotTextError(InputError):
    """The file is not UTF-8 text."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(path)  # this argument rebuilds the error when a worker process sends it

    def __str__(self) -> str:
        return f"{self.args[0]} is not UTF-8 text. Save it as CSV or TSV with the UTF-8 encoding."


def require_file(path: Path) -> None:
    """Raise `InputError` unless `path` is an existing file."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")


def find_table_header(path: Path, is_header: HeaderPredicate, expected: str) -> TableHeader:
    """Return the first line of a text file whose cells satisfy `is_header`.

    `expected` describes the header in the `NoHeaderError` that is raised if no line matches.
    """
    require_file(path)
    return _find_text_header(path, is_header, expected)


def _find_text_header(path: Path, is_header: HeaderPredicate, expected: str) -> TableHeader:
    title_lines: list[str] = []
    with open_text(path) as file:
        while len(title_lines) <= MAX_TITLE_LINES and (line := file.readline(_MAX_LINE_CHARACTERS)):
            if "\0" in line:
                raise NotTextError(path)
            splits = _split_at_separators(line)
            if candidates := [separator for separator, cells in splits.items() if is_header(cells)]:
                separator = max(candidates, key=lambda candidate: (len(splits[candidate]), candidate == ","))
                return TableHeader(path, separator, len(title_lines) + 1, list(splits[separator]), title_lines)
            title_lines.append(line)
    raise NoHeaderError(f"{path} has no header with {expected}, separated by tabs, commas or semicolons.")


@lru_cache(maxsize=4)
def _split_at_separators(line: str) -> dict[str, list[str]]:
    """Return the cells of `line` by separator. They are cached, as a study's logs share one header, so copy them."""
    return {separator: split_line(line, separator) for separator in _SEPARATORS}


def split_line(line: str, separator: str) -> list[str]:
    """Return the cells of one line of delimited text, or an empty list if it cannot be parsed."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # a cell that is too long for any header
        return []


def iter_table_headers(
    path: Path, is_header: HeaderPredicate, expected: str, notes: list[str]
) -> Iterator[TableHeader]:
    """Yield the header of a text file, or of each sheet of a workbook. Sheets without one are listed in `notes`."""
    require_file(path)
    if not is_workbook(path):
        yield _find_text_header(path, is_header, expected)
        return
    has_header, skipped_sheets = False, []
    for sheet, rows in iter_verified_sheets(path):
        title_lines: list[str] = []
        for row in islice(rows, MAX_TITLE_LINES + 1):
            if is_header(cells := list(map(format_cell, row))):
                has_header = True
                yield TableHeader(path, "\t", len(title_lines) + 1, cells, title_lines, sheet, rows)
                break
            title_lines.append("\t".join(cells))
        else:
            skipped_sheets += [f"'{sheet}'"] if any(map(str.strip, title_lines)) else []
    if not has_header:
        raise NoHeaderError(f"{path} has no sheet with a header with {expected}.")
    if skipped_sheets:
        notes.append(f"{path}: sheets without the header were skipped: {format_truncated_list(skipped_sheets)}.")
