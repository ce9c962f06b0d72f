"""`drivegaze validate`: runs all checks. An error skips only the checks that depend on it, and the result says so."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from drivegaze.dataset import schema
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.dataset.records import ClipRecord, TrialRecord
from drivegaze.dataset.schema import CLIPS_FILE, FRAMES_FILE, METADATA_FILE, RECORDINGS_FILE, DatasetMetadata
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count
from drivegaze.utils.files import PathLike
from drivegaze.utils.workers import WorkerPool
from drivegaze.validation import files
from drivegaze.validation.boxes import check_boxes
from drivegaze.validation.frames import check_frames
from drivegaze.validation.media import MediaCheckTask, check_media
from drivegaze.validation.problems import ProblemCollector, ValidationResult
from drivegaze.validation.rows import SHARD_NAME_PATTERN, check_clips, check_trials
from drivegaze.validation.samples import IndexedClip, ShardCheckTask, check_shard

SAMPLED_MAP_COUNT = 500
_MIN_PARALLEL_FRAMES, _MIN_PARALLEL_PIXELS = 50_000, 300 * 1280 * 720
_MAX_TASKS = 64
"""The task count is limited because every task sends the dataset's index to a worker."""


@check_argument_types
def validate(
    dataset: PathLike,
    *,
    all_maps: bool = False,
    videos: bool = True,
    seed: int = 0,
    roots: Mapping[str, PathLike] | None = None,
    workers: int | None = None,
) -> ValidationResult:
    """Check a dataset's metadata, tables, samples, videos and maps against its specification, without modifying it.

    Args:
        dataset: The dataset directory.
        all_maps: Whether to compare every PNG map with the gaze samples. By default, all maps must exist and a random
            sample of 500 is compared.
        videos: Whether to check the video files, which is the default.
        seed: The non-negative seed for sampling the maps. The default is 0.
        roots: The current directories of videos that have moved, by root name, as for `drivegaze.open`.
        workers: The number of worker processes. The default is one per CPU core.

    Returns:
        Whether the dataset is `valid`, its `problems`, the counts of `checked` items, and `notes` on skipped checks.
    """
    directory = Path(dataset)
    if seed < 0:
        raise InputError(f"--seed must be >= 0, got {seed}.")
    if not any((directory / name).exists() for name in (METADATA_FILE, *schema.TABLES)):
        DatasetMetadata.read(directory)  # raises the standard error for a directory that is not a dataset
    with WorkerPool(workers) as pool:
        validator = _DatasetValidator(directory, ValidationResult(str(dataset)), pool)
        indexed_clips, result = validator.check_tables(), validator.result
        renderable_ids = validator.check_samples(indexed_clips)
        if validator.metadata is None or not indexed_clips:
            result.notes.append("Videos and maps were not checked, because dataset.json or clips.parquet is invalid.")
        else:
            opened_dataset, checks_maps = Dataset(directory, roots=roots), validator.check_commit(validator.metadata)
            clips = [Clip(opened_dataset, clip.record) for clip in indexed_clips]
            rendered_ids = {clip.clip_id for clip in clips if checks_maps and clip.record.maps} & renderable_ids
            clips_with_maps = [clip for clip in clips if clip.clip_id in rendered_ids or clip.record.stored_maps]
            frames_by_id = validator.select_maps(clips_with_maps, all_maps, seed)
            tasks = [MediaCheckTask(clip, videos, checks_maps, frames_by_id.get(clip.clip_id, [])) for clip in clips]
            validator.run_media_checks(tasks)
    result.problems = validator.problems.list_problems()
    return result


