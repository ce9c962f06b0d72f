"""Tests of the Tobii Pro Lab reader on synthetic, corrupt and real exports."""

import contextlib
import re
from dataclasses import replace
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import drivegaze
from drivegaze import InputError
from drivegaze.logs import read_log
from drivegaze.tables import chunked_reader
from helpers.studies import make_fixed_gaze, make_prolab_table, make_random_gaze, write_table

STIMULI = [("a", 1.0, make_random_gaze(0)), ("b", 0.8, make_random_gaze(1))]
TIME_COLUMN = "Recording timestamp"


def read_contents(path):
    return [
        (
            recording.subject,
            recording.samples.tobytes(),
            [replace(presentation, end_known=True) for presentation in recording.presentations],
            recording.screen,
        )
        for recording in read_log(path)
    ]


@pytest.fixture(scope="module")
def reference_log(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("logs") / "reference.tsv", make_prolab_table(STIMULI))


def add_header_units(table):
    table = table.assign(**{TIME_COLUMN: table[TIME_COLUMN] // 1000})
    table["Gaze point X [DACS mm]"] = table["Gaze point X"] * 0.27
    names = {
        TIME_COLUMN: f"{TIME_COLUMN} [ms]",
        "Gaze point X": "Gaze point X [DACS px]",
        "Gaze point Y": "Gaze point Y [DACS px]",
    }
    return table.rename(columns=names).rename(columns=lambda name: name.replace("(DACSpx)", "[DACS px]"))


def add_mouse_rows(table):
    mouse = table[table.Sensor.notna()][::7].assign(Sensor="Mouse", **{"Gaze point X": pd.NA, "Gaze point Y": pd.NA})
    return pd.concat([table, mouse]).sort_index(kind="stable")


def split_gaze_by_eye(table):
    for axis in "XY":
        gaze = table.pop(f"Gaze point {axis}")
        table[f"Gaze point left {axis}"], table[f"Gaze point right {axis}"] = gaze - 3, gaze + 3
    return table


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (add_header_units, {"decimal": ","}),
        (lambda table: table.assign(**{TIME_COLUMN: table[TIME_COLUMN] // 1000}), {}),
        (lambda table: table.rename(columns={TIME_COLUMN: f"{TIME_COLUMN} [\u03bcs]"}), {"encoding": "utf-8-sig"}),
        (lambda table: table.rename(columns={TIME_COLUMN: f"{TIME_COLUMN} [\u00b5s]"}), {"lineterminator": "\r\n"}),
        (lambda table: table.astype({"Gaze point X": float}), {"sep": ";", "decimal": ","}),
        (lambda table: table.rename(columns=str.upper), {"sep": ",", "quoting": 1}),
        (lambda table: table.rename(columns=lambda name: re.sub(r"\W", ".", name)), {"na_rep": "NA"}),
        (lambda table: table.rename(columns=lambda name: name.replace("DACS", "RCS")).drop(columns="Sensor"), {}),
        (lambda table: table[table.columns[::-1]], {"index": True}),
        (lambda table: table.fillna({"Gaze point X": 0, "Gaze point Y": 0}), {}),
        (lambda table: table[table.Event.isna()].drop(columns=["Event", "Event value"]), {}),
        (add_mouse_rows, {}),
        (split_gaze_by_eye, {}),
    ],
)
def test_export_styles_are_read_identically(tmp_path, reference_log, transform, options):
    assert read_contents(
        write_table(tmp_path / "log.tsv", transform(make_prolab_table(STIMULI)), **options)
    ) == read_contents(reference_log)


def test_titles_and_empty_rows_are_ignored(tmp_path, reference_log):
    lines = reference_log.read_text().splitlines()
    empty_row = "\t" * lines[0].count("\t")
    (tmp_path / "log.tsv").write_text(
        "\n".join(["My study", "", *lines[:50], empty_row, "", "\t", *lines[50:], empty_row])
    )
    assert read_contents(tmp_path / "log.tsv") == read_contents(reference_log)


def test_reference_log_matches_written_data(reference_log):
    (recording,) = read_log(reference_log)
    intervals = [
        attrgetter("stimulus", "start_us", "end_us", "media")(presentation) for presentation in recording.presentations
    ]
    assert intervals == [("a", 1_000_000, 2_000_000, "a.mp4"), ("b", 2_000_000, 2_800_000, "b.mp4")]
    np.testing.assert_array_equal(
        recording.samples["x"][:250], np.rint(make_random_gaze(0)(np.arange(250) * 4000 / 1e6)[0])
    )
    assert (recording.rate_hz, recording.screen) == (250, (1080, 1920))


@pytest.mark.parametrize("chunk_bytes", [4096, 1 << 20])
@pytest.mark.parametrize("has_recording_name", [True, False])
def test_concatenated_exports_are_split_into_recordings(tmp_path, monkeypatch, chunk_bytes, has_recording_name):
    monkeypatch.setattr(chunked_reader, "_CHUNK_BYTES", chunk_bytes)
    parts = [
        make_prolab_table(
            [(f"s{index}", 1.5, make_random_gaze(index))], subject=f"P{index // 2}", recording=f"R{index}"
        )
        for index in range(3)
    ]
    parts = [part if has_recording_name else part.drop(columns="Recording name") for part in parts]
    paths = [write_table(tmp_path / f"{index}.tsv", part) for index, part in enumerate(parts)]
    (tmp_path / "all.tsv").write_text("".join(path.read_text() for path in paths))
    assert read_contents(tmp_path / "all.tsv") == [contents for path in paths for contents in read_contents(path)]


def test_concatenated_exports_with_different_columns_are_rejected(tmp_path, reference_log):
    swapped = reference_log.read_text().replace("Gaze point X\tGaze point Y", "Gaze point Y\tGaze point X")
    (tmp_path / "log.tsv").write_text(reference_log.read_text() + swapped)
    with pytest.raises(InputError, match="second header"):
        list(read_log(tmp_path / "log.tsv"))


def test_truncated_export_keeps_presentations_with_start(tmp_path):
    text = write_table(tmp_path / "log.tsv", make_prolab_table(STIMULI)[100:-50]).read_text()
    (tmp_path / "log.tsv").write_text(text[:-40])
    (recording,) = read_log(tmp_path / "log.tsv")
    without_start, without_end = recording.presentations
    assert "start is not in the log" in without_start.unusable
    assert (without_end.unusable, without_end.start_us, without_end.end_us) == (None, 2_000_000, 2_600_000)
    assert "truncated" in recording.notes[0]


def test_media_coordinates_distinguish_off_stimulus_from_lost_gaze(tmp_path):
    table = make_prolab_table([("a", 1, lambda t: (np.where(t < 0.2, np.nan, np.where(t < 0.5, 10, 960)), 540))])
    on_media = table["Gaze point X"] == 960
    table["Gaze point X (MCSnorm)"], table["Gaze point Y (MCSnorm)"] = (
        on_media.map({True: 0.25}),
        on_media.map({True: 0.5}),
    )
    table = table.drop(columns=["Gaze point X", "Gaze point Y", "Presented Media position X (DACSpx)"])
    drivegaze.build_maps(write_table(tmp_path / "log.tsv", table, decimal=","), tmp_path / "out", maps=False)
    dataset = drivegaze.open(tmp_path / "out")
    assert dataset.recordings[["num_valid", "num_off_picture", "num_used"]].to_numpy().tolist() == [[200, 75, 125]]
    assert set(dataset["a"].points().x) == {0.25}


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda table: table, {"encoding": "utf-16"}, "not UTF-8"),
        (lambda table: table.drop(columns=TIME_COLUMN), {}, "Recording timestamp"),
        (lambda table: table.drop(columns="Gaze point X"), {}, "no gaze"),
        (lambda table: table[:0], {}, "no eye-tracker samples"),
        (lambda table: table.assign(**{"Gaze point X": "1,266"}), {}, "thousands"),
        (lambda table: table.assign(**{TIME_COLUMN: table[TIME_COLUMN].map("{:,}".format)}), {}, "thousands"),
        (lambda table: table.assign(**{"Gaze point Y": "high"}), {}, "'Gaze point Y': 'high'"),
        (
            lambda table: table.assign(**{TIME_COLUMN: table[TIME_COLUMN] / 1e6}),
            {},
            "not a rate of 10 to 2,500 Hz|thousands",
        ),
        (lambda table: table.assign(**{TIME_COLUMN: table[TIME_COLUMN].round(-5)}), {}, "not a rate of 10 to 2,500 Hz"),
        (lambda table: table.rename(columns={TIME_COLUMN: f"{TIME_COLUMN} [ms]"}), {}, "not a rate of 10 to 2,500 Hz"),
        (lambda table: table[::-1], {}, "not a rate of 10 to 2,500 Hz"),
    ],
)
def test_invalid_export_error_states_cause(tmp_path, transform, options, message):
    path = write_table(
        tmp_path / "bad.tsv", transform(make_prolab_table([("a", 1, make_fixed_gaze(900, 500))])), **options
    )
    with pytest.raises(InputError, match=rf"bad\.tsv.*({message})"):
        list(read_log(path))


