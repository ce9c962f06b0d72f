"""Readers of delimited text and workbooks that tolerate any common separator, decimal commas, titles and empty rows."""

from drivegaze.tables.chunked_reader import iter_column_batches
from drivegaze.tables.column_batch import ColumnBatch
from drivegaze.tables.header_detection import (
    MAX_TITLE_LINES,
    NoHeaderError,
    TableHeader,
    find_table_header,
    iter_table_headers,
    normalize_column_name,
)
from drivegaze.tables.rows import TableRow, iter_rows, read_lines, read_rows
from drivegaze.tables.values import BLANK_NUMBERS

__all__ = [
    "BLANK_NUMBERS",
    "MAX_TITLE_LINES",
    "ColumnBatch",
    "NoHeaderError",
    "TableHeader",
    "TableRow",
    "find_table_header",
    "iter_column_batches",
    "iter_rows",
    "iter_table_headers",
    "normalize_column_name",
    "read_lines",
    "read_rows",
]
