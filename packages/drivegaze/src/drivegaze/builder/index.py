"""The dataset's index tables, held in memory while a build changes them: clips, trials and per-frame counts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.builder.gaze_alignment import ClipGazeTask, GazeShardTask, write_gaze_shard
from drivegaze.builder.geometry import VIDEOS_PER_BATCH, PositionedTrial, probe_videos
from drivegaze.builder.map_writer import compute_maps_digest, write_maps
from drivegaze.builder.matching import find_overruns
from drivegaze.builder.quality import find_trial_exclusions
from drivegaze.builder.summary import BuildSummary, format_reason
from drivegaze.dataset import footage, schema
from drivegaze.dataset.annotations import KEY_FRAME_COLUMNS
from drivegaze.dataset.records import ClipRecord, TrialRecord
from drivegaze.dataset.writer import Transaction
from drivegaze.formats.clip_ids import find_clips
from drivegaze.tables import TableRow
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.files import serialize_root_path
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import VideoInfo, compute_content_digest, read_video_info

_CLIPS_PER_SHARD, _FRAMES_PER_SHARD = 128, 50_000

TrialsByClip = dict[str, list[PositionedTrial]]


class DatasetIndex:
    """The editable state of the dataset in `transaction`. `old_metadata` and `old_clips` keep the committed state."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction, self._directory = transaction, transaction.directory
        dataset = transaction.old_dataset
        self.metadata = self.old_metadata = dataset.metadata if dataset else schema.DatasetMetadata()
        self.old_clips = {clip.clip_id: clip.record for clip in dataset or ()}
        self.clips = {clip_id: copy(clip) for clip_id, clip in self.old_clips.items()}
        self.trials: list[TrialRecord] = []
        self._counts: dict[str, np.ndarray] = {}
        if dataset:
            trial_rows = dataset.read_table(schema.RECORDINGS_FILE, schema.RECORDINGS.names).to_pylist()
            self.trials = [TrialRecord(**row) for row in trial_rows]
            frames = dataset.read_table(schema.FRAMES_FILE)
            counts = np.array([frames[name].to_numpy() for name in ("num_samples", "num_subjects")])
            stop_rows = np.cumsum([clip.num_frames for clip in self.clips.values()])
            self._counts = dict(zip(self.clips, np.split(counts, stop_rows[:-1], axis=1), strict=True))
        self._new_maps: dict[str, str] = {}
        self._stale_maps: dict[str, int] = {}
        self._new_footage: dict[str, dict[str, Any]] = {}

    def _get_root(self, root_name: str) -> Path:
        return (self._directory / self.metadata.roots[root_name]).resolve()

    def _set_root(self, root_name: str, root: Path) -> str:
        roots = self.metadata.roots | {root_name: serialize_root_path(self._directory, root)}
        self.metadata = replace(self.metadata, roots=roots)
        return root_name

    def register_root(self, root: Path) -> str:
        """Return the name of the video directory `root` in `metadata.roots`, adding it if it is new."""
        roots = self.metadata.roots
        existing_name = next((name for name in roots if self._get_root(name) == root), None)
        return existing_name or self._set_root(f"clips{len(roots) + 1}" if roots else "clips", root)

    def get_last_root(self, is_required: bool) -> Path | None:
        """Return the most recently registered video directory. If it is missing, return None unless `is_required`."""
        root = next(map(self._get_root, reversed(self.metadata.roots)), None)
        if root and not root.is_dir() and is_required:
            raise InputError(f"The dataset's videos are no longer in {root}. Pass their directory with --clips.")
        return root if root and root.is_dir() else None

    def update_moved_roots(self, clips_path: Path, is_required: bool, pool: WorkerPool) -> None:
        """Point each root at `clips_path` if that has the footage of all the root's clips, under any file extension.

        If `is_required`, which means that no logs were passed, a `clips_path` that matches no root raises InputError.
        Otherwise, only roots that no longer exist are updated.
        """
        directory = clips_path.parent if clips_path.is_file() else clips_path
        root_names = [name for name in self.metadata.roots if is_required or not self._get_root(name).is_dir()]
        paths_by_id = find_clips(clips_path) if root_names else {}
        has_match, all_mismatches = False, []
        for root_name in root_names:
            clips = [clip for clip in self.clips.values() if clip.video_root == root_name]
            tasks = [(paths_by_id.get(clip.clip_id, directory / (clip.video or "")), clip) for clip in clips]
            if not all(path.exists() for path, _ in tasks):
                has_match |= self._get_root(root_name) == directory
                continue
            results = pool.map(footage.describe_mismatches, tasks, "Comparing videos", small=len(tasks) < 8)
            mismatches = [f"{path} ({details})" for (path, _), details in zip(tasks, results, strict=True) if details]
            all_mismatches += mismatches
            if not mismatches and (clips or not self._get_root(root_name).is_dir()):
                self._set_root(root_name, directory)
                has_match = True
                for path, clip in tasks:
                    clip.video = path.relative_to(directory).as_posix()
        if is_required and not has_match and all_mismatches:
            raise InputError(
                f"--clips {clips_path} does not contain the videos that the gaze was aligned to: "
                f"{format_truncated_list(all_mismatches)}. Pass the original videos, or build into a new directory."
            )
        if is_required and not has_match:
            raise InputError(f"The gaze must be aligned to the videos of {clips_path}. Pass the logs again too.")

    def read_video_infos(self, paths: dict[str, Path], pool: WorkerPool) -> dict[str, VideoInfo]:
        """Return the properties of the videos in `paths` by clip id, and identify new footage for `update_gaze`."""
        identified_ids = {clip_id for clip_id, clip in self.clips.items() if clip.video_digest}
        videos = probe_videos(paths, pool, paths.keys() - identified_ids)
        self._new_footage = {clip_id: columns for clip_id, (_, columns) in videos.items() if columns}
        return {clip_id: video.info for clip_id, video in videos.items()}

    def apply_annotations(self, annotations: dict[str, tuple[TableRow, dict[str, Any]]]) -> None:
        """Set annotation columns from (source row, values) pairs by clip id, skipping ids that are not in `clips`."""
        for clip_id, (row, values) in annotations.items():
            if (clip := self.clips.get(clip_id)) is None:
                continue
            clip.set_columns(values)
            for column in KEY_FRAME_COLUMNS:
                if clip.video and (values.get(column) or 0) >= clip.num_frames:
                    raise row.make_error(
                        f"{column} is {values[column]}, but the clip has frames 0 to {clip.num_frames - 1}."
                    )

    def update_gaze(self, new_trials: TrialsByClip, removed_ids: set[int], pool: WorkerPool) -> list[TrialRecord]:
        """Add `new_trials`, delete the presentations in `removed_ids`, and return the records of the new trials."""
        obsolete_ids = removed_ids | {item.trial.presentation_id for items in new_trials.values() for item in items}
        changed_clips = {*new_trials, *(trial.clip_id for trial in self.trials if trial.presentation in obsolete_ids)}
        self.trials = [trial for trial in self.trials if trial.presentation not in obsolete_ids]
        if self.trials and self.metadata.cleaning.labels != (labels := self.old_metadata.cleaning.labels):
            raise InputError(
                f"{self._directory} was built with --labels {labels}. To change that, pass all its logs again."
            )
        clips_with_old_gaze = {trial.clip_id for trial in self.trials}
        self._identify_videos(set(new_trials), pool)
        for clip_id in changed_clips & clips_with_old_gaze:
            self._check_alignment_unchanged(self.old_clips[clip_id], self.clips[clip_id])
        groups = self._group_clips_into_shards(changed_clips, new_trials)
        for clip_id in changed_clips - set(new_trials) - clips_with_old_gaze:
            del self.clips[clip_id]
        return self._write_shards(groups, new_trials, pool)

    def apply_exclusions(self, pool: WorkerPool) -> list[Exclusion]:
        """Move samples between `gaze/` and `left_out/` to match the current settings, and return all exclusions."""
        exclusions = find_trial_exclusions(self.trials, self.metadata.cleaning)
        reasons = [format_reason(exclusion) if exclusion else None for exclusion in exclusions]
        if all(reasons):
            raise InputError(f"Every trial would be excluded: {format_truncated_list(dict.fromkeys(reasons))}.")
        changed_clips = set()
        for trial, reason in zip(self.trials, reasons, strict=True):
            if bool(reason) != bool(trial.left_out):
                changed_clips.add(trial.clip_id)
            trial.left_out = reason
        self._write_shards(self._group_clips_into_shards(changed_clips, {}), {}, pool)
        return sorted(filter(None, exclusions), key=lambda exclusion: exclusion.item)

    def _write_shards(self, groups: list[list[str]], new_trials: TrialsByClip, pool: WorkerPool) -> list[TrialRecord]:
        """Write one shard for each group of clip ids, and return the records of `new_trials`."""
        retained = defaultdict(list)
        for trial in self.trials:
            retained[trial.clip_id].append(trial)
        tasks = []
        for index, clip_ids in enumerate(groups):
            clip_tasks = [
                self._make_clip_task(self.clips[clip_id], new_trials.get(clip_id, []), retained[clip_id])
                for clip_id in clip_ids
                if clip_id in self.clips
            ]
            if clip_tasks:
                tasks.append(GazeShardTask(self._transaction.staging_directory, index, clip_tasks))
        trial_count = sum(len(clip.new_trials) + len(clip.retained_ids) for task in tasks for clip in task.clips)
        new_records = []
        for result in pool.map(write_gaze_shard, tasks, "Aligning gaze", small=trial_count < 1000):
            for clip_id, columns in result.clip_columns.items():
                self.clips[clip_id].set_columns(columns | {"gaze_shard": result.name})
            self._counts |= result.counts
            new_records += result.new_trials
        self.trials += new_records
        return new_records

    def _make_clip_task(
        self, clip: ClipRecord, new: list[PositionedTrial], retained: list[TrialRecord]
    ) -> ClipGazeTask:
        shard = clip.gaze_shard or ""
        locations = ((shard, clip.gaze_row_group), (schema.get_excluded_samples_path(shard), clip.left_out_row_group))
        row_groups = [(self._locate_shard(name), row_group) for name, row_group in locations if row_group is not None]
        excluded_ids = [trial.presentation for trial in retained if trial.left_out]
        return ClipGazeTask(clip, new, row_groups, [trial.presentation for trial in retained], excluded_ids)

    def _locate_shard(self, name: str) -> Path:
        staged_path = self._transaction.staging_directory / name
        return staged_path if staged_path.exists() else self._directory / name

    def _group_clips_into_shards(self, changed_clips: set[str], new_trials: TrialsByClip) -> list[list[str]]:
        """Return the clip ids of each shard to write.

        Existing clips stay in their shard. New ones are grouped by playlist, so that a later log rewrites one shard.
        """
        changed_shards = {self.clips[clip_id].gaze_shard for clip_id in changed_clips}
        groups = defaultdict(list)
        for clip_id, clip in sorted(self.clips.items()):
            if clip.gaze_shard is None:
                trial = new_trials[clip_id][0].trial
                groups["playlist", trial.recorded.presentation.stimulus if trial.entry else ""].append(clip_id)
            elif clip.gaze_shard in changed_shards:
                groups["shard", clip.gaze_shard].append(clip_id)
        return [shard for clip_ids in groups.values() for shard in self._split_by_size(clip_ids)]

    def _split_by_size(self, clip_ids: list[str]) -> Iterator[list[str]]:
        """Limit the clips and the frames per shard, since one worker rewrites a shard completely."""
        start = frame_count = 0
        for stop, clip_id in enumerate(clip_ids, 1):
            frame_count += self.clips[clip_id].num_frames
            if stop == len(clip_ids) or stop - start == _CLIPS_PER_SHARD or frame_count >= _FRAMES_PER_SHARD:
                yield clip_ids[start:stop]
                start, frame_count = stop, 0

    def _get_video_path(self, clip: ClipRecord) -> Path:
        assert clip.video_root and clip.video
        return self._get_root(clip.video_root) / clip.video

    def _identify_videos(self, aligned_ids: set[str], pool: WorkerPool) -> None:
        """Record the footage of the clips in `aligned_ids`, which get new gaze, and of clips stored without it."""
        clips = [clip for clip in self.clips.values() if clip.video]
        for clip_id in aligned_ids & self._new_footage.keys():
            self.clips[clip_id].set_columns(self._new_footage[clip_id])
        pending_ids = aligned_ids - self._new_footage.keys()
        aligned = [clip for clip in clips if clip.clip_id in pending_ids and self._get_video_path(clip).exists()]
        tasks = [(self._get_video_path(clip), clip) for clip in aligned]
        results = pool.map(
            _identify_aligned_video, tasks, "Identifying videos", small=len(tasks) < 8, max_batch_size=VIDEOS_PER_BATCH
        )
        for clip, columns in zip(aligned, results, strict=True):
            if columns is None:
                raise self._make_replaced_video_error(self.old_clips[clip.clip_id], clip)
            clip.set_columns(columns)
        legacy = [clip for clip in clips if clip.clip_id not in aligned_ids and not clip.video_digest]
        legacy_tasks = [(self._get_video_path(clip), clip, self.metadata) for clip in legacy]
        identities = pool.map(
            footage.identify_existing_video, legacy_tasks, "Identifying videos", small=len(legacy) < 8
        )
        for clip, identity in zip(legacy, identities, strict=True):
            if not isinstance(identity, Exclusion):  # `drivegaze validate` reports the rejected videos
                clip.set_columns(identity)

    def _make_replaced_video_error(self, old: ClipRecord, new: ClipRecord) -> InputError:
        old_path, new_path = self._get_video_path(old), self._get_video_path(new)
        if old_path == new_path:
            return InputError(
                f"{new_path} is not the footage that the gaze of the clip '{new.clip_id}' was aligned to. "
                "Restore that video, or build into a new directory."
            )
        return InputError(
            f"The clip '{new.clip_id}' has gaze on {old_path}, but --clips has another video of that name, "
            f"{new_path}. Rename one of them, and put both in one directory."
        )

    def _is_same_video(self, old: ClipRecord, new: ClipRecord) -> bool:
        """Return whether the videos match in size and length, or by content if `old` moved and has no stored digest."""
        old_path, new_path = self._get_video_path(old), self._get_video_path(new)
        if not old.video_digest and old_path != new_path and old_path.exists():
            return compute_content_digest(old_path) == compute_content_digest(new_path)
        return (old.width, old.height, old.num_frames) == (new.width, new.height, new.num_frames)

    def _check_alignment_unchanged(self, old: ClipRecord, new: ClipRecord) -> None:
        """Raise InputError unless the gaze that was aligned to `old` is also valid for `new`."""
        if old.video and not self._is_same_video(old, new):
            raise self._make_replaced_video_error(old, new)
        if footage.is_gaze_shifted(old, start_us := new.video_start_us or 0, self.metadata):
            raise InputError(
                f"The first frame of the clip '{new.clip_id}' is {start_us / 1e6:.2f} s after its audio starts, but "
                f"its gaze in {self._directory} was aligned without that delay. Pass its earlier logs again too."
            )
        if (old.fps, old.frame_edges_us) != (new.fps, new.frame_edges_us) or new.num_frames < old.num_frames:
            raise InputError(
                f"The clip '{new.clip_id}' now has {format_count(new.num_frames, 'frame')} at {new.fps:g} fps, but its "
                f"gaze in {self._directory} was aligned to {old.num_frames:,} at {old.fps:g} fps. Pass its earlier "
                "logs again too, or build into a new directory."
            )

    def update_maps(self, should_render: bool, pool: WorkerPool) -> int:
        """Mark outdated PNG maps for deletion. If `should_render`, render all missing maps. Return their number."""
        for clip_id, old in self.old_clips.items():
            if not old.maps:
                continue
            clip, old_digest = self.clips.get(clip_id), compute_maps_digest(old, self.old_metadata)
            is_current = clip is not None and compute_maps_digest(clip, self.metadata) == old_digest
            if not (is_current and (self._directory / old.maps).is_dir()):
                self._stale_maps[schema.get_maps_directory(clip_id)] = old.num_frames
                if clip is not None:
                    clip.maps = None
        clips = [clip for clip in self.clips.values() if should_render and not clip.maps]
        shard_paths = {name: self._locate_shard(name or "") for name in {clip.gaze_shard for clip in clips}}
        sources = [(clip, shard_paths[clip.gaze_shard]) for clip in clips]
        digests = write_maps(sources, self.metadata, self._transaction.map_cache_directory, pool)
        for clip, digest in zip(clips, digests, strict=True):
            clip.maps = schema.get_maps_directory(clip.clip_id)
            self._new_maps[clip.maps] = digest
        return sum(clip.num_frames for clip in clips)

    def commit_changes(self) -> None:
        """Write the index tables and commit the transaction."""
        clips = pa.Table.from_pylist([clip.to_row() for _, clip in sorted(self.clips.items())], schema.CLIPS)
        self.trials.sort(key=lambda trial: (trial.clip_id, trial.presentation))
        self._transaction.write_table(schema.CLIPS_FILE, clips)
        self._transaction.write_table(schema.RECORDINGS_FILE, build_trials_table(self.trials))
        self._transaction.write_table(schema.FRAMES_FILE, build_frames_table(clips, self._counts))
        metadata = replace(self.metadata, shards=sorted(clips["gaze_shard"].unique().to_pylist()))
        self._transaction.commit(metadata, self._new_maps, self._stale_maps)

    def fill_summary(self, summary: BuildSummary) -> None:
        """Add the counts and warnings that concern the entire dataset to `summary`."""
        used, cleaning = [trial for trial in self.trials if not trial.left_out], self.metadata.cleaning
        summary.clip_count, summary.frame_count = len(self.clips), sum(clip.num_frames for clip in self.clips.values())
        summary.subject_count, summary.cleaning = len({trial.subject for trial in used}), cleaning
        overruns = find_overruns(used, self.clips)
        repeated = [label for label, count in Counter(trial.label for trial in used).items() if count > 1]
        without_gaze = sorted(self.clips.keys() - {trial.clip_id for trial in used})
        deleted = [clip_id for clip_id in self.old_clips if clip_id not in self.clips]
        warnings = {
            "presented for longer than its video lasts, so the last frame is assumed to have been held": overruns,
            "presented more than once to one subject, and counted each time": repeated,
            "every trial is excluded, so the maps are black": without_gaze,
            "removed with their annotations, since they have no remaining trial": deleted,
        }
        if cleaning.max_accuracy_deg is not None:
            unmeasured = [trial.recording for trial in used if trial.accuracy_deg is None]
            warnings["kept despite --max-accuracy, since the log has no validation"] = unmeasured
        if cleaning.max_precision_px is not None:
            unmeasured = [trial.label for trial in used if trial.precision_px is None]
            warnings["kept despite --max-precision, since no fixation is labeled"] = unmeasured
        columns = schema.ANNOTATIONS.names
        unannotated = [
            key for key, clip in self.clips.items() if all(clip.get_column(name) is None for name in columns)
        ]
        if len(unannotated) < len(self.clips):
            warnings["without annotations, unlike the other clips (see --annotations)"] = unannotated
        summary.warnings.update({warning: items for warning, items in warnings.items() if items})


