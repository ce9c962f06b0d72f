"""Build options and report values in visual degrees."""

import json
import math
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import drivegaze
from drivegaze import InputError, build_maps
from drivegaze.cli import app
from drivegaze.report import charts, write_report
from drivegaze.validation import validate
from helpers.studies import read_file_contents, write_log

GEOMETRY = "48x27cm@60cm"
PX_PER_DEGREE = 800 * math.tan(math.radians(1))
"""For a clip that is 640 px wide, so that the viewing distance is 800 px."""


def write_jitter_log(path, step_px, clip_id="a", **options):
    """Write a log whose gaze alternates between two points that are `step_px` screen pixels apart."""
    stimuli = [(clip_id, 0.2, lambda times_s: (960 + step_px * (np.arange(len(times_s)) % 2), 540))]
    return write_log(path, stimuli, subject=path.stem, **options)


@pytest.fixture
def dataset_path(tmp_path):
    """A dataset without a geometry, whose two subjects have precisions of 1 and 4 clip pixels."""
    logs = [write_jitter_log(tmp_path / f"P{step_px:02}.tsv", step_px) for step_px in (3, 12)]
    build_maps(logs, tmp_path / "dataset", labels="log", maps=False, workers=1)
    return tmp_path / "dataset"


def read_parameters(dataset_path):
    return json.loads((dataset_path / "dataset.json").read_text())["parameters"]


def test_dataset_without_geometry_has_no_new_keys(dataset_path):
    assert list(read_parameters(dataset_path)) == ["fps", "sigma_px", "radius_px", "playlists", "subject_names"]


def test_sigma_in_degrees_follows_the_geometry_until_pixels_replace_it(dataset_path):
    arguments = ["build-maps", "--out", str(dataset_path), "--geometry", GEOMETRY, "--sigma-deg", "1", "--no-maps"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    clip = drivegaze.open(dataset_path)["a"]
    np.testing.assert_array_equal(clip.maps([0]), clip.maps([0], sigma_px=round(PX_PER_DEGREE, 3)))
    assert not validate(dataset_path, workers=1).problems
    build_maps([], dataset_path, geometry="48x27cm@120cm")
    assert read_parameters(dataset_path)["sigma_px"] == pytest.approx(2 * PX_PER_DEGREE, 1e-4)
    assert not drivegaze.open(dataset_path)["a"].record.maps
    build_maps([], dataset_path, sigma_px=5, maps=False)
    assert read_parameters(dataset_path)["sigma_px"] == 5 and "sigma_deg" not in read_parameters(dataset_path)


def test_precision_limit_in_degrees_excludes_trials(dataset_path):
    build_maps([], dataset_path, geometry=GEOMETRY, max_precision_deg=3.9 / PX_PER_DEGREE)
    assert drivegaze.open(dataset_path).recordings.left_out.notna().tolist() == [False, True]
    assert set(drivegaze.compute_event_table(dataset_path).subject) == {"S001"}
    build_maps([], dataset_path, max_precision_deg=math.inf)
    assert drivegaze.open(dataset_path).recordings.left_out.isna().all()


def test_table_and_report_use_the_stored_geometry(dataset_path, tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "plot_histogram", lambda *_: "")
    build_maps([], dataset_path, geometry=GEOMETRY, sigma_deg=1.5, maps=False)
    expected_deg = pytest.approx([1 / PX_PER_DEGREE, 4 / PX_PER_DEGREE], 1e-3)
    assert drivegaze.compute_event_table(dataset_path).precision_deg.tolist() == expected_deg
    report = write_report(dataset_path, tmp_path / "report.html", workers=1)
    assert [quality.precision_deg for quality in report.subjects.values()] == expected_deg
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("Precision (°)") == 2 and "<td>0.286</td>" in page and "sigma of 1.50°" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma_deg": 1}, "--sigma-deg is in degrees"),
        ({"max_precision_deg": 1}, "--max-precision-deg is in degrees"),
        ({"geometry": "wide"}, "--geometry must be"),
        ({"geometry": GEOMETRY, "sigma_deg": 1, "sigma_px": 9}, "set the same value"),
        *(({"geometry": GEOMETRY, "sigma_deg": value}, "must be above 0") for value in (0, 90, math.nan)),
    ],
)
def test_invalid_options_leave_the_dataset_unchanged(dataset_path, options, message):
    contents = read_file_contents(dataset_path)
    with pytest.raises(InputError, match=message):
        build_maps([], dataset_path, **options)
    assert read_file_contents(dataset_path) == contents


def test_clip_of_another_scale_is_rejected(dataset_path, tmp_path):
    build_maps([], dataset_path, geometry=GEOMETRY, sigma_deg=1, maps=False)
    with pytest.raises(InputError, match=re.escape("14 px at 640x360, 27.9 px at 1280x720")):
        build_maps(write_jitter_log(tmp_path / "P20.tsv", 3, "b", media=(1280, 720)), dataset_path, maps=False)
