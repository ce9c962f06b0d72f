"""Run `vidsyn-eval entity` on the clips that prepare.py wrote, and print how often it accepts each condition.

python experiments/entity_judge/calibrate.py WORK_DIRECTORY/test --out results.json
"""

import argparse
import csv
import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from drivegaze.formats.boxes import rasterize_boxes, read_boxes
from drivegaze.formats.clip_ids import ClipIdResolver
from drivegaze.formats.generated_videos import write_png_sequence
from drivegaze.synthetic.categories import CATEGORY_SPECS
from vidsyn_eval import Scores, Settings, evaluate

FRAME_COUNT, MASK_SIZE = 16, (360, 640)
CLIP_COUNTS = {
    "true": 30,
    "large_region": 30,
    "jaad": 15,
    "smears": 20,
    "blurred": 10,
    "noise": 5,
    "jaad_blurred": 5,
    "removed": 15,
}
"""The clips judged in each condition. The judge should accept the first three conditions and reject the others."""
OTHER_NOUNS = ("deer", "tractor")


def link_videos(split_directory: Path, condition: str, clip_count: int, directory: Path) -> list[dict[str, str]]:
    """Link evenly spaced videos of `condition` into `directory`, write their masks, and return their table's rows."""
    tables = split_directory / ("smear_sources" if condition == "smears" else condition)
    videos = split_directory / "smears" if condition == "smears" else tables / "videos"
    with (tables / "prompts.csv").open() as file:
        rows = list(csv.DictReader(file))
    rows = [rows[index] for index in np.unique(np.linspace(0, len(rows) - 1, clip_count).round().astype(int))]
    boxes = read_boxes(tables / "boxes.csv", ClipIdResolver(row["video"] for row in rows))
    (directory / "videos").mkdir()
    for name in (row["video"] for row in rows):
        (directory / "videos" / f"{name}.mp4").symlink_to((videos / f"{name}.mp4").resolve())
        write_png_sequence(
            directory / name,
            rasterize_boxes(boxes.get_frame_boxes(name, range(FRAME_COUNT)), MASK_SIZE) * np.uint8(255),
        )
    # The windows of one JAAD clip are not independent, so the intervals treat them as one source clip.
    return [row | {"mask": row["video"], "clip_id": "_".join(row["video"].split("_")[:2])} for row in rows]


def score_videos(directory: Path, rows: list[dict[str, str]], settings: Settings) -> Scores:
    with (directory / "prompts.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return evaluate(directory / "videos", ["entity"], prompts=directory / "prompts.csv", settings=settings)


def calibrate_condition(split_directory: Path, condition: str, clip_count: int, settings: Settings) -> dict:
    with tempfile.TemporaryDirectory() as name:
        rows = link_videos(split_directory, condition, clip_count, directory := Path(name))
        scores = score_videos(directory, rows, settings)
        nouns = OTHER_NOUNS if condition in ("true", "jaad") else ()
        noun_scores = [score_videos(directory, [row | {"entity": noun} for row in rows], settings) for noun in nouns]
    verdicts = {video.video: video.verdicts["entity"] for video in scores.videos}
    pairs = [(row["entity"], verdicts[row["video"]]) for row in rows]
    return {
        "clips": len(rows),
        "accepted": sum(requested == verdict for requested, verdict in pairs),
        "interval": [round(scores["entity"].low, 1), round(scores["entity"].high, 1)],
        # The five categories share one set of classes, so one verdict decides the requests for all four others.
        "other_category_requests": (len(CATEGORY_SPECS) - 1) * len(rows),
        "other_category_accepted": sum(
            verdict in CATEGORY_SPECS and verdict != requested for requested, verdict in pairs
        ),
        "other_noun_requests": len(nouns) * len(rows),
        "other_noun_accepted": round(sum(video.values["entity"] for run in noun_scores for video in run.videos) / 100),
        "verdicts": dict(sorted(Counter(f"{requested} as {verdict}" for requested, verdict in pairs).items())),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("split_directory", type=Path, help="The directory of one split that prepare.py wrote.")
    parser.add_argument("--out", type=Path, required=True, help="Write the results to this JSON file.")
    parser.add_argument("--judge-model", default=Settings.judge_model, help="The model to calibrate.")
    parser.add_argument("--condition", choices=CLIP_COUNTS, action="append", help="Judge only these conditions.")
    arguments = parser.parse_args()
    settings, results = Settings(judge_model=arguments.judge_model), {"model": arguments.judge_model}
    for condition in arguments.condition or CLIP_COUNTS:
        results[condition] = calibrate_condition(arguments.split_directory, condition, CLIP_COUNTS[condition], settings)
        print(condition, results[condition], flush=True)
        arguments.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
