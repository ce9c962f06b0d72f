"""Parses numbers, points and date-times. One grammar of numbers applies to single cells and to columns."""

import re
from collections.abc import Callable
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.utils.errors import InputError

BLANK_NUMBERS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "-", "."]
"""Spellings of a missing number. They match in any letter case."""
AMBIGUOUS_NUMBER_PATTERN = r"^-?[1-9]\d{0,2}[.,]\d{3}$"
"""Matches values such as `1,234`, whose separator may mark decimals or thousands."""
_DATETIME = re.compile(
    r"(?P<date>\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d([.,]\d{1,9})?(?P<zone>Z|[-+]\d\d(:?\d\d)?)?", re.ASCII
)
# Both `re` and Arrow evaluate these two patterns. C libraries print NaN with a sign and a payload, as in `-nan(ind)`.
_BLANK = re.compile(rf"(?i)^({'|'.join(map(re.escape, BLANK_NUMBERS))}|[-+]?nan(\(\w*\))?)$", re.ASCII)
_NUMBER = re.compile(r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$", re.ASCII)
_AMBIGUOUS_NUMBER = re.compile(AMBIGUOUS_NUMBER_PATTERN)
_MAX_MAGNITUDE = 1e100
_PAIR_SEPARATORS = (", ", "; ", ";", ",")
_TO_FLOAT = pc.CastOptions.safe(pa.float64())

ErrorFactory = Callable[[int, str], InputError]
"""Returns the error for a row index and a message about that row."""


def describe_ambiguous_number(text: str) -> str:
    """Return the error message for a `text` that matches `AMBIGUOUS_NUMBER_PATTERN`."""
    return f"'{text}' could be a decimal or have a thousands separator. Save numbers without thousands separators."


def may_contain(texts: pa.Array, substring: str) -> bool:
    """Return whether the data buffer of `texts` contains `substring`. A match across two texts is a false positive."""
    return substring.encode() in _copy_data_buffer(texts)


def _copy_data_buffer(texts: pa.Array) -> bytes:
    data = texts.buffers()[2]
    return b"" if data is None else data.to_pybytes()


def replace_blanks_with_null(texts: pa.Array) -> pa.Array:
    """Trim the texts, and replace each spelling of a missing number with null."""
    trimmed = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.match_substring_regex(trimmed, _BLANK.pattern), None, trimmed)


def parse_number(text: str) -> float | None:
    """Parse a number with a decimal point or comma. Return None if it is missing; raise ValueError if invalid."""
    text = text.strip()
    if _BLANK.match(text):
        return None
    if not _NUMBER.match(text) or abs(value := float(text.replace(",", "."))) > _MAX_MAGNITUDE:
        raise ValueError(f"{text!r} is not a number.")
    return value


def parse_plain_numbers(texts: list[str]) -> np.ndarray | None:
    """Return the result of `parse_numbers` for a few `texts`, or None if any of them is invalid or ambiguous."""
    if any(_AMBIGUOUS_NUMBER.match(text.strip()) for text in texts):
        return None
    try:
        return np.array([np.nan if (value := parse_number(text)) is None else value for text in texts], float)
    except ValueError:
        return None


def parse_numbers(texts: pa.Array, make_error: ErrorFactory) -> np.ndarray:
    """Apply `parse_number` to a column, and return float64 values with NaN for missing ones."""

    def make_number_error(row: int) -> InputError:
        text = texts[row].as_py()[:60]
        return make_error(row, f"'{text}' is not a number. Save numbers without units or thousands separators.")

    try:
        values = _cast_to_float(texts)
    except pa.ArrowInvalid:
        trimmed = replace_blanks_with_null(texts)
        if (row := pc.index(pc.match_substring_regex(trimmed, _NUMBER.pattern), False).as_py()) >= 0:
            raise make_number_error(row) from None
        values = _cast_to_float(trimmed)
    if np.count_nonzero(is_too_large := np.abs(values) > _MAX_MAGNITUDE):
        raise make_number_error(int(is_too_large.argmax()))
    return values


def _cast_to_float(texts: pa.Array) -> np.ndarray:
    if b"," in (data := _copy_data_buffer(texts)):  # the offsets stay valid, so one pass replaces every comma
        buffers = [*texts.buffers()[:2], pa.py_buffer(data.replace(b",", b"."))]
        texts = pa.Array.from_buffers(texts.type, len(texts), buffers, texts.null_count, texts.offset)
    return pc.call_function("cast", [texts], _TO_FLOAT).to_numpy(zero_copy_only=False)


