"""The `build-maps`, `remove` and `demo` commands."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from drivegaze.cli.options import (
    LOGS_PANEL,
    ColumnOption,
    GeometryOption,
    OnsetMessageOption,
    OnsetsOption,
    ScreenOption,
    StartsWithVideoOption,
    WorkersOption,
    parse_column_options,
)
from drivegaze.utils.sizes import parse_size


def _create_option(panel: str, metavar: str | None, help_text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help_text, rich_help_panel=panel)


_clip_option, _log_option, _map_option, _exclusion_option, _subject_option = (
    partial(_create_option, panel) for panel in ("Clips", LOGS_PANEL, "Gaze maps", "Exclusions", "Subject names")
)


def demo(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Write the study to this new or empty directory.")],
    clips: Annotated[int, typer.Option(help="Render this many accident scenes.")] = 24,
    subjects: Annotated[int, typer.Option(help="Simulate the gaze of this many subjects.")] = 5,
    seed: Annotated[int, typer.Option(help="Seed the random scenes and gaze with this value.")] = 0,
    size: Annotated[str, typer.Option(metavar="WxH", help="Render the clips at this size in pixels.")] = "640x360",
    workers: WorkersOption = None,
) -> None:
    """Write a synthetic study: clips, Pro Lab logs, playlists, annotations and ground-truth boxes.

    Example:

    ```
    drivegaze demo study --clips 8 --subjects 3
    ```
    """
    from drivegaze.synthetic import write_study

    clip_size = parse_size(size, "--size")
    print(write_study(directory, clips=clips, subjects=subjects, seed=seed, size=clip_size, workers=workers))


def build_maps(
    out: Annotated[Path, typer.Option(metavar="DATASET", help="Create this dataset, or add to it if it exists.")],
    logs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="LOG_OR_DIR", help="Read these logs, or the logs in these directories."),
    ] = None,
    clips: Annotated[Path | None, _clip_option("DIR", "Find the videos or frame directories below this path.")] = None,
    playlists: Annotated[
        Path | None, _clip_option("CSV", "Split each stimulus into the clips that this table lists.")
    ] = None,
    annotations: Annotated[
        Path | None, _clip_option("CSV", "Read the clips' splits, captions and key frames from this table.")
    ] = None,
    fps: Annotated[
        str | None, _clip_option("RATE", "Use this frame rate for clips that state none. The default is 30.")
    ] = None,
    column: ColumnOption = None,
    onsets: OnsetsOption = None,
    onset_message: OnsetMessageOption = None,
    starts_with_video: StartsWithVideoOption = None,
    screen: ScreenOption = None,
    labels: Annotated[
        str | None,
        _log_option("own|log", "Store detected fixations and saccades (`own`, the default) or those in the log."),
    ] = None,
    latency: Annotated[
        float | None, _log_option("MS", "Assume that frames appeared this much later than logged. The default is 0.")
    ] = None,
    sigma: Annotated[
        float | None,
        _map_option(
            "PX", "Set the Gaussian's standard deviation in clip pixels. The default is 21.2 per 1280 of width."
        ),
    ] = None,
    sigma_deg: Annotated[
        float | None, _map_option("DEG", "Set `--sigma` in visual degrees instead. This needs `--geometry`.")
    ] = None,
    radius: Annotated[
        int | None, _map_option("PX", "Truncate the Gaussian at this radius. The default is 4 sigma.")
    ] = None,
    fixations_only: Annotated[
        bool | None,
        _map_option(
            None, "Render only fixations and pursuit, or all samples (the default).", "--fixations-only/--all-samples"
        ),
    ] = None,
    window: Annotated[
        float | None, _map_option("MS", "Pool the gaze in this interval around each frame. The default is 0.")
    ] = None,
    no_maps: Annotated[
        bool, _map_option(None, "Write no PNG files. The data loaders do not need them.", "--no-maps")
    ] = False,
    max_loss: Annotated[
        float | None, _exclusion_option("FRACTION", "Exclude trials (one subject, one clip) with more data loss.")
    ] = None,
    max_subject_loss: Annotated[
        float | None, _exclusion_option("FRACTION", "Exclude subjects whose overall data loss is larger.")
    ] = None,
    max_precision: Annotated[
        float | None, _exclusion_option("PX", "Exclude trials with more jitter in fixations, in clip pixels.")
    ] = None,
    max_precision_deg: Annotated[
        float | None, _exclusion_option("DEG", "Set `--max-precision` in visual degrees. This needs `--geometry`.")
    ] = None,
    max_accuracy: Annotated[
        float | None, _exclusion_option("DEG", "Exclude recordings with a larger validation error in degrees.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        _exclusion_option("CODE", "Exclude a subject (S003) or a recording (S003-R1). The option can be repeated."),
    ] = None,
    include: Annotated[list[str] | None, _exclusion_option("CODE", "Undo an earlier `--exclude`.")] = None,
    keep_mistimed: Annotated[
        bool, _exclusion_option(None, "Keep videos that were presented for the wrong duration.", "--keep-mistimed")
    ] = False,
    add_removed: Annotated[
        bool, _exclusion_option(None, "Add recordings that `drivegaze remove` deleted.", "--add-removed")
    ] = False,
    keep_names: Annotated[
        bool, _subject_option(None, "Store the subjects' names instead of codes.", "--keep-names")
    ] = False,
    subject_from: Annotated[
        str | None,
        _subject_option(
            "file|directory",
            "Take the subject of a log that names none from the name of its file or of its directory. By default the "
            "file name is used, and different recordings with the same file name are an error.",
        ),
    ] = None,
    key: Annotated[
        Path | None,
        _subject_option("FILE", "Store the name for each code in this file. The default is DATASET.subjects.json."),
    ] = None,
    geometry: GeometryOption = None,
    workers: WorkersOption = None,
) -> None:
    """Build gaze maps and Parquet tables from eye-tracker logs.

    An existing dataset keeps its earlier clip directory, map settings and exclusions unless they are specified again.
    No quality limit applies by default, and `inf` removes one.

    Example:

    ```
    drivegaze build-maps study/logs --out dataset --clips study/clips \\
        --playlists study/playlists.csv
    ```
    """
    from drivegaze import builder

    summary = builder.build_maps(
        logs or [],
        out,
        clips=clips,
        playlists=playlists,
        annotations=annotations,
        columns=parse_column_options(column),
        onsets=onsets,
        onset_message=onset_message,
        starts_with_video=starts_with_video,
        fps=fps,
        sigma_px=sigma,
        sigma_deg=sigma_deg,
        radius_px=radius,
        geometry=geometry,
        screen=parse_size(screen, "--screen") if screen else None,
        labels=labels,
        latency_ms=latency,
        fixations_only=fixations_only,
        window_ms=window,
        max_loss=max_loss,
        max_subject_loss=max_subject_loss,
        max_precision_px=max_precision,
        max_precision_deg=max_precision_deg,
        max_accuracy_deg=max_accuracy,
        exclude=exclude or (),
        include=include or (),
        add_removed=add_removed,
        maps=not no_maps,
        keep_mistimed=keep_mistimed,
        keep_names=keep_names,
        subject_from=subject_from,
        key=key,
        workers=workers,
    )
    print(summary)


def remove(
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="Modify this dataset.")],
    names: Annotated[
        list[str], typer.Argument(metavar="CODE", help="Delete these subjects (S003) or recordings (S003-R1).")
    ],
    workers: WorkersOption = None,
) -> None:
    """Permanently delete subjects or recordings from a dataset, and render the affected maps again.

    Example:

    ```
    drivegaze remove dataset S003-R1 S005
    ```
    """
    from drivegaze.builder import remove_recordings

    print(remove_recordings(dataset, names, workers=workers))


COMMANDS: list[Callable[..., None]] = [build_maps, remove, demo]
