"""Sources and arguments for generating with a tiny mask-conditioned model."""

import cv2
import numpy as np

from drivegaze.formats.generated_videos import write_png_sequence
from drivegaze.video import write_video

SOURCE_SIZE = (40, 60)


def write_sources(directory, fps_by_name=None):
    """Write clips of 30 smooth, random frames: by default the frame directories `a` and `b`."""
    for seed, (name, fps) in enumerate((fps_by_name or {"a": None, "b": None}).items()):
        coarse = np.random.default_rng(seed).integers(0, 200, (30, 2, 3, 3), np.uint8)
        frames = [cv2.resize(frame, SOURCE_SIZE[::-1]) for frame in coarse]
        if fps:
            write_video(directory / name, frames, fps)
        else:
            write_png_sequence(directory / name, frames)
    return directory


def get_model_arguments(tiny_model):
    """Return the keyword arguments that select an item of the fixture `tiny`, without training it."""
    return {"run": tiny_model.preset, "overrides": dict(tiny_model.overrides), "steps": 2, "device": "cpu"}
