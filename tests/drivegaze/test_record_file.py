"""The session log format and the selection of a playlist. `record` wrote the fixture with the fake tracker."""

import json
import re
import shutil
from dataclasses import fields
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import drivegaze
from drivegaze import InputError
from drivegaze.logs import read_log, session_log
from drivegaze.logs.recording import Recording
from helpers.fake_tracker import decode_frame_index

ROOT = Path(__file__).parents[2]
FIXTURE_PATH = ROOT / "tests/fixtures/format1/P01_a.sitting.tsv"
FIXTURE_BYTES = FIXTURE_PATH.read_bytes()


def read_single_recording(path) -> Recording:
    [recording] = read_log(path)
    return recording


def read_fixture_rows():
    return pd.read_csv(FIXTURE_PATH, sep="\t", dtype=str)


def read_comparable_values(path):
    """Return the contents of a log as values that support `==`."""
    recording = read_single_recording(path)
    [presentation] = recording.presentations
    frame_times = presentation.frame_timestamps.frames.tolist(), presentation.frame_timestamps.times_us.tolist()
    end = presentation.end_us, presentation.end_known
    return recording.subject, recording.name, recording.samples.tobytes(), frame_times, end


def write_modified_log(path, rows=None, **setup_overrides):
    """Write `rows`, by default those of the fixture, with `setup_overrides` in the details of the `setup` row."""
    rows = read_fixture_rows() if rows is None else rows.copy()
    rows.loc[0, "details"] = json.dumps(json.loads(rows.details[0]) | setup_overrides)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_csv(path, sep="\t", index=False)
    return path


def test_format_1_log_is_readable(tmp_path):
    rows = pd.read_csv(FIXTURE_PATH, sep="\t").query("kind == 'sample'")
    recording = read_single_recording(FIXTURE_PATH)
    assert (recording.subject, recording.screen, round(recording.accuracy_deg, 1)) == ("P01", (400, 640), 0.2)
    np.testing.assert_array_equal(recording.samples["time_us"], rows.time_us)
    np.testing.assert_allclose(recording.samples["x"], rows[["left_x", "right_x"]].mean(axis=1) * 640)
    drivegaze.build_maps(FIXTURE_PATH, tmp_path / "dataset", clips=FIXTURE_PATH.parent / "clips", maps=False)
    gaze = drivegaze.open(tmp_path / "dataset")["a"].points()
    assert set(gaze.frame) == set(range(6)) and (decode_frame_index(gaze.x, gaze.y) == gaze.frame).mean() > 0.9


