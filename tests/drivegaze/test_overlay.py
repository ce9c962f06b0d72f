"""Overlay videos, checked by their decoded pixels. All gaze is synthetic."""

import shutil
import subprocess
import sys
import tracemalloc

import cv2
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import drivegaze
from drivegaze import InputError
from drivegaze.report import drawing, write_overlay
from drivegaze.report.gaze_traces import compute_gaze_traces
from drivegaze.video import read_frames, read_video_info
from helpers.studies import decode_frame_indices, make_fixed_gaze, write_indexed_video, write_log

CYAN, GREEN = (0, 213, 255), (61, 220, 74)
SIZE = (360, 640)


def simulate_saccade(times_s):
    """Return gaze that moves from left to right during frame 10, and is invalid from frame 20."""
    data_loss = np.where(times_s < 0.8, 0, np.nan)
    return np.where(times_s < 0.418, 480, 1440) + data_loss, 810 + data_loss


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("overlay")
    for clip_id in ("day/a", "day/b", "night/b"):
        write_indexed_video(directory / "clips" / f"{clip_id}.mp4", 25, 25, SIZE)
    (directory / "clips/odd").mkdir()
    for index in range(6):
        cv2.imwrite(str(directory / f"clips/odd/{index}.png"), np.full((45, 81, 3), 30 * index, np.uint8))
    no_gaze, top_gaze = make_fixed_gaze(np.nan, np.nan), make_fixed_gaze(960, 270)
    write_log(directory / "logs/1.tsv", [("day/a", 1, simulate_saccade), ("night/b", 1, no_gaze)], subject="P1")
    stimuli = [("day/a", 1, top_gaze), ("day/b", 1, top_gaze), ("odd", 0.2, top_gaze)]
    write_log(directory / "logs/2.tsv", stimuli, subject="P2")
    drivegaze.build_maps(directory / "logs", directory / "dataset", clips=directory / "clips", maps=False, workers=1)
    return directory


def match_color(color, image):
    return np.abs(image.astype(int) - color).max(axis=2) < 60


def find_centroid(color, frame):
    """Return the (x, y) centroid of the pixels of `color` below the legend, or None if there are none."""
    rows, columns = np.nonzero(match_color(color, frame[30:]))
    return (columns.mean(), rows.mean() + 30) if len(rows) else None


def test_image_heatmap_and_points_are_synchronized(study, tmp_path):
    (path,) = write_overlay(study / "dataset", "a", tmp_path / "a.mp4")
    frames = read_frames(path)
    assert (read_video_info(path).fps, frames.shape) == (25, (25, *SIZE, 3))
    assert decode_frame_indices(frames) == list(range(25))
    for index, frame in enumerate(frames):
        left, right = (pytest.approx((x, 270), abs=1.5) for x in (160, 480))
        expected = [left] if index < 10 else [left, right] if index == 10 else [right] if index < 20 else [None]
        assert find_centroid(CYAN, frame) in expected
        assert find_centroid(GREEN, frame) == pytest.approx((320, 90), abs=1.5)
    red_minus_blue = frames[5, ..., 0].astype(int) - frames[5, ..., 2]
    assert red_minus_blue[270, 172] > 50 > 8 > abs(red_minus_blue[270, 492])


def test_subject_color_is_independent_of_selection_and_clip(study, tmp_path):
    paths = write_overlay(study / "dataset", ["day/a", "day/b"], tmp_path, subjects=["S002"], with_video=False)
    assert paths == [tmp_path / "day/a.mp4", tmp_path / "day/b.mp4"]
    for path in paths:
        (frame,) = read_frames(path, [5])
        assert find_centroid(GREEN, frame) == pytest.approx((320, 90), abs=1.5)
        assert np.abs(frame[200:].astype(int) - drawing.BACKGROUND_COLOR).max() < 6
        assert [match_color(color, frame[:30]).any() for color in (GREEN, CYAN)] == [True, False]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.sampled_from(["fixation", "saccade", "other"]))))
