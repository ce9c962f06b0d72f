"""The commands that edit a dataset's table of clips."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from drivegaze.cli.options import WorkersOption

DatasetArgument = Annotated[
    Path, typer.Argument(metavar="DATASET", help="Edit the built or imported dataset in this directory.")
]


def split(
    dataset: DatasetArgument,
    val: Annotated[float, typer.Option(help="Assign this fraction of the clips to the split val.")] = 0.1,
    test: Annotated[float, typer.Option(help="Assign this fraction of the clips to the split test.")] = 0.2,
    seed: Annotated[int, typer.Option(help="Seed the random assignment with this number.")] = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the splits of clips that already have one.")
    ] = False,
) -> None:
    """Assign clips to train, val and test at random, stratified by accident type.

    Clips that already have a split keep it, and clips that share footage get the same split.

    Example:

    ```
    drivegaze split dataset --val 0.1 --test 0.2
    ```
    """
    from drivegaze.dataset.splitting import split_dataset

    print(split_dataset(dataset, val=val, test=test, seed=seed, overwrite=overwrite))


def upgrade(dataset: DatasetArgument, workers: WorkersOption = None) -> None:
    """Record the identity of the videos in a dataset from an earlier release.

    This lets later commands detect a replaced video. The logs are not needed, and the gaze does not change. The exit
    status is 1 if any video is rejected.

    Example:

    ```
    drivegaze upgrade dataset
    ```
    """
    from drivegaze.dataset.upgrade import upgrade_dataset

    summary = upgrade_dataset(dataset, workers=workers)
    print(summary)
    if summary.rejected:
        raise typer.Exit(1)


COMMANDS: list[Callable[..., None]] = [split, upgrade]
