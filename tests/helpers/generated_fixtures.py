"""Output directories in the format of `vidsyn edit` and `vidsyn n2a`, created without a model."""

import json

import cv2
import numpy as np

from drivegaze.formats.generated_videos import write_mp4, write_png_sequence
from drivegaze.formats.manifest import MANIFEST_FILE, GeneratedVideo, RegionRecord, SamplerRecord
from drivegaze.video import read_frames

SOURCE_FRAME_INDICES = [2, 3, 4, 5]
SOURCE_SIZE, MODEL_SIZE = (33, 47), (16, 24)
CHANGED_BOX = (0.5, 0.5, 1.0, 1.0)


def write_generated_videos(directory, sources, *, is_local=False, fps=30, changed_box=CHANGED_BOX):
    """Write a video for each item of `sources`, which maps video names to clip ids, and return their directory.

    Each video equals its source, except that it is inverted inside `changed_box`, given in fractions of the frame.
    """
    output_directory, lines = directory / "made", []
    for seed, (name, clip) in enumerate(sources.items()):
        if not (source := directory / "sources" / clip).exists():
            coarse = np.random.default_rng(seed).integers(0, 100, (10, 3, 4, 3), np.uint8)
            write_png_sequence(source, np.stack([cv2.resize(frame, SOURCE_SIZE[::-1]) for frame in coarse]))
        frames = read_frames(source, SOURCE_FRAME_INDICES, None if is_local else MODEL_SIZE)
        if changed_box:
            left, top, right, bottom = np.rint(np.multiply(changed_box, frames.shape[2:0:-1] * 2)).astype(int)
            frames[:, top:bottom, left:right] ^= 255
        if is_local:
            write_png_sequence(output_directory / "masks" / name, np.full(frames.shape[:3], 255, np.uint8))
        write_mp4(output_directory / f"{name}.mp4", frames, fps, is_local)
        entry = GeneratedVideo(
            video=f"{name}.mp4",
            task="n2a",
            prompt="a truck turns, resulting in that the ego-car hits a truck",
            source=str(source),
            clip_id=clip,
            source_frames=SOURCE_FRAME_INDICES,
            seed=seed,
            sampler=SamplerRecord(name="ddim", steps=2, guidance=1, strength=0.5),
            checkpoint="0",
            region=RegionRecord(origin="box", masks=f"masks/{name}") if is_local else None,
        )
        lines.append(entry.model_dump_json() + "\n")
    (output_directory / MANIFEST_FILE).write_text("".join(lines))
    return output_directory


def update_manifest(directory, **changes):
    """Set the fields in `changes` in every entry of the manifest in `directory`."""
    entries = [json.loads(line) | changes for line in (directory / MANIFEST_FILE).read_text().splitlines()]
    (directory / MANIFEST_FILE).write_text("".join(json.dumps(entry) + "\n" for entry in entries))
