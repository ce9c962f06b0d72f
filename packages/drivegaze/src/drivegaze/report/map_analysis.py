"""The numbers in the report on a dataset that has gaze maps but no samples of individual subjects."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from scipy.special import entr

from drivegaze.dataset.clip import Clip
from drivegaze.report.analysis import CenterBias, CollisionEffect, compute_center_bias, compute_collision_effect
from drivegaze.report.gaze_traces import get_frame_times_s
from drivegaze.report.object_analysis import ObjectSummary
from drivegaze.report.sample_statistics import COLLISION_BIN_EDGES_S, GRID_SIZE, ONSET_BIN_EDGES_S, split_batches
from drivegaze.report.statistics import compute_mean, divide_or_nan
from drivegaze.utils.workers import WorkerPool

MAX_SAMPLED_CLIPS, EVEN_FRAME_COUNT = 300, 16
"""The number of sampled clips, and of evenly spaced maps per clip. Decoding all of a public dataset takes hours."""
MAP_MEASURES = ("spread_px", "entropy_bits", "center_distance_px")
_MAX_TASKS, _MIN_PARALLEL_CLIPS = 16, 16


@dataclass(frozen=True)
class ClipMapStatistics:
    """The statistics of the sampled maps of one clip. Pixels refer to `MapReport.width_px`."""

    blank_fraction: float
    """The fraction of the evenly spaced maps that are all zeros."""
    means: dict[str, float]
    """The mean of each of `MAP_MEASURES` over the evenly spaced maps that are not blank."""
    density: np.ndarray
    """(GRID_SIZE, GRID_SIZE): the mean of those maps, each with a sum of 1. All zeros if there is none."""
    collision_curves: np.ndarray
    """(bins, MAP_MEASURES): the measures of the map at the center of each bin of `COLLISION_BIN_EDGES_S`."""
    center_distances_px: np.ndarray
    """(bins,): the distance from the center of the frame at the center of each bin of `ONSET_BIN_EDGES_S`."""


@dataclass(frozen=True)
class MapReport:
    """The numbers that the report on maps shows. A section that the data cannot support is None or empty."""

    width_px: int
    """The most common clip width, to which distances are scaled."""
    clips: dict[str, ClipMapStatistics]
    """The sampled clips by id."""
    blank_fraction: float
    means: dict[str, float]
    """The mean of each of `MAP_MEASURES` over the sampled clips."""
    density: np.ndarray
    center_bias: CenterBias | None
    collision: dict[str, CollisionEffect]
    """The effect on each of `MAP_MEASURES`."""
    objects: list[ObjectSummary] = field(default_factory=list)
    """The gaze on objects, if the dataset has boxes."""


def analyze_maps(clips: list[Clip], seed: int, pool: WorkerPool) -> MapReport:
    """Analyze the maps of up to `MAX_SAMPLED_CLIPS` of `clips`, which are sampled with `seed`. All must have gaze."""
    width_px = Counter(clip.width for clip in clips).most_common(1)[0][0]
    indices = np.sort(np.random.default_rng(seed).permutation(len(clips))[:MAX_SAMPLED_CLIPS])
    sampled_clips = [clips[index] for index in indices]
    tasks = [(batch, width_px) for batch in split_batches(sampled_clips, _MAX_TASKS)]
    batches = pool.map(_analyze_batch, tasks, "Reading maps", small=len(sampled_clips) < _MIN_PARALLEL_CLIPS)
    results = [result for batch in batches for result in batch]
    density = np.sum([result.density for result in results], axis=0)
    distances_px = np.array([result.center_distances_px for result in results])
    curves = np.stack([result.collision_curves.T for result in results], 1)
    return MapReport(
        width_px,
        {clip.clip_id: result for clip, result in zip(sampled_clips, results, strict=True)},
        float(compute_mean(np.array([result.blank_fraction for result in results]))),
        {name: float(compute_mean(np.array([result.means[name] for result in results]))) for name in MAP_MEASURES},
        density,
        compute_center_bias(density, distances_px) if density.any() else None,
        {} if np.isnan(curves).all() else dict(zip(MAP_MEASURES, map(compute_collision_effect, curves), strict=True)),
    )


def _analyze_batch(task: tuple[list[Clip], int]) -> list[ClipMapStatistics]:
    clips, width_px = task
    return [_analyze_clip(clip, width_px) for clip in clips]


def _analyze_clip(clip: Clip, width_px: int) -> ClipMapStatistics:
    available_frames = np.setdiff1d(np.arange(clip.num_frames), clip.record.stored_missing or [])
    positions = np.linspace(0, len(available_frames) - 1, min(EVEN_FRAME_COUNT, len(available_frames)))
    even_frames, times_s = available_frames[np.rint(positions).astype(int)], get_frame_times_s(clip)
    has_collision = clip.collision_frame is not None and clip.collision_frame < clip.num_frames
    collision_time_s = times_s[clip.collision_frame] if has_collision else np.inf
    collision_frames = _find_bin_frames(times_s, clip.fps, COLLISION_BIN_EDGES_S + collision_time_s)
    onset_frames = _find_bin_frames(times_s, clip.fps, ONSET_BIN_EDGES_S)
    frames = np.intersect1d(np.concatenate([even_frames, collision_frames, onset_frames]), available_frames)
    maps = clip.float_maps(frames, (GRID_SIZE, GRID_SIZE)).astype(np.float64)
    densities = divide_or_nan(maps, maps.sum(axis=(1, 2), keepdims=True))
    measures = np.full((clip.num_frames + 1, len(MAP_MEASURES)), np.nan)  # the last row is for the index -1
    measures[frames] = measure_densities(densities, width_px, width_px * clip.height / clip.width)
    return ClipMapStatistics(
        float(compute_mean(np.isnan(measures[even_frames, 0]))),
        dict(zip(MAP_MEASURES, compute_mean(measures[even_frames]).tolist(), strict=True)),
        np.nan_to_num(compute_mean(densities[frames.searchsorted(even_frames)])),
        measures[collision_frames],
        measures[onset_frames, MAP_MEASURES.index("center_distance_px")],
    )


def _find_bin_frames(frame_times_s: np.ndarray, fps: float, edges_s: np.ndarray) -> np.ndarray:
    """Return the frame that is displayed at the center of each bin, or -1 outside the clip."""
    centers_s = (edges_s[:-1] + edges_s[1:]) / 2 + 1e-5  # a center is often exactly the start of a frame
    return np.where(centers_s < frame_times_s[-1] + 1 / fps, frame_times_s.searchsorted(centers_s, "right") - 1, -1)


def measure_densities(densities: np.ndarray, width_px: float, height_px: float) -> np.ndarray:
    """Return (maps, MAP_MEASURES) for `densities` (maps, GRID_SIZE, GRID_SIZE), each of which has a sum of 1."""
    offsets = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE - 0.5
    x_px, y_px = offsets * width_px, offsets * height_px
    variance = sum(
        marginal @ positions_px**2 - (marginal @ positions_px) ** 2
        for marginal, positions_px in ((densities.sum(axis=1), x_px), (densities.sum(axis=2), y_px))
    )
    center_distance_px = (densities * np.hypot(x_px, y_px[:, None])).sum(axis=(1, 2))
    entropy_bits = entr(densities).sum(axis=(1, 2)) / np.log(2)
    return np.column_stack([np.sqrt(np.maximum(variance, 0)), entropy_bits, center_distance_px])
