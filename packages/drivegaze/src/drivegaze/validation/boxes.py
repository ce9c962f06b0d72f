"""Checks of the optional table `boxes.parquet`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from drivegaze.dataset.box_store import open_box_store
from drivegaze.dataset.records import ClipRecord
from drivegaze.dataset.schema import BOXES, BOXES_FILE
from drivegaze.formats.boxes import CORNER_COLUMNS
from drivegaze.utils.errors import InputError
from drivegaze.validation import files
from drivegaze.validation.problems import ProblemCollector

_HINT = "Restore the file, or delete it and run `drivegaze add-boxes` again."


def check_boxes(
    path: Path, clip_ids: set[str] | None, clips: Mapping[str, ClipRecord], problems: ProblemCollector
) -> int:
    """Check the file `path` against all `clip_ids` (None if unknown) and the valid `clips`. Return its row count."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            if not files.check_columns(file.schema_arrow, BOXES, BOXES_FILE, problems):
                return 0
            for batch in file.iter_batches(use_threads=False):
                batch.validate(full=True)
                if null_columns := [name for name in batch.schema.names if batch[name].null_count]:
                    problems.add_problem(BOXES_FILE, "has null values in these columns", *null_columns, hint=_HINT)
                    return 0
        store = open_box_store(path)
    except InputError as error:
        problems.add_problem(BOXES_FILE, "cannot be used", error, hint=_HINT)
        return 0
    except files.READ_ERRORS as error:
        files.report_unreadable(BOXES_FILE, error, problems)
        return 0
    for clip_id in store.rows_by_clip:
        if clip_ids is not None and clip_id not in clip_ids:
            problems.add_problem(BOXES_FILE, "has clips that are not in clips.parquet", clip_id, hint=_HINT)
        elif clip_id in clips:
            for message in _list_clip_errors(store.read_clip_boxes(clip_id), clips[clip_id].num_frames):
                problems.add_problem(BOXES_FILE, f"has {message} in these clips", clip_id, hint=_HINT)
    return sum(map(len, store.rows_by_clip.values()))


def _list_clip_errors(boxes: pa.Table, frame_count: int) -> list[str]:
    frames, x0, y0, x1, y1 = (boxes[name].to_numpy() for name in ("frame", *CORNER_COLUMNS))
    object_ids, steps = boxes["object"], np.diff(frames)
    is_next_object = pc.less(object_ids[:-1], object_ids[1:]).to_numpy()
    label_count = len(boxes.group_by(["object", "kind", "causal"], use_threads=False).aggregate([]))
    is_valid_by_error = {
        "boxes before the first or past the last frame": (frames >= 0) & (frames < frame_count),
        "boxes without area or outside the frame": (x0 >= 0)
        & (x0 < x1)
        & (x1 <= 1)
        & (y0 >= 0)
        & (y0 < y1)
        & (y1 <= 1),
        "duplicate rows, or rows not sorted by frame and object,": (steps > 0) | ((steps == 0) & is_next_object),
        "objects whose kind or causal flag changes": label_count == len(object_ids.unique()),
    }
    return [error for error, is_valid in is_valid_by_error.items() if not np.all(is_valid)]
