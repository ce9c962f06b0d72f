"""The result that the readers of all box formats return."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drivegaze.utils.errors import InputError
from drivegaze.video import Size

MAX_FILE_MB = 2000
"""The size limit of an XML or JSON file. Two million boxes take about 400 MB in either format."""
_FLAG_VALUES = {
    "1": True,
    "1.0": True,
    "true": True,
    "yes": True,
    "0": False,
    "0.0": False,
    "false": False,
    "no": False,
}


class Box(NamedTuple):
    """One box of a file. `object` and `kind` are empty, and `causal` is None, if the file omits them."""

    frame: int
    object: str
    kind: str
    causal: bool | None
    x0: float
    y0: float
    x1: float
    y1: float


BOX_DTYPE = np.dtype(list(zip(Box._fields, ["i8", "O", "O", "O", "f8", "f8", "f8", "f8"], strict=True)))


@dataclass
class ClipBoxes:
    """The boxes that one file has for one clip, before they are checked against a dataset."""

    path: Path
    clip_names: Sequence[str]
    """The names by which the file may refer to the clip, in order of precedence."""
    boxes: np.ndarray
    """A structured array of `BOX_DTYPE`."""
    is_in_pixels: bool = True
    size: Size | None = None
    """The (height, width) of the annotated frames, if the file states it."""
    first_frame: int | None = 0
    """The index by which the file refers to the clip's first frame, or None if the format does not define it."""
    annotated_frames: np.ndarray | None = None
    """The frames that were annotated, including those without a box, or None for all frames."""


def format_object_id(value: object) -> str:
    """Return `value` as text, without the decimal zeros that pandas and spreadsheets append to an integer."""
    return sys.intern(re.sub(r"^(\d+)[.,]0+$", r"\1", str(value).strip()))


def parse_causal_flag(value: object) -> bool | None:
    """Parse `value` as a boolean, or return None if it is blank. Raise InputError for any other value."""
    text = "" if value is None else str(value).strip().lower()
    if text and text not in _FLAG_VALUES:
        raise InputError(f"causal must be 0 or 1, or true or false, got '{value}'.")
    return _FLAG_VALUES.get(text)