def test_specification_matches_implementation(tmp_path):
    page = (ROOT / "data_specs/sitting.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    columns = [*session_log.COLUMNS[:5], *session_log.EYE_COLUMNS]
    expected = [*columns, *session_log.ROW_KINDS, *(field.name for field in fields(session_log.SessionSetup))]
    assert [name for cell in first_cells for name in re.findall("`(.*?)`", cell)] == expected
    assert tuple(read_fixture_rows().columns) == session_log.COLUMNS
    (tmp_path / "example").write_text(re.search(r"```csv\n(.*?)```", page, re.DOTALL)[1], encoding="utf-8")
    drivegaze.build_maps(tmp_path / "example", tmp_path / "dataset", maps=False)
    gaze = drivegaze.open(tmp_path / "dataset")["morning"].points()
    assert (gaze.frame.tolist(), gaze.x.tolist()) == ([0, 0, 2], pytest.approx([0.5, 0.52, 0.25]))


def test_truncated_log_yields_its_complete_lines(tmp_path):
    all_samples, full_size = read_single_recording(FIXTURE_PATH).samples, len(FIXTURE_BYTES)
    setup_end = len(b"".join(FIXTURE_BYTES.splitlines(keepends=True)[:2]))
    last_frame_offset, path = FIXTURE_BYTES.rindex(b"\nframe"), tmp_path / "truncated.sitting.tsv"
    sizes_in_last_frame_row = range(last_frame_offset - 4, last_frame_offset + 24)
    for size in [*range(0, full_size, 131), *sizes_in_last_frame_row, *range(full_size - 3, full_size)]:
        path.write_bytes(FIXTURE_BYTES[:size])
        if size < setup_end - 1:
            with pytest.raises(InputError, match=path.name):
                read_single_recording(path)
            continue
        recording = read_single_recording(path)
        lines = [line for line in FIXTURE_BYTES[:size].split(b"\n") if line.count(b"\t") == 28]
        sample_count, frame_count = (sum(line.startswith(kind) for line in lines) for kind in (b"sample", b"frame"))
        assert recording.samples.tobytes() == all_samples[:sample_count].tobytes()
        assert sum(len(presentation.frame_timestamps.frames) for presentation in recording.presentations) == frame_count
        assert session_log.read_session_metadata(path).finished == (size >= full_size - 1)


@settings(max_examples=150)
@given(
    st.integers(0, len(FIXTURE_BYTES)) | st.integers(400, 1100),
    st.integers(0, 40),
    st.binary(max_size=3) | st.sampled_from([b"\t", b"\n", b"\r", b'"', b"-", b"9" * 20, b"e99", b"null", b"\0" * 99]),
)
def test_corrupt_log_is_read_or_raises_input_error(tmp_path_factory, offset, length, replacement):
    path = tmp_path_factory.getbasetemp() / "corrupt.sitting.tsv"
    path.write_bytes(FIXTURE_BYTES[:offset] + replacement + FIXTURE_BYTES[offset + length :])
    for read_file in (read_single_recording, session_log.read_session_metadata):
        try:
            read_file(path)
        except InputError as error:
            assert path.name in str(error)


def test_log_resaved_by_spreadsheet_has_same_contents(tmp_path):
    rows = pd.read_csv(FIXTURE_PATH, sep="\t")
    rows.to_excel(tmp_path / "a.sitting.xlsx", index=False)
    rows = rows.sort_values("kind").rename(columns=str.upper)
    text = rows.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    (tmp_path / "renamed.csv").write_text(f"My study\r\n\r\n{text};;;\r\n", encoding="utf-8-sig", newline="")
    for name in ("renamed.csv", "a.sitting.xlsx"):
        assert read_comparable_values(tmp_path / name) == read_comparable_values(FIXTURE_PATH), name


@pytest.mark.parametrize(
    ("edit_rows", "setup_overrides", "message"),
    [
        (lambda rows: rows[rows.frame != "3"], {}, "Rows were changed"),
        (lambda rows: rows.assign(time_us=rows.time_us.map(lambda text: f"{int(text):.0E}")), {}, "rounded the times"),
        (lambda rows: rows.assign(left_x=rows.left_x.str.replace("0.", "")), {}, "decimal point"),
        (lambda rows: rows.drop(columns="right_y"), {}, "has no column right_y"),
        (lambda rows: pd.concat([rows, rows], ignore_index=True), {}, "2 concatenated sessions"),
        (lambda rows: rows.replace({"kind": {"frame": "novel"}}), {"format": 2}, "Upgrade"),
        (lambda rows: rows, {"fps": "30/0"}, "are invalid .*fps"),
    ],
)
def test_destructive_edit_is_rejected_with_its_cause(tmp_path, edit_rows, setup_overrides, message):
    path = write_modified_log(tmp_path / "edited.tsv", edit_rows(read_fixture_rows()), **setup_overrides)
    with pytest.raises(InputError, match=message):
        read_single_recording(path)


@pytest.mark.parametrize(
    ("step", "period_us", "pause_s", "expected_warning"),
    [
        (1, 40_000, 0, None),
        (1, 40_000, 60, None),
        (1, 60_000, 60, "10 s of video took 15 s, with 0 frames dropped"),
        (2, 40_000, 0, "10 s of video took 10 s, with 125 frames dropped"),
    ],
)
def test_slow_playback_and_dropped_frames_are_reported(tmp_path, step, period_us, pause_s, expected_warning):
    events = [("frame", index * period_us + (index > 100) * pause_s * 10**6, index) for index in range(0, 251, step)]
    events += [("pause", 100 * period_us + 1, "")] * bool(pause_s)
    event_rows = pd.DataFrame(events, columns=["kind", "time_us", "frame"])
    rows = pd.concat([read_fixture_rows()[:1], event_rows], ignore_index=True)
    path = write_modified_log(tmp_path / "a.sitting.tsv", rows, fps="25/1", num_frames=251)
    warnings = " ".join(read_single_recording(path).notes)
    assert expected_warning in warnings if expected_warning else "fell behind" not in warnings


def test_mouse_simulation_is_never_mixed_with_real_sessions(tmp_path):
    simulation_path = write_modified_log(tmp_path / "logs/try.rehearsal.tsv", rehearsal=True)
    shutil.copy(FIXTURE_PATH, tmp_path / "logs")
    summary = drivegaze.build_maps(tmp_path / "logs", tmp_path / "dataset", maps=False, keep_names=True)
    assert "a mouse simulation among real recordings" in str(summary)
    assert set(drivegaze.open(tmp_path / "dataset")["a"].points().subject) == {"P01"}
    with pytest.raises(InputError, match="a mouse simulation among real recordings"):
        drivegaze.build_maps(simulation_path, tmp_path / "dataset")
    drivegaze.build_maps(simulation_path, tmp_path / "simulated", maps=False)
    with pytest.raises(InputError, match="contains mouse simulations"):
        drivegaze.build_maps(FIXTURE_PATH, tmp_path / "simulated")


def test_clip_takes_frame_rate_from_session_log(tmp_path):
    drivegaze.build_maps(write_modified_log(tmp_path / "a.sitting.tsv", fps="25/1"), tmp_path / "dataset", maps=False)
    clip = drivegaze.open(tmp_path / "dataset")["a"]
    frame_count = read_single_recording(FIXTURE_PATH).presentations[0].frame_timestamps.frames[-1] + 1
    assert (clip.fps, clip.record.fps_assumed, clip.num_frames) == (25, False, frame_count)


@pytest.fixture
def playlist_selection():
    pytest.importorskip("pygame")
    from drivegaze.study.recording import playlist_selection

    return playlist_selection


def test_first_unfinished_playlist_is_selected(tmp_path, playlist_selection):
    plan, logs = tmp_path / "plan", tmp_path / "logs"
    (plan / "playlists").mkdir(parents=True)
    for name in "abc":
        (plan / "playlists" / f"{name}.mp4").touch()
    (plan / "schedule.csv").write_text("Subject;Sitting;Playlist\nP01;10;a\nP02;1;a\nP01;2;c\nP01;1;B\nP03;1;../a\n")

    def select_video(subject, playlist=None):
        previous_sessions = playlist_selection.find_previous_sessions(logs, subject)
        assignment = playlist_selection.select_playlist(plan, subject, playlist, previous_sessions, False)
        return assignment.subject, assignment.video_path.name

    assert select_video("p01") == ("P01", "b.mp4")
    write_modified_log(logs / "1.rehearsal.tsv", stimulus="b", rehearsal=True)
    write_modified_log(logs / "2.sitting.tsv", stimulus="b", rehearsal=True)
    write_modified_log(logs / "3.sitting.tsv", read_fixture_rows()[:-1], stimulus="b")
    write_modified_log(logs / "4.sitting.tsv", stimulus="b", subject="P02")
    (logs / "5.sitting.tsv").touch()
    assert select_video("P01") == ("P01", "b.mp4")
    write_modified_log(logs / "monday/6.sitting.tsv", stimulus="b")
    assert (select_video("P01"), select_video("guest", "B.mp4")) == (("P01", "c.mp4"), ("guest", "b.mp4"))
    write_modified_log(logs / "7.sitting.tsv", stimulus="a", subject="P02")
    messages = {"P02": "finished every", "P1": "no subject 'P1'; it has P01, P02", "P03": "line 6.*no video"}
    for subject, message in messages.items():
        with pytest.raises(InputError, match=message):
            select_video(subject)


@pytest.mark.parametrize(
    ("duration_s", "is_finished", "elapsed_min", "is_allowed"),
    [(600, True, 59, False), (600, True, 61, True), (300, False, 59, False), (20, False, 1, True)],
)
def test_rest_period_starts_at_end_of_last_session(
    tmp_path, playlist_selection, duration_s, is_finished, elapsed_min, is_allowed
):
    rows = read_fixture_rows() if is_finished else read_fixture_rows()[:-1].copy()
    rows.loc[len(rows) - 1, "time_us"] = str(duration_s * 10**6)
    write_modified_log(tmp_path / "a.sitting.tsv", rows, started="2027-03-01T09:00:00+01:00")
    now = datetime.fromisoformat("2027-03-01T08:00:00+00:00") + timedelta(seconds=duration_s, minutes=elapsed_min)
    previous_sessions = playlist_selection.find_previous_sessions(tmp_path, "P01")
    if is_allowed:
        playlist_selection.check_rest_period("P01", previous_sessions, now)
    else:
        with pytest.raises(InputError, match="Wait 1 min"):
            playlist_selection.check_rest_period("P01", previous_sessions, now)
