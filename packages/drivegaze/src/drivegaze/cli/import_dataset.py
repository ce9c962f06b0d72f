"""The `drivegaze import` command."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from drivegaze.cli.options import WorkersOption

_INPUT_PANEL, _LAYOUT_PANEL = "Additional input", "Options for particular layouts"


def import_(
    kind: Annotated[
        str,
        typer.Argument(metavar="KIND", help="The layout is mmau, dada, bdda, dreyeve, trafficgaze, videos or n2a."),
    ],
    root: Annotated[
        Path,
        typer.Argument(metavar="ROOT", help="Read this extracted download, any part of it, or `vidsyn n2a` output."),
    ],
    out: Annotated[
        Path, typer.Option(metavar="DATASET", help="Write to this new directory, or replace an earlier import there.")
    ],
    gaze_root: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Read gaze from this separate download, such as Drive-Gaze.",
            rich_help_panel=_INPUT_PANEL,
        ),
    ] = None,
    annotations: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Read a workbook or list that is not below ROOT, or your own table, which overrides the published "
            "annotations. For n2a, pass the source clips' dataset or table. The option can be repeated.",
            rich_help_panel=_INPUT_PANEL,
        ),
    ] = None,
    exclude: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Exclude the clips in this file, which has one id per line, a JSON list, or JSON lists by directory.",
            rich_help_panel=_INPUT_PANEL,
        ),
    ] = None,
    first_map: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Pair the map file numbered N with the first frame (mmau, dada, dreyeve, videos). By default, N is "
            "detected.",
            rich_help_panel=_LAYOUT_PANEL,
        ),
    ] = None,
    release: Annotated[
        str | None,
        typer.Option(
            metavar="full|small",
            help="Read the download as this release of DADA-2000 (dada). By default, the release is detected.",
            rich_help_panel=_LAYOUT_PANEL,
        ),
    ] = None,
    fps: Annotated[
        str | None,
        typer.Option(
            metavar="RATE",
            help="Assume this frame rate for clips that have none (mmau, trafficgaze, videos). The default is 30.",
            rich_help_panel=_LAYOUT_PANEL,
        ),
    ] = None,
    sigma: Annotated[
        float | None,
        typer.Option(
            metavar="PX",
            help="Render gaze samples with a Gaussian of this standard deviation, in clip pixels. The default is 60 "
            "for dreyeve and 40 for trafficgaze, at their published frame sizes.",
            rich_help_panel=_LAYOUT_PANEL,
        ),
    ] = None,
    window: Annotated[
        float | None,
        typer.Option(
            metavar="MS",
            help="Pool the gaze samples in a window of this many milliseconds, centered on each frame (dreyeve, "
            "trafficgaze). The default, 0, uses each frame's own samples.",
            rich_help_panel=_LAYOUT_PANEL,
        ),
    ] = None,
    val_clips: Annotated[
        bool,
        typer.Option(
            "--val-clips",
            help="Move the gaze of frames 3500 to 3999 of each training run to a separate `val` clip (dreyeve).",
            rich_help_panel=_LAYOUT_PANEL,
        ),
    ] = False,
    unverified: Annotated[
        bool,
        typer.Option(
            "--unverified",
            help="Also label generated videos as accidents if they were rejected or never checked (n2a).",
            rich_help_panel=_LAYOUT_PANEL,
        ),
    ] = False,
    decode_all: Annotated[
        bool, typer.Option("--decode-all", help="Decode every frame and map to detect corrupt files. This is slow.")
    ] = False,
    workers: WorkersOption = None,
) -> None:
    """Import a public dataset, captioned videos, or generated accidents paired with their sources.

    Frames and maps are validated and indexed, but not copied. Excluded clips are listed in `import-report.txt`.

    Example:

    ```
    drivegaze import mmau MM-AU --gaze-root Drive-Gaze --out drive-gaze
    ```
    """
    from drivegaze.importers import import_dataset

    summary = import_dataset(
        kind,
        root,
        out,
        gaze_root=gaze_root,
        annotations=annotations or (),
        exclude=exclude,
        first_map=first_map,
        release=release,
        fps=fps,
        sigma_px=sigma,
        window_ms=window,
        val_clips=val_clips,
        unverified=unverified,
        decode_all=decode_all,
        workers=workers,
    )
    print(summary)


COMMANDS: list[Callable[..., None]] = [import_]
