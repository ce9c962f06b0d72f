"""Rendering gaze maps, and their PNG codec."""

import io
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from drivegaze import InputError
from drivegaze.gaze.maps import GaussianKernel, GazeMapRenderer, to_pixel_indices
from drivegaze.video.png import GrayPngEncoder, decode_grayscale
from helpers.oracles import compute_reference_map


def render_map(x, y, clip_size, kernel, size=None):
    renderer = GazeMapRenderer(clip_size, kernel, size)
    gaze_map = np.zeros(renderer.size, np.uint8)
    rows = renderer.render_uint8(*renderer.to_clip_pixels(np.float32(x), np.float32(y)), gaze_map)
    assert gaze_map[rows].sum() == gaze_map.sum()
    return gaze_map


BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))
RANDOM_SAMPLES = np.random.default_rng(0).random((2, 83))


@pytest.mark.parametrize("size", [None, (224, 224), (192, 320)])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([0], [0]),
        ([BELOW_ONE], [BELOW_ONE]),
        ([0, BELOW_ONE, 0.5], [BELOW_ONE, 0, 0]),
        ([0.3] * 80 + [0.9], [0.4] * 80 + [0.9]),
        RANDOM_SAMPLES,
    ],
)
def test_full_size_map_matches_reference(x, y, size):
    actual = render_map(x, y, (720, 1280), GaussianKernel(), size)
    assert np.abs(actual - compute_reference_map(x, y, (720, 1280), 21.2, size=size)).max() <= 1
    assert actual.max() == 255


@given(st.integers(0, 2**32), st.integers(1, 300), st.integers(1, 400), st.floats(0.2, 60), st.booleans())
def test_map_matches_reference_for_any_size_and_kernel(seed, height, width, sigma, is_resized):
    rng = np.random.default_rng(seed)
    x, y = rng.random((2, rng.integers(1, 100)), np.float32)
    radius = int(rng.integers(0, 90)) if seed % 2 else None
    size = (int(rng.integers(1, height + 1)), int(rng.integers(1, width + 1))) if is_resized else None
    actual = render_map(x, y, (height, width), GaussianKernel(sigma, radius), size)
    assert np.abs(actual - compute_reference_map(x, y, (height, width), sigma, radius, size)).max() <= 1


@given(st.integers(0, 2**32), st.floats(0.5, 12))
def test_map_rendered_in_blocks_matches_reference(seed, sigma):
    x, y = np.random.default_rng(seed).random((2, 1 + seed % 30), np.float32)
    size = (400, 500) if seed % 2 else None
    actual = render_map(x, y, (480, 700), GaussianKernel(sigma), size)
    assert np.abs(actual - compute_reference_map(x, y, (480, 700), sigma, size=size)).max() <= 1


def test_map_larger_than_its_clip_repeats_pixels():
    counts = np.zeros((20, 30))
    counts[5, 12] = 1
    blurred = np.kron(gaussian_filter(counts, 2, mode="constant"), np.ones((3, 2)))
    assert (
        np.abs(render_map([0.41], [0.26], (20, 30), GaussianKernel(2), (60, 60)) - blurred * 255 / blurred.max()).max()
        <= 1
    )


def test_map_without_samples_is_zero():
    assert not render_map([], [], (720, 1280), GaussianKernel()).any()


def test_default_sigma_scales_with_clip_width():
    assert (
        np.abs(
            render_map([0.5], [0.5], (180, 320), GaussianKernel())
            - compute_reference_map([0.5], [0.5], (180, 320), 5.3)
        ).max()
        <= 1
    )


@pytest.mark.parametrize("width", [720, 1280, 1584, 1920, 3840])
def test_float32_coordinates_keep_their_pixel_index(width):
    assert (to_pixel_indices(np.float32(np.arange(width) / width), width) == np.arange(width)).all()


@pytest.mark.parametrize("kernel", [(0, None), (-1, None), (float("nan"), None), (3, -1)])
def test_invalid_kernel_is_rejected(kernel):
    with pytest.raises(InputError):
        GaussianKernel(*kernel)


@given(st.integers(0, 2**32), st.integers(1, 70), st.integers(1, 70))
def test_encoded_png_round_trips_through_opencv(seed, height, width):
    encoder = GrayPngEncoder(height, width)
    for image in np.random.default_rng(seed).integers(0, 256, (2, height, width), np.uint8):
        for rows in (
            slice(None),
            slice(0, 0),
            slice(*sorted(np.random.default_rng(seed).integers(0, height + 1, 2).tolist())),
        ):
            data, expected = encoder.encode(image, rows), np.zeros_like(image)
            expected[rows] = image[rows]
            assert np.array_equal(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED), expected)
            assert len(zlib.decompress(data[41:-16])) == height * (width + 1)  # zlib verifies the checksum


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 40))
def test_grayscale_decoder_is_exact_for_any_encoder(seed, height, width):
    rng, image = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    for _ in range(seed % 4):  # constant patches that touch an edge are zero there after filtering
        top, left, patch_height, patch_width = rng.integers((height, width) * 2)
        patch = image[top : top + patch_height + 1, left : left + patch_width + 1]
        patch[:] = rng.integers(256, size=patch.shape if rng.random() < 0.5 else 1)
    files = [GrayPngEncoder(height, width).encode(image), cv2.imencode(".bmp", image)[1].tobytes()]
    files += [
        cv2.imencode(".png", variant)[1].tobytes()
        for variant in (image, np.dstack([image] * 3), image.astype(np.uint16))
    ]
    for mode in ("L", "RGB", "RGBA", "P"):
        Image.fromarray(image).convert(mode).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    for data in files:
        assert np.array_equal(decode_grayscale(data), image)
    assert decode_grayscale(files[0][:45] + bytes([files[0][45] ^ 1]) + files[0][46:]) is None
    assert all(decode_grayscale(files[0][:length]) is None for length in (0, 20, len(files[0]) - 20))
