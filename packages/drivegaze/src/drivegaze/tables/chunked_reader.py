"""Reads a large table in chunks, so that memory use does not grow with the file size."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from drivegaze.tables.column_batch import ColumnBatch
from drivegaze.tables.header_detection import TableHeader, normalize_column_name, split_line
from drivegaze.tables.ragged_rows import RaggedRowPolicy
from drivegaze.tables.streams import REPLACEMENT_CHARACTER, is_compressed, open_bytes
from drivegaze.tables.values import may_contain
from drivegaze.tables.workbooks import format_cell
from drivegaze.utils.errors import InputError, format_count
from drivegaze.utils.prefetch import prefetch_items

TRUNCATION_NOTE = "the last line is truncated and was skipped."
_CHUNK_BYTES = 4 << 20
_PARSER_BLOCK_BYTES = 1 << 19
_SHEET_BATCH_ROWS = 10_000
_MAX_LINE_BYTES = 256 << 20
_NULL_VALUES = ("", "NA")
_DEFAULT_POLICY = RaggedRowPolicy()


class _Chunk(NamedTuple):
    """A byte range of a file that consists of complete lines."""

    offset: int
    size: int
    is_last: bool
    data: bytes | None = None
    """The lines, or None if they are still to be read from `offset`. A compressed file cannot be read that way."""


def iter_column_batches(
    header: TableHeader,
    columns: dict[str, int],
    notes: list[str],
    has_uniform_rows: bool = False,
    policy: RaggedRowPolicy = _DEFAULT_POLICY,
) -> Iterator[ColumnBatch]:
    """Yield the rows below `header` in batches, and append a warning to `notes` if the last line is truncated.

    `columns` maps the name of each column to read to its index. The first one identifies repeated headers, so it must
    not hold free text. With `has_uniform_rows`, truncation inside the last cell is detected too. `policy` specifies
    which rows may have more or fewer cells than the header.
    """
    if header.sheet_rows is None:
        parse_chunk = partial(_parse_chunk, header, columns, has_uniform_rows, policy)
        if header.path.stat().st_size <= _CHUNK_BYTES and not is_compressed(header.path):
            batches: Iterator[ColumnBatch] = map(parse_chunk, _iter_chunks(header))
        else:
            batches = (future.result() for future in prefetch_items(parse_chunk, _iter_chunks(header)))
    else:
        batches = _iter_sheet_batches(header, columns, header.sheet_rows)
    for batch in batches:
        if batch.is_truncated:
            notes.append(f"{header.path}: {TRUNCATION_NOTE}")
        yield _drop_repeated_headers(batch)


def _iter_chunks(header: TableHeader) -> Iterator[_Chunk]:
    with open_bytes(header.path) as file:
        lines = _wrap_raw_lines(file)
        offset = sum(map(len, islice(lines, header.line_number)))
        if is_compressed(header.path):
            yield from _iter_decompressed_chunks(header.path, offset)
            return
        file_size = file.seek(0, io.SEEK_END)
        while offset + _CHUNK_BYTES < file_size:
            stop = min(file.seek(offset + _CHUNK_BYTES) + len(file.readline()), file_size)
            yield _Chunk(offset, stop - offset, stop == file_size)
            offset = stop
        if offset < file_size:
            yield _Chunk(file.seek(offset), file_size - offset, True, file.read(file_size - offset))


def _wrap_raw_lines(file: IO[bytes]) -> IO[str]:
    """Return a reader of lines with one character for each byte, split at LF, CR or CRLF."""
    return io.TextIOWrapper(file, encoding="latin-1", newline="")


def _iter_decompressed_chunks(path: Path, offset: int) -> Iterator[_Chunk]:
    with open_bytes(path) as file:
        file.read(offset)
        data = file.read(_CHUNK_BYTES)
        while data:
            line_end = file.readline(_MAX_LINE_BYTES)
            if len(line_end) == _MAX_LINE_BYTES:
                raise InputError(f"{path} has a line that exceeds the limit of {_MAX_LINE_BYTES >> 20} MB.")
            data, next_data = data + line_end, file.read(_CHUNK_BYTES)
            yield _Chunk(offset, len(data), not next_data, data)
            offset, data = offset + len(data), next_data


def _read_chunk(path: Path, chunk: _Chunk) -> bytes:
    """Return the chunk as valid UTF-8. A byte of another encoding matters only if its cell is read."""
    if (data := chunk.data) is None:
        # Reading on the parser's thread reuses freed memory. Page faults would cost a third of the parse time.
        with path.open("rb") as file:
            file.seek(chunk.offset)
            data = file.read(chunk.size)
    if not data.isascii() and REPLACEMENT_CHARACTER in (text := data.decode(errors="replace")):
        return text.encode()
    return data


def _parse_chunk(
    header: TableHeader, columns: dict[str, int], has_uniform_rows: bool, policy: RaggedRowPolicy, chunk: _Chunk
) -> ColumnBatch:
    field_names, data = list(map(str, range(len(header.column_names)))), _read_chunk(header.path, chunk)
    if has_uniform_rows and chunk.is_last:
        data = _drop_truncated_cell(data, header.separator.encode())
    skipped: list[pyarrow.csv.InvalidRow] = []

    def skip_row(row: pyarrow.csv.InvalidRow) -> str:
        skipped.append(row)
        return "skip"

    indices = sorted(set(columns.values()))
    requested_fields = [field_names[index] for index in indices]
    # Blocks that fit the CPU cache parse a large chunk faster, but a block boundary could fall inside a quoted cell.
    has_quotes = b'"' in data
    block_size = len(data) + 1 if has_quotes or len(data) < 4 * _PARSER_BLOCK_BYTES else _PARSER_BLOCK_BYTES
    read_options = pyarrow.csv.ReadOptions(use_threads=False, block_size=block_size, column_names=field_names)
    parse_options = pyarrow.csv.ParseOptions(delimiter=header.separator, invalid_row_handler=skip_row)
    convert_options = pyarrow.csv.ConvertOptions(
        check_utf8=False,
        include_columns=requested_fields,
        column_types=dict.fromkeys(requested_fields, pa.string()),
        null_values=_NULL_VALUES,
        strings_can_be_null=True,
    )
    try:
        table = pyarrow.csv.read_csv(pa.BufferReader(data), read_options, parse_options, convert_options)
    except pa.ArrowInvalid as error:
        raise InputError(f"{header.path} cannot be read as a table: {error}") from None
    ragged_rows = _read_ragged_rows(header, set(indices), policy, chunk, data, skipped, len(table)) if skipped else {}
    if has_quotes and len(table) + len(skipped) < _count_lines(data):
        _reject_unclosed_quotes(header, chunk, data)
    table = _insert_rows(table, ragged_rows)
    arrays = {
        index: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for index, column in zip(indices, table.columns, strict=True)
    }
    get_line_number, is_truncated = partial(_find_line_number, header, chunk), len(ragged_rows) < len(skipped)
    return ColumnBatch(header, columns, arrays, get_line_number, is_truncated)


def _count_lines(data: bytes) -> int:
    """Count with NumPy, which is five times faster than `bytes.count` and releases the GIL."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) + (not data.endswith(b"\n"))


