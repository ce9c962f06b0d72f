"""Reading a pack (pre-resized frames and gaze in shard files) through the interface of its source dataset."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import isal_zlib

from drivegaze.dataset import schema
from drivegaze.dataset.box_store import BoxStore, open_box_store
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.dataset.records import ClipRecord
from drivegaze.dataset.shards import POINT_DTYPE, PointBuffer
from drivegaze.packs import records
from drivegaze.packs import schema as pack_schema
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.video import Size

logger = logging.getLogger(__name__)

_REPAIR_HINT = "Copy it again, or delete it and run `drivegaze pack` again."


class Pack(Dataset):
    """An open pack, whose clips provide frames, maps and fixation masks at the (height, width) in `size`.

    Args:
        path: The directory that `drivegaze pack` wrote.
        allow_stale: Whether to open the pack although its source dataset has changed since it was packed. By default,
            that is an error if the dataset is still at its recorded path. If only its boxes have changed, only reading
            boxes is an error.
    """

    @check_argument_types
    def __init__(self, path: PathLike, *, allow_stale: bool = False) -> None:
        self.manifest = pack_schema.PackManifest.read(Path(path))
        self.path, self.metadata = Path(path).resolve(), self.manifest.dataset_metadata
        self.roots = {name: Path(root) for name, root in self.manifest.roots.items()}
        self.size: Size = (self.manifest.height, self.manifest.width)
        for shard_name, byte_count in self.manifest.shards.items():
            records_path = pack_schema.get_records_path(self.path, shard_name)
            has_index = pack_schema.get_index_path(self.path, shard_name).is_file()
            if not (has_index and records_path.is_file() and records_path.stat().st_size == byte_count):
                raise InputError(f"{records_path} or its index is missing or truncated. {_REPAIR_HINT}")
        if self.manifest.boxes_digest and not (boxes_path := self._get_table_path(schema.BOXES_FILE)).is_file():
            raise InputError(f"{boxes_path} is missing. {_REPAIR_HINT}")
        self._needs_box_check = not allow_stale
        self._set_clips_table(self.read_table(schema.CLIPS_FILE))
        if not allow_stale:
            self._check_sources()

    @property
    def name(self) -> str:
        return self.manifest.dataset_name

    @property
    def box_store(self) -> BoxStore:
        """The packed boxes. The first access raises `InputError` if the source dataset now has other boxes."""
        if self._needs_box_check:
            dataset_paths = self.manifest.find_source_datasets(self.path)
            if dataset_paths and self.manifest.boxes_digest not in map(pack_schema.compute_boxes_digest, dataset_paths):
                raise self._make_stale_error(f"The table of boxes of {dataset_paths[0]}")
            self._needs_box_check = False
        boxes_path = self._get_table_path(schema.BOXES_FILE)
        if self.manifest.boxes_digest and not boxes_path.is_file():
            raise InputError(f"{boxes_path} no longer exists. If the pack was rewritten, open it again.")
        return open_box_store(boxes_path)

    def check_size(self, size: Size) -> None:
        """Raise `InputError` unless `size` is the (height, width) of the packed frames."""
        if tuple(size) != self.size:
            raise InputError(
                f"{self.path} requires size={self.size}, got {tuple(size)}. Use the pack's size, or pack again into "
                f"another directory with --size {size[1]}x{size[0]}."
            )

    def make_gaze_frame_finder(self, subjects: Collection[str] | None) -> Callable[[Clip], np.ndarray]:
        """Return a function that computes which frames of a clip have gaze of `subjects`."""
        return lambda clip: clip.find_frames_with_gaze(subjects)

    def _check_sources(self) -> None:
        """Raise if the source dataset has changed, and warn if its videos or image directories were modified."""
        dataset_paths = self.manifest.find_source_datasets(self.path)
        revisions = (schema.DatasetMetadata.read(path).revision for path in dataset_paths)
        if dataset_paths and self.manifest.dataset_revision not in revisions:
            raise self._make_stale_error(str(dataset_paths[0]))
        modified_ids = []
        for clip in self if any(root.exists() for root in self.roots.values()) else ():
            with suppress(OSError):  # a pack does not need its source files
                if pack_schema.compute_source_stamp(clip) != clip.record.get_column("source_stamp"):
                    modified_ids.append(clip.clip_id)
        if modified_ids:  # not an error, because copying the files also changes their modification times
            clip_ids, hint = format_truncated_list(modified_ids), self._get_repack_hint()
            logger.warning(f"The source files of {clip_ids} were modified after {self.path} was packed. {hint}.")

    def _make_stale_error(self, source_name: str) -> InputError:
        return InputError(
            f"{source_name} has changed since {self.path} was packed. {self._get_repack_hint()}, or open "
            "drivegaze.packs.Pack(path, allow_stale=True)."
        )

    def _get_repack_hint(self) -> str:
        dataset_path = next(iter(self.manifest.find_source_datasets(self.path)), "DATASET")
        return f"Run `drivegaze pack {dataset_path} --out {self.path}` again"

    def _get_split_hint(self) -> str:
        return "Run `drivegaze split` on its source dataset and pack that again"

    def _create_clip(self, row: dict[str, Any]) -> "PackedClip":
        return PackedClip(self, ClipRecord.from_row(row))

    def _get_table_path(self, name: str) -> Path:
        if name == schema.FRAMES_FILE:
            raise InputError(f"{self.path} is a pack, which has no {name}. Open its source dataset.")
        return pack_schema.get_table_path(self.path, self.manifest.revision, name)

    def __repr__(self) -> str:
        return f"<Pack {self.path}: {len(self):,} clips, {self.size[1]}x{self.size[0]}>"


@dataclass(frozen=True)
class _ShardIndex:
    """The columns of a shard's index. `part_lengths` has shape (records, RECORD_PARTS), and the others (records,)."""

    offsets: np.ndarray
    part_lengths: np.ndarray
    checksums: np.ndarray
    has_gaze: np.ndarray


