"""Compare the duration of the paper's full training schedule in vidsyn and in the baseline, on this machine's device.

    uv run benchmarks/training.py --preset small
    uv run benchmarks/training.py --preset paper --clips 64 --steps 40 --set train.compile=true     # on an 80 GB GPU

Both run the real training loop for a few steps per stage on synthetic clips. The times are then extrapolated to 6,492
clips and 3 x 10,000 steps: caching per frame and per text, training per step, and the pause for a checkpoint (in vidsyn
including validation) per 1,000 steps. Loading and compilation are counted once.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch

import baseline_training
import drivegaze
from drivegaze.synthetic import write_study
from random_models import write_random_models
from training_flops import PAPER_CLIPS, TEXTS_PER_CLIP, count_frames_per_clip
from vidsyn.runs import STAGES, Run
from vidsyn.settings import Settings, load_preset, parse_assignment
from vidsyn.training.data.cache import FrameCache, TextCache
from vidsyn.training.data.cache_plan import create_cache_plan
from vidsyn.training.data.sampler import TrainingSampler, create_samplers
from vidsyn.training.devices import create_accelerator
from vidsyn.training.pipeline import prepare_trainer
from vidsyn.training.step import TrainStep
from vidsyn.training.trainer import Trainer

PAPER = load_preset("paper").train
WARM_UP_STEPS = 3
Seconds = dict[str, float]


@contextmanager
def record_call_times(owner: type, method: str) -> Iterator[list[tuple[float, float]]]:
    """Yield a list that receives the start and end time of each call of `method`."""
    intervals, original = [], getattr(owner, method)

    def call_timed(*arguments: Any) -> Any:
        start_time, result = time.perf_counter(), original(*arguments)
        intervals.append((start_time, time.perf_counter()))
        return result

    with patch.object(owner, method, call_timed):
        yield intervals


def measure_stages(trainer: Trainer, samplers: list[TrainingSampler]) -> Seconds:
    """Train each stage briefly, and extrapolate its duration to the paper's schedule."""
    seconds = defaultdict[str, float](float)
    for sampler in samplers:
        sampler.validation_specs = list(islice(cycle(sampler.validation_specs), PAPER.watch_clips))
        start_time = time.perf_counter()
        with record_call_times(TrainStep, "__call__") as steps:
            trainer.train_stage(sampler, 0)
        ends = [end for _, end in steps[WARM_UP_STEPS - 1 :]]
        step = statistics.mean(later - earlier for earlier, later in pairwise(ends))
        seconds[f"stage {sampler.stage}"] = (PAPER.steps - WARM_UP_STEPS) * step
        seconds["pauses"] += (time.perf_counter() - ends[-1]) * PAPER.steps / PAPER.checkpoint_every
        seconds["starting"] += ends[0] - start_time
    return seconds


def measure_vidsyn(dataset: drivegaze.Dataset, settings: Settings, directory: Path) -> Seconds:
    """Return the extrapolated seconds of each phase of vidsyn's training."""
    start_time, samplers = time.perf_counter(), create_samplers(dataset, settings, STAGES)
    check_s = time.perf_counter() - start_time
    with (
        record_call_times(FrameCache, "locate") as locate_intervals,
        record_call_times(FrameCache, "fill") as frames,
        record_call_times(TextCache, "fill") as texts,
    ):
        trainer, samplers = prepare_trainer(
            create_accelerator(), Run(directory), settings, samplers, directory / "cache"
        )
    frames_s, texts_s = (
        sum(end - start for start, end in intervals) for intervals in (locate_intervals + frames, texts)
    )
    load_s = time.perf_counter() - start_time - check_s - frames_s - texts_s
    plan = create_cache_plan(samplers, trainer.features.moments.by_window)
    if plan.latents != plan.clip_tokens or len(plan.latents) < len(dataset):
        raise SystemExit("Pass enough --steps for stage 2 to sample every clip, and a backbone with a 2D VAE.")
    seconds_per_frame = frames_s / sum(len(frames) for _, frames in plan.latents)
    seconds_per_clip = (
        check_s / len(dataset)
        + count_frames_per_clip(settings) * seconds_per_frame
        + TEXTS_PER_CLIP * texts_s / len(plan.texts)
    )
    seconds = measure_stages(trainer, samplers)
    return seconds | {"starting": seconds["starting"] + load_s, "cache": PAPER_CLIPS * seconds_per_clip}


def measure_baseline(dataset: drivegaze.Dataset, settings: Settings, directory: Path) -> Seconds:
    """Return the extrapolated seconds of each phase of the baseline's training."""
    start_time, settings = time.perf_counter(), settings.apply_overrides(baseline_training.SETTINGS)
    with baseline_training.create_trainer(create_accelerator(), Run(directory), settings) as trainer:
        load_s = time.perf_counter() - start_time
        seconds = measure_stages(trainer, create_samplers(dataset, settings, STAGES))
    return seconds | {"starting": seconds["starting"] + load_s, "cache": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="small", help="The preset to train.")
    parser.add_argument("--clips", type=int, default=8, help="The number of synthetic clips.")
    parser.add_argument("--steps", type=int, default=8, help="Steps per stage, of which the first three are warm-up.")
    parser.add_argument("--random-weights", action="store_true", help="Read only model.pretrained's configurations.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Override a setting.")
    options = parser.parse_args()
    step_settings = dict.fromkeys(("train.steps", "train.checkpoint_every", "train.watch_every"), options.steps)
    settings = load_preset(options.preset).apply_overrides(dict(map(parse_assignment, options.set)))
    settings = settings.apply_overrides(step_settings | {"train.split": "all"})
    with tempfile.TemporaryDirectory() as temporary_directory:
        study = Path(temporary_directory, "study")
        if options.random_weights:
            settings = settings.apply_overrides(
                write_random_models(settings.model.pretrained, settings.clip.model, Path(temporary_directory))
            )
        write_study(study, clips=options.clips, subjects=3, size=(720, 1280))
        tables = {name: study / f"{name}.csv" for name in ("playlists", "annotations")}
        drivegaze.build_maps(study / "logs", study / "dataset", clips=study / "clips", maps=False, **tables)
        dataset, rows, losses = drivegaze.open(study / "dataset"), {}, []
        for name, measure in (("baseline", measure_baseline), ("vidsyn", measure_vidsyn)):
            (directory := Path(temporary_directory, measure.__name__)).mkdir()
            rows[name] = measure(dataset, settings, directory)
            losses.append(pd.read_json(Run(directory).log, lines=True).loss)
            if torch.cuda.is_available():
                print(f"{name}: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB of {torch.cuda.get_device_name()}")
                torch.cuda.reset_peak_memory_stats()
    print(f"The losses of the two implementations differ by at most {(losses[0] / losses[1] - 1).abs().max():.2%}.")
    columns = ["starting", "cache", "stage 0", "stage 1", "stage 2", "pauses"]
    print(f"| hours | {' | '.join(columns)} | total | speedup |\n" + "|---" * (len(columns) + 3) + "|")
    for name, seconds in rows.items():
        total = sum(seconds.values())
        cells = " | ".join(f"{value / 3600:.2f}" for value in (*map(seconds.get, columns), total))
        print(f"| {name} | {cells} | {sum(next(iter(rows.values())).values()) / total:.2f}x |")


if __name__ == "__main__":
    main()
