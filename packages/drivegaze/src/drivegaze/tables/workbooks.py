"""Reads Excel and OpenDocument workbooks as rows of cells."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import reduce
from inspect import signature
from pathlib import Path

from drivegaze.utils.errors import InputError

WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xls", ".ods"})
MAX_CELLS = 150_000_000
_ZIP_MAGIC, _XLS_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_DIMENSION = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')


def is_workbook(path: Path) -> bool:
    """Return whether `path` starts with a workbook's magic bytes. Some programs name text files `.xls`."""
    return _read_magic(path) in (_ZIP_MAGIC, _XLS_MAGIC)


def iter_sheets(path: Path) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """Yield the name of each sheet and its rows of strings."""
    for name, rows in _iter_raw_sheets(path):
        yield name, (list(map(format_cell, row)) for row in rows)


def iter_verified_sheets(path: Path) -> Iterator[tuple[str, Iterator[Sequence[object]]]]:
    """Verify the checksums, as corruption could alter numbers, and yield each sheet's name and unformatted rows."""
    if _read_magic(path) == _ZIP_MAGIC:
        try:
            with zipfile.ZipFile(path) as archive:
                for name in archive.namelist():
                    _verify_member(path, archive, name)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeDecodeError) as error:
            raise _make_read_error(path, error) from None
    return _iter_raw_sheets(path)


def format_cell(cell: object) -> str:
    """Return the value of a cell as a string, in which integers have no decimal point."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _make_read_error(path: Path, error: BaseException) -> InputError:
    return InputError(f"{path} is not a readable workbook: {error}. Save or export it again.")


def _verify_member(path: Path, archive: zipfile.ZipFile, name: str) -> None:
    with archive.open(name) as member:
        if last_cell := _DIMENSION.search(member.read(4096)):
            column_count = reduce(lambda count, letter: count * 26 + letter - 64, last_cell[1], 0)
            if column_count * int(last_cell[2]) > MAX_CELLS:
                raise InputError(
                    f"{path} has a sheet that extends to cell {last_cell[1].decode()}{last_cell[2].decode()}, which "
                    f"exceeds the limit of {MAX_CELLS:,} cells. Delete the cells outside the table, or save it as TSV."
                )
        while member.read(1 << 20):  # reading to the end verifies the checksum
            pass


def _iter_raw_sheets(path: Path) -> Iterator[tuple[str, Iterator[Sequence[object]]]]:
    import python_calamine as calamine

    try:
        with calamine.CalamineWorkbook.from_path(str(path)) as workbook:
            # Version 0.12 warns without this argument, and earlier versions do not accept it.
            options = dict.fromkeys({"load_merged_cells"} & {*signature(workbook.get_sheet_by_name).parameters}, False)
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name, **options)
                yield name, iter(sheet.iter_rows() if sheet.height else ())
    except calamine.CalamineError as error:
        raise _make_read_error(path, error) from None
