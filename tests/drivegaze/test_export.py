"""Exporting gaze maps and fixation masks as PNG files. All gaze is synthetic."""

import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import drivegaze
from drivegaze import InputError, export
from drivegaze.export import ExportExclusionReason, export_maps
from drivegaze.packs import Pack, write_pack
from drivegaze.report import write_overlay, write_report
from drivegaze.utils.exclusions import Exclusion
from drivegaze.validation import validate
from helpers import dataset_fixtures
from helpers.oracles import compute_reference_map
from helpers.studies import read_file_contents


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return dataset_fixtures.build_gaze_dataset(tmp_path_factory.mktemp("built"))


def read_images(directory):
    names = sorted(path.name for path in directory.iterdir())
    assert names == [f"{index:06}.png" for index in range(len(names))]
    return np.stack([cv2.imread(str(directory / name), cv2.IMREAD_UNCHANGED) for name in names])


def test_cli_writes_maps_that_match_the_definition(dataset, tmp_path):
    options = "--size 80x45 --sigma 9 --subject S002 --split train --window 100 --fixations-only"
    command = [Path(sys.executable).with_name("drivegaze"), "export", dataset, "--out", tmp_path, *options.split()]
    assert "126 images of 2 clips" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    samples = drivegaze.open(dataset)["a"].points().query("subject == 'S002' and event == 'fixation'")
    maps = read_images(tmp_path / "a/maps")
    assert maps.shape == (42, 45, 80) and not (tmp_path / "slow").exists()
    for frame_index, actual in enumerate(maps):
        window = samples[(samples.frame - frame_index).abs() <= 1]
        assert (
            np.abs(
                actual - compute_reference_map(window.x, window.y, dataset_fixtures.CLIP_SIZE, 9, size=(45, 80))
            ).max()
            <= 1
        )


def test_parallel_export_equals_serial_and_masks_can_be_added(dataset, tmp_path, monkeypatch):
    export_maps(dataset, tmp_path / "serial", workers=1)
    monkeypatch.setattr(export, "_FRAMES_PER_TASK", 25)
    monkeypatch.setattr(export, "_MIN_PARALLEL_FRAMES", 0)
    export_maps(dataset, tmp_path / "parallel", workers=2)
    assert read_file_contents(tmp_path / "serial") == read_file_contents(tmp_path / "parallel")
    export_maps(dataset, tmp_path / "serial", masks=True, workers=1)
    fixations = drivegaze.open(dataset)["a"].points().query("event == 'fixation'")[["frame", "x", "y"]]
    expected_pixels = {(frame, int(y * 180 + 1e-3), int(x * 320 + 1e-3)) for frame, x, y in fixations.to_numpy(float)}
    masks = read_images(tmp_path / "serial/a/fixation")
    assert set(map(tuple, np.argwhere(masks))) == expected_pixels and np.unique(masks).tolist() == [0, 255]


def test_repeated_export_adds_missing_clips_and_rejects_other_settings(dataset, tmp_path):
    export_maps(dataset, tmp_path, (9, 16), split="test")
    summary = export_maps(dataset, tmp_path, (9, 16))
    assert (summary.clip_count, summary.existing_clip_count) == (2, 1)
    assert "Skipped 1 clip from" in str(summary)
    snapshot = read_file_contents(tmp_path)
    for output_directory, options, message in (
        (tmp_path, {"size": (9, 16), "sigma_px": 3}, "other settings"),
        (tmp_path / "a", {}, "did not write"),
        (tmp_path / "new", {"masks": True, "sigma_px": 3}, "--masks cannot be combined with --sigma"),
        (tmp_path / "new", {"subjects": ["Nobody"]}, "no subject Nobody"),
        (tmp_path / "new", {"sigma_px": 0}, "sigma must"),
    ):
        with pytest.raises(InputError, match=message):
            export_maps(dataset, output_directory, **options)
    assert read_file_contents(tmp_path) == snapshot and not (tmp_path / "new").exists()


def test_clips_without_the_selected_subject_are_excluded(dataset, tmp_path):
    summary = export_maps(dataset, tmp_path, (9, 16), subjects=["S002"])
    assert summary.exclusions == [Exclusion("slow", ExportExclusionReason.NO_SELECTED_SUBJECT)]
    assert "Excluded slow (no gaze of the selected subjects)." in str(summary)


def test_precomputed_maps_are_aligned_and_a_corrupt_clip_is_excluded(tmp_path):
    dataset = dataset_fixtures.write_precomputed_dataset(tmp_path)
    with pytest.raises(InputError, match="no gaze samples"):
        export_maps(dataset, tmp_path / "out", sigma_px=3)
    assert export_maps(dataset, tmp_path / "out").exclusions == [Exclusion("unseen", ExportExclusionReason.NO_GAZE)]
    assert dataset_fixtures.find_peak(
        read_images(tmp_path / "out/pictures/maps")[12]
    ) == dataset_fixtures.get_gaze_position(12)
    shutil.rmtree(tmp_path / "out/pictures")
    (tmp_path / "tree/maps/0015.png").write_text("not an image")
    _, exclusion = export_maps(dataset, tmp_path / "out").exclusions
    assert (exclusion.item, exclusion.reason) == ("pictures", ExportExclusionReason.UNREADABLE)
    assert "0015.png" in exclusion.detail and not (tmp_path / "out/pictures").exists()


def test_size_accepts_numpy_integers(dataset, tmp_path):
    export_maps(dataset, tmp_path, tuple(np.array([18, 32])), split="test")
    assert export_maps(dataset, tmp_path, (18, 32), split="test").existing_clip_count == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: export_maps("dataset", "out", sigma_px="9"), "`sigma_px` must be a number or None, got str"),
        (lambda: write_pack("dataset", "out", quality=0.9), "`quality` must be an integer or None, got float"),
        (lambda: Pack(None), "`path` must be a string or a path"),
        (lambda: write_report("dataset", "a.html", seed="1"), "`seed` must be an integer"),
        (lambda: write_overlay("dataset", 3, "out"), "`clip_ids` must be a string or a sequence"),
        (lambda: validate("dataset", roots="clips"), "`roots` must be a mapping"),
    ],
)
def test_entry_points_reject_wrong_argument_types(call, message):
    with pytest.raises(TypeError, match=message):
        call()
