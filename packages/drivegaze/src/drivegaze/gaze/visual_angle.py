"""Conversion between pixels of a clip and degrees of visual angle, for an eye opposite the center of the frame."""

import math
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from drivegaze.utils.errors import InputError
from drivegaze.video import Size

GEOMETRY_FORMAT_HINT = (
    "the screen's size and the viewing distance, such as 53x30cm@65cm, or the angle of the frame's width, such as 44deg"
)
_NUMBER = r"(\d+(?:[.,]\d+)?)"
_ANGLE_PATTERN = re.compile(rf"{_NUMBER}(?:deg|degrees|°)")
_SCREEN_PATTERN = re.compile(rf"{_NUMBER}(?:[x×]{_NUMBER})?(mm|cm|m)@{_NUMBER}(mm|cm|m)")  # noqa: RUF001
_MM_PER_UNIT = {"mm": 1, "cm": 10, "m": 1000}


@dataclass(frozen=True)
class ViewingGeometry:
    """The size of a flat screen and its distance from the eye. Frames are assumed to be scaled to fit the screen.

    Methods take the clip's (height, width) in pixels as `size`.

    Attributes:
        screen_width_mm: The width of the screen's image.
        distance_mm: The distance from the eye to the screen's center.
        screen_height_mm: The height of the screen's image. If it is None, every frame fills the screen's width.
    """

    screen_width_mm: float
    distance_mm: float
    screen_height_mm: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"`{name}` of the viewing geometry must be positive and finite, got {value}.")

    @classmethod
    def from_frame_angle(cls, width_deg: float) -> "ViewingGeometry":
        """Create the geometry in which every frame's width subtends `width_deg`."""
        if not 0 < width_deg < 180:
            raise InputError(f"The angle of the frame's width must be between 0 and 180 degrees, got {width_deg:g}.")
        return cls(2000 * math.tan(math.radians(width_deg) / 2), 1000)

    def get_distance_px(self, size: Size) -> float:
        """Return the viewing distance in pixels of the clip."""
        height, width = size
        return self.distance_mm / min(self.screen_width_mm / width, (self.screen_height_mm or math.inf) / height)

    def to_pixels(self, angle_deg: float, size: Size) -> float:
        """Return the distance from the frame's center, in pixels of the clip, that subtends `angle_deg`."""
        return self.get_distance_px(size) * math.tan(math.radians(angle_deg))

    def to_degrees(self, distance_px: ArrayLike, size: Size) -> np.ndarray:
        """Return the angle that `distance_px` from the frame's center subtends. This inverts `to_pixels`."""
        return np.degrees(np.arctan2(distance_px, self.get_distance_px(size)))


def parse_geometry(geometry: ViewingGeometry | str | None) -> ViewingGeometry | None:
    """Parse a string such as "53x30cm@65cm", "53cm@65cm" or "44deg". Any other `geometry` is returned unchanged."""
    if not isinstance(geometry, str):
        return geometry
    text = "".join(geometry.lower().replace(",", ".").split())
    if match := _ANGLE_PATTERN.fullmatch(text):
        return ViewingGeometry.from_frame_angle(float(match[1]))
    if not (match := _SCREEN_PATTERN.fullmatch(text)):
        raise InputError(f"--geometry must be {GEOMETRY_FORMAT_HINT}, got '{geometry}'.")
    width, height, screen_unit, distance, distance_unit = match.groups()
    scale = _MM_PER_UNIT[screen_unit]
    height_mm = float(height) * scale if height else None
    return ViewingGeometry(float(width) * scale, float(distance) * _MM_PER_UNIT[distance_unit], height_mm)


def require_geometry(geometry: ViewingGeometry | str | None, option: str) -> ViewingGeometry:
    """Return the parsed `geometry`. If it is None, raise InputError, which says that `option` is in degrees."""
    if (parsed_geometry := parse_geometry(geometry)) is None:
        raise InputError(
            f"{option} is in degrees, but the viewing geometry is unknown. Pass --geometry with {GEOMETRY_FORMAT_HINT}."
        )
    return parsed_geometry
