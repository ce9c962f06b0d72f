"""The boxes and objects of a batch of clips, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from drivegaze.formats.boxes import CORNER_COLUMNS


@dataclass(frozen=True)
class ObjectBatch:
    """Boxes in the order of their clips and frames, and objects in the order of their first boxes.

    Attributes:
        boxes: The corners, with shape (boxes, 4).
        frames: Each box's frame index within its clip.
        box_clips: The index in the batch of each box's clip.
        box_objects: The index of each box's object.
        object_clips: The index in the batch of each object's clip.
        labels: The columns `object`, `kind` and `causal`, with one row per object.
    """

    boxes: np.ndarray
    frames: np.ndarray
    box_clips: np.ndarray
    box_objects: np.ndarray
    object_clips: np.ndarray
    labels: pa.Table

    @classmethod
    def from_tables(cls, tables: Sequence[pa.Table], margins: np.ndarray) -> "ObjectBatch":
        """Convert each clip's `CLIP_BOXES` table, growing its boxes by `margins`, (clips, 2) fractions as (x, y)."""
        table = pa.concat_tables(tables).combine_chunks()
        box_clips = np.arange(len(tables)).repeat(list(map(len, tables)))
        boxes = np.column_stack([table[name].to_numpy() for name in CORNER_COLUMNS])
        if margins.any():
            boxes = (boxes + np.hstack([-margins, margins])[box_clips]).clip(0, 1).astype(np.float32)
        keys = box_clips * len(table) + table["object"].chunk(0).dictionary_encode().indices.to_numpy()
        box_objects = pa.array(keys).dictionary_encode().indices.to_numpy()
        first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(box_objects), prepend=-1))
        labels = table.select(["object", "kind", "causal"]).take(first_rows)
        labels = labels.set_column(2, "causal", labels["causal"].fill_null(False))
        return cls(boxes, table["frame"].to_numpy(), box_clips, box_objects, box_clips[first_rows], labels)
