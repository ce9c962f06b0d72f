"""Tests of the BIDS reader on synthetic eye-tracking datasets."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import drivegaze
from drivegaze import InputError
from drivegaze.inspection import inspect_log

RUN = "sub-01_task-drive"
SIDECAR = {
    "Columns": ["timestamp", "x_coordinate", "y_coordinate", "pupil_size"],
    "SamplingFrequency": 500,
    "StartTime": 0,
    "PhysioType": "eyetrack",
    "timestamp": {"Units": "ms"},
}


def write_eye(directory, label="eye1", x=480, lost_indices=range(20), sample_count=200):
    directory.mkdir(parents=True, exist_ok=True)
    gaze = ["n/a\tn/a" if index in lost_indices else f"{x}\t270" for index in range(sample_count)]
    text = "".join(f"{1000 + 2 * index}\t{point}\t800\n" for index, point in enumerate(gaze))
    path = directory / f"{RUN}_recording-{label}_physio.tsv.gz"
    path.write_bytes(gzip.compress(text.encode()))
    return path


def write_sidecar(directory, **changes):
    (directory / f"{RUN}_recording-eye1_physio.json").write_text(json.dumps(SIDECAR | changes))


def test_recording_is_read_with_adjacent_sidecar(tmp_path):
    write_sidecar(tmp_path)
    (summary,) = inspect_log(write_eye(tmp_path))
    assert (summary.subject, summary.samples, summary.valid_samples, summary.rate_hz) == ("sub-01", 200, 180, 500)


def test_build_merges_eyes_and_uses_inherited_sidecars_and_events(tmp_path):
    root, directory = tmp_path / "bids", tmp_path / "bids/sub-01/beh"
    write_eye(directory, x=470, lost_indices=range(60))
    write_eye(directory, "eye2", x=490, lost_indices=(), sample_count=190)
    display = {"ScreenResolution": [1920, 1080], "ScreenOrigin": ["bottom", "left"]}
    files = {
        "dataset_description.json": "{}",
        "participants.tsv": "participant_id\nsub-01\n",
        "task-drive_physio.json": json.dumps(SIDECAR | {"StartTime": -0.1}),
        "task-other_physio.json": json.dumps({"StartTime": 9}),
        "task-drive_events.json": json.dumps({"StimulusPresentation": display}),
        f"sub-01/beh/{RUN}_events.tsv": "onset\tduration\tstim_file\n0\t0.3\troad.mp4\n0.1\t0\tn/a\n",
    }
    for name, text in files.items():
        (root / name).write_text(text)
    summary = drivegaze.build_maps(root, tmp_path / "out", maps=False)
    points = drivegaze.open(tmp_path / "out")["road"].points()
    assert (summary.log_count, set(points.y)) == (1, {0.75})
    assert np.rint(points.x * 1920).tolist() == [490] * 10 + [480] * 130 + [470] * 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (None, "no sidecar"),
        ({"SampleCoordinateSystem": "eye-in-head"}, "must be 'gaze-on-screen'"),
        ({"x_coordinate": {"Units": "deg"}}, "must be 'pixel', got 'deg'"),
        ({"timestamp": {"Units": "s"}}, "not a rate of 10 to 2,500 Hz in seconds"),
        ({"timestamp": "ms"}, "wrong type"),
        ({"Columns": SIDECAR["Columns"][:3]}, "has 4 cells"),
        ({"Columns": ["cardiac"], "PhysioType": "generic"}, "without gaze columns"),
    ],
)
def test_unusable_sidecar_is_rejected(tmp_path, changes, message):
    if changes is not None:
        write_sidecar(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        inspect_log(write_eye(tmp_path))


def test_specification_example_is_read(tmp_path):
    text = (Path(__file__).parents[2] / "data_specs/bids-physio.md").read_text(encoding="utf-8")
    (tmp_path / f"{RUN}_physio.json").write_text(text.split("```json\n")[1].split("```")[0])
    assert inspect_log(write_eye(tmp_path))[0].valid_samples == 180
