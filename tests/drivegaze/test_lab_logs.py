"""Synthetic logs with the structure of files from real labs: lost eyes, uneven timestamps, ragged rows, encodings."""

import bz2
import gzip
import pickle
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import drivegaze
from drivegaze import InputError, build_maps
from drivegaze.inspection import inspect_log
from drivegaze.logs import LogOptions, read_log
from drivegaze.logs.recording import SAMPLE_DTYPE, Recording
from drivegaze.tables import ColumnBatch, NoHeaderError, TableHeader, TableRow, chunked_reader
from helpers import log_files
from helpers.studies import encode_indexed_video, write_indexed_video, write_table

COLUMNS = {"time_ms": "t", "x_px": "x", "y_px": "y"}
FRAME_COLUMNS = {"frame": "frame", "x_px": "x", "y_px": "y", "stimulus": "clip"}
SCREEN = (1080, 1920)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_csv(name="log.csv", **columns):
    return write_table(Path(name), pd.DataFrame(columns), sep=",")


def write_lines(lines, name="log.csv"):
    Path(name).write_text("\n".join([*lines, ""]), encoding="utf-8")
    return Path(name)


def read_recording(path, columns=None, **options):
    (recording,) = read_log(path, LogOptions(columns, **options))
    return recording


def build_dataset(logs, columns, **options):
    build_maps(logs, "out", columns=columns, screen=SCREEN, maps=False, workers=1, **options)
    return drivegaze.open("out")


