"""The commands that score one directory of generated videos: one for each metric, and `all`."""

import io
from collections.abc import Iterable
from contextlib import ExitStack, redirect_stderr, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from drivegaze.utils.errors import InputError
from vidsyn_eval.cli.options import (
    GAZE_OPTION,
    METRIC_PANELS,
    BoxesOption,
    Command,
    JsonOption,
    PromptsOption,
    RealOption,
    add_settings_options,
)
from vidsyn_eval.settings import Settings
lazy from vidsyn_eval.evaluation import evaluate
lazy from vidsyn_eval.models.distributed import DistributedContext
lazy from vidsyn_eval.report.text import format_json, format_table
lazy from vidsyn_eval.saved_scores import Scores

_VIDEOS_HELP = "Score this output directory of vidsyn, or these videos, GIFs or frame directories."
_REPORT_HELP = "Write an HTML report with the scores, the entity judge's verdicts, and the best and worst clips."
VideosArgument = Annotated[Path, Argument(help=_VIDEOS_HELP)]
ReportOption = Annotated[Path | None, Option(metavar="FILE.html", help=_REPORT_HELP)]


@add_settings_options("Distances")
def score_fvd(
    videos: VideosArgument,
    settings: Settings,
    real: RealOption = None,
    prompts: PromptsOption = None,
    json: JsonOption = False,
) -> None:
    """Compute the Fréchet and Kernel Video Distances (FVD and KVD) to real clips. Lower is better.

    The output includes the floor, which is the FVD between two disjoint sets of real clips.

    Example:

    ```
    vidsyn-eval fvd edits --real dataset
    ```
    """
    _score_videos(videos, ["fvd"], settings, json, real=real, prompts=prompts)


def _create_metric_command(metric: str, panels: list[str], description: str) -> Command:
    """Create the command of a `metric` whose only input file is the prompts table."""

    def score_metric(
        videos: VideosArgument, settings: Settings, prompts: PromptsOption = None, json: JsonOption = False
    ) -> None:
        _score_videos(videos, [metric], settings, json, prompts=prompts)

    score_metric.__doc__ = f"{description}\n\nExample:\n\n```\nvidsyn-eval {metric} videos --prompts prompts.csv\n```"
    return add_settings_options(*panels)(score_metric)


@add_settings_options("Detector")
def score_afd(
    videos: VideosArgument,
    settings: Settings,
    gaze: Annotated[Path, GAZE_OPTION],
    prompts: PromptsOption = None,
    json: JsonOption = False,
) -> None:
    """Compute affordance (Afd): the percentage of frames in which the prompt's entity overlaps the drivers' gaze.

    Example:

    ```
    vidsyn-eval afd edits --gaze dataset --detector detr
    ```
    """
    _score_videos(videos, ["afd"], settings, json, gaze=gaze, prompts=prompts)


@add_settings_options("Entity judge", "Detector")
def score_entity(
    videos: VideosArgument,
    settings: Settings,
    boxes: BoxesOption = None,
    report: ReportOption = None,
    prompts: PromptsOption = None,
    json: JsonOption = False,
) -> None:
    """Compute entity accuracy: the percentage of videos whose edited region shows the requested category.

    The output includes the same percentage for the unedited sources.

    Example:

    ```
    vidsyn-eval entity edits --report verdicts.html
    ```
    """
    _score_videos(videos, ["entity"], settings, json, prompts=prompts, boxes=boxes, report=report)


@add_settings_options(*METRIC_PANELS)
def score_all(
    videos: VideosArgument,
    settings: Settings,
    real: RealOption = None,
    gaze: Annotated[Path | None, GAZE_OPTION] = None,
    prompts: PromptsOption = None,
    boxes: BoxesOption = None,
    report: ReportOption = None,
    save: Annotated[Path | None, Option(metavar="FILE.json", help="Save the run to this file for `compare`.")] = None,
    json: JsonOption = False,
) -> None:
    """Compute every video metric that the inputs support, in one pass.

    Skipped metrics are listed with the reason. If a model fails, the other scores are printed and the exit status is 1.

    Example:

    ```
    vidsyn-eval all edits --real dataset --gaze dataset --report edits.html
    ```
    """
    _score_videos(
        videos, None, settings, json, real=real, gaze=gaze, prompts=prompts, boxes=boxes, report=report, save=save
    )


def _score_videos(
    videos: Path, metrics: list[str] | None, settings: Settings, as_json: bool, **paths: Path | None
) -> None:
    """Evaluate on all launched processes. The main process alone reports the scores, warnings and input errors."""
    context = DistributedContext(settings.device)
    with ExitStack() as stack:
        stack.callback(context.destroy_process_group)
        if not context.is_main_process:
            stack.enter_context(redirect_stderr(io.StringIO()))
            # If this process exited with an error, the launcher would end the main process before it reports the error.
            stack.enter_context(suppress(InputError))
        scores = evaluate(videos, metrics, settings=settings, distributed=True, **paths)
        if context.is_main_process:
            print(format_json(scores) if as_json else format_table(scores))
            check_model_failures([scores])


def check_model_failures(runs: Iterable[Scores]) -> None:
    """Raise `InputError` if any metric's model failed, so that the command exits with an error after its output."""
    if metrics := dict.fromkeys(metric for run in runs for metric in run.failed_metrics):
        raise InputError(f"The scores are incomplete, because a model failed for: {', '.join(metrics)}.")


COMMANDS = {
    "all": score_all,
    "fvd": score_fvd,
    "clip": _create_metric_command("clip", ["CLIP"], "Compute the CLIP score: how well the frames match their prompt."),
    "tempc": _create_metric_command(
        "tempc", ["CLIP"], "Compute temporal consistency (TempC), and the optical flow that reveals frozen videos."
    ),
    "direction": _create_metric_command(
        "direction", ["CLIP"], "Compute edit direction: whether frames match their prompt better than the source's."
    ),
    "afd": score_afd,
    "background": _create_metric_command(
        "background", ["Background", "Detector"], "Compute PSNR and SSIM against the source, outside the edited region."
    ),
    "entity": score_entity,
}
