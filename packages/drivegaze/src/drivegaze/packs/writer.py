"""`drivegaze pack`: assigns clips to shards, writes them in workers, and commits by replacing `pack.json`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from drivegaze.dataset import schema
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.gaze.maps import validate_size
from drivegaze.packs import schema as pack_schema
from drivegaze.packs.schema import MANIFEST_FILE, PackManifest
from drivegaze.packs.shard import PackShard, PackShardTask, open_durably, write_shard
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike, compute_digest, lock_output_directory, serialize_root_path
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import Size

MAX_SIDE_PX = 4096
_TARGET_SHARD_COUNT, _MIN_SHARD_FRAMES, _MAX_SHARD_PIXELS = 32, 500, 60_000 * 224 * 224
"""These values yield enough shards to use all cores, and limit each shard to about one gigabyte."""
_PACK_FILE_PATTERN = re.compile(r"[0-9a-f]{16}\.(records|(index|clips|recordings|boxes)\.parquet)")


@dataclass(frozen=True)
class PackSummary:
    """The result of `write_pack`. The counts refer to the complete pack, including its reused shards."""

    path: Path
    size: Size
    clip_count: int
    frame_count: int
    byte_count: int
    shard_count: int
    reused_shard_count: int
    left_out: dict[str, str]
    """The reason for each excluded clip by id, as stored in `pack.json`."""

    def __str__(self) -> str:
        clips, frames = format_count(self.clip_count, "clip"), format_count(self.frame_count, "frame")
        lines = [
            f"{self.path}: {clips} and {frames} at {self.size[1]}x{self.size[0]}",
            f"{self.byte_count / 1e6:,.1f} MB, {self.byte_count / self.frame_count / 1e3:.1f} kB per frame; "
            f"shards: {self.shard_count - self.reused_shard_count} written, {self.reused_shard_count} reused",
        ]
        if self.left_out:
            lines.append(f"Excluded {format_count(len(self.left_out), 'clip')}, as listed in {MANIFEST_FILE}:")
            lines += [f"  {clip_id}: {reason}" for clip_id, reason in list(self.left_out.items())[:10]]
        return "\n".join(lines)


@check_argument_types
def write_pack(
    dataset: PathLike | Dataset,
    out: PathLike,
    size: Size | None = None,
    *,
    quality: int | None = None,
    workers: int | None = None,
) -> PackSummary:
    """Write a dataset's resized frames, gaze and boxes into a few large files, which `GazeClips` loads quickly.

    Only missing or outdated shards are written, and an existing pack remains usable until the new one is complete.

    Args:
        dataset: A dataset directory, or an open dataset.
        out: A new or empty directory, or an existing pack of the same dataset, size and quality.
        size: The (height, width) to stretch the frames to, at most 4,096 pixels per side. The default is that of the
            existing pack, or (224, 224).
        quality: The JPEG quality, from 1 to 100. The default is that of the existing pack, or 92.
        workers: The number of worker processes. The default is one per CPU core.

    Returns:
        The pack's size and counts, and the clips that were excluded.
    """
    dataset, directory = dataset if isinstance(dataset, Dataset) else Dataset(dataset), Path(out).resolve()
    if pack_schema.is_pack(dataset.path):
        raise InputError(f"{dataset.path} is a pack, not a dataset. Specify its source dataset.")
    size = validate_size("--size", size, (MAX_SIDE_PX, MAX_SIDE_PX)) if size else None
    if quality is not None and not 1 <= quality <= 100:
        raise InputError(f"--quality must be from 1 to 100, got {quality}.")
    with WorkerPool(workers) as pool, lock_output_directory(directory, "drivegaze pack", MANIFEST_FILE):
        existing = PackManifest.read(directory) if (directory / MANIFEST_FILE).exists() else None
        size = size or ((existing.height, existing.width) if existing else (224, 224))
        quality = quality or (existing.quality if existing else 92)
        clips, exclusions = _select_clips(dataset)
        if existing:
            _check_compatibility(existing, directory, dataset, size, quality)
        _check_exclusions(existing, directory, dataset, exclusions)
        tasks = [PackShardTask(dataset.handle, ids, directory, size, quality) for ids in _partition_clips(clips, size)]
        shards = list(pool.map(write_shard, tasks, "Packing"))
        exclusions |= {clip_id: error for shard in shards for clip_id, error in shard.read_errors.items()}
        _check_exclusions(existing, directory, dataset, exclusions)
        table = _commit_pack(dataset, directory, size, quality, shards, exclusions)
    frame_count, byte_count = sum(table["num_frames"].to_pylist()), sum(shard.byte_count for shard in shards)
    reused_count = sum(shard.is_reused for shard in shards)
    return PackSummary(directory, size, len(table), frame_count, byte_count, len(shards), reused_count, exclusions)


def _select_clips(dataset: Dataset) -> tuple[list[Clip], dict[str, str]]:
    """Return the clips that can be packed, and the manifest's `left_out` entries for the others."""
    clips, exclusions = [], {}
    for clip in dataset:
        if missing_paths := clip.find_missing_files():
            exclusions[clip.clip_id] = f"{missing_paths[0]} is missing or incomplete."
        elif clip.video or clip.has_gaze:
            clips.append(clip)
        else:
            exclusions[clip.clip_id] = "It has neither video nor gaze."
    return clips, exclusions


