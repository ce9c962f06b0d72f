"""The commands that check a dataset: `report` and `validate`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from drivegaze.cli.options import WorkersOption

DatasetArgument = Annotated[
    Path, typer.Argument(metavar="DATASET", help="The dataset directory that `build-maps` or `import` wrote.")
]
SubjectOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CODE_OR_NAME",
        help="Use only the gaze of this subject, specified by code (S001) or by participant name. Repeat the option "
        "for several subjects. The default is all subjects.",
        rich_help_panel="Selection",
    ),
]
KeyOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="The subject key file that translates the names in `--subject` to codes. Its names are not written to "
        "the output. The default is `DATASET.subjects.json`.",
        rich_help_panel="Selection",
    ),
]


def report(
    dataset: DatasetArgument,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The HTML file to write.")],
    seed: Annotated[int, typer.Option(help="The seed for sampling gaze points, maps and clips.")] = 0,
    workers: WorkersOption = None,
) -> None:
    """Write a self-contained HTML report on the quality of a dataset's gaze.

    It covers data loss, precision, agreement between subjects, center bias, gaze around the collision and gaze on
    objects. For a dataset of maps alone, the maps' spread replaces the first three. It contains up to 20 video frames,
    and the subjects' names if the dataset stores them.

    Example:

    ```
    drivegaze report dataset --out report.html
    ```
    """
    from drivegaze.report import write_report

    write_report(dataset, out, seed=seed, workers=workers)
    print(out)


def validate(
    dataset: DatasetArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON with every location of each problem.")] = False,
    all_maps: Annotated[bool, typer.Option("--all-maps", help="Check every map, not a sample of 500.")] = False,
    no_videos: Annotated[bool, typer.Option("--no-videos", help="Skip the checks of the video files.")] = False,
    seed: Annotated[int, typer.Option(help="The seed for sampling the maps that are checked.")] = 0,
    workers: WorkersOption = None,
) -> None:
    """Check a dataset against its specification, and list every problem with a hint on how to fix it.

    The dataset is not modified. The exit status is 1 if there is any problem.

    Example:

    ```
    drivegaze validate dataset --all-maps
    ```
    """
    from drivegaze import validation

    result = validation.validate(dataset, all_maps=all_maps, videos=not no_videos, seed=seed, workers=workers)
    print(result.to_json() if as_json else result)
    if result.problems:
        raise typer.Exit(1)


COMMANDS: list[Callable[..., None]] = [report, validate]
