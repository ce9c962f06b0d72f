"""The synthetic studies of the experiment, their true boxes, and the swaps that are requested."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd

import drivegaze
from drivegaze.dataset.windows import select_window_ending_at
from drivegaze.formats.prompts import format_forward_prompt, swap_entity
from drivegaze.synthetic import write_study
from drivegaze.synthetic.categories import CATEGORY_SPECS

SOURCE_SIZE, WINDOW_FRAMES = (180, 320), 16


def build_study(directory: Path, clip_count: int, seed: int) -> None:
    """Write `directory`/study, its dataset, and a prompts table with one swap for each clip."""
    study = directory / "study"
    if not (study / "boxes.csv").exists():
        print(write_study(study, clips=clip_count, seed=seed, size=SOURCE_SIZE))
    tables = {"playlists": study / "playlists.csv", "annotations": study / "annotations.csv"}
    drivegaze.build_maps([study / "logs"], out=directory / "dataset", clips=study / "clips", maps=False, **tables)
    boxes = pd.read_csv(study / "boxes.csv")
    boxes[boxes.causal == 1].to_csv(directory / "entity_boxes.csv", index=False)
    write_swaps(study / "annotations.csv", directory / "swaps.csv")


def write_swaps(annotations_path: Path, output_path: Path) -> None:
    """Assign each category's clips the other categories in rotation, ordered so that each 20 rows cover all pairs."""
    clips = pd.read_csv(annotations_path)
    clips["rank_in_category"] = clips.groupby("entity").cumcount()
    with output_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["video", "prompt", "entity", "group"])
        for clip in clips.sort_values("rank_in_category", kind="stable").itertuples():
            other_categories = [category for category in CATEGORY_SPECS if category != clip.entity]
            new_category = other_categories[clip.rank_in_category % len(other_categories)]
            prompt = swap_entity(format_forward_prompt(clip.cause, clip.collision), clip.entity, new_category)
            writer.writerow([f"{clip.clip_id}.mp4", prompt, new_category, f"{clip.entity} to {new_category}"])


def get_collision_window(clip: drivegaze.Clip) -> list[int]:
    return select_window_ending_at(clip.collision_frame, WINDOW_FRAMES, clip.num_frames, clip.fps)


def read_entity_tracks(directory: Path, clips: list[drivegaze.Clip]) -> np.ndarray:
    """Return the causal entity's boxes in each clip's collision window, as (clips, frames, 4)."""
    boxes = pd.read_csv(directory / "entity_boxes.csv").set_index(["clip_id", "frame"])[["x0", "y0", "x1", "y1"]]
    keys = [(clip.clip_id, frame) for clip in clips for frame in get_collision_window(clip)]
    return boxes.loc[keys].to_numpy().reshape(len(clips), WINDOW_FRAMES, 4)