@given(st.integers(0, 2**32))
def test_corrupt_log_builds_or_raises_input_error(tmp_path_factory, reference_log, seed):
    rng, data = np.random.default_rng(seed), bytearray(reference_log.read_bytes())
    for _ in range(rng.integers(1, 6)):
        offset = int(rng.integers(len(data)) if seed % 2 else rng.integers(700))
        data[offset : offset + int(rng.integers(3))] = rng.choice(
            [b"", b"\t", b"\n", b'"', b"\xff", b"-", b"e9", b"99"]
        )
    directory = tmp_path_factory.mktemp("corrupt")
    (directory / "log.tsv").write_bytes(data[: rng.integers(len(data))] if seed % 3 == 0 else data)
    with contextlib.suppress(InputError):
        summary = drivegaze.build_maps(directory / "log.tsv", directory / "out", maps=False)
        assert drivegaze.open(directory / "out").frames.num_samples.sum() == summary.sample_counts["used"]


@pytest.mark.parametrize(
    "name", sorted(["prolab_units_ms_comma_300hz.tsv", "prolab_units_ms_comma_right_eye_only.tsv"])
)
def test_real_millisecond_exports_match_reference_statistics(samples, name):
    section = (samples / "eye/SOURCES.md").read_text().split(f"## {name}")[1]
    count, valid, x, y = map(int, re.search(r"(\d+) samples;.*valid (\d+) =.*gaze \((\d+), (\d+)\)", section).groups())
    (recording,) = read_log(samples / "eye" / name)
    tracked = recording.samples[~np.isnan(recording.samples["x"])]
    assert (len(recording.samples), len(tracked), tracked[0]["x"], tracked[0]["y"]) == (count, valid, x, y)
    assert recording.rate_hz == pytest.approx(300, abs=0.2)


