"""Difference maps, and their mass on the causal entity."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import stats

from drivegaze import InputError
from drivegaze.formats.boxes import rasterize_boxes
from drivegaze.formats.generated_videos import SYNTHETIC_VIDEO_COMMENT
from drivegaze.video import read_frames, write_video
from helpers.evaluation_fixtures import run_eval_command
from helpers.generated_fixtures import (
    MODEL_SIZE,
    SOURCE_FRAME_INDICES,
    SOURCE_SIZE,
    update_manifest,
    write_generated_videos,
)
from vidsyn_eval import difference_maps, difference_metrics, mass_on_region, score_differences


@given(arrays(np.uint8, (2, 2, 3, 4, 3)))
def test_map_is_the_mean_absolute_difference(videos):
    expected = np.rint(np.abs(videos[0].astype(float) - videos[1]).mean(axis=-1))
    np.testing.assert_array_equal(difference_maps(*videos), expected)


def test_uniform_difference_equals_the_baseline_even_if_it_scales_with_the_box():
    region = rasterize_boxes([[[0, 0, 0.25, 0.5]], [[0, 0, 0.75, 0.5]], [], [[0, 0, 1, 1]]], (4, 8))
    maps = np.ones((4, 4, 8), np.uint8) * np.array([1, 200, 50, 0], np.uint8)[:, None, None]
    assert mass_on_region(maps, region) == pytest.approx((25, 25))
    assert mass_on_region(maps * region, region) == pytest.approx((100, 25))
    assert mass_on_region(maps[2:], region[2:]) is None


def test_gain_has_a_paired_interval_over_source_clips():
    percentages = np.random.default_rng(0).uniform(20, 60, (8, 2))
    gain = difference_metrics(list(map(tuple, percentages)) * 3, list("abcdefgh") * 3)["entity_mass_above_chance"]
    assert gain[1:] == pytest.approx(tuple(stats.ttest_rel(*percentages.T).confidence_interval()))


def test_invalid_arrays_are_rejected():
    video = np.zeros((2, 4, 4, 3), np.uint8)
    for function, *arguments, message in [
        (difference_maps, video, video / 255, "must be uint8 RGB .* and float64"),
        (difference_maps, video, video[:1], r"same shape, got .* \(1, 4, 4, 3\)"),
        (difference_maps, video, "edit.mp4", "`generated` must be of type ndarray, got str"),
        (mass_on_region, video[..., 0], video[..., 0], "`region` bool .* and uint8"),
        (difference_metrics, [None], ["a"], "must not contain None"),
    ]:
        with pytest.raises(InputError, match=message):
            function(*arguments)


def write_box_table(directory, clip_ids):
    """Write a table whose causal box covers the edited area in the videos' source frames, and not in other frames."""
    rows = ["clip_id,frame,causal,x0,y0,x1,y1"]
    for clip_id in clip_ids:
        rows += [
            f"{clip_id},{frame},1,{'0.5,0.5,1,1' if frame in SOURCE_FRAME_INDICES else '0,0,0.5,0.5'}"
            for frame in range(10)
        ]
        rows += [f"{clip_id},{frame},0,0,0,0.5,1" for frame in range(10)]
    (directory / "boxes.csv").write_text("\n".join(rows))
    return directory / "boxes.csv"


@pytest.mark.parametrize(("is_local", "size"), [(False, MODEL_SIZE), (True, SOURCE_SIZE)])
def test_cli_writes_maps_concentrated_on_the_edited_entity(tmp_path, is_local, size):
    videos = write_generated_videos(tmp_path, {"a": "a", "a-2": "a", "day/b": "day/b", "c": "c"}, is_local=is_local)
    options = "--out", tmp_path / "maps", "--boxes", write_box_table(tmp_path, ["a", "day/b.mp4"])
    result = run_eval_command("differences", videos, *options, "--json")
    mass, baseline, gain = json.loads(result.stdout).values()
    assert mass["value"] > 90 and baseline["value"] == pytest.approx(25, abs=1) and gain["low"] > 50
    assert (mass["n"], mass["protocol"]["counts"]["source_clips"]) == (3, 2) and "a difference: c." in result.stderr
    maps = read_frames(tmp_path / "maps/day/b")[..., 0]
    assert maps.shape == (4, *size) and maps[:, -4:, -4:].min() > 50 and maps[:, :4, :4].max() < 10
    with Image.open(tmp_path / "maps/c/000003.png") as image:
        assert (image.mode, image.info["Comment"]) == ("L", SYNTHETIC_VIDEO_COMMENT)
    update_manifest(videos, **{"region": {"origin": "box", "masks": "masks/a", "given": "0"}} if is_local else {})
    assert (
        "measures the region, not the model" in run_eval_command("differences", videos, *options).stdout
    ) == is_local


def test_compression_artifacts_do_not_count_as_differences(tmp_path):
    videos = write_generated_videos(tmp_path, {"a": "a"}, changed_box=None)
    assert score_differences(videos, tmp_path / "maps") == {}
    assert not read_frames(tmp_path / "maps/a").any()
    with pytest.raises(InputError, match="differs from its source"):
        score_differences(videos, boxes=write_box_table(tmp_path, ["a"]))


def test_invalid_input_is_rejected_without_overwriting_files(tmp_path):
    videos = write_generated_videos(tmp_path, {"a": "a", "b": "b"})
    score_differences(videos, tmp_path / "maps")

    def assert_rejected(message, *arguments, **options):
        with pytest.raises(InputError, match=message):
            score_differences(videos, *arguments, **options)

    assert_rejected("Specify --out")
    assert_rejected("did not write", tmp_path / "sources")
    assert_rejected("no causal box in the source frames", boxes=write_box_table(tmp_path, ["other"]))
    write_video(videos / "b.mp4", read_frames(videos / "b.mp4")[:2], 30)
    assert_rejected("b.mp4 has 2 frames, but its manifest entry lists 4", tmp_path / "maps")
    shutil.rmtree(tmp_path / "sources/b")
    assert_rejected("contains the maps of other videos: b", tmp_path / "maps")
    assert score_differences(videos, boxes=write_box_table(tmp_path, "ab"))["entity_mass"].n == 1
    shutil.rmtree(tmp_path / "sources")
    assert_rejected("All sources of .* are missing", tmp_path / "new")
    update_manifest(videos, task="t2v")
    assert_rejected("contains videos from `vidsyn t2v`", tmp_path / "new")
    assert not (tmp_path / "new").exists()
