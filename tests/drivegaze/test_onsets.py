"""Tests of onsets from `--onsets`, `--onset-message` and `--starts-with-video`."""

import gzip
from operator import attrgetter

import pandas as pd
import pytest

import drivegaze
from drivegaze import InputError
from drivegaze.gaze.stimulus import UNIT_RECTANGLE
from drivegaze.logs import LogOptions, read_log
from drivegaze.logs.onsets import find_unmatched_logs
from drivegaze.tables import NoHeaderError
from helpers import log_files
from helpers.log_files import COLUMNS
from helpers.studies import write_indexed_video, write_table


@pytest.fixture
def log(tmp_path):
    """A Tobii Pro SDK log from 1.000 to 1.796 s on the system clock. The device clock is 77 s ahead."""
    return write_table(tmp_path / "day1/P01.csv", log_files.make_sdk_table())


def write_onsets(log, text, **extra_options):
    """Write `text` to onsets.csv in the directory of `log`, and return the `LogOptions` that refer to it."""
    (log.parent / "onsets.csv").write_text(text, encoding="utf-8")
    return LogOptions(onsets=log.parent / "onsets.csv", **extra_options)


def read_presentations(log, text, **extra_options):
    get_fields = attrgetter("stimulus", "start_us", "end_us", "end_known", "open_ended")
    return [
        (recording.subject, *get_fields(presentation))
        for recording in read_log(log, write_onsets(log, text, **extra_options))
        for presentation in recording.presentations
    ]


@pytest.mark.parametrize(
    "text",
    [
        "log,stimulus,onset_ms\nP01.csv,b,1500\nP01.csv,a,1100\nP02.csv,c,1200\n",
        "Log;Stimulus;Onset (s)\nday1\\p01;a;1,100\n./day1/P01.csv;b;1,5\nday2/P01.csv;c;1,2\n",
        "log,stimulus,onset [\u00b5s]\nP01,a,1100000\nP01,b,1.5e6\n",
        "log,stimulus,onset_ms,clock\nP01,a,100,First sample\nP01,b,1500,\n",
    ],
)
def test_presentation_without_end_lasts_until_next_onset(log, text):
    assert read_presentations(log, text) == [
        ("", "a", 1_100_000, 1_500_000, False, True),
        ("", "b", 1_500_000, 1_800_000, False, True),
    ]


def test_ends_durations_subjects_and_rectangles_are_read(log):
    text = "log,subject,stimulus,onset_ms,end_ms,duration_s,left_px,top_px,width_px,height_px\n"
    text += "P01,Ada,a,1000,1200,,10,20,640,360\nP01,,b,1300,,0.1,,,,\nP01,Ada,c,1700,,5,,,,\n"
    assert read_presentations(log, text) == [
        ("Ada", "a", 1_000_000, 1_200_000, True, False),
        ("Ada", "b", 1_300_000, 1_400_000, True, False),
        ("Ada", "c", 1_700_000, 1_800_000, False, False),
    ]
    (recording,) = read_log(log, write_onsets(log, text))
    assert [presentation.picture for presentation in recording.presentations] == [(10, 20, 640, 360), None, None]


def test_first_sample_clock_applies_to_end(log):
    text = "log,stimulus,onset_ms,end_ms,clock\nP01,a,100,300,first sample\n"
    assert read_presentations(log, text) == [("", "a", 1_100_000, 1_300_000, True, False)]


def test_unknown_columns_are_listed_in_notes(log):
    (recording,) = read_log(log, write_onsets(log, "log,stimulus,onset_ms,stop_ms,x_px\nP01,a,1100,1200,5\n"))
    assert recording.notes[-1].endswith("onsets.csv: unknown columns were not read: stop_ms, x_px.")


