"""The `inspect` command."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from drivegaze.cli.options import (
    ColumnOption,
    OnsetMessageOption,
    OnsetsOption,
    ScreenOption,
    StartsWithVideoOption,
    parse_column_options,
)
from drivegaze.utils.errors import InputError
from drivegaze.utils.sizes import parse_size

logger = logging.getLogger(__name__)


def inspect(
    logs: Annotated[
        list[Path],
        typer.Argument(
            metavar="LOG_OR_DIR", help="Inspect these eye-tracker logs. Directories are searched recursively."
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list with one object per recording.")] = False,
    column: ColumnOption = None,
    onsets: OnsetsOption = None,
    onset_message: OnsetMessageOption = None,
    starts_with_video: StartsWithVideoOption = None,
    screen: ScreenOption = None,
) -> None:
    """Summarize eye-tracker logs, and list the options that build-maps will need for them.

    Logs that cannot be read are reported after the others, and the exit status is then 1.

    Example:

    ```
    drivegaze inspect study/logs
    ```
    """
    from drivegaze.inspection import format_field, inspect_files
    from drivegaze.logs import LogOptions

    screen_size = parse_size(screen, "--screen") if screen else None
    options = LogOptions(parse_column_options(column), onsets, onset_message, screen_size, starts_with_video)
    is_single_file = len(logs) == 1 and not logs[0].is_dir()
    json_objects, errors = list[object](), []
    for result in inspect_files(logs, options):
        if result.is_skipped:
            logger.warning("Skipped a file: %s", result.error)
        elif result.error:
            errors.append(str(result.error))
        for recording in result.recordings:
            if not as_json:
                heading = "" if is_single_file else format_field("path", str(result.path)) + "\n"
                print(("\n" if json_objects else "") + heading + str(recording))
            json_objects.append({"path": str(result.path)} | asdict(recording))
    if as_json and (json_objects or not is_single_file):
        print(json.dumps(json_objects, indent=2))
    if errors or not json_objects:
        raise InputError(
            "\n".join(dict.fromkeys(errors)) or f"{', '.join(map(str, logs))}: no file is a supported log."
        )


COMMANDS: list[Callable[..., None]] = [inspect]
