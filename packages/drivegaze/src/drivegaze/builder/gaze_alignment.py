"""Build step 4: align the gaze samples of a group of clips to their frames, and write them as one shard."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from drivegaze.builder.geometry import PositionedTrial
from drivegaze.builder.matching import Trial
from drivegaze.dataset.records import ClipRecord, TrialRecord
from drivegaze.dataset.schema import GAZE, get_excluded_samples_path
from drivegaze.dataset.shards import compute_gaze_digests, count_samples_per_frame, open_shard_writer, read_gaze
from drivegaze.gaze.alignment import (
    convert_to_variable_rate,
    get_duration_us,
    get_frames_at,
    normalize_to_stimulus,
    parse_frame_rate,
)
from drivegaze.gaze.events import EVENT_NAMES, FIXATION
from drivegaze.utils.files import compute_file_sha256
from drivegaze.utils.workers import split_into_batches

_TRIAL_FRAMES_PER_BATCH = 4000
"""Clips are processed together until their trials cover this many frames, which bounds the memory use."""

_AlignedTrial = tuple[dict[str, np.ndarray], TrialRecord]


@dataclass(frozen=True)
class ClipGazeTask:
    """The sources of one clip's samples in a new shard."""

    clip: ClipRecord
    new_trials: list[PositionedTrial]
    stored_row_groups: list[tuple[Path, int]]
    """The files and row group indices that currently hold the clip's samples."""
    retained_ids: list[int]
    """The presentations whose samples are copied from `stored_row_groups`."""
    excluded_ids: list[int]
    """The presentations whose samples go to `left_out/` instead of `gaze/`."""


@dataclass(frozen=True)
class GazeShardTask:
    """The clips of one shard. `index` distinguishes the temporary files of concurrent tasks."""

    staging_directory: Path
    index: int
    clips: list[ClipGazeTask]