@lru_cache(maxsize=1024)
def _read_index(path: Path, _revision: str) -> _ShardIndex:
    """Read a shard's index. `_revision` is part of the cache key, so that a rewritten pack is read again."""
    columns = pack_schema.INDEX_SCHEMA.names[2:]
    try:
        with pq.ParquetFile(path) as file:
            table = file.read(columns, use_threads=False)
        offsets, *part_lengths, checksums, has_gaze = (table[name].to_numpy() for name in columns)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). {_REPAIR_HINT}") from None
    return _ShardIndex(offsets, np.stack(part_lengths, axis=1), checksums, has_gaze)


def _stack_images(images: Iterable[np.ndarray], shape: tuple[int, ...], dtype: type) -> np.ndarray:
    output: np.ndarray = np.empty(shape, dtype)
    for output_image, image in zip(output, images, strict=True):
        output_image[:] = image
    return output


class PackedClip(Clip):
    """A clip of a pack. It buffers the last records, so that a window's frames, maps and masks need only one read."""

    dataset: Pack

    def __init__(self, pack: Pack, record: ClipRecord) -> None:
        super().__init__(pack, record)
        self._shard_name, self._first_row = record.get_column("pack_shard"), record.get_column("pack_row")
        self._buffered_frames, self._buffer = range(0), memoryview(b"")

    def frames(
        self, frames: Iterable[int] | None = None, size: Size | None = None, *, fast: bool = False
    ) -> np.ndarray:
        """Return the packed frames as uint8 RGB of shape (frames, height, width, 3). `fast` has no effect."""
        frame_indices, size = self._resolve_frames(frames), self._resolve_size(size)
        return _stack_images(self.iter_fast_frames(frame_indices, size), (len(frame_indices), *size, 3), np.uint8)

    def iter_fast_frames(self, frames: Iterable[int], size: Size) -> Iterator[np.ndarray]:
        """Decode the packed frames one at a time, so that a data loader can convert each from the CPU cache."""
        if not self.record.video:
            self._raise_missing_data("no video")
        return map(records.decode_image, self._read_sized_part("picture", self._resolve_frames(frames), size))

    def read_points(self, start: int, stop: int, with_subjects: bool = True) -> PointBuffer:
        """Return the gaze samples of the frames in [`start`, `stop`)."""
        if not self.has_points:
            self._raise_missing_data("no points")
        parts = self._read_part("points", np.arange(max(start, 0), min(stop, self.num_frames)))
        row_offsets = np.cumsum([0, *map(len, parts)]) // POINT_DTYPE.itemsize
        return PointBuffer(np.frombuffer(b"".join(parts), POINT_DTYPE), row_offsets, max(start, 0))

    def find_frames_with_gaze(self, subjects: Collection[str] | None = None) -> np.ndarray:
        """Return whether the map of each frame is nonzero, as a bool array of shape (frames,)."""
        if subjects is not None:
            return super().find_frames_with_gaze(subjects)
        return self._index.has_gaze[self._first_row :][: self.num_frames].copy()

    def find_missing_files(self, with_video: bool = True, with_gaze: bool = True) -> list[Path]:
        """Return an empty list, because the files of a pack are checked when it is opened."""
        return []

    def samples(self, columns: Iterable[str] | None = None, left_out: bool = False) -> pa.Table:
        """Raise `InputError`, because a pack stores only the sample columns that maps require."""
        raise InputError(f"{self.dataset.path} is a pack, which has no sample timestamps. Open its source dataset.")

    def _resolve_size(self, size: Size | None) -> Size:
        return super()._resolve_size(self.dataset.size if size is None else size)

    def _read_precomputed_maps(self, frame_indices: np.ndarray, size: Size, as_float: bool) -> np.ndarray:
        shape = (len(frame_indices), *size)
        if as_float:
            return _stack_images(self._iter_precomputed_float_maps(frame_indices, size), shape, np.float32)
        return _stack_images(self._iter_stored_maps(frame_indices, size), shape, np.uint8)

    def _iter_precomputed_float_maps(self, frame_indices: np.ndarray, size: Size) -> Iterator[np.ndarray]:
        return (np.divide(gaze_map, np.float32(255)) for gaze_map in self._iter_stored_maps(frame_indices, size))

    def _iter_stored_maps(self, frame_indices: np.ndarray, size: Size) -> Iterator[np.ndarray]:
        return (records.decode_map(data, size) for data in self._read_sized_part("map", frame_indices, size))

    def _read_precomputed_fixations(self, frame_indices: np.ndarray, size: Size) -> np.ndarray:
        masks = (records.decode_mask(data, size) for data in self._read_sized_part("mask", frame_indices, size))
        return _stack_images(masks, (len(frame_indices), *size), bool)

    @cached_property
    def _index(self) -> _ShardIndex:
        pack = self.dataset
        return _read_index(pack_schema.get_index_path(pack.path, self._shard_name), pack.manifest.revision)

    def _read_sized_part(self, part: str, frame_indices: np.ndarray, size: Size) -> list[memoryview]:
        self.dataset.check_size(size)
        return self._read_part(part, frame_indices)

    def _read_part(self, part: str, frame_indices: np.ndarray) -> list[memoryview]:
        """Return the bytes of `part`, which is one of `RECORD_PARTS`, for each of `frame_indices`."""
        if not len(frame_indices):
            return []
        index, rows, column = self._index, self._first_row + frame_indices, pack_schema.RECORD_PARTS.index(part)
        first, last = int(frame_indices.min()), int(frame_indices.max())
        if first not in self._buffered_frames or last not in self._buffered_frames:
            radius = self.dataset.metadata.cleaning.get_window_radius(self.fps)  # maps pool neighboring frames' samples
            self._fill_buffer(index, range(max(first - radius, 0), min(last + radius + 1, self.num_frames)))
        lengths, buffer_offset = index.part_lengths[rows], index.offsets[self._first_row + self._buffered_frames.start]
        starts = index.offsets[rows] - buffer_offset + lengths[:, :column].sum(axis=1)
        stops = starts + lengths[:, column]
        return [self._buffer[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def _fill_buffer(self, index: _ShardIndex, frame_indices: range) -> None:
        """Read the records of `frame_indices` with one system call, and verify their checksums."""
        path = pack_schema.get_records_path(self.dataset.path, self._shard_name)
        rows = slice(self._first_row + frame_indices.start, self._first_row + frame_indices.stop)
        edges = [0, *index.part_lengths[rows].sum(axis=1).cumsum().tolist()]
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(int(index.offsets[rows.start]))
                data = memoryview(file.read(edges[-1]))
        except FileNotFoundError:
            raise InputError(f"{path} no longer exists. If the pack was rewritten, open it again.") from None
        for frame, start, stop, checksum in zip(frame_indices, edges, edges[1:], index.checksums[rows], strict=False):
            if isal_zlib.crc32(data[start:stop]) != checksum:
                raise InputError(f"{path} is corrupt at frame {frame} of '{self.clip_id}'. {_REPAIR_HINT}")
        self._buffered_frames, self._buffer = frame_indices, data
