"""Reads Tobii Studio exports of versions 1 to 3; see `data_specs/studio-export.md`."""

import re
from collections.abc import Iterable

import numpy as np

from drivegaze.logs.recording import round_size
from drivegaze.logs.table_format import TableFormat, compact_header, find_columns, find_rows_with_validity
from drivegaze.tables import ColumnBatch, TableHeader
from drivegaze.utils.errors import InputError
from drivegaze.video import Size

_STIMULUS_EVENT = re.compile(r"(?:image|movie)(start|end)")
_COMMON_NAMES_BY_HEADER = {
    "validityleft": "left_validity",
    "validityright": "right_validity",
    "mediawidth": "width",
    "mediaheight": "height",
}
_STUDIO_2_NAMES_BY_HEADER = {
    "timestamp": "time",
    **{f"gazepoint{axis}": axis for axis in "xy"},
    **{f"gazepoint{axis}{eye}": f"{eye}_{axis}" for eye in ("left", "right") for axis in "xy"},
    **_COMMON_NAMES_BY_HEADER,
    "event": "event",
    "descriptor": "event_value",
    "stimuliname": "media",
    "mediaposx": "left",
    "mediaposy": "top",
}
_STUDIO_3_NAMES_BY_HEADER = {
    "recordingtimestamp": "time",
    **{f"gazepoint{axis}adcspx": axis for axis in "xy"},
    **{f"gazepoint{eye}{axis}adcspx": f"{eye}_{axis}" for eye in ("left", "right") for axis in "xy"},
    **_COMMON_NAMES_BY_HEADER,
    "participantname": "subject",
    "recordingname": "recording",
    "recordingresolution": "screen",
    "studioevent": "event",
    "studioeventdata": "event_value",
    "externalevent": "external_event",
    "externaleventvalue": "external_value",
    "mouseevent": "mouse_event",
    "keypressevent": "key_event",
    "medianame": "media",
    "mediaposxadcspx": "left",
    "mediaposyadcspx": "top",
    "gazeeventtype": "movement",
}
# PsychoPy scripts use Studio's gaze headers with other units and with 1 for a valid eye, but not these headers.
_ONLY_STUDIO_2 = {"datetimestamp", "microsecondtimestamp", "camxleft", "distanceleft", "stimuliname", "descriptor"}
_ONLY_STUDIO_3 = re.compile(r".*adcs(px|mm)|studio.*|medianame|gazeeventtype|recordingresolution")
# Pro Lab adds a column for each user-defined variable, whose name may match `_ONLY_STUDIO_3`.
_ONLY_PRO_LAB = re.compile(r"gazepoint(left|right)?x((dacs|rcs)px|mcsnorm)?")


def _parse_resolution(text: str) -> Size | None:
    match = re.fullmatch(r"(\d{1,5}) *x *(\d{1,5})", text.casefold())
    return round_size(int(match[2]), int(match[1])) if match else None


class Studio2Format(TableFormat):
    """The "All-Data" file of versions 1 and 2, whose metadata is in the lines above the header."""

    format = "Tobii Studio 1-2"
    time_unit = "ms"
    stimulus_event_pattern = _STIMULUS_EVENT

    @staticmethod
    def is_header(cells: list[str]) -> bool:
        """Return whether `cells` has Studio's time and gaze columns, and one that only Studio writes."""
        headers = set(map(compact_header, cells))
        has_gaze = any(text.startswith("gazepointx") for text in headers)
        return "timestamp" in headers and has_gaze and bool(headers & _ONLY_STUDIO_2)

    def __init__(self, header: TableHeader) -> None:
        super().__init__(header, find_columns(header, _STUDIO_2_NAMES_BY_HEADER))
        self.require_gaze_columns("GazePointX and GazePointY")
        if not self.has_columns("left_validity", "right_validity"):
            raise InputError(
                f"{header.path} needs both ValidityLeft and ValidityRight to distinguish lost samples from gaze. "
                "Export it with these columns."
            )
        lines = (line.partition(":") for line in header.title_lines)
        metadata = {compact_header(key): value.strip(header.separator + ' "\t\r\n') for key, _, value in lines}
        self.subject, self.recording_name = metadata.get("participant", ""), metadata.get("recordingname", "")
        self._screen = _parse_resolution(metadata.get("recordingresolution", ""))

    def find_sample_rows(self, batch: ColumnBatch) -> np.ndarray:
        return find_rows_with_validity(batch)

    def read_screen_size(self, first_row: ColumnBatch) -> Size | None:
        return self._screen


class Studio3Format(TableFormat):
    """The data export of version 3."""

    format = "Tobii Studio 3"
    time_unit = "ms"
    stimulus_event_pattern = _STIMULUS_EVENT

    @staticmethod
    def is_header(cells: list[str]) -> bool:
        """Return whether `cells` has the time column, a column specific to Studio 3, and none specific to Pro Lab."""
        headers = list(map(compact_header, cells))
        is_studio = "recordingtimestamp" in headers and any(map(_ONLY_STUDIO_3.fullmatch, headers))
        return is_studio and not any(map(_ONLY_PRO_LAB.fullmatch, headers))

    def __init__(self, header: TableHeader) -> None:
        super().__init__(header, find_columns(header, _STUDIO_3_NAMES_BY_HEADER))
        self.require_gaze_columns("'GazePointX (ADCSpx)' and 'GazePointY (ADCSpx)'")

    def find_sample_rows(self, batch: ColumnBatch) -> np.ndarray:
        if self.has_columns("left_validity", "right_validity"):
            return find_rows_with_validity(batch)
        event_columns = ("event", "external_event", "mouse_event", "key_event")
        is_event = np.any([batch.match_rows(name, bool) for name in event_columns], axis=0)
        return ~is_event | ~np.isnan(self.read_gaze(batch)[0])

    def read_events(self, batch: ColumnBatch) -> tuple[np.ndarray, Iterable[str], Iterable[str]]:
        has_event = batch.match_rows("event", bool) | batch.match_rows("external_event", bool)
        rows = batch.filter_rows(has_event)
        names = zip(rows.get_texts("event"), rows.get_texts("external_event"), strict=True)
        values = zip(rows.get_texts("event_value"), rows.get_texts("external_value"), strict=True)
        return (
            has_event,
            [studio or external for studio, external in names],
            [studio or external for studio, external in values],
        )

    def read_screen_size(self, first_row: ColumnBatch) -> Size | None:
        return _parse_resolution(first_row.get_texts("screen")[0])
