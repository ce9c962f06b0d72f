"""Train the miniature and the detector of synthetic road users, one stage at a time. See README.md."""

import argparse
from pathlib import Path

lazy import torch

import scenes
lazy import assembly
lazy import denoiser
lazy import detector
lazy import vae

_BATCH_SIZES = {"vae": 16, "image": 256, "video": 16, "refine": 16, "detector": 96}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="The directory that all stages read and write.")
    parser.add_argument("stage", choices=["render", *_BATCH_SIZES, "base"], help="The stage to run.")
    parser.add_argument("--shards", type=int, default=80, help="The number of shards of 100 scenes to render or read.")
    parser.add_argument("--seed", type=int, default=1000, help="The seed of the scenes.")
    parser.add_argument("--seconds", type=float, default=300, help="The duration of a training stage.")
    parser.add_argument("--batch-size", type=int, help="The batch size. Each stage's default suits a GPU.")
    arguments = parser.parse_args()
    directory, stage = arguments.work_directory, arguments.stage
    if stage == "render":
        scenes.render_shards(directory, arguments.seed, arguments.shards)
    elif stage == "base":
        assembly.write_base_model(directory)
    else:
        torch.manual_seed(0)
        schedule = arguments.shards, arguments.batch_size or _BATCH_SIZES[stage], arguments.seconds
        if stage == "vae":
            vae.train_vae(directory, *schedule)
        elif stage == "detector":
            detector.train_detector(directory, *schedule)
        else:
            denoiser.train_denoiser(directory, stage, *schedule)


if __name__ == "__main__":
    main()
