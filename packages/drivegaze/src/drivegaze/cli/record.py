"""The `drivegaze record` command."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

_device_option = partial(typer.Option, rich_help_panel="Eye tracker and display")


def record(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="PLAN_OR_VIDEO", help="The output directory of `drivegaze plan`, or a single video to play."
        ),
    ],
    subject: Annotated[str, typer.Option(metavar="CODE", help="Record this subject, as named in schedule.csv.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Write the log to this directory. Use the same one for all sessions.")
    ],
    playlist: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Play this playlist instead of the subject's first unfinished one."),
    ] = None,
    tracker: Annotated[
        str | None,
        _device_option(
            metavar="ADDRESS_OR_SERIAL",
            help="Select one of several eye trackers, or pass 'mouse' to simulate gaze with the mouse pointer.",
        ),
    ] = None,
    rate: Annotated[float, _device_option(metavar="HZ", help="Set the tracker to this sampling rate.")] = 250,
    display: Annotated[int, _device_option(metavar="N", help="Use the display with this index, counted from 0.")] = 0,
    max_error: Annotated[
        float, _device_option(metavar="DEG", help="Rate a validation as poor above this mean error in degrees.")
    ] = 1.0,
    ignore_rest: Annotated[
        bool, typer.Option("--ignore-rest", help="Record even within an hour of the subject's previous session.")
    ] = False,
    unattended: Annotated[
        bool,
        typer.Option("--unattended", help="Skip key prompts: accept a good validation, and fail after 3 poor ones."),
    ] = False,
) -> None:
    """Calibrate a Tobii eye tracker, play a playlist full screen, and record the gaze.

    Escape or Ctrl-C stops the session and keeps what has been recorded.

    Example:

    ```
    drivegaze record study --subject P01 --out logs
    ```
    """
    from drivegaze.study import recording

    summary = recording.record(
        source,
        subject,
        out,
        playlist=playlist,
        tracker=tracker,
        rate_hz=rate,
        display=display,
        max_error_deg=max_error,
        ignore_rest=ignore_rest,
        unattended=unattended,
    )
    print(summary)


COMMANDS: list[Callable[..., None]] = [record]
