"""Writing a table of results as CSV or Parquet, one batch of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv
import pyarrow.parquet as pq

from drivegaze.utils.errors import InputError
from drivegaze.utils.files import write_atomically

_MIN_ROW_GROUP_ROWS = 65_536
_FORMULA_PATTERN = r"^('*[-=+@\s])"
"""Matches text that a spreadsheet would evaluate, even after leading apostrophes, so that escaping is reversible."""


def check_output_path(path: Path, *column_lists: Sequence[str], option: str = "--out") -> None:
    """Raise InputError unless `path` is a CSV or Parquet file name that is new or has one of the `column_lists`."""
    if path.is_dir() or path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"{option} must be a file name that ends in .csv or .parquet, got {path}.")
    if path.is_symlink() or (path.exists() and _read_column_names(path) not in [*map(list, column_lists)]):
        raise InputError(f"{path} exists, and is not earlier output of this command. Specify another {option}.")


def write_batches(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
    """Write `batches` atomically in the format of the suffix of `path`, and return the row count."""
    row_count, is_csv = 0, _is_csv(path)
    text_columns = [column.name for column in schema if pa.types.is_string(column.type)]
    with (
        write_atomically(path) as temporary_path,
        pa_csv.CSVWriter(str(temporary_path), schema)
        if is_csv
        else pq.ParquetWriter(temporary_path, schema, compression="zstd", use_dictionary=text_columns) as writer,
    ):
        for table in _group_batches(batches):
            writer.write_table(_escape_formulas(table) if is_csv else table)
            row_count += len(table)
    return row_count


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _read_column_names(path: Path) -> list[str] | None:
    """Return the column names of the table at `path`, or None if it is not a table."""
    if not path.is_file():
        return None
    try:
        if not _is_csv(path):
            return pq.read_schema(path).names
        with pa_csv.open_csv(path) as reader:
            return reader.schema.names
    except (pa.ArrowException, UnicodeDecodeError):
        return None


def _group_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Concatenate small `batches`, since a row group for each would make a Parquet file large and slow to read."""
    pending, row_count = [], 0
    for batch in batches:
        pending.append(batch)
        row_count += len(batch)
        if row_count >= _MIN_ROW_GROUP_ROWS:
            yield pa.Table.from_batches(pending).combine_chunks()
            pending, row_count = [], 0
    if row_count:
        yield pa.Table.from_batches(pending).combine_chunks()


def _escape_formulas(table: pa.Table) -> pa.Table:
    """Prefix each text cell that a spreadsheet would evaluate with an apostrophe."""
    for index, column in enumerate(table.schema):
        if pa.types.is_string(column.type):
            table = table.set_column(index, column, pc.replace_substring_regex(table[index], _FORMULA_PATTERN, r"'\1"))
    return table
