"""`boxes.parquet`, the optional table of a dataset's bounding boxes, sorted by clip, frame and object.

The file is not part of the dataset's revision, so adding boxes does not invalidate caches or training runs.
"""

import logging
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from drivegaze.dataset.schema import BOXES, CLIP_BOXES
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import write_atomically

logger = logging.getLogger(__name__)

SORT_KEYS = [("frame", "ascending"), ("object", "ascending")]
_ROW_GROUP_SIZE = 4096
"""A row group for each clip would make the footer of MM-AU's boxes larger than 10 MB."""
_REPAIR_HINT = "Restore it, or delete it and run `drivegaze add-boxes` again."


@dataclass(frozen=True, eq=False)
class BoxStore:
    """Random access by clip to one version of the file `path`. Create it with `open_box_store`."""

    path: Path
    rows_by_clip: dict[str, range]
    footer: pq.FileMetaData | None = None
    row_group_starts: tuple[int, ...] = ()

    def read_clip_boxes(self, clip_id: str) -> pa.Table:
        """Return the boxes of one clip, with the schema `CLIP_BOXES`."""
        if (rows := self.rows_by_clip.get(clip_id)) is None:
            return CLIP_BOXES.empty_table()
        first, last = (bisect_right(self.row_group_starts, row) - 1 for row in (rows[0], rows[-1]))
        boxes = pa.concat_tables([_read_row_group(self, index) for index in range(first, last + 1)])
        return boxes.slice(rows.start - self.row_group_starts[first], len(rows)).combine_chunks()

    def read_all_boxes(self) -> dict[str, pa.Table]:
        """Return the boxes of every clip by its id, which is faster than reading the clips in a random order."""
        row_groups = [_read_row_group(self, index) for index in range(len(self.row_group_starts))]
        boxes = pa.concat_tables([CLIP_BOXES.empty_table(), *row_groups])
        return {clip_id: boxes.slice(rows.start, len(rows)) for clip_id, rows in self.rows_by_clip.items()}


@lru_cache(maxsize=8)
def _read_row_group(store: BoxStore, index: int) -> pa.Table:
    """Read row group `index` of `store`. The result is cached, because consecutive clips share a row group."""
    try:
        with pq.ParquetFile(store.path, metadata=store.footer, pre_buffer=False) as file:
            return file.read_row_group(index, CLIP_BOXES.names, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{store.path} cannot be read ({error}). {_REPAIR_HINT}") from None


def open_box_store(path: Path) -> BoxStore:
    """Return the current version of the file `path`, which has no boxes if the file does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return BoxStore(path, {})
    return _open_version(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=4)
def _open_version(path: Path, version: tuple[int, ...]) -> BoxStore:
    try:
        with pq.ParquetFile(path) as file:
            if not file.schema_arrow.equals(BOXES):
                raise InputError(f"{path} does not have the columns and types of a dataset's boxes. {_REPAIR_HINT}")
            footer, rows_by_clip, row_count, row_group_starts = file.metadata, dict[str, range](), 0, []
            for index in range(file.num_row_groups):
                row_group_starts.append(row_count)
                clip_ids = file.read_row_group(index, ["clip_id"], use_threads=False)["clip_id"].combine_chunks()
                runs, offset = pc.run_end_encode(clip_ids), row_count
                for clip_id, run_end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
                    rows = rows_by_clip.get(clip_id, range(row_count, row_count))
                    if rows.stop != row_count:
                        raise InputError(f"{path} is not sorted by clip_id. {_REPAIR_HINT}")
                    row_count = offset + run_end
                    rows_by_clip[clip_id] = range(rows.start, row_count)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). {_REPAIR_HINT}") from None
    return BoxStore(path, rows_by_clip, footer, tuple(row_group_starts))


def write_boxes(path: Path, clips: Iterable[tuple[str, pa.Table]]) -> None:
    """Write the (clip id, boxes) pairs of `clips`, which are in id order, without holding them all in memory."""
    with pq.ParquetWriter(path, BOXES, compression="zstd", write_page_checksum=True) as writer:
        pending = BOXES.empty_table()
        for clip_id, boxes in clips:
            clip_ids = pa.repeat(clip_id, len(boxes))
            pending = pa.concat_tables([pending, pa.table([clip_ids, *boxes.columns], schema=BOXES)])
            if row_count := len(pending) // _ROW_GROUP_SIZE * _ROW_GROUP_SIZE:
                writer.write_table(pending.slice(0, row_count), _ROW_GROUP_SIZE)
                pending = pending.slice(row_count)
        if len(pending):
            writer.write_table(pending)


def select_frames(boxes: pa.Table, frames: Collection[int] | np.ndarray) -> pa.Table:
    """Return the rows of `boxes` on any of `frames`."""
    return boxes.filter(np.isin(boxes["frame"].to_numpy(), np.asarray(frames)))


def write_retained_boxes(store: BoxStore, old_clips: pa.Table, new_clips: pa.Table, path: Path) -> None:
    """If a new version of `clips.parquet` invalidates any boxes of `store`, write the remaining ones to `path`.

    All boxes of a clip are invalid if it is deleted or its video changes, as are boxes past a shortened clip's end.
    """
    old_rows, new_rows = (
        {row["clip_id"]: row for row in clips.select(["clip_id", "num_frames", "video_digest"]).to_pylist()}
        for clips in (old_clips, new_clips)
    )
    retained_boxes = {}
    for clip_id in store.rows_by_clip.keys() & old_rows.keys():
        old, new = old_rows[clip_id], new_rows.get(clip_id)
        if new is None or (old["video_digest"] and new["video_digest"] not in (None, old["video_digest"])):
            retained_boxes[clip_id] = CLIP_BOXES.empty_table()
        elif new["num_frames"] < old["num_frames"]:
            boxes = select_frames(store.read_clip_boxes(clip_id), range(new["num_frames"]))
            if len(boxes) < len(store.rows_by_clip[clip_id]):
                retained_boxes[clip_id] = boxes
    if retained_boxes:
        write_updated_boxes(store, retained_boxes, path)
        logger.warning(
            "Boxes of %s were deleted, since the clip is removed, is shorter or has another video: %s.",
            format_count(len(retained_boxes), "clip"),
            format_truncated_list(sorted(retained_boxes)),
        )


def write_added_objects(store: BoxStore, boxes_by_clip: Mapping[str, pa.Table], path: Path) -> None:
    """Write `store` to `path`, which may be its own, with the objects of `boxes_by_clip` added or replaced."""
    merged_boxes = {}
    for clip_id, added in boxes_by_clip.items():
        stored = store.read_clip_boxes(clip_id)
        others = stored.filter(pc.invert(pc.is_in(stored["object"], added["object"].unique())))
        merged_boxes[clip_id] = pa.concat_tables([others, added]).sort_by(SORT_KEYS)
    with write_atomically(path) as temporary_path:
        write_updated_boxes(store, merged_boxes, temporary_path)


def write_updated_boxes(store: BoxStore, boxes_by_clip: dict[str, pa.Table], path: Path) -> None:
    """Write the boxes of `store` to `path`, with those of the clips in `boxes_by_clip` replaced."""
    clips = (
        (clip_id, boxes_by_clip[clip_id] if clip_id in boxes_by_clip else store.read_clip_boxes(clip_id))
        for clip_id in sorted({*store.rows_by_clip, *boxes_by_clip})
    )
    write_boxes(path, clips)
