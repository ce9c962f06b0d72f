"""The writer of all imported datasets. Gaze samples are stored in the same shards as the builder writes."""

import uuid
from dataclasses import replace

import numpy as np
import pyarrow as pa

from drivegaze.builder.gaze_alignment import ClipGazeTask, GazeShardTask, write_gaze_shard
from drivegaze.builder.index import build_frames_table, build_trials_table
from drivegaze.dataset import schema
from drivegaze.dataset.records import ClipRecord, TrialRecord
from drivegaze.dataset.shards import open_shard_writer
from drivegaze.dataset.writer import Transaction
from drivegaze.gaze.alignment import get_frame_start_us, normalize_to_stimulus, parse_frame_rate
from drivegaze.gaze.stimulus import UNIT_RECTANGLE
from drivegaze.importers.base import ImportedSamples
from drivegaze.importers.summary import REPORT_FILE
from drivegaze.utils.files import write_text

_EXTRA_COLUMNS = pa.schema(
    {
        "description": pa.string(),
        "road": pa.string(),
        "source_clip": pa.string(),
        "synthetic": pa.bool_(),
        "gap_times_us": pa.list_(pa.int64()),
    }
)
"""The columns that an importer may add to `clips.parquet`. Each is written only if some clip has a value."""


class ImportWriter:
    """Collects imported clips, and commits them in `transaction`."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self.clips: dict[str, ClipRecord] = {}
        self._boxes: dict[str, pa.Table] = {}
        self._trials: list[TrialRecord] = []
        self._gaze_tasks: list[ClipGazeTask] = []

    def add_clip(
        self, clip: ClipRecord, samples: ImportedSamples | None, subject: str | None, boxes: pa.Table | None
    ) -> None:
        """Add `clip`, with its gaze `samples` as one trial of `subject`. Clips must be added in id order."""
        self.clips[clip.clip_id] = clip
        if boxes is not None:
            self._boxes[clip.clip_id] = boxes
        if samples is None:
            return
        gaze, trial, gap_times_us = _convert_samples(clip, samples, subject or schema.POOLED_SUBJECT, len(self._trials))
        clip.extra_columns["gap_times_us"] = gap_times_us
        self._trials.append(trial)
        # The file name is unique, because Parquet footers are cached by path.
        path = self._transaction.scratch_directory / f"{uuid.uuid4().hex}.parquet"
        with open_shard_writer(path) as writer:
            writer.write_table(gaze, row_group_size=max(len(gaze), 1))
        self._gaze_tasks.append(ClipGazeTask(clip, [], [(path, 0)] if len(gaze) else [], [trial.presentation], []))

    def commit_dataset(self, metadata: schema.DatasetMetadata, report: str) -> None:
        """Write the shard, the index tables and the text `report`, and commit the transaction."""
        transaction, clips = self._transaction, list(self.clips.values())
        counts = {clip.clip_id: np.zeros((2, clip.num_frames), np.int32) for clip in clips}
        if self._gaze_tasks:
            shard = write_gaze_shard(GazeShardTask(transaction.staging_directory, 0, self._gaze_tasks))
            for clip_id, columns in shard.clip_columns.items():
                self.clips[clip_id].set_columns(columns | {"gaze_shard": shard.name})
            counts |= shard.counts
            metadata = replace(metadata, shards=[shard.name])
        extra_columns = [column for column in _EXTRA_COLUMNS if any(clip.get_column(column.name) for clip in clips)]
        table = pa.Table.from_pylist([clip.to_row() for clip in clips], pa.schema([*schema.CLIPS, *extra_columns]))
        transaction.write_table(schema.CLIPS_FILE, table)
        transaction.write_table(schema.FRAMES_FILE, build_frames_table(table, counts))
        transaction.write_table(schema.RECORDINGS_FILE, build_trials_table(self._trials))
        write_text(transaction.staging_directory / REPORT_FILE, report or "No clip was excluded.\n")
        transaction.commit(metadata, {}, {}, self._boxes)


def _convert_samples(
    clip: ClipRecord, samples: ImportedSamples, subject: str, presentation_id: int
) -> tuple[pa.Table, TrialRecord, list[int]]:
    """Return the table of the `samples` that fall on `clip`, their trial record, and the clip's `gap_times_us`."""
    fps, frame_count = parse_frame_rate(clip.fps), clip.num_frames
    edges_us = np.array(clip.frame_edges_us or [get_frame_start_us(frame, fps) for frame in range(frame_count + 1)])
    order = np.argsort(samples.frames, kind="stable")
    frames = samples.frames[order]
    x, y, is_inside = normalize_to_stimulus(samples.x[order], samples.y[order], UNIT_RECTANGLE)
    is_before_end = frames < frame_count
    is_used = is_inside & is_before_end
    valid_count, inside_count, used_count = int(samples.is_valid.sum()), int(is_inside.sum()), int(is_used.sum())
    times_us = edges_us[np.minimum(frames, frame_count)]
    gap_times_us: list[int] = []
    if samples.is_time_ordered:  # the files have only frame indices, so a frame's samples are spaced evenly within it
        starts, stops = frames.searchsorted(frames), frames.searchsorted(frames, "right")
        frame_durations_us = np.diff(edges_us)[np.minimum(frames, frame_count - 1)]
        times_us += (np.arange(len(frames)) - starts) * frame_durations_us // (stops - starts)
        gap_times_us = times_us[1:][is_used[:-1] & ~is_used[1:] & is_before_end[1:]].tolist()
    gaze = {
        "clip_id": pa.repeat(clip.clip_id, used_count),
        "frame": frames[is_used].astype(np.int32),
        "subject": pa.repeat(subject, used_count),
        "presentation": np.full(used_count, presentation_id, np.int32),
        "time_us": times_us[is_used],
        "x": x[is_used],
        "y": y[is_used],
        "event": pa.repeat("fixation", used_count),
    }
    trial = TrialRecord(
        clip_id=clip.clip_id,
        subject=subject,
        recording=None,  # type: ignore[arg-type]  # only imports have no recording, and the builder never reads them
        presentation=presentation_id,
        duration_us=int(edges_us[-1]),
        num_samples=len(frames),
        num_valid=valid_count,
        num_off_picture=valid_count - inside_count,
        num_past_end=inside_count - used_count,
        num_used=used_count,
    )
    return pa.table(gaze, schema=schema.GAZE), trial, gap_times_us
