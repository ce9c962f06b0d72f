"""The baselines that come from other clips: the center bias, and the negative samples of shuffled AUC."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import DatasetHandle
from drivegaze.gaze.maps import to_pixel_indices
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import Size
from vidsyn_eval.metrics.center_bias import GRID_SIZE, fit_center_bias
from vidsyn_eval.metrics.sampling import select_evenly_spaced
from vidsyn_eval.saliency.accumulator import FrameSkipReason

logger = logging.getLogger(__name__)

MAX_CLIPS = 500
MAX_FRAMES = 8_000
MAX_NEGATIVES = 50_000
FOLD_COUNT = 10
_SMALL_JOB_CLIPS = 40

_ClipReader = Callable[[Clip, int], np.ndarray]
"""A function of a clip and of the number of clips among which `MAX_FRAMES` and `MAX_NEGATIVES` are divided."""


@dataclass(frozen=True, eq=False)
class SplitBaselines:
    """The baselines of an entire split, which therefore do not depend on the clips that a model predicted."""

    fit_description: str
    """The clips that the center bias was fitted on, as the protocol stores it."""
    fold_by_clip: dict[str, int]
    """The fold of each scored clip that was also used for fitting. It is scored against the fit without that fold."""
    bias_by_fold: dict[int | None, np.ndarray]
    """The center bias without each fold. The key None holds the fit on all clips."""
    fixations: np.ndarray
    """The sampled fixations (count, 2) of the split: x and y, as fractions of the frame."""
    rows_by_clip: dict[str, slice]

    def get_center_bias(self, clip_id: str) -> np.ndarray | None:
        """Return the density of `GRID_SIZE` fitted without `clip_id`, or None if there is no other clip."""
        return self.bias_by_fold.get(self.fold_by_clip.get(clip_id))

    def get_negatives(self, clip_id: str, size: Size) -> np.ndarray:
        """Return the fixations of all clips except `clip_id`, as sorted flat indices into a map of `size`."""
        fixations = np.delete(self.fixations, self.rows_by_clip.get(clip_id, slice(0)), axis=0)
        return np.sort(compute_flat_indices(fixations, size))


def compute_flat_indices(positions: np.ndarray, size: Size) -> np.ndarray:
    """Convert `positions` (count, 2), x and y in fractions of the frame, to flat indices into a map of `size`."""
    return to_pixel_indices(positions[:, 1], size[0]) * size[1] + to_pixel_indices(positions[:, 0], size[1])


def read_fixation_samples(clip: Clip) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the frame indices, (x, y) positions and subject indices of the fixation samples, in frame order."""
    samples = clip.read_points(0, clip.num_frames)
    samples = samples.filter_rows(samples.rows["fixation"])
    frames = np.arange(clip.num_frames).repeat(np.diff(samples.starts))
    return frames, np.stack([samples.rows["x"], samples.rows["y"]], axis=1), samples.rows["subject"]


@lru_cache(maxsize=2)  # a training loop scores the same split after every epoch
def build_baselines(handle: DatasetHandle, split: str, workers: int | None) -> SplitBaselines:
    """Fit the center bias on the split "train" (all clips if it is empty), and sample the fixations of `split`."""
    dataset = handle.open()
    scored_clips = [clip for clip in dataset.select(split) if clip.has_maps]
    training_clips = [clip for clip in dataset if clip.has_maps and clip.split == "train"]
    bias_clips = training_clips or [clip for clip in dataset if clip.has_maps]
    fixation_clips = [clip for clip in scored_clips if clip.has_fixations]
    with WorkerPool(workers) as pool:
        densities = _read_clips(_compute_mean_density, handle, bias_clips, pool, "the center bias")
        fixations = _read_clips(_sample_fixations, handle, fixation_clips, pool, "the negatives of shuffled AUC")
    overlapping_ids = [clip.clip_id for clip in scored_clips if clip.clip_id in densities]
    fold_by_clip = {clip_id: index % FOLD_COUNT for index, clip_id in enumerate(overlapping_ids)}
    bias_by_fold = {}
    for fold in (None, *set(fold_by_clip.values())):
        if clip_ids := [clip_id for clip_id in densities if fold is None or fold_by_clip.get(clip_id) != fold]:
            bias_by_fold[fold] = fit_center_bias(np.array([densities[clip_id] for clip_id in clip_ids]))
    offsets = np.cumsum([0, *map(len, fixations.values())]).tolist()
    return SplitBaselines(
        f"{len(densities):,} clips of the {'split train' if training_clips else 'dataset'}"
        + ", without the scored clip" * bool(fold_by_clip),
        fold_by_clip,
        bias_by_fold,
        np.concatenate([np.empty((0, 2), np.float32), *fixations.values()]),
        {clip_id: slice(*offsets[index : index + 2]) for index, clip_id in enumerate(fixations)},
    )


