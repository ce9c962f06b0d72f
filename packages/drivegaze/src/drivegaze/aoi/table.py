"""`drivegaze aoi`: the table of gaze measures for every clip, subject and object of a dataset."""

import logging
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.aoi.map_measures import measure_maps
from drivegaze.aoi.objects import ObjectBatch
from drivegaze.aoi.sample_measures import measure_samples
from drivegaze.aoi.summary import list_summary_columns
from drivegaze.dataset import schema
from drivegaze.dataset.box_alignment import BoxReadOptions, read_aligned_boxes
from drivegaze.dataset.box_import import list_paths
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.gaze.maps import disable_blas_threading
from drivegaze.gaze.visual_angle import ViewingGeometry, parse_geometry, require_geometry
from drivegaze.tables.batch_writer import check_output_path, write_batches
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.utils.logging import show_progress
from drivegaze.utils.workers import WorkerPool

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

SAMPLE_COLUMNS = (
    *("clip_id", "subject", "presentation", "object", "kind", "causal", "dwell_time_s", "fixation_count"),
    *("first_fixation_s", "time_to_first_fixation_s", "lead_time_s", "censored", "hit", "trial_duration_s"),
)
MAP_COLUMNS = ("clip_id", "object", "kind", "causal", "frame_count", "map_fraction", "area_fraction")
_MAX_MARGIN_DEG, _BATCH_FRAMES, _WRITE_BATCH_ROWS = 45, 6000, 65_536


@check_argument_types
def compute_aoi_table(
    dataset: Dataset | PathLike,
    *,
    boxes: PathLike | Sequence[PathLike] | None = None,
    margin_deg: float = 0.0,
    geometry: ViewingGeometry | str | None = None,
    split: str | None = None,
    workers: int | None = None,
) -> "pd.DataFrame":
    """Measure the gaze on each object of each clip that has boxes and gaze.

    Args:
        dataset: An open dataset, or its directory.
        boxes: Files of boxes to use instead of the stored ones, in any format of `drivegaze.add_boxes`.
        margin_deg: The visual angle that is added to each side of a box. Defaults to 0.
        geometry: The viewing geometry, which a margin requires, such as "53x30cm@65cm" or "44deg". Defaults to the
            geometry that the dataset was built with.
        split: The split whose clips are measured. Defaults to all clips.
        workers: The number of threads. Defaults to one per core.

    Returns:
        A DataFrame with a row for each trial and object, also if the object was never fixated. If the dataset has no
        samples of individual subjects, it has a row for each object, with its fractions of the map and of the frame.
        `data_specs/aoi.md` defines the columns.
    """
    source = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
    if not 0 <= margin_deg <= _MAX_MARGIN_DEG:
        raise InputError(f"--margin must be from 0 to {_MAX_MARGIN_DEG} degrees, got {margin_deg:g}.")
    geometry = source.metadata.parameters.geometry if geometry is None else geometry
    viewing_geometry = require_geometry(geometry, "--margin") if margin_deg else parse_geometry(geometry)
    thread_count = WorkerPool(workers).count
    if not (boxes_by_clip := _read_box_files(source, boxes) or source.box_store.read_all_boxes()):
        raise InputError(f"{source.path} has no boxes. Run `drivegaze add-boxes`, or pass --boxes.")
    clips = _select_clips(source, split, boxes_by_clip)
    trials = _read_trials(source) if all(clip.has_viewers for clip in clips) else None

    def measure_batch(batch: list[Clip]) -> tuple[pa.Table, list[str]]:
        sizes = [(clip.height, clip.width) for clip in batch]
        margins_px = [[viewing_geometry.to_pixels(margin_deg, size) if viewing_geometry else 0] for size in sizes]
        margins = np.divide(margins_px, np.fliplr(sizes))
        objects = ObjectBatch.from_tables([boxes_by_clip[clip.clip_id] for clip in batch], margins)
        if trials is None:
            return measure_maps(batch[0], objects), []
        return measure_samples(batch, objects, [trials[clip.clip_id] for clip in batch])

    batches = [[clip] for clip in clips] if trials is None else list(_iter_batches(clips))
    # Arrow, NumPy and OpenCV do nearly all the work and release the GIL, so threads are enough.
    with disable_blas_threading(), ThreadPoolExecutor(thread_count) as executor:
        results = list(show_progress(executor.map(measure_batch, batches), "Measuring gaze", len(batches)))
    _check_fixations(source, sorted(clip_id for _, clip_ids in results for clip_id in clip_ids), len(clips))
    return pa.concat_tables([table for table, _ in results]).sort_by("clip_id").to_pandas()


