"""Statistics of a dataset's gaze samples, by clip. Distances are fractions of the frame width."""

from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.gaze.maps import to_pixel_indices
from drivegaze.report.agreement import compute_dispersion, compute_leave_one_out_nss, compute_offsets
from drivegaze.report.gaze_traces import TRACE_COLUMNS, compute_gaze_traces, get_frame_times_s, is_saccade
from drivegaze.report.statistics import compute_binned_means, compute_mean, divide_or_nan
from drivegaze.utils.workers import WorkerPool

BIN_WIDTH_S = 0.2
COLLISION_BIN_EDGES_S = np.arange(-15, 11) * BIN_WIDTH_S
"""Edges of the time bins relative to the collision."""
ONSET_BIN_EDGES_S = np.arange(0, 21) * BIN_WIDTH_S
"""Edges of the time bins relative to the start of the clip."""
COLLISION_MEASURES = ("agreement", "baseline_nss", "dispersion", "saccades")
TRIAL_MEASURES = ("agreement", "baseline_nss", "offset_x", "offset_y")
"""`agreement` is the leave-one-out NSS, and `baseline_nss` is its chance level."""
GRID_SIZE = 96
BASELINE_MAX_CLIPS, BASELINE_POINT_COUNT, BASELINE_POINTS_PER_FRAME = 200, 20_000, 16
_MAX_TASKS, _MIN_PARALLEL_FRAMES = 64, 30_000

Item = TypeVar("Item")
_IndexedClips = list[tuple[int, Clip]]


@dataclass(frozen=True)
class ClipStatistics:
    """The gaze statistics of one clip."""

    clip_id: str
    presentations: np.ndarray
    """(trials,): the presentation ids."""
    trial_measures: np.ndarray
    """(trials, TRIAL_MEASURES)"""
    collision_curves: np.ndarray
    """(COLLISION_MEASURES, bins): the mean of each measure in the bins of `COLLISION_BIN_EDGES_S`."""
    center_distances: np.ndarray
    """(bins,): the mean distance from the center of the frame in the bins of `ONSET_BIN_EDGES_S`."""


@dataclass(frozen=True)
class SampleStatistics:
    """The statistics of all clips that have gaze samples."""

    clips: list[ClipStatistics]
    density: np.ndarray
    """(GRID_SIZE, GRID_SIZE): the count of gaze points in each cell of a grid over the frame."""