def _read_ragged_rows(
    header: TableHeader,
    read_columns: set[int],
    policy: RaggedRowPolicy,
    chunk: _Chunk,
    data: bytes,
    skipped: list[pyarrow.csv.InvalidRow],
    regular_row_count: int,
) -> dict[int, list[str]]:
    """Return the cells of the `skipped` rows by their index in the chunk, omitting a truncated last line."""
    rows: dict[int, list[str]] = {}
    headers, cell_counts = header.column_names, set[int]()
    # If only a few rows are ragged, a cell is more likely to be missing or split in the middle than at the end.
    counts_by_is_short = Counter(row.actual_columns < len(headers) for row in skipped)
    for row in skipped:
        cells = split_line(row.text, header.separator)
        is_last = chunk.is_last and row is skipped[-1] and data.rstrip().endswith(row.text.encode().rstrip())
        is_complete = not is_last or data.endswith((b"\n", b"\r")) or len(cells) in cell_counts
        is_systematic = counts_by_is_short[row.actual_columns < len(headers)] >= regular_row_count
        if not row.text.strip(header.separator + ' "\r\n\x1a'):
            cells = []
        elif is_complete and is_systematic and policy.has_all_columns(cells, headers):
            cell_counts.add(len(cells))
        elif is_complete and policy.is_message_row(cells, headers, read_columns):
            cells = cells if policy.message_column in range(len(cells)) else []
        elif is_last and row.actual_columns < len(headers) and "\n" not in row.text.strip():
            continue
        else:
            raise InputError(
                f"{header.format_location(_find_line_number(header, chunk, row.number - 1))}: the line that starts "
                f"with {row.text[:40]!r} has {format_count(row.actual_columns, 'cell')}, but the header has "
                f"{len(headers)}. Export the file again, or correct that line."
            )
        rows[row.number - 1] = cells
    return rows


