"""Opening a dataset, and reading its maps, frames and scanpaths."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import drivegaze
from drivegaze import InputError
from drivegaze.dataset.scanpaths import compute_fixations
from helpers.oracles import compute_reference_map
from helpers.studies import decode_frame_indices, make_random_gaze, write_indexed_video, write_log


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    for name, frame_count in (("a", 40), ("b", 25), ("short", 5)):
        write_indexed_video(directory / f"clips/{name}.mp4", frame_count, size=(180, 320))
    for index in range(3):
        stimuli = [
            (name, 1.4, make_random_gaze(index + 10 * offset)) for offset, name in enumerate(["a", "b", "short"])
        ]
        write_log(directory / f"logs/{index}.tsv", stimuli, subject=f"P{index}")
    (directory / "annotations.csv").write_text("clip_id,split,cause,collision\na,train,x,y\nb,test,,\n")
    options = {"clips": directory / "clips", "annotations": directory / "annotations.csv", "maps": False}
    drivegaze.build_maps(directory / "logs", directory / "dataset", keep_mistimed=True, **options)
    return directory


@pytest.mark.parametrize(
    ("options", "sigma"),
    [({}, 5.3), ({"size": (96, 96)}, 5.3), ({"sigma_px": 9, "size": (45, 80)}, 9), ({"subjects": ["S002"]}, 5.3)],
)
def test_maps_match_the_definition_for_the_stored_samples(study, options, sigma):
    clip = drivegaze.open(study / "dataset")["a"]
    points = clip.points()
    points = points[points.subject.isin(options.get("subjects", points.subject))]
    for frame, actual in zip([30, 2, 19, 2], clip.maps([30, 2, 19, 2], **options), strict=True):
        frame_points = points[points.frame == frame]
        assert (
            np.abs(
                actual
                - compute_reference_map(frame_points.x, frame_points.y, (180, 320), sigma, size=options.get("size"))
            ).max()
            <= 1
        )


def test_invalid_requests_raise_specific_errors(study):
    dataset = drivegaze.open(study / "dataset")
    with pytest.raises(KeyError, match="no clip 'z'"):
        dataset["z"]
    with pytest.raises(InputError, match="frame -1"):
        dataset["a"].maps([-1])
    with pytest.raises(InputError, match="no subject P0"):
        dataset["a"].maps(subjects=["P0"])
    with pytest.raises(InputError, match="test, train"):
        dataset.select("val")
    with pytest.raises(InputError, match="not a dataset"):
        drivegaze.open(study)


def test_videos_are_found_after_moving_or_through_roots(study, tmp_path):
    shutil.copytree(study, tmp_path / "moved")
    assert drivegaze.open(tmp_path / "moved/dataset")["a"].video == tmp_path / "moved/clips/a.mp4"
    write_indexed_video(tmp_path / "moved/clips/a.mp4", 39)
    with pytest.raises(InputError, match="has 39 frames, but had 40"):
        drivegaze.open(tmp_path / "moved/dataset")["a"].frames([0])
    clip = drivegaze.open(tmp_path / "moved/dataset", roots={"clips": study / "clips"})["a"]
    assert decode_frame_indices(clip.frames([39, 7])) == [39, 7]


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="format 2"):
        drivegaze.open(tmp_path)


def test_building_and_reading_do_not_import_torch():
    code = (
        "import sys, drivegaze, drivegaze.cli; drivegaze.open, drivegaze.build_maps; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_items_pair_frames_with_their_gaze(study):
    pytest.importorskip("torch")
    windows = drivegaze.torch.GazeClips(study / "dataset", num_frames=8, size=(45, 80), stride=2, hop=10)
    assert [(item["clip_id"], int(item["frames"][0])) for item in windows] == [
        *[("a", 0), ("a", 10), ("a", 20)],
        *[("b", 0), ("b", 10)],
    ]
    assert [exclusion.clip_id for exclusion in windows.left_out] == ["short"]
    item, points = windows[1], windows.dataset["a"].points()
    assert item["prompt"] == "x, resulting in that y"
    assert decode_frame_indices(item["video"].permute(0, 2, 3, 1).numpy() * 255) == list(range(10, 25, 2))
    for frame, gaze, mask in zip(range(10, 25, 2), item["gaze"], item["fixations"], strict=True):
        frame_points = points[points.frame == frame]
        assert (
            np.abs(
                gaze[0].numpy() * 255
                - compute_reference_map(frame_points.x, frame_points.y, (180, 320), 5.3, size=(45, 80))
            ).max()
            <= 1
        )
        frame_points = frame_points[frame_points.event == "fixation"]
        pixels = {(int(y * 45 + 1e-3), int(x * 80 + 1e-3)) for x, y in zip(frame_points.x, frame_points.y, strict=True)}
        assert set(map(tuple, mask[0].nonzero().tolist())) == pixels


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start_method", ["spawn"] + ["fork"] * (sys.platform == "linux"))
def test_loader_workers_return_the_same_batches(study, start_method):
    torch = pytest.importorskip("torch")
    windows = drivegaze.torch.GazeClips(study / "dataset", num_frames=8, size=(32, 32), split="train")
    expected_batches = list(torch.utils.data.DataLoader(windows, 2))
    worker_batches = torch.utils.data.DataLoader(windows, 2, num_workers=1, multiprocessing_context=start_method)
    assert len(expected_batches) == 3
    for expected, batch in zip(expected_batches, worker_batches, strict=True):
        assert all(torch.equal(expected[key], batch[key]) for key in ("video", "gaze", "fixations"))


def test_scanpaths_list_fixations_by_subject_in_order(tmp_path):
    def make_gaze(*x_fractions):
        """Return a gaze function that stays at each x fraction for 0.5 s, with a blink from 1.2 s to 1.3 s."""
        return lambda t: (
            np.where((t > 1.2) & (t < 1.3), np.nan, np.array(x_fractions)[(t * 2).astype(int)] * 1920),
            540,
        )

    logs = [
        write_log(tmp_path / "1.tsv", [("a", 1.5, make_gaze(0.1, 0.5, 0.9)), ("b", 0.1, make_gaze(2))], subject="One"),
        write_log(tmp_path / "2.tsv", [("a", 1.0, make_gaze(0.7, 0.2))], subject="Two"),
    ]
    drivegaze.build_maps(logs, tmp_path / "out", maps=False)
    dataset = drivegaze.open(tmp_path / "out")
    first, second = dataset["a"].scanpaths().values()
    assert first.x.tolist() == pytest.approx([0.1, 0.5, 0.9, 0.9]) and second.end_x.tolist() == pytest.approx(
        [0.7, 0.2]
    )
    assert first.start_us.tolist() == pytest.approx([0, 500_000, 1_000_000, 1_320_000], abs=25_000)
    assert second.duration_us.tolist() == pytest.approx([500_000] * 2, abs=25_000)
    assert (second.first_frame.tolist(), second.last_frame.tolist()) == ([0, 15], [14, 29])
    assert dataset["b"].scanpaths() == {}


def test_fixation_ends_at_a_gap_and_at_the_end_of_a_presentation():
    presentations, times_ms = [0, 0, 0, 0, 1, 1], [0, 75, 151, 155, 0, 4]
    columns = {"subject": ["A"] * 6, "presentation": presentations, "time_us": np.array(times_ms) * 1000}
    gaze = pa.table(columns | {"frame": [0] * 6, "x": np.arange(6) / 8, "y": [0.5] * 6, "event": ["fixation"] * 6})
    assert compute_fixations(gaze)["x"].to_pylist() == [0.5 / 8, 2.5 / 8, 4.5 / 8]


def test_submodules_are_attributes_of_the_package():
    names = [
        "packs.Pack",
        "export.export_maps",
        "importers.import_dataset",
        "validation.validate",
        "video.read_video_info",
    ]
    code = (
        f"import drivegaze; assert not hasattr(drivegaze, 'absent'); {'; '.join(f'drivegaze.{name}' for name in names)}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
