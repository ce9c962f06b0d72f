"""Dwell times, fixation counts and first fixations, from the gaze samples of a batch of clips in one shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from drivegaze.aoi.objects import ObjectBatch
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.shards import read_gaze_batch
from drivegaze.gaze.alignment import get_frame_start_us, parse_frame_rate
from drivegaze.gaze.aoi import find_samples_in_boxes
from drivegaze.gaze.event_runs import compute_max_step_us
from drivegaze.gaze.sampling_times import estimate_sampling_rate_hz

_NUMERIC_COLUMNS = ("frame", "presentation", "time_us", "x", "y")


@dataclass(frozen=True)
class _Samples:
    """The samples of consecutive clips. Those of clip n are the rows from `clip_edges[n]` to `clip_edges[n + 1]`."""

    clip_edges: np.ndarray
    frames: np.ndarray
    presentations: np.ndarray
    times_us: np.ndarray
    x: np.ndarray
    y: np.ndarray
    is_fixation: np.ndarray


@dataclass(frozen=True)
class _Runs:
    """A partition of the samples into runs of adjacent rows that belong to one event of one trial."""

    sample_runs: np.ndarray
    """The index of each sample's run."""
    trials: np.ndarray
    """The index of each run's trial."""
    fixation_ids: np.ndarray
    """For each run, an id that is equal within one fixation of `Clip.scanpaths`, or -1 outside fixations."""


def get_frame_time_us(clip: Clip, frame: int | None) -> float:
    """Return the time at which `frame` appears, or NaN for None. `clip.num_frames` stands for the clip's end."""
    if frame is None:
        return np.nan
    if edges_us := clip.record.frame_edges_us:
        return edges_us[min(frame, clip.num_frames)]
    return _get_constant_rate_time_us(frame, clip.fps)


@lru_cache(maxsize=4096)
def _get_constant_rate_time_us(frame: int, fps: float) -> int:
    return get_frame_start_us(frame, parse_frame_rate(fps))


def measure_samples(
    clips: Sequence[Clip], objects: ObjectBatch, clip_trials: Sequence[pa.Table]
) -> tuple[pa.Table, list[str]]:
    """Return the rows of the AOI table, one for each trial and object, and the ids of the clips without any fixation.

    `clip_trials` has each clip's rows of `recordings.parquet` that have samples, sorted by presentation.
    """
    samples, trials = _read_samples(clips), pa.concat_tables(clip_trials).combine_chunks()
    trial_clips = np.arange(len(clips)).repeat(list(map(len, clip_trials)))
    rates_hz = _get_rates_hz(samples, trials, trial_clips)
    runs = _find_runs(samples, clips, (trial_clips << 32) + trials["presentation"].to_numpy(), rates_hz)

    # The row of a trial and an object is the trial's offset plus the object's index.
    object_counts = np.bincount(objects.object_clips)
    row_trials = np.arange(len(trials)).repeat(object_counts[trial_clips])
    trial_offsets = object_counts[trial_clips].cumsum() - object_counts.cumsum()[trial_clips]
    row_count, row_clips = len(row_trials), trial_clips[row_trials]
    labels = objects.labels.take(np.arange(row_count) - trial_offsets[row_trials])

    first_samples, sample_counts, boxes = _find_visits(samples, runs, clips, objects)
    visit_runs, times_us = runs.sample_runs[first_samples], samples.times_us[first_samples].astype(np.float64)
    rows = trial_offsets[runs.trials[visit_runs]] + objects.box_objects[boxes]
    keys = np.sort(runs.fixation_ids[visit_runs] * row_count + rows)
    fixation_rows = keys[np.diff(keys, prepend=-1) != 0] % row_count  # a fixation counts once for each object

    abnormal_frames = np.array([clip.record.abnormal_frame or 0 for clip in clips])
    is_after_onset = objects.frames[boxes] >= abnormal_frames[objects.box_clips[boxes]]
    first_us, reaction_us = np.full((2, row_count), np.inf)
    np.minimum.at(first_us, rows, times_us)
    np.minimum.at(reaction_us, rows[is_after_onset], times_us[is_after_onset])
    is_censored = np.isinf(reaction_us)
    first_us[np.isinf(first_us)] = reaction_us[is_censored] = np.nan

    key_times_us = [
        [
            get_frame_time_us(clip, frame)
            for frame in (clip.record.abnormal_frame, clip.collision_frame, clip.num_frames)
        ]
        for clip in clips
    ]
    onset_us, collision_us, end_us = np.array(key_times_us, np.float64)[row_clips].T
    columns = {
        **{name: trials[name].take(row_trials) for name in ("clip_id", "subject", "presentation")},
        **{name: labels[name] for name in labels.column_names},
        "dwell_time_s": np.bincount(rows, sample_counts, row_count) / rates_hz[row_trials],
        "fixation_count": np.bincount(fixation_rows, minlength=row_count),
        "first_fixation_s": first_us / 1e6,
        "time_to_first_fixation_s": (reaction_us - onset_us) / 1e6,
        "lead_time_s": (collision_us - reaction_us) / 1e6,
        "censored": is_censored,
        "hit": ~is_censored & ~(reaction_us >= collision_us),
        "trial_duration_s": np.fmin(trials["duration_us"].to_numpy()[row_trials], end_us) / 1e6,
    }
    has_fixations = np.logical_or.reduceat(samples.is_fixation, samples.clip_edges[:-1])
    return pa.table(columns), [clips[index].clip_id for index in np.flatnonzero(~has_fixations).tolist()]