@dataclass(frozen=True)
class _BaselinePoints:
    """Gaze points from many clips, which represent where subjects look regardless of the content."""

    clip_indices: np.ndarray
    points: np.ndarray

    def sample_points(self, clip_index: int, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Sample points from clips other than `clip_index`, or from that clip if there are no others."""
        rows = np.flatnonzero(self.clip_indices != clip_index)
        points = self.points[rows] if len(rows) else self.points
        return points[rng.integers(len(points), size=shape)] if len(points) else np.full((*shape, 2), np.nan)


def compute_sample_statistics(clips: list[Clip], seed: int, pool: WorkerPool) -> SampleStatistics:
    """Compute the statistics of those `clips` that have samples. `seed` affects only the chance level."""
    indexed_clips = list(enumerate(clip for clip in clips if clip.record.gaze_row_group is not None))
    if not indexed_clips:
        return SampleStatistics([], np.zeros((GRID_SIZE, GRID_SIZE), np.int64))
    is_small = sum(clip.num_frames for _, clip in indexed_clips) < _MIN_PARALLEL_FRAMES
    baseline_indices = np.sort(np.random.default_rng(seed).permutation(len(indexed_clips))[:BASELINE_MAX_CLIPS])
    tasks = split_batches([indexed_clips[index] for index in baseline_indices], pool.count)
    sample_baseline = partial(_sample_baseline, seed, BASELINE_POINT_COUNT // len(baseline_indices))
    clip_indices, points = zip(*pool.map(sample_baseline, tasks, "Sampling gaze", small=is_small), strict=True)
    analyze_batch = partial(_analyze_batch, _BaselinePoints(np.concatenate(clip_indices), np.concatenate(points)), seed)
    results = list(
        pool.map(analyze_batch, split_batches(indexed_clips, _MAX_TASKS), "Comparing subjects", small=is_small)
    )
    density = np.sum([result.density for result in results], axis=0)
    return SampleStatistics([clip for result in results for clip in result.clips], density)


def split_batches(clips: list[Item], max_batches: int) -> list[list[Item]]:
    """Split `clips` into at most `max_batches`, because every batch sends the dataset's index to a worker."""
    batch_size = -(-len(clips) // max_batches)
    return [clips[start : start + batch_size] for start in range(0, len(clips), batch_size)]


def _sample_baseline(seed: int, points_per_clip: int, clips: _IndexedClips) -> tuple[np.ndarray, np.ndarray]:
    """Return the clip indices and coordinates of `points_per_clip` random non-saccade points of each of `clips`."""
    clip_indices, sampled_points = [], []
    for clip_index, clip in clips:
        points = _drop_nan(compute_gaze_traces(clip.samples(TRACE_COLUMNS), clip.num_frames).non_saccade_points)
        rng = np.random.default_rng([seed, clip_index, 1])
        sampled_points.append(rng.choice(points, points_per_clip if len(points) else 0))
        clip_indices.append(np.full(len(sampled_points[-1]), clip_index))
    return np.concatenate(clip_indices), np.concatenate(sampled_points)


def _drop_nan(points: np.ndarray) -> np.ndarray:
    return points[~np.isnan(points[..., 0])]


def _analyze_batch(baseline: _BaselinePoints, seed: int, clips: _IndexedClips) -> SampleStatistics:
    results, density = [], np.zeros((GRID_SIZE, GRID_SIZE), np.int64)
    for clip_index, clip in clips:
        rng = np.random.default_rng([seed, clip_index, 2])
        baseline_points = baseline.sample_points(clip_index, (clip.num_frames, BASELINE_POINTS_PER_FRAME), rng)
        result, points = _analyze_clip(clip, baseline_points)
        results.append(result)
        np.add.at(density, (to_pixel_indices(points[:, 1], GRID_SIZE), to_pixel_indices(points[:, 0], GRID_SIZE)), 1)
    return SampleStatistics(results, density)


def _analyze_clip(clip: Clip, baseline_points: np.ndarray) -> tuple[ClipStatistics, np.ndarray]:
    """Return the statistics of `clip`, and its non-saccade points as fractions of the frame size."""
    samples = clip.samples(TRACE_COLUMNS)
    traces = compute_gaze_traces(samples, clip.num_frames)
    points, size_xy = traces.non_saccade_points, np.array([clip.width, clip.height], np.float64)
    points_px, is_other_subject = points * size_xy, traces.subjects[:, None] != traces.subjects
    sigma_px, _ = clip.dataset.metadata.parameters.kernel.resolve_for_width(clip.width)
    scores = compute_leave_one_out_nss(points_px, is_other_subject, baseline_points * size_xy, size_xy, sigma_px)
    offsets = compute_offsets(points_px, is_other_subject) / clip.width
    trial_measures = np.column_stack([*map(compute_mean, scores), offsets])

    frame_times_s = get_frame_times_s(clip)
    curves = np.full((len(COLLISION_MEASURES), len(COLLISION_BIN_EDGES_S) - 1), np.nan)
    if clip.collision_frame is not None and clip.collision_frame < clip.num_frames:
        frames = samples["frame"].to_numpy()
        saccade_counts = np.bincount(frames, is_saccade(samples), clip.num_frames)
        saccade_fractions = divide_or_nan(saccade_counts, np.bincount(frames, minlength=clip.num_frames))
        dispersion = compute_dispersion(points_px, is_other_subject) / clip.width
        measures = *(compute_mean(nss, axis=1) for nss in scores), dispersion, saccade_fractions
        times_s = frame_times_s - frame_times_s[clip.collision_frame]
        curves[:] = [_bin_by_time(times_s, values, COLLISION_BIN_EDGES_S) for values in measures]
    distances = compute_mean(np.hypot(*np.moveaxis(points_px - size_xy / 2, -1, 0)), axis=1) / clip.width
    distances = _bin_by_time(frame_times_s, distances, ONSET_BIN_EDGES_S)
    return ClipStatistics(clip.clip_id, traces.presentations, trial_measures, curves, distances), _drop_nan(points)


def _bin_by_time(times_s: np.ndarray, values: np.ndarray, edges_s: np.ndarray) -> np.ndarray:
    # Frames often start exactly on an edge, where rounding errors would decide the bin without the small shift.
    return compute_binned_means(edges_s.searchsorted(times_s + 1e-5, "right") - 1, values, len(edges_s) - 1)
