"""The Parquet files of `gaze/`, which have one row group per clip, with the rows in frame order."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from drivegaze.dataset.cleaning import PreprocessingConfig
from drivegaze.dataset.schema import GAZE
from drivegaze.gaze.events import EVENT_NAMES
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest

POINT_DTYPE = np.dtype([("x", "<f4"), ("y", "<f4"), ("subject", "<u2"), ("fixation", "?")])
"""The fields of a gaze sample that rendering needs. `subject` is an index into the dataset's list of subjects."""
_MAX_CACHE_BYTES = 96 << 20
"""The capacity of the point cache: nine million samples, or one hour of ten subjects at 250 Hz."""
_SMALL_ENTRY_BYTES, _MAX_SMALL_ENTRIES = 500_000, 8
"""Small cache entries are evicted after `_MAX_SMALL_ENTRIES` newer entries, since rereading one takes about 1 ms."""


def open_shard_writer(path: Path) -> pq.ParquetWriter:
    """Open a Parquet writer at `path` with the schema and encodings of a gaze shard."""
    return pq.ParquetWriter(
        path,
        GAZE,
        compression="zstd",
        use_dictionary=["clip_id", "subject", "presentation", "x", "y", "event"],
        column_encoding={"frame": "DELTA_BINARY_PACKED", "time_us": "DELTA_BINARY_PACKED"},
        write_statistics=["clip_id"],
    )


def read_gaze(
    path: Path, row_group: int, columns: Sequence[str] | None = None, dictionary_columns: Sequence[str] = ()
) -> pa.Table:
    """Read one clip's samples. No file handle or thread outlives the call, so the process can fork afterward."""
    with _open_shard(path, dictionary_columns) as file:
        return file.read_row_group(row_group, columns, use_threads=False)


def read_gaze_batch(
    path: Path, row_groups: Sequence[int], columns: Sequence[str], dictionary_columns: Sequence[str] = ()
) -> tuple[pa.Table, list[int]]:
    """Read the samples of several clips of one shard, and return them with each clip's sample count."""
    with _open_shard(path, dictionary_columns) as file:
        sample_counts = [file.metadata.row_group(index).num_rows for index in row_groups]
        return file.read_row_groups(row_groups, columns, use_threads=False), sample_counts


@contextmanager
def _open_shard(path: Path, dictionary_columns: Sequence[str]) -> Iterator[pq.ParquetFile]:
    try:
        # Given a path, ParquetFile would spend as long on resolving its file system as on reading a short clip.
        with pa.OSFile(str(path)) as source:
            yield pq.ParquetFile(
                source, metadata=_read_footer(path), read_dictionary=list(dictionary_columns) or None, pre_buffer=False
            )
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). If the dataset was rebuilt, open it again.") from None


@lru_cache(maxsize=32)
def _read_footer(path: Path) -> pq.FileMetaData:
    """Read a shard's metadata, about 1 MB. Caching by path is safe because a shard is named by its content."""
    with pa.OSFile(str(path)) as source:
        return pq.ParquetFile(source, pre_buffer=False).metadata