def reject_thousands_separators(
    texts: pa.Array, parsed: np.ndarray, marks: str, max_value: float, make_error: ErrorFactory
) -> None:
    """Raise an error if one of the characters `marks` may separate thousands in `texts`, whose values are `parsed`.

    That requires every text with a mark to be ambiguous, and 1,000 times its value to be at most `max_value`.
    """
    if not (present_marks := [mark for mark in marks if may_contain(texts, mark)]):
        return

    def has_decimal_mark(text: str | None) -> bool:
        return bool(text and any(mark in text for mark in marks) and not _AMBIGUOUS_NUMBER.match(text.strip()))

    # A few evenly spaced rows are enough to accept nearly every column.
    if any(has_decimal_mark(texts[row].as_py()) for row in range(0, len(texts), len(texts) // 8 + 1)):
        return
    has_mark = reduce(pc.or_, (pc.match_substring(texts, mark) for mark in present_marks)).fill_null(False)
    indices = np.flatnonzero(has_mark.to_numpy(zero_copy_only=False))
    if not len(indices) or np.abs(parsed[indices]).max() * 1000 > max_value:
        return
    if pc.match_substring_regex(pc.utf8_trim_whitespace(texts.take(indices)), AMBIGUOUS_NUMBER_PATTERN).false_count:
        return
    has_integers = len(indices) < np.count_nonzero(~np.isnan(parsed))
    if has_integers or np.all(np.abs(parsed[indices]) < 10):
        raise make_error(int(indices[0]), describe_ambiguous_number(texts[indices[0]].as_py()))


def parse_pairs(texts: pa.Array, make_error: ErrorFactory) -> np.ndarray:
    """Parse pairs such as `(0.4, 0.5)` into a float64 array of shape (2, rows), with NaN for missing ones."""
    is_invalid = np.zeros(len(texts), bool)
    if pc.starts_with(texts, "(").false_count or pc.ends_with(texts, ")").false_count:
        texts = replace_blanks_with_null(texts)
        has_opening_bracket = pc.or_(pc.starts_with(texts, "("), pc.starts_with(texts, "["))
        has_closing_bracket = pc.or_(pc.ends_with(texts, ")"), pc.ends_with(texts, "]"))
        is_invalid = pc.xor(has_opening_bracket, has_closing_bracket).fill_null(False).to_numpy(zero_copy_only=False)
    contents = pc.ascii_trim(texts, "()[] ")
    separator = next((mark for mark in _PAIR_SEPARATORS if may_contain(contents, mark)), None)
    pairs = pc.split_pattern(contents, separator) if separator else pc.ascii_split_whitespace(contents)
    offsets = pairs.offsets.to_numpy()
    lengths = offsets[1:] - offsets[:-1]  # only a null text is split into no parts
    if np.count_nonzero(is_invalid := is_invalid | ((lengths != 2) & (lengths != 0))):
        row = int(is_invalid.argmax())
        raise make_error(row, f"'{texts[row].as_py()[:60]}' is not a point such as (0.4, 0.5).")
    rows = lengths.nonzero()[0]
    numbers = parse_numbers(pairs.values, lambda index, message: make_error(rows[index // 2], message))
    if len(rows) == len(texts):
        return numbers.reshape(-1, 2).T.copy()
    points = np.full((2, len(texts)), np.nan)
    points[0, rows], points[1, rows] = numbers[::2], numbers[1::2]
    return points


def parse_datetimes_us(texts: pa.Array, make_error: ErrorFactory) -> np.ndarray:
    """Parse ISO 8601 date-times into float64 microseconds since 1970, with NaN for missing ones.

    A value without a zone is read as UTC, and a time without a date as one on 1970-01-01. All values must have the
    form of the first.
    """
    trimmed = replace_blanks_with_null(texts)
    first_text = next((text.as_py() for text in trimmed if text.is_valid), "")
    match = _DATETIME.fullmatch(first_text)
    normalized = pc.replace_substring(trimmed, ",", ".")
    if match and not match["date"]:
        normalized = pc.utf8_replace_slice(normalized, 0, 0, "1970-01-01 ")
    timestamp_type = pa.timestamp("ns", "UTC" if match and match["zone"] else None)
    try:
        nanoseconds = normalized.cast(timestamp_type).cast(pa.int64())
    except pa.ArrowInvalid:
        row = next(row for row in range(len(texts)) if not _can_cast(normalized.slice(row, 1), timestamp_type))
        raise make_error(
            row,
            f"'{texts[row].as_py()[:60]}' is not a date and time such as 2024-03-04 10:00:05.016667. "
            "Save every row in that form.",
        ) from None
    return pc.divide(nanoseconds, 1000).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _can_cast(values: pa.Array, data_type: pa.DataType) -> bool:
    try:
        values.cast(data_type)
    except pa.ArrowInvalid:
        return False
    return True


def escape_formula(cell: object) -> object:
    """Prefix a space to text that a spreadsheet would evaluate as a formula. The table readers strip the space."""
    return f" {cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell
