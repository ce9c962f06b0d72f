"""The table of fixations and saccades, on synthetic gaze."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import drivegaze
from drivegaze import InputError, compute_event_table, write_event_table
from drivegaze.aoi import compute_aoi_table
from drivegaze.cli import app
from drivegaze.dataset.scanpaths import compute_fixations
from drivegaze.event_table import EVENTS
from drivegaze.tables.batch_writer import write_batches
from helpers.dataset_fixtures import write_precomputed_dataset
from helpers.studies import make_prolab_table, write_table

SCREEN_SIZE = (1920, 1080)
GEOMETRY, DISTANCE_PX = "48x27cm@60cm", 2400


def build_labeled_dataset(directory, x, labels, rate_hz=250, clip_ids=("a",), subjects=("P01",), **options):
    """Build a dataset in which each trial has the screen positions `x` and `labels`, a letter (F or S) per sample."""
    stimuli = [(clip_id, len(x) / rate_hz, lambda _: (x, 540)) for clip_id in clip_ids]
    for subject in subjects:
        table = make_prolab_table(stimuli, subject=subject, rate_hz=rate_hz, media=SCREEN_SIZE)
        names = [{"F": "Fixation", "S": "Saccade", "U": "Unclassified"}[label] for label in labels]
        table.loc[table.Sensor == "Eye Tracker", "Eye movement type"] = names * len(clip_ids)
        write_table(directory / f"logs/{subject}.tsv", table)
    drivegaze.build_maps(directory / "logs", directory / "dataset", labels="log", maps=False, workers=1, **options)
    return drivegaze.open(directory / "dataset")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Two clips and two subjects, each trial with a fixation, a saccade of 400 px and a fixation."""
    directory = tmp_path_factory.mktemp("events")
    (directory / "annotations.csv").write_text("clip_id,split\n=a,train\nb,test\n")
    x, labels = [960, 962] * 10 + [1000, 1160, 1320] + [1362] * 25, "F" * 20 + "SSS" + "F" * 25
    options = {"clip_ids": ("=a", "b"), "subjects": ("P01", "P02"), "annotations": directory / "annotations.csv"}
    return build_labeled_dataset(directory, x, labels, **options)


def test_measures_match_values_computed_by_hand(dataset):
    events = compute_event_table(dataset, geometry=GEOMETRY, split="test", subjects=["P02"])
    assert set(events.clip_id) == {"b"} and set(events.subject) == {"S002"}
    assert events.event.tolist() == ["fixation", "saccade", "fixation"]
    assert events.start_us.tolist() == [0, 80_000, 92_000] and events.duration_us.tolist() == [80_000, 12_000, 100_000]
    assert events.truncated.tolist() == [True, False, True]
    np.testing.assert_allclose(events.x * 1920, [961, 1160, 1362], atol=1e-3)
    np.testing.assert_allclose(events.amplitude_px, [2, 320, 0], atol=1e-3)
    np.testing.assert_allclose(events.displacement_px, [2, 400, 0], atol=1e-3)
    np.testing.assert_allclose(events.precision_px, [2, np.nan, 0], atol=1e-3)
    assert events.peak_velocity_px_s[1] == pytest.approx(320 / 0.008)
    expected_deg = math.degrees(math.atan(360 / DISTANCE_PX) - math.atan(40 / DISTANCE_PX))
    assert events.amplitude_deg[1] == pytest.approx(expected_deg, 1e-5)
    assert events.peak_velocity_deg_s[1] == pytest.approx(expected_deg / 0.008, 1e-5)
    assert events.precision_deg[0] == pytest.approx(math.degrees(2 / DISTANCE_PX), 1e-3)


def test_degrees_are_empty_without_geometry(dataset):
    events = compute_event_table(dataset.path, event="saccade")
    assert len(events) == 4 and events.filter(like="_deg").isna().all(axis=None) and events.amplitude_px.notna().all()


@pytest.mark.parametrize("seed", range(3))
def test_events_match_scanpaths_and_a_pandas_groupby(tmp_path, seed):
    rng = np.random.default_rng(seed)
    labels = "".join(rng.choice(list("FFSU"), 60).repeat(rng.integers(1, 9, 60)))
    x = rng.integers(1920, size=len(labels)).astype(float)
    x[rng.random(len(x)) < 0.05], x[50:75] = np.nan, np.nan
    dataset = build_labeled_dataset(tmp_path, x, labels, subjects=("P01", "P02"))
    events = compute_event_table(dataset)
    scanpaths = pd.concat(dataset["a"].scanpaths().values(), ignore_index=True)
    fixations = events[events.event == "fixation"].reset_index()[scanpaths.columns]
    pd.testing.assert_frame_equal(fixations, scanpaths, check_dtype=False)

    points = dataset["a"].points().sort_values(["presentation", "time_us"])
    is_first = (points.event != points.event.shift()) | ~points.time_us.diff().between(0, 75_000)
    groups = points[points.event != "other"].groupby(is_first.cumsum())
    assert events.duration_us.tolist() == (groups.time_us.max() - groups.time_us.min() + 4000).tolist()
    np.testing.assert_allclose(events.amplitude_px, (groups.x.max() - groups.x.min()) * 1920, atol=1e-3)