@pytest.mark.parametrize("name", ["prolab_video_us_dot_a.tsv", "prolab_video_us_dot_lossy_b.tsv"])
def test_real_video_exports_build_with_reference_counts(samples, tmp_path, name):
    section = (samples / "eye/SOURCES.md").read_text().split(f"## {name}")[1].split("\n## ")[0]
    expected_rows = re.findall(r"^    - (\S+), (\d+), (\d+), (\d+), (\d+)$", section, re.MULTILINE)
    total = int(re.search(r"(\d+) samples;", section)[1])
    on_media, outside = map(int, re.search(r"(\d+) gaze samples while media is shown, (\d+) outside", section).groups())

    summary = drivegaze.build_maps(samples / "eye" / name, tmp_path / "out", maps=False)

    rows = drivegaze.open(tmp_path / "out").recordings.sort_values("onset_us")
    actual_rows = zip(
        rows.clip_id, rows.onset_us, rows.onset_us + rows.duration_us, rows.num_samples, rows.num_valid, strict=True
    )
    assert len(expected_rows) == 20
    assert [tuple(map(str, row)) for row in actual_rows] == expected_rows
    assert (summary.sample_counts.total(), rows.num_used.sum(), rows.num_off_picture.sum()) == (
        total,
        on_media - outside,
        outside,
    )


def test_real_gaze_matches_pro_lab_media_coordinates(samples, tmp_path):
    path = samples / "eye/prolab_units_ms_comma_right_eye_only.tsv"
    drivegaze.build_maps(path, tmp_path / "out", maps=False)
    expected = pd.read_csv(path, sep="\t", decimal=",", usecols=["Gaze point X [MCS norm]", "Gaze point Y [MCS norm]"])
    (clip,) = drivegaze.open(tmp_path / "out")
    np.testing.assert_allclose(clip.points()[["x", "y"]], expected.dropna(), atol=1.1 / 865)  # one pixel


def test_quoted_line_breaks_are_not_split_across_parser_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("drivegaze.tables.chunked_reader._PARSER_BLOCK_BYTES", 2000)
    table = make_prolab_table([("a", 1, lambda t: (np.arange(len(t)), 5))]).assign(Remark="one\ntwo\nthree")
    (recording,) = read_log(write_table(tmp_path / "log.tsv", table))
    assert recording.samples["x"].tolist() == list(range(250))
