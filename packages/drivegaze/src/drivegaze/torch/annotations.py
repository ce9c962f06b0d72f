"""The annotations and boxes of an item, in fixed shapes and without None, so that `default_collate` can batch them."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from drivegaze.dataset import schema
from drivegaze.dataset.box_store import BoxStore
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.formats.boxes import CORNER_COLUMNS
from drivegaze.torch.transforms import CropAndFlip, swap_left_and_right
from drivegaze.utils.errors import InputError, format_truncated_list

_DESCRIPTION_COLUMNS = frozenset({"cause", "collision", "prevention", "question", "options"})
"""The columns that describe the video in English. A flip swaps "left" and "right" in them, as in the prompt."""
_MIN_BOX_SIDE_PX = 0.05
"""Boxes with a shorter side are omitted: they only touch the crop's edge, and have an area due to rounding error."""


def compute_time_to_collision(clip: Clip, frames: np.ndarray) -> np.ndarray:
    """Return the float32 seconds from each of `frames` to the collision frame, or NaN if the clip has none."""
    if clip.collision_frame is None:
        return np.full(len(frames), np.nan, np.float32)
    if edges_us := clip.record.frame_edges_us:
        return ((edges_us[clip.collision_frame] - np.take(edges_us, frames)) / 1e6).astype(np.float32)
    return ((clip.collision_frame - frames) / clip.fps).astype(np.float32)


class ColumnReader:
    """Reads the columns `names` of the clip tables of `datasets`. `item_keys` are the names that items already use."""

    def __init__(self, datasets: list[Dataset], names: Collection[str], item_keys: Collection[str]) -> None:
        self._defaults: dict[str, Any] = {}
        tables = [dataset.read_table(schema.CLIPS_FILE) for dataset in datasets] if names else []
        available = dict.fromkeys(name for table in tables for name in table.column_names if name not in item_keys)
        for name in [names] if isinstance(names, str) else names:
            if name in available:
                columns = [table[name] for table in tables if name in table.column_names]
                self._defaults[name] = _get_default_value(name, columns)
            elif name != "clip_id":
                raise InputError(f"`columns` must be among {format_truncated_list(available, 60)}, got {name!r}.")

    def read_columns(self, clip: Clip, is_flipped: bool) -> dict[str, Any]:
        """Return the values of `clip`. A missing one is "", -1, NaN or False, and lists are padded with those."""
        values = {}
        for name, default in self._defaults.items():
            value = _fill_missing(clip.record.get_column(name), default)
            if is_flipped and name in _DESCRIPTION_COLUMNS:
                value = list(map(swap_left_and_right, value)) if isinstance(value, list) else swap_left_and_right(value)
            values[name] = value
        return values


def _get_default_value(name: str, columns: list[pa.ChunkedArray]) -> Any:
    """Return the replacement for a null in `columns`, which are the column `name` of each dataset."""
    columns = [column for column in columns if not pa.types.is_null(column.type)]
    if columns and all(pa.types.is_list(column.type) or pa.types.is_large_list(column.type) for column in columns):
        max_length = max(pc.max(pc.list_value_length(column)).as_py() or 0 for column in columns)
        return [_get_default_value(name, list(map(pc.list_flatten, columns)))] * max_length
    types = {column.type.value_type if pa.types.is_dictionary(column.type) else column.type for column in columns}
    if types <= {pa.string(), pa.large_string()}:
        return ""
    for is_type, default in ((pa.types.is_boolean, False), (pa.types.is_integer, -1), (pa.types.is_floating, math.nan)):
        if all(map(is_type, types)):
            return default
    raise InputError(
        f"`columns` requires strings, integers, floats, booleans or lists of them, of one type in all datasets, but "
        f"{name!r} is {' and '.join(sorted(map(str, types)))}."
    )


def _fill_missing(value: Any, default: Any) -> Any:
    if isinstance(default, list):
        elements = value or []
        return [*map(_fill_missing, elements, default), *default[len(elements) :]]
    return default if value is None else value


class BoxReader:
    """Reads boxes into padded tensors. `kinds` and `max_count` cover all of `datasets`, so all splits share them."""

    def __init__(self, datasets: list[Dataset]) -> None:
        summaries = [_summarize_boxes(dataset.box_store) for dataset in datasets if dataset.has_boxes]
        if not summaries:
            paths = format_truncated_list(dataset.path for dataset in datasets)
            raise InputError(f"boxes=True requires boxes, but there are none in {paths}. Run `drivegaze add-boxes`.")
        self.kinds = sorted({kind for kinds, _ in summaries for kind in kinds})
        self.max_count = max(count for _, count in summaries)

    def read_boxes(self, clip: Clip, frames: np.ndarray, transform: CropAndFlip) -> dict[str, Any]:
        """Return the box entries of a `GazeItem`. Boxes outside the crop are omitted."""
        table = clip.read_box_table()
        corners = transform.transform_boxes(np.column_stack([table[name].to_numpy() for name in CORNER_COLUMNS]))
        sides_px = (corners[:, 2:] - corners[:, :2]) * transform.size[::-1]
        visible_rows = np.flatnonzero((sides_px > _MIN_BOX_SIDE_PX).all(axis=1))
        starts, stops = table["frame"].to_numpy()[visible_rows].searchsorted([frames, frames + 1])
        kinds = pc.index_in(table["kind"], pa.array(self.kinds, pa.string()))
        if kinds.null_count or (stops - starts).max() > self.max_count:
            raise InputError(f"The boxes of {clip.dataset.path} have changed. Create the GazeClips again.")
        positions = starts[:, None] + np.arange(self.max_count)
        mask = positions < stops[:, None]
        rows = visible_rows[positions[mask]]

        def pad_values(values: np.ndarray, padding: int) -> torch.Tensor:
            output = np.full((*mask.shape, *values.shape[1:]), padding, values.dtype)
            output[mask] = values[rows]
            return torch.from_numpy(output)

        tracks = pc.index_in(table["object"], table["object"].unique().sort())
        return {
            "boxes": pad_values(corners, 0),
            "box_mask": torch.from_numpy(mask),
            "box_kinds": pad_values(kinds.to_numpy().astype(np.int64), -1),
            "box_tracks": pad_values(tracks.to_numpy().astype(np.int64), -1),
            "box_causal": pad_values(table["causal"].fill_null(False).to_numpy(), False),
            "has_boxes": len(table) > 0,
        }


def _summarize_boxes(store: BoxStore) -> tuple[list[str], int]:
    """Return the kinds of the boxes in `store`, and the largest count of boxes on one frame."""
    with pq.ParquetFile(store.path, read_dictionary=["kind"]) as file:
        table = file.read(["frame", "kind"], use_threads=False)
    frames = table["frame"].to_numpy()
    max_count = max(np.bincount(frames[rows.start : rows.stop]).max() for rows in store.rows_by_clip.values())
    return table["kind"].unique().to_pylist(), int(max_count)
