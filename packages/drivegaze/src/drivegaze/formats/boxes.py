"""Reading, writing and rasterizing bounding boxes, whose coordinates are fractions of the frame size."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from drivegaze.formats.clip_ids import ClipIdResolver
from drivegaze.tables import iter_rows
from drivegaze.utils.files import write_atomically
from drivegaze.video import Size

BOX_FORMAT_HINT = "x0,y0,x1,y1 as fractions of the width and height, from the top left, such as 0.4,0.3,0.7,0.9"
CORNER_COLUMNS = ("x0", "y0", "x1", "y1")
TRACK_COLUMNS = ("clip_id", "frame", *CORNER_COLUMNS, "tracked")
"""The header of a table that `write_track` wrote."""


@dataclass(frozen=True)
class BoxTable:
    """The [x0, y0, x1, y1] boxes of a table."""

    by_clip_and_frame: dict[tuple[str | None, int | None], list[list[float]]]
    """The boxes by (clip id, frame index). None in a key matches every clip or every frame."""

    def get_frame_boxes(self, clip_id: str | None, frame_indices: Iterable[int]) -> list[list[list[float]]]:
        """Return a sorted list of boxes for each of a clip's `frame_indices`."""
        return [
            sorted(
                box for key in product({None, clip_id}, (None, frame)) for box in self.by_clip_and_frame.get(key, ())
            )
            for frame in frame_indices
        ]


def is_valid_box(box: Sequence[float]) -> bool:
    """Return whether `box` is (x0, y0, x1, y1) with a positive area inside the unit square."""
    return len(box) == 4 and 0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1


def read_boxes(path: Path, resolver: ClipIdResolver) -> BoxTable:
    """Read the causal entity's boxes, which are all rows of the table whose `causal` cell is not 0."""
    boxes = defaultdict[tuple[str | None, int | None], list[list[float]]](list)
    for row in iter_rows(path, CORNER_COLUMNS):
        if row.parse_index("causal") == 0:
            continue
        box = [-1 if (value := row.parse_number(column)) is None else value for column in CORNER_COLUMNS]
        if not is_valid_box(box):
            raise row.make_error(
                f"{[row.cells[column] for column in CORNER_COLUMNS]} is not a box. Expected {BOX_FORMAT_HINT}."
            )
        boxes[resolver.resolve_row(row) or row.get_text("clip_id"), row.parse_index("frame")].append(box)
    return BoxTable(dict(boxes))


def write_track(path: Path, clip_id: str, frames: Iterable[int], boxes: np.ndarray, is_tracked: np.ndarray) -> None:
    """Write one road user's `boxes`, float (frames, 4), as a table that `read_boxes` reads. NaN boxes get no row.

    `is_tracked`, bool (frames,), is False where a box was interpolated.
    """
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(TRACK_COLUMNS)
        for frame, box, flag in zip(frames, boxes, is_tracked, strict=True):
            if not np.isnan(box).any():
                writer.writerow([clip_id, frame, *(f"{value:.5f}" for value in box), int(flag)])


def rasterize_boxes(boxes: Sequence[Sequence[Sequence[float]]], size: Size) -> np.ndarray:
    """Return bool masks (frames, height, width) of `size`. `boxes` has a list of any length for each frame."""
    masks = np.zeros((len(boxes), *size), bool)
    for mask, frame_boxes in zip(masks, boxes, strict=True):
        for box in frame_boxes:
            left, top, right, bottom = np.rint(np.multiply(box, size[::-1] * 2)).astype(int)
            mask[top:bottom, left:right] = True
    return masks
