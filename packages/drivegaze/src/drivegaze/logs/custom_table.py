"""Reads a table whose columns are specified with `--column`; see `data_specs/any-table.md`."""

import numpy as np

from drivegaze.logs.column_mapping import ColumnMapping
from drivegaze.logs.lost_gaze import find_centered_placeholders, find_placeholders
from drivegaze.logs.table_format import GAZE_COLUMNS, TableFormat, find_invalid_rows, is_fractional, parse_flags
from drivegaze.tables import ColumnBatch, TableHeader, normalize_column_name
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.video import Size


def _find_column_indices(text: str, cells: list[str]) -> list[int]:
    """Return the indices of the `cells` that equal `text`, or else of those that differ only in case or punctuation."""
    exact_matches = [index for index, cell in enumerate(cells) if cell.strip() == text.strip()]
    return exact_matches or [
        index for index, cell in enumerate(cells) if normalize_column_name(cell) == normalize_column_name(text) != ""
    ]


def has_all_mapped_columns(mapping: ColumnMapping, cells: list[str]) -> bool:
    """Return whether the header row `cells` has every column of `mapping`."""
    return all(_find_column_indices(text, cells) for text in mapping.headers.values())


def is_mapped_header(mapping: ColumnMapping, cells: list[str]) -> bool:
    """Return whether `cells` has at least two mapped time or gaze columns. A missing column is reported later."""
    texts = (text for name, text in mapping.headers.items() if name in ("time", *GAZE_COLUMNS))
    return sum(bool(_find_column_indices(text, cells)) for text in texts) > 1


class CustomTableFormat(TableFormat):
    """A table with the columns and units of `mapping`. `screen` is needed to convert some origins and units."""

    format = "table with --column"
    is_script_output = True

    def __init__(self, header: TableHeader, mapping: ColumnMapping, screen: Size | None) -> None:
        columns = {}
        for name, text in mapping.headers.items():
            if len(indices := _find_column_indices(text, header.column_names)) != 1:
                available = format_truncated_list(filter(None, header.column_names), 30)
                raise InputError(
                    f"{header.format_location(header.line_number)}: --column names '{text}', but the header has "
                    f"{len(indices) or 'no'} such columns. It has {available}."
                )
            columns[name] = indices[0]
        super().__init__(header, columns)
        self._mapping, self.time_unit = mapping, "us" if mapping.time_unit == "datetime" else mapping.time_unit
        self.in_screen_fractions = mapping.gaze_unit in ("frac", "half")
        is_converted = mapping.is_centered or mapping.is_y_up or mapping.gaze_unit == "height"
        needs_screen = is_converted and not self.in_screen_fractions
        if needs_screen and screen is None:
            raise InputError(
                f"{header.path}: the origin or unit in --column requires the screen size, such as --screen 1920x1080."
            )
        height, width = screen if screen and needs_screen else (1, 1)
        self._extent = np.array([[width], [height]], float)
        self._scale = {"px": 1.0, "frac": 1.0, "half": 0.5, "height": height}[mapping.gaze_unit]

    @property
    def has_pixel_columns(self) -> bool:
        return self._mapping.gaze_unit == "px"

    def read_timestamps(self, batch: ColumnBatch) -> np.ndarray:
        if self._mapping.time_unit == "datetime":
            return batch.parse_datetimes_us("time")[:, None]
        return super().read_timestamps(batch)

    def find_sample_rows(self, batch: ColumnBatch) -> np.ndarray:
        """Return a mask of the sample rows. A row with a message but no gaze or validity value is not a sample."""
        names = [name for name in self.columns if name in GAZE_COLUMNS or name.endswith(("valid", "lost"))]
        return batch.find_filled_rows(*names) | ~batch.find_filled_rows("message")

    def find_lost_rows(self, batch: ColumnBatch, eye: str) -> np.ndarray:
        is_lost = np.zeros(len(batch), bool)
        for prefix in ("", f"{eye}_"):
            is_lost |= find_invalid_rows(batch, f"{prefix}valid") | (np.abs(parse_flags(batch, f"{prefix}lost")) > 0)
        return is_lost

    def read_tracked_points(self, batch: ColumnBatch, prefix: str) -> np.ndarray:
        """Return gaze relative to the screen's top left corner, with NaN for placeholders such as (0, 0)."""
        raw_points = self.read_points(batch, prefix)
        points = raw_points * self._scale
        if self._mapping.is_centered:
            points += self._extent / 2
        if self._mapping.is_y_up:
            points[1] = self._extent[1] - points[1]
        if not self._mapping.is_centered:
            is_lost = find_placeholders(raw_points)
        elif any(name.endswith(("valid", "lost")) for name in self.columns):
            is_lost = find_placeholders(points)
        else:  # the logging script may write the placeholder for lost gaze in the tracker's coordinates or in its own
            is_lost = find_placeholders(points) | find_centered_placeholders(raw_points, self._extent / self._scale)
        return np.where(is_lost, np.nan, points)

    def check_gaze_unit(self, samples: np.ndarray) -> None:
        x = samples["x"][~np.isnan(samples["x"])]
        if len(x) < 10:
            return
        raw_x = (x - self._mapping.is_centered * self._extent[0] / 2) / self._scale
        if is_fractional(raw_x) if self.has_pixel_columns else np.median(np.abs(raw_x)) > 5:
            raise InputError(
                f"{self.header.path}: x ranges from {raw_x.min():g} to {raw_x.max():g}, which is not in the unit "
                f"'{self._mapping.gaze_unit}'. In --column, x_px is for pixels and x_frac for fractions of the screen."
            )
