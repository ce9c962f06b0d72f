"""Classifying gaze samples as fixation, saccade or other."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import loadmat

from drivegaze.gaze.events import FIXATION, OTHER, SACCADE, label_events


def simulate_gaze(rate_hz, noise_px, seed=0):
    """Return (times_us, x, y, phase) for 6 s of synthetic gaze at 40 px per degree.

    An 8-degree saccade ends each second, and the third second is smooth pursuit. `phase` is the time modulo 1 s.
    """
    times_s = np.arange(6 * rate_hz) / rate_hz
    phase = times_s % 1
    saccade_progress = np.clip((phase - 0.96) / 0.04, 0, 1)
    pursuit = np.cumsum(np.where(times_s // 1 == 2, 40 * 40, 0)) / rate_hz  # 40 degrees per second
    x = 320 * (times_s // 1 + saccade_progress**2 * (3 - 2 * saccade_progress)) * -1 + pursuit
    noise = np.random.default_rng(seed).normal(0, noise_px, (2, len(x)))
    return np.rint(times_s * 1e6).astype(np.int64), np.rint(x + noise[0]), np.rint(500 + noise[1]), phase


@pytest.mark.parametrize(("rate_hz", "noise_px"), [(60, 3), (120, 4), (250, 0), (250, 6), (500, 2), (2000, 1)])
def test_saccades_are_detected_and_fast_pursuit_is_fixation(rate_hz, noise_px):
    times_us, x, y, phase = simulate_gaze(rate_hz, noise_px)
    labels = label_events(times_us, x, y, 1920)
    assert (labels[(phase > 0.97) & (phase < 0.99) & (times_us < 5e6)] == SACCADE).all()
    assert (labels[(phase > 0.15) & (phase < 0.85)] == FIXATION).all()


@pytest.mark.parametrize("rows_omitted", [False, True])
def test_blink_includes_eyelid_artifacts_but_short_dropout_has_no_margin(rows_omitted):
    times_us, x, y, _ = simulate_gaze(250, 1)
    y[90:100] += np.arange(10) * 30
    x[100:130] = x[350:353] = np.nan
    is_present = ~np.isnan(x) | (not rows_omitted)
    labels = np.full(len(x), OTHER)
    labels[is_present] = label_events(times_us[is_present], x[is_present], y[is_present], 1920)
    assert (labels[91:134] == OTHER).all() and (labels[:80] == FIXATION).all() and (labels[145:200] == FIXATION).all()
    assert labels[348:355].tolist() == [FIXATION] * 2 + [OTHER] * 3 + [FIXATION] * 2


def test_labels_are_invariant_to_unit_and_clock_origin():
    times_us, x, y, _ = simulate_gaze(250, 4)
    expected = label_events(times_us, x, y, 2048)
    assert (label_events(times_us + 1_564_666_170_330_000, x / 2048, y / 2048, 1) == expected).all()


@given(st.lists(st.tuples(st.sampled_from([0, 1, 4000, 10**7]), st.floats(-1e6, 1e6) | st.just(np.nan)), max_size=40))
@pytest.mark.filterwarnings("error")
def test_arbitrary_input_is_labeled_and_invalid_samples_are_other(rows):
    steps, x = np.array(rows).reshape(-1, 2).T
    labels = label_events(np.cumsum(steps).astype(np.int64), x, x, 1920)
    assert len(labels) == len(x) and (labels[np.isnan(x)] == OTHER).all()


def test_labels_agree_with_lund_coders_on_held_out_recordings(samples):
    kappas = {}
    for subject in ("UH21", "UH27", "UL43"):
        for path in samples.glob(f"eye/lund2013/{subject}*.mat"):
            times_us, _, _, x, y, coder_labels = loadmat(path, simplify_cells=True)["ETdata"]["pos"].T
            gaze = np.where((x == 0) & (y == 0), np.nan, [x, y])
            actual = label_events(times_us.astype(np.int64), *gaze, 1024) == FIXATION
            expected = np.isin(coder_labels, (1, 4))  # the coders' labels for fixation and pursuit
            random_agreement = actual.mean() * expected.mean() + (1 - actual.mean()) * (1 - expected.mean())
            kappa = ((actual == expected).mean() - random_agreement) / (1 - random_agreement)
            kappas.setdefault(subject, []).append(kappa)
    assert len(kappas) == 3 and np.mean(list(map(np.mean, kappas.values()))) >= 0.80


def test_catch_up_saccade_is_detected_within_brief_fast_pursuit():
    times_s = np.arange(1500) / 250
    x = 1600 * np.clip(times_s - 2.5, 0, 0.8) + 80 * np.clip((times_s - 2.9) / 0.024, 0, 1)
    noise = np.random.default_rng(0).normal(0, 1, (2, len(x)))
    labels = label_events(np.rint(times_s * 1e6).astype(np.int64), x + noise[0], noise[1], 1920)
    assert (labels[660:715] == FIXATION).all() and (labels[745:790] == FIXATION).all()
    assert (labels[727:730] == SACCADE).all()
