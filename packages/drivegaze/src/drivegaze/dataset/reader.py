"""Opening a dataset, and reading its tables and clips."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from drivegaze.dataset import notebook, schema
from drivegaze.dataset.box_store import BoxStore, open_box_store
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.records import ClipRecord
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike

if TYPE_CHECKING:
    import pandas as pd


def open(path: PathLike, *, roots: Mapping[str, PathLike] | None = None) -> "Dataset":
    """Open a dataset for reading.

    Args:
        path: The directory of a built or imported dataset.
        roots: The new location of each directory of videos or maps that has moved, by its name in `dataset.json`,
            such as `{"clips": "/data/clips"}`. Defaults to the stored locations.

    Returns:
        The dataset. Index it with a clip id to get a `Clip`, or iterate over it to get all clips.
    """
    return Dataset(path, roots=roots)


def is_dataset(path: PathLike) -> bool:
    """Return whether the directory `path` contains a `dataset.json`."""
    return (Path(path) / schema.METADATA_FILE).is_file()


@dataclass(frozen=True)
class DatasetHandle:
    """A picklable reference to a dataset for worker processes, which is much smaller than its table of clips."""

    path: Path
    roots: tuple[tuple[str, Path], ...]
    revision: str

    def open(self) -> "Dataset":
        """Open the dataset once per process. Raise InputError if its revision has changed."""
        return _open_cached(self)


@lru_cache(maxsize=1)
def _open_cached(handle: DatasetHandle) -> "Dataset":
    dataset = Dataset(handle.path, roots=dict(handle.roots))
    if dataset.metadata.revision != handle.revision:
        raise InputError(f"{handle.path} was changed while it was being read. Run the command again.")
    return dataset


class Dataset:
    """A collection of clips, indexed by clip id and iterated in id order. The arguments are those of `open`."""

    @check_argument_types
    def __init__(self, path: PathLike, *, roots: Mapping[str, PathLike] | None = None) -> None:
        self.metadata = schema.DatasetMetadata.read(Path(path))
        self.path = Path(path).resolve()
        if unknown_names := set(roots or ()) - set(self.metadata.roots):
            raise InputError(
                f"{path} has no root {format_truncated_list(unknown_names)}. "
                f"Its roots are: {format_truncated_list(self.metadata.roots) or 'none'}."
            )
        self.roots = {name: (self.path / root).resolve() for name, root in self.metadata.roots.items()}
        self.roots |= {name: Path(root).resolve() for name, root in (roots or {}).items()}
        self._set_clips_table(self.read_table(schema.CLIPS_FILE))

    def _set_clips_table(self, clips: pa.Table) -> None:
        self._clips_table, self._null_row = clips, dict.fromkeys(clips.column_names)
        columns = zip(clips.column_names, clips.columns, strict=True)
        self._filled_columns = {name: column for name, column in columns if column.null_count < len(column)}
        self._row_indices = {clip_id: index for index, clip_id in enumerate(clips["clip_id"].to_pylist())}

    def _create_clip(self, row: dict[str, Any]) -> Clip:
        return Clip(self, ClipRecord.from_row(row))

    def _get_table_path(self, name: str) -> Path:
        return self.metadata.locate_file(self.path, name)

    @property
    def name(self) -> str:
        """The name of the dataset's directory."""
        return self.path.name

    @property
    def handle(self) -> DatasetHandle:
        """A reference from which a worker process can open this revision of the dataset."""
        return DatasetHandle(self.path, tuple(self.roots.items()), self.metadata.revision)

    @property
    def box_store(self) -> BoxStore:
        """The current version of `boxes.parquet`, which includes boxes that were added after opening the dataset."""
        return open_box_store(self.metadata.locate_file(self.path, schema.BOXES_FILE))

    @property
    def has_boxes(self) -> bool:
        """Whether any clip has bounding boxes."""
        return bool(self.box_store.rows_by_clip)

    def read_table(self, name: str, columns: Collection[str] | None = None) -> pa.Table:
        """Read `columns` (default: all) of the index file `name`. Columns that an earlier release omitted are null."""
        path = self._get_table_path(name)
        try:
            with pq.ParquetFile(path) as file:
                table = file.read(columns, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{path} cannot be read ({error}). Restore it, or build into a new directory.") from None
        for index, column in enumerate(schema.TABLES[name]):
            is_absent = column.name in schema.OPTIONAL_COLUMNS and column.name not in table.column_names
            if is_absent and (columns is None or column.name in columns):
                table = table.add_column(min(index, table.num_columns), column, pa.nulls(len(table), column.type))
        return table

    @cached_property
    def clips(self) -> "pd.DataFrame":
        """The table `clips.parquet`, with one row per clip."""
        import pandas as pd

        return self._clips_table.to_pandas(types_mapper={pa.int32(): pd.Int32Dtype()}.get)

    @cached_property
    def frames(self) -> "pd.DataFrame":
        """The table `frames.parquet`, with one row per frame."""
        return self.read_table(schema.FRAMES_FILE).to_pandas()

    @cached_property
    def recordings(self) -> "pd.DataFrame":
        """The table `recordings.parquet`, with one row per trial: one presentation of one clip to one subject."""
        return self.read_table(schema.RECORDINGS_FILE).to_pandas()

    @cached_property
    def sampling_rates_hz(self) -> dict[int, float | None]:
        """The eye tracker's sampling rate, by presentation id."""
        columns = self.read_table(schema.RECORDINGS_FILE, ["presentation", "rate_hz"]).to_pydict()
        return dict(zip(columns["presentation"], columns["rate_hz"], strict=True))

    @cached_property
    def subjects(self) -> list[str]:
        """The sorted codes or names of all subjects."""
        return sorted(self.read_table(schema.RECORDINGS_FILE, ["subject"])["subject"].unique().to_pylist())

    @cached_property
    def shared_videos(self) -> set[Path | None]:
        """The paths of the videos whose frames are divided among several clips."""
        return {path for path, clip_count in Counter(clip.video for clip in self).items() if path and clip_count > 1}

    @cached_property
    def modified_time_ns(self) -> int:
        """The modification time of `dataset.json`."""
        return (self.path / schema.METADATA_FILE).stat().st_mtime_ns

    @cached_property
    def missing_shards(self) -> set[str]:
        """The names of the gaze shards that `dataset.json` lists but that do not exist."""
        return {name for name in self.metadata.shards if not self.metadata.locate_file(self.path, name).exists()}

    def get_subject_indices(self, subjects: Collection[str]) -> list[int]:
        """Return the index in `self.subjects` of each of `subjects`. Raise InputError for an unknown subject."""
        names = [subjects] if isinstance(subjects, str) else list(subjects)
        indices = {name: index for index, name in enumerate(self.subjects)}
        if unknown_names := set(names) - indices.keys():
            raise InputError(
                f"{self.path} has no subject {format_truncated_list(unknown_names)}. "
                f"Its subjects are: {format_truncated_list(self.subjects) or 'none'}."
            )
        return [indices[name] for name in names]

    def find_clips_viewed_by(self, subjects: Collection[str]) -> set[str]:
        """Return the ids of the clips that have gaze samples from any of `subjects`."""
        trials = self.read_table(schema.RECORDINGS_FILE, ["clip_id", "subject", "num_used", "left_out"])
        trials = trials.filter(pc.field("subject").isin(pa.array(subjects, pa.string())))
        is_used = pc.field("left_out").is_null() & (pc.field("num_used").is_null() | (pc.field("num_used") > 0))
        return set(trials.filter(is_used)["clip_id"].to_pylist())

    def make_gaze_frame_finder(self, subjects: Collection[str] | None) -> Callable[[Clip], np.ndarray]:
        """Return a faster `Clip.find_frames_with_gaze`, which uses the counts in `frames.parquet` where it can."""
        cleaning = self.metadata.cleaning
        sample_counts = self.read_table(schema.FRAMES_FILE, ["num_samples"])["num_samples"].to_numpy()
        stop_rows = self._clips_table["num_frames"].to_numpy().cumsum()

        def find_gaze_frames(clip: Clip) -> np.ndarray:
            if subjects is not None or cleaning.fixations_only or not clip.has_points:
                return clip.find_frames_with_gaze(subjects)
            stop, radius = stop_rows[self._row_indices[clip.clip_id]], cleaning.get_window_radius(clip.fps)
            window_counts = np.convolve(sample_counts[stop - clip.num_frames : stop], np.ones(2 * radius + 1))
            return window_counts[radius : radius + clip.num_frames] > 0

        return find_gaze_frames

    @property
    def has_splits(self) -> bool:
        """Whether any clip is assigned to a split."""
        return self._clips_table["split"].null_count < len(self._clips_table)

    def check_has_splits(self, requested_split: object) -> None:
        """Raise InputError if there are no splits, since all clips would then be both training and test data."""
        if not self.has_splits:
            raise InputError(
                f"{self.path} has no splits, so the split {requested_split!r} cannot be selected. "
                f"{self._get_split_hint()}, or select the split 'all'."
            )

    @check_argument_types
    def select(self, split: str | None) -> list[Clip]:
        """Select the clips of a split.

        Args:
            split: The name of the split, in any letter case, or "all" or None for all clips. A name that no clip has
                raises InputError, also if the dataset has no splits.

        Returns:
            The clips, in id order.
        """
        if split is None or split.lower() == "all":
            return list(self)
        self.check_has_splits(split)
        splits = sorted(self._clips_table["split"].drop_null().unique().to_pylist())
        if split.lower() not in splits:
            raise InputError(
                f"{self.path} has no clips in the split '{split}'. Its splits are: {format_truncated_list(splits)}. "
                "`drivegaze split` assigns train, val and test."
            )
        return [clip for clip in self if clip.split == split.lower()]

    def _get_split_hint(self) -> str:
        return f"Run `drivegaze split {self.path}`"

    def __len__(self) -> int:
        return len(self._row_indices)

    def __contains__(self, clip_id: object) -> bool:
        return clip_id in self._row_indices

    def __iter__(self) -> Iterator[Clip]:
        return map(self._create_clip, self._clips_table.to_pylist())

    def __getitem__(self, clip_id: str) -> Clip:
        if clip_id not in self._row_indices:
            examples = format_truncated_list(self._row_indices, 3)
            raise KeyError(f"{self.path} has no clip {clip_id!r}. Its clip ids are strings such as {examples}.")
        row_index = self._row_indices[clip_id]
        values = {name: column[row_index].as_py() for name, column in self._filled_columns.items()}
        return self._create_clip(self._null_row | values)

    def _repr_html_(self) -> str:
        """Display the counts and the first clips in a notebook."""
        try:
            row_ranges = self.box_store.rows_by_clip.values()
            boxes = f"{sum(map(len, row_ranges)):,} in {format_count(len(row_ranges), 'clip')}" if row_ranges else ""
        except InputError as error:
            boxes = str(error)
        facts = {"subjects": len(self.subjects) or None, "boxes": boxes}
        return notebook.format_dataset_html(f"{type(self).__name__} {self.path}", self._clips_table, facts)

    def __repr__(self) -> str:
        return f"<Dataset {self.path}: {format_count(len(self), 'clip')}>"
