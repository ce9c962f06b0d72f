"""The boxes of the causal objects, against which the peak of a predicted map is scored."""

from collections.abc import Iterable

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.utils.files import compute_digest


def read_causal_boxes(clip: Clip) -> tuple[np.ndarray, np.ndarray]:
    """Return the causal boxes' frame indices (count,) and corners (count, 4), as fractions of the frame size."""
    table = clip.read_box_table()
    table = table.filter(table["causal"])
    return table["frame"].to_numpy(), np.column_stack([table[name].to_numpy() for name in ("x0", "y0", "x1", "y1")])


def compute_boxes_digest(clips: Iterable[Clip]) -> str | None:
    """Return a digest of the causal boxes, which the dataset's revision does not cover, or None without any boxes."""
    digests = [
        compute_digest(clip.clip_id, *(array.tobytes() for array in read_causal_boxes(clip)))
        for clip in clips
        if clip.has_boxes
    ]
    return compute_digest(*digests) if digests else None
