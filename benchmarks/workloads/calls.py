"""Jobs that call drivegaze's Python API."""

from pathlib import Path

import cv2
import numpy as np
import pandas  # noqa: F401 - pyarrow would import it during the measurement, whereas the baselines import it before

import drivegaze
from drivegaze.builder import build_maps
from drivegaze.logs import read_log
from workloads.shapes import StudyShape
from workloads.windows import LOAD_SIZE, sample_windows


def read_logs(shape: StudyShape, seed: int) -> None:
    for path in Path("logs").iterdir():
        list(read_log(path))


def build_dataset(shape: StudyShape, seed: int) -> None:
    build_maps("logs", "api-dataset", clips="clips", playlists="playlists.csv", annotations="annotations.csv")


def check_maps_match(shape: StudyShape, seed: int) -> None:
    """Exit unless up to 200 evenly spaced maps are within one gray level of the baseline's."""
    names = drivegaze.open("dataset").frames["map"]
    for name in names[:: len(names) // 200 + 1]:
        actual, expected = (cv2.imread(f"{root}/{name}", cv2.IMREAD_GRAYSCALE) for root in ("dataset", "baseline"))
        if (difference := cv2.absdiff(actual, expected).max()) > 1:
            raise SystemExit(f"{name} differs from the baseline's map by {difference} gray levels.")


def load_maps(shape: StudyShape, seed: int) -> None:
    dataset = drivegaze.open("dataset")
    for clip_id, window in sample_windows(shape, seed):
        dataset[clip_id].maps(window, LOAD_SIZE)


def load_frames(shape: StudyShape, seed: int) -> None:
    dataset = drivegaze.open("dataset")
    for clip_id, window in sample_windows(shape, seed):
        dataset[clip_id].frames(window, LOAD_SIZE)


def write_scores(shape: StudyShape, seed: int) -> None:
    """Write a random score for every frame, as the input of `vidsyn-eval anticipation`."""
    table = drivegaze.open("dataset").frames[["clip_id", "frame"]]
    table.assign(score=np.random.default_rng(seed).random(len(table))).to_csv("scores.csv", index=False)
