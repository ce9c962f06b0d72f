"""Parses `--column ROLE=HEADER`. A role says what a column contains, and a time or gaze role includes its unit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from drivegaze.tables import normalize_column_name
from drivegaze.utils.errors import InputError

UNITLESS_ROLES = (
    *("valid", "left_valid", "right_valid", "lost", "left_lost", "right_lost"),
    *("subject", "recording", "stimulus", "message", "movement"),
)
FIRST_FRAME_BY_ROLE = {"frame": None, "frame_from_0": 0, "frame_from_1": 1}
"""For each role of a frame number column, the number of a video's first frame, or None if it is unspecified."""
_TIME_ROLE = re.compile(r"time_(s|ms|us|ns|datetime)")
_GAZE_ROLE = re.compile(
    r"(?P<axis>(?:left_|right_)?(?:xy|x|y))(?P<centered>_cent(?:re|ere)d)?(?P<up>(?<!x)_up)?_(?P<unit>px|frac|half|height)"
)


@dataclass(frozen=True)
class ColumnMapping:
    """The columns, units and coordinate system that `--column` specifies."""

    headers: dict[str, str]
    """The header of each role, by the role's name without its unit, with `xy` as `point`. `time` is the first key."""
    time_unit: str
    """`s`, `ms`, `us`, `ns`, `datetime`, or a key of `FIRST_FRAME_BY_ROLE`."""
    gaze_unit: str
    """`px`, `frac` (of the screen's size), `half` (of the screen's size) or `height` (of the screen, on both axes)."""
    is_centered: bool
    is_y_up: bool


def parse_column_mapping(columns: Mapping[str, str]) -> ColumnMapping:
    """Validate `columns`, which maps roles such as `time_ms` to headers, and separate the roles from their units."""
    headers: dict[str, str] = {}
    time_unit, coordinate_systems, y_directions = "", set(), set()
    for role, header in columns.items():
        name = normalize_column_name(role)
        if match := _TIME_ROLE.fullmatch(name):
            name, time_unit = "time", match[1]
        elif name in FIRST_FRAME_BY_ROLE:
            name, time_unit = "time", name
        elif match := _GAZE_ROLE.fullmatch(name):
            coordinate_systems.add((match["unit"], bool(match["centered"])))
            y_directions |= {bool(match["up"])} if match["axis"].endswith("y") else set()
            name = match["axis"].replace("xy", "point")
            if match["up"] and name.endswith("x"):
                raise InputError(f"--column has no role '{role}'. Only y can have the suffix _up.")
        elif name not in UNITLESS_ROLES:
            raise InputError(
                f"--column has no role '{role}'. A role includes its unit: time_s, time_ms, time_us, time_ns or "
                "time_datetime, or frame for frame numbers; x_px and y_px, x_frac and y_frac, or xy_px or xy_frac for "
                "a column of pairs, with the prefix left_ or right_ for one eye, or x_centred_px and y_centred_up_px "
                "for another origin. The units half and height, frame_from_0 and frame_from_1 also exist. "
                f"The other roles are {', '.join(UNITLESS_ROLES)}."
            )
        if name in headers:
            raise InputError(f"--column specifies {'the time or frame' if name == 'time' else name} twice.")
        headers[name] = header
    has_unpaired_axis = any((f"{eye}x" in headers) != (f"{eye}y" in headers) for eye in ("", "left_", "right_"))
    if not time_unit or not coordinate_systems or has_unpaired_axis:
        raise InputError(
            f"--column needs the time and both x and y, such as time_ms, x_px and y_px, got {', '.join(columns)}."
        )
    for name, header in headers.items():
        if name.endswith("x") and header == headers[f"{name[:-1]}y"]:
            raise InputError(f"--column specifies '{header}' as both x and y.")
    if len(coordinate_systems) > 1 or len(y_directions) > 1:
        raise InputError(f"--column needs the same unit and origin for every x and y, got {', '.join(columns)}.")
    gaze_unit, is_centered = coordinate_systems.pop()
    return ColumnMapping({"time": headers["time"]} | headers, time_unit, gaze_unit, is_centered, y_directions.pop())
