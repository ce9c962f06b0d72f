"""Checks of `frames.parquet`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drivegaze.dataset.records import ClipRecord
from drivegaze.dataset.schema import FRAMES_FILE, format_map_name
from drivegaze.validation.problems import ProblemCollector


def check_frames(
    table: pa.Table, clip_ids: set[str] | None, valid_clips: dict[str, ClipRecord], problems: ProblemCollector
) -> dict[str, np.ndarray]:
    """Check `table`, and return `num_samples` and `num_subjects` as a (2, frames) array for each complete clip."""
    if null_columns := [name for name in table.column_names if name != "map" and table[name].null_count]:
        problems.add_problem(FRAMES_FILE, "has null values in columns", *null_columns)
        return {}
    runs = pc.run_end_encode(table["clip_id"].combine_chunks())
    run_ids, stops = runs.values.to_pylist(), runs.run_ends.to_pylist()
    if run_ids != sorted(set(run_ids)):
        problems.add_problem(FRAMES_FILE, "is not sorted by clip")
        return {}
    if clip_ids is not None:
        unknown_ids = sorted(set(run_ids) - clip_ids)
        problems.add_if_any(FRAMES_FILE, "refers to clips that are not in clips.parquet", unknown_ids)
    row_ranges = dict(zip(run_ids, map(range, [0, *stops], stops), strict=True))
    max_frame_count = max((len(rows) for clip_id, rows in row_ranges.items() if clip_id in valid_clips), default=0)
    file_names = pa.array(map(format_map_name, range(max_frame_count)), pa.string())
    counts = {}
    for clip_id, clip in valid_clips.items():
        row_range = row_ranges.get(clip_id, range(0))
        rows = table.slice(row_range.start, len(row_range))
        if not np.array_equal(rows["frame"].to_numpy(), np.arange(clip.num_frames)):
            problems.add_problem(FRAMES_FILE, "does not have each frame of the clip once, in order", clip_id)
            continue
        expected_paths = pc.binary_join_element_wise(pa.scalar(clip.maps, pa.string()), file_names[: len(rows)], "/")
        if not rows["map"].combine_chunks().equals(expected_paths):
            problems.add_problem(FRAMES_FILE, "map is not the frame's file in the clip's maps directory", clip_id)
        counts[clip_id] = np.array([rows[column].to_numpy() for column in ("num_samples", "num_subjects")])
        if not clip.has_points and counts[clip_id].any():
            problems.add_problem(FRAMES_FILE, "has nonzero counts for clips whose has_points is false", clip_id)
    return counts
