"""The arguments and helpers that several commands use."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from torch import distributed

lazy from vidsyn.settings import parse_assignment

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="Use this run, or one of its weights files.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a setting, as in video.frames=8. This option can be repeated."
    ),
]


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the values of --set into a dictionary of dotted setting names."""
    return dict(map(parse_assignment, assignments or []))


def finish_command(result: object) -> None:
    """Print a command's `result` on the main process, and destroy the process group."""
    if os.environ.get("RANK", "0") == "0":
        print(result)
    if "RANK" in os.environ and distributed.is_initialized():
        distributed.destroy_process_group()  # Otherwise NCCL prints a warning at exit.
