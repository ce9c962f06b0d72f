"""Measure `--detector synthetic`: its recall of the held-out causal entities, and its acceptance of failed edits."""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from torchvision.ops import box_iou

import drivegaze
from drivegaze.formats.manifest import read_manifest
from drivegaze.formats.prompts import find_main_entity
from drivegaze.video import read_frames
from study import get_collision_window, read_entity_tracks
from vidsyn_eval import Settings
from vidsyn_eval.models.detectors import Detector
from vidsyn_eval.scorers.registry import open_detector

_ENTITY_IOU, _REGION_IOU = 0.5, 0.2
"""A new entity need not fill its region, so a smaller overlap counts as accepting an edit."""


def compute_hit_rate(detector: Detector, frames: np.ndarray, category: str, track: np.ndarray, min_iou: float) -> float:
    """Return the fraction of the frames with a detection of `category` that overlaps the frame's box in `track`."""
    detections = detector.detect(frames, detector.build_query(category))
    frame_regions = detector.select_regions(category, category, detections, detections)
    overlaps = (
        box_iou(torch.tensor(regions.paper).double().view(-1, 4), torch.tensor(box)[None])
        for regions, box in zip(frame_regions, track, strict=True)
    )
    return float(np.mean([(overlap >= min_iou).any().item() for overlap in overlaps]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("held_out_directory", type=Path, help="The held-out study that run.py wrote.")
    parser.add_argument("smears_directory", type=Path, help="Local edits that show no recognizable road user.")
    arguments, detector = parser.parse_args(), open_detector(Settings(detector="synthetic"))
    clips = drivegaze.open(arguments.held_out_directory / "dataset").select("all")
    recalls = [
        compute_hit_rate(
            detector, clip.frames(get_collision_window(clip)), find_main_entity(clip.prompt), track, _ENTITY_IOU
        )
        for clip, track in zip(clips, read_entity_tracks(arguments.held_out_directory, clips), strict=True)
    ]
    print(f"recall: {np.mean(recalls):.1%} of the frames of {len(clips)} clips")
    rates = []
    for entry in read_manifest(arguments.smears_directory):
        frames, masks = (read_frames(arguments.smears_directory / name) for name in (entry.video, entry.region.masks))
        rectangles = np.array([cv2.boundingRect(np.ascontiguousarray(mask[..., 0])) for mask in masks])
        track = np.hstack([rectangles[:, :2], rectangles[:, :2] + rectangles[:, 2:]]) / (masks.shape[2:0:-1] * 2)
        rates.append(compute_hit_rate(detector, frames, entry.entity, track, _REGION_IOU))
    print(f"smears accepted: {np.mean(rates):.1%} of the frames of {len(rates)} clips")


if __name__ == "__main__":
    main()
