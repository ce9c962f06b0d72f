"""Accident anticipation, trained on generated pairs, on pairs without a road user and on true accidents."""

import runpy
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import drivegaze
import vidsyn
from drivegaze.formats.manifest import read_manifest
from drivegaze.importers import import_dataset
from drivegaze.video import read_frames
from vidsyn.generation.plan import NORMAL_CLIPS
from vidsyn_eval import anticipation_metrics, labelled_windows, source_clip

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/anticipation.py"))
TRAINING_SEEDS = range(3)


def read_windows(clips: Iterable[drivegaze.Clip]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the videos, whether each ends in a collision, and each one's source clip."""
    windows = [(clip, *window) for clip in clips for window in labelled_windows(clip, EXAMPLE["WINDOW_LENGTH"])]
    videos = np.stack([clip.frames(indices, EXAMPLE["FRAME_SIZE"]) for clip, indices, _ in windows])
    return videos, np.array([flag for *_, flag in windows]), [source_clip(clip) for clip, *_ in windows]


def write_control_videos(accidents: Path, directory: Path) -> None:
    """Copy the verified videos, with each region noised to strength 0.4 and redrawn instead of given a road user.

    From pure noise the miniature would draw one under any prompt, since each of its training masks contained one.
    """
    entries, model = [entry for entry in read_manifest(accidents) if entry.verified], vidsyn.load("miniature")
    for entry in (entry for entry in entries if not (directory / entry.video).exists()):
        source = read_frames(entry.source, entry.source_frames)
        result = model.edit(source, "an empty road", editor="noise", strength=0.4, guidance=1, seed=entry.seed)
        replace(result, region=read_frames(accidents / entry.region.masks)[..., 0] > 0).save(directory / entry.video)
    (directory / "manifest.jsonl").write_text("".join(f"{entry.model_dump_json()}\n" for entry in entries))
    if not (directory / NORMAL_CLIPS).exists():
        (accidents / NORMAL_CLIPS).copy(directory / NORMAL_CLIPS)


def compare_training_sets(accidents: Path, sources: drivegaze.Dataset, test: drivegaze.Dataset) -> dict[str, Any]:
    """Return each training set's AUC on the true accidents and normal driving of `test`, for each training seed."""
    write_control_videos(accidents, controls := accidents.with_name("controls"))
    training_sets: dict[str, list[drivegaze.Clip]] = {
        name: list(drivegaze.open(import_dataset("n2a", videos, videos.with_name(f"{videos.name}-pairs")).dataset))
        for name, videos in (("generated", accidents), ("without a road user", controls))
    }
    training_sets["true"] = [sources[name] for name in sorted(set(map(source_clip, training_sets["generated"])))]
    videos, is_accident, groups = read_windows(test)
    collision_frames, results = [videos.shape[1] - 1 if flag else None for flag in is_accident], {}
    for name, clips in training_sets.items():
        training_videos, targets, _ = read_windows(clips)
        models = (EXAMPLE["train"](training_videos, targets, seed) for seed in TRAINING_SEEDS)
        metrics = (
            anticipation_metrics(EXAMPLE["score"](model, videos), collision_frames, 30, groups) for model in models
        )
        aucs = [round(100 * item["auc"].value, 1) for item in metrics]
        results[name] = {"pairs": int(targets.sum()), "auc": aucs, "mean": round(np.mean(aucs), 1)}
    return results | {"test_accidents": int(is_accident.sum()), "test_normal": int((~is_accident).sum())}
