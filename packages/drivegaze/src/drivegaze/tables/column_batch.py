"""A batch of rows of a large table, whose columns remain strings until they are parsed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import pairwise

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.tables import values
from drivegaze.tables.header_detection import TableHeader
from drivegaze.utils.errors import InputError

_MAX_SCALAR_ROWS = 12
"""Up to this row count, reading a column cell by cell costs less than the fixed overhead of Arrow's kernels."""

_Encoding = tuple[np.ndarray, list[str]]
"""Each row's index into the unique strings of a column, and those strings."""


@dataclass(eq=False)
class ColumnBatch:
    """The requested columns of consecutive rows. Methods take a key of `columns` as `name`."""

    header: TableHeader
    columns: dict[str, int]
    """The index in the file of each requested column, by the name that the caller chose."""
    arrays: dict[int, pa.Array]
    """The strings of each requested column by its index in the file, including the rows that are not selected."""
    get_line_number: Callable[[int], int]
    """Returns the line number of a row of `arrays`. It may read the file again, so it is only for errors."""
    is_truncated: bool = False
    """Whether these rows are followed by an incomplete last line."""
    row_indices: np.ndarray | None = None
    """The selected rows of `arrays`, or None for all. A column is copied only when it is accessed."""

    # All views of the same `arrays` share these caches.
    _is_constant_cache: dict[str, bool] = field(default_factory=dict)
    _encoding_cache: dict[str, _Encoding] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._unfiltered_row_count = len(next(iter(self.arrays.values())))

    def __len__(self) -> int:
        return self._unfiltered_row_count if self.row_indices is None else len(self.row_indices)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def get_unfiltered_column(self, name: str) -> pa.Array:
        """Return the column's strings, including the rows that are not selected."""
        return self.arrays[self.columns[name]]

    def _get_column(self, name: str) -> pa.Array:
        column = self.get_unfiltered_column(name)
        return column if self.row_indices is None else column.filter(self._row_mask)

    def _get_cells(self, name: str) -> list[str]:
        """Return the selected strings unmodified, with an empty one for null. It is for a few rows only."""
        column = self.get_unfiltered_column(name)
        rows = range(len(self)) if self.row_indices is None else self.row_indices.tolist()
        return [column[row].as_py() or "" for row in rows]

    def _take_selected(self, unfiltered: np.ndarray) -> np.ndarray:
        return unfiltered if self.row_indices is None else unfiltered.take(self.row_indices)

    @cached_property
    def _row_mask(self) -> pa.Array:
        """`row_indices` as a Boolean array. Arrow's `filter` copies runs of rows, and is faster than its `take`."""
        is_selected = np.zeros(self._unfiltered_row_count, bool)
        is_selected[self.row_indices] = True
        return pa.array(is_selected)

    def get_header_text(self, name: str) -> str:
        """Return the column's name as it is spelled in the file."""
        return self.header.column_names[self.columns[name]]

    def make_error(self, row_index: int, name: str, message: str) -> InputError:
        """Return an error that prefixes `message` with the file, line and column of a cell."""
        line_number = self.get_line_number(int(row_index if self.row_indices is None else self.row_indices[row_index]))
        location = self.header.format_location(line_number)
        return InputError(f"{location}, column '{self.get_header_text(name)}': {message}")

    def _get_error_factory(self, name: str) -> values.ErrorFactory:
        return lambda row_index, message: self.make_error(row_index, name, message)

    def select_rows(self, indices: np.ndarray) -> "ColumnBatch":
        """Return a view of the rows at `indices`, which must be strictly ascending."""
        row_indices = indices if self.row_indices is None else self.row_indices[indices]
        caches = self._is_constant_cache, self._encoding_cache
        return ColumnBatch(
            self.header, self.columns, self.arrays, self.get_line_number, self.is_truncated, row_indices, *caches
        )

    def filter_rows(self, mask: np.ndarray) -> "ColumnBatch":
        """Return a view of the rows where the Boolean `mask` is true."""
        return self if np.count_nonzero(mask) == len(mask) else self.select_rows(mask.nonzero()[0])

    def is_constant(self, name: str) -> bool:
        """Return whether the column is absent or has one value in all rows, as most columns of an export do."""
        if name not in self.columns:
            return True
        if name not in self._is_constant_cache:
            column = self.get_unfiltered_column(name)
            self._is_constant_cache[name] = column.slice(1).equals(column.slice(0, max(len(column) - 1, 0)))
        return self._is_constant_cache[name]

    def _get_constant_text(self, name: str) -> str:
        has_cell = name in self.columns and self._unfiltered_row_count
        return _strip_cell(self.get_unfiltered_column(name)[0].as_py()) if has_cell else ""

    def _encode_unfiltered(self, name: str) -> _Encoding:
        if name not in self._encoding_cache:
            self._encoding_cache[name] = _encode_texts(self.get_unfiltered_column(name))
        return self._encoding_cache[name]

    def encode_labels(self, name: str) -> _Encoding:
        """Return each row's index into the column's unique strings, and those strings. An absent column is blank."""
        if name not in self.columns or (len(self) and self.is_constant(name)):
            return np.zeros(len(self), np.int32), [self._get_constant_text(name)]
        return self._encode_unfiltered(name) if self.row_indices is None else _encode_texts(self._get_column(name))

    def get_texts(self, name: str) -> list[str]:
        """Return each row's string, without surrounding whitespace."""
        if name not in self.columns:
            return [""] * len(self)
        if len(self) <= _MAX_SCALAR_ROWS:
            return list(map(_strip_cell, self._get_cells(name)))
        codes, labels = self.encode_labels(name)
        return [labels[code] for code in codes.tolist()]

    def map_labels(self, name: str, function: Callable[[str], object], dtype: npt.DTypeLike) -> np.ndarray:
        """Return `function` of each row's string. It is called once per unique string, also of unselected rows."""
        if self.is_constant(name):
            return np.array([function(self._get_constant_text(name))], dtype).repeat(len(self))
        codes, labels = self._encode_unfiltered(name)
        return np.array(list(map(function, labels)), dtype).take(self._take_selected(codes))

    def match_rows(self, name: str, predicate: Callable[[str], bool]) -> np.ndarray:
        """Return a mask of the rows whose string satisfies `predicate`; see `map_labels`."""
        return self.map_labels(name, predicate, bool)

    def find_changed_rows(self, *names: str) -> np.ndarray:
        """Return a mask of the first row, and of each row that differs from the previous one in any of `names`."""
        is_changed = np.zeros(len(self), bool)
        is_changed[:1] = True
        for name in names:
            if not self.is_constant(name):
                codes = self._take_selected(_encode_runs(self.get_unfiltered_column(name)))
                is_changed[1:] |= codes[1:] != codes[:-1]
        return is_changed

    def find_blank_rows(self) -> np.ndarray:
        """Return a mask of the rows in which every requested column is empty."""
        if not all(column.null_count for column in self.arrays.values()):
            return np.zeros(len(self), bool)
        null_masks = (column.is_null() for column in self.arrays.values())
        return self._take_selected(reduce(pc.and_, null_masks).to_numpy(zero_copy_only=False))

    def find_filled_rows(self, *names: str) -> np.ndarray:
        """Return a mask of the rows in which any of the columns `names` is present and not empty."""
        columns = [self.get_unfiltered_column(name) for name in names if name in self.columns]
        if not columns or not all(column.null_count for column in columns):
            return np.full(len(self), bool(columns))
        valid_masks = (column.is_valid() for column in columns)
        return self._take_selected(reduce(pc.or_, valid_masks).to_numpy(zero_copy_only=False))

    def parse_numbers(self, name: str, max_value: float = math.inf) -> np.ndarray:
        """Return the column as float64, with NaN for blank cells or an absent column.

        `max_value` is the largest plausible value. `1,234` is a decimal if 1234 exceeds it, and otherwise ambiguous.
        """
        if name not in self.columns:
            return np.full(len(self), np.nan)
        if len(self) <= _MAX_SCALAR_ROWS and (parsed := values.parse_plain_numbers(self._get_cells(name))) is not None:
            return parsed
        column, make_error = self._get_column(name), self._get_error_factory(name)
        parsed = values.parse_numbers(column, make_error)
        if max_value >= 1000:
            # A workbook's numeric cells always have a decimal point, regardless of their display format.
            marks = ",." if self.header.sheet is None else ","
            values.reject_thousands_separators(column, parsed, marks, max_value, make_error)
        return parsed

    def parse_datetimes_us(self, name: str) -> np.ndarray:
        """Return a column of ISO 8601 date-times as float64 microseconds since 1970, with NaN for blank cells."""
        return values.parse_datetimes_us(self._get_column(name), self._get_error_factory(name))

    def parse_pairs(self, name: str) -> np.ndarray:
        """Return a column of pairs such as `(0.4, 0.5)` as an array of shape (2, rows), with NaN for blank cells."""
        return values.parse_pairs(self._get_column(name), self._get_error_factory(name))


def _encode_texts(texts: pa.Array) -> _Encoding:
    encoded = texts.dictionary_encode("encode")
    codes, labels = encoded.indices.to_numpy(), list(map(_strip_cell, encoded.dictionary.to_pylist()))
    if len(set(labels)) == len(labels):
        return codes, labels
    codes_by_label = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    return np.array([codes_by_label[label] for label in labels], np.int32)[codes], list(codes_by_label)


def _encode_runs(texts: pa.Array) -> np.ndarray:
    """Return a code for each row that is equal for equal strings. For long runs, it is faster than `_encode_texts`."""
    runs, codes_by_label = pc.call_function("run_end_encode", [texts]), dict[str, int]()
    codes = [codes_by_label.setdefault(_strip_cell(text), len(codes_by_label)) for text in runs.values.to_pylist()]
    lengths = [stop - start for start, stop in pairwise([0, *runs.run_ends.to_pylist()])]
    return np.array(codes, np.int32).repeat(lengths)


def _strip_cell(text: str | None) -> str:
    return (text or "").replace("\xa0", " ").strip()
