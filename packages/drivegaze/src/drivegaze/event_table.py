"""`drivegaze events`: the fixations and saccades of a dataset as one table, which `data_specs/events.md` specifies."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.builder.subject_lookup import resolve_subjects
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.dataset.scanpaths import SAMPLE_COLUMNS, segment_samples
from drivegaze.dataset.shards import read_gaze
from drivegaze.gaze.event_measures import count_sampling_periods, find_truncated_runs, measure_events
from drivegaze.gaze.events import EVENT_NAMES, FIXATION, SACCADE
from drivegaze.gaze.visual_angle import ViewingGeometry, parse_geometry
from drivegaze.tables.batch_writer import check_output_path, write_batches
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.utils.logging import show_progress

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

_MEASURE_COLUMNS = {
    unit: (f"amplitude_{unit}", f"displacement_{unit}", f"peak_velocity_{unit}_s", f"precision_{unit}")
    for unit in ("px", "deg")
}
"""The column names for the fields of `EventMeasures`, by unit."""
EVENTS = pa.schema(
    {
        "clip_id": pa.string(),
        "subject": pa.string(),
        "presentation": pa.int32(),
        "event": pa.string(),
        "start_us": pa.int64(),
        "duration_us": pa.int64(),
        "first_frame": pa.int32(),
        "last_frame": pa.int32(),
        "num_samples": pa.int64(),
        "truncated": pa.bool_(),
        **dict.fromkeys(("x", "y", "start_x", "start_y", "end_x", "end_y"), pa.float32()),
        **dict.fromkeys((*_MEASURE_COLUMNS["px"], *_MEASURE_COLUMNS["deg"]), pa.float32()),
    }
)
_LABELS_BY_EVENT = {None: [FIXATION, SACCADE], "fixation": [FIXATION], "saccade": [SACCADE]}


@check_argument_types
def compute_event_table(
    dataset: Dataset | PathLike,
    *,
    event: str | None = None,
    geometry: ViewingGeometry | str | None = None,
    split: str | None = None,
    subjects: Collection[str] | None = None,
    key: PathLike | None = None,
) -> "pd.DataFrame":
    """List the fixations and saccades of a dataset, with their duration, position, amplitude and peak velocity.

    The fixations are those of `Clip.scanpaths`. Only one clip's samples are in memory at a time.

    Args:
        dataset: The dataset, or its directory. It must have the gaze samples of individual subjects.
        event: "fixation" or "saccade", to list only those events. Defaults to both.
        geometry: The screen size and viewing distance, such as "53x30cm@65cm", or the angle of the frame's width, such
            as "44deg". Defaults to the geometry that the dataset was built with. Without one, columns in degrees are
            NaN.
        split: The name of the split whose clips are used. Defaults to all clips.
        subjects: The codes or participant names of the subjects whose events are listed. Defaults to all subjects.
        key: The subject key that translates names in `subjects` to codes. Defaults to `<dataset>.subjects.json`.

    Returns:
        A DataFrame with one row per event, and the columns in `data_specs/events.md`. Each trial's rows are consecutive
        and in time order.
    """
    batches = _iter_event_batches(dataset, event, geometry, split, subjects, key)
    return pa.Table.from_batches(batches, EVENTS).to_pandas()


@check_argument_types
def write_event_table(
    dataset: Dataset | PathLike,
    out: PathLike,
    *,
    event: str | None = None,
    geometry: ViewingGeometry | str | None = None,
    split: str | None = None,
    subjects: Collection[str] | None = None,
    key: PathLike | None = None,
) -> int:
    """Write the table of `compute_event_table` incrementally, so that memory does not grow with the event count.

    Args:
        dataset: The dataset, or its directory.
        out: The `.csv` or `.parquet` file to write. An existing file is replaced only if it is an earlier event table.
        event: As for `compute_event_table`.
        geometry: As for `compute_event_table`.
        split: As for `compute_event_table`.
        subjects: As for `compute_event_table`.
        key: As for `compute_event_table`.

    Returns:
        The number of rows written.
    """
    check_output_path(Path(out), EVENTS.names)
    return write_batches(Path(out), EVENTS, _iter_event_batches(dataset, event, geometry, split, subjects, key))


def _iter_event_batches(
    dataset: Dataset | PathLike,
    event: str | None,
    geometry: ViewingGeometry | str | None,
    split: str | None,
    subjects: Collection[str] | None,
    key: PathLike | None,
) -> Iterator[pa.RecordBatch]:
    """Validate the arguments, and return an iterator over each selected clip's events."""
    if event not in _LABELS_BY_EVENT:
        raise InputError(f"--event must be 'fixation' or 'saccade', got '{event}'. Omit it to list both.")
    dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
    geometry = parse_geometry(dataset.metadata.parameters.geometry if geometry is None else geometry)
    clips, subject_codes = _select_clips(dataset, split), resolve_subjects(dataset, subjects, key)
    if geometry is None:
        logger.info("The columns in degrees are empty, since the viewing geometry is unknown. Pass --geometry.")
    return _measure_clips(clips, _LABELS_BY_EVENT[event], subject_codes, geometry)


