"""Synthetic videos, maps and tables for the evaluation tests, and a runner for `vidsyn-eval`."""

import csv

import cv2
import numpy as np
from typer.testing import CliRunner

from drivegaze.formats.manifest import MANIFEST_FILE, GeneratedVideo, SamplerRecord
from drivegaze.video import write_video
from vidsyn_eval.cli import app

PROMPT = "a pedestrian runs out, resulting in that ego-car hits a pedestrian"


def run_eval_command(*arguments):
    """Run `vidsyn-eval` in this process, assert that it succeeds, and return the result."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def patch_class_detector(monkeypatch, detect):
    """Replace the network of a detector with fixed classes by `detect(detector, frames, query)`."""
    monkeypatch.setattr(
        "vidsyn_eval.models.detectors.ClassDetector.detect_queries",
        lambda detector, frames, queries: [detect(detector, frames, query) for query in queries],
    )


def make_panning_video(seed, count=10, size=(32, 48), step_px=1):
    """Return `count` frames of a smooth random image that moves left by `step_px` per frame."""
    height, width = size[0], size[1] + count * step_px
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    image = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
    return np.stack([image[:, index * step_px :][:, : size[1]] for index in range(count)])


def write_frame_directory(directory, images):
    """Write RGB or grayscale `images` as numbered PNG files, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        cv2.imwrite(str(directory / f"{index:06d}.png"), image[..., ::-1] if image.ndim == 3 else image)
    return directory


def write_videos(directory, seeds, **options):
    """Write a panning video `v<seed>.mp4` for each seed, and return `directory`."""
    for seed in seeds:
        write_video(directory / f"v{seed}.mp4", make_panning_video(seed, **options), 30)
    return directory


def make_gaze_map(x, y, size=(90, 160)):
    """Return a uint8 gaze map with one Gaussian at (x, y), in fractions of the width and height."""
    rows, columns = np.indices(size)
    squared_distances = (columns + 0.5 - x * size[1]) ** 2 + (rows + 0.5 - y * size[0]) ** 2
    return np.rint(255 * np.exp(-squared_distances / (2 * (size[1] / 60) ** 2))).astype(np.uint8)


def write_prompts(path, rows):
    """Write the dicts in `rows` as a prompts table, and return `path`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_manifest(directory, entries):
    """Write a manifest of `entries`, with defaults for the required fields, and return `directory`."""
    sampler = SamplerRecord(name="ddim", steps=2, guidance=1, strength=0.5)
    defaults = {"task": "edit", "prompt": PROMPT, "seed": 0, "sampler": sampler, "checkpoint": "0"}
    lines = [GeneratedVideo(**defaults | entry).model_dump_json() + "\n" for entry in entries]
    (directory / MANIFEST_FILE).write_text("".join(lines))
    return directory
