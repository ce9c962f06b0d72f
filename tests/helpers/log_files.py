"""Writes one synthetic gaze trace in every log format, without using any code of the readers."""

import csv
import io

import numpy as np
import openpyxl
import pandas as pd
from scipy.io import savemat

from helpers.studies import make_prolab_table, make_random_gaze

WIDTH, HEIGHT, ONSET_MS = 1920, 1080, 1000
COLUMNS = {"time_ms": "t", "x_px": "gx", "y_px": "gy", "valid": "ok", "subject": "who", "stimulus": "clip"}
"""The `--column` mapping of `make_custom_table`."""


def make_gaze_trace(sample_count=200):
    """Return times in ms at 250 Hz from the onset of the video `a`, and x and y in integer pixels or NaN if lost."""
    times_ms = ONSET_MS + 4 * np.arange(sample_count)
    return times_ms, *np.rint(make_random_gaze(0)((times_ms - ONSET_MS) / 1000))


def _add_movie_events(samples, time_column, event_column, value_column):
    start, end = (
        pd.DataFrame([{time_column: time_ms, event_column: event, value_column: "a.mp4"}])
        for time_ms, event in [(ONSET_MS, "MovieStart"), (samples[time_column].max() + 4, "MovieEnd")]
    )
    return pd.concat([start, samples.astype(object), end], ignore_index=True)


def make_pro_lab_table(sample_count=200):
    return make_prolab_table([("a", sample_count / 250, make_random_gaze(0))])


def make_studio2_table(sample_count=200):
    times_ms, x, y = make_gaze_trace(sample_count)
    validity = np.where(np.isnan(x), 4, 0)
    samples = {"Timestamp": times_ms, "GazePointXLeft": np.nan_to_num(x + 0.25, nan=-WIDTH), "ValidityLeft": validity}
    samples |= {"ValidityRight": validity, "GazePointX": np.nan_to_num(x), "GazePointY": np.nan_to_num(y)}
    samples |= {"StimuliName": "a.mp4", "MediaWidth": 1280, "MediaHeight": 720, "MediaPosX": 320, "MediaPosY": 180}
    return _add_movie_events(pd.DataFrame(samples), "Timestamp", "Event", "Descriptor")


def make_studio3_table(sample_count=200):
    times_ms, x, y = make_gaze_trace(sample_count)
    validity = np.where(np.isnan(x), 4, 1)
    samples = {"RecordingTimestamp": times_ms, "GazePointX (MCSpx)": x - 320, "GazePointX (ADCSpx)": x}
    samples |= {"GazePointY (ADCSpx)": y, "ValidityLeft": validity, "ValidityRight": 4, "MediaName": "a.mp4"}
    samples |= {"MediaPosX (ADCSpx)": 320, "MediaPosY (ADCSpx)": 180, "MediaWidth": 1280, "MediaHeight": 720}
    samples |= {"GazeEventType": np.where(times_ms % 100 < 20, "Saccade", "Fixation")}
    table = _add_movie_events(pd.DataFrame(samples), "RecordingTimestamp", "StudioEvent", "StudioEventData")
    return table.assign(ParticipantName="P01", RecordingName="Rec 01", RecordingResolution=f"{WIDTH} x {HEIGHT}")


def make_flat_sdk_table(sample_count=200):
    """Return an SDK dump with separate x and y columns."""
    times_ms, x, y = make_gaze_trace(sample_count)
    table = pd.DataFrame({"device_time_stamp": times_ms * 1000 + 77_000_003, "system_time_stamp": times_ms * 1000})
    for eye, offset_px in (("left", -8), ("right", 8)):
        table[f"{eye}_gaze_point_on_display_area_x"] = (x + offset_px) / WIDTH
        table[f"{eye}_gaze_point_on_display_area_y"] = y / HEIGHT
        table[f"{eye}_gaze_point_validity"] = (~np.isnan(x)).astype(int)
    return table


