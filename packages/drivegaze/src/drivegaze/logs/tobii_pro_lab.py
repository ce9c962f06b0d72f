"""Reads Tobii Pro Lab data exports; see `data_specs/prolab-export.md`."""

import re
from collections.abc import Iterable

import numpy as np

from drivegaze.gaze import events
from drivegaze.logs.table_format import TableFormat, compact_header, find_rows_with_validity
from drivegaze.logs.tobii_pro_lab_columns import is_header, select_columns
from drivegaze.tables import ColumnBatch, TableHeader

_OFF_MEDIA_COORDINATE = -1.0


class ProLabFormat(TableFormat):
    """A data export with any subset of Pro Lab's columns that includes a time and gaze."""

    format = "Tobii Pro Lab"
    stimulus_event_pattern = re.compile(r"\w*stimulus(start|end)")
    is_header = staticmethod(is_header)

    def __init__(self, header: TableHeader) -> None:
        columns, self.time_unit = select_columns(header)
        super().__init__(header, columns)
        self.in_stimulus_fractions = self.has_columns("media_x")
        self._has_event_times = "eyetracker" not in compact_header(self.clock)

    def find_sample_rows(self, batch: ColumnBatch) -> np.ndarray:
        if "sensor" in batch:
            return batch.match_rows("sensor", lambda sensor: compact_header(sensor) == "eyetracker")
        is_sample = ~batch.match_rows("event", bool) & ~batch.match_rows("mouse", bool)
        if not self._has_event_times:
            is_sample &= batch.match_rows("time", bool)
        has_validity = self.has_columns("left_validity", "right_validity")
        return is_sample & find_rows_with_validity(batch) if has_validity else is_sample

    def read_events(self, batch: ColumnBatch) -> tuple[np.ndarray, Iterable[str], Iterable[str]]:
        return super().read_events(batch) if self._has_event_times else (np.zeros(len(batch), bool), [], [])

    def read_gaze(self, batch: ColumnBatch) -> np.ndarray:
        screen_gaze = super().read_gaze(batch)
        if not self.in_stimulus_fractions:
            return screen_gaze
        # Media coordinates are blank both when gaze is lost and when it is outside the media.
        gaze = np.array([batch.parse_numbers(f"media_{axis}", max_value=0) for axis in "xy"])
        gaze[np.isnan(gaze) & (~np.isnan(screen_gaze) | find_rows_with_validity(batch))] = _OFF_MEDIA_COORDINATE
        return np.where(self.find_lost_rows(batch, "left") & self.find_lost_rows(batch, "right"), np.nan, gaze)

    def read_movement_labels(self, batch: ColumnBatch) -> np.ndarray:
        # The filter "Raw" labels every valid sample as a fixation.
        is_raw = batch.match_rows("filter", lambda name: name.casefold() == "raw")
        return np.where(is_raw, events.OTHER, super().read_movement_labels(batch))
