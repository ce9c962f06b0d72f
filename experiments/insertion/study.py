"""The synthetic studies of the experiment, of which the miniature and its detector have seen no scene."""

from pathlib import Path

import numpy as np
import pandas as pd

import drivegaze
from drivegaze.formats.boxes import CORNER_COLUMNS
from drivegaze.formats.manifest import Boxes
from drivegaze.importers import import_dataset
from drivegaze.synthetic import write_study
from vidsyn.generation.verification import CandidateDetector
from vidsyn_eval import Settings
from vidsyn_eval.scorers.registry import open_detector

SOURCE_SEED, TEST_SEED, SIZE = 1001, 1003, (180, 320)


def open_study(directory: Path, seed: int, clip_count: int) -> drivegaze.Dataset:
    """Return the study of `seed` below `directory`, which is rendered if it is missing. It needs no gaze."""
    study, dataset = directory / f"study-{seed}", directory / f"dataset-{seed}"
    if not dataset.exists():
        write_study(study, clips=clip_count, subjects=1, seed=seed, size=SIZE)
        import_dataset("videos", study / "clips", dataset, annotations=study / "annotations.csv")
    return drivegaze.open(dataset)


def read_true_tracks(dataset: drivegaze.Dataset) -> dict[str, np.ndarray]:
    """Return the causal entity's track (frames, 4) in each clip of a study."""
    boxes = pd.read_csv(get_boxes_path(dataset)).query("causal == 1").set_index(["clip_id", "frame"])
    return {
        clip.clip_id: boxes.loc[clip.clip_id, list(CORNER_COLUMNS)].reindex(range(clip.num_frames)).to_numpy()
        for clip in dataset
    }


def get_boxes_path(dataset: drivegaze.Dataset) -> Path:
    return dataset.path.with_name(dataset.path.name.replace("dataset", "study")) / "boxes.csv"


def to_track(boxes: Boxes) -> np.ndarray:
    return np.array([box or [np.nan] * 4 for box in boxes])


def create_detector() -> CandidateDetector:
    return CandidateDetector(open_detector(Settings(detector="synthetic")))
