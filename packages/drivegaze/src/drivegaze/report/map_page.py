"""The report's page for a dataset that has gaze maps but no samples of individual subjects."""

from typing import Any

import numpy as np

from drivegaze.dataset.reader import Dataset
from drivegaze.report import charts, map_analysis
from drivegaze.report.map_analysis import MapReport
from drivegaze.report.sample_statistics import COLLISION_BIN_EDGES_S
from drivegaze.report.thumbnails import Thumbnail, render_map_thumbnail

_EXAMPLE_COUNT = 4
_MEASURE_LABELS = dict(
    zip(map_analysis.MAP_MEASURES, ("spread (px)", "entropy (bits)", "distance from center (px)"), strict=True)
)


def get_map_variables(dataset: Dataset, report: MapReport) -> dict[str, Any]:
    """Return the variables of the template `maps.html`."""
    gaze_clips = [clip for clip in dataset if clip.has_gaze]
    missing_count = sum(len(clip.record.stored_missing or ()) for clip in gaze_clips)
    urls = charts.plot_center_bias(report.center_bias, report.density, gaze_clips)
    for measure, label in _MEASURE_LABELS.items():
        values = np.array([statistics.means[measure] for statistics in report.clips.values()])
        urls[f"histogram_{measure}"] = charts.plot_histogram(label, values)
        if effect := report.collision.get(measure):
            urls[measure] = charts.plot_curve(COLLISION_BIN_EDGES_S, effect.curve, label, "time from collision (s)")
    return {
        "map_analysis": map_analysis,
        "measure_labels": _MEASURE_LABELS,
        "charts": urls,
        "clip_count": len(dataset),
        "gaze_clip_count": len(gaze_clips),
        "clips_without_gaze": [clip.clip_id for clip in dataset if not clip.has_gaze],
        "missing_fraction": missing_count / sum(clip.num_frames for clip in gaze_clips),
        "sampled_clips": [dataset[clip_id] for clip_id in report.clips],
        "examples": _render_examples(dataset, report),
    }


def _render_examples(dataset: Dataset, report: MapReport) -> dict[str, dict[str, Thumbnail]]:
    """Return the thumbnails of the clips with the lowest and the highest spread, by heading and clip id."""
    spreads_px = {clip_id: statistics.means["spread_px"] for clip_id, statistics in report.clips.items()}
    clip_ids = sorted((name for name, spread in spreads_px.items() if not np.isnan(spread)), key=spreads_px.__getitem__)
    middle = (len(clip_ids) + 1) // 2
    groups = {"Lowest spread": clip_ids[:middle], "Highest spread": clip_ids[middle:][::-1]}
    return {
        heading: {clip_id: render_map_thumbnail(dataset[clip_id]) for clip_id in group[:_EXAMPLE_COUNT]}
        for heading, group in groups.items()
        if group
    }
