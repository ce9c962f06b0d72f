"""The `saliency` command, which scores an attention model's predicted gaze maps."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from drivegaze.utils.errors import InputError
from vidsyn_eval.cli.options import Command, JsonOption, SplitOption, parse_size_option
from vidsyn_eval.output_files import REPORT_FILE, SALIENCY_RUN_FILE, SCORE_TABLE_FILE
from vidsyn_eval.settings import SaliencySettings
lazy from vidsyn_eval.report.saliency import saliency_table
lazy from vidsyn_eval.report.saliency_report import write_saliency_report
lazy from vidsyn_eval.report.text import format_json
lazy from vidsyn_eval.saliency.scoring import score_saliency

logger = logging.getLogger(__name__)

_PREDICTIONS = Argument(
    help="Score this directory. It has `<clip_id>/` with numbered maps, `<clip_id>.mp4` or `<clip_id>.npy` per clip."
)
_FIRST_NUMBER = Option(
    help="Treat the map file with this number as a clip's first frame. By default it is inferred from the file names.",
    rich_help_panel="Prediction format",
)
_START = Option(
    help="Treat the first map of a video or array as this frame, counted from 0, if the maps do not cover the clip.",
    rich_help_panel="Prediction format",
)
_STEP = Option(
    help="Advance by this many frames for each map of a video or array. The default is 1.",
    rich_help_panel="Prediction format",
)
_LOG_DENSITY = Option(
    help="Treat the maps as log densities or logits. Maps with large negative values need this flag or its negation.",
    rich_help_panel="Prediction format",
)
_SIZE = Option(metavar="WxH", help="Score at this width and height, in pixels. The default is each clip's size.")
_HELD_OUT = Option(help="Hold out this many subjects in turn on each frame for the human ceiling, or 0 to skip it.")
BY_OPTION = Option(
    metavar="ANNOTATION",
    help="Break saliency scores down by this annotation, such as `accident_type` or `weather`, or by "
    "`time_to_collision`. Repeat it for several breakdowns.",
)
_SAVE = Option(metavar="FILE.parquet", help="Save the run to this file for `compare`.", rich_help_panel="Output files")
_TABLE = Option(
    metavar="FILE",
    help="Write the scores of each clip or frame to this .csv or .parquet file.",
    rich_help_panel="Output files",
)
_PER = Option(
    help="Give `--table` one row per clip, which is the default, or per frame.", rich_help_panel="Output files"
)
_REPORT = Option(
    metavar="FILE.html",
    help="Write a page with the scores and the best and worst clips to this file.",
    rich_help_panel="Output files",
)


def score_predictions(
    predictions: Annotated[Path, _PREDICTIONS],
    gaze: Annotated[Path, Option(help="Score against the gaze in this dataset.")],
    split: SplitOption = SaliencySettings.split,
    first_number: Annotated[int | None, _FIRST_NUMBER] = None,
    start: Annotated[int | None, _START] = None,
    step: Annotated[int | None, _STEP] = None,
    log_density: Annotated[bool | None, _LOG_DENSITY] = None,
    size: Annotated[str | None, _SIZE] = None,
    jitter: Annotated[bool, Option("--jitter", help="Break ties in AUC-Judd with noise, as pysaliency does.")] = False,
    held_out: Annotated[int, _HELD_OUT] = SaliencySettings.held_out,
    workers: Annotated[int | None, Option(help="Use this many processes. The default is one per CPU core.")] = None,
    by: Annotated[list[str] | None, BY_OPTION] = None,
    save: Annotated[Path | None, _SAVE] = None,
    table: Annotated[Path | None, _TABLE] = None,
    per: Annotated[Literal["clip", "frame"] | None, _PER] = None,
    report: Annotated[Path | None, _REPORT] = None,
    json: JsonOption = False,
) -> None:
    """Score an attention model's gaze maps against recorded gaze.

    The metrics are Kullback-Leibler divergence (KLD), correlation (CC), similarity (SIM), normalized scanpath saliency
    (NSS), two areas under the ROC curve (AUC-Judd and shuffled AUC) and information gain (IG). If the dataset has
    boxes, causal hit is the percentage of frames in which the map's peak lies on the causal object.

    Example:

    ```
    vidsyn-eval saliency predictions --gaze dataset --split val --save run.parquet --report run.html
    ```
    """
    settings = SaliencySettings(
        split=split,
        size=parse_size_option(size),
        first_number=first_number,
        start=start,
        step=step,
        log_density=log_density,
        jitter=jitter,
        held_out=held_out,
        workers=workers,
        by=by or (),
    )
    if per and not table:
        raise InputError(f"--per {per} applies to --table FILE, which was not specified.")
    if save and table and save.resolve() == table.resolve():
        raise InputError(f"--save and --table must be different files, got {save} for both.")
    outputs = {SALIENCY_RUN_FILE: save, SCORE_TABLE_FILE: table, REPORT_FILE: report}
    for file_type, path in outputs.items():  # checked first, because scoring can take hours
        if path:
            file_type.check_path(path)
    scores = score_saliency(predictions, gaze, settings)
    print(format_json(scores) if json else saliency_table(scores))
    if save:
        scores.save(save)
    if table:
        scores.write_table(table, per or "clip")
    if report:
        write_saliency_report(report, scores, predictions, gaze, settings)
    if paths := [str(path) for path in outputs.values() if path]:
        logger.info(f"Wrote {', '.join(paths)}.")


COMMANDS: dict[str, Command] = {"saliency": score_predictions}