@dataclass
class GazeShardResult:
    """The name of a written shard, and the resulting changes to the dataset's index tables."""

    name: str = ""
    clip_columns: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The new values in `clips.parquet`, by clip id."""
    counts: dict[str, np.ndarray] = field(default_factory=dict)
    """The numbers of samples and of subjects, with shape (2, frames), by clip id."""
    new_trials: list[TrialRecord] = field(default_factory=list)


def write_gaze_shard(task: GazeShardTask) -> GazeShardResult:
    """Write a shard to `gaze/` and its excluded samples to `left_out/` in the staging directory, named by content."""
    result, staging = GazeShardResult(), task.staging_directory
    used_path, excluded_path = staging / f"{task.index}.used", staging / f"{task.index}.excluded"
    with open_shard_writer(used_path) as used_writer:
        with open_shard_writer(excluded_path) as excluded_writer:
            used, excluded = _RowGroupWriter(used_writer), _RowGroupWriter(excluded_writer)
            for batch in split_into_batches(task.clips, _count_trial_frames, _TRIAL_FRAMES_PER_BATCH):
                _write_clips(batch, used, excluded, result)
        if excluded.count:  # the two files share one name, which must change if either does
            used_writer.add_key_value_metadata({"left_out": compute_file_sha256(excluded_path)})
    result.name = f"gaze/{compute_file_sha256(used_path)[:16]}.parquet"
    used_path.replace(staging / result.name)
    if excluded.count:
        (target := staging / get_excluded_samples_path(result.name)).parent.mkdir(exist_ok=True)
        excluded_path.replace(target)
    else:
        excluded_path.unlink()
    return result


@dataclass
class _RowGroupWriter:
    writer: pq.ParquetWriter
    count: int = 0

    def write_row_group(self, gaze: pa.Table) -> int | None:
        """Write `gaze` as one row group and return its index, or return None if it is empty."""
        if not len(gaze):
            return None
        self.writer.write_table(gaze, row_group_size=len(gaze))
        self.count += 1
        return self.count - 1


def _is_in_presentations(gaze: pa.Table, presentation_ids: list[int]) -> pa.ChunkedArray:
    return pc.is_in(gaze["presentation"], pa.array(presentation_ids, pa.int32()))


def _count_trial_frames(task: ClipGazeTask) -> int:
    return task.clip.num_frames * (len(task.new_trials) + len(task.retained_ids))


def _write_clips(
    tasks: list[ClipGazeTask], used: _RowGroupWriter, excluded: _RowGroupWriter, result: GazeShardResult
) -> None:
    """Write the row groups of `tasks`, and add their columns, counts and trials to `result`.

    Each step runs for all clips before the next, since alternating between steps evicts the libraries' code from the
    CPU cache, which doubles the time for short clips.
    """
    tables, new_trials = _collect_gaze(tasks)
    result.new_trials += new_trials
    used_tables = {}
    for task, gaze in zip(tasks, tables, strict=True):
        excluded_row_group = None
        if task.excluded_ids:
            is_excluded = _is_in_presentations(gaze, task.excluded_ids)
            excluded_row_group = excluded.write_row_group(gaze.filter(is_excluded))
            gaze = gaze.filter(pc.invert(is_excluded))
        used_tables[task.clip.clip_id] = gaze
        row_groups = {"gaze_row_group": used.write_row_group(gaze), "left_out_row_group": excluded_row_group}
        result.clip_columns[task.clip.clip_id] = row_groups
    for clip_id, gaze in used_tables.items():
        result.clip_columns[clip_id] |= compute_gaze_digests(gaze)
    for clip in (task.clip for task in tasks):
        result.counts[clip.clip_id] = count_samples_per_frame(used_tables[clip.clip_id], clip.num_frames)


def _collect_gaze(tasks: list[ClipGazeTask]) -> tuple[list[pa.Table], Sequence[TrialRecord]]:
    """Return each clip's retained and new samples, sorted by frame and presentation, and the new trials' records."""
    tables, clip_indices, row_counts = [GAZE.empty_table()], [], []
    for clip_index, task in enumerate(tasks):
        for location in task.stored_row_groups if task.retained_ids else ():
            stored = read_gaze(*location)
            tables.append(stored.filter(_is_in_presentations(stored, task.retained_ids)))
            clip_indices.append(clip_index)
            row_counts.append(len(tables[-1]))
    records: Sequence[TrialRecord] = ()
    if new_trials := [(trial, task.clip) for task in tasks for trial in task.new_trials]:
        columns, records = zip(*_align_trials(new_trials), strict=True)
        tables.append(_build_gaze_table(columns, records))
        clip_indices += [clip_index for clip_index, task in enumerate(tasks) for _ in task.new_trials]
        row_counts += [record.num_used for record in records]
    gaze, row_clips = pa.concat_tables(tables), np.repeat(np.array(clip_indices, np.int64), row_counts)
    gaze = gaze.take(np.lexsort((gaze["presentation"].to_numpy(), (row_clips << 32) + gaze["frame"].to_numpy())))
    stops = np.bincount(row_clips, minlength=len(tasks)).cumsum().tolist()
    return [gaze[start:stop] for start, stop in pairwise([0, *stops])], records


def _build_gaze_table(trial_columns: Sequence[dict[str, np.ndarray]], records: Sequence[TrialRecord]) -> pa.Table:
    """Build one table for all trials, since creating a table takes longer than aligning a short trial."""
    gaze = {name: np.concatenate([columns[name] for columns in trial_columns]) for name in trial_columns[0]}
    trial_indices = np.arange(len(records)).repeat([record.num_used for record in records])
    for name in ("clip_id", "subject", "presentation"):
        gaze[name] = pa.array([getattr(record, name) for record in records], GAZE.field(name).type).take(trial_indices)
    gaze["event"] = pa.array(EVENT_NAMES).take(gaze["event"])
    return pa.table(gaze, schema=GAZE)


def _align_trials(trials: list[tuple[PositionedTrial, ClipRecord]]) -> list[_AlignedTrial]:
    """Apply `_align_trial` to each of `trials`, opening the temporary sample file once for each presentation."""
    intervals_us = [_get_interval_us(positioned.trial, clip) for positioned, clip in trials]
    indices_by_presentation = defaultdict(list)
    for index, (positioned, _) in enumerate(trials):
        indices_by_presentation[positioned.trial.presentation_id].append(index)
    aligned = {}
    for indices in indices_by_presentation.values():
        arrays = trials[indices[0]][0].trial.recorded.read_samples([intervals_us[index] for index in indices])
        for index, samples in zip(indices, arrays, strict=True):
            aligned[index] = _align_trial(*trials[index], samples, *intervals_us[index])
    return [aligned[index] for index in range(len(trials))]


def _get_interval_us(trial: Trial, clip: ClipRecord) -> tuple[int, int]:
    """Return the start and the exclusive end of `clip` within the trial's presentation."""
    recorded, start_us, end_us = trial.recorded, trial.start_us, trial.end_us
    # Playlist segments and frame timestamps are already measured from the first frame.
    if not trial.entry and not recorded.logged_fps:
        start_us = min(clip.video_start_us or 0, end_us - 1)
    if recorded.presentation.open_ended and not trial.entry:
        duration_us = get_duration_us(clip.num_frames, parse_frame_rate(clip.fps), clip.frame_edges_us or None)
        end_us = min(end_us, start_us + duration_us)
    return start_us, end_us