def test_row_without_log_matches_file_named_after_subject(log):
    assert [fields[:3] for fields in read_presentations(log, "subject,stimulus,onset_s\nP01,a,1\nP02,b,1\n")] == [
        ("P01", "a", 10**6)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log,stimulus,onset\nP01,a,1100\n", "'onset' must state its unit"),
        ("log,stimulus,onset_ms,duration\nP01,a,1100,5\n", "'duration' must state its unit"),
        ("stimulus,onset_ms\na,1100\n", "could belong to any log"),
        ("log,stimulus,onset_ms\nP01,a,78100\n", r"line 2: .*outside.*1\.000 to 1\.796 s of 'system_time_stamp'"),
        ("log,stimulus,onset_s\nP01,a,-0.5\n", "outside"),
        ("log;stimulus;onset_ms\nP01;a;1,100\n", "thousands"),
        ("log,stimulus,onset_ms,end_ms\nP01,a,1100,300\n", "ends before it starts"),
        ("log,stimulus,onset_ms,end_ms\nP01,a,1100,1600\nP01,b,1300,\n", "line 3: .*line 2"),
        ("log,subject,stimulus,onset_ms\nP01,Ada,a,1100\nP01,Bo,b,1300\n", "subject 'Bo' differs from 'Ada' on line 2"),
        ("log,stimulus,onset_ms,left_px\nP01,a,1100,5\n", "needs all of"),
        ("log,video,onset_ms\nP01,a,1100\n", "--onsets: .*stimulus"),
    ],
)
def test_invalid_or_ambiguous_rows_are_rejected(log, text, message):
    with pytest.raises(InputError, match=message) as exception_info:
        read_presentations(log, text)
    assert not isinstance(exception_info.value, NoHeaderError)


def test_rows_select_recording_by_subject_and_index(tmp_path):
    table = log_files.make_custom_table(400).drop(columns="clip")
    log = write_table(tmp_path / "all.csv", pd.concat([table, table, table.assign(who="P02")]))
    columns = {role: header for role, header in COLUMNS.items() if role != "stimulus"}
    header = "log,subject,recording,stimulus,onset_ms\n"
    presentations = read_presentations(log, header + "all,P01,2,a,1100\nall,p02,,b,1200\n", columns=columns)
    assert [fields[:3] for fields in presentations] == [("P01", "a", 1_100_000), ("P02", "b", 1_200_000)]
    for row, message in [
        ("all,P01,", "several recordings"),
        ("all,P03,", "no such subject"),
        (",P02,", "column 'log'"),
    ]:
        with pytest.raises(InputError, match=message):
            read_presentations(log, f"{header}{row},a,1100\n", columns=columns)


def test_rows_replace_presentations_of_their_log_only(tmp_path):
    log, other_log = (write_table(tmp_path / name, log_files.make_studio3_table()) for name in ("one.tsv", "two.tsv"))
    options = write_onsets(log, "log,stimulus,onset_ms\none,a,1040\n")
    (replaced,), (unchanged,) = (next(read_log(path, options)).presentations for path in (log, other_log))
    assert (replaced.start_us, replaced.picture, unchanged.start_us) == (1_040_000, (320, 180, 1280, 720), 1_000_000)


def test_gaze_in_stimulus_fractions_keeps_unit_rectangle(tmp_path):
    table = log_files.make_pro_lab_table()[["Recording timestamp", "Sensor"]]
    log = write_table(tmp_path / "log.tsv", table.assign(**{f"Gaze point {axis} (MCSnorm)": 0.5 for axis in "XY"}))
    assert (
        next(read_log(log, write_onsets(log, "log,stimulus,onset_s\nlog,a,1\n"))).presentations[0].picture
        == UNIT_RECTANGLE
    )


def test_unmatched_logs_are_listed_and_ambiguous_ones_rejected(log, tmp_path):
    options = write_onsets(log, "log,stimulus,onset_ms\nP01,a,1100\nP02.csv,a,1100\nP02.csv,b,1200\n")
    assert find_unmatched_logs(options, [log]) == ["P02.csv"]
    assert find_unmatched_logs(LogOptions(), [log]) == []
    with pytest.raises(InputError, match=r"line 2: 'P01' could be .*day1.* or .*day2"):
        find_unmatched_logs(options, [log, write_table(tmp_path / "day2/P01.csv", log_files.make_sdk_table())])


