"""Frame rates, the mapping of times to frames, and window selection."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drivegaze import InputError
from drivegaze.dataset.windows import list_collision_windows, select_window_ending_at
from drivegaze.gaze.alignment import PlaylistSegment, compute_letterbox, get_frames_at, parse_frame_rate

NTSC = Fraction(30000, 1001)
FRAME_RATES = st.sampled_from([Fraction(10), Fraction(25), NTSC, Fraction(30), Fraction(50), 2 * NTSC, Fraction(120)])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("29.97", NTSC),
        (29.97002997, NTSC),
        ("30000/1001", NTSC),
        ("23.976", Fraction(24000, 1001)),
        (30, 30),
        (12.5, 12.5),
    ],
)
def test_frame_rates_are_exact(value, expected):
    assert parse_frame_rate(value) == expected


@pytest.mark.parametrize("value", ["0", "-30", "fast", "30/0", float("nan"), float("inf"), 29970])
def test_invalid_frame_rates_are_rejected(value):
    with pytest.raises(InputError):
        parse_frame_rate(value)


def test_frame_intervals_are_half_open():
    assert get_frames_at(np.array([0, 39_999, 40_000, 79_999]), Fraction(25)).tolist() == [0, 0, 1, 1]
    assert get_frames_at(np.array([0, 9, 10, 50]), Fraction(25), np.array([0, 10, 50])).tolist() == [0, 0, 1, 2]


@given(FRAME_RATES, FRAME_RATES, st.integers(0, 200_000), st.integers(1, 200))
def test_segment_frames_match_exact_rational_arithmetic(fps, clip_fps, start, length):
    segment = PlaylistSegment(start, length, fps)
    times_us = np.unique(np.linspace(segment.start_us, segment.end_us - 1, 50).astype(np.int64))
    for time_us, frame in zip(times_us.tolist(), segment.get_clip_frames_at(times_us, clip_fps), strict=True):
        position = Fraction(time_us, 10**6) * fps - start
        assert 0 <= position < length
        first_frame, stop_frame = (
            math.floor(k * clip_fps / fps) for k in (math.floor(position), math.floor(position) + 1)
        )
        assert frame == first_frame + math.floor(position % 1 * (stop_frame - first_frame))
        assert frame < segment.count_clip_frames(clip_fps)


def test_letterbox_scales_and_centers_the_image():
    assert compute_letterbox((480, 640), (1080, 1920)) == (0.125, 0, 0.75, 1)
    assert compute_letterbox((480, 854), (1080, 1920)) == pytest.approx((0, 0, 1, 1), abs=1e-3)


def test_collision_is_in_the_last_quarter_of_every_window():
    assert [window.index(40) for window in list_collision_windows(40, 16, 100, 30)] == [15, 14, 13, 12]
    assert list_collision_windows(40, 8, 100, 59.94) == [list(range(26, 41, 2)), list(range(28, 43, 2))]
    assert list_collision_windows(3, 16, 100, 30) == [list(range(16))]
    assert [window[0] for window in list_collision_windows(None, 16, 19, 25)] == [0, 1, 2, 3]
    assert select_window_ending_at(99, 4, 100, 50) == [94, 96, 97, 99]
    with pytest.raises(InputError, match="needs 31"):
        list_collision_windows(None, 16, 30, 60)