def _align_trial(
    positioned: PositionedTrial, clip: ClipRecord, samples: np.ndarray, start_us: int, end_us: int
) -> _AlignedTrial:
    """Return the columns of those `samples` from `start_us` to `end_us` that fall on `clip`, and the trial's record."""
    trial, recorded, entry = positioned.trial, positioned.trial.recorded, positioned.trial.entry
    fps, edges_us = parse_frame_rate(clip.fps), np.array(clip.frame_edges_us) if clip.frame_edges_us else None
    times_us = samples["time_us"] - start_us
    if entry and edges_us is not None and entry.is_real_time(clip.num_frames):
        frames = entry.segment.get_variable_rate_frames_at(samples["time_us"], edges_us)
    elif entry:
        frames = entry.segment.get_clip_frames_at(samples["time_us"], entry.get_playback_fps(fps, clip.fps_assumed))
    else:
        if recorded.logged_fps and edges_us is not None:
            times_us = convert_to_variable_rate(times_us, recorded.logged_fps, edges_us)
        frames = get_frames_at(times_us, fps, edges_us)
    x, y, is_inside = normalize_to_stimulus(samples["x"], samples["y"], positioned.clip_rect)
    is_valid, is_before_end = ~np.isnan(samples["x"]), frames < clip.num_frames
    is_used = is_inside & is_before_end
    valid_count, duration_us = int(np.count_nonzero(is_valid)), end_us - start_us
    # Trackers may omit rows instead of flagging them, so loss is also measured against the elapsed time.
    expected_count = max(len(samples), int(duration_us * recorded.rate_hz / 1e6) - 1, 1)
    is_fixation = is_used & (samples["event"] == FIXATION)
    steps_px = np.hypot((x[1:] - x[:-1]) * clip.width, (y[1:] - y[:-1]) * clip.height)
    jitter_px = steps_px[is_fixation[1:] & is_fixation[:-1]]
    columns = {
        "frame": frames[is_used].astype(np.int32),
        "time_us": times_us[is_used],
        "x": x[is_used],
        "y": y[is_used],
        "event": samples["event"][is_used],
    }
    return columns, TrialRecord(
        clip_id=clip.clip_id,
        subject=recorded.subject,
        recording=recorded.recording,
        presentation=trial.presentation_id,
        stimulus=recorded.presentation.stimulus,
        onset_us=recorded.presentation.start_us,
        duration_us=duration_us,
        rate_hz=recorded.rate_hz,
        num_samples=len(samples),
        num_valid=valid_count,
        num_off_picture=int(np.count_nonzero(is_valid & is_before_end & ~is_inside)),
        num_past_end=int(np.count_nonzero(is_valid & ~is_before_end)),
        num_used=len(columns["frame"]),
        data_loss=1 - valid_count / expected_count,
        precision_px=float(np.sqrt(np.mean(jitter_px**2))) if len(jitter_px) else None,
        accuracy_deg=recorded.accuracy_deg,
        latency_us=recorded.latency_us,
        finished=trial.is_finished,
        fingerprint=recorded.fingerprint,
    )
