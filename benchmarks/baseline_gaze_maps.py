"""The baseline for `drivegaze build-maps`: a typical lab script, with pandas and OpenCV in a process pool.

    python benchmarks/baseline_gaze_maps.py STUDY OUTPUT_DIRECTORY WIDTH HEIGHT WORKERS

It assumes the layout that `drivegaze demo` writes, and writes only the maps, without tables.
"""

import sys
from multiprocessing import Pool
from pathlib import Path

import cv2
import numpy as np
import pandas as pd


def read_gaze(path: Path, fps: int) -> pd.DataFrame:
    """Return the on-screen samples of a Pro Lab export, with their playlist, frame and normalized position."""
    log = pd.read_csv(path, sep="\t", low_memory=False)
    has_units = "Recording timestamp [ms]" in log
    time_us = log["Recording timestamp [ms]"] * 1000 if has_units else log["Recording timestamp"]
    onset_row = log.index[log["Event"] == "VideoStimulusStart"][0]
    x, y = (log[f"Gaze point {axis}" + " [DACS px]" * has_units] for axis in "XY")
    gaze = pd.DataFrame({"frame": (time_us - time_us[onset_row]) * fps // 10**6, "x": x / 1920, "y": y / 1080})
    is_on_screen = gaze.x.between(0, 1, "left") & gaze.y.between(0, 1, "left")
    return gaze[is_on_screen].assign(playlist=log["Event value"][onset_row])


def write_clip_maps(directory: Path, gaze: pd.DataFrame, playlist_frames: range, width: int, height: int) -> None:
    """Write a blurred histogram of `gaze` as a PNG file for each of `playlist_frames`."""
    directory.mkdir(parents=True)
    sample_frames = gaze.frame.to_numpy()
    columns, rows = (gaze.x.to_numpy() * width + 1e-3).astype(int), (gaze.y.to_numpy() * height + 1e-3).astype(int)
    for index, frame in enumerate(playlist_frames):
        counts = np.zeros((height, width), np.float32)
        np.add.at(counts, (rows[sample_frames == frame], columns[sample_frames == frame]), 1)
        blurred = cv2.GaussianBlur(counts, (0, 0), 21.2 * width / 1280, borderType=cv2.BORDER_CONSTANT)
        image = cv2.convertScaleAbs(blurred, alpha=255 / (float(blurred.max()) or 1))
        cv2.imwrite(str(directory / f"{index:06d}.png"), image)


def main(study: Path, output_directory: Path, width: int, height: int, worker_count: int) -> None:
    clips = list(pd.read_csv(study / "playlists.csv").itertuples())
    log_tasks, map_tasks = [(path, clips[0].fps) for path in sorted(study.glob("logs/*.tsv"))], []
    with Pool(worker_count, cv2.setNumThreads, (1,)) as pool:
        gaze_by_playlist = dict(list(pd.concat(pool.starmap(read_gaze, log_tasks, 1)).groupby("playlist")))
        for clip in clips:
            frames, gaze = range(clip.start_frame, clip.start_frame + clip.num_frames), gaze_by_playlist[clip.playlist]
            clip_gaze = gaze[gaze.frame.between(frames[0], frames[-1])]
            map_tasks.append((output_directory / f"clips/{clip.clip_id}/maps", clip_gaze, frames, width, height))
        pool.starmap(write_clip_maps, map_tasks, 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