def test_no_measure_spans_a_blink(tmp_path):
    x = [100] * 10 + [np.nan] * 30 + [1500] + [np.nan] * 30 + [900] * 10
    events = compute_event_table(build_labeled_dataset(tmp_path, x, "F" * 40 + "S" + "F" * 40))
    np.testing.assert_array_equal(events.peak_velocity_px_s, [0, np.nan, 0])
    assert not events.displacement_px.any() and events.truncated.all()


def test_timestamps_in_milliseconds_do_not_raise_peak_velocity(tmp_path):
    table = make_prolab_table([("a", 1, lambda times_s: (100 + 1500 * times_s, 540))], rate_hz=300, media=SCREEN_SIZE)
    table["Recording timestamp"] = (table["Recording timestamp"] / 1000).round().astype(int)
    drivegaze.build_maps(write_table(tmp_path / "log.tsv", table), tmp_path / "out", labels="log", maps=False)
    assert compute_event_table(tmp_path / "out").peak_velocity_px_s.tolist() == pytest.approx([1500], 0.005)


def test_gap_of_an_import_ends_a_fixation():
    constants = {"subject": "A", "presentation": 0, "frame": 0, "x": 0.5, "y": 0.5, "event": "fixation"}
    gaze = pa.table({name: [value] * 5 for name, value in constants.items()} | {"time_us": [0, 10, 30, 40, 50]})
    assert compute_fixations(gaze, gap_times_us=[20])["num_samples"].to_pylist() == [2, 3]
    assert len(compute_fixations(gaze.slice(0, 0))) == 0


@pytest.mark.parametrize("name", ["events.csv", "events.PARQUET"])
def test_command_writes_the_same_table_and_replaces_it(dataset, tmp_path, name):
    path = tmp_path / name
    assert write_event_table(dataset, path, event="saccade") == 4
    result = CliRunner().invoke(app, ["events", str(dataset.path), "--out", str(path), "--geometry", GEOMETRY])
    assert result.exit_code == 0 and "Wrote 12 events" in result.output
    expected = compute_event_table(dataset, geometry=GEOMETRY)
    if path.suffix == ".csv":
        expected["clip_id"] = expected.clip_id.replace("=a", "'=a")
    actual = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


def test_batches_are_written_in_bounded_row_groups(tmp_path):
    batches = [pa.record_batch({"index": np.arange(start, start + 30_000)}) for start in range(0, 120_000, 30_000)]
    path = tmp_path / "a.parquet"
    assert write_batches(path, batches[0].schema, batches) == 120_000
    assert pq.read_metadata(path).num_row_groups == 2
    np.testing.assert_array_equal(pq.read_table(path)["index"], np.arange(120_000))


@pytest.mark.parametrize(("name", "content"), [("a.csv", b"clip_id\na\n"), ("a.csv", b"\xff\n"), ("a.parquet", b"")])
def test_other_files_are_not_replaced(dataset, tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="is not earlier output"):
        write_event_table(dataset, path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.xlsx", {}, "ends in .csv or .parquet"),
        ("a.csv", {"event": "blink"}, "--event must be"),
        ("a.csv", {"geometry": "60"}, "--geometry must be"),
        ("a.csv", {"subjects": ["S009"]}, "has no subject S009"),
        ("a.csv", {"split": "val"}, "no clips in the split"),
    ],
)
def test_invalid_arguments_are_rejected(dataset, tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        write_event_table(dataset, tmp_path / "out" / name, **options)
    assert not (tmp_path / "out").exists()


def test_dataset_of_maps_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cannot be recovered from maps"):
        compute_event_table(write_precomputed_dataset(tmp_path))


def test_missing_labels_give_a_warning_and_an_empty_table(tmp_path, capsys):
    dataset = build_labeled_dataset(tmp_path, [500] * 20, "U" * 20)
    assert write_event_table(dataset, tmp_path / "a.csv", event="saccade") == 0
    assert "No selected sample is labeled 'saccade'" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "a.csv").columns.tolist() == EVENTS.names


def test_columns_are_documented():
    text = (Path(__file__).parents[2] / "data_specs/events.md").read_text(encoding="utf-8")
    first_cells = "".join(re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE))
    assert sorted(re.findall("`(.*?)`", first_cells)) == sorted(EVENTS.names)


def test_aoi_fixation_count_matches_for_a_box_that_covers_the_frame(tmp_path):
    rng = np.random.default_rng(0)
    labels = "".join(rng.choice(list("FFSU"), 60).repeat(rng.integers(1, 9, 60)))
    x = np.where(np.arange(len(labels)) % 80 < 55, 500, np.nan)
    dataset = build_labeled_dataset(tmp_path, x, labels, subjects=("P01", "P02"))
    rows = "".join(f"a,{frame},1,car,0,0,1,1\n" for frame in range(dataset["a"].num_frames))
    (tmp_path / "boxes.csv").write_text(f"clip_id,frame,object,kind,x0,y0,x1,y1\n{rows}")
    expected = compute_event_table(dataset, event="fixation").groupby("subject").size()
    table = compute_aoi_table(dataset, boxes=tmp_path / "boxes.csv", workers=1)
    assert table.fixation_count.tolist() == expected.tolist() and expected.min() > 5
