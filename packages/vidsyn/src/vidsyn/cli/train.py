"""The commands `train` and `export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import vidsyn
from drivegaze.utils.errors import InputError
from vidsyn.cli.options import RunArgument, SetOption, finish_command, parse_overrides

_PRESET_HELP = (
    "Take the settings from this TOML file or preset: wan-vace (for real footage), miniature (for synthetic scenes, on "
    "a CPU), grounded, paper, modelscope, tune-a-video, latte, cogvideox, wan or small. The default is paper for a new "
    "run, and otherwise the run's settings."
)
_SCHEDULE, _RESOURCES = "Stages and initial weights", "Resources"


def train(
    dataset: Annotated[
        Path, typer.Argument(metavar="DATASET", help="Train on this dataset from `drivegaze build-maps` or `import`.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Create or resume this run directory. Only --dry-run works without it."),
    ] = None,
    preset: Annotated[str | None, typer.Option(metavar="NAME_OR_TOML", help=_PRESET_HELP)] = None,
    stage: Annotated[
        str,
        typer.Option(
            metavar="0|1|2|all", help="Train only this stage, or all of `train.stages`.", rich_help_panel=_SCHEDULE
        ),
    ] = "all",
    steps: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Train each stage for N steps. The default is the setting `train.steps`.",
            rich_help_panel=_SCHEDULE,
        ),
    ] = None,
    start_from: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="RUN",
            help="Fine-tune this finished run, or copy this weights file of stage 0 or 1 and train the later stages.",
            rich_help_panel=_SCHEDULE,
        ),
    ] = None,
    boxes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Sample a mask-conditioned model's training masks from this table of boxes instead of from gaze.",
        ),
    ] = None,
    device: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="Train on auto, cpu, cuda, cuda:N or mps. A multi-process launch accepts only the first three.",
            rich_help_panel=_RESOURCES,
        ),
    ] = "auto",
    cache: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Cache the encoders' outputs in this directory, which runs can share. The default is RUN/cache.",
            rich_help_panel=_RESOURCES,
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Print the trainable parameter count and the estimated memory and disk usage, and write nothing.",
            rich_help_panel=_RESOURCES,
        ),
    ] = False,
    assignments: SetOption = None,
) -> None:
    """Train a video diffusion model in three stages, or resume an interrupted run.

    Stage 0 adapts the model to the clips. Stage 1 adds reciprocal prompted frame diffusion (RPFD), which also denoises
    the reversed clip, prompted with the prevention text. Stage 2 adds gaze supervision through causal token selection
    (CTS) and causal token grounding (CTG), which answers a question about the accident from the selected tokens.

    Example:

    ```
    vidsyn train dataset --out run --preset miniature --steps 100
    ```
    """
    if stage not in ("0", "1", "2", "all"):
        raise InputError(f"--stage must be 0, 1, 2 or all, got '{stage}'.")
    options: dict[str, Any] = {"preset": preset, "steps": steps, "overrides": parse_overrides(assignments)}
    options |= {"stage": None if stage == "all" else int(stage), "start_from": start_from, "device": device}
    options["overrides"] |= {"train.boxes": str(boxes)} if boxes else {}
    if dry_run:
        finish_command(vidsyn.estimate(dataset, out, **options))
    elif out is None:
        raise InputError("--out is required: pass the run directory to create or resume.")
    else:
        finish_command(f"The weights are in {vidsyn.train(dataset, out, cache=cache, **options)}")


def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the pipeline to this new or empty directory.")],
    assignments: SetOption = None,
) -> None:
    """Export a trained model as a pipeline directory that diffusers loads.

    Example:

    ```
    vidsyn export run --out pipeline
    ```
    """
    directory = vidsyn.export(run, out, overrides=parse_overrides(assignments))
    print(f"{directory} contains the pipeline; its README.md shows how to call it.")