def test_message_repeated_on_every_row_is_one_onset(tmp_path):
    log = write_table(tmp_path / "log.csv", log_files.make_gazepoint_table())
    (recording,) = read_log(log, LogOptions(onset_message="{}OW {stimulus}"))
    assert [(presentation.stimulus, presentation.start_us) for presentation in recording.presentations] == [
        ("b", 1_200_000)
    ]
    (recording,) = read_log(log, LogOptions(onset_message="START.* {stimulus}"))
    assert recording.presentations[0].stimulus == "a"
    assert "no message matches" in recording.notes[-1]
    with pytest.raises(InputError, match=r"\{stimulus\}"):
        LogOptions(onset_message="SYNCTIME")


def test_every_format_builds_identical_gaze(tmp_path):
    logs = tmp_path / "logs"
    for name in ("prolab", "sdk", "sdk_flat", "gazepoint", "custom"):
        write_table(logs / f"{name}.csv", log_files.TABLE_FACTORIES[name]().replace({"P01": name, "SHOW b": ""}))
    (logs / "eyelink.asc").write_text(log_files.make_eyelink_text(messages=["MSG 1000 SHOW a"]))
    log_files.write_lund(logs / "lund.mat")
    log_files.write_workbook(logs / "book.xlsx", {"Data": log_files.convert_to_rows(log_files.make_pro_lab_table())})
    (logs / "onsets.csv").write_text("log,stimulus,onset_s\nsdk,a,1\nsdk_flat,a,1\nlund,a,1\n")
    write_indexed_video(tmp_path / "clips/a.mp4", 24)
    options = {"columns": COLUMNS, "onsets": logs / "onsets.csv", "onset_message": "SHOW {stimulus}"}
    options |= {"clips": tmp_path / "clips", "screen": (1080, 1920), "maps": False}

    def build_gaze(log):  # separately, because one build would deduplicate the identical gaze
        drivegaze.build_maps(log, tmp_path / log.stem, **options)
        return drivegaze.open(tmp_path / log.stem)["a"].points()[["frame", "time_us", "x", "y"]].to_numpy()

    assert drivegaze.build_maps(logs, tmp_path / "all", **options).recording_count == 8
    expected_gaze, *remaining_gaze = (build_gaze(log) for log in logs.iterdir() if log.stem != "onsets")
    assert len(expected_gaze) > 50
    for gaze in remaining_gaze:
        assert gaze == pytest.approx(expected_gaze, abs=1e-6)


@pytest.mark.parametrize(
    ("template", "name", "expected_subject", "expected_stimulus"),
    [
        ("scene_01.mp4", "P01.csv", "", "scene_01.mp4"),
        ("{stimulus}", "P01/scene_01.csv", "", "scene_01"),
        ("{subject}_{stimulus}", "day_1/P01_scene_01.csv.gz", "P01", "scene_01"),
        ("{stimulus}_{subject}.CSV", "scene_01_P01.csv", "P01", "scene_01"),
        ("{subject}/{stimulus}", "P_01/scene_01.csv", "P_01", "scene_01"),
        ("{stimulus}\\{subject}", "scene_01/P_01.csv", "P_01", "scene_01"),
        ("sub_{subject}_{}_{stimulus}_gaze", "sub_01_0930_v1.2_gaze.csv", "01", "v1.2"),
        ("{subject}_video_{stimulus}", "sub_01_video_scene_01.csv", "sub_01", "scene_01"),
    ],
)
def test_starts_with_video_parses_log_path(log, tmp_path, template, name, expected_subject, expected_stimulus):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(log.read_bytes()) if name.endswith(".gz") else log.read_bytes())
    (recording,) = read_log(path, LogOptions(starts_with_video=template))
    (presentation,) = recording.presentations
    assert (recording.subject, presentation.stimulus) == (expected_subject, expected_stimulus)
    assert (presentation.start_us, presentation.end_us, presentation.open_ended) == (1_000_000, 1_800_000, True)


