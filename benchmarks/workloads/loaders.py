"""Jobs that load the same windows through a DataLoader, including its startup."""

import os
from pathlib import Path

from torch.utils.data import DataLoader, Dataset, Subset

from drivegaze.torch import GazeClips
from loading import BaselineDataset
from workloads.shapes import StudyShape
from workloads.windows import LOAD_SIZE, WINDOW_LENGTH, sample_windows


def _load_all_items(items: Dataset) -> None:
    """The workers are forked, because spawned ones would import torch again during the measurement."""
    for _ in DataLoader(items, 4, num_workers=os.cpu_count() or 1, multiprocessing_context="fork"):
        pass


def load_with_gaze_clips(shape: StudyShape, seed: int, source: str) -> None:
    """Load the windows from `source`, which is a dataset or a pack."""
    items = GazeClips(source, WINDOW_LENGTH, LOAD_SIZE, hop=1, fixations=False)
    windows_per_clip, windows = shape.frame_count - WINDOW_LENGTH + 1, sample_windows(shape, seed)
    assert len(items) == shape.clip_count * windows_per_clip
    indices = [int(clip_id.removeprefix("clip")) * windows_per_clip + window[0] for clip_id, window in windows]
    _load_all_items(Subset(items, indices))


def load_with_baseline(shape: StudyShape, seed: int) -> None:
    windows = [(clip_id, window[0]) for clip_id, window in sample_windows(shape, seed)]
    _load_all_items(BaselineDataset(Path("baseline/clips"), windows, video_directory=Path("clips")))
