"""Tracking logic on fake models and synthetic rectangles; the SAM 2 wrapper on tiny and on real weights."""

import runpy
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import transformers
import typer
from typer.testing import CliRunner

from drivegaze.formats.boxes import read_boxes
from drivegaze.formats.clip_ids import ClipIdResolver, find_clips
from drivegaze.formats.generated_videos import write_png_sequence
from drivegaze.utils.errors import InputError
from drivegaze.video import read_frames, write_video
from helpers import tiny_scorers, tiny_tracker
from helpers.studies import write_block_study
from vidsyn.cli.track import track as track_command
from vidsyn.tracking import TargetTracker, TrackingError, parse_target, target_tracker, track
from vidsyn_eval.models.tracker import Sam2Tracker, Segmentation

HEIGHT, WIDTH = 120, 200
SCALE = np.array([WIDTH, HEIGHT] * 2)
RED, GREEN, GRAY = (220, 20, 20), (20, 220, 20), (110, 110, 110)


def render_frames(*trajectories):
    """Draw rectangles on gray. A trajectory has (x0, y0, x1, y1, color) or None for each frame."""
    frames = np.full((len(trajectories[0]), HEIGHT, WIDTH, 3), GRAY, np.uint8)
    for trajectory in trajectories:
        for frame, rectangle in zip(frames, trajectory, strict=True):
            if rectangle:
                left, top, right, bottom = np.clip(rectangle[:4], 0, SCALE)
                frame[top:bottom, left:right] = rectangle[4]
    return frames


def make_trajectory(frame_count, left=20, speed=2, top=40, color=RED):
    return [(left + speed * index, top, left + speed * index + 16, top + 40, color) for index in range(frame_count)]


def get_true_boxes(trajectory):
    return np.clip([rectangle[:4] for rectangle in trajectory], 0, SCALE) / SCALE


def find_objects(image):
    """Return the mask and the box, in fractions, of each colored connected component."""
    count, labels = cv2.connectedComponents((np.ptp(image, axis=2) > 100).astype(np.uint8))
    masks = [labels == label for label in range(1, count)]
    rectangles = (cv2.boundingRect(mask.astype(np.uint8)) for mask in masks)
    boxes = [np.array([x, y, x + w, y + h]) / (image.shape[1::-1] * 2) for x, y, w, h in rectangles]
    return list(zip(masks, boxes, strict=True))


class FakeSegmenter:
    """Segments the colored object nearest to the prompt or to the image's center, whichever object that is."""

    device = torch.device("cpu")

    def __init__(self, *_):
        pass

    def segment_nearest(self, image, point):
        objects = sorted(find_objects(image), key=lambda item: np.abs(item[1].reshape(2, 2).mean(0) - point).sum())
        return Segmentation(objects[0][0] if objects else np.zeros(image.shape[:2], bool), 0.9)

    def segment_point(self, image, point):
        return [self.segment_nearest(image, point)]

    def start_track(self, image, box):
        return self.segment_nearest(image, box.reshape(2, 2).mean(0))

    def predict_next(self, image):
        return self.segment_nearest(image, 0.5)

    def accept_prediction(self):
        pass


class FakeRecognizer:
    """Red objects are pedestrians. Green objects are not road users."""

    def __init__(self, _):
        pass

    def detect_boxes(self, image, noun=None):
        boxes = [box for mask, box in find_objects(image) if image[mask][:, 0].mean() > 150]
        return np.reshape(boxes if noun in (None, "pedestrian") else [], (-1, 4))

    def is_road_user(self, segment):
        return segment.image[segment.mask][:, 0].mean() > 150


@pytest.fixture
def tracker(monkeypatch):
    monkeypatch.setattr(target_tracker, "Sam2Tracker", FakeSegmenter)
    monkeypatch.setattr(target_tracker, "RoadUserRecognizer", FakeRecognizer)
    return TargetTracker()


POINT = parse_target((28 / WIDTH, 60 / HEIGHT))


