"""Reading the maps and fixation masks that an imported dataset provides as images or videos."""

import cv2
import numpy as np
import pytest

import drivegaze
from drivegaze import InputError
from helpers.dataset_fixtures import find_peak, get_gaze_position, make_gaussian_map, write_precomputed_dataset


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return drivegaze.open(write_precomputed_dataset(tmp_path_factory.mktemp("stored")))


@pytest.mark.parametrize("size", [None, (45, 80), (64, 64)])
def test_map_images_are_resized_and_normalized_to_their_peak(dataset, size):
    clip, frames = dataset["pictures"], [19, 3, 3, 9]
    for frame, uint8_map, float_map in zip(frames, clip.maps(frames, size), clip.float_maps(frames, size), strict=True):
        expected = cv2.resize(np.float64(make_gaussian_map(frame)), uint8_map.shape[::-1], interpolation=cv2.INTER_AREA)
        assert np.abs(uint8_map - 255 * expected / expected.max()).max() <= 0.51
        assert np.abs(float_map - expected / expected.max()).max() < 0.01
    assert not clip.maps([0, 7], size).any() and not clip.float_maps([0, 7], size).any()


def test_map_video_is_aligned_by_time_and_cropped(dataset):
    frames = [19, 0, 1, 2, 9, 8]
    for frame, gaze_map in zip(frames, dataset["film"].maps(frames), strict=True):
        assert np.abs(np.subtract(find_peak(gaze_map), get_gaze_position(frame // 2 * 2))).max() <= 2
    assert not dataset["film"].maps([6, 7]).any()


def test_fixation_pixels_survive_resizing(dataset):
    masks = dataset["pictures"].fixations([12, 0, 7], (45, 80))
    assert np.argwhere(masks).tolist() == [[0, get_gaze_position(12)[0] // 4, get_gaze_position(12)[1] // 4]]


def test_black_maps_are_detected(dataset):
    assert np.flatnonzero(~dataset["pictures"].find_frames_with_gaze()).tolist() == [0, 7]
    assert np.flatnonzero(~dataset["film"].find_frames_with_gaze()).tolist() == [6, 7]
    assert not dataset["unseen"].find_frames_with_gaze().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dataset: dataset["film"].maps([0], sigma_px=3), "no gaze samples"),
        (lambda dataset: dataset["film"].float_maps([0], subjects=["S001"]), "no gaze samples"),
        (lambda dataset: dataset["film"].points(), "no gaze samples"),
        (lambda dataset: dataset["film"].scanpaths(), "no scanpaths"),
        (lambda dataset: dataset["film"].fixations([0]), "no fixations"),
        (lambda dataset: dataset["film"].maps([20]), "frames 0 to 19"),
        (lambda dataset: dataset["unseen"].maps([0]), r"no gaze\."),
        (lambda dataset: dataset["blind"].frames([0]), "no video"),
    ],
)
def test_requests_for_unavailable_data_are_rejected(dataset, call, message):
    with pytest.raises(InputError, match=message):
        call(dataset)


def test_missing_and_corrupt_maps_are_reported(tmp_path):
    clip = drivegaze.open(write_precomputed_dataset(tmp_path))["pictures"]
    (tmp_path / "tree/maps/0003.png").unlink()
    (truncated_path := tmp_path / "tree/maps/0004.png").write_bytes(truncated_path.read_bytes()[:500])
    for frame, message in ((2, "0003.png does not exist"), (3, "0004.png is not a readable")):
        with pytest.raises(InputError, match=message):
            clip.maps([frame])


@pytest.mark.parametrize("max_value", [200, 1000, 65535])
def test_16_bit_maps_and_masks_keep_their_low_bits(tmp_path, max_value):
    clip, expected = drivegaze.open(write_precomputed_dataset(tmp_path))["pictures"], make_gaussian_map(5) / 200
    cv2.imwrite(str(tmp_path / "tree/maps/0006.png"), np.rint(expected * max_value).astype(np.uint16))
    cv2.imwrite(str(tmp_path / "tree/fixation/0006.png"), (expected == 1).astype(np.uint16))
    assert np.abs(clip.float_maps([5])[0] - expected).max() < 1e-4
    assert np.abs(clip.maps([5])[0] - 255 * expected).max() < 0.51
    assert np.array_equal(clip.fixations([5])[0], expected == 1)
