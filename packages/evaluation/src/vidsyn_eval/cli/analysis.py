"""The `compare` command, and the commands of the downstream tasks: `anticipation` and `differences`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from drivegaze.utils.errors import InputError
from vidsyn_eval.cli import options
from vidsyn_eval.cli.saliency import BY_OPTION
from vidsyn_eval.cli.video_metrics import check_model_failures
from vidsyn_eval.settings import AUTO_SPLIT, Settings
lazy from vidsyn_eval.comparison import compare
lazy from vidsyn_eval.downstream.anticipation import score_anticipation
lazy from vidsyn_eval.downstream.differences import score_differences
lazy from vidsyn_eval.report.downstream import downstream_table
lazy from vidsyn_eval.report.formatting import list_caveats
lazy from vidsyn_eval.report.text import format_json
lazy from vidsyn_eval.saved_scores import Scores

logger = logging.getLogger(__name__)

_RUNS_HELP = (
    "Compare these directories of videos, or files from `all --save` or `saliency --save`. The first is the baseline."
)
_NAME_HELP = "Name a run in the tables; repeat it for each run. The default is the directory's or file's name."
_PROMPTS_HELP = "Read prompts from this table for all directories without a manifest, or repeat it for each directory."
_SCORES_HELP = "Score this table. Its columns are `clip_id`, `frame` and `score`, the probability of an accident."
_WINDOW_HELP = (
    "Score windows of N frames: those that end at a collision against those before the clip's `abnormal_frame`. By "
    "default entire clips are scored."
)
_OUT_HELP = "Write the difference maps to this directory, as `<video>/000000.png` and so on."
_BOXES_HELP = "Score against this table of the sources' boxes: `clip_id`, `frame`, `causal`, `x0`, `y0`, `x1` and `y1`."


@options.add_settings_options(*options.METRIC_PANELS)
def compare_runs(
    runs: Annotated[list[Path], Argument(help=_RUNS_HELP)],
    settings: Settings,
    name: Annotated[list[str] | None, Option(help=_NAME_HELP)] = None,
    real: options.RealOption = None,
    gaze: Annotated[Path | None, options.GAZE_OPTION] = None,
    prompts: Annotated[list[Path] | None, Option(metavar="FILE", help=_PROMPTS_HELP)] = None,
    boxes: options.BoxesOption = None,
    by: Annotated[list[str] | None, BY_OPTION] = None,
    latex: Annotated[bool, Option("--latex", help="Print LaTeX instead of Markdown.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV with one row per estimate instead of Markdown.")] = False,
    json: options.JsonOption = False,
) -> None:
    """Print tables of several runs' scores and their paired differences from the first run.

    Directories of videos are scored with the same settings, and saliency runs on the frames that all of them have.
    Saved runs whose protocols differ are rejected.

    Example:

    ```
    vidsyn-eval compare noise-edits local-edits --real dataset --gaze dataset
    vidsyn-eval compare baseline.parquet ours.parquet --by weather --latex
    ```
    """
    if len(flags := [flag for flag, is_set in {"--latex": latex, "--csv": csv, "--json": json}.items() if is_set]) > 1:
        raise InputError(f"Specify only one of {' and '.join(flags)}.")
    result = compare(
        runs, names=name, real=real, gaze=gaze, prompts=prompts, boxes=boxes, settings=settings, by=by or ()
    )
    video_runs = {run_name: run for run_name, run in result.runs.items() if isinstance(run, Scores)}
    if json or csv:
        caveats = [f"For {run_name}: {line}" for run_name, run in video_runs.items() for line in list_caveats(run)]
        logger.info("\n".join([*result.notes, *caveats]))
    if json:
        print(
            format_json({"baseline": next(iter(result.runs)), "runs": result.runs, "differences": result.differences})
        )
    else:
        print(result.csv() if csv else result.latex() if latex else result.markdown())
    check_model_failures(video_runs.values())


def evaluate_anticipation(
    scores: Annotated[Path, Argument(help=_SCORES_HELP)],
    dataset: Annotated[Path, Option(help="Take the labels from this dataset's `collision_frame` annotations.")],
    split: options.SplitOption = AUTO_SPLIT,
    window: Annotated[int | None, Option(metavar="N", help=_WINDOW_HELP)] = None,
    json: options.JsonOption = False,
) -> None:
    """Score an accident anticipation model's per-frame probabilities.

    The metrics are average precision (AP), the area under the ROC curve (AUC), and the time to accident (TTA) in
    seconds at an alarm threshold of 0.5.

    Example:

    ```
    vidsyn-eval anticipation scores.csv --dataset dataset --window 16
    ```
    """
    results = score_anticipation(scores, dataset, split=split, window=window)
    print(format_json(results) if json else downstream_table(results))


def evaluate_differences(
    videos: Annotated[Path, Argument(help="Process this output directory of `vidsyn edit` or `vidsyn n2a`.")],
    out: Annotated[Path | None, Option(metavar="DIR", help=_OUT_HELP)] = None,
    boxes: Annotated[Path | None, Option(metavar="FILE", help=_BOXES_HELP)] = None,
    json: options.JsonOption = False,
) -> None:
    """Map where videos differ from their sources, and compute the percentage of the difference on the causal entity.

    Example:

    ```
    vidsyn-eval differences edits --out maps --boxes boxes.csv
    ```
    """
    results = score_differences(videos, out, boxes=boxes)
    if out:
        logger.info(f"Wrote the difference maps to {out}.")
    if json or results:
        print(format_json(results) if json else downstream_table(results))


COMMANDS = {"compare": compare_runs, "anticipation": evaluate_anticipation, "differences": evaluate_differences}
