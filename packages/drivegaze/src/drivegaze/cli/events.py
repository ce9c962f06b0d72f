"""The `events` command."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from drivegaze.cli.options import GeometryOption
from drivegaze.cli.report import DatasetArgument, KeyOption, SubjectOption
from drivegaze.utils.errors import format_count


def events(
    dataset: DatasetArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Write the table to this .csv or .parquet file.")],
    geometry: GeometryOption = None,
    event: Annotated[
        str | None,
        typer.Option(
            metavar="fixation|saccade",
            help="List only the events of this type. The default is both types.",
            rich_help_panel="Selection",
        ),
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use only the clips of this split.", rich_help_panel="Selection")
    ] = None,
    subject: SubjectOption = None,
    key: KeyOption = None,
) -> None:
    """Write a table of fixations and saccades, with their duration, position, amplitude and peak velocity.

    Distances are in pixels of the clip, and also in visual degrees if `--geometry` is passed here or was passed to
    `build-maps`. The file `data_specs/events.md` defines the columns.

    Example:

    ```
    drivegaze events dataset --out events.csv --geometry 53x30cm@65cm
    ```
    """
    from drivegaze.event_table import write_event_table

    row_count = write_event_table(
        dataset, out, event=event, geometry=geometry, split=split, subjects=subject or None, key=key
    )
    print(f"Wrote {format_count(row_count, event or 'event')} to {out}.")


COMMANDS: list[Callable[..., None]] = [events]