class _DatasetValidator:
    """The state that the stages of `validate` share. `metadata` is None if `dataset.json` is invalid."""

    def __init__(self, directory: Path, result: ValidationResult, pool: WorkerPool) -> None:
        self.directory, self.result, self.pool, self.problems = directory, result, pool, ProblemCollector()
        self.metadata = files.read_metadata(directory, self.problems)

    def _locate_file(self, name: str) -> Path:
        return (self.metadata or DatasetMetadata()).locate_file(self.directory, name)

    def check_tables(self) -> list[IndexedClip]:
        """Check the index tables and any boxes, and return the clips that have a valid row in `clips.parquet`."""
        metadata, problems, result = self.metadata, self.problems, self.result
        tables = {name: files.read_table(self._locate_file(name), name, problems) for name in schema.TABLES}
        if invalid_names := [name for name, table in tables.items() if table is None]:
            result.notes.append(f"The checks that depend on {' or '.join(invalid_names)} were skipped.")
        elif metadata:
            files.check_revision(self.directory, metadata, problems)
        for name, count_key in {CLIPS_FILE: "clips", RECORDINGS_FILE: "showings", FRAMES_FILE: "frames"}.items():
            result.checked[count_key] = len(tables[name] or ())

        clips: dict[str, ClipRecord] = {}
        clip_ids = trials = None
        counts = {}
        if (table := tables[CLIPS_FILE]) is not None:
            clips = check_clips(list(map(ClipRecord.from_row, table.to_pylist())), metadata, problems)
            clip_ids = set(table["clip_id"].to_pylist())
            if metadata:
                self._check_shard_list(metadata, set(table["gaze_shard"].drop_null().to_pylist()))
            if len(clips) < len(table):
                result.notes.append("The files of clips with an invalid row in clips.parquet were not checked.")
        if (table := tables[RECORDINGS_FILE]) is not None:
            trials = check_trials([TrialRecord(**row) for row in table.to_pylist()], clip_ids, metadata, problems)
            if not (metadata and metadata.imported):
                missing_ids = [clip_id for clip_id, clip in clips.items() if clip.has_points and clip_id not in trials]
                problems.add_if_any(RECORDINGS_FILE, "has no trial of these clips", missing_ids)
        if (table := tables[FRAMES_FILE]) is not None:
            counts = check_frames(table, clip_ids, clips, problems)
        if (boxes_path := self._locate_file(schema.BOXES_FILE)).exists():
            result.checked["boxes"] = check_boxes(boxes_path, clip_ids, clips, problems)
        return [
            IndexedClip(clip, None if trials is None else trials[clip_id], counts.get(clip_id))
            for clip_id, clip in clips.items()
        ]

    def _check_shard_list(self, metadata: DatasetMetadata, referenced_shards: set[str]) -> None:
        """Compare the shards in `dataset.json` with those that `clips.parquet` refers to and with those on disk."""
        listed_shards = set(metadata.shards)
        for message, names in (
            ("shards is missing files that clips.parquet refers to", referenced_shards - listed_shards),
            ("shards lists files that no clip refers to", listed_shards - referenced_shards),
        ):
            self.problems.add_if_any(METADATA_FILE, message, sorted(names))
        if metadata.get_commit_directory(self.directory).exists():
            return  # an unfinished commit has not deleted the old shards
        expected = {
            name
            for shard in listed_shards | referenced_shards
            for name in (shard, schema.get_excluded_samples_path(shard))
        }
        for subdirectory in ("gaze", "left_out"):
            actual = {f"{subdirectory}/{path.name}" for path in (self.directory / subdirectory).glob("[!.]*.parquet")}
            hint = "Move them out of the dataset: a program that reads the directory as one table would include them."
            self.problems.add_if_any(subdirectory, "contains unexpected files", sorted(actual - expected), hint)

    def check_samples(self, clips: list[IndexedClip]) -> set[str]:
        """Check all shards, and return the ids of the clips whose maps can be rendered from their samples."""
        metadata, checked = self.metadata, self.result.checked
        listed_shards = filter(SHARD_NAME_PATTERN.fullmatch, metadata.shards if metadata else ())
        clips_by_shard: dict[str, list[IndexedClip]] = defaultdict(list, {name: [] for name in listed_shards})
        for clip in clips:
            if clip.record.has_points and clip.record.gaze_shard:
                clips_by_shard[clip.record.gaze_shard].append(clip)
        has_all_clips, tasks, valid_ids = len(clips) == checked["clips"] > 0, [], set()
        checks_frame_times = metadata is not None and not metadata.parameters.playlists
        for name, shard_clips in clips_by_shard.items():
            paths = self._locate_file(name), self._locate_file(schema.get_excluded_samples_path(name))
            tasks.append(ShardCheckTask(name, *paths, shard_clips, has_all_clips, checks_frame_times))
        is_small = checked["frames"] < _MIN_PARALLEL_FRAMES
        for shard_result in self.pool.map(check_shard, tasks, "Checking samples", small=is_small):
            self.problems.merge_problems(shard_result.problems)
            checked["samples"] += shard_result.sample_count
            valid_ids.update(shard_result.valid_clip_ids)
        if any(clip.record.maps and clip.record.clip_id not in valid_ids for clip in clips):
            self.result.notes.append("The maps of clips with invalid samples were not compared.")
        return valid_ids

    def check_commit(self, metadata: DatasetMetadata) -> bool:
        """Return whether the last build has moved all files from its work directory into the dataset."""
        if is_pending := metadata.get_commit_directory(self.directory).exists():
            hint = f"Wait for the build. If it was interrupted, {files.REBUILD_HINT}."
            self.problems.add_problem(schema.WORK_DIRECTORY, "a build has not finished moving its files", hint=hint)
            self.result.notes.append("Maps were not checked, because the build may not have moved them yet.")
        return not is_pending

    def select_maps(self, clips: list[Clip], all_maps: bool, seed: int) -> dict[str, range | list[int]]:
        """Return the indices of the frames whose maps are to be checked, by clip id."""
        offsets = np.cumsum([0, *(clip.num_frames for clip in clips)])
        if all_maps or offsets[-1] <= SAMPLED_MAP_COUNT:
            return {clip.clip_id: range(clip.num_frames) for clip in clips}
        self.result.notes.append(f"The maps were sampled from {offsets[-1]:,} with seed {seed}; --all-maps checks all.")
        indices = np.sort(np.random.default_rng(seed).choice(offsets[-1], SAMPLED_MAP_COUNT, replace=False))
        indices_by_clip = np.split(indices, indices.searchsorted(offsets[1:-1]))
        return {clip.clip_id: (indices_by_clip[index] - offsets[index]).tolist() for index, clip in enumerate(clips)}

    def run_media_checks(self, tasks: list[MediaCheckTask]) -> None:
        """Check the videos and maps of `tasks` in batches."""
        result, video_clips = self.result, [task.clip for task in tasks if task.checks_video and task.clip.video]
        result.checked["videos"] = len(video_clips)
        if any(task.clip.video and not task.checks_video for task in tasks):
            result.notes.append("Videos were not checked (--no-videos).")
        if unidentified_count := sum(not clip.record.video_digest for clip in video_clips):
            result.notes.append(
                f"The footage of {format_count(unidentified_count, 'video')} was not checked, because its identity is "
                "not recorded. Run `drivegaze upgrade DATASET`."
            )
        pixel_count = sum(
            (len(task.frame_indices) + task.checks_video) * task.clip.width * task.clip.height for task in tasks
        )
        is_small = pixel_count < _MIN_PARALLEL_PIXELS and result.checked["frames"] < _MIN_PARALLEL_FRAMES
        batch_size = len(tasks) // _MAX_TASKS + 1
        batches = [tasks[start : start + batch_size] for start in range(0, len(tasks), batch_size)]
        for problems, map_count in self.pool.map(check_media, batches, "Checking videos and maps", small=is_small):
            self.problems.merge_problems(problems)
            result.checked["maps"] += map_count