def write_aoi_table(table: "pd.DataFrame", path: Path) -> None:
    """Write a result of `compute_aoi_table` or `summarize_aoi` as CSV or Parquet, with NaN as an empty cell."""
    columns = [pa.array(table[name], from_pandas=True) for name in table]
    columns = [column.cast(pa.string()) if pa.types.is_large_string(column.type) else column for column in columns]
    arrow_table = pa.table(columns, names=list(table))
    write_batches(path, arrow_table.schema, arrow_table.to_batches(_WRITE_BATCH_ROWS))


def check_aoi_output_path(path: Path, by: str | None = None) -> None:
    """Raise InputError unless `path` is a new CSV or Parquet file or earlier output. `by` is a summary's grouping."""
    if by:
        check_output_path(path, list_summary_columns(by, False), list_summary_columns(by, True), option="--summary")
    else:
        check_output_path(path, list(SAMPLE_COLUMNS), list(MAP_COLUMNS))


def _read_box_files(dataset: Dataset, boxes: PathLike | Sequence[PathLike] | None) -> dict[str, pa.Table]:
    if boxes is None or not (paths := list_paths(boxes)):
        return {}
    try:
        aligned = read_aligned_boxes(dataset, paths, BoxReadOptions())
    except InputError as error:
        if " --" not in str(error):
            raise
        raise InputError(f"{error} (These are options of `drivegaze add-boxes`, which stores the boxes.)") from None
    for note in aligned.notes:
        logger.warning("%s", note)
    return aligned.by_clip


def _select_clips(dataset: Dataset, split: str | None, ids_with_boxes: Container[str]) -> list[Clip]:
    clips_with_gaze = [clip for clip in dataset.select(split) if clip.has_gaze]
    if not (clips := [clip for clip in clips_with_gaze if clip.clip_id in ids_with_boxes]):
        raise InputError(f"No {f'{split} ' if split else ''}clip of {dataset.path} has both boxes and gaze.")
    if skipped_ids := [clip.clip_id for clip in clips_with_gaze if clip.clip_id not in ids_with_boxes]:
        clip_count = format_count(len(skipped_ids), "clip")
        logger.info("Skipped %s without boxes: %s.", clip_count, format_truncated_list(skipped_ids))
    return clips


def _iter_batches(clips: list[Clip]) -> Iterator[list[Clip]]:
    """Yield clips of one shard in batches, since one short clip takes less time than the calls that process it."""
    batch: list[Clip] = []
    for clip in sorted(clips, key=lambda clip: (clip.record.gaze_shard, clip.record.gaze_row_group)):
        is_full = sum(item.num_frames for item in (*batch, clip)) > _BATCH_FRAMES
        if batch and (is_full or clip.record.gaze_shard != batch[0].record.gaze_shard):
            yield batch
            batch = []
        batch.append(clip)
    yield batch


def _read_trials(dataset: Dataset) -> dict[str, pa.Table]:
    """Return the trials that have samples, by clip id. A trial without samples would count as a miss of each object."""
    names = ["clip_id", "presentation", "subject", "rate_hz", "duration_us"]
    table = dataset.read_table(schema.RECORDINGS_FILE, [*names, "num_used", "left_out"])
    is_used = pc.field("left_out").is_null() & (pc.field("num_used").is_null() | (pc.field("num_used") > 0))
    table = table.filter(is_used).select(names).sort_by([("clip_id", "ascending"), ("presentation", "ascending")])
    trials, start = {}, 0
    for clip_id, trial_count in Counter(table["clip_id"].to_pylist()).items():
        trials[clip_id], start = table.slice(start, trial_count), start + trial_count
    return trials


def _check_fixations(dataset: Dataset, unlabeled_ids: list[str], clip_count: int) -> None:
    """Report clips without any fixation sample, whose objects would all appear to be missed."""
    hint = " If the logs have no event labels, build again with --labels own." * (
        dataset.metadata.cleaning.labels == "log"
    )
    if len(unlabeled_ids) == clip_count:
        raise InputError(f"No sample in the clips with boxes of {dataset.path} is labeled as a fixation.{hint}")
    if unlabeled_ids:
        logger.warning(
            "No sample is labeled as a fixation in the clips %s.%s", format_truncated_list(unlabeled_ids), hint
        )
