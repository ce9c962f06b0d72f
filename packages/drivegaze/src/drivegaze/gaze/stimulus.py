"""The position of a stimulus on the screen, and the display times of its frames."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np


class Rectangle(NamedTuple):
    """An axis-aligned rectangle with the origin at the top left, in pixels or in fractions of an outer rectangle."""

    left: float
    top: float
    width: float
    height: float

    def get_subrectangle(self, fractions: "Rectangle") -> "Rectangle":
        """Return the rectangle that `fractions` describes relative to this one, in this one's unit."""
        return Rectangle(
            self.left + fractions.left * self.width,
            self.top + fractions.top * self.height,
            fractions.width * self.width,
            fractions.height * self.height,
        )


UNIT_RECTANGLE = Rectangle(0, 0, 1, 1)


@dataclass(frozen=True, eq=False)
class FrameTimestamps:
    """The indices of a stimulus's displayed frames and their onset times on the tracker's clock, both ascending.

    Dropped frames are absent.
    """

    frames: np.ndarray
    times_us: np.ndarray
    fps: Fraction