def _check_compatibility(existing: PackManifest, directory: Path, dataset: Dataset, size: Size, quality: int) -> None:
    if (existing.height, existing.width, existing.quality) != (*size, quality):
        raise InputError(
            f"{directory} is packed at {existing.width}x{existing.height} and quality {existing.quality}, but "
            f"{size[1]}x{size[0]} and quality {quality} were requested. Specify another directory."
        )
    is_same_revision = existing.dataset_revision == dataset.metadata.revision
    if not is_same_revision and dataset.path not in existing.find_source_datasets(directory):
        raise InputError(
            f"{directory} is a pack of another dataset, {existing.dataset_places[-1]}. Specify another directory."
        )


def _check_exclusions(
    existing: PackManifest | None, directory: Path, dataset: Dataset, reasons: dict[str, str]
) -> None:
    """Raise if all clips are excluded, or any clip of the `existing` pack, which may hold the only copy of a video."""
    if len(reasons) == len(dataset):
        raise InputError(f"No clip of {dataset.path} can be packed: {format_truncated_list(reasons.values(), 1)}")
    if existing and (path := pack_schema.get_table_path(directory, existing.revision, schema.CLIPS_FILE)).exists():
        packed_ids = pq.read_table(path, columns=["clip_id"])["clip_id"].to_pylist()
        excluded_ids = [clip_id for clip_id in packed_ids if clip_id in reasons]
        if lost_ids := [clip_id for clip_id in excluded_ids if pack_schema.list_source_paths(dataset[clip_id])]:
            raise InputError(
                f"{directory} contains {format_truncated_list(lost_ids)}, which cannot be packed again: "
                f"{reasons[lost_ids[0]]} Restore the files, or specify another directory."
            )


def _partition_clips(clips: list[Clip], size: Size) -> list[list[str]]:
    """Return the clip ids of each shard. The partition ignores the worker count, so any machine can resume."""
    target_frames = max(_MIN_SHARD_FRAMES, sum(clip.num_frames for clip in clips) // _TARGET_SHARD_COUNT)
    # Rounding down to a power of two keeps the shard boundaries stable when a few clips are added.
    frame_limit = min(1 << target_frames.bit_length() - 1, _MAX_SHARD_PIXELS // (size[0] * size[1]))
    shards: list[list[str]] = []
    frame_count = frame_limit
    for clip in clips:
        if frame_count >= frame_limit:
            shards.append([])
            frame_count = 0
        shards[-1].append(clip.clip_id)
        frame_count += clip.num_frames
    return shards


def _commit_pack(
    dataset: Dataset, directory: Path, size: Size, quality: int, shards: list[PackShard], exclusions: dict[str, str]
) -> pa.Table:
    """Write the tables and the manifest, delete obsolete files, and return the table of the packed clips."""
    columns = {clip_id: values for shard in shards for clip_id, values in shard.clip_columns.items()}
    rows = [clip.record.to_row() | columns[clip.clip_id] for clip in dataset if clip.clip_id in columns]
    clips = pa.Table.from_pylist(
        rows, pa.schema([*dataset.read_table(schema.CLIPS_FILE).schema, *pack_schema.CLIP_COLUMNS])
    )
    recordings = dataset.read_table(schema.RECORDINGS_FILE, pack_schema.RECORDING_COLUMNS)
    metadata = dataset.metadata
    manifest = PackManifest(
        *size,
        quality,
        sigma_px=metadata.parameters.sigma_px,
        radius_px=metadata.parameters.radius_px,
        labels=metadata.cleaning.labels,
        fixations_only=metadata.cleaning.fixations_only,
        window_ms=metadata.cleaning.window_ms,
        shards={shard.name: shard.byte_count for shard in shards},
        left_out=exclusions,
        dataset_name=dataset.name,
        dataset_places=list(dict.fromkeys([serialize_root_path(directory, dataset.path), dataset.path.as_posix()])),
        dataset_revision=metadata.revision,
        roots={name: root.as_posix() for name, root in dataset.roots.items()},
        boxes_digest=pack_schema.compute_boxes_digest(dataset.path),
    )
    manifest = replace(manifest, revision=compute_digest(manifest.to_json(), columns))
    for name, table in {schema.CLIPS_FILE: clips, schema.RECORDINGS_FILE: recordings}.items():
        with open_durably(pack_schema.get_table_path(directory, manifest.revision, name)) as file:
            pq.write_table(table, file, compression="zstd")
    if manifest.boxes_digest:
        with open_durably(pack_schema.get_table_path(directory, manifest.revision, schema.BOXES_FILE)) as file:
            file.write(dataset.box_store.path.read_bytes())
    with open_durably(directory / MANIFEST_FILE) as file:
        file.write(manifest.to_json().encode())
    for path in list(directory.iterdir()):
        if _PACK_FILE_PATTERN.fullmatch(path.name) and path.name[:16] not in (manifest.revision, *manifest.shards):
            path.unlink()
    return clips