def _identify_aligned_video(task: tuple[Path, ClipRecord]) -> dict[str, Any] | None:
    """Return the footage columns to store for a video and its record, or None if the record has other footage."""
    path, clip = task
    if not clip.video_digest:
        return footage.read_footage_columns(path)
    # The first digest and thumbnails are kept, so that differences between successive re-encodings cannot accumulate.
    return None if footage.has_other_footage(path, clip) else {"video_start_us": read_video_info(path).start_us}


def build_trials_table(trials: list[TrialRecord]) -> pa.Table:
    """Return the table `recordings.parquet` with one row for each of `trials`."""
    return pa.Table.from_pylist([vars(trial) for trial in trials], schema.RECORDINGS)


def build_frames_table(clips: pa.Table, counts_by_clip: dict[str, np.ndarray]) -> pa.Table:
    """Return the table `frames.parquet`. `counts_by_clip` holds the (2, frames) counts of samples and subjects."""
    lengths = clips["num_frames"].to_numpy()
    clip_rows = clips.select(["clip_id", "maps"]).take(np.repeat(np.arange(len(lengths)), lengths))
    frames = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    counts = np.concatenate([counts_by_clip[clip_id] for clip_id in clips["clip_id"].to_pylist()], axis=1)
    file_names = pa.array(map(schema.format_map_name, range(lengths.max()))).take(frames)
    map_paths = pc.binary_join_element_wise(clip_rows["maps"], file_names, "/")
    return pa.table([clip_rows["clip_id"], frames, *counts, map_paths], schema=schema.FRAMES)
