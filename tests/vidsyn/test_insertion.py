"""`n2a --insert` from its sources to an imported dataset, with tiny models and a detector that the test controls."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import drivegaze
import vidsyn
from drivegaze import InputError
from drivegaze.formats.box_files.coco import read_coco
from drivegaze.formats.manifest import read_manifest
from drivegaze.importers import import_dataset
from drivegaze.video import read_frames, read_video_info
from helpers.masked_generation import SOURCE_SIZE, get_model_arguments, write_sources
from helpers.studies import read_file_contents
from vidsyn.cli import app
from vidsyn.generation import verification
from vidsyn.generation.model import VideoModel

REQUESTED_BOX, DETECTED_BOX = [0.3, 0.3, 0.7, 0.8], [0.35, 0.3, 0.7, 0.75]


@pytest.fixture
def arguments(tiny, tmp_path):
    (table := tmp_path / "path.csv").write_text("frame,x0,y0,x1,y1\n10,0.3,0.3,0.7,0.8\n20,0.3,0.3,0.7,0.8\n")
    sources = write_sources(tmp_path / "sources", {"=a.mp4": 30, "b.mp4": 30})
    paths = {"source": sources, "out": tmp_path / "out", "trajectory": table}
    return get_model_arguments(tiny("masked-unet3d")) | paths | {"insert": "Bicycle"}


@pytest.fixture
def outcomes(monkeypatch):
    """For each video in turn, whether the detector finds `DETECTED_BOX`. It finds nothing in a single source frame."""
    queue = []

    def detect_boxes(_detector, _category, frames):
        is_found = len(frames) > 1 and queue.pop(0)
        return [verification.Candidates(*[np.array([DETECTED_BOX] * is_found).reshape(-1, 4)] * 2)] * len(frames)

    monkeypatch.setattr(verification.CandidateDetector, "detect_boxes", detect_boxes)
    monkeypatch.setattr(verification, "MAX_SCENE_ERROR", 255)  # random weights keep nothing
    return queue


def test_labels_reach_the_table_coco_and_the_dataset(arguments, outcomes, tmp_path):
    outcomes += [True, False]
    verified, rejected = vidsyn.n2a(**arguments, preview=True)
    assert (verified.verified, verified.entity, verified.collision_frame) == (True, "cyclist", 3)
    assert (verified.source_frames, verified.prompt) == ([17, 18, 19, 20], "the ego-car hits the cyclist")
    np.testing.assert_allclose(verified.requested_boxes, [REQUESTED_BOX] * 4)
    assert (rejected.verified, rejected.rejection, rejected.boxes) == (False, "not_found", [None] * 4)
    out = arguments["out"]
    expected_rows = [[" =a", frame, "generated", "cyclist", 1, *DETECTED_BOX, 1] for frame in range(4)]
    assert pd.read_csv(out / "boxes.csv").to_numpy().tolist() == expected_rows

    assert vidsyn.n2a(**arguments, coco=True) == [verified, rejected]
    document = json.loads((out / "coco/annotations.json").read_text())
    assert [annotation["bbox"] for annotation in document["annotations"]] == [[21, 12, 21, 18]] * 4
    assert np.array_equal(read_frames(out / "coco/images/=a"), read_frames(out / "=a.mp4"))
    (clip_boxes,) = read_coco(out / "coco/annotations.json")
    assert clip_boxes.size == SOURCE_SIZE and set(clip_boxes.boxes["kind"]) == {"cyclist"}

    summary = import_dataset("n2a", out, tmp_path / "pairs", workers=1)
    accident, normal = drivegaze.open(tmp_path / "pairs")
    assert [(item.item, item.detail) for item in summary.exclusions] == [
        ("b", "The detector does not find the road user up to the collision.")
    ]
    assert (accident.clip_id, accident.collision_frame, normal.video) == ("=a/accident", 3, out / "normal_clips/=a.mp4")
    np.testing.assert_allclose(accident.get_boxes()[["x0", "y0", "x1", "y1"]], [DETECTED_BOX] * 4, atol=1e-6)
    assert accident.get_boxes().causal.all() and normal.get_boxes().empty

    (table := tmp_path / "more.csv").write_text("clip_id,frame,object,x0,y0,x1,y1\n=a/accident,0,sign,0,0,0.1,0.1\n")
    drivegaze.add_boxes(tmp_path / "pairs", table)
    assert import_dataset("n2a", out, tmp_path / "pairs", unverified=True, workers=1).clip_count == 4
    objects = drivegaze.open(tmp_path / "pairs")["=a/accident"].get_boxes().object
    assert objects.value_counts().to_dict() == {"generated": 4, "sign": 1}


def test_only_rejected_videos_are_retried_and_later_runs_add_attempts(arguments, outcomes, tmp_path):
    outcomes += [True, False, False]
    assert [(entry.attempt, entry.verified) for entry in vidsyn.n2a(**arguments, attempts=2)] == [(1, True), (2, False)]
    first_bytes, second_bytes = ((arguments["out"] / name).read_bytes() for name in ("=a.mp4", "b.mp4"))
    assert vidsyn.n2a(**arguments, attempts=2)[1].attempt == 2
    outcomes += [True]
    assert [(entry.attempt, entry.verified) for entry in vidsyn.n2a(**arguments, attempts=9)] == [(1, True), (3, True)]
    assert (arguments["out"] / "=a.mp4").read_bytes() == first_bytes
    assert (arguments["out"] / "b.mp4").read_bytes() != second_bytes
    assert len((arguments["out"] / "manifest.jsonl").read_text().splitlines()) == 2
    outcomes += [True, False, False, True]
    vidsyn.n2a(**arguments | {"out": tmp_path / "single"}, attempts=9)
    assert (tmp_path / "single/b.mp4").read_bytes() == (arguments["out"] / "b.mp4").read_bytes()


def test_interrupted_retry_keeps_all_files_of_the_previous_attempt(arguments, outcomes):
    arguments |= {"seconds": 0.33, "lossless": True, "limit": 1}
    outcomes += [False] * 3
    vidsyn.n2a(**arguments)
    expected = read_file_contents(arguments["out"])
    outcomes += [False] * 2
    with pytest.raises(IndexError):
        vidsyn.n2a(**arguments, attempts=2)
    assert read_file_contents(arguments["out"]) == expected


def test_modified_boxes_table_is_not_replaced(arguments):
    vidsyn.n2a(**arguments, limit=1)
    table = arguments["out"] / "boxes.csv"
    table.write_text(text := table.read_text() + "b,0,1,car,1,0,0,1,1,1\n")
    with pytest.raises(InputError, match=r"boxes\.csv was added or modified"):
        vidsyn.n2a(**arguments)
    assert table.read_text() == text


def test_window_that_reaches_the_accident_of_its_source_is_rejected(arguments, study):
    arguments["trajectory"].write_text("frame,x0,y0,x1,y1\n8,0.3,0.3,0.7,0.8\n")
    with pytest.raises(InputError, match="its window ends on frame 8, but its own accident begins on 8"):
        vidsyn.n2a(**arguments | {"source": study / "dataset"})


def test_interrupted_retries_record_the_last_attempts(arguments, outcomes):
    outcomes += [False, False, True]
    with pytest.raises(IndexError):
        vidsyn.n2a(**arguments, attempts=2)
    assert [(entry.attempt, entry.verified) for entry in read_manifest(arguments["out"])] == [(2, True), (1, False)]


def test_normal_clip_equals_the_accident_of_a_denoiser_that_returns_the_source(arguments, monkeypatch):
    def return_source(self, inputs, regions, crops, *_):
        return self._encode_masked_sources(inputs, regions, crops)[0]

    monkeypatch.setattr(VideoModel, "_inpaint_regions", return_source)
    entry = vidsyn.n2a(**arguments, limit=1)[0]
    accident, normal = (arguments["out"] / name for name in (entry.video, entry.normal))
    assert accident.read_bytes() == normal.read_bytes()
    assert np.abs(read_frames(normal).astype(int) - read_frames(entry.source, entry.source_frames)).max() > 50


def test_command_without_a_model_draws_the_path_that_a_model_then_follows(arguments):
    settings = arguments["overrides"]
    options = [
        "--insert",
        "bike",
        "--trajectory",
        "oncoming",
        "--seed",
        "4",
        "--horizon",
        "0.4",
        "--fov",
        "70",
        "--samples",
        "2",
        "--attempts",
        "1",
    ]
    options += [str(arguments["source"]), f"--out={arguments['out']}"]
    assert "Pass MODEL and SOURCE" in str(CliRunner().invoke(app, ["n2a", *options]).exception)
    result = CliRunner().invoke(app, ["n2a", *options, "--preview", "--set=video.fps=30"], catch_exceptions=False)
    assert "Drew 4 paths" in result.output
    options += [
        "--batch-size=3",
        "--steps=2",
        *(f"--set={name}={json.dumps(value)}" for name, value in settings.items()),
    ]
    CliRunner().invoke(app, ["n2a", str(arguments["run"]), *options], catch_exceptions=False)
    *_, other_entry, _, entry = read_manifest(arguments["out"])
    assert entry.prompt.startswith("a cyclist drifts over from the opposite lane") and entry.trajectory == "oncoming"
    assert entry.clip_id == other_entry.clip_id and entry.requested_boxes != other_entry.requested_boxes
    path = arguments["out"] / "paths" / entry.video
    rows, columns = np.nonzero(np.abs(read_frames(path, [16])[0, :256].astype(int) - (0, 213, 255)).max(axis=2) < 50)
    drawn_box = [columns.min() / 384, rows.min() / 256, columns.max() / 384, rows.max() / 256]
    assert drawn_box == pytest.approx(entry.requested_boxes[-1], abs=0.015)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"insert": "bus"}, "The detector synthetic cannot find 'bus'"),
        ({"insert": None}, "--trajectory needs --insert"),
        ({"insert": None, "trajectory": None, "attempts": 2}, "--attempts, .* need --insert or --continue"),
        ({"attempts": 0}, "--attempts must be from 1"),
        ({"continuation": True}, "--continue cannot be combined with --insert"),
        ({"box": (0, 0, 1, 1)}, "--box cannot be combined with --insert"),
        ({"insert": ["car", "truck"], "prompt": "a car"}, "--prompt describes one road user"),
        ({"insert": None, "trajectory": None, "continuation": True, "prompt": "a crash"}, "'a crash' names none"),
        ({"seconds": 2}, "needs 60 source frames, but the clip has 30"),
    ],
)
def test_invalid_request_is_rejected_before_a_video_is_written(arguments, options, message):
    with pytest.raises(InputError, match=message):
        vidsyn.n2a(**arguments | options)
    assert not list(arguments["out"].glob("*.mp4"))


def test_wan_vace_inserts_into_a_real_clip_over_several_windows(tiny, samples, tmp_path):
    source, out = samples / "driving/clips/dusk_queue.mp4", tmp_path / "out"
    options = {"insert": "truck", "trajectory": "cut-in-right", "seconds": 0.4, "detector": "synthetic"}
    (entry,) = vidsyn.n2a(source=source, out=out, **options, **get_model_arguments(tiny("wan-vace")))
    is_edited = read_frames(out / entry.region.masks)[..., 0] > 0
    errors = np.abs(read_frames(out / entry.video).astype(np.int16) - read_frames(source, entry.source_frames))
    assert errors[~is_edited].mean() < 2 and errors[is_edited].mean() > 20 and entry.verified is False
    assert read_video_info(out / entry.normal).num_frames == 12
    with pytest.raises(InputError, match="not verified to show its accident"):
        import_dataset("n2a", out, tmp_path / "pairs", workers=1)
