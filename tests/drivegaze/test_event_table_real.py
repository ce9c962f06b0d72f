"""The table of fixations and saccades on real recordings, compared with Tobii Pro Lab and with pymovements.

Run with `-s` to print the agreement.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat

import drivegaze

PRO_LAB_FIXATION_COUNTS = {
    "prolab_video_us_dot_a.tsv": 42,
    "prolab_video_us_dot_lossy_b.tsv": 83,
    "prolab_units_ms_comma_300hz.tsv": 40,
    "prolab_units_ms_comma_right_eye_only.tsv": 32,
}
LUND_SACCADE = 2
LUND_SCREEN_PX, LUND_DISTANCE_CM = (1024, 768), 67
LUND_SCREEN_CM = (38, 28.5)
"""The files state a height of 30 cm, but `ViewingGeometry` assumes square pixels, so both sides use this height."""


def build_event_table(log_path, directory, onset_columns=None, **options):
    """Return the events of a log's own labels. With `onset_columns`, the complete recording is a single trial."""
    onsets_path = None
    if onset_columns is not None:
        row = {"log": log_path.name, "stimulus": "recording", "onset_s": 0, "clock": "first sample"} | onset_columns
        pd.DataFrame([row]).to_csv(onsets_path := directory / "onsets.csv", index=False)
    drivegaze.build_maps(log_path, directory / "out", onsets=onsets_path, labels="log", maps=False, workers=1)
    dataset = drivegaze.open(directory / "out")
    return drivegaze.compute_event_table(dataset, **options), dataset.recordings


def read_pro_lab_fixation_samples(path):
    """Return the samples that Pro Lab labeled as fixations, with its own index and duration of each fixation."""
    table = pd.read_csv(path, sep="\t", dtype=str)
    table = table[(table.Sensor == "Eye Tracker") & (table["Eye movement type"] == "Fixation")]
    timestamps = table.filter(like="Recording timestamp").iloc[:, 0]
    return pd.DataFrame(
        {
            "fixation_id": table["Eye movement type index"].astype(int),
            "time_us": timestamps.astype(int) * (1000 if "[ms]" in timestamps.name else 1),
            "duration_ms": table.filter(like="event duration").iloc[:, 0].astype(int),
            "is_on_media": table.filter(regex="Gaze point X.*MCS").notna().any(axis=1),
        }
    )


@pytest.mark.parametrize(("name", "expected_count"), PRO_LAB_FIXATION_COUNTS.items())
def test_every_fixation_of_a_recording_matches_pro_lab(samples, tmp_path, name, expected_count):
    # This rectangle extends beyond the screen, since Pro Lab also counts fixations outside it.
    rectangle = {"left_px": -3840, "top_px": -2160, "width_px": 9600, "height_px": 5400}
    fixations, _ = build_event_table(samples / "eye" / name, tmp_path, rectangle, event="fixation")
    expected_ms = read_pro_lab_fixation_samples(samples / "eye" / name).groupby("fixation_id").duration_ms.first()
    assert len(fixations) == len(expected_ms) == expected_count
    errors_ms = np.abs(fixations.duration_us.to_numpy() / 1000 - expected_ms.to_numpy())
    print(f"{name}: {len(fixations)} fixations, maximum duration error {errors_ms.max():.2f} ms")
    assert (errors_ms <= 1).all()


@pytest.mark.parametrize("name", ["prolab_video_us_dot_a.tsv", "prolab_video_us_dot_lossy_b.tsv"])
def test_fixations_per_video_match_pro_lab(samples, tmp_path, name):
    fixations, trials = build_event_table(samples / "eye" / name, tmp_path, event="fixation")
    points = read_pro_lab_fixation_samples(samples / "eye" / name).query("is_on_media")
    for trial in trials.itertuples():
        is_in_trial = points.time_us.between(trial.onset_us, trial.onset_us + trial.duration_us, inclusive="left")
        expected = points[is_in_trial].groupby("fixation_id").duration_ms.agg(["size", "first"])
        actual = fixations[fixations.presentation == trial.presentation]
        assert actual.num_samples.tolist() == expected["size"].tolist()
        is_equal = np.abs(actual.duration_us.to_numpy() / 1000 - expected["first"].to_numpy()) <= 1
        assert (is_equal | actual.truncated).all()
    print(f"{name}: {len(fixations)} fixations on videos, {(~fixations.truncated).sum()} of them complete")
    assert (~fixations.truncated).sum() >= 5


