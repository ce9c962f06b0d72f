"""The commands that convert a dataset to another format: `export` and `pack`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from drivegaze.cli.options import WorkersOption, parse_size_option
from drivegaze.cli.report import DatasetArgument, KeyOption, SubjectOption

OutputDirectoryOption = Annotated[
    Path, typer.Option(metavar="DIR", help="The output directory: new, empty, or earlier output of this command.")
]
_selection_option = partial(typer.Option, rich_help_panel="Selection")
_map_option = partial(typer.Option, rich_help_panel="Map rendering (the defaults are the dataset's settings)")


def export(
    dataset: DatasetArgument,
    out: OutputDirectoryOption,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="The image size in pixels. The default is the size of each clip.")
    ] = None,
    masks: Annotated[bool, typer.Option("--masks", help="Write binary fixation masks instead of gaze maps.")] = False,
    split: Annotated[str | None, _selection_option(metavar="NAME", help="Export only the clips of this split.")] = None,
    subject: SubjectOption = None,
    key: KeyOption = None,
    sigma: Annotated[
        float | None,
        _map_option(metavar="PX", help="The standard deviation of the Gaussian kernel, in pixels of the clip."),
    ] = None,
    radius: Annotated[
        int | None, _map_option(metavar="PX", help="Truncate the kernel at this radius, in pixels of the clip.")
    ] = None,
    window: Annotated[
        float | None, _map_option(metavar="MS", help="Pool the samples of this many milliseconds around each frame.")
    ] = None,
    fixations_only: Annotated[
        bool | None, _map_option("--fixations-only/--all-samples", help="Use only fixations, or all valid samples.")
    ] = None,
    workers: WorkersOption = None,
) -> None:
    """Write gaze maps or fixation masks as 8-bit grayscale PNG files, at any size and sigma.

    The files are `CLIP_ID/maps/000000.png` or `CLIP_ID/fixation/000000.png` and so on. Running the command again adds
    the missing clips. Precomputed maps can only be resized.

    Example:

    ```
    drivegaze export dataset --out maps --size 320x192 --sigma 15 --split train
    ```
    """
    from drivegaze.export import export_maps

    summary = export_maps(
        dataset,
        out,
        parse_size_option(size, "--size") if size else None,
        masks=masks,
        split=split,
        subjects=subject or None,
        key=key,
        sigma_px=sigma,
        radius_px=radius,
        fixations_only=fixations_only,
        window_ms=window,
        workers=workers,
    )
    print(summary)


def pack(
    dataset: DatasetArgument,
    out: OutputDirectoryOption,
    size: Annotated[
        str | None,
        typer.Option(metavar="WxH", help="The frame size in pixels. The default is the existing pack's, or 224x224."),
    ] = None,
    quality: Annotated[
        int | None, typer.Option(help="The JPEG quality, from 1 to 100. The default is the existing pack's, or 92.")
    ] = None,
    workers: WorkersOption = None,
) -> None:
    """Write resized frames and their gaze into a few large files, from which GazeClips loads a window in one read.

    A pack needs neither the dataset nor its videos. Running the command again writes only missing or outdated shards.

    Example:

    ```
    drivegaze pack dataset --out pack --size 224x224
    ```
    """
    from drivegaze.packs import write_pack

    print(
        write_pack(dataset, out, parse_size_option(size, "--size") if size else None, quality=quality, workers=workers)
    )


COMMANDS: list[Callable[..., None]] = [export, pack]