def make_sdk_table(sample_count=200):
    """Return an SDK dump with gaze as tuples."""
    table = make_flat_sdk_table(sample_count)
    for eye in ("left", "right"):
        name = f"{eye}_gaze_point_on_display_area"
        table[name] = list(map(str, zip(table.pop(f"{name}_x"), table.pop(f"{name}_y"), strict=True)))
    return table


def make_gazepoint_table(sample_count=200):
    times_ms, x, y = make_gaze_trace(sample_count)
    table = {"MEDIA_NAME": "a", "TIME(2024/01/31 13:34:49.156)": times_ms / 1000}
    table |= {"FPOGID": times_ms // 300, "FPOGV": times_ms % 300 // 150}
    table |= {"BPOGX": np.nan_to_num(x / WIDTH), "BPOGY": np.nan_to_num(y / HEIGHT), "BPOGV": 1 - np.isnan(x)}
    return pd.DataFrame(table | {"USER": np.where(times_ms >= 1200, "SHOW b", ""), "": ""})


def make_custom_table(sample_count=200):
    """Return a table that can only be read with the mapping `COLUMNS`."""
    times_ms, x, y = make_gaze_trace(sample_count)
    gaze = {"gx": np.nan_to_num(x, nan=-1), "gy": np.nan_to_num(y, nan=-1)}
    return pd.DataFrame({"who": "P01", "t": times_ms, **gaze, "ok": ~np.isnan(x), "clip": "a"})


TABLE_FACTORIES = {
    "prolab": make_pro_lab_table,
    "studio2": make_studio2_table,
    "studio3": make_studio3_table,
    "sdk": make_sdk_table,
    "sdk_flat": make_flat_sdk_table,
    "gazepoint": make_gazepoint_table,
    "custom": make_custom_table,
}


def make_eyelink_text(sample_count=200, messages=(), eyes="LEFT", rate_hz=250):
    """Return the text of an ASC file, with the lines `messages` before its samples."""
    lines = ["** CONVERTED FROM synthetic.edf", "MSG\t10 DISPLAY_COORDS 0 0 1919 1079", "   5.2  -3.1", *messages]
    lines += [
        f"START\t{ONSET_MS} \t{eyes}\tSAMPLES\tEVENTS",
        f"SAMPLES\tGAZE\t{eyes}\tRATE\t{rate_hz:.2f}\tTRACKING\tCR",
    ]
    for time_ms, x, y in zip(*make_gaze_trace(sample_count), strict=True):
        eye_fields = "   .\t   .\t    0.0" if np.isnan(x) else f"{x:7.1f}\t{y:7.1f}\t  800.0"
        lines.append("\t".join([str(time_ms), *[eye_fields] * len(eyes.split()), "..."]))
    return "\n".join([*lines, f"END\t{time_ms} \tSAMPLES\tEVENTS", ""])


def write_lund(path, sample_count=200, compress=True):
    times_ms, x, y = make_gaze_trace(sample_count)
    pupil_sizes, labels = np.zeros((sample_count, 2)), 1 + np.arange(sample_count) % 6
    rows = np.column_stack([times_ms * 1000, pupil_sizes, np.nan_to_num(x), np.nan_to_num(y), labels])
    savemat(path, {"ETdata": {"pos": rows, "screenRes": [WIDTH, HEIGHT], "sampFreq": 500}}, do_compression=compress)
    return path


def convert_to_rows(table):
    """Return a DataFrame as lists of strings, starting with its header."""
    return list(csv.reader(io.StringIO(table.to_csv(index=False))))


def write_workbook(path, rows_by_sheet):
    """Write rows of strings to a workbook. Numeric strings are stored as numbers, as a spreadsheet stores them."""

    def parse_cell(text):
        try:
            return float(text)
        except ValueError:
            return text or None

    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(list(map(parse_cell, row)))
    workbook.save(path)
    return path
