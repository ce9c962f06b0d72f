"""Options that several commands share."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from drivegaze.utils.errors import InputError
from drivegaze.utils.sizes import parse_size

logger = logging.getLogger(__name__)

LOGS_PANEL = "Reading logs"

WorkersOption = Annotated[int | None, typer.Option(help="Use this many processes. The default is one per CPU core.")]


def _resolve_geometry(value: str | None) -> str | None:
    """Replace the path of a log with the geometry that the log states."""
    if value is None or not Path(value).is_file():
        return value
    from drivegaze.logs.viewing_geometry import read_log_geometry

    geometry = read_log_geometry(Path(value))
    logger.info("The viewing geometry of %s is %s.", value, geometry)
    return geometry


GeometryOption = Annotated[
    str | None,
    typer.Option(
        metavar="WxHcm@Dcm",
        callback=_resolve_geometry,
        help="Convert between pixels and visual degrees with this screen size and viewing distance, such as "
        "`53x30cm@65cm`, with the angle that the frame's width subtends, such as `44deg`, or with the values in this "
        "log of Pro Lab or `record`.",
    ),
]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=HEADER",
        rich_help_panel=LOGS_PANEL,
        help="Map a column of a table in an unrecognized format, as in `--column time_ms=t --column x_px=X --column "
        "y_px=Y`. The file `data_specs/any-table.md` lists all roles.",
    ),
]
ScreenOption = Annotated[
    str | None,
    typer.Option(
        metavar="WxH",
        rich_help_panel=LOGS_PANEL,
        help="Specify the screen size in pixels, such as 1920x1080, for logs that do not state it.",
    ),
]
OnsetsOption = Annotated[
    Path | None,
    typer.Option(
        metavar="TABLE",
        rich_help_panel=LOGS_PANEL,
        help="Read the start time of each video from this table, which has columns such as `log`, `stimulus` and "
        "`onset_s`. Its rows override the logs.",
    ),
]
OnsetMessageOption = Annotated[
    str | None,
    typer.Option(
        metavar="TEMPLATE",
        rich_help_panel=LOGS_PANEL,
        help="Start a video at each log message that matches this template, such as `'VIDEO_START {stimulus}'`. "
        "`{}` matches any other word.",
    ),
]
StartsWithVideoOption = Annotated[
    str | None,
    typer.Option(
        metavar="TEMPLATE",
        rich_help_panel=LOGS_PANEL,
        help="Start a video at the first sample of each log that names no stimulus. Specify the video's name, or a "
        "template for the log's path, such as `'{subject}_{stimulus}'` or `'{subject}/{stimulus}'`.",
    ),
]


def parse_column_options(pairs: list[str] | None) -> dict[str, str] | None:
    """Return the header of each role from the ROLE=HEADER values of `--column`, or None if there are none."""
    columns: dict[str, str] = {}
    for pair in pairs or ():
        role, _, header = (part.strip() for part in pair.partition("="))
        if not role or not header or role in columns:
            raise InputError(f"--column must be ROLE=HEADER with each role once, such as time_ms=t, got '{pair}'.")
        columns[role] = header
    return columns or None


def parse_size_option(text: str, option: str) -> tuple[int, int]:
    """Parse the WIDTHxHEIGHT value `text` of the command-line `option`, and return (height, width)."""
    return parse_size(text, option)
