"""Screen and video sizes given as arguments, where the order of height and width is easily mistaken."""

import re
from numbers import Real
from typing import Any, NamedTuple

from drivegaze.utils.errors import InputError

MAX_SIDE_PX = 99_999


class PixelSize(NamedTuple):
    """A validated size in pixels. `resolve_size` accepts a portrait `PixelSize`, but not a portrait tuple."""

    height: int
    width: int


SizeArgument = tuple[int, int] | str
"""A (height, width) pair that is not portrait, or a string such as "1920x1080" with the width first."""


def parse_size(text: str, name: str) -> PixelSize:
    """Parse WIDTHxHEIGHT. `name` is the option or parameter to name in an error."""
    match = re.fullmatch(r"([1-9]\d{0,4})\s*[xX\u00d7]\s*([1-9]\d{0,4})", text.strip())
    if not match:
        raise InputError(f"{name} must be WIDTHxHEIGHT, such as 1920x1080, got '{text}'.")
    return PixelSize(int(match[2]), int(match[1]))


def resolve_size(size: SizeArgument, name: str) -> PixelSize:
    """Validate the `SizeArgument` called `name`. A portrait pair is rejected, since it is usually (width, height)."""
    if isinstance(size, str):
        return parse_size(size, f"`{name}`")
    if isinstance(size, PixelSize):
        return size
    sides: list[Any] = list(size) if hasattr(size, "__iter__") else []
    if len(sides) != 2 or not all(_is_valid_side(side) for side in sides):
        raise InputError(
            f"`{name}` must be (height, width) in integers from 1 to {MAX_SIDE_PX:,}, or a string such as "
            f'"1920x1080", got {size!r}.'
        )
    height, width = map(int, sides)
    if height > width:
        raise InputError(
            f'`{name}` is (height, width), so ({height}, {width}) is portrait. Pass {name}="{height}x{width}" for '
            f'landscape, or {name}="{width}x{height}" if portrait is intended.'
        )
    return PixelSize(height, width)


def _is_valid_side(side: Any) -> bool:
    return isinstance(side, Real) and 1 <= float(side) <= MAX_SIDE_PX and float(side).is_integer()
