"""Tests of each log format against the data that was written, and of real logs against reference statistics."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from drivegaze import InputError
from drivegaze.gaze import events
from drivegaze.inspection import inspect_log
from drivegaze.logs import LOG_SUFFIXES, LogOptions, eyelink, read_log, session_log
from drivegaze.logs.column_mapping import UNITLESS_ROLES
from drivegaze.logs.onsets import COLUMNS as ONSET_COLUMNS
from drivegaze.tables import NoHeaderError, chunked_reader
from helpers import log_files
from helpers.log_files import (
    COLUMNS,
    HEIGHT,
    TABLE_FACTORIES,
    WIDTH,
    convert_to_rows,
    make_gaze_trace,
    write_lund,
    write_workbook,
)
from helpers.studies import make_prolab_table, make_random_gaze, write_table

SPECS = Path(__file__).parents[2] / "data_specs"


def read_recording(path, **options):
    (recording,) = read_log(path, LogOptions(**options))
    return recording


def write_text(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def list_intervals(recording):
    return [
        (presentation.stimulus, presentation.start_us, presentation.end_us) for presentation in recording.presentations
    ]


def assert_matches_gaze_trace(recording):
    times_ms, x, y = make_gaze_trace()
    width, height = (WIDTH, HEIGHT) if recording.in_screen_fractions else (1, 1)
    np.testing.assert_array_equal(recording.samples["time_us"], times_ms * 1000)
    np.testing.assert_allclose([recording.samples["x"] * width, recording.samples["y"] * height], [x, y], atol=1e-6)
    assert 0 < np.isnan(x).sum() < len(x)


@pytest.mark.parametrize(
    ("name", "vendor", "subject", "stimulus", "stimulus_rect"),
    [
        ("prolab", "Tobii Pro Lab", "P01", "a", (0, 0, WIDTH, HEIGHT)),
        ("studio2", "Tobii Studio 1-2", "", "a.mp4", (320, 180, 1280, 720)),
        ("studio3", "Tobii Studio 3", "P01", "a.mp4", (320, 180, 1280, 720)),
        ("sdk", "Tobii Pro SDK", "", None, None),
        ("sdk_flat", "Tobii Pro SDK", "", None, None),
        ("gazepoint", "Gazepoint", "", "a", None),
        ("custom", "table with --column", "P01", "a", None),
    ],
)
def test_table_format_is_detected_from_content(tmp_path, name, vendor, subject, stimulus, stimulus_rect):
    recording = read_recording(write_table(tmp_path / "log.dat", TABLE_FACTORIES[name]()), columns=COLUMNS)
    assert_matches_gaze_trace(recording)
    assert (recording.format, recording.subject) == (vendor, subject)
    assert list_intervals(recording) == ([(stimulus, 1_000_000, 1_800_000)] if stimulus else [])
    assert all(presentation.picture == stimulus_rect for presentation in recording.presentations)
    assert recording.screen == ((HEIGHT, WIDTH) if name in ("prolab", "studio3") else None)


def test_vendor_eye_movement_labels_are_preserved(tmp_path):
    times_ms = make_gaze_trace()[0]
    studio = read_recording(write_table(tmp_path / "a.tsv", log_files.make_studio3_table())).samples["event"]
    np.testing.assert_array_equal(studio, np.where(times_ms % 100 < 20, events.SACCADE, events.FIXATION))
    gazepoint = read_recording(write_table(tmp_path / "b.tsv", log_files.make_gazepoint_table())).samples["event"]
    np.testing.assert_array_equal(gazepoint, np.where(times_ms % 300 < 150, events.OTHER, events.FIXATION))
    lund = read_recording(write_lund(tmp_path / "c.mat"))
    assert_matches_gaze_trace(lund)
    names = [events.EVENT_NAMES[code] for code in lund.samples["event"][:6]]
    assert names == ["fixation", "saccade", "other", "fixation", "other", "other"]


def test_studio_2_reads_names_and_screen_from_preamble(tmp_path):
    preamble = "Data properties:\n\nRecording name:\tRec 04\nRecording resolution:\t1280 x 1024\nParticipant:\tAda\n\n"
    recording = read_recording(
        write_text(tmp_path / "log.tsv", preamble + log_files.make_studio2_table().to_csv(sep="\t", index=False))
    )
    assert (recording.subject, recording.name, recording.screen) == ("Ada", "Rec 04", (1024, 1280))


@pytest.mark.parametrize(
    "optional_columns",
    [
        [],
        ["Validity left", "Validity right"],
        ["Event", "Event value"],
        ["Sensor", "Presented Media name"],
    ],
)
@pytest.mark.parametrize("clock", ["Recording timestamp", "Computer timestamp", "Eyetracker timestamp [\u03bcs]"])
def test_pro_lab_optional_columns_may_be_absent(tmp_path, optional_columns, clock):
    table = log_files.make_pro_lab_table()
    timestamps = table["Recording timestamp"].astype("Int64")
    table[clock] = timestamps.where(table.Sensor.notna()) if "Eyetracker" in clock else timestamps
    if not optional_columns and "Eyetracker" not in clock:  # event rows would be indistinguishable from lost samples
        table = table[table.Sensor.notna()]
    assert_matches_gaze_trace(
        read_recording(
            write_table(tmp_path / "log.tsv", table[["Gaze point Y", clock, "Gaze point X", *optional_columns]])
        )
    )


@pytest.mark.parametrize("unit", ["(degrees)", "[°]"])
def test_pro_lab_validation_accuracy_is_read_in_degrees(tmp_path, unit):
    ignored_columns = {"Average validation accuracy [mm]": 9.1, f"Average calibration accuracy {unit}": 0.2}
    table = log_files.make_pro_lab_table().assign(**ignored_columns, **{f"Average validation accuracy {unit}": 1.125})
    assert read_recording(write_table(tmp_path / "log.tsv", table, decimal=",")).accuracy_deg == 1.125


@pytest.mark.parametrize("variable", ["Studio experience", "Media name"])
def test_custom_pro_lab_column_is_not_detected_as_studio(tmp_path, variable):
    assert_matches_gaze_trace(
        read_recording(write_table(tmp_path / "log.tsv", log_files.make_pro_lab_table().assign(**{variable: "yes"})))
    )


@pytest.mark.parametrize(
    ("event_rows", "expected"),
    [(1, [(1_000_000, 1_800_000)]), (2, [(1_000_000, 1_401_000), (1_404_000, 1_800_000)])],
    ids=["a key press", "an end and a start"],
)
def test_presentation_is_split_only_by_multiple_unlabeled_event_rows(tmp_path, event_rows, expected):
    times_ms, x, y = make_gaze_trace()
    table = pd.DataFrame(
        {"Recording timestamp": times_ms, "Gaze point X": x, "Gaze point Y": y, "Presented Media name": "a"}
    )
    table = pd.concat([table[:101], pd.DataFrame({"Recording timestamp": [1401] * event_rows}), table[101:]])
    assert list_intervals(read_recording(write_table(tmp_path / "log.tsv", table))) == [
        ("a", *span) for span in expected
    ]


def test_fractional_gaze_under_vendor_headers_is_rejected(tmp_path):
    times_ms, x, y = make_gaze_trace()
    table = pd.DataFrame({"recording_timestamp": times_ms, "gaze_point_x": x / WIDTH, "gaze_point_y": y / HEIGHT})
    path = write_table(tmp_path / "log.csv", table)
    with pytest.raises(InputError, match=r"not in pixels.*--column"):
        read_recording(path)
    assert_matches_gaze_trace(
        read_recording(path, columns=dict(zip(["time_ms", "x_frac", "y_frac"], table, strict=True)))
    )


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_recordings_are_read_across_workbook_sheets(tmp_path):
    first, second = (
        convert_to_rows(make_prolab_table([("a", 0.8, make_random_gaze(0))], subject=name)) for name in ("P01", "P02")
    )
    sheets = {"About": [["My study"]], "1": first[:90], "2": [first[0], *first[90:]], "3": second, "Empty": []}
    recordings = list(read_log(write_workbook(tmp_path / "log.xlsx", sheets)))
    assert [(recording.subject, list_intervals(recording)) for recording in recordings] == [
        (name, [("a", 1_000_000, 1_800_000)]) for name in ("P01", "P02")
    ]
    assert_matches_gaze_trace(recordings[0])
    assert "'About'" in recordings[1].notes[0]


def test_rounded_system_clock_is_restored_despite_drift(tmp_path):
    table = log_files.make_flat_sdk_table(30_000)
    true_us = 1_564_666_170_331_710 + np.rint(np.arange(len(table)) * 4000 * (1 + 80e-6)).astype(np.int64)
    table["system_time_stamp"] = [f"{time_us:.11e}" for time_us in true_us]
    recording = read_recording(write_table(tmp_path / "log.csv", table))
    assert np.abs(recording.samples["time_us"] - true_us).max() < 1200  # rounding is up to 5,000 and drift 9,600
    assert "rounded to 10 ms" in recording.notes[0]


def test_device_clock_replaces_coarsely_rounded_system_clock(tmp_path):
    recording = read_recording(
        write_table(tmp_path / "log.csv", log_files.make_sdk_table().assign(system_time_stamp="1.56467E+15"))
    )
    assert (recording.clock, recording.samples["time_us"][0]) == ("'device_time_stamp'", 78_000_003)


def test_sdk_gaze_uses_only_valid_eye(tmp_path):
    recording = read_recording(
        write_table(tmp_path / "log.csv", log_files.make_sdk_table().assign(left_gaze_point_validity=0.0))
    )
    np.testing.assert_allclose(recording.samples["x"] * WIDTH, make_gaze_trace()[1] + 8)


@pytest.mark.parametrize("point", ["(0.4, abc)", "(0.4, 0.5", "(0.4, 0.5, 0.6)"])
def test_invalid_sdk_point_after_blank_point_is_reported_on_its_line(tmp_path, point):
    table = log_files.make_sdk_table()
    table.loc[[1, 5], "left_gaze_point_on_display_area"] = ["", point]
    with pytest.raises(InputError, match="line 7, column 'left_gaze_point_on_display_area'"):
        read_recording(write_table(tmp_path / "log.csv", table))


def test_gazepoint_averages_valid_eyes_without_bpog_columns(tmp_path):
    rows = [
        "TIME,LPOGX,LPOGY,LPOGV,RPOGX,RPOGY,RPOGV",
        "0.00,.25,1,1,.75,1,1",
        "0.01,0,0,0,.75,1,1",
        "0.02,0,0,0,0,0,0",
    ]
    np.testing.assert_array_equal(
        read_recording(write_text(tmp_path / "log.csv", "\n".join(rows))).samples["x"], [0.5, 0.75, np.nan]
    )


def test_tobii_validity_codes_above_1_are_lost(tmp_path):
    table = log_files.make_studio3_table(5).assign(ValidityLeft=[None, 0, 1, 2, 3, 4, None])
    assert np.isnan(read_recording(write_table(tmp_path / "log.tsv", table)).samples["x"]).tolist() == [0, 0, 1, 1, 1]


def test_pro_lab_raw_filter_labels_are_ignored(tmp_path):
    table = log_files.make_pro_lab_table().assign(
        **{"Recording Fixation filter name": "Raw", "Eye movement type": "Fixation"}
    )
    assert set(read_recording(write_table(tmp_path / "log.tsv", table)).samples["event"]) == {events.OTHER}


def test_gazepoint_clock_restart_starts_new_recording(tmp_path):
    table = pd.concat([log_files.make_gazepoint_table(50), log_files.make_gazepoint_table(60).assign(MEDIA_NAME="b")])
    recordings = read_log(write_table(tmp_path / "log.csv", table))
    assert list(map(list_intervals, recordings)) == [[("a", 1_000_000, 1_200_000)], [("b", 1_000_000, 1_240_000)]]


@pytest.mark.parametrize(
    ("roles", "convert"),
    [
        (("time_s", "x_frac", "y_frac"), lambda times_ms, x, y: (times_ms / 1000, x / WIDTH, y / HEIGHT)),
        (("time_ns", "x_frac", "y_up_frac"), lambda times_ms, x, y: (times_ms * 10**6, x / WIDTH, 1 - y / HEIGHT)),
        (("time_us", "x_px", "y_up_px"), lambda times_ms, x, y: (times_ms * 1000, x, HEIGHT - y)),
        (("time_ms", "x_centered_px", "y_centered_px"), lambda times_ms, x, y: (times_ms, x - 960, y - 540)),
        (
            ("time_ms", "x_centred_half", "y_centred_up_half"),
            lambda times_ms, x, y: (times_ms, x / 960 - 1, 1 - y / 540),
        ),
        (
            ("time_ms", "left_x_centred_height", "left_y_centred_up_height"),
            lambda times_ms, x, y: (times_ms, (x - 960) / HEIGHT, (540 - y) / HEIGHT),
        ),
    ],
)
def test_custom_table_units_and_origins_are_converted(tmp_path, roles, convert):
    path = write_table(tmp_path / "log.csv", pd.DataFrame(dict(zip("tXx", convert(*make_gaze_trace()), strict=True))))
    assert_matches_gaze_trace(
        read_recording(path, columns=dict(zip(roles, "tXx", strict=True)), screen=(HEIGHT, WIDTH))
    )


def test_custom_table_reads_eyes_flags_and_messages(tmp_path):
    text = "t,lx,ly,rx,ry,blink,pupil,note\n0,10,20,30,40,0,3.1,\n2,,,,,,,go a\n4,10,20,0,0,0,-1,\n8,9,9,30,40,1,3,\n"
    text += "12,9,9,9,9,1,0,\n"
    roles = ["time_ms", "left_x_px", "left_y_px", "right_x_px", "right_y_px", "left_lost", "right_valid", "message"]
    columns = dict(zip(roles, text.split()[0].split(","), strict=True))
    recording = read_recording(write_text(tmp_path / "log.csv", text), columns=columns, onset_message="go {stimulus}")
    np.testing.assert_array_equal(recording.samples["x"], [20, 10, 30, np.nan])
    assert list_intervals(recording) == [("a", 2000, 16_000)]


def test_placeholders_are_lost_without_a_validity_column(tmp_path):
    path = write_table(tmp_path / "log.csv", log_files.make_custom_table())
    assert_matches_gaze_trace(read_recording(path, columns={"time_ms": "t", "x_px": "gx", "y_px": "gy"}))


@pytest.mark.parametrize("last_subject", ["P01", "Total"])
def test_totals_row_and_subject_case_create_no_extra_recording(tmp_path, last_subject):
    table = log_files.make_custom_table()
    table.loc[50:60, "who"] = "p01"
    table.loc[len(table)] = [last_subject, table.t.sum(), table.gx.sum(), table.gy.sum(), True, ""]
    recording = read_recording(write_table(tmp_path / "log.csv", table), columns=COLUMNS)
    assert_matches_gaze_trace(recording)
    assert list_intervals(recording) == [("a", 1_000_000, 1_800_000)]
    assert "skipped" in recording.notes[0]


def test_gap_between_trials_is_outside_both_presentations(tmp_path):
    first = log_files.make_custom_table(50)
    path = write_table(tmp_path / "log.csv", pd.concat([first, first.assign(t=first.t + 9000, clip="b")]))
    assert list_intervals(read_recording(path, columns=COLUMNS)) == [
        ("a", 1_000_000, 1_200_000),
        ("b", 10_000_000, 10_200_000),
    ]
    assert len(read_recording(path, columns=COLUMNS).notes) == 1


def test_samples_with_an_unknown_video_position_are_unusable(tmp_path):
    first = log_files.make_custom_table()
    table = pd.concat([first, first.assign(t=first.t + 9000), first.assign(t=first.t + 9800, clip=["b"] + [""] * 199)])
    before, after, single_sample = read_recording(
        write_table(tmp_path / "log.csv", table), columns=COLUMNS
    ).presentations
    assert (before.start_us, before.end_us, before.unusable) == (1_000_000, 1_800_000, None)
    assert "pauses" in after.unusable and "single sample" in single_sample.unusable


def test_long_gap_is_data_loss_if_lost_gaze_has_no_rows(tmp_path):
    first = log_files.make_custom_table().query("ok")
    recording = read_recording(
        write_table(tmp_path / "log.csv", pd.concat([first, first.assign(t=first.t + 9000)])), columns=COLUMNS
    )
    assert list_intervals(recording) == [("a", 1_000_000, 10_800_000)]
    assert re.search(r"counted as data loss.*--onsets: a\.$", recording.notes[-1])


def test_message_only_rows_provide_onsets(tmp_path):
    options = {"columns": COLUMNS | {"message": "note"}, "onset_message": "go {stimulus}"}
    table = pd.concat([log_files.make_custom_table(), pd.DataFrame({"who": "P01", "t": [1000, 1400], "note": "go b"})])
    recording = read_recording(write_table(tmp_path / "log.csv", table), **options)
    assert list_intervals(recording) == [("b", 1_000_000, 1_400_000), ("b", 1_400_000, 1_800_000)]
    table["who"] = table.who.where(table.note.isna())
    assert "messages on rows without" in read_recording(write_table(tmp_path / "log.csv", table), **options).notes[0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"time": "t", "x_px": "gx", "y_px": "gy"}, "no role 'time'"),
        ({"time_ms": "t", "x_px": "gx"}, "both x and y"),
        ({"time_ms": "t", "x_px": "gx", "y_px": "gx"}, "'gx' as both x and y"),
        ({"time_ms": "t", "x_px": "gx", "y_frac": "gy"}, "same unit"),
        ({"time_s": "t", "x_px": "gx", "y_px": "gy"}, "not a rate of 10 to 2,500 Hz in seconds"),
        ({"time_ms": "t", "x_frac": "gx", "y_frac": "gy"}, "x_px is for pixels"),
        ({"time_ms": "t", "x_px": "gx", "y_up_px": "gy"}, "--screen"),
        (COLUMNS | {"valid": "good"}, "names 'good'.*It has who, t, gx"),
        (COLUMNS | {"valid": "who"}, "line 2, column 'who'"),
    ],
)
def test_invalid_column_mapping_is_reported(tmp_path, columns, message):
    with pytest.raises(InputError, match=message) as exception_info:
        read_recording(write_table(tmp_path / "log.csv", log_files.make_custom_table()), columns=columns)
    assert not isinstance(exception_info.value, NoHeaderError)


@pytest.mark.parametrize("chunk_characters", [500, 1 << 20])
def test_eyelink_samples_messages_and_labels_are_read(tmp_path, monkeypatch, chunk_characters):
    monkeypatch.setattr(eyelink, "_CHUNK_CHARACTERS", chunk_characters)
    validations = [f"MSG\t20 !CAL VALIDATION HV9 L LEFT  GOOD ERROR {error} avg. 0.9 max" for error in (2.5, 0.4)]
    text = log_files.make_eyelink_text(messages=[*validations, "MSG\t1300 250 SHOW my clip", "MSG\t1390 -10 SHOW b"])
    text = text.replace("\n1008\t", "\nSFIX L 1008\n1008\t").replace("\n1016\t", "\nEFIX L\nSSACC L 1016\n1016\t")
    recording = read_recording(write_text(tmp_path / "log.asc", text), onset_message="show  {stimulus}")
    assert_matches_gaze_trace(recording)
    assert (recording.screen, recording.accuracy_deg) == ((HEIGHT, WIDTH), 0.4)
    assert list_intervals(recording) == [("my clip", 1_050_000, 1_400_000), ("b", 1_400_000, 1_800_000)]
    assert all(presentation.open_ended and not presentation.end_known for presentation in recording.presentations)
    assert recording.samples["event"][:5].tolist() == [events.OTHER] * 2 + [events.FIXATION] * 2 + [events.SACCADE]


def test_eyelink_reads_second_eye_at_2000_hz_if_first_is_lost(tmp_path):
    lines = [f"{5000 + n // 2}\t .\t .\t0.0\t{n}.0\t7.0\t900.0\t....." for n in range(6)]
    text = "\n".join(["** TYPE: EDF_FILE", "SAMPLES\tGAZE\tLEFT\tRIGHT\tRATE\t2000.00", *lines, ""])
    recording = read_recording(write_text(tmp_path / "log.asc", text))
    assert recording.samples[["time_us", "x"]].tolist() == [(5_000_000 + 500 * n, n) for n in range(6)]
    assert "right eye" in recording.notes[0]


def test_eyelink_applies_centered_origin_and_prescaler(tmp_path):
    lines = ["MSG 1 GAZE_COORDS -960 540 960 -540", "PRESCALER 10", "SAMPLES GAZE LEFT RATE 500", "1000 -600 400 9"]
    recording = read_recording(write_text(tmp_path / "log.asc", "\n".join([*lines, "1002 0 0 9", ""])))
    assert (recording.screen, recording.samples[["x", "y"]].tolist()) == ((HEIGHT, WIDTH), [(900, 500), (960, 540)])


def test_eyelink_vframe_messages_define_presentations(tmp_path):
    def make_frame_messages(name, start_ms, frames, stall_ms=0):
        return [
            f"MSG\t{start_ms + 10 * frame + stall_ms * (frame > 5)} 3 !V VFRAME {frame} 320 180 {name}"
            for frame in frames
        ]

    messages = make_frame_messages("../runtime/videos/a b.xvd", 993, range(1, 11)) + make_frame_messages(
        "b.mp4", 1200, range(4, 9)
    )
    messages += make_frame_messages("b.mp4", 1300, range(1, 11), stall_ms=200)
    complete, without_start, stalled = read_recording(
        write_text(tmp_path / "log.asc", log_files.make_eyelink_text(messages=messages))
    ).presentations
    assert (complete.stimulus, complete.start_us, complete.end_us) == ("a b", 1_000_000, 1_100_000)
    assert (complete.display_size, complete.unusable) == ((720, 1280), None)
    assert "start" in without_start.unusable
    assert "stalled" in stalled.unusable


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("SAMPLES\tGAZE", "SAMPLES\tHREF"), "line 5: .*not GAZE"),
        (lambda text: text.replace("\n1008\t", "\n1008\t#"), "line 8: '#' is not a number"),
        (lambda text: text + text, "time decreases"),
        (lambda text: text.replace("\t", ";"), "no eye-tracker samples"),
        (lambda text: "SR_RESEARCH_1000FILE\n\0", "edf2asc"),
    ],
)
def test_invalid_eyelink_file_is_rejected(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read_recording(write_text(tmp_path / "log.asc", change(log_files.make_eyelink_text())))


def test_non_log_files_raise_no_header_error(tmp_path):
    write_text(tmp_path / "notes.txt", "Ada was tired.\n" + "x" * 200_000)
    write_text(tmp_path / "empty.csv", "")
    write_text(tmp_path / "onsets.csv", "who,clip,onset_ms\nP01,a,5\n")
    (tmp_path / "clip.avi").write_bytes(b"RIFF\0\0\xff")
    savemat(tmp_path / "results.mat", {"scores": np.ones(3)})
    write_workbook(tmp_path / "people.xlsx", {"People": [["name", "age"], ["Ada", "36"]]})
    write_table(tmp_path / "fixations.csv", log_files.make_gazepoint_table().drop_duplicates("FPOGID"))
    # Studio's headers, as PsychoPy scripts write them: 1 is valid, and the origin is the center.
    write_text(
        tmp_path / "psychopy.tsv", "TimeStamp\tValidityLeft\tValidityRight\tGazePointX\tGazePointY\n0\t1\t1\t.1\t.2\n"
    )
    for path in tmp_path.iterdir():
        with pytest.raises(NoHeaderError, match=re.escape(path.name)):
            read_recording(path, columns=COLUMNS)


@pytest.mark.parametrize("chunk_bytes", [700, 1 << 20])
@pytest.mark.parametrize(
    ("cell", "message"), [("high", "line 154, column 'gy': 'high'"), ("1\t2", "line 154: .*7 cells")]
)
def test_invalid_cell_error_has_line_number(tmp_path, monkeypatch, chunk_bytes, cell, message):
    monkeypatch.setattr(chunked_reader, "_CHUNK_BYTES", chunk_bytes)
    rows = convert_to_rows(log_files.make_custom_table())
    rows[149][3] = cell
    rows = [["Title"], *rows[:20], [], ["", ""], *rows[20:147], [], *rows[147:]]
    with pytest.raises(InputError, match=message):
        read_recording(
            write_text(tmp_path / "log.tsv", "".join("\t".join(row) + "\r\n" for row in rows)), columns=COLUMNS
        )
    if cell == "high":
        with pytest.raises(InputError, match="sheet 'Gaze', row 155, column 'gy'"):
            read_recording(write_workbook(tmp_path / "log.xlsx", {"Gaze": [[], *rows]}), columns=COLUMNS)


MESSAGE_COLUMNS = {"time_ms": "t", "x_px": "x", "y_px": "y", "message": "note"}


@pytest.mark.parametrize("has_subject_column", [True, False])
@pytest.mark.parametrize("chunk_bytes", [1 << 20, 300])
def test_repeated_message_is_an_onset_after_clock_restart(tmp_path, monkeypatch, has_subject_column, chunk_bytes):
    monkeypatch.setattr(chunked_reader, "_CHUNK_BYTES", chunk_bytes)
    times = [*range(0, 400, 20), 370, *range(400, 2000, 20)]  # one out-of-order sample is not a clock restart
    rows = [
        f"{subject},{time_ms},5,6,show {order[time_ms >= 1000]}\n"
        for subject, order in (("A", "ab"), ("B", "ba"))
        for time_ms in times
    ]
    options = LogOptions(
        MESSAGE_COLUMNS | ({"subject": "who"} if has_subject_column else {}), onset_message="show {stimulus}"
    )
    recordings = read_log(write_text(tmp_path / "log.csv", "who,t,x,y,note\n" + "".join(rows)), options)
    onsets = [[interval[:2] for interval in list_intervals(recording)] for recording in recordings]
    assert onsets == [[("a", 0), ("b", 1_000_000)], [("b", 0), ("a", 1_000_000)]]


@pytest.mark.parametrize("count", [30, 20_000])
@pytest.mark.parametrize("closing_row", [None, 20])
def test_unclosed_quote_is_rejected_and_multiline_cell_is_read(tmp_path, count, closing_row):
    def write_log(messages_by_row):
        rows = (f"{4 * row},5,6,{messages_by_row.get(row, '')}\n" for row in range(count))
        return write_text(tmp_path / "log.csv", "t,x,y,note\n\n" + "".join(rows))

    assert len(read_recording(write_log({10: '"two\nlines, quoted"'}), columns=MESSAGE_COLUMNS).samples) == count
    with pytest.raises(InputError, match="line 13: a quote is not closed"):
        read_recording(write_log({10: '"start', closing_row: 'end"'}), columns=MESSAGE_COLUMNS)


def extract_examples(name):
    return re.findall(r"```(?:csv|text|tsv)\n(.*?)```", (SPECS / f"{name}.md").read_text(encoding="utf-8"), re.DOTALL)


def test_specifications_have_readable_examples_and_list_all_fields(tmp_path):
    studio, sdk, gazepoint, asc, table, onsets = (
        write_text(tmp_path / f"{name}.txt", extract_examples(name)[0])
        for name in ("studio-export", "sdk-dump", "gazepoint-export", "eyelink-asc", "any-table", "onsets")
    )
    columns = {"time_s": "t", "x_frac": "gx", "y_up_frac": "gy", "valid": "ok", "subject": "who", "stimulus": "clip"}
    options = LogOptions(columns, onsets, "VIDEO_START {stimulus}")
    for path in (studio, sdk.rename(tmp_path / "P01.csv"), gazepoint, asc, table):
        (summary,) = inspect_log(path, options)
        assert (summary.samples, summary.valid_samples, summary.presentations[0].samples) == (3, 2, 3)
        assert summary.stimuli[0].startswith("morning")
    for name, names in (("onsets", ONSET_COLUMNS), ("any-table", UNITLESS_ROLES), ("inspect", vars(summary))):
        assert set(names) <= set(re.findall("`(\\w+)`", (SPECS / f"{name}.md").read_text(encoding="utf-8")))
    assert Path(session_log.SESSION_SUFFIX).suffix in LOG_SUFFIXES


def test_real_logs_match_reference_statistics(samples):
    sections = (samples / "eye/SOURCES.md").read_text(encoding="utf-8").split("\n## ")[1:]
    logs = {text.split("\n")[0]: text for text in sections if "median interval" in text}
    assert len(logs) >= 20
    for name, text in logs.items():
        pattern = r"(\d+) samples; median interval ([\d.]+) (\w+).*valid (\d+) =.*first valid gaze \((.*?), (.*?)\)"
        count, step, unit, valid, x, y = re.search(pattern, text).groups()
        recording, (summary,) = read_recording(samples / "eye" / name), inspect_log(samples / "eye" / name)
        tracked = recording.samples[~np.isnan(recording.samples["x"])]
        assert (summary.samples, summary.valid_samples) == (int(count), int(valid)), name
        assert [tracked["x"][0], tracked["y"][0]] == pytest.approx([float(x), float(y)], rel=5e-6), name
        step_us = float(step) * {"s": 1e6, "ms": 1e3, "us": 1}[unit]
        assert np.median(np.diff(recording.samples["time_us"])) == pytest.approx(step_us), name
        if match := re.search(r"stimuli \[(.*?)\]", text):
            assert set(summary.stimuli) == set(re.findall("'(.*?)'", match[1])) - {"No media", "Eyetracker Calibration"}
        if match := re.search(r"participants \['(.*?)'\]; screen (\d+)x(\d+)", text):
            assert (summary.subject, recording.screen) == (match[1], (int(match[3]), int(match[2])))
        if match := re.search(r"label counts (\{.*?\})", text):
            labels = {int(label): int(count) for label, count in re.findall(r"(\d): (\d+)", match[1])}
            counts = np.bincount(recording.samples["event"])
            assert (counts[events.FIXATION], counts[events.SACCADE]) == (labels[1] + labels[4], labels[2])
