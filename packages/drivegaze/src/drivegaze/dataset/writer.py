"""Atomic changes to a dataset: at any moment, a reader sees either the complete old or the complete new revision.

New files are staged in the work directory, and replacing `dataset.json` commits them. They are then moved to their
final paths. Until that is done, readers find them in the work directory, and the next build finishes the move.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from drivegaze.dataset import schema
from drivegaze.dataset.box_store import open_box_store, write_added_objects, write_retained_boxes
from drivegaze.dataset.reader import Dataset, is_dataset
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import (
    compute_digest,
    compute_file_sha256,
    is_safe_relative_path,
    lock_output_directory,
    sync_file,
    write_text,
)

_OBSOLETE_FILE, _NEW_MAPS_FILE = "obsolete.json", "maps.json"


class Transaction:
    """One change to the dataset in `directory`. Create it with `open_transaction`, which holds the lock."""

    def __init__(self, directory: Path, is_import: bool) -> None:
        self.directory = directory
        self._work_directory = directory / schema.WORK_DIRECTORY
        self.staging_directory, self.scratch_directory = (
            self._work_directory / "staged",
            self._work_directory / "scratch",
        )
        self.map_cache_directory = self._work_directory / "maps"
        """Rendered maps, by content digest. They survive an interrupted build, so that the next one can reuse them."""
        if is_dataset(directory):
            self._finish_commit(schema.DatasetMetadata.read(directory))
        elif (directory / "gaze").exists() or (directory / "clips").exists():
            raise InputError(f"{directory} has data but no {schema.METADATA_FILE}. Build into a new directory.")
        self.old_dataset = old = Dataset(directory) if is_dataset(directory) else None
        if old and is_import and not old.metadata.imported:
            raise InputError(f"{directory} was built from logs, and an import would replace it. Use a new directory.")
        if old and not is_import and old.metadata.imported:
            raise InputError(f"{directory} was imported. Import it again to change it, or build into a new directory.")
        self.discard_uncommitted()
        (self.staging_directory / "gaze").mkdir(parents=True)
        self.scratch_directory.mkdir()

    def write_table(self, name: str, table: pa.Table) -> None:
        """Stage `table` as the index file `name`."""
        pq.write_table(table, self.staging_directory / name, compression="zstd")

    def commit(
        self,
        metadata: schema.DatasetMetadata,
        new_maps: dict[str, str],
        stale_maps: dict[str, int],
        new_boxes: Mapping[str, pa.Table] | None = None,
    ) -> None:
        """Make the staged files the dataset's current revision, with `metadata` as its `dataset.json`.

        By a clip's final maps directory, `new_maps` holds the name of the subdirectory of `map_cache_directory` to move
        there, and `stale_maps` the number of PNG files to delete there. `new_boxes` holds objects to store, by clip id.
        """
        staging = self.staging_directory
        table_paths = [staging / name for name in schema.TABLES]
        if (old := self.old_dataset) is not None and old.has_boxes:
            old_clips, new_clips = old.read_table(schema.CLIPS_FILE), pq.read_table(staging / schema.CLIPS_FILE)
            write_retained_boxes(old.box_store, old_clips, new_clips, staging / schema.BOXES_FILE)
        if new_boxes:
            boxes_directory = staging if (staging / schema.BOXES_FILE).exists() else self.directory
            write_added_objects(
                open_box_store(boxes_directory / schema.BOXES_FILE), new_boxes, staging / schema.BOXES_FILE
            )
        content = replace(metadata, revision="").to_json()
        metadata = replace(metadata, revision=compute_digest(content, *map(compute_file_sha256, table_paths)))
        current_files = _list_sample_files(metadata.shards)
        old_files = _list_sample_files(self.old_dataset.metadata.shards if self.old_dataset else ())
        for path in list(staging.glob("*/*")):
            if path.relative_to(staging).as_posix() not in current_files:  # superseded later in the same build
                path.unlink()
        with suppress(OSError):
            (staging / "left_out").rmdir()
        obsolete = {"shards": sorted(old_files - current_files), "maps": stale_maps}
        write_text(staging / _OBSOLETE_FILE, json.dumps(obsolete))
        write_text(staging / _NEW_MAPS_FILE, json.dumps(new_maps))
        pending_path = self.scratch_directory / schema.METADATA_FILE
        pending_path.write_text(metadata.to_json(), encoding="utf-8")
        # The old samples are deleted next, so the new ones must be on disk in case of a power failure.
        for path in [pending_path, *staging.glob("*.parquet"), *staging.glob("*/*")]:
            sync_file(path)
        staging.rename(metadata.get_commit_directory(self.directory))
        pending_path.replace(self.directory / schema.METADATA_FILE)
        self._finish_commit(metadata)

    def update_clips(self, values_by_clip: Mapping[str, Mapping[str, Any]]) -> None:
        """Commit the existing dataset with new values in some columns of `clips.parquet`, specified by clip id."""
        assert self.old_dataset is not None
        if not values_by_clip:
            return
        clips = self.old_dataset.read_table(schema.CLIPS_FILE)
        rows = [{**row, **values_by_clip.get(row["clip_id"], {})} for row in clips.to_pylist()]
        self.write_table(schema.CLIPS_FILE, pa.Table.from_pylist(rows, clips.schema))
        for name in (schema.FRAMES_FILE, schema.RECORDINGS_FILE):
            shutil.copyfile(self.directory / name, self.staging_directory / name)
        self.commit(self.old_dataset.metadata, {}, {})

    def discard_uncommitted(self) -> None:
        """Delete the staged and scratch files that were never committed."""
        metadata = schema.DatasetMetadata.read(self.directory) if is_dataset(self.directory) else None
        for directory in [self.staging_directory, self.scratch_directory, *self._work_directory.glob("commit-*")]:
            if metadata is None or directory != metadata.get_commit_directory(self.directory):
                shutil.rmtree(directory, ignore_errors=True)

    def _finish_commit(self, metadata: schema.DatasetMetadata) -> None:
        """Delete obsolete files and move committed ones to their final paths. This can be interrupted and repeated."""
        commit_directory = metadata.get_commit_directory(self.directory)
        if not commit_directory.exists():
            return
        if (list_path := commit_directory / _OBSOLETE_FILE).exists():
            obsolete = json.loads(list_path.read_text())
            for shard in obsolete["shards"]:
                self._resolve_stored_path(shard).unlink(missing_ok=True)
            with suppress(OSError):
                (self.directory / "left_out").rmdir()
            for name, frame_count in obsolete["maps"].items():
                _remove_maps(self._resolve_stored_path(name), frame_count)
            list_path.unlink()
        if (list_path := commit_directory / _NEW_MAPS_FILE).exists():
            for name, digest in json.loads(list_path.read_text()).items():
                _move_and_merge(self.map_cache_directory / digest, self._resolve_stored_path(name))
            shutil.rmtree(self.map_cache_directory, ignore_errors=True)
            list_path.unlink()
        _move_and_merge(commit_directory, self.directory)

    def _resolve_stored_path(self, name: str) -> Path:
        """Return the path `name` inside the dataset. An untrusted dataset must not cause deletions outside itself."""
        if not is_safe_relative_path(name):
            raise InputError(f"{self.directory} refers to the external path {name}. Build into a new directory.")
        return self.directory / name


@contextmanager
def open_transaction(directory: Path, is_import: bool = False) -> Iterator[Transaction]:
    """Lock the dataset `directory` and yield a transaction. Uncommitted files are deleted on exit."""
    with lock_output_directory(directory, "drivegaze build-maps", schema.METADATA_FILE):
        transaction = Transaction(directory, is_import)
        try:
            yield transaction
        finally:
            transaction.discard_uncommitted()


@contextmanager
def edit_dataset(directory: Path) -> Iterator[tuple[Dataset, Transaction]]:
    """Lock an existing dataset, built or imported, and yield it with a transaction for `update_clips`."""
    is_imported = bool(schema.DatasetMetadata.read(directory).imported)
    with open_transaction(directory.resolve(), is_import=is_imported) as transaction:
        assert transaction.old_dataset is not None
        yield transaction.old_dataset, transaction


def _list_sample_files(shards: Iterable[str]) -> set[str]:
    return {name for shard in shards for name in (shard, schema.get_excluded_samples_path(shard))}


def _remove_maps(directory: Path, frame_count: int) -> None:
    for frame in range(frame_count):
        (directory / schema.format_map_name(frame)).unlink(missing_ok=True)
    with suppress(OSError):  # the directories remain if they contain other files
        directory.rmdir()
        directory.parent.rmdir()


def _move_and_merge(source: Path, target: Path) -> None:
    """Move the file or directory `source` to `target`, merging it into a directory that exists."""
    if target.is_dir() and source.is_dir():
        for child in source.iterdir():
            _move_and_merge(child, target / child.name)
        source.rmdir()
    elif source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
