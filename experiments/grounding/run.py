"""Run one stage of the experiment on whether gaze improves the miniature's token selection. See README.md."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import drivegaze
import vidsyn
from drivegaze.formats.prompts import find_main_entity
from features import extract_features
from study import WINDOW_FRAMES, build_study, get_collision_window
from summary import write_summary
from variants import VARIANTS, run_variant
from vidsyn.generation.regions import locate_tokens
from vidsyn.settings import load_preset

TRAINING_SEED, HELD_OUT_SEED = 1003, 1001


def extract_all_features(work_directory: Path, overrides: dict[str, str]) -> None:
    model = vidsyn.load("miniature", overrides=overrides | {"train.precision": "fp32"})
    for study_name, name in (("training", "prompted"), ("held-out", "prompted"), ("held-out", "unprompted")):
        clips = list(drivegaze.open(work_directory / study_name / "dataset"))
        extract_features(model, clips, work_directory / study_name / name, is_prompted=name == "prompted")


def write_token_boxes(work_directory: Path, name: str) -> Path:
    """Convert a variant's token scores to a boxes table, by the rule that `vidsyn edit` applies to its own CTS."""
    threshold, rows = load_preset("miniature").sampling.region_token_threshold, []
    clips = drivegaze.open(work_directory / "held-out/dataset").select("all")
    for clip, scores in zip(clips, np.load(work_directory / "variants" / f"{name}.npz")["prompted"], strict=True):
        track = locate_tokens(scores, WINDOW_FRAMES, threshold, find_main_entity(clip.prompt))
        rows += [(clip.clip_id, frame, *box) for frame, box in zip(get_collision_window(clip), track, strict=True)]
    path = work_directory / "variants" / f"{name}.csv"
    pd.DataFrame(rows, columns=["clip_id", "frame", "x0", "y0", "x1", "y1"]).to_csv(path, index=False)
    return path


def generate_swaps(work_directory: Path, name: str, limit: int | None) -> None:
    """Swap the held-out entities. The shipped miniature has the CTS of `gaze`, so that variant gets no boxes."""
    held_out, boxes = work_directory / "held-out", None if name == "gaze" else write_token_boxes(work_directory, name)
    options = {"prompts": held_out / "swaps.csv", "split": "all", "box": boxes, "limit": limit}
    vidsyn.edit("miniature", held_out / "dataset", work_directory / "edits" / name, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="The directory that all stages read and write.")
    parser.add_argument("stage", choices=["studies", "features", "train", "swaps", "summary"], help="The stage to run.")
    parser.add_argument("variant", nargs="?", choices=VARIANTS, default="gaze", help="For `train` and `swaps`.")
    parser.add_argument("--clips", type=int, nargs=2, default=(400, 60), help="The training and held-out clip counts.")
    parser.add_argument("--base", help="For `features`: a retrained miniature, in place of the built-in one.")
    parser.add_argument("--steps", type=int, default=1000, help="For `train`: the number of steps.")
    parser.add_argument("--limit", type=int, help="For `swaps`: the number of swaps. Each 20 cover all pairs.")
    arguments = parser.parse_args()
    directory = arguments.work_directory.resolve()
    match arguments.stage:
        case "studies":
            build_study(directory / "training", arguments.clips[0], TRAINING_SEED)
            build_study(directory / "held-out", arguments.clips[1], HELD_OUT_SEED)
        case "features":
            extract_all_features(directory, {"model.pretrained": arguments.base} if arguments.base else {})
        case "train":
            run_variant(directory, arguments.variant, arguments.steps)
        case "swaps":
            generate_swaps(directory, arguments.variant, arguments.limit)
        case "summary":
            write_summary(directory)


if __name__ == "__main__":
    main()
