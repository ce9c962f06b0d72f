"""Fixation durations, compared with the sampling period and with those that Tobii Pro Lab exports."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import drivegaze
from drivegaze.dataset.scanpaths import compute_fixations


def make_gaze(events, rate_hz):
    times_us = np.rint(np.arange(len(events)) * 1e6 / rate_hz).astype(np.int64)
    constants = {"subject": "S001", "presentation": 0, "frame": 0, "x": 0.5, "y": 0.5}
    return pa.table(
        {name: [value] * len(events) for name, value in constants.items()} | {"time_us": times_us, "event": events}
    )


@pytest.mark.parametrize("rate_hz", [10, 120, 250])
def test_duration_is_sample_count_times_period(rate_hz):
    durations_us = compute_fixations(make_gaze(["fixation"] * 32 + ["saccade", "fixation"], rate_hz))["duration_us"]
    assert durations_us.to_pylist() == pytest.approx([32e6 / rate_hz, 1e6 / rate_hz], abs=1)


def test_single_sample_duration_uses_the_recording_rate():
    assert compute_fixations(make_gaze(["fixation"], 250), {0: 250.0})["duration_us"].to_pylist() == [4000]


@pytest.mark.parametrize("name", ["prolab_video_us_dot_a.tsv", "prolab_units_ms_comma_right_eye_only.tsv"])
def test_durations_match_pro_lab(samples, tmp_path, name):
    table = pd.read_csv(samples / "eye" / name, sep="\t", low_memory=False)
    table = table[(table.Sensor == "Eye Tracker") & (table["Eye movement type"] == "Fixation")]
    timestamps = table.filter(like="Recording timestamp").iloc[:, 0]
    times_us = timestamps * (1000 if "[ms]" in timestamps.name else 1)
    table = table.assign(time_us=times_us, duration_ms=table.filter(like="event duration").iloc[:, 0])
    expected = table.groupby("Eye movement type index").agg(
        start_us=("time_us", "min"), num_samples=("time_us", "size"), duration_ms=("duration_ms", "first")
    )
    drivegaze.build_maps(samples / "eye" / name, tmp_path / "out", labels="log", maps=False)
    dataset = drivegaze.open(tmp_path / "out")
    actual = pd.concat(scanpath for clip in dataset for scanpath in clip.scanpaths().values())
    actual["start_us"] += actual.presentation.map(dataset.recordings.set_index("presentation").onset_us)
    # A fixation that crosses a clip's start, end or frame border is truncated, and so has no match.
    matched = actual.merge(expected, on=["start_us", "num_samples"])
    assert len(matched) >= 2
    np.testing.assert_allclose(matched.duration_us / 1000, matched.duration_ms, atol=1)