@pytest.mark.parametrize(
    ("value", "kind", "key"),
    [
        (" 0.40, .6", "point", "0.4,0.6"),
        (np.array([0.4, 0.6]), "point", "0.4,0.6"),
        ([0, 0, 1, 0.5], "box", "0.0,0.0,1.0,0.5"),
        ("School  Bus", "noun", "school bus"),
        ("e-bike", "noun", "e-bike"),
        ("Gaze", "gaze", "gaze"),
    ],
)
def test_target_key_is_canonical(value, kind, key):
    target = parse_target(value)
    assert (target.kind, target.key) == (kind, key) and parse_target(key) == target


@pytest.mark.parametrize("value", ["", "640,360", "0.5", "nan,0.5", "0.6,0.2,0.4,0.9", "0,4;0,6", "boxes.csv", [], 3])
def test_invalid_target_names_the_option(value):
    with pytest.raises(InputError, match="--track must be a point"):
        parse_target(value, "--track")


def test_import_does_not_load_torch():
    code = "import sys, vidsyn.tracking as t; t.TargetTracker(); t.parse_target('car'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    "target", [POINT, parse_target(np.array([18, 38, 38, 82]) / SCALE), parse_target("pedestrian")]
)
@pytest.mark.parametrize("frame_count", [1, 2, 23])
def test_boxes_equal_the_true_boxes(tracker, target, frame_count):
    trajectory = make_trajectory(frame_count)
    np.testing.assert_allclose(tracker.track_frames(render_frames(trajectory), target), get_true_boxes(trajectory))


@pytest.mark.parametrize(("speed", "expected_stride"), [(1, 4), (10, 1)])
def test_stride_adapts_to_the_motion(tracker, speed, expected_stride):
    frames = render_frames(make_trajectory(15, speed=speed))
    key_indices = np.flatnonzero(tracker.track_window(frames.__getitem__, range(15), POINT).is_tracked)
    assert set(np.diff(key_indices)[1:]) == {expected_stride}


def test_point_is_classified_where_the_detector_finds_nothing(tracker, monkeypatch):
    monkeypatch.setattr(FakeRecognizer, "detect_boxes", lambda *_: np.zeros((0, 4)))
    trajectory = make_trajectory(5)
    np.testing.assert_allclose(tracker.track_frames(render_frames(trajectory), POINT), get_true_boxes(trajectory))


@pytest.mark.parametrize("target", ["0.7,0.2", "0.6,0.1,0.8,0.3", "0.79,0.8", "0.75,0.62,0.83,0.96", "truck", "gaze"])
def test_target_without_road_user_raises(tracker, target):
    frames = render_frames(make_trajectory(3), make_trajectory(3, left=150, speed=0, top=75, color=GREEN))
    with pytest.raises(TrackingError, match=r"No road user|finds no 'truck'|no gaze"):
        tracker.track_frames(frames, parse_target(target), np.zeros((3, 12, 20)))


def test_gaze_selects_the_road_user_that_is_fixated_last(tracker):
    bystander, hazard = make_trajectory(12, speed=0), make_trajectory(12, left=150, speed=-2)
    gaze_maps = np.zeros((12, HEIGHT, WIDTH), np.uint8)
    gaze_maps[:7, 60, 28] = gaze_maps[7:10, 60, 140] = 255
    boxes = tracker.track_frames(render_frames(bystander, hazard), parse_target("gaze"), gaze_maps)
    np.testing.assert_allclose(boxes, get_true_boxes(hazard))


def test_frames_outside_the_image_are_nan(tracker):
    trajectory = make_trajectory(50, left=-40, speed=6)
    boxes, expected = (
        tracker.track_frames(render_frames(trajectory), parse_target("pedestrian")),
        get_true_boxes(trajectory),
    )
    is_inside = expected[:, 2] > expected[:, 0]
    np.testing.assert_array_equal(~np.isnan(boxes[:, 0]), is_inside)
    np.testing.assert_allclose(boxes[is_inside], expected[is_inside], atol=4 / WIDTH)


def test_short_occlusion_is_interpolated(tracker):
    trajectory = make_trajectory(30)
    frames = render_frames([None if 8 <= index < 17 else rectangle for index, rectangle in enumerate(trajectory)])
    np.testing.assert_allclose(tracker.track_frames(frames, POINT), get_true_boxes(trajectory))