def _insert_rows(table: pa.Table, rows: dict[int, list[str]]) -> pa.Table:
    """Insert `rows` at their indices in the result. The table's column names are indices into each row's cells."""
    if not rows:
        return table
    columns = [
        [cells[index] if index < len(cells) and cells[index] not in _NULL_VALUES else None for cells in rows.values()]
        for index in map(int, table.column_names)
    ]
    is_inserted = np.zeros(len(table) + len(rows), bool)
    is_inserted[list(rows)] = True
    order = np.where(is_inserted, len(table) + np.cumsum(is_inserted), np.cumsum(~is_inserted)) - 1
    return pa.concat_tables([table, pa.table(columns, schema=table.schema)]).take(order)


def _drop_truncated_cell(data: bytes, separator: bytes) -> bytes:
    """Remove the last cell of an unterminated line if it is empty or has an unclosed quote, making the row ragged."""
    start = data.rfind(b"\n") + 1
    line, previous_line_end = data[start:], data[max(start - 3, 0) : start].rstrip(b"\r\n")
    if line.count(b'"') % 2 and separator + b'"' in line:
        return data[: data.rindex(separator + b'"')]
    return data if previous_line_end.endswith(separator) else data.removesuffix(separator)


def _reject_unclosed_quotes(header: TableHeader, chunk: _Chunk, data: bytes) -> None:
    rows, row_index = csv.reader(io.StringIO(data.decode(), newline=""), delimiter=header.separator), 0
    with suppress(csv.Error):  # a cell of over 128 kB, which also indicates an unclosed quote
        for cells in filter(None, rows):
            if header.has_embedded_rows(cells):
                break
            row_index += 1
        else:
            return
    raise InputError(
        f"{header.format_location(_find_line_number(header, chunk, row_index))}: a quote is not closed on its line, "
        "so the following rows are parsed as one cell. Close or remove the quote."
    )


def _find_line_number(header: TableHeader, chunk: _Chunk, row_index: int) -> int:
    """Return the 1-based line number of a row of `chunk`. `row_index` excludes empty lines, as the parser does."""
    line_number, remaining_bytes = 0, chunk.offset
    with open_bytes(header.path) as file:
        for line_number, line in enumerate(_wrap_raw_lines(file), 1):
            if remaining_bytes > 0:
                remaining_bytes -= len(line)
            elif line.strip("\r\n") and (row_index := row_index - 1) < 0:
                return line_number
    return line_number


def _iter_sheet_batches(
    header: TableHeader, columns: dict[str, int], sheet_rows: Iterator[Sequence[object]]
) -> Iterator[ColumnBatch]:
    indices, first_line_number = sorted(set(columns.values())), header.line_number + 1
    while rows := [[format_cell(row[index]) for index in indices] for row in islice(sheet_rows, _SHEET_BATCH_ROWS)]:
        arrays = {
            index: pa.array([None if text in _NULL_VALUES else text for text in column], pa.string())
            for index, column in zip(indices, zip(*rows, strict=True), strict=True)
        }
        yield ColumnBatch(header, columns, arrays, first_line_number.__add__)
        first_line_number += len(rows)


def _drop_repeated_headers(batch: ColumnBatch) -> ColumnBatch:
    """Drop the header rows that concatenated files contain."""
    first_name = next(iter(batch.columns))
    column, header_text = batch.get_unfiltered_column(first_name), batch.get_header_text(first_name)
    if header_text.isdigit() or not may_contain(column, header_text):
        return batch
    if not (matches := pc.ends_with(column, header_text)).true_count:
        return batch
    is_header: np.ndarray = matches.fill_null(False).to_numpy(zero_copy_only=False)
    header_rows = batch.filter_rows(is_header)
    for name in batch.columns:
        if set(map(normalize_column_name, header_rows.encode_labels(name)[1])) != {
            normalize_column_name(batch.get_header_text(name))
        }:
            raise header_rows.make_error(
                0, name, "a second header has different columns. Use one file for each export."
            )
    return batch.filter_rows(~is_header)
