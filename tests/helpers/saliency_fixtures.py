"""A small synthetic gaze dataset for the saliency tests."""

import numpy as np

import drivegaze
from helpers.studies import write_indexed_video, write_log

FRAME_COUNT, SIZE = 15, (36, 64)
GAZE_Y_PX = {"a": 300, "b": 500, "c": 800, "t1": 400, "t2": 600}


def build_gaze_dataset(root, clip_ids, annotations=None):
    """Build 1.5 s clips at 10 fps. The gaze of three subjects moves right on each frame, and skips frame 5 of `a`."""

    def make_trial(clip_id, subject):
        def get_position(times_s):
            x = 100 + 100 * np.floor(times_s * 10 + 1e-6) + 30 * subject
            is_missing = (clip_id == "a") & (abs(times_s - 0.55) < 0.07)
            return np.where(is_missing, np.nan, x), GAZE_Y_PX[clip_id] + 20 * subject

        return clip_id, 1.5, get_position

    for clip_id in clip_ids:
        write_indexed_video(root / "clips" / f"{clip_id}.mp4", FRAME_COUNT, 10)
    logs = [
        write_log(root / f"{i}.tsv", [make_trial(clip_id, i) for clip_id in clip_ids], subject=f"P{i}", rate_hz=100)
        for i in range(3)
    ]
    if annotations:
        (root / "annotations.csv").write_text(annotations)
    options = {"annotations": annotations and root / "annotations.csv", "sigma_px": 2, "labels": "log"}
    drivegaze.build_maps(logs, root / "dataset", clips=root / "clips", maps=False, workers=1, **options)
    return drivegaze.open(root / "dataset")
