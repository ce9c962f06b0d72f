"""The `drivegaze plan` command."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from drivegaze.cli.options import WorkersOption
from drivegaze.utils.sizes import parse_size

_input_option = partial(typer.Option, rich_help_panel="Input")
_playlist_option = partial(typer.Option, rich_help_panel="Playlists")
_schedule_option = partial(typer.Option, rich_help_panel="Schedule")


def plan(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the plan to this directory, or resume it there.")],
    clips: Annotated[
        Path | None, _input_option(metavar="DIR", help="Present the videos or frame directories below this directory.")
    ] = None,
    annotations: Annotated[
        list[Path] | None,
        _input_option(
            metavar="FILE",
            help="Read accident types from this annotations.csv or MM-AU workbook. If repeated, later files override.",
        ),
    ] = None,
    minutes: Annotated[float, _playlist_option(help="Make each playlist about this many minutes long.")] = 10,
    seed: Annotated[int, _playlist_option(help="Shuffle the clips of each accident type with this seed.")] = 0,
    size: Annotated[
        str, _playlist_option(metavar="WxH", help="Render at this size in pixels. Both sides must be even.")
    ] = "1920x1080",
    playlist_fps: Annotated[
        str, _playlist_option(metavar="RATE", help="Render at this frame rate. It should divide the refresh rate.")
    ] = "30",
    fps: Annotated[
        str, _input_option(metavar="RATE", help="Assume this frame rate for clips that declare none.")
    ] = "30",
    gap: Annotated[float, _playlist_option(metavar="SECONDS", help="Show black for this long between clips.")] = 0,
    subjects: Annotated[int, _schedule_option(help="Schedule this many subjects, named P01, P02 and so on.")] = 10,
    hours: Annotated[
        str, _schedule_option(metavar="FROM-TO", help="Schedule sessions within these hours of each day.")
    ] = "09:00-17:00",
    setup: Annotated[
        float, _schedule_option(metavar="MINUTES", help="Allow this long to seat and calibrate in each session.")
    ] = 4,
    first_day: Annotated[
        datetime | None,
        _schedule_option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="Add weekday dates, starting at this one."),
    ] = None,
    no_videos: Annotated[
        bool, typer.Option("--no-videos", help="Write only the tables. Run again without it to render the videos.")
    ] = False,
    skip_unreadable: Annotated[
        bool, _input_option("--skip-unreadable", help="Exclude clips that cannot be opened instead of failing.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace a different plan in --out. Use it only before any recording.")
    ] = False,
    workers: WorkersOption = None,
) -> None:
    """Group clips into playlists by accident type, render their videos, and schedule the recording sessions.

    Without --clips, the frame counts come from --annotations and only the tables are written.

    Example:

    ```
    drivegaze plan --clips clips --annotations annotations.csv --out study
    ```
    """
    from drivegaze.study.planning import plan_study

    summary = plan_study(
        out,
        clips=clips,
        annotations=annotations,
        minutes=minutes,
        seed=seed,
        size=parse_size(size, "--size"),
        playlist_fps=playlist_fps,
        fps=fps,
        gap_s=gap,
        subjects=subjects,
        hours=hours,
        setup_minutes=setup,
        first_day=first_day.date() if first_day else None,
        videos=not no_videos,
        skip_unreadable=skip_unreadable,
        replace=replace,
        workers=workers,
    )
    print(summary)


COMMANDS: list[Callable[..., None]] = [plan]
