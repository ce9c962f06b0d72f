"""Writing a simulated session as a Tobii Pro Lab data export, with all the columns of a full export.

In Tobii's units, DACS is the display area coordinate system, and MCS is the media coordinate system.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.synthetic.display import PIXEL_PITCH_MM, PX_PER_DEGREE, RATE_HZ, SCREEN_PX
from drivegaze.synthetic.eye_movements import FIXATION, MOVEMENT_TYPES
from drivegaze.synthetic.recording import SimulatedSession, format_playlist_name, format_subject_name

_BATCH_ROW_COUNT = 20_000
_SENSORS = ("", "Eye Tracker", "Mouse")
_EVENT, _TRACKER, _MOUSE = range(len(_SENSORS))
_EYES = ("left", "right")
_COMPUTER_CLOCK_OFFSET_US, _TRACKER_CLOCK_OFFSET_US = 86_400_000_000, 3_600_000_000

_Column = tuple[str, "pa.Array | str"]
"""A header, and either the column's cells or the one string that all cells contain."""


@dataclass(frozen=True)
class _RowBatch:
    """Consecutive rows of the export. Each array has one value per row."""

    time_us: np.ndarray
    sensor: np.ndarray
    event_index: np.ndarray
    """An index into the session's events, or -1 if the row is not an event."""
    sample_index: np.ndarray
    """The index of the row's tracker sample, or of the last sample before the row."""


def write_export(path: Path, session: SimulatedSession, *, has_units: bool) -> None:
    """Write `session` to `path` as tab-separated text.

    If `has_units`, headers have units in brackets, timestamps are milliseconds, and numbers have decimal commas.
    Otherwise timestamps are microseconds, and numbers have decimal points.
    """
    formatter = _ExportFormatter(session, has_units)
    with path.open("wb") as file:
        for batch_index, rows in enumerate(formatter.iter_batches()):
            headers, cells = zip(*formatter.iter_columns(rows), strict=True)
            if batch_index == 0:
                file.write("\t".join(headers).encode() + b"\r\n")
            lines = pc.binary_join_element_wise(*cells, "\t", null_handling="replace")
            file.write(("\r\n".join(lines.to_pylist()) + "\r\n").encode())


