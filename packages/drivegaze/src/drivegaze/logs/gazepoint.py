"""Reads Gazepoint's `all_gaze` export, or its API's records saved as a table; see `data_specs/gazepoint-export.md`."""

import re

import numpy as np

from drivegaze.gaze import events
from drivegaze.logs.table_format import TableFormat, compact_header, find_columns, find_invalid_rows, parse_flags
from drivegaze.tables import ColumnBatch, NoHeaderError, TableHeader

_NAMES_BY_HEADER = {
    **{f"bpog{axis}": axis for axis in "xy"},
    "bpogv": "validity",
    **{f"{eye[0]}pog{axis}": f"{eye}_{axis}" for eye in ("left", "right") for axis in "xy"},
    **{f"{eye[0]}pogv": f"{eye}_validity" for eye in ("left", "right")},
    "fpogv": "is_fixation",
    "fpogid": "fixation_id",
    "medianame": "media",
    "user": "message",
}
_TIME_HEADER = re.compile(r"time\d*")  # the digits are the recording's date


class GazepointFormat(TableFormat):
    """Gazepoint's table of samples, with times in seconds and gaze in fractions of the screen."""

    format = "Gazepoint"
    time_unit = "s"
    in_screen_fractions = True

    @staticmethod
    def is_header(cells: list[str]) -> bool:
        """Return whether `cells` has a time column and a point-of-gaze column."""
        headers = set(map(compact_header, cells))
        return bool(headers & {"bpogx", "fpogx", "lpogx", "rpogx"}) and any(map(_TIME_HEADER.fullmatch, headers))

    def __init__(self, header: TableHeader) -> None:
        time_header = next(filter(_TIME_HEADER.fullmatch, map(compact_header, header.column_names)))
        super().__init__(header, find_columns(header, {time_header: "time"} | _NAMES_BY_HEADER))
        self.require_gaze_columns("BPOGX, BPOGY and BPOGV")
        self._has_checked_fixation_ids = False

    def find_sample_rows(self, batch: ColumnBatch) -> np.ndarray:
        # Gazepoint also writes a file with the same columns and one row per fixation.
        if not self._has_checked_fixation_ids and len(batch) > 1:
            self._has_checked_fixation_ids, fixation_ids = True, batch.parse_numbers("fixation_id")
            if np.all(fixation_ids > 0) and np.all(np.diff(fixation_ids) != 0):
                raise NoHeaderError(f"{self.header.path} lists fixations instead of samples. Use the all_gaze file.")
        return super().find_sample_rows(batch)

    def find_lost_rows(self, batch: ColumnBatch, eye: str) -> np.ndarray:
        return find_invalid_rows(batch, "validity" if self.has_columns("x", "y", "validity") else f"{eye}_validity")

    def read_movement_labels(self, batch: ColumnBatch) -> np.ndarray:
        return np.where(parse_flags(batch, "is_fixation") > 0, events.FIXATION, events.OTHER)
