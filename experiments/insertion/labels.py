"""How often generated accidents are verified, and how often videos without the requested accident are."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

import drivegaze
import vidsyn
from drivegaze.formats.manifest import GeneratedVideo, read_manifest
from drivegaze.synthetic.categories import CATEGORY_SPECS
from drivegaze.video import read_frames
from study import create_detector, read_true_tracks, to_track
from vidsyn.generation.insertion import EntityPath
from vidsyn.generation.trajectories import RoadGeometry
from vidsyn.generation.verification import ApproachVerifier, PathVerifier
from vidsyn.tracking.geometry import compute_iou
from vidsyn_eval import labelled_windows

CATEGORIES, CONTEXT_COUNT, CONTINUATION_COUNT = list(CATEGORY_SPECS), 5, 10


def compute_mean_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Average over the frames in which both tracks have a box."""
    return float(np.nanmean(list(map(compute_iou, first, second, strict=True))))


def measure_insertions(directory: Path, sources: drivegaze.Dataset) -> dict[str, Any]:
    """Summarize the first attempts, and run the same check on videos that it must reject and on true accidents."""
    entries, detector, rng = read_manifest(directory), create_detector(), np.random.default_rng(0)
    true_tracks, accepted_counts, true_ious = read_true_tracks(sources), Counter[str](), []

    def create_label(category: str, track: np.ndarray, *videos: np.ndarray) -> Any:
        verifier = PathVerifier(partial(detector.detect_boxes, category), EntityPath(track, len(track) - 1))
        verifier.add_frames(*videos)
        return verifier.create_label()

    for entry in entries:
        clip, track = sources[entry.clip_id], to_track(entry.requested_boxes)
        source, frames = clip.frames(entry.source_frames), read_frames(directory / entry.video)
        region = read_frames(directory / entry.region.masks)[..., 0] > 0
        blurred = np.stack([cv2.GaussianBlur(frame, (0, 0), 6) for frame in frames])
        other_category = rng.choice([name for name in CATEGORIES if name != entry.entity])
        for name, category, video in (
            ("unedited", entry.entity, source),
            ("normal clip", entry.entity, read_frames(directory / entry.normal)),
            ("noise", entry.entity, np.where(region[..., None], rng.integers(0, 256, source.shape, np.uint8), source)),
            ("blurred", entry.entity, np.where(region[..., None], blurred, source)),
            ("another category", other_category, frames),
        ):
            accepted_counts[name] += create_label(category, track, video, source, region).rejection is None
        # A true accident has no source without its road user, so black frames are passed as one.
        indices = labelled_windows(clip, len(frames))[0].frames
        accident, true_track = clip.frames(indices), true_tracks[clip.clip_id][indices]
        label = create_label(clip.record.entity, true_track, accident, np.zeros_like(accident), np.zeros_like(region))
        true_ious += [compute_mean_iou(label.track, true_track)] if label.rejection is None else []
    table = pd.DataFrame([entry.model_dump() for entry in entries])
    path_ious = [_compute_path_iou(entry) for entry in entries if entry.verified]
    return {
        "videos": len(entries),
        "verified": len(path_ious),
        "by_category": table.groupby("entity").verified.sum().to_dict(),
        "by_trajectory": table.groupby("trajectory").verified.sum().to_dict(),
        "rejections": table.rejection.value_counts().to_dict(),
        "mean_iou_with_path": round(np.mean(path_ious), 3),
        "accepted_negatives": dict(accepted_counts),
        "accepted_true_accidents": len(true_ious),
        "mean_iou_with_true_boxes": round(np.mean(true_ious), 3),
    }


def _compute_path_iou(entry: GeneratedVideo) -> float:
    return compute_mean_iou(to_track(entry.boxes), to_track(entry.requested_boxes))


def measure_continuations(directory: Path, sources: drivegaze.Dataset) -> dict[str, Any]:
    """Run the check of `--continue` on true accidents, on true normal driving, and on the miniature's continuations."""
    detector, accepted_counts, window_counts = create_detector(), Counter[str](), Counter[str]()
    for clip in sources:
        for indices, is_accident in labelled_windows(clip, 16):
            frames, name = clip.frames(indices), "true accidents" if is_accident else "true normal driving"
            verifier = ApproachVerifier(
                partial(detector.detect_boxes, clip.record.entity), RoadGeometry(), CONTEXT_COUNT
            )
            verifier.add_frames(frames, frames[[CONTEXT_COUNT - 1] * 16], np.ones(frames.shape[:3], bool))
            accepted_counts[name] += verifier.create_label().rejection is None
            window_counts[name] += 1
    entries = vidsyn.n2a("miniature", sources.path, directory, split="all", continuation=True, limit=CONTINUATION_COUNT)
    accepted_counts["generated"], window_counts["generated"] = sum(entry.verified for entry in entries), len(entries)
    return {name: {"verified": accepted_counts[name], "videos": count} for name, count in window_counts.items()}