@dataclass(frozen=True)
class PointBuffer:
    """The samples of consecutive frames. Those of frame `first_frame + n` are `rows[starts[n] : starts[n + 1]]`."""

    rows: np.ndarray
    starts: np.ndarray
    first_frame: int = 0

    @property
    def nbytes(self) -> int:
        """The size of the arrays, in bytes."""
        return self.rows.nbytes + self.starts.nbytes

    def select_frames(self, start: int, stop: int) -> "PointBuffer":
        """Return the samples of the frames from `start` to before `stop`, clamped to the available frames."""
        start = max(start, self.first_frame)
        starts = self.starts[start - self.first_frame : stop - self.first_frame + 1]
        return PointBuffer(self.rows[starts[0] : starts[-1]], starts - starts[0], start)

    def filter_rows(self, mask: np.ndarray) -> "PointBuffer":
        """Return the samples for which `mask` is True."""
        return PointBuffer(self.rows[mask], np.flatnonzero(mask).searchsorted(self.starts), self.first_frame)

    def get_bounds(self, frames: np.ndarray, radius: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop rows of the samples within `radius` frames of each of `frames`."""
        indices = frames - self.first_frame
        return self.starts.take(indices - radius, mode="clip"), self.starts.take(indices + radius + 1, mode="clip")

    def get_row_slices(self, frames: np.ndarray, radius: int = 0) -> list[slice]:
        """Return the result of `get_bounds` as one slice of `rows` per frame."""
        return list(map(slice, *(bounds.tolist() for bounds in self.get_bounds(frames, radius))))


_point_cache: OrderedDict[tuple[object, ...], PointBuffer] = OrderedDict()


def read_clip_points(
    path: Path, row_group: int | None, num_frames: int, cleaning: PreprocessingConfig, subjects: Sequence[str]
) -> PointBuffer:
    """Read all samples of a clip. If `subjects` is empty, the subject column is not read.

    A row group can only be read completely, so recently used clips are cached for their other windows.
    """
    if row_group is None:
        return PointBuffer(np.zeros(0, POINT_DTYPE), np.zeros(num_frames + 1, np.int64))
    key = (path, row_group, num_frames, cleaning.labels, tuple(subjects))
    points = _point_cache.pop(key, None) or _decode_points(path, row_group, num_frames, cleaning, subjects)
    free_bytes = _MAX_CACHE_BYTES - points.nbytes
    for age, (cached_key, cached_points) in enumerate(reversed(list(_point_cache.items()))):
        free_bytes -= cached_points.nbytes
        if free_bytes < 0 or (age >= _MAX_SMALL_ENTRIES and cached_points.nbytes < _SMALL_ENTRY_BYTES):
            _point_cache.pop(cached_key, None)
    _point_cache[key] = points
    return points


def _decode_points(
    path: Path, row_group: int, num_frames: int, cleaning: PreprocessingConfig, subjects: Sequence[str]
) -> PointBuffer:
    dictionary_columns = ["event"] + ["subject"] * bool(subjects)
    gaze = read_gaze(path, row_group, ["frame", "x", "y", *dictionary_columns], dictionary_columns)
    rows = np.zeros(len(gaze), POINT_DTYPE)
    rows["x"], rows["y"] = gaze["x"].to_numpy(), gaze["y"].to_numpy()
    fixation_labels = cleaning.fixation_labels
    rows["fixation"] = _get_name_indices(gaze["event"].combine_chunks(), fixation_labels) < len(fixation_labels)
    if subjects:
        rows["subject"] = _get_name_indices(gaze["subject"].combine_chunks(), subjects)
    return PointBuffer(rows, gaze["frame"].to_numpy().searchsorted(np.arange(num_frames + 1, dtype=np.int32)))


def _get_name_indices(values: pa.DictionaryArray, names: Sequence[str]) -> np.ndarray:
    """Return the index in `names` of each of `values`, or `len(names)` for a value that is not in `names`."""
    index_by_name = {name: index for index, name in enumerate(names)}
    lookup_table = [index_by_name.get(name, len(names)) for name in values.dictionary.to_pylist()]
    return np.array(lookup_table, np.uint16).take(values.indices.to_numpy())


def compute_gaze_digests(gaze: pa.Table) -> dict[str, str]:
    """Return the `gaze_digest` and `event_digest` columns of `clips.parquet` for one clip's samples."""
    return {
        "gaze_digest": compute_digest(*(gaze[name].to_numpy().tobytes() for name in ("frame", "x", "y"))),
        "event_digest": compute_digest(pc.index_in(gaze["event"], pa.array(EVENT_NAMES)).to_numpy().tobytes()),
    }


def count_samples_per_frame(gaze: pa.Table, num_frames: int) -> np.ndarray:
    """Return the `num_samples` and `num_subjects` columns of `frames.parquet` for one clip, with shape (2, frames)."""
    frames, subjects = gaze["frame"].to_numpy(), gaze["subject"].combine_chunks().dictionary_encode()
    pair_ids = frames * np.int64(len(subjects.dictionary)) + subjects.indices.to_numpy()
    _, first_rows = np.unique(pair_ids, return_index=True)
    return np.array([np.bincount(indices, minlength=num_frames) for indices in (frames, frames[first_rows])], np.int32)