@pytest.mark.parametrize(
    ("rectangle", "reason"),
    [
        (None, "hidden"),
        ((94, 40, 110, 80, RED), "jumps"),
        ((60, 40, 76, 80, GREEN), "other colors"),
        ((50, 15, 90, 105, RED), "spreads"),
        ((0, 40, 200, 80, RED), "beyond the search region"),
    ],
)
def test_lost_track_raises_with_the_frame_and_the_reason(tracker, rectangle, reason):
    frames = render_frames(make_trajectory(9, left=60, speed=0) + [rectangle] * 6)
    with pytest.raises(TrackingError, match=f"lost at frame 9: .*{reason}.* from frame 0 to frame 8"):
        tracker.track_frames(frames, parse_target((68 / WIDTH, 0.5)))


def test_mask_that_shrinks_to_a_part_and_recovers_is_not_lost(tracker):
    body, head = (60, 30, 76, 100, RED), (60, 30, 68, 38, RED)
    frames = render_frames([body] * 4 + [head] + [body] * 2)
    boxes = TargetTracker(stride=1).track_frames(frames, parse_target((68 / WIDTH, 0.5)))
    np.testing.assert_allclose(boxes, get_true_boxes([body] * 7))


def test_disappearing_at_an_edge_is_not_leaving(tracker):
    frames = render_frames(make_trajectory(9, left=0, speed=0) + [None] * 3)
    with pytest.raises(TrackingError, match="lost at frame 9"):
        tracker.track_frames(frames, parse_target((0.04, 0.5)))


def test_road_user_after_a_long_occlusion_is_rejected(tracker):
    visible = make_trajectory(5, speed=0)
    with pytest.raises(TrackingError, match="lost at frame 5"):
        tracker.track_frames(render_frames(visible + [None] * 30 + visible), POINT)


@pytest.fixture
def video(tmp_path):
    write_video(tmp_path / "clips/a, b.mp4", render_frames(make_trajectory(12, left=16)), 30)
    return tmp_path / "clips/a, b.mp4"


@pytest.mark.parametrize("is_frame_directory", [False, True])
def test_command_writes_the_table_that_edit_reads(tracker, video, tmp_path, is_frame_directory):
    if is_frame_directory:
        write_png_sequence(tmp_path / "frames", read_frames(video))
        video = tmp_path / "frames"
    app = typer.Typer()
    app.command()(track_command)
    table, preview = tmp_path / "out/boxes.csv", tmp_path / "out/preview.mp4"
    options = ["--target", POINT.key, "--start-frame", 2, "--frames", 8, "--out", table, "--preview", preview]
    for _ in range(2):  # the second run replaces the first one's files
        result = CliRunner().invoke(app, list(map(str, [video, *options])), catch_exceptions=False)
        assert "frames 2 to 9" in result.output
    [name] = find_clips(video)
    boxes = read_boxes(table, ClipIdResolver([name])).get_frame_boxes(name, range(12))
    assert list(map(len, boxes)) == [0] * 2 + [1] * 8 + [0] * 2
    np.testing.assert_allclose(np.array(boxes[2:10])[:, 0], get_true_boxes(make_trajectory(8)), atol=0.011)
    preview_frames = read_frames(preview)
    assert len(preview_frames) == 8 and preview_frames[0, 40, 28].argmax() == 1  # green, on the box's top edge


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_frame": 12}, "--start-frame must be from 0 to 11"),
        ({"start_frame": 4, "frames": 9}, "--frames must be from 1 to 8"),
        ({"stride": 0}, "--stride"),
        ({"clip": "c"}, "--clip c is not in"),
        ({"target": "gaze"}, "--target gaze needs a dataset"),
        ({"target": "0.9,0.1"}, "--target 0.9,0.1 in 'a, b': No road user"),
        ({"out": "boxes.txt"}, "--out must be"),
        ({"out": "labels.csv"}, "--out labels.csv exists"),
        ({"preview": "clips/a, b.mp4"}, "--preview .* exists"),
    ],
)
def test_invalid_input_raises_and_writes_nothing(tracker, video, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    Path("labels.csv").write_text("clip_id,frame,x0,y0,x1,y1\n")
    expected_files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match=message):
        track(video, **{"target": POINT.key, "out": "boxes.csv"} | options)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == expected_files


