"""Writing a synthetic study of any shape. It repeats a few noise videos, because rendering scenes would be slow."""

import os
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from drivegaze.synthetic.attention_model import ClipContent
from drivegaze.synthetic.pro_lab_export import write_export
from drivegaze.synthetic.recording import format_playlist_name, simulate_session
from drivegaze.synthetic.trajectories import FPS
from drivegaze.video import write_video
from workloads.shapes import StudyShape
from workloads.windows import WINDOW_LENGTH, format_clip_id

_UNIQUE_VIDEO_COUNT, _PLAYLIST_DURATION_S, _ROAD_USER_COUNT = 3, 600, 3
_CATEGORIES = ("car", "cyclist", "truck", "pedestrian")


def write_study(shape: StudyShape, seed: int) -> None:
    """Write a study to the working directory, in the layout of `drivegaze demo`."""
    rng, clip_ids = np.random.default_rng(seed), list(map(format_clip_id, range(shape.clip_count)))
    Path("logs").mkdir()
    for index, clip_id in enumerate(clip_ids):
        if index < _UNIQUE_VIDEO_COUNT:
            write_video(Path(f"clips/{clip_id}.mp4"), _generate_panning_frames(shape, rng), shape.fps)
        else:
            os.link(f"clips/{clip_ids[index % _UNIQUE_VIDEO_COUNT]}.mp4", f"clips/{clip_id}.mp4")
    clips_per_playlist, segments = _PLAYLIST_DURATION_S * shape.fps // shape.frame_count, []
    for playlist_id, start in enumerate(range(0, shape.clip_count, clips_per_playlist)):
        playlist, name = clip_ids[start : start + clips_per_playlist], format_playlist_name(playlist_id)
        segments += [(name, clip_id, index * shape.frame_count) for index, clip_id in enumerate(playlist)]
        for subject_id in range(shape.subject_count):
            if subject_id == 0 or shape.is_scattered:
                contents = [_sample_clip_content(shape, rng) for _ in playlist]
            session = simulate_session(seed, subject_id, playlist_id, contents, shape.size)
            write_export(Path(f"logs/{subject_id}-{playlist_id}.tsv"), session, has_units=subject_id % 2 == 0)
    table = pd.DataFrame(segments, columns=["playlist", "clip_id", "start_frame"])
    table.assign(num_frames=shape.frame_count, fps=shape.fps).to_csv("playlists.csv", index=False)
    categories = pd.Series(np.resize(_CATEGORIES, shape.clip_count))
    annotations = {
        "clip_id": clip_ids,
        "split": np.resize(["train", "test"], shape.clip_count),
        "accident_type": categories,
        "abnormal_frame": max(WINDOW_LENGTH, shape.frame_count // 2),
        "collision_frame": shape.frame_count - 2,
        "cause": "a " + categories + " turns",
        "collision": "the ego-car hits a " + categories,
        "prevention": "brake for the " + categories,
    }
    pd.DataFrame(annotations).to_csv("annotations.csv", index=False)


def _generate_panning_frames(shape: StudyShape, rng: np.random.Generator) -> list[np.ndarray]:
    height, width = shape.size
    panorama = cv2.resize(rng.integers(0, 256, (45, 90, 3), np.uint8), (width + shape.frame_count, height))
    return [panorama[:, frame : frame + width] for frame in range(shape.frame_count)]


def _sample_clip_content(shape: StudyShape, rng: np.random.Generator) -> ClipContent:
    """Return boxes that move linearly. They are sampled at `FPS`, the frame rate that the gaze simulation assumes."""
    frame_count, radius = shape.frame_count * FPS // shape.fps, 0.44 if shape.is_scattered else 0.2
    paths = np.linspace(*rng.uniform(0.5 - radius, 0.5 + radius, (2, 1 + _ROAD_USER_COUNT, 2)), frame_count)
    road_ahead, centers = paths[:, 0], paths[:, 1:]
    boxes = np.concatenate([centers - 0.05, centers + 0.05, np.ones((frame_count, _ROAD_USER_COUNT, 1))], axis=2)
    return ClipContent(boxes, 0, frame_count // 2, road_ahead)
