"""The saliency metrics of one frame, compared with pysaliency and with their definitions."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.ndimage import gaussian_filter, zoom

from drivegaze.utils.errors import InputError
from helpers.reference_saliency import PYSALIENCY_MISSING_MESSAGE, compute_pysaliency_metrics, import_pysaliency
from vidsyn_eval import saliency_metrics
from vidsyn_eval.metrics.center_bias import GRID_SIZE, fit_center_bias
from vidsyn_eval.metrics.interpolation import resize_bilinear
from vidsyn_eval.metrics.saliency import EPSILON
from vidsyn_eval.metrics.sampling import select_evenly_spaced
from vidsyn_eval.metrics.threshold_counts import ThresholdCounter

MAP_CONVERSIONS = {
    "8-bit": lambda p: np.rint(p * 255).astype(np.uint8),
    "16-bit": lambda p: np.rint(p * 65535).astype(np.uint16),
    "float32": lambda p: p.astype(np.float32),
    "float16": lambda p: p.astype(np.float16),
    "density": lambda p: p**9 / (p**9).sum(),
    "negative": lambda p: np.log(p + 1e-3),
    "offset": lambda p: 1e5 + p,
    "mask": lambda p: p > 0.5,
    "integers": lambda p: np.rint(p * 9).astype(np.int64) - 3,
    "constant": lambda p: np.full(p.shape, 0.25),
    "black": lambda p: np.zeros(p.shape, np.uint8),
    "small 8-bit": lambda p: np.rint(cv2.resize(p, (23, 17)) * 6).astype(np.uint8),
    "large float": lambda p: cv2.resize(p, None, fx=1.3, fy=2).astype(np.float32),
}


def make_frame_inputs(seed, size):
    """Return a smooth prediction, a gaze map, fixations with duplicates, negatives and a baseline."""
    rng = np.random.default_rng(seed)
    images = [cv2.resize(rng.random((5, 7)), size[::-1], interpolation=cv2.INTER_CUBIC) for _ in range(2)]
    prediction, baseline = ((image - image.min()) / np.ptp(image) for image in images)
    fixations, negatives = (rng.integers(0, size[::-1], (count, 2)) for count in (12, 300))
    fixations = fixations[rng.integers(0, 12, 30)]
    counts = np.zeros(size)
    np.add.at(counts, (fixations[:, 1], fixations[:, 0]), 1)
    gaze = gaussian_filter(counts, size[1] / 60)
    return prediction, np.rint(gaze * 255 / gaze.max()).astype(np.uint8), fixations, negatives, baseline + 0.1


@pytest.mark.parametrize("jitter", [False, True])
@pytest.mark.parametrize(
    ("conversion", "size"), [*((name, (54, 96)) for name in MAP_CONVERSIONS), ("float32", (720, 1280))]
)
def test_metrics_match_pysaliency(conversion, size, jitter):
    if import_pysaliency() is None:
        pytest.skip(PYSALIENCY_MISSING_MESSAGE)
    prediction, gaze, fixations, negatives, baseline = make_frame_inputs(len(conversion), size)
    image = MAP_CONVERSIONS[conversion](prediction)
    actual = saliency_metrics(image, gaze, fixations, negatives=negatives, baseline=baseline, jitter=jitter)
    expected = compute_pysaliency_metrics(image, gaze, fixations, negatives, baseline, jitter)
    if expected["ig"] == -np.inf:
        assert np.isfinite(actual.pop("ig")) and expected.pop("ig")
    assert actual == pytest.approx(expected, abs=1e-8, rel=0)


def test_metrics_match_a_worked_example():
    prediction, gaze = [[1, 2, 3], [4, 5, 6]], [[0, 1, 0], [2, 4, 1]]
    actual = saliency_metrics(prediction, gaze, [(1, 1), (0, 1)], negatives=[(0, 1), (2, 1)], baseline=np.ones((2, 3)))
    expected = {"kld": 0.369608994, "cc": 0.568057282, "sim": 0.648809524, "nss": 0.585540044, "auc_judd": 0.8125}
    assert actual == pytest.approx(expected | {"sauc": 1.5 / 4, "ig": np.log2(5 * 4 * (6 / 21) ** 2) / 2})


def test_information_gain_replaces_zero_density_with_epsilon():
    assert saliency_metrics([[0, 1]], [[1, 0]], [(0, 0)], baseline=[[1, 1]])["ig"] == np.log2(EPSILON) + 1


def test_undefined_metrics_are_omitted():
    prediction, gaze, fixations, *_ = make_frame_inputs(0, (20, 30))
    assert list(saliency_metrics(prediction, gaze)) == ["kld", "cc", "sim"]
    assert list(saliency_metrics(prediction, 0 * gaze, fixations)) == ["nss", "auc_judd"]
    assert saliency_metrics(prediction, np.full(gaze.shape, 0.1)) == {}
    assert saliency_metrics(np.full((7, 9), 0.1), gaze, fixations)["nss"] == 0


def test_tensors_and_masks_are_accepted_and_inputs_are_not_modified():
    prediction, gaze, fixations, *_ = make_frame_inputs(1, (20, 30))
    mask = np.zeros(gaze.shape, bool)
    mask[fixations[:, 1], fixations[:, 0]] = True
    tensor = torch.tensor(prediction, requires_grad=True).bfloat16()[None]
    array = tensor[0].detach().double().numpy()
    original = array.copy()
    expected = saliency_metrics(array, gaze, np.unique(fixations, axis=0))
    assert saliency_metrics(tensor, torch.tensor(gaze / 255)[None], torch.tensor(mask)[None]) == pytest.approx(expected)
    assert np.array_equal(array, original)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[np.nan, 1]], [[0, 1]]), "`prediction` must be finite, but contains NaN"),
        (([1, 2], [[0, 1]]), r"shape \(2,\)"),
        (([[1, 2]], [[-1, 1]]), "`gaze` must be nonnegative.* minimum of -1"),
        (([[1, 2]], [[0, 1]], [(0, 1)]), r"inside 2x1 pixels, got \(x, y\) = \[0, 1\]"),
        (([[1, 2]], [[0, 1]], [(-1, 0)]), r"inside 2x1 pixels, got \(x, y\) = \[-1, 0\]"),
        (([[1, 2]], [[0, 1]], [[True]]), r"`fixations` must be a bool mask of shape \(1, 2\).* of shape \(1, 1\)"),
    ],
)
def test_invalid_arrays_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        saliency_metrics(*arguments)


@given(
    st.sampled_from([np.uint8, np.uint16, np.float32, np.float64]).flatmap(
        lambda dtype: arrays(
            dtype,
            array_shapes(min_dims=2, max_dims=2, max_side=9),
            elements={"allow_nan": False, "allow_infinity": False},
        )
    ),
    st.booleans(),
)
def test_threshold_counts_are_exact(image, presort):
    thresholds = np.unique(image)[::2]
    expected = [(image >= threshold).sum() for threshold in thresholds]
    assert ThresholdCounter(image, presort).count_at_least(thresholds).tolist() == expected


def test_threshold_counts_distinguish_adjacent_floats():
    image = 1 + np.random.default_rng(0).integers(0, 50, (300, 300)) * 2.0**-52
    image[0, :2] = -0.0, 0.0
    thresholds = np.unique(image)[::3]
    expected = [(image >= threshold).sum() for threshold in thresholds]
    assert ThresholdCounter(image).count_at_least(thresholds).tolist() == expected


@given(*[st.tuples(st.integers(2, 110), st.integers(2, 40))] * 2)
def test_resizing_matches_scipy_zoom(source_size, target_size):
    image = np.random.default_rng(0).integers(0, 256, source_size, np.uint8)
    expected = zoom(image.astype(float), np.divide(target_size, source_size), order=1, mode="nearest")
    assert resize_bilinear(image, target_size) == pytest.approx(expected, abs=1e-9)


def test_center_bias_width_follows_the_variation_between_clips():
    def fit_point_masses(std):
        densities = np.zeros((30, *GRID_SIZE), np.float32)
        rows, columns = np.rint(np.random.default_rng(0).normal((20, 50), std, (30, 2))).astype(int).T
        densities[np.arange(30), rows, columns] = 1
        return fit_center_bias(densities)

    narrow, wide = fit_point_masses(0.5), fit_point_masses(7)
    assert (narrow.sum(), wide.sum()) == pytest.approx((1, 1)) and min(narrow.min(), wide.min()) > 0
    assert np.unravel_index(narrow.argmax(), GRID_SIZE) == (20, 50) and narrow.max() > 30 * wide.max()


@pytest.mark.parametrize(("length", "max_count", "expected"), [(3, 5, [0, 1, 2]), (100, 2, [25, 75]), (0, 2, [])])
def test_evenly_spaced_indices_are_centered(length, max_count, expected):
    assert select_evenly_spaced(length, max_count).tolist() == expected
