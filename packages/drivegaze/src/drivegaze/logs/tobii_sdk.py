"""Reads dumps of the Tobii Pro SDK's gaze callback; see `data_specs/sdk-dump.md`."""

from itertools import pairwise

import numpy as np

from drivegaze.logs.table_format import EYES, TableFormat, compact_header, find_columns, find_invalid_rows
from drivegaze.tables import ColumnBatch, TableHeader
from drivegaze.utils.errors import InputError

_POINT_HEADER = "gazepointondisplayarea"
_AXES_BY_SUFFIX = {"": "point", "x": "x", "y": "y", "0": "x", "1": "y"}
_NAMES_BY_HEADER = {
    "systemtimestamp": "time",
    "devicetimestamp": "device_time",
    **{f"{eye}{_POINT_HEADER}{suffix}": f"{eye}_{axis}" for eye in EYES for suffix, axis in _AXES_BY_SUFFIX.items()},
    **{f"{eye}gazepoint{suffix}": f"{eye}_validity" for eye in EYES for suffix in ("validity", "valid")},
    "message": "message",
    "msg": "message",
}
_SCRIPT_TIME_HEADERS = ("timestamp", "datetime", "time")
"""Headers of a time column that the recording script added, in order of preference."""
_MIN_ROUNDING_US, _MAX_ROUNDING_US = 100, 100_000
"""Finer rounding of the system clock is ignored, and coarser rounding cannot be corrected."""
_DRIFT_WINDOW_US = 20_000_000


class TobiiSdkFormat(TableFormat):
    """A table with one row per callback, and gaze in fractions of the screen as tuples or separate columns."""

    format = "Tobii Pro SDK"
    time_unit = "us"
    in_screen_fractions = True
    has_uniform_rows = True
    is_script_output = True
    inferable_time_units = ("s", "ms", "us", "ns")

    @staticmethod
    def is_header(cells: list[str]) -> bool:
        """Return whether `cells` has a time column and one of the SDK's gaze columns."""
        names = {_NAMES_BY_HEADER.get(compact_header(cell)) for cell in cells}
        has_clock = names & {"time", "device_time"} or set(map(compact_header, cells)) & set(_SCRIPT_TIME_HEADERS)
        return bool(has_clock and names & {"left_point", "right_point", "left_x", "right_x"})

    def __init__(self, header: TableHeader) -> None:
        columns = find_columns(header, _NAMES_BY_HEADER)
        self._has_datetimes: bool | None = False
        if "time" not in columns and "device_time" in columns:
            columns = {"time": columns.pop("device_time")} | columns
        elif "time" not in columns:
            time_header = next(
                text for text in _SCRIPT_TIME_HEADERS if text in map(compact_header, header.column_names)
            )
            columns = find_columns(header, {time_header: "time"}) | columns
            self.time_unit, self._has_datetimes = "", None  # determined from the first batch
        super().__init__(header, columns)
        if not self.has_columns("left_point") and not self.has_columns("right_point"):
            self.require_gaze_columns("left_gaze_point_on_display_area_x and _y")

    def read_timestamps(self, batch: ColumnBatch) -> np.ndarray:
        if self._has_datetimes is None:
            self._has_datetimes = any(":" in text for text in batch.encode_labels("time")[1][:2])
            self.time_unit = "us" if self._has_datetimes else ""
        if self._has_datetimes:
            return batch.parse_datetimes_us("time")[:, None]
        if not self.time_unit:
            return batch.parse_numbers("time", max_value=0)[:, None]
        return np.array([batch.parse_numbers(name) for name in ("time", "device_time") if name in batch]).T

    def resolve_times(self, timestamps: np.ndarray) -> tuple[np.ndarray, str, list[str]]:
        """Prefer the system clock, because a script can timestamp an onset only on that clock."""
        system_us = timestamps[:, 0]
        rounding_us = int(np.gcd.reduce(system_us.astype(np.int64))) if len(system_us) > 10 else 1
        if rounding_us < _MIN_ROUNDING_US or not self.has_columns("device_time"):
            return system_us, self.clock, []
        device_us, note = timestamps[:, 1], f"{self.clock} is rounded to {rounding_us / 1000:g} ms"
        if rounding_us > _MAX_ROUNDING_US:
            if np.isnan(device_us).any():
                raise InputError(f"{self.header.path}: {note}, and 'device_time_stamp' has blank cells.")
            return device_us, "'device_time_stamp'", [f"{note}, so times and onsets are on 'device_time_stamp'."]
        times_us = _restore_precision(system_us, device_us, rounding_us)
        note += "; its precision was restored from 'device_time_stamp'."
        return times_us, self.clock, [] if np.array_equal(times_us, system_us) else [note]

    def find_sample_rows(self, batch: ColumnBatch) -> np.ndarray:
        names = [f"{eye}_{name}" for eye in EYES for name in ("point", "x", "validity")]
        return batch.find_filled_rows(*names) | ~batch.match_rows("message", bool)

    def find_lost_rows(self, batch: ColumnBatch, eye: str) -> np.ndarray:
        """Return a mask of the rows in which `eye` is invalid: validity 0, which in Tobii Studio would mean valid."""
        return find_invalid_rows(batch, f"{eye}_validity")


def _restore_precision(system_us: np.ndarray, device_us: np.ndarray, rounding_us: int) -> np.ndarray:
    """Return `device_us` plus the mean offset between the clocks, which is estimated per window because it drifts."""
    times_us, valid_indices = system_us.copy(), (~np.isnan(device_us)).nonzero()[0]
    if not len(valid_indices):
        return times_us
    valid_us, all_offsets_us = device_us[valid_indices], (system_us - device_us)[valid_indices]
    # One of the clocks jumps when the tracker or the script is restarted.
    is_jump = np.abs(all_offsets_us[1:] - all_offsets_us[:-1]) > 2 * rounding_us + 10_000
    is_jump |= valid_us[1:] < valid_us[:-1]
    for start, stop in pairwise([0, *(is_jump.nonzero()[0] + 1).tolist(), len(valid_us)]):
        segment_us, offsets_us = valid_us[start:stop], all_offsets_us[start:stop]
        window_count = int(min(max((segment_us[-1] - segment_us[0]) // _DRIFT_WINDOW_US, 1), stop - start))
        length, longer_count = divmod(stop - start, window_count)
        edges = [index * length + min(index, longer_count) for index in range(window_count + 1)]
        midpoints_us, drifts_us = (
            [values[first:last].sum() / (last - first) for first, last in pairwise(edges)]
            for values in (segment_us, offsets_us - offsets_us[0])
        )
        drift_us = np.rint(np.interp(segment_us, midpoints_us, drifts_us))
        times_us[valid_indices[start:stop]] = segment_us + offsets_us[0] + drift_us
    return times_us