def test_trace_point_is_the_middle_sample_of_its_frame(rows):
    rows.sort(key=lambda row: row[:2])
    frames, presentations, events = ([row[column] for row in rows] for column in range(3))
    x = (np.arange(len(rows)) ** 2 / 1e4).astype(np.float32)
    samples = {
        "frame": pa.array(frames, pa.int32()),
        "presentation": pa.array(presentations, pa.int32()),
        "subject": pa.array(map(str, presentations), pa.string()),
        "event": pa.array(events, pa.string()),
    }
    traces = compute_gaze_traces(pa.table(samples | {"x": x, "y": x}), 4)
    assert traces.subjects.tolist() == [str(presentation) for presentation in sorted(set(presentations))]
    for frame, trial in np.ndindex(traces.in_saccade.shape):
        indices = [index for index, row in enumerate(rows) if row[:2] == (frame, traces.presentations[trial])]
        candidates = [index for index in indices if events[index] != "saccade"] or indices
        expected_x = x[candidates[len(candidates) // 2]] if indices else np.nan
        np.testing.assert_equal(traces.points[frame, trial, 0], expected_x)
        assert traces.in_saccade[frame, trial] == (bool(indices) and events[candidates[0]] == "saccade")


@pytest.mark.parametrize(
    ("clip_id", "size", "expected"),
    [
        ("odd", None, (44, 80, 6)),
        ("a", (301, 321), (180, 320, 25)),
        ("a", (2, 2), (2, 2, 25)),
        ("night/b", (90, 999), (90, 160, 25)),
    ],
)
def test_output_size_is_even_and_preserves_aspect_ratio(study, tmp_path, clip_id, size, expected):
    info = read_video_info(*write_overlay(study / "dataset", clip_id, tmp_path / "o.mp4", size=size))
    assert (info.height, info.width, info.num_frames) == expected


def test_unsafe_clip_ids_stay_inside_output_directory(tmp_path):
    clip_ids = ["../x", "/y", "a/../../z", "<script>", "$x$ 十字路口"]
    stimuli = [(clip_id, 0.2, make_fixed_gaze(900, 500)) for clip_id in clip_ids]
    write_log(tmp_path / "log.tsv", stimuli, subject="<script> 张$\\frac$")
    drivegaze.build_maps(tmp_path / "log.tsv", tmp_path / "dataset", keep_names=True, maps=False, workers=1)
    existing_paths, output_directory = set(tmp_path.rglob("*.mp4")), tmp_path / "deep/out"
    command = [sys.executable, "-m", "drivegaze", "overlay", tmp_path / "dataset", *clip_ids]
    process = subprocess.run([*command, "--out", output_directory, "--size", "160x90"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    new_paths = set(tmp_path.rglob("*.mp4")) - existing_paths
    assert len(new_paths) == len(process.stdout.splitlines()) == len(clip_ids)
    assert all(path.resolve().is_relative_to(output_directory) for path in new_paths)


def test_legend_of_many_subjects_covers_at_most_the_top_quarter():
    image = np.full((*SIZE, 3), 128, np.uint8)
    drawing.Legend({f"subject {index} " + "x" * index: CYAN for index in range(200)}, SIZE).composite_onto(image)
    assert (image[:80] != 128).mean() > 0.5
    assert (image[90:] == 128).all()


def test_overwrites_only_earlier_overlays(study, tmp_path):
    dataset, source_video = study / "dataset", study / "clips/day/a.mp4"
    source_bytes = source_video.read_bytes()
    (overlay,) = write_overlay(dataset, "a", tmp_path / "overlay.mp4", size=(36, 64))
    write_overlay(dataset, "a", overlay, size=(72, 128))
    assert read_video_info(overlay).width == 128
    (tmp_path / "text.mp4").write_text("user data")
    (tmp_path / "link.mp4").symlink_to(source_video)
    user_files = [
        shutil.copy(source_video, tmp_path / "other.mp4"),
        shutil.copy(overlay, tmp_path / "renamed.mp4"),
        tmp_path / "text.mp4",
    ]
    for path in user_files:
        with pytest.raises(InputError, match="did not write"):
            write_overlay(dataset, "a", path)
    for path in (source_video, study / "clips", study / "clips/day/b.mp4", tmp_path / "link.mp4"):
        with pytest.raises(InputError, match="one of the dataset's videos"):
            write_overlay(dataset, "a", path)
    assert source_video.read_bytes() == source_bytes


@pytest.mark.parametrize(
    ("clip_ids", "output_name", "options", "message"),
    [
        (["a", "unknown"], "out", {}, "no clip 'unknown'"),
        (["b"], "out", {}, "several clips"),
        (["a", "odd"], "o.mp4", {}, "must be a directory for 2 clips"),
        (["a"], "o.avi", {}, r"ends in \.mp4"),
        (["a"], "out", {"subjects": ["P3"]}, "no subject P3"),
        (["a"], "out", {"size": (9000, 9000)}, "--size"),
        (["a"], "out", {"roots": {"clips": "missing"}}, "does not exist.*--no-video"),
    ],
)
def test_invalid_arguments_write_nothing(study, tmp_path, clip_ids, output_name, options, message):
    with pytest.raises(InputError, match=message):
        write_overlay(study / "dataset", clip_ids, tmp_path / output_name, **options)
    assert not any(tmp_path.iterdir())


def test_frames_are_streamed(tmp_path):
    write_indexed_video(tmp_path / "clips/long.mp4", 240, size=(180, 320))
    write_log(tmp_path / "log.tsv", [("long", 8, make_fixed_gaze(900, 500))], rate_hz=60)
    drivegaze.build_maps(tmp_path / "log.tsv", tmp_path / "dataset", clips=tmp_path / "clips", maps=False, workers=1)
    tracemalloc.start()
    write_overlay(tmp_path / "dataset", "long", tmp_path / "o.mp4")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 240 * 180 * 320 / 2  # half the size of all maps