@pytest.mark.parametrize("placeholder", [0, -1, -999, 9999])
def test_eye_at_placeholder_is_not_averaged(placeholder):
    right_x, right_y = (np.where(np.arange(120) // 30 == 1, placeholder, value) for value in (1440.5, 810.5))
    samples = pd.DataFrame(
        {"t": 1000 + np.arange(120) * 1000 / 60, "lx": 1439.5, "ly": 809.5, "rx": right_x, "ry": right_y}
    )
    marker = pd.DataFrame({"t": [999], "lx": "-", "ly": "-", "rx": "-", "ry": "-"})
    path = write_table(Path("log.txt"), pd.concat([marker, samples]).assign(clip="road.avi"))
    columns = {"left_x_px": "lx", "left_y_px": "ly", "right_x_px": "rx", "right_y_px": "ry"}
    dataset = build_dataset(path, {"time_ms": "t", "stimulus": "clip"} | columns)
    np.testing.assert_allclose(dataset["road"].points()[["x", "y"]], np.full((120, 2), 0.75), atol=0.001)
    row = dataset.recordings.iloc[0]
    assert (row.onset_us, row.data_loss, row.rate_hz) == (999_000, 0, pytest.approx(60, abs=0.01))


@pytest.mark.parametrize("columns", [COLUMNS | {"stimulus": "clip"}, FRAME_COLUMNS])
def test_stimulus_names_are_case_insensitive(columns):
    path = write_csv(t=np.arange(20) * 4, frame=range(20), x=900, y=500, clip=["road"] * 10 + ["Road"] * 10)
    (presentation,) = read_recording(path, columns).presentations
    assert (presentation.stimulus, presentation.start_us) == ("road", 0)


def test_gazepoint_placeholders_are_lost_without_validity_column():
    path = write_table(Path("log.csv"), log_files.make_gazepoint_table().drop(columns="BPOGV"))
    np.testing.assert_array_equal(np.isnan(read_recording(path).samples["x"]), np.isnan(log_files.make_gaze_trace()[1]))


@pytest.mark.parametrize(("fixation_px", "expected_lost"), [(0, False), (300, True)])
def test_screen_center_is_lost_only_without_gaze_around_it(fixation_px, expected_lost):
    x, y = np.rint(np.random.default_rng(0).normal(fixation_px, 3, (2, 200)))
    x[50:70] = y[50:70] = 0
    columns = {"time_ms": "t", "x_centred_px": "x", "y_centred_up_px": "y"}
    samples = read_recording(write_csv(t=np.arange(200) * 4, x=x, y=y), columns, screen=SCREEN).samples
    assert np.isnan(samples["x"]).sum() == 20 * expected_lost


@pytest.mark.parametrize(
    ("offsets_ms", "period_ms"), [([0, 2.5, 5, 7.5, 10, 12.5], 20), ([0, 1.5], 25 / 3)], ids=["on a grid", "in pairs"]
)
def test_interleaved_cameras_have_no_loss(offsets_ms, period_ms):
    times_ms = np.add.outer(np.arange(200) * period_ms, offsets_ms).ravel()
    path = write_csv(t=times_ms / 1000 + 500, x=0.5, y=0.25, clip="road")
    columns = {"time_s": "t", "x_frac": "x", "y_up_frac": "y", "stimulus": "clip"}
    row = build_dataset(path, columns, max_loss=0.2).recordings.iloc[0]
    assert (row.rate_hz, row.data_loss) == (pytest.approx(1000 * len(offsets_ms) / period_ms, rel=0.005), 0)


@given(st.integers(0, 2**32), st.floats(0, 0.4), st.sampled_from([60, 120, 250]))
def test_randomly_omitted_rows_do_not_lower_the_rate(seed, loss, rate_hz):
    indices = np.flatnonzero(np.random.default_rng(seed).random(2000) >= loss)
    samples = np.zeros(len(indices), SAMPLE_DTYPE)
    samples["time_us"] = np.rint(indices * 1e6 / rate_hz)
    assert Recording("", "", samples, []).rate_hz == pytest.approx(rate_hz, rel=0.001)


@pytest.mark.parametrize("decimals", [3, 0])
@pytest.mark.parametrize("burst_sizes", [[4] * 60, ([1] * 10 + [20] + [1] * 18) * 5], ids=["always", "intermittently"])
def test_burst_timestamps_are_corrected(burst_sizes, decimals):
    sampled_ms, last_indices = np.arange(240) * 1000 / 120, np.cumsum(burst_sizes) - 1
    first_indices = np.repeat(last_indices + 1 - burst_sizes, burst_sizes)
    written_ms = sampled_ms[last_indices].repeat(burst_sizes) + 0.1 * (np.arange(240) - first_indices)
    path = write_csv(t=written_ms.round(decimals), x=100.5 + np.arange(240), y=540, clip="road")
    dataset = build_dataset(path, COLUMNS | {"stimulus": "clip"})
    np.testing.assert_allclose(dataset["road"].points().time_us, sampled_ms * 1000, atol=3000)
    row = dataset.recordings.iloc[0]
    assert (row.rate_hz, row.data_loss) == (pytest.approx(120, abs=0.5), 0)


@pytest.mark.parametrize("times_ms", [np.arange(600) // 120 * 1000, np.arange(600) / 120], ids=["rounded", "seconds"])
def test_rounded_or_mislabeled_times_are_not_bursts(times_ms):
    with pytest.raises(InputError, match="not a rate of 10 to 2,500 Hz"):
        read_recording(write_csv(t=times_ms, x=900, y=500), COLUMNS)


@pytest.mark.parametrize("chunk_bytes", [200, 1 << 20])
@pytest.mark.parametrize("message_column", [{"message": "Event"}, {}])
def test_short_message_rows_are_not_samples(monkeypatch, chunk_bytes, message_column):
    monkeypatch.setattr(chunked_reader, "_CHUNK_BYTES", chunk_bytes)
    rows = [f"{100 + index * 1000 / 60:.3f}\t\t{900 + index}\t500\t1" for index in range(120)]
    path = write_lines(["notes", "t\tEvent\tx\ty\tok", *rows[:30], "599.000\tPLAY road", *rows[30:], "2200\tSTOP"])
    recording = read_recording(path, {"time_ms": "t", "x_px": "x", "y_px": "y"} | message_column)
    assert (recording.samples["x"].tolist(), round(recording.rate_hz)) == (list(range(900, 1020)), 60)
    assert recording.messages == ([(599_000, "PLAY road"), (2_200_000, "STOP")] if message_column else [])
    assert not recording.notes


def test_rows_may_omit_an_unnamed_or_message_column():
    rows = [f"{8 * index},{900 + index},500" + ",go a" * (index == 3) for index in range(20)]
    recording = read_recording(write_lines(["#Study", "t,x,y,note,", *rows]), COLUMNS | {"message": "note"})
    assert (recording.samples["x"].tolist(), recording.messages) == (list(range(900, 920)), [(24_000, "go a")])


@pytest.mark.parametrize("corrupt_row", ["40,500,3.1,", "40,900,5,500,3.1,", "40,900", "40"])
def test_rows_with_shifted_cells_are_rejected(corrupt_row):
    rows = [corrupt_row if index == 5 else f"{8 * index},900,500,3.1," for index in range(20)]
    with pytest.raises(InputError, match=r"line 7: .* cells?, but the header has 5"):
        read_recording(write_lines(["t,x,y,pupil,note", *rows]), COLUMNS | {"message": "note"})


@pytest.mark.parametrize(
    ("format_time", "start"),
    [
        (str, "2024-03-04 10:00:05"),
        (lambda time: f"{time.isoformat()}+01:00", "2024-03-04 09:00:05"),
        (lambda time: time.strftime("%H:%M:%S,%f"), "1970-01-01 10:00:05"),
        (lambda time: f"{time.timestamp():.6f}", "2024-03-04 10:00:05"),
    ],
)
def test_sdk_dump_is_read_with_wall_clock_times(format_time, start):
    times = pd.date_range("2024-03-04 10:00:05", periods=200, freq="4ms")
    table = log_files.make_sdk_table().drop(columns=["device_time_stamp", "system_time_stamp"])
    path = write_table(Path("P01.csv"), table.assign(timestamp=list(map(format_time, times))), sep=",")
    onsets = write_lines(["log,stimulus,onset_datetime", f"P01,a,{start}.100"], "onsets.csv")
    recording, start_us = read_recording(path, onsets=onsets), pd.Timestamp(start).value // 1000
    np.testing.assert_array_equal(recording.samples["time_us"], start_us + np.arange(200) * 4000)
    np.testing.assert_allclose(recording.samples["x"] * 1920, log_files.make_gaze_trace()[1])
    assert recording.presentations[0].start_us == start_us + 100_000


def test_datetime_and_pair_columns_are_parsed():
    times = [f"2024-03-04T10:00:05.{index:02}" for index in range(20)]
    columns = {"time_datetime": "when", "xy_up_frac": "gaze"}
    samples = read_recording(write_csv(when=times, gaze="(0.5, 0.25)"), columns).samples
    assert set(np.diff(samples["time_us"])) == {10_000} and set(samples[["x", "y"]].tolist()) == {(0.5, 0.75)}
    with pytest.raises(InputError, match=r"line 5, column 'when': '04/03/2024 10:00' is not a date"):
        read_recording(write_csv(when=[*times[:3], "04/03/2024 10:00"], gaze="(0.5, 0.25)"), columns)


def test_inspect_counts_one_sample_per_frame():
    x = np.where(np.arange(60) // 10 == 2, np.nan, 900.5)
    path = write_table(Path("P01.csv"), pd.DataFrame({"frame": np.arange(1, 61), "x": x, "y": 500}), na_rep="NA")
    (summary,) = inspect_log(path, LogOptions({"frame": "frame", "x_px": "x", "y_px": "y"}))
    assert (summary.samples, summary.valid_samples) == (60, 50) and "--column stimulus" in summary.needs[0]


@pytest.mark.parametrize(("first_frame", "samples_per_frame"), [(0, 1), (1, 3)])
def test_frame_numbers_map_to_frames_at_any_rate(first_frame, samples_per_frame):
    write_indexed_video(Path("clips/slow.mp4"), 20, fps=10)
    write_indexed_video(Path("clips/fast.mp4"), 20, fps=Fraction(60000, 1001))
    encode_indexed_video(Path("clips/uneven.mp4"), "libx264", [*range(10), *range(10, 40, 3)])
    frames = np.tile(np.arange(20).repeat(samples_per_frame), 3)
    names = np.repeat(["slow", "fast", "uneven"], 20 * samples_per_frame)
    path = write_csv(frame=frames + first_frame, x=960 + frames, y=540, clip=names)
    dataset = build_dataset(path, FRAME_COLUMNS, clips="clips")
    assert len(dataset) == 3 and set(dataset.frames.num_samples) == {samples_per_frame}
    for clip in dataset:
        assert np.rint(clip.points().x * 1920 - 960).tolist() == clip.points().frame.tolist()
    assert set(dataset.recordings.data_loss) == {0}


def test_onsets_table_names_playlist_of_frame_indexed_log():
    write_lines(["playlist,clip_id,start_frame,num_frames,fps", "list,a,0,20,50", "list,b,20,30,50"], "playlists.csv")
    write_lines(["log,stimulus,onset_s", "log,list,0"], "onsets.csv")
    path, columns = write_csv(frame=np.arange(5, 51), x=900, y=500), {"frame_from_1": "frame", "x_px": "x", "y_px": "y"}
    dataset = build_dataset(path, columns, playlists="playlists.csv", onsets="onsets.csv")
    assert dataset.frames.num_samples.tolist() == [0] * 4 + [1] * 46
    write_lines(["log,stimulus,onset_s,duration_s", "log,list,0,1"], "onsets.csv")
    with pytest.raises(InputError, match="no onset or end"):
        read_recording(path, columns, onsets="onsets.csv")


@pytest.mark.parametrize(
    ("frames", "message"),
    [([5, 6, 5, 6], "frame_from_0"), ([1, 2, 3, 4], "continue from 'a' into 'b'"), ([1, 1.5, 1, 2], "got 1.5")],
)
def test_ambiguous_frame_numbers_are_rejected(frames, message):
    with pytest.raises(InputError, match=message):
        list(read_log(write_csv(frame=frames, x=900, y=500, clip=list("aabb")), LogOptions(FRAME_COLUMNS)))


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".BZ2", bz2.compress)])
def test_compressed_logs_equal_plain_logs(monkeypatch, suffix, compress):
    monkeypatch.setattr(chunked_reader, "_CHUNK_BYTES", 5000)
    texts = {
        "P01.asc": log_files.make_eyelink_text(),
        "P02.tsv": log_files.make_pro_lab_table().to_csv(sep="\t", index=False),
    }
    Path("logs").mkdir()
    for name, text in texts.items():
        Path(name).write_bytes(text.encode())
        Path("logs", name + suffix).write_bytes(compress(text.encode()))
        assert inspect_log(Path("logs", name + suffix))[0].samples == 200
        assert read_recording(Path("logs", name + suffix)).samples.tobytes() == read_recording(name).samples.tobytes()
    write_lines(["log,stimulus,onset_ms", "P01,b,1000"], "onsets.csv")
    dataset = build_dataset("logs", None, onsets="onsets.csv", keep_names=True)
    assert dataset.recordings[["clip_id", "subject"]].to_numpy().tolist() == [["a", "P01"], ["b", "P01"]]


@pytest.mark.parametrize("corrupt", [lambda data: data[:-20], gzip.decompress], ids=["truncated", "not compressed"])
def test_corrupt_gzip_is_rejected(corrupt):
    Path("log.tsv.gz").write_bytes(corrupt(gzip.compress(log_files.make_pro_lab_table(2000).to_csv(sep="\t").encode())))
    with pytest.raises(InputError, match=r"log\.tsv\.gz cannot be decompressed"):
        read_recording("log.tsv.gz")


def test_windows_1252_matters_only_in_names():
    table = log_files.make_studio3_table().assign(PupilLeft="M\xe4r 15")
    expected = inspect_log(write_table(Path("log.txt"), table))
    assert inspect_log(write_table(Path("log.txt"), table, encoding="cp1252")) == expected
    with pytest.raises(InputError, match=r"the name 'M.ller' is not UTF-8"):
        inspect_log(write_table(Path("log.txt"), table.assign(ParticipantName="M\xfcller"), encoding="cp1252"))
    (summary,) = inspect_log(write_table(Path("log.txt"), table.replace("a.mp4", "Stra\xdfe.mp4"), encoding="cp1252"))
    assert "not UTF-8" in summary.presentations[0].unusable


def test_windows_1252_micro_sign_in_pro_lab_header_is_recognized():
    table = log_files.make_pro_lab_table().rename(columns={"Recording timestamp": "Recording timestamp [\xb5s]"})
    recording = read_recording(
        write_table(Path("log.tsv"), table.assign(**{"Computer timestamp": 0}), encoding="cp1252")
    )
    assert recording.samples["time_us"][0] == 1_000_000


def test_hdf5_and_metrics_exports_are_reported_as_unsupported():
    write_table(Path("logs/data.tsv"), log_files.make_pro_lab_table())
    Path("logs/P02.hdf5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    metrics = {"Recording": ["R1"], "Participant": "P01", "TOI": "a", "Interval": 1, "Duration_of_interval": 800}
    write_table(Path("logs/metrics.tsv"), pd.DataFrame(metrics))
    summary = str(build_maps("logs", "out", maps=False))
    for name, description in (("P02.hdf5", "an HDF5 file"), ("metrics.tsv", "a Tobii Pro Lab metrics export")):
        with pytest.raises(NoHeaderError, match=f"{name} is {description}") as exception_info:
            read_recording(Path("logs", name))
        assert str(pickle.loads(pickle.dumps(exception_info.value))) == str(exception_info.value)
        assert any(description in line and name in line for line in summary.splitlines())


def test_conflicting_screen_is_rejected_where_it_affects_the_result():
    table = log_files.make_pro_lab_table()
    assert read_recording(write_table(Path("log.tsv"), table), screen=(1440, 2560)).screen == SCREEN
    path = write_table(Path("log.tsv"), table.drop(columns=table.filter(like="Media").columns))
    assert read_recording(path, screen=SCREEN).screen == SCREEN
    with pytest.raises(InputError, match=r"--screen is 2560x1440, but log\.tsv states a screen of 1920x1080"):
        read_recording(path, screen=(1440, 2560))


def parse_with_both_readers(text):
    """Return the results of the column parser and the row parser: a float, None for a blank, or "error"."""
    results = []
    header = TableHeader(Path("table.csv"), "\t", 1, ["value"])
    # A batch of a few rows would use the row parser.
    batch = ColumnBatch(header, {"value": 0}, {0: pa.array([text] * 100)}, lambda row: row)
    for parse in (
        lambda: batch.parse_numbers("value", 0)[0],
        lambda: TableRow(header.path, 2, {"value": text}).parse_number("value"),
    ):
        try:
            value = parse()
            results.append(None if value is None or np.isnan(value) else float(value))
        except InputError:
            results.append("error")
    return results


@pytest.mark.parametrize(
    ("text", "expected"),
    [("NAN", None), ("none", None), ("-nan(ind)", None), ("1e-100", 1e-100), ("1,5E+0002", 150), ("1e101", "error")],
)
def test_cell_and_column_parsing_return_expected_value(text, expected):
    assert parse_with_both_readers(text) == [expected, expected]


@given(st.lists(st.sampled_from([*"019.,-+eE _\u0663", "nan", "NA", "inf", "0x", "(1)", "999", "Null"]), max_size=5))
def test_cell_and_column_parsing_agree(parts):
    column_result, row_result = parse_with_both_readers("".join(parts))
    assert column_result == row_result
