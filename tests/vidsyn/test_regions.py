"""Temporally stable regions that fit the new category, and the crop in which a small entity is edited."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drivegaze import InputError
from vidsyn.entity_boxes import enlarge_for_category, locate_peaks, rasterize_track, stabilize_track
from vidsyn.generation.crops import Crop, choose_crop
from vidsyn.generation.regions import RegionBuilder, composite_frames
from vidsyn.settings import load_preset

SAMPLING, SIZE = load_preset("wan-vace").sampling, (90, 160)


def compute_bounding_boxes(region):
    rows, columns = (np.array([np.flatnonzero(line)[[0, -1]] + [0, 1] for line in region.any(axis)]) for axis in (2, 1))
    return np.stack([columns[:, 0], rows[:, 0], columns[:, 1], rows[:, 1]], axis=1)


@pytest.mark.parametrize("seed", range(5))
def test_stabilized_track_contains_boxes_and_reduces_jitter(seed):
    rng = np.random.default_rng(seed)
    track = np.linspace([0.2, 0.4, 0.3, 0.6], [0.4, 0.35, 0.6, 0.8], 16) + rng.normal(0, 0.02, (16, 4))
    stable = stabilize_track(np.where((np.arange(16) == 7)[:, None], np.nan, track))
    assert (np.delete((stable - track) * [-1, -1, 1, 1], 7, axis=0) >= -1e-9).all()
    assert np.abs(np.diff(stable, 2, axis=0)).mean() < np.abs(np.diff(track, 2, axis=0)).mean() / 5


def test_single_frame_outlier_peak_is_ignored():
    maps = np.zeros((9, 20, 40), np.float32)
    maps[:, 5:10, 4:12] = 1
    maps[4], maps[7, 15:, 30:] = np.roll(maps[4], 20, axis=1), 1.5
    maps[0] = 0
    assert locate_peaks(maps, 0.5) == pytest.approx(np.tile([0.1, 0.25, 0.3, 0.5], (9, 1)))


def test_box_grows_to_new_category_with_fixed_bottom_edge():
    pedestrian = np.array([[0.49, 0.5, 0.51, 0.675]])  # 1.75 m is 17.5 px in a frame of 100 x 200.
    ((x0, y0, x1, y1),) = enlarge_for_category(pedestrian, "woman", "lorry", (100, 200))
    assert (
        y1 == 0.675
        and (y1 - y0) * 100 == pytest.approx(29)
        and 23 < (x1 - x0) * 200 < 62
        and x0 + x1 == pytest.approx(1)
    )
    truck = np.array([[x0, y0, x1, y1]])
    for old, new, track in (("truck", "pedestrian", truck), ("pedestrian", "deer", pedestrian)):
        assert enlarge_for_category(track, old, new, (100, 200)) == pytest.approx(track)


@pytest.mark.parametrize("origin", ["boxes", "gaze", "tokens", "prompts"])
def test_region_is_stable_rectangle_sized_for_new_category(origin):
    rng = np.random.default_rng(0)
    centers = np.linspace([0.4, 0.6], [0.55, 0.65], 16) + rng.normal(0, 0.02, (16, 2))
    y, x = np.meshgrid((np.arange(18) + 0.5) / 18, (np.arange(32) + 0.5) / 32, indexing="ij")
    logits = -((x - centers[:, 0, None, None]) ** 2 / 0.002 + (y - centers[:, 1, None, None]) ** 2 / 0.01)

    def build_region(new_category):
        builder = RegionBuilder((16, *SIZE), SAMPLING, True, "pedestrian", new_category)
        return {
            "boxes": lambda: builder.build_from_box(np.tile(centers, 2) + np.array([-0.03, -0.1, 0.03, 0.1])),
            "gaze": lambda: builder.build_from_gaze(np.exp(logits)),
            "tokens": lambda: builder.build_from_tokens(logits > -1, logits),
            "prompts": lambda: builder.build_from_diffedit_map(np.exp(logits)),
        }[origin]()

    small, large = build_region("pedestrian"), build_region("truck")
    track = compute_bounding_boxes(large)
    assert np.array_equal(large.sum(axis=(1, 2)), (track[:, 2:] - track[:, :2]).prod(axis=1))
    assert np.abs(np.diff(track, 2, axis=0)).max() <= 3
    assert small[np.arange(16), (centers[:, 1] * 90).astype(int), (centers[:, 0] * 160).astype(int)].all()
    assert large[small].all() and large.sum() > 1.3 * small.sum()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(8, 400), st.integers(8, 400), st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_crop_contains_region_and_has_model_aspect_ratio(height, width, values):
    (x0, x1), (y0, y1) = sorted(values[:2]), sorted(values[2:])
    region = rasterize_track(np.array([[0.9 * x0, 0.9 * y0, 0.9 * x1 + 0.1, 0.9 * y1 + 0.1]]), (height, width))
    crop = choose_crop(region, (32, 56), 2)
    assert (
        region[:, max(0, crop.top) : crop.top + crop.height, max(0, crop.left) : crop.left + crop.width].sum()
        == region.sum()
    )
    assert abs(crop.width - 1.75 * crop.height) <= 0.03 * 1.75 * crop.height + 1.4


def test_small_entity_is_upscaled_and_composited_in_position():
    rows, columns = np.mgrid[:660, :1584]
    frames = np.stack([rows // 3, columns // 7, (rows + columns) // 9], axis=-1).astype(np.uint8)[None]
    region = rasterize_track(np.array([[0.9, 0.5, 0.95, 0.7]]), (660, 1584))
    crop = choose_crop(region, (480, 832), 2)
    assert crop == Crop(264, 1126, 264, 458)
    result = composite_frames(
        np.zeros_like(frames), crop.extract_frames(frames, (480, 832)), region.astype(np.uint8) * 255, crop
    )
    assert np.abs(np.int16(result) - frames)[region].max() <= 1 and not result[~region].any()


@pytest.mark.parametrize(("last_box", "is_valid"), [([0.5, 0.4, 0.6, 0.8], False), ([0.9, 0.4, 1.0, 0.8], True)])
def test_boxes_may_end_early_only_at_frame_edge(last_box, is_valid):
    track, builder = np.full((16, 4), np.nan), RegionBuilder((16, *SIZE), SAMPLING, True)
    track[:8] = np.linspace([0.3, 0.4, 0.4, 0.8], last_box, 8)
    if is_valid:
        assert builder.build_from_box(track)[-1, 50, 155]
    else:
        with pytest.raises(InputError, match="cover only frames 0 to 7"):
            builder.build_from_box(track)