class _ExportFormatter:
    """Formats a session in batches of rows, to limit memory use."""

    def __init__(self, session: SimulatedSession, has_units: bool) -> None:
        self._session, self._has_units = session, has_units
        self._stimulus = format_playlist_name(session.playlist_id)
        calibration_start_us, calibration_end_us = session.calibration_span_us
        self._events = [
            (0, "RecordingStart", ""),
            (calibration_start_us, "Eye tracker Calibration start", ""),
            (calibration_end_us - 150_000, "MouseEvent", "Down, Left"),
            (calibration_end_us, "MouseEvent", "Up, Left"),
            (calibration_end_us, "Eye tracker Calibration end", ""),
            (session.video_span_us[0], "VideoStimulusStart", self._stimulus),
            (session.video_span_us[1], "VideoStimulusEnd", self._stimulus),
            (session.end_us, "RecordingEnd", ""),
        ]
        # A run is a sequence of samples with the same movement type. Pro Lab numbers the runs of each type from 1.
        starts = np.flatnonzero(np.diff(session.samples.movement_types, prepend=-1))
        run_types = session.samples.movement_types[starts]
        self._run_lengths = np.diff(starts, append=len(session.times_us))
        self._sample_runs = np.repeat(np.arange(len(starts)), self._run_lengths)
        self._run_ids = np.choose(run_types, [np.cumsum(run_types == code) for code in range(len(MOVEMENT_TYPES))])
        centroids_px = np.add.reduceat(_average_eyes(session.samples.gaze_px), starts) / self._run_lengths[:, None]
        self._fixations_px = _mask_rows(centroids_px, run_types == FIXATION)

    def iter_batches(self) -> Iterator[_RowBatch]:
        """Yield the event, tracker and mouse rows, merged in time order."""
        session, event_times_us = self._session, [time_us for time_us, _, _ in self._events]
        # The operator moves the mouse to accept the calibration, and once more during the video.
        mouse_starts_us = [[session.calibration_span_us[1] - 300_000], [sum(session.video_span_us) // 2]]
        mouse_times_us = (mouse_starts_us + 8000 * np.arange(6)).ravel()
        time_us = np.concatenate([event_times_us, session.times_us, mouse_times_us])
        sensor = np.repeat([_EVENT, _TRACKER, _MOUSE], [len(self._events), len(session.times_us), len(mouse_times_us)])
        order = np.argsort(time_us, kind="stable")
        for start in range(0, len(order), _BATCH_ROW_COUNT):
            rows = order[start : start + _BATCH_ROW_COUNT]
            sample_index = np.maximum(np.searchsorted(session.times_us, time_us[rows], side="right") - 1, 0)
            yield _RowBatch(time_us[rows], sensor[rows], np.where(sensor[rows] == _EVENT, rows, -1), sample_index)

    def iter_columns(self, rows: _RowBatch) -> Iterator[_Column]:
        """Yield all columns of `rows`, in Pro Lab's order."""
        for name, offset_us in (("Recording timestamp", 0), ("Computer timestamp", _COMPUTER_CLOCK_OFFSET_US)):
            yield self._format_column(name, "ms", (rows.time_us + offset_us) / (1000 if self._has_units else 1))
        yield "Sensor", _decode_labels(_SENSORS, rows.sensor)
        yield from self._iter_metadata_columns()
        tracker_us = _mask_rows(rows.time_us + _TRACKER_CLOCK_OFFSET_US, rows.sensor == _TRACKER)
        yield self._format_column("Eyetracker timestamp", "μs", tracker_us)
        _, names, values = zip(*self._events, strict=True)
        yield "Event", _decode_labels(names, rows.event_index)
        yield "Event value", _decode_labels(values, rows.event_index)
        is_playing = _is_in_span(rows, self._session.video_span_us)
        yield from self._iter_eye_columns(rows, is_playing)
        yield from self._iter_media_columns(is_playing, _is_in_span(rows, self._session.calibration_span_us))
        yield from self._iter_movement_columns(rows, is_playing)
        yield "Ungrouped", ""
        yield from ((self._format_header(f"Client area position {axis}", "px", "DACSpx"), "") for axis in "XY")
        for name in ("position X", "position Y", "width", "height"):
            yield self._format_header(f"Viewport {name}", "px"), ""
        yield from ((self._format_header(f"Full page {side}", "px"), "") for side in ("width", "height"))
        mouse_px = (1500, 900) + rows.time_us[:, None] // 4000 % 64
        yield from self._format_axes("Mouse position", "DACS px", _mask_rows(mouse_px, rows.sensor == _MOUSE))

    def _iter_metadata_columns(self) -> Iterator[_Column]:
        subject, subject_name = self._session.subject, format_subject_name(self._session.subject_id)
        date = "01.01.2025" if self._has_units else "01/01/2025"
        yield "Project name", "Synthetic study"
        yield "Export date", date
        yield "Participant name", subject_name
        yield "Recording name", f"{subject_name}_{self._stimulus}"
        yield from ((name, date) for name in ("Recording date", "Recording date UTC"))
        yield from ((name, "09:00:00.000") for name in ("Recording start time", "Recording start time UTC"))
        yield self._format_constant("Recording duration", "ms", self._session.end_us / 1000)
        yield "Timeline name", self._stimulus
        yield "Recording Fixation filter name", "Simulated truth"
        yield "Recording software version", "drivegaze demo"
        yield self._format_constant("Recording resolution height", "px", SCREEN_PX[1])
        yield self._format_constant("Recording resolution width", "px", SCREEN_PX[0])
        yield self._format_constant("Recording monitor latency", "ms", 10, decimals=2)
        quality_deg = {
            "accuracy": np.hypot(*subject.offset_deg),
            "precision SD": subject.noise_deg,
            "precision RMS": subject.noise_deg * np.sqrt(2),
        }
        mm_per_degree = PX_PER_DEGREE * PIXEL_PITCH_MM
        units = ("mm", "mm", mm_per_degree, 1), ("°", "degrees", 1, 2), ("px", "pixels", PX_PER_DEGREE, 0)
        for step in ("calibration", "validation"):
            for unit, suffix, scale, decimals in units:
                for name, value_deg in quality_deg.items():
                    yield self._format_constant(f"Average {step} {name}", unit, value_deg * scale, decimals, suffix)

    def _iter_eye_columns(self, rows: _RowBatch, is_playing: np.ndarray) -> Iterator[_Column]:
        samples, is_tracker_row = self._session.samples, rows.sensor == _TRACKER
        gaze_px, position_mm, pupil_mm = (
            _mask_rows(values[rows.sample_index], is_tracker_row)
            for values in (samples.gaze_px, samples.eye_position_mm, samples.pupil_mm)
        )
        gaze_mm = gaze_px * PIXEL_PITCH_MM
        points_px = {"Gaze point": _average_eyes(gaze_px), **_split_eyes("Gaze point", gaze_px)}
        for name, point_px in points_px.items():
            yield from self._format_axes(name, "DACS px", point_px)
        rays_mm = np.pad(gaze_mm, ((0, 0), (0, 0), (0, 1))) - position_mm
        for name, ray_mm in _split_eyes("Gaze direction", rays_mm).items():
            yield from self._format_axes(name, "DACS norm", ray_mm / np.linalg.norm(ray_mm, axis=1, keepdims=True), 5)
        for name, diameter_mm in _split_eyes("Pupil diameter", pupil_mm).items():
            yield self._format_column(name, "mm", diameter_mm, 3)
        yield self._format_column("Pupil diameter filtered", "mm", _average_eyes(pupil_mm), 3)
        yield from ((self._format_header(f"Eye openness {eye}", "mm"), "") for eye in (*_EYES, "filtered"))
        for name, is_lost in _split_eyes("Validity", np.isnan(pupil_mm)).items():
            yield name, _decode_labels(("Valid", "Invalid"), np.where(is_tracker_row, is_lost, -1))
        for name, point_mm in (_split_eyes("Eye position", position_mm) | _split_eyes("Gaze point", gaze_mm)).items():
            yield from self._format_axes(name, "DACS mm", point_mm, 1, "DACSmm")
        for name, point_px in points_px.items():
            yield from self._format_media_axes(name, point_px, is_playing)

    def _iter_media_columns(self, is_playing: np.ndarray, is_calibrating: np.ndarray) -> Iterator[_Column]:
        rect, codes = self._session.stimulus_rect, np.select([is_playing, is_calibrating], [0, 1], -1)
        yield "Presented Stimulus name", _decode_labels((self._stimulus, "Eyetracker Calibration"), codes)
        yield "Presented Media name", _decode_labels((f"{self._stimulus}.mp4", ""), codes)
        mask = np.where(is_playing, 1, np.nan)
        for side, length_px in zip(("width", "height"), rect.size_px, strict=True):
            yield self._format_column(f"Presented Media {side}", "px", mask * length_px)
        yield from self._format_axes("Presented Media position", "DACS px", mask[:, None] * rect.origin_px, 0, "DACSpx")
        for side, length_px in zip(("width", "height"), rect.video_size_px, strict=True):
            yield self._format_column(f"Original Media {side}", "px", mask * length_px)

    def _iter_movement_columns(self, rows: _RowBatch, is_playing: np.ndarray) -> Iterator[_Column]:
        runs, codes = self._sample_runs[rows.sample_index], self._session.samples.movement_types[rows.sample_index]
        yield "Eye movement type", _decode_labels(MOVEMENT_TYPES, codes)
        duration_name = "Eye movement event duration" if self._has_units else "Gaze event duration"
        yield self._format_column(duration_name, "ms", self._run_lengths[runs] * 1000 / RATE_HZ)
        yield "Eye movement type index", self._format_cells(self._run_ids[runs], 0)
        yield from self._format_axes("Fixation point", "DACS px", self._fixations_px[runs])
        yield from self._format_media_axes("Fixation point", self._fixations_px[runs], is_playing)

    def _format_media_axes(self, name: str, point_px: np.ndarray, is_playing: np.ndarray) -> Iterator[_Column]:
        fractions = _mask_rows(self._session.stimulus_rect.to_fractions(point_px), is_playing)
        return self._format_axes(name, "MCS norm", fractions, 4, "MCSnorm")

    def _format_axes(
        self, name: str, unit: str, values: np.ndarray, decimals: int = 0, suffix: str = ""
    ) -> Iterator[_Column]:
        for axis, column in zip("XYZ", values.T, strict=False):
            yield self._format_header(f"{name} {axis}", unit, suffix), self._format_cells(column, decimals)

    def _format_column(self, name: str, unit: str, values: np.ndarray, decimals: int = 0) -> _Column:
        return self._format_header(name, unit), self._format_cells(values, decimals)

    def _format_constant(self, name: str, unit: str, value: float, decimals: int = 0, suffix: str = "") -> _Column:
        return self._format_header(name, unit, suffix), self._format_cells(np.array([value]), decimals)[0].as_py()

    def _format_header(self, name: str, unit: str, suffix: str = "") -> str:
        """`suffix` is the unit that Pro Lab appends in parentheses even when units are turned off."""
        return f"{name} [{unit}]" if self._has_units else f"{name} ({suffix})" if suffix else name

    def _format_cells(self, values: np.ndarray, decimals: int) -> pa.Array:
        """NaN becomes an empty cell. Arrow formats integers viewed as decimals many times faster than floats."""
        scaled = pa.array(np.rint(np.nan_to_num(values) * 10**decimals).astype(np.int64), mask=np.isnan(values))
        if not decimals:
            return scaled.cast(pa.string())
        cells = scaled.cast(pa.decimal128(19, 0)).view(pa.decimal128(19, decimals)).cast(pa.string())
        return pc.replace_substring(cells, ".", ",") if self._has_units else cells


def _average_eyes(values: np.ndarray) -> np.ndarray:
    """Average `values` (samples, 2, ...) over the eyes that are not NaN."""
    left, right = values[:, 0], values[:, 1]
    return np.where(np.isnan(left), right, np.where(np.isnan(right), left, (left + right) / 2))


def _split_eyes(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{name} {eye}": values[:, index] for index, eye in enumerate(_EYES)}


def _decode_labels(labels: Sequence[str], codes: np.ndarray) -> pa.Array:
    """Return the label of each of `codes`, or null where the code is -1."""
    return pa.array(labels, pa.string()).take(pa.array(codes, mask=codes < 0))


def _is_in_span(rows: _RowBatch, span_us: tuple[int, int]) -> np.ndarray:
    return (rows.time_us >= span_us[0]) & (rows.time_us < span_us[1]) & (rows.sensor != _EVENT)


def _mask_rows(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Replace the rows of `values` with NaN where `is_valid` is False."""
    return np.where(is_valid.reshape(-1, *[1] * (values.ndim - 1)), values, np.nan)