def _select_clips(dataset: Dataset, split: str | None) -> list[Clip]:
    """Return the clips of `split` that have samples, grouped by shard so that each shard's metadata is read once."""
    clips = dataset.select(split)
    if not any(clip.has_viewers for clip in clips):
        raise InputError(
            f"{dataset.path} has no gaze samples of individual subjects"
            f"{f' in the split {split!r}' if split else ''}, which fixations and saccades require. They cannot be "
            "recovered from maps or pooled gaze. Build a dataset from eye-tracker logs with `drivegaze build-maps`."
        )
    if map_only_ids := [clip.clip_id for clip in clips if clip.has_maps and not clip.has_points]:
        clip_count = format_count(len(map_only_ids), "clip")
        logger.warning(f"Skipped {clip_count} with maps but no gaze samples: {format_truncated_list(map_only_ids)}.")
    clips_by_shard = defaultdict(list)
    for clip in clips:
        if clip.record.gaze_row_group is not None:
            clips_by_shard[clip.record.gaze_shard].append(clip)
    return [clip for shard_clips in clips_by_shard.values() for clip in shard_clips]


def _measure_clips(
    clips: list[Clip], labels: list[int], subjects: list[str] | None, geometry: ViewingGeometry | None
) -> Iterator[pa.RecordBatch]:
    """Yield each clip's events, and finally warn about each of `labels` that no event had."""
    missing_events = {EVENT_NAMES[label] for label in labels}
    for clip in show_progress(clips, "Measuring events", len(clips)):
        events = _measure_clip(clip, labels, geometry)
        if subjects is not None:
            events = events.filter(pc.is_in(events["subject"], pa.array(subjects, pa.string())))
        if missing_events:
            missing_events -= set(events["event"].unique().to_pylist())
        yield events
    for name in sorted(missing_events):
        logger.warning(f"No selected sample is labeled '{name}'. A log's or an import's labels may omit these events.")


def _measure_clip(clip: Clip, labels: list[int], geometry: ViewingGeometry | None) -> pa.RecordBatch:
    """Return the rows of the events of `clip` whose label is in `labels`."""
    dataset, record = clip.dataset, clip.record
    shard_path = dataset.metadata.locate_file(dataset.path, record.gaze_shard or "")
    gaze = read_gaze(shard_path, record.gaze_row_group or 0, SAMPLE_COLUMNS, ["subject", "event"])
    samples = segment_samples(gaze, dataset.sampling_rates_hz, record.get_column("gap_times_us"))
    runs, is_selected = samples.runs, np.isin(samples.runs.labels, labels)
    period_counts = count_sampling_periods(samples.times_us, samples.periods_us, runs)
    columns = samples.get_event_columns(is_selected) | {
        "clip_id": pa.repeat(clip.clip_id, int(is_selected.sum())),
        "event": pa.array(EVENT_NAMES).take(runs.labels[is_selected]),
        "truncated": find_truncated_runs(runs, period_counts)[is_selected],
        **dict.fromkeys(_MEASURE_COLUMNS["deg"], pa.nulls(int(is_selected.sum()), pa.float32())),
    }
    positions = {"px": (np.array([samples.x, samples.y], np.float64) - 0.5) * [[clip.width], [clip.height]]}
    if geometry:
        positions["deg"] = geometry.to_degrees(positions["px"], (clip.height, clip.width))
    for unit, unit_positions in positions.items():
        measures = measure_events(unit_positions, runs, period_counts, samples.periods_us)
        for name, values in zip(_MEASURE_COLUMNS[unit], measures, strict=True):
            columns[name] = pa.array(values[is_selected].astype(np.float32), from_pandas=True)  # NaN becomes null
    return pa.record_batch(columns, schema=EVENTS)
