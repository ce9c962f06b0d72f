"""Training on imported datasets in which some frames have no gaze map."""

import shutil

import cv2
import numpy as np

import drivegaze
from drivegaze.importers import import_dataset
from helpers.studies import write_indexed_video
from vidsyn.generation.sources import Source, find_window
from vidsyn.settings import load_preset
from vidsyn.training.data.dataset import find_examples


def test_windows_use_only_frames_with_maps(tmp_path, preset):
    write_indexed_video(tmp_path / "clips/a.mp4", 12)
    shutil.copy(tmp_path / "clips/a.mp4", tmp_path / "clips/b.mp4")
    (tmp_path / "clips/captions.csv").write_text("video,cause,collision_frame\na,ice,\nb,fog,5\n")
    for name in "ab":
        (directory := tmp_path / "gaze" / name / "maps").mkdir(parents=True)
        for frame in set(range(12)) - {4, 10, 11}:
            cv2.imwrite(str(directory / f"{frame}.png"), np.eye(36, 64, dtype=np.uint8))
    import_dataset("videos", tmp_path / "clips", tmp_path / "out", gaze_root=tmp_path / "gaze", workers=1)
    dataset = drivegaze.open(tmp_path / "out")
    examples = find_examples(dataset, load_preset(preset), [2])[2]
    assert [example.windows[:, 0].tolist() for example in examples] == [[0, 5, 6], [2]]
    windows = [find_window(Source("", clip), load_preset(preset).video, at_collision=True) for clip in dataset]
    assert [window.frame_indices for window in windows] == [[6, 7, 8, 9], [2, 3, 4, 5]]
