"""What to track: a point, a box, a noun or the subjects' gaze."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from drivegaze.formats.boxes import is_valid_box
from drivegaze.utils.errors import InputError

MAX_NOUN_LENGTH = 100
_EXPECTED = (
    "a point X,Y or a box X0,Y0,X1,Y1 in fractions of the frame's width and height from the top left "
    "(0.4,0.6 or 0.4,0.3,0.7,0.9), a noun (pedestrian), or gaze"
)


@dataclass(frozen=True)
class Target:
    """A parsed target. `coordinates` are a point's or a box's, in fractions of the frame."""

    kind: Literal["point", "box", "noun", "gaze"]
    coordinates: tuple[float, ...] = ()
    noun: str = ""

    @property
    def key(self) -> str:
        """The canonical text of the target, for manifests and messages. `parse_target` reads it back."""
        return "gaze" if self.kind == "gaze" else self.noun or ",".join(map(repr, self.coordinates))


def parse_target(target: str | Sequence[float], option: str = "--target") -> Target:
    """Parse two or four fractions, as a sequence or comma-separated, a noun, or `gaze`.

    Anything else raises an `InputError` that names `option`.
    """
    error = InputError(f"{option} must be {_EXPECTED}; got {target!r:.{MAX_NOUN_LENGTH}}.")
    text = " ".join(target.lower().split()) if isinstance(target, str) else None
    if text == "gaze":
        return Target("gaze")
    if text and len(text) <= MAX_NOUN_LENGTH and re.fullmatch(r"[^\W\d_]+(?:[-' ][^\W\d_]+)*", text):
        return Target("noun", noun=text)
    try:
        coordinates = tuple(float(value) + 0.0 for value in (target if text is None else text.strip("()[]").split(",")))
    except ValueError, TypeError:
        raise error from None
    if len(coordinates) == 2 and all(0 <= value <= 1 for value in coordinates):
        return Target("point", coordinates)
    if is_valid_box(coordinates):
        return Target("box", coordinates)
    raise error