@pytest.mark.parametrize("template", ["", "{subject}", "{subject}{stimulus}", "{stimulus}_{stimulus}", "{clip}", "{a"])
def test_starts_with_video_rejects_invalid_template(template):
    with pytest.raises(InputError, match=r"--starts-with-video must be a video's name, or a template"):
        LogOptions(starts_with_video=template)


def test_starts_with_video_rejects_unidentifiable_video(log, tmp_path):
    with pytest.raises(InputError, match=r"P01\.csv does not match --starts-with-video '\{subject\}_\{stimulus\}'"):
        list(read_log(log, LogOptions(starts_with_video="{subject}_{stimulus}")))
    table = log_files.make_custom_table(400).assign(clip="")
    options = LogOptions(COLUMNS, starts_with_video="road")
    two_subjects = read_log(write_table(tmp_path / "all.csv", pd.concat([table, table.assign(who="P02")])), options)
    assert [recording.presentations[0].stimulus for recording in two_subjects] == ["road", "road"]
    with pytest.raises(InputError, match="several recordings of one subject"):
        list(read_log(write_table(tmp_path / "all.csv", pd.concat([table, table])), options))


def test_starts_with_video_has_lowest_precedence(log, tmp_path):
    presentations = read_presentations(log, "log,stimulus,onset_ms\nP01,a,1100\n", starts_with_video="road")
    assert [fields[1:3] for fields in presentations] == [("a", 1_100_000)]
    options = LogOptions(COLUMNS, starts_with_video="road")
    for stimulus, expected in [("a", ["a"]), ("Eyetracker Calibration", [])]:
        (recording,) = read_log(
            write_table(tmp_path / "log.csv", log_files.make_custom_table().assign(clip=stimulus)), options
        )
        assert [presentation.stimulus for presentation in recording.presentations] == expected
        assert "--starts-with-video was not applied" in recording.notes[-1]


def test_starts_with_video_starts_frame_indexed_log_at_frame_0(tmp_path):
    log = write_table(tmp_path / "road.csv", pd.DataFrame({"frame": range(5, 20), "x": 900, "y": 500}))
    options = LogOptions({"frame_from_0": "frame", "x_px": "x", "y_px": "y"}, starts_with_video="{stimulus}")
    (presentation,) = next(read_log(log, options)).presentations
    assert (presentation.stimulus, presentation.start_us) == ("road", 0)


def test_starts_with_video_builds_same_gaze_as_onsets_table(tmp_path):
    log = write_table(tmp_path / "logs/P01_scene_01.csv", log_files.make_sdk_table())
    write_indexed_video(tmp_path / "clips/scene_01.mp4", 20)
    options = {"clips": tmp_path / "clips", "screen": "1920x1080", "maps": False, "keep_names": True, "workers": 1}
    with pytest.raises(InputError, match="--onsets or --starts-with-video"):
        drivegaze.build_maps(log, tmp_path / "actual", **options)
    drivegaze.build_maps(log, tmp_path / "actual", starts_with_video="{subject}_{stimulus}", **options)
    onsets = write_onsets(log, "log,subject,stimulus,onset_ms\nP01_scene_01,P01,scene_01,1000\n").onsets
    drivegaze.build_maps(log, tmp_path / "expected", onsets=onsets, **options)
    actual, expected = (drivegaze.open(tmp_path / name)["scene_01"].points() for name in ("actual", "expected"))
    assert set(actual.subject) == {"P01"}
    pd.testing.assert_frame_equal(actual, expected)


def test_log_api_rejects_wrong_argument_types(log):
    with pytest.raises(TypeError, match="`starts_with_video` must be a string or None, got bool True"):
        LogOptions(starts_with_video=True)
    with pytest.raises(TypeError, match="`options` must be of type LogOptions or None, got dict"):
        read_log(log, {"screen": "1920x1080"})
