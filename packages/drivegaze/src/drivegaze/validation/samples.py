"""Checks of a shard in `gaze/`, and of the corresponding file of excluded samples in `left_out/`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from drivegaze.dataset import schema
from drivegaze.dataset.records import ClipRecord, TrialRecord
from drivegaze.dataset.shards import compute_gaze_digests, count_samples_per_frame
from drivegaze.gaze.alignment import get_frames_at, parse_frame_rate
from drivegaze.gaze.events import EVENT_NAMES
from drivegaze.utils.files import compute_file_sha256
from drivegaze.validation import files
from drivegaze.validation.problems import Problem, ProblemCollector


@dataclass(frozen=True)
class IndexedClip:
    """A clip's entries in the three index tables. An entry is None if its table is invalid."""

    record: ClipRecord
    trials: list[TrialRecord] | None
    counts: np.ndarray | None
    """(2, frames): the columns `num_samples` and `num_subjects` of `frames.parquet`."""


@dataclass(frozen=True)
class ShardCheckTask:
    """The shard `name`, which is located at `path`, and the valid `clips` that refer to it."""

    name: str
    path: Path
    excluded_path: Path
    clips: list[IndexedClip]
    has_all_clips: bool
    """Whether every row of `clips.parquet` is valid, so that an unreferenced row group is an error."""
    checks_frame_times: bool
    """Whether a sample's frame follows from its time alone, which is the case if no playlists were used."""


@dataclass
class ShardCheckResult:
    """The outcome of `check_shard`. Maps can be rendered from the samples of `valid_clip_ids`."""

    problems: list[Problem] = field(default_factory=list)
    sample_count: int = 0
    valid_clip_ids: list[str] = field(default_factory=list)


def check_shard(task: ShardCheckTask) -> ShardCheckResult:
    """Check the digests and every sample of a shard and of its file of excluded samples."""
    problems, result, excluded_name = (
        ProblemCollector(),
        ShardCheckResult(),
        schema.get_excluded_samples_path(task.name),
    )
    has_excluded_rows = any(clip.record.left_out_row_group is not None for clip in task.clips)
    for name, path, is_excluded in ((task.name, task.path, False), (excluded_name, task.excluded_path, True)):
        try:
            if is_excluded and not path.exists() and not has_excluded_rows:
                for clip in task.clips:
                    _check_trial_counts(schema.GAZE.empty_table(), clip, is_excluded, name, problems)
            elif files.check_file_exists(path, name, problems):
                _check_digest(task, is_excluded, problems)
                _check_file(path, name, task, is_excluded, problems, result)
        except files.READ_ERRORS as error:
            files.report_unreadable(name, error, problems)
    result.problems = problems.list_problems()
    return result


def _check_digest(task: ShardCheckTask, is_excluded: bool, problems: ProblemCollector) -> None:
    if not is_excluded:
        if compute_file_sha256(task.path)[:16] != task.path.stem:
            problems.add_problem(task.name, "was modified: its name is not the digest of its content")
        return
    try:
        expected_digest = (pq.read_metadata(task.path).metadata or {}).get(b"left_out")
    except files.READ_ERRORS:  # already reported for the shard
        return
    if expected_digest != compute_file_sha256(task.excluded_path).encode():
        problems.add_problem(
            schema.get_excluded_samples_path(task.name), "was modified: its digest is not the one in its shard"
        )


def _check_file(
    path: Path, name: str, task: ShardCheckTask, is_excluded: bool, problems: ProblemCollector, result: ShardCheckResult
) -> None:
    column = "left_out_row_group" if is_excluded else "gaze_row_group"
    with pq.ParquetFile(path) as file:
        if not files.check_columns(file.schema_arrow, schema.GAZE, name, problems):
            return
        if task.has_all_clips:
            unused_groups = set(range(file.num_row_groups)) - {clip.record.get_column(column) for clip in task.clips}
            problems.add_if_any(name, "has row groups that no clip refers to", sorted(unused_groups))
        for clip in task.clips:
            group, clip_id = clip.record.get_column(column), clip.record.clip_id
            if group is not None and group >= file.num_row_groups:
                problems.add_problem(name, f"is missing the row group that {column} refers to", clip_id)
                continue
            samples = schema.GAZE.empty_table() if group is None else file.read_row_group(group, use_threads=False)
            samples.validate(full=True)
            result.sample_count += len(samples)
            errors = list(_find_sample_errors(samples, clip.record, task.checks_frame_times))
            for error in errors:
                problems.add_problem(name, error, clip_id)
            if not errors:
                _check_trial_counts(samples, clip, is_excluded, name, problems)
            if not errors and not is_excluded:
                _check_index_entries(samples, clip, problems)
                result.valid_clip_ids.append(clip_id)


