"""The random windows that a job and its baseline both read."""

import numpy as np

from workloads.shapes import StudyShape

WINDOW_LENGTH, WINDOW_COUNT, LOAD_SIZE = 16, 64, (224, 224)


def format_clip_id(index: int) -> str:
    return f"clip{index:04}"


def sample_windows(shape: StudyShape, seed: int) -> list[tuple[str, range]]:
    """Return the clip id and the frame indices of `WINDOW_COUNT` windows."""
    rng = np.random.default_rng(seed)
    clip_ids = map(format_clip_id, rng.integers(shape.clip_count, size=WINDOW_COUNT))
    starts = rng.integers(shape.frame_count - WINDOW_LENGTH + 1, size=WINDOW_COUNT)
    return [(clip_id, range(start, start + WINDOW_LENGTH)) for clip_id, start in zip(clip_ids, starts, strict=True)]
