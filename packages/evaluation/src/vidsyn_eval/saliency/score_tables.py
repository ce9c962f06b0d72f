"""Saliency scores as a table with one row per clip or per frame."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from drivegaze.tables.batch_writer import write_batches
from drivegaze.utils.errors import InputError
from vidsyn_eval.output_files import SCORE_TABLE_FILE, SCORE_TABLE_KEY
from vidsyn_eval.saliency.frame_scores import FrameScores


def build_score_table(scores: FrameScores, per: str) -> pa.Table:
    """Return one row per "clip" or per "frame", according to `per`. An undefined value is null."""
    if per == "frame":
        arrays = {"frame": scores.frames, "time_to_collision_s": scores.times_to_collision_s, **scores.values}
        return pa.table({"clip_id": scores.clips["clip_id"].take(scores.clip_indices)} | _convert_arrays(arrays))
    if per != "clip":
        raise InputError(f"--per must be clip or frame, got {per!r}.")
    frame_counts = np.diff(scores.clip_offsets)
    arrays = {"scored_frames": frame_counts} | {key: scores.compute_clip_means(key) for key in scores.values}
    columns = {"clip_id": scores.clips["clip_id"]} | _convert_arrays(arrays)
    for name, column in zip(scores.clips.column_names, scores.clips.columns, strict=True):
        if name != "clip_id" and column.null_count < len(column):
            columns[name] = column
    return pa.table(columns).filter(frame_counts > 0)


def write_score_table(table: pa.Table, path: Path) -> None:
    """Write `table` to `path` as CSV or Parquet, according to its suffix."""
    SCORE_TABLE_FILE.check_path(path)
    write_batches(path, table.schema.with_metadata({SCORE_TABLE_KEY: "1"}), table.to_batches())


def _convert_arrays(arrays: dict[str, np.ndarray]) -> dict[str, pa.Array]:
    return {name: pa.array(array, mask=np.isnan(array)) for name, array in arrays.items()}