def _read_clips(
    reader: _ClipReader, handle: DatasetHandle, clips: Sequence[Clip], pool: WorkerPool, purpose: str
) -> dict[str, np.ndarray]:
    """Apply `reader` to up to `MAX_CLIPS` evenly spaced `clips`, and return the nonempty results by clip id."""
    clips = [clips[index] for index in select_evenly_spaced(len(clips), MAX_CLIPS)]
    # Rendering maps from gaze samples is fast, whereas precomputed maps must be decoded.
    is_small_job = len(clips) <= _SMALL_JOB_CLIPS and all(clip.has_points for clip in clips)
    tasks = [(reader, handle, clip.clip_id, len(clips)) for clip in clips]
    results = list(pool.map(_run_read_task, tasks, f"Reading gaze for {purpose}", small=is_small_job))
    if exclusions := [result for result in results if isinstance(result, Exclusion)]:
        if len(exclusions) == len(clips):
            raise InputError(exclusions[0].detail)
        clip_ids = format_truncated_list(exclusion.item for exclusion in exclusions)
        logger.warning(f"Clips with unreadable gaze are excluded from {purpose}: {clip_ids}. {exclusions[0].detail}")
    pairs = zip(clips, results, strict=True)
    return {clip.clip_id: result for clip, result in pairs if isinstance(result, np.ndarray) and len(result)}


def _run_read_task(task: tuple[_ClipReader, DatasetHandle, str, int]) -> np.ndarray | Exclusion:
    reader, handle, clip_id, clip_count = task
    try:
        return reader(handle.open()[clip_id], clip_count)
    except InputError as error:
        return Exclusion(clip_id, FrameSkipReason.UNREADABLE_GAZE, str(error))


def _compute_mean_density(clip: Clip, clip_count: int) -> np.ndarray:
    """Return the mean density of evenly spaced frames, or an empty array if none of them has gaze."""
    maps = clip.maps(select_evenly_spaced(clip.num_frames, MAX_FRAMES // clip_count), GRID_SIZE).astype(np.float32)
    sums = maps.sum(axis=(1, 2), keepdims=True)
    has_gaze = sums.ravel() > 0
    return (maps[has_gaze] / sums[has_gaze]).mean(axis=0) if has_gaze.any() else np.empty(0)


def _sample_fixations(clip: Clip, clip_count: int) -> np.ndarray:
    if clip.has_points:
        positions = read_fixation_samples(clip)[1]
    else:
        frames = select_evenly_spaced(clip.num_frames, MAX_FRAMES // clip_count)
        pixel_indices = np.concatenate([np.flatnonzero(clip.fixations([frame])) for frame in frames])
        positions = (np.stack(np.divmod(pixel_indices, clip.width)[::-1], axis=1) + 0.5) / (clip.width, clip.height)
    return positions[select_evenly_spaced(len(positions), MAX_NEGATIVES // clip_count)].astype(np.float32)
