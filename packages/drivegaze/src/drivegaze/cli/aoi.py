"""The commands that add bounding boxes to a dataset, and that measure gaze on them."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from drivegaze.cli.edit_dataset import DatasetArgument
from drivegaze.cli.options import GeometryOption
from drivegaze.utils.commands import allow_pandas_import
from drivegaze.utils.errors import InputError, format_count
from drivegaze.utils.sizes import parse_size

_FILES_PANEL, _SUMMARY_PANEL = "Reading boxes", "Summary"


def add_boxes(
    dataset: DatasetArgument,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="Read these boxes tables, CVAT .xml, MOT .txt or COCO .json files."),
    ] = None,
    causal: Annotated[
        Path | None,
        typer.Option(
            metavar="TABLE",
            help="Mark the objects in this table, which has the columns `clip_id` and `object`, as their clips' only "
            "causal objects. This also works without files, on the stored boxes.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace all stored boxes of the clips that the files describe.")
    ] = False,
    clip: Annotated[
        str | None,
        typer.Option(
            metavar="ID", rich_help_panel=_FILES_PANEL, help="Assign the boxes to this clip, ignoring the file's ids."
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="WxH",
            rich_help_panel=_FILES_PANEL,
            help="Read pixel coordinates as drawn on frames of this size. The default is the size that the file "
            "states, or else the clip's.",
        ),
    ] = None,
    first_frame: Annotated[
        int | None,
        typer.Option(
            rich_help_panel=_FILES_PANEL,
            help="Take this frame number as a clip's first frame. The default is 0 for tables and CVAT, 1 for MOT, and "
            "the number of the clip's first image for COCO.",
        ),
    ] = None,
    skip_unknown: Annotated[
        bool,
        typer.Option(
            "--skip-unknown",
            rich_help_panel=_FILES_PANEL,
            help="Skip the boxes of clips that the dataset does not have.",
        ),
    ] = False,
) -> None:
    """Store the bounding boxes and tracks of road users in a dataset.

    Every box is checked against its clip first, so an error leaves the dataset unchanged.

    Example:

    ```
    drivegaze add-boxes dataset study/boxes.csv
    ```
    """
    from drivegaze.dataset import box_import

    summary = box_import.add_boxes(
        dataset,
        files or (),
        causal=causal,
        clip_id=clip,
        size=None if size is None else parse_size(size, "--size"),
        first_frame=first_frame,
        skip_unknown=skip_unknown,
        overwrite=overwrite,
    )
    print(summary)


def aoi(
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="Analyze the dataset in this directory.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Write the table to this .csv or .parquet file.")],
    boxes: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Use the boxes of this file instead of the stored ones. Repeat it for several files."
        ),
    ] = None,
    margin: Annotated[
        float, typer.Option(metavar="DEGREES", help="Grow each box by this visual angle on every side.")
    ] = 0.0,
    geometry: GeometryOption = None,
    split: Annotated[str | None, typer.Option(help="Use only the clips of this split. The default is all.")] = None,
    summary: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            rich_help_panel=_SUMMARY_PANEL,
            help="Also write the causal objects' hit rate and lead time, with 95% intervals, to this file.",
        ),
    ] = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="COLUMN",
            rich_help_panel=_SUMMARY_PANEL,
            help="Group the summary by `kind`, by `subject`, or by an annotation such as `accident_type`.",
        ),
    ] = "kind",
    workers: Annotated[int | None, typer.Option(help="Use this many threads. The default is one per CPU core.")] = None,
) -> None:
    """Measure whether, when and for how long each subject looked at each object.

    The table has a row for each clip, subject and object, also if the object was never fixated. For a dataset of maps
    alone, it has each object's fraction of the map and of the frame. The file `data_specs/aoi.md` defines the columns.

    Example:

    ```
    drivegaze aoi dataset --out aoi.csv --margin 1 --geometry 53x30cm@65cm
    ```
    """
    from drivegaze.aoi import compute_aoi_table, summarize_aoi
    from drivegaze.aoi.table import check_aoi_output_path, write_aoi_table
    from drivegaze.dataset.reader import Dataset

    allow_pandas_import()
    source = Dataset(dataset)
    check_aoi_output_path(out)
    if summary is None and by != "kind":
        raise InputError(f"--by {by} groups the summary, so it requires --summary FILE.")
    if summary is not None:
        check_aoi_output_path(summary, by)
        if summary.resolve() == out.resolve():
            raise InputError(f"--summary and --out must be different files, got {out} for both.")
    table = compute_aoi_table(source, boxes=boxes, margin_deg=margin, geometry=geometry, split=split, workers=workers)
    write_aoi_table(table, out)
    print(f"{out}: {format_count(len(table), 'row')} for {format_count(table['clip_id'].nunique(), 'clip')}.")
    if summary is not None:
        if (groups := summarize_aoi(table, source, by)).empty:
            raise InputError("--summary needs causal objects with gaze. Name them with `drivegaze add-boxes --causal`.")
        write_aoi_table(groups, summary)
        print(f"{summary}: {format_count(len(groups), 'group')} by {by}.")


COMMANDS: list[Callable[..., None]] = [add_boxes, aoi]
