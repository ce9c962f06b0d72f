"""Measure the labeled accidents of `vidsyn n2a` with the miniature, one stage at a time. See README.md."""

import argparse
import json
from pathlib import Path

import anticipation
import chains
import labels
import vidsyn
from drivegaze.synthetic.categories import CATEGORY_SPECS
from study import SOURCE_SEED, TEST_SEED, open_study

SOURCE_COUNT, VIDEO_COUNT, TEST_COUNT = 140, 105, 150
RESULTS_PATH = Path(__file__).with_name("results.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="The directory that all stages read and write.")
    parser.add_argument("stage", choices=["insert", "labels", "anticipation", "chains", "continuations"])
    arguments = parser.parse_args()
    directory, stage = arguments.work_directory, arguments.stage
    sources, accidents = open_study(directory, SOURCE_SEED, SOURCE_COUNT), directory / "accidents"
    if stage == "insert":
        vidsyn.n2a("miniature", sources.path, accidents, split="all", insert=list(CATEGORY_SPECS), limit=VIDEO_COUNT)
        return
    if stage == "labels":
        result = labels.measure_insertions(accidents, sources)
    elif stage == "anticipation":
        result = anticipation.compare_training_sets(accidents, sources, open_study(directory, TEST_SEED, TEST_COUNT))
    elif stage == "chains":
        result = chains.measure_swaps(directory / "chains", sources)
    else:
        result = labels.measure_continuations(directory / "continuations", sources)
    print(json.dumps(result, indent=1))
    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    RESULTS_PATH.write_text(json.dumps(results | {stage: result}, indent=1) + "\n")


if __name__ == "__main__":
    main()
