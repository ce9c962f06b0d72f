"""Swaps over three windows: whether the new road user persists, and how much the frames differ at the seams."""

from pathlib import Path
from typing import Any

import numpy as np

import drivegaze
import vidsyn
from drivegaze.formats.prompts import swap_entity
from drivegaze.synthetic.categories import CATEGORY_SPECS
from drivegaze.video import read_frames
from study import create_detector, get_boxes_path
from vidsyn.generation.chaining import plan_windows
from vidsyn.settings import load_preset
from vidsyn.tracking.geometry import get_center

SWAP_COUNT, FRAME_COUNT = 10, 38


def measure_swaps(directory: Path, sources: drivegaze.Dataset) -> list[dict[str, Any]]:
    """Swap each clip's causal entity for the next category, in the region of its true boxes."""
    categories, settings, detector = list(CATEGORY_SPECS), load_preset("miniature"), create_detector()
    lines = ["video,prompt"]
    for clip in list(sources)[:SWAP_COUNT]:
        new_category = categories[categories.index(clip.record.entity) - 1]
        lines.append(f'{clip.clip_id},"{swap_entity(clip.prompt, clip.record.entity, new_category)}"')
    (table := directory.with_suffix(".csv")).write_text("\n".join(lines))
    options = {"prompts": table, "box": get_boxes_path(sources), "seconds": FRAME_COUNT / 30, "split": "all"}
    spans, results = plan_windows(FRAME_COUNT, settings.video.frames, settings.context_frame_count), []
    starts = [span.frames.start + span.overlap for span in spans]
    for entry in vidsyn.edit("miniature", sources.path, directory, **options):
        frames, region = read_frames(directory / entry.video), read_frames(directory / entry.region.masks)[..., 0] > 0
        differences = np.abs(np.diff(frames.astype(np.int16), axis=0)).mean(axis=3)
        is_seam, seam_ratios = np.isin(np.arange(1, FRAME_COUNT), starts), {}
        for name, mask in (("seam_ratio", np.ones_like(region)), ("seam_ratio_in_region", region)):
            values = differences.mean(axis=(1, 2), where=mask[1:])
            seam_ratios[name] = round(float(values[is_seam].mean() / values[~is_seam].mean()), 2)
        is_detected = [
            any(mask[*(get_center(box)[::-1] * mask.shape).astype(int)] for box in candidates.boxes)
            for candidates, mask in zip(detector.detect_boxes(entry.entity, frames), region, strict=True)
        ]
        fractions = [round(float(part.mean()), 2) for part in np.split(np.array(is_detected), starts[1:])]
        results.append({"entity": entry.entity, "detected_fraction_by_window": fractions, **seam_ratios})
    return results