def _read_samples(clips: Sequence[Clip]) -> _Samples:
    dataset, row_groups = clips[0].dataset, [clip.record.gaze_row_group or 0 for clip in clips]
    path = dataset.metadata.locate_file(dataset.path, clips[0].record.gaze_shard or "")
    gaze, sample_counts = read_gaze_batch(path, row_groups, (*_NUMERIC_COLUMNS, "event"), ["event"])
    is_fixation = [
        chunk.indices.to_numpy() == [*chunk.dictionary.to_pylist(), "fixation"].index("fixation")
        for chunk in gaze["event"].chunks
    ]
    frames, presentations, times_us, x, y = (gaze[name].to_numpy() for name in _NUMERIC_COLUMNS)
    return _Samples(np.cumsum([0, *sample_counts]), frames, presentations, times_us, x, y, np.concatenate(is_fixation))


def _get_rates_hz(samples: _Samples, trials: pa.Table, trial_clips: np.ndarray) -> np.ndarray:
    """Return each trial's sampling rate. An unrecorded rate is estimated, and is infinite if that is impossible."""
    rates_hz, presentations = trials["rate_hz"].to_numpy().copy(), trials["presentation"].to_numpy()
    for index in np.flatnonzero(~(rates_hz > 0)):
        rows = slice(*samples.clip_edges[trial_clips[index] :][:2])
        times_us = samples.times_us[rows][samples.presentations[rows] == presentations[index]]
        rates_hz[index] = estimate_sampling_rate_hz(times_us) or np.inf
    return rates_hz


def _find_runs(samples: _Samples, clips: Sequence[Clip], trial_keys: np.ndarray, rates_hz: np.ndarray) -> _Runs:
    """A clip's trials are interleaved by frame. Sorting their runs is several times faster than sorting samples."""
    presentations, times_us, is_fixation = samples.presentations, samples.times_us, samples.is_fixation
    max_steps_us = compute_max_step_us(np.rint(1e6 / rates_hz))
    follows_gap = np.zeros(len(times_us), bool)
    for clip, start, stop in zip(clips, samples.clip_edges, samples.clip_edges[1:], strict=False):
        if gap_times_us := clip.record.get_column("gap_times_us"):  # only imported clips, which have one trial
            follows_gap[start + 1 : stop] = np.diff(np.searchsorted(gap_times_us, times_us[start:stop])) != 0
    is_start = follows_gap.copy()
    is_start[samples.clip_edges[:-1]] = True
    is_start[1:] |= (presentations[1:] != presentations[:-1]) | (is_fixation[1:] != is_fixation[:-1])
    is_start[1:] |= np.diff(times_us) > int(max_steps_us.min())
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(times_us))
    run_clips = np.arange(len(clips)).repeat(np.diff(starts.searchsorted(samples.clip_edges)))
    trials = trial_keys.searchsorted((run_clips << 32) + presentations[starts])

    order = trials.astype(np.min_scalar_type(len(trial_keys))).argsort(kind="stable")  # a radix sort
    first, sorted_trials = starts[order], trials[order]
    steps_us = times_us[first[1:]] - times_us[(first + lengths[order] - 1)[:-1]]
    is_break = (np.diff(sorted_trials) != 0) | (steps_us > max_steps_us[sorted_trials[1:]])
    is_break |= follows_gap[first[1:]] | ~is_fixation[first[:-1]]
    fixation_ids = np.zeros(len(starts), np.int64)
    fixation_ids[order[1:]] = is_break.cumsum()
    fixation_ids[~is_fixation[starts]] = -1
    return _Runs(np.arange(len(starts), dtype=np.int32).repeat(lengths), trials, fixation_ids)


def _find_visits(
    samples: _Samples, runs: _Runs, clips: Sequence[Clip], objects: ObjectBatch
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each run of fixation samples and each box that has some, return the first one, their count and the box."""
    frame_offsets = np.cumsum([0, *(clip.num_frames for clip in clips[:-1])], dtype=np.int32)
    sample_frames = samples.frames + frame_offsets.repeat(np.diff(samples.clip_edges))
    box_frames = objects.frames + frame_offsets[objects.box_clips]
    hits, boxes = find_samples_in_boxes(sample_frames, samples.x, samples.y, box_frames, objects.boxes)
    hit_runs, is_first = runs.sample_runs.take(hits), np.ones(len(hits), bool)
    is_first[1:] = (hit_runs[1:] != hit_runs[:-1]) | (boxes[1:] != boxes[:-1])
    starts = np.flatnonzero(is_first)
    is_fixation = runs.fixation_ids[hit_runs[starts]] >= 0
    counts, starts = np.diff(starts, append=len(hits))[is_fixation], starts[is_fixation]
    return hits[starts], counts, boxes[starts]
