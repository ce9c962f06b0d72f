"""The `overlay` command, which draws the true gaze and models' predictions on clips."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from drivegaze.cli.options import WorkersOption, parse_size_option
from drivegaze.cli.report import DatasetArgument, KeyOption, SubjectOption
from drivegaze.utils.errors import InputError, format_count, format_truncated_list

if TYPE_CHECKING:
    from drivegaze.report import PredictionSource

_PREDICTIONS_PANEL, _APPEARANCE_PANEL = "Predictions", "Appearance"
_INTEGER_PATTERN = r"-?\d{1,15}"


def _create_model_option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text, rich_help_panel=_PREDICTIONS_PANEL)


_OUT = typer.Option(
    metavar="FILE_OR_DIR",
    help="Write an .mp4 or .gif file of one clip, a .png or .pdf figure of all clips, or a directory of .mp4 files.",
)
_FRAMES = typer.Option(
    metavar="START:STOP:STEP",
    help="Draw these frames, counted from 0: a range that excludes STOP, such as `30:90` or `30:90:20`, or a list such "
    "as `12,40,55`. Specify it once, or once for each clip. A video defaults to all frames. A figure defaults to four "
    "frames of one clip, or to the collision frame of each of several.",
    rich_help_panel="Selection",
)
_PREDICTION = _create_model_option(
    "NAME=DIR",
    "Draw this model's predictions, in any layout that `vidsyn-eval saliency` reads. Repeat the option for several "
    "models. NAME defaults to the name of the directory.",
)
_FIRST_NUMBER = _create_model_option(
    "NAME=N", "Treat this model's map file N as a clip's first frame. Without NAME=, it applies to all models."
)
_START = _create_model_option(
    "NAME=N", "Treat the first map of this model's video or array as frame N. Without NAME=, it applies to all models."
)
_STEP = _create_model_option(
    "NAME=N", "Advance N frames for each map of this model's video or array. Without NAME=, it applies to all models."
)
_LOG_DENSITY = _create_model_option("NAME", "Treat this model's maps as log densities or logits.")
_NO_LOG_DENSITY = _create_model_option("NAME", "Subtract the minimum from this model's maps, however negative it is.")
_BOXES = typer.Option(
    help="Draw these boxes of the dataset. Causal objects are green, and others are white and on the first panel only.",
    rich_help_panel=_APPEARANCE_PANEL,
)
_SCANPATH = typer.Option(
    metavar="SECONDS",
    help="Draw each subject's fixations of this many preceding seconds, as circles whose area grows with the duration.",
    rich_help_panel=_APPEARANCE_PANEL,
)
_LAYOUT = typer.Option(help="Arrange a figure's frames as its rows or its columns.", rich_help_panel=_APPEARANCE_PANEL)
_SIZE = typer.Option(
    metavar="WxH",
    help="Fit each panel into this size in pixels, at most 4096 per side, preserving the aspect ratio. The default is "
    "the size of the clip for an .mp4 file without predictions, 480x480 for a GIF, and 640x640 otherwise.",
    rich_help_panel=_APPEARANCE_PANEL,
)
_NO_VIDEO = typer.Option(
    "--no-video", help="Draw on a plain background, not the video.", rich_help_panel=_APPEARANCE_PANEL
)


def overlay(
    dataset: DatasetArgument,
    clip_ids: Annotated[
        list[str], typer.Argument(metavar="CLIP_ID...", help="The ids of the clips, or unambiguous suffixes of them.")
    ],
    out: Annotated[Path, _OUT],
    frames: Annotated[list[str] | None, _FRAMES] = None,
    subject: SubjectOption = None,
    key: KeyOption = None,
    prediction: Annotated[list[str] | None, _PREDICTION] = None,
    first_number: Annotated[list[str] | None, _FIRST_NUMBER] = None,
    start: Annotated[list[str] | None, _START] = None,
    step: Annotated[list[str] | None, _STEP] = None,
    log_density: Annotated[list[str] | None, _LOG_DENSITY] = None,
    no_log_density: Annotated[list[str] | None, _NO_LOG_DENSITY] = None,
    boxes: Annotated[Literal["all", "causal", "none"], _BOXES] = "all",
    scanpath: Annotated[float, _SCANPATH] = 0,
    layout: Annotated[Literal["rows", "columns"], _LAYOUT] = "rows",
    size: Annotated[str | None, _SIZE] = None,
    no_video: Annotated[bool, _NO_VIDEO] = False,
    workers: WorkersOption = None,
) -> None:
    """Draw the true gaze of clips, and models' predictions beside it, as videos, a GIF or a figure for a paper.

    Example:

    ```
    drivegaze overlay dataset scene_0003 --out scene_0003.mp4 --subject S001 --scanpath 1
    drivegaze overlay dataset scene_0003 --prediction Ours=ours --prediction Baseline=baseline --out figure.pdf
    ```
    """
    from drivegaze.report import write_overlay

    numbering = {"first_number": first_number or [], "start": start or [], "step": step or []}
    output_paths = write_overlay(
        dataset,
        clip_ids,
        out,
        predictions=_parse_predictions(prediction or [], numbering, log_density or [], no_log_density or []),
        frames=_parse_frames(frames, clip_ids) if frames else None,
        boxes=boxes,
        scanpath_s=scanpath,
        layout=layout,
        subjects=subject or None,
        key=key,
        size=parse_size_option(size, "--size") if size else None,
        with_video=not no_video,
        workers=workers,
    )
    print(*output_paths, sep="\n")


def _parse_frames(texts: list[str], clip_ids: list[str]) -> dict[str, slice | list[int]]:
    """Return the frames of each of `clip_ids` from the values of `--frames`."""
    if len(texts) > 1 and not len(texts) == len(clip_ids) == len(set(clip_ids)):
        raise InputError(
            f"--frames must be specified once, or once for each distinct clip, got {len(texts)} values for "
            f"{format_count(len(set(clip_ids)), 'clip')}. Separate the frames of one clip with commas."
        )
    selections: list[slice | list[int]] = []
    for text in texts:
        if re.fullmatch(r"\s*\d{1,9}\s*(,\s*\d{1,9}\s*)*", text):
            selections.append([int(part) for part in text.split(",")])
        elif re.fullmatch(r"\d{0,9}:\d{0,9}(:([1-9]\d{0,8})?)?", text):
            selections.append(slice(*(int(part) if part else None for part in text.split(":"))))
        else:
            raise InputError(f"--frames must be like 30:90, 30:90:20 or 12,40,55, got '{text}'.")
    return dict(zip(clip_ids, selections * (len(clip_ids) // len(texts)), strict=True))


def _parse_predictions(
    pairs: list[str], numbering: dict[str, list[str]], log_density_names: list[str], density_names: list[str]
) -> "dict[str, PredictionSource]":
    """Return each model's source from the values of `--prediction` and of the format options."""
    from drivegaze.report import PredictionSource

    fields_by_name: dict[str, dict[str, Any]] = {}
    for pair in pairs:
        name, path = _split_prediction(pair)
        if name in fields_by_name:
            raise InputError(f"--prediction has the name '{name}' twice. Name each model, as in NAME=DIR.")
        fields_by_name[name] = {"path": path}

    def set_field(option: str, name: str | None, field: str, value: object) -> None:
        if not fields_by_name or (name is not None and name not in fields_by_name):
            models = format_truncated_list(fields_by_name) or "none"
            raise InputError(f"{option} must apply to a model of --prediction ({models}), got '{name or value}'.")
        for model in fields_by_name if name is None else [name]:
            fields_by_name[model][field] = value

    for field, values in numbering.items():
        option = f"--{field.replace('_', '-')}"
        for value in sorted(values, key=lambda text: "=" in text):  # a model's own value overrides the shared one
            if not (match := re.fullmatch(rf"(?:(.+)=)?({_INTEGER_PATTERN})", value)):
                raise InputError(f"{option} must be an integer N or NAME=N, got '{value}'.")
            set_field(option, match[1], field, int(match[2]))
    for name in log_density_names:
        set_field("--log-density", name, "log_density", True)
    for name in density_names:
        if name in log_density_names:
            raise InputError(f"--log-density and --no-log-density both name '{name}'. Specify one of them.")
        set_field("--no-log-density", name, "log_density", False)
    return {name: PredictionSource(**fields) for name, fields in fields_by_name.items()}


def _split_prediction(pair: str) -> tuple[str, Path]:
    """Split NAME=DIR where DIR exists, because both names and directories may contain "=", as in `lr=0.1`."""
    candidates = [(pair[: match.start()], pair[match.start() + 1 :]) for match in re.finditer("=(?=.)", pair)]
    candidates.append((Path(pair).resolve().name, pair))
    # A shell does not expand the tilde after NAME=.
    paths = [(name, Path(text).expanduser() if text.startswith("~/") else Path(text)) for name, text in candidates]
    return next(((name, path) for name, path in paths if path.is_dir()), paths[0])


COMMANDS: list[Callable[..., None]] = [overlay]
