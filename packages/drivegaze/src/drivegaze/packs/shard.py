"""Writing one shard of a pack, or reusing the one that an earlier run wrote."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from isal import isal_zlib

from drivegaze.dataset import schema
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset, DatasetHandle
from drivegaze.packs import schema as pack_schema
from drivegaze.packs.records import encode_records
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest, write_atomically
from drivegaze.video import Size

_CONTENT_COLUMNS = [
    name for name in schema.CLIPS.names if name not in (*schema.ANNOTATIONS.names, *schema.FOOTAGE.names, "maps")
]
"""The columns of `clips.parquet` that affect a clip's records."""
_DECODER_VERSION = 2
"""Increment this when the same video file decodes to different frames, so that existing shards are written again."""


@dataclass(frozen=True)
class PackShardTask:
    """The clips of one shard, and the settings of its pack."""

    dataset: DatasetHandle
    clip_ids: list[str]
    output_directory: Path
    size: Size
    quality: int


@dataclass(frozen=True)
class PackShard:
    """A shard on disk, whose records file has `byte_count` bytes."""

    name: str
    byte_count: int
    clip_columns: dict[str, dict[str, Any]]
    """The values of `CLIP_COLUMNS`, by clip id."""
    read_errors: dict[str, str]
    """The error message for each unreadable clip, by id."""
    is_reused: bool


def write_shard(task: PackShardTask) -> PackShard:
    """Write the records and the index of the shard for `task`, unless both are up to date."""
    dataset = task.dataset.open()
    clips = [dataset[clip_id] for clip_id in task.clip_ids]
    stamps = {clip.clip_id: pack_schema.compute_source_stamp(clip) for clip in clips}
    name = _compute_shard_name(dataset, clips, task)
    records_path = pack_schema.get_records_path(task.output_directory, name)
    index_path = pack_schema.get_index_path(task.output_directory, name)
    if not (is_reused := _is_reusable(records_path, index_path, task)):
        _write_files(clips, records_path, index_path, task)
    index = pq.read_table(index_path, columns=["clip_id", "frame"], use_threads=False)
    first_rows = (index["frame"].to_numpy() == 0).nonzero()[0]
    columns = {
        clip_id: {"pack_shard": name, "pack_row": row, "source_stamp": stamps[clip_id]}
        for clip_id, row in zip(index["clip_id"].take(first_rows).to_pylist(), first_rows.tolist(), strict=True)
    }
    return PackShard(
        name, records_path.stat().st_size, columns, _read_resume_state(index_path)["unreadable"], is_reused
    )


@contextmanager
def open_durably(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing that is either complete or absent at `path`, even after a power failure."""
    with write_atomically(path, durable=True) as temporary_path, temporary_path.open("wb") as file:
        yield file


def _compute_shard_name(dataset: Dataset, clips: list[Clip], task: PackShardTask) -> str:
    # The text is part of the format and independent of any class name, so that existing shards keep their names.
    settings = ", ".join(f"{key}={value!r}" for key, value in asdict(dataset.metadata.cleaning).items())
    inputs = f"Cleaning({settings})".encode(), dataset.subjects, *map(_compute_clip_digest, clips)
    return compute_digest(pack_schema.FORMAT_VERSION, task.size, task.quality, *inputs)


def _compute_clip_digest(clip: Clip) -> str:
    """Return a digest of all inputs of the clip's records, including each file's size and modification time."""
    source_paths, versions = pack_schema.list_source_paths(clip), []
    for file in [file for path in source_paths for file in (os.scandir(path) if path.is_dir() else [path])]:
        with suppress(FileNotFoundError):  # a broken symbolic link, which is reported when the clip is read
            versions.append((file.name, file.stat().st_size, file.stat().st_mtime_ns))
    decoder = [_DECODER_VERSION] if any(path.is_file() for path in source_paths) else []
    return compute_digest([clip.record.get_column(name) for name in _CONTENT_COLUMNS], sorted(versions), *decoder)


def _read_resume_state(index_path: Path) -> dict[str, Any]:
    return json.loads(pq.read_schema(index_path).metadata[b"pack"])


def _is_reusable(records_path: Path, index_path: Path, task: PackShardTask) -> bool:
    """Return whether the shard is complete, and all clips that it omits are still unreadable."""
    try:
        state = _read_resume_state(index_path)
        if state["length"] != records_path.stat().st_size:
            return False
    except (OSError, pa.ArrowException):
        return False
    for clip_id in state["unreadable"]:  # a disk or permission error may have been temporary
        with suppress(InputError, OSError):
            for _ in encode_records(task.dataset.open()[clip_id], task.size, task.quality):
                pass
            return False
    return True


def _write_files(clips: list[Clip], records_path: Path, index_path: Path, task: PackShardTask) -> None:
    rows: list[tuple[Any, ...]] = []
    read_errors, index_schema = {}, pack_schema.INDEX_SCHEMA
    with open_durably(records_path) as file:
        for clip in clips:
            start = file.tell()
            try:
                rows += _append_clip(clip, file, task)
            except (InputError, PermissionError, FileNotFoundError) as error:
                read_errors[clip.clip_id] = str(error)
                file.truncate(file.seek(start))
        state = {"length": file.tell(), "unreadable": read_errors}
    table = pa.Table.from_pylist([dict(zip(index_schema.names, row, strict=True)) for row in rows], index_schema)
    with open_durably(index_path) as file:
        pq.write_table(table.replace_schema_metadata({"pack": json.dumps(state)}), file, compression="zstd")


def _append_clip(clip: Clip, file: BinaryIO, task: PackShardTask) -> list[tuple[Any, ...]]:
    """Write the records of `clip` to `file`, and return their index rows."""
    rows = []
    for frame_index, (parts, has_gaze) in enumerate(encode_records(clip, task.size, task.quality)):
        record = b"".join(parts)
        rows.append((clip.clip_id, frame_index, file.tell(), *map(len, parts), isal_zlib.crc32(record), has_gaze))
        file.write(record)
    return rows