@pytest.fixture(scope="module")
def lund_recordings(samples, tmp_path_factory):
    """For each file: its pixel positions, sampling rate and untruncated saccades, with their `first` sample's index."""
    recordings, geometry = [], "{}x{}cm@{}cm".format(*LUND_SCREEN_CM, LUND_DISTANCE_CM)
    for path in sorted(samples.glob("eye/lund2013/*.mat")):
        rows = loadmat(path, simplify_cells=True)["ETdata"]["pos"]
        times_us, positions_px = np.rint(rows[:, 0] - rows[0, 0]), rows[:, 3:5]
        starts, stops = (
            np.flatnonzero(np.diff(rows[:, 5] == LUND_SACCADE, prepend=False, append=False)).reshape(-1, 2).T
        )
        is_on_screen = np.pad(((positions_px > 0) & (positions_px < LUND_SCREEN_PX)).all(axis=1), 1)
        is_complete = [is_on_screen[start : stop + 2].all() for start, stop in zip(starts, stops, strict=True)]
        expected = pd.DataFrame(
            {"first": starts, "num_samples": stops - starts, "start_us": times_us[starts].astype(int)}
        )
        saccades, _ = build_event_table(path, tmp_path_factory.mktemp("lund"), {}, event="saccade", geometry=geometry)
        saccades = saccades.merge(expected[is_complete], on=["start_us", "num_samples"])
        assert len(saccades) == sum(is_complete) > 0
        recordings.append((positions_px, 1e6 / np.median(np.diff(times_us)), saccades))
    assert len(recordings) == 9
    return recordings


def test_lund_amplitudes_match_trigonometry(lund_recordings):
    for positions_px, _, saccades in lund_recordings:
        angles_deg = np.degrees(np.arctan((positions_px / LUND_SCREEN_PX - 0.5) * LUND_SCREEN_CM / LUND_DISTANCE_CM))
        for saccade in saccades.itertuples():
            start, stop = saccade.first, saccade.first + saccade.num_samples
            assert saccade.amplitude_deg == pytest.approx(np.hypot(*np.ptp(angles_deg[start:stop], axis=0)), abs=1e-4)
            expected_deg = np.hypot(*(angles_deg[stop] - angles_deg[start - 1]))
            assert saccade.displacement_deg == pytest.approx(expected_deg, abs=1e-4)


def test_lund_amplitudes_and_peak_velocities_match_pymovements(lund_recordings):
    pymovements, polars = pytest.importorskip("pymovements"), pytest.importorskip("polars")
    errors = []
    for positions_px, rate_hz, saccades in lund_recordings:
        experiment = pymovements.Experiment(*LUND_SCREEN_PX, *LUND_SCREEN_CM, LUND_DISTANCE_CM, "upper left", rate_hz)
        # pymovements places the screen's center half a pixel further up and to the left.
        table = polars.DataFrame({"time": np.arange(len(positions_px)), "pixel": (positions_px - 0.5).tolist()})
        last_indices = saccades["first"] + saccades.num_samples - 1
        events = pymovements.Events(name="saccade", onsets=saccades["first"].tolist(), offsets=last_indices.tolist())
        gaze = pymovements.Gaze(table, experiment=experiment, events=events)
        gaze.pix2deg()
        gaze.pos2vel("neighbors")
        gaze.compute_event_properties(["amplitude", "peak_velocity"])
        expected = gaze.events.frame.sort("onset")
        amplitude_errors_deg = saccades.amplitude_deg - expected["amplitude"].to_numpy()
        errors.append([amplitude_errors_deg, saccades.peak_velocity_deg_s / expected["peak_velocity"].to_numpy() - 1])
    amplitude_error_deg, velocity_error = np.abs(all_errors := np.hstack(errors)).max(axis=1)
    print(f"{all_errors.shape[1]} saccades, maximum errors {amplitude_error_deg:.1e} degrees and {velocity_error:.2%}")
    assert amplitude_error_deg < 1e-4 and velocity_error < 0.002