def _find_sample_errors(samples: pa.Table, clip: ClipRecord, checks_frame_times: bool) -> Iterator[str]:
    if null_columns := [name for name in schema.GAZE.names if samples[name].null_count]:
        yield f"has null values in {', '.join(null_columns)}"
        return
    frame, presentation, time_us, x, y = (
        samples[name].to_numpy() for name in ("frame", "presentation", "time_us", "x", "y")
    )
    if pc.any(pc.not_equal(samples["clip_id"], clip.clip_id)).as_py():
        yield "the clip's row group contains another clip's samples"
    if ((frame < 0) | (frame >= clip.num_frames)).any():
        yield "frame is outside the clip"
    if not ((x >= 0) & (x < 1) & (y >= 0) & (y < 1)).all():
        yield "x or y is not in [0, 1)"
    if not set(samples["event"].unique().to_pylist()) <= set(EVENT_NAMES):
        yield f"event is not one of {', '.join(EVENT_NAMES)}"
    frame_sign, presentation_sign, time_sign = (np.sign(np.diff(values)) for values in (frame, presentation, time_us))
    if (4 * frame_sign + 2 * presentation_sign + time_sign < 0).any():  # the weights compare lexicographically
        yield "samples are not sorted by frame, presentation and time"
    if (time_us < 0).any():
        yield "time_us is negative"
    elif (
        checks_frame_times and (get_frames_at(time_us, parse_frame_rate(clip.fps), clip.frame_edges_us) != frame).any()
    ):
        yield "frame is not the one displayed at time_us"


def _check_trial_counts(
    samples: pa.Table, clip: IndexedClip, is_excluded: bool, name: str, problems: ProblemCollector
) -> None:
    """Compare each trial's sample count and last timestamp with `recordings.parquet`."""
    if clip.trials is None:
        return
    aggregations = [("time_us", "count"), ("time_us", "max")]
    groups = samples.group_by(["presentation", "subject"], use_threads=False).aggregate(aggregations)
    unmatched_groups = {(group["presentation"], group["subject"]): group for group in groups.to_pylist()}
    for trial in clip.trials:
        if (trial.left_out is not None) != is_excluded:
            continue
        group = unmatched_groups.pop((trial.presentation, trial.subject), {"time_us_count": 0, "time_us_max": 0})
        location = f"{trial.clip_id} (presentation {trial.presentation})"
        if group["time_us_count"] != trial.num_used:
            problems.add_problem(name, "the sample count differs from num_used in recordings.parquet", location)
        if trial.duration_us is not None and group["time_us_max"] > trial.duration_us:
            problems.add_problem(name, "time_us exceeds duration_us in recordings.parquet", location)
    locations = [f"{clip.record.clip_id} (presentation {key[0]}, {key[1]})" for key in unmatched_groups]
    status = "excluded" if is_excluded else "included"
    problems.add_if_any(name, f"has samples of trials that recordings.parquet does not list as {status}", locations)


def _check_index_entries(samples: pa.Table, clip: IndexedClip, problems: ProblemCollector) -> None:
    """Compare `samples` with the digests in `clips.parquet` and the counts in `frames.parquet`."""
    record, digests = clip.record, compute_gaze_digests(samples)
    if record.gaze_digest != digests["gaze_digest"]:
        problems.add_problem(schema.CLIPS_FILE, "gaze_digest is not the digest of the clip's samples", record.clip_id)
    if record.event_digest not in (None, digests["event_digest"]):
        problems.add_problem(schema.CLIPS_FILE, "event_digest is not the digest of the clip's events", record.clip_id)
    if clip.counts is not None:
        actual_counts = count_samples_per_frame(samples, len(clip.counts[0]))
        for column, expected, actual in zip(("num_samples", "num_subjects"), clip.counts, actual_counts, strict=True):
            if len(mismatches := np.flatnonzero(actual != expected)):
                location = f"{record.clip_id} (first on frame {mismatches[0]})"
                problems.add_problem(schema.FRAMES_FILE, f"{column} is not the count in gaze/", location)