def test_dataset_clip_is_tracked_from_its_gaze_with_loaded_checkpoints(tmp_path):
    dataset = write_block_study(tmp_path / "study") / "dataset"
    models = {
        "tracker": tiny_tracker.write_sam2(tmp_path / "sam2"),
        "detector": tiny_tracker.write_constant_detr(tmp_path / "detr"),
    }
    with pytest.raises(InputError, match="Choose one with --clip"):
        track(dataset, "gaze", **models)
    result = track(dataset, "gaze", clip="car", start_frame=5, frames=1, **models)
    np.testing.assert_array_equal(result.boxes, [[0, 0, 1, 1]])
    with pytest.raises(InputError, match="no class for the target 'tram'"):
        track(dataset, "tram", clip="car", **models)
    with pytest.raises(InputError, match=r"(?s)expected sam2_video.*--tracker") as error:
        track(dataset, "gaze", clip="car", tracker=tiny_scorers.write_dinov2(tmp_path / "dinov2"))
    assert not isinstance(error.value, TrackingError)


def test_wrapper_equals_upstream_streaming_with_bounded_memory(tmp_path):
    """The oracle is transformers' documented streaming loop, which keeps every frame and sees no rejected one."""
    wrapper = Sam2Tracker(tiny_tracker.write_sam2(tmp_path, is_constant=False), "cpu")
    images = np.random.default_rng(0).integers(0, 256, (22, 64, 64, 3), np.uint8)
    masks = [wrapper.start_track(images[0], np.array([0.25, 0.25, 0.75, 0.5])).mask]
    for image in images[1:]:
        wrapper.predict_next(255 - image)
        masks.append(wrapper.predict_next(image).mask)
        wrapper.accept_prediction()
    assert len(wrapper._session.output_dict_per_obj[0]["non_cond_frame_outputs"]) == 16
    assert not wrapper._session.processed_frames

    image_processor = transformers.Sam2ImageProcessor(size={"height": 64, "width": 64})
    processor = transformers.Sam2VideoProcessor(image_processor, transformers.Sam2VideoVideoProcessor())
    session = processor.init_video_session(dtype=torch.float32)
    processor.add_inputs_to_inference_session(session, 0, 0, input_boxes=[[[16, 16, 48, 32]]], original_size=(64, 64))
    for image, mask in zip(images, masks, strict=True):
        output = wrapper._model(session, frame=processor(images=image, return_tensors="pt").pixel_values[0])
        expected = processor.post_process_masks([output.pred_masks], [(64, 64)])[0][0, 0].numpy()
        assert 0 < expected.mean() < 1 and (mask != expected).mean() < 0.002


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/tracking.py"))


@pytest.mark.weights
def test_real_models_track_an_entire_pedestrian_from_a_point(samples, benchmark):
    cases = benchmark["iter_cases"](samples / "driving/clips")
    case = next(case for case in cases if case.pedestrian_id == "0_61_270")
    case = case._replace(frames=case.frames[:3], boxes=case.boxes[:3])
    assert benchmark["run_case"](TargetTracker(device="cpu"), case).iou > 0.7


@pytest.mark.weights
@pytest.mark.thorough
def test_mean_iou_of_returned_tracks_on_jaad(samples, benchmark):
    tracker = TargetTracker(device="cpu")
    results = [benchmark["run_case"](tracker, case) for case in benchmark["iter_cases"](samples / "driving/clips")]
    ious = [result.iou for result in results if not result.error]
    assert len(results) == 36 and len(ious) >= 31 and np.mean(ious) >= 0.65


@pytest.mark.weights
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("clip", "target"),
    [("jaad_0028", "0.12,0.25"), ("jaad_0067", "0.45,0.78"), ("suburb_empty", "0.4,0.7,0.6,0.85")],
)
def test_real_models_reject_walls_and_roads(samples, clip, target):
    with pytest.raises(TrackingError, match="No road user"):
        track(samples / "driving/clips", target, clip=clip, frames=1)
