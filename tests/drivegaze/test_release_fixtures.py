"""Datasets, packs and videos that release 0.2.0 wrote."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import drivegaze
from drivegaze import InputError
from drivegaze.dataset.footage import FootageRejectionReason
from drivegaze.packs import Pack, write_pack
from drivegaze.utils.exclusions import Exclusion
from drivegaze.validation import validate
from drivegaze.video import read_frames, write_video
from helpers.studies import decode_frame_indices, make_indexed_frames, make_random_gaze, read_file_contents, write_log

FIXTURES = Path(__file__).parents[1] / "fixtures/release_0_2_0"


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "release")


@pytest.mark.parametrize(
    ("name", "expected_lengths"),
    [("built", {"a": 6, "delayed": 25}), ("imported", {"b": 4})],
    ids=["built", "imported"],
)
def test_dataset_and_pack_open_with_the_same_frames_and_maps(root, name, expected_lengths):
    expected_maps = np.load(root / "expected_maps.npz")
    for dataset in (drivegaze.open(root / name), Pack(root / f"{name}_pack")):
        assert {clip.clip_id: clip.num_frames for clip in dataset} == expected_lengths
        for clip in dataset:
            assert decode_frame_indices(clip.frames(size=(18, 32))) == list(range(clip.num_frames))
            assert np.abs(clip.maps(size=(18, 32)).astype(int) - expected_maps[clip.clip_id]).max() <= 1
    assert write_pack(root / name, root / f"{name}_pack", workers=1).frame_count == sum(expected_lengths.values())


def test_hd_video_keeps_its_colors():
    assert np.abs(read_frames(FIXTURES / "hd.mp4").astype(int) - (220, 30, 60)).max() <= 3


def test_upgrade_records_the_footage_of_an_import(root):
    result = validate(root / "imported", workers=1)
    assert result.valid and "drivegaze upgrade" in str(result)
    assert drivegaze.upgrade_dataset(root / "imported").identified == ["b"]
    result, upgraded = validate(root / "imported", workers=1), read_file_contents(root / "imported")
    assert result.valid and not result.notes
    assert (
        not drivegaze.upgrade_dataset(root / "imported").identified
        and read_file_contents(root / "imported") == upgraded
    )


@pytest.mark.parametrize(
    "upgrade", [drivegaze.upgrade_dataset, lambda path: drivegaze.build_maps([], path, maps=False)]
)
def test_built_dataset_gains_its_footage_without_logs(root, upgrade):
    points = drivegaze.open(root / "built")["a"].points()
    upgrade(root / "built")
    assert drivegaze.open(root / "built")["a"].points().equals(points)
    write_video(root / "clips/a.mp4", make_indexed_frames(6)[::-1], 30)
    with pytest.raises(InputError, match="is not the footage"):
        drivegaze.open(root / "built")["a"].frames()


def test_upgrade_rejects_a_video_that_was_already_replaced(root):
    write_video(root / "clips/a.mp4", make_indexed_frames(6), 25)
    expected = Exclusion("a", FootageRejectionReason.MISMATCH, "25 fps, not 30")
    assert expected in drivegaze.upgrade_dataset(root / "built").rejected


def test_gaze_that_ignored_the_audio_offset_is_reported_until_it_is_aligned_again(root):
    (rejection,) = drivegaze.upgrade_dataset(root / "built").rejected
    assert (rejection.item, rejection.reason) == ("delayed", FootageRejectionReason.SHIFTED_GAZE)
    assert "shifted by 0.50 s" in rejection.detail
    (problem,) = validate(root / "built", workers=1).problems
    assert problem.places == ["delayed.mp4 (0.50 s)"]
    log = write_log(root / "new.tsv", [("delayed", 1.5, make_random_gaze(5))], subject="P02")
    with pytest.raises(InputError, match="earlier logs again"):
        drivegaze.build_maps(log, root / "built", maps=False)
    drivegaze.build_maps([root / "log.tsv", log], root / "built", maps=False)
    assert validate(root / "built", workers=1).valid
