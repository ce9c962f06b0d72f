"""The options that several commands share, and the decorator that collects options into `Settings`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from drivegaze.utils.errors import InputError
from drivegaze.utils.sizes import parse_size
from vidsyn_eval.settings import Settings

Command = Callable[..., None]

_SPLIT_HELP = "Use `all` for every clip; `auto` selects `test`, or every clip of a dataset without splits."
_REAL_HELP = (
    "Compute the distances to these real clips: a dataset, or a directory of videos or frame directories. The default "
    "is the `real/` directory that `vidsyn --protocol` writes."
)
_PROMPTS_HELP = (
    "Read prompts from this table. Its columns are `video` and `prompt`, and optionally `entity`, `clip_id`, "
    "`start_frame`, `fps`, `source`, `source_prompt`, `mask` and `group`. By default the manifest is used."
)
_BOXES_HELP = "Judge the entity in this table's boxes. Its columns are `clip_id`, `frame`, `x0`, `y0`, `x1` and `y1`."

GAZE_OPTION = Option(help="Read the gaze for Afd from this dataset, or from a directory that contains `<video>/maps/`.")
JsonOption = Annotated[bool, Option("--json", help="Print JSON with each score's full protocol instead of a table.")]
SplitOption = Annotated[str, Option(help=f"Score this split of the dataset. {_SPLIT_HELP}")]
RealOption = Annotated[Path | None, Option(help=_REAL_HELP)]
PromptsOption = Annotated[Path | None, Option(metavar="FILE", help=_PROMPTS_HELP)]
BoxesOption = Annotated[Path | None, Option(metavar="FILE", help=_BOXES_HELP)]

_SETTINGS_PANELS = {
    "Distances": {
        "real_split": f"Use this split of the `--real` dataset. {_SPLIT_HELP}",
        "compress_real": "Encode the real windows with vidsyn's H.264 settings. By default this is done if vidsyn "
        "generated all videos at one size, unless all are local edits.",
        "features": "Use `i3d` features for FVD and KVD, or `dinov2` features for `fd_dinov2` and `kd_dinov2`, which "
        "have different scales.",
        "feature_weights": "Load this local `i3d_torchscript.pt`, or this DINOv2 model's id or directory. By default "
        "the standard weights are downloaded.",
    },
    "CLIP": {
        "clip_model": "Load this CLIP model: open_clip's `ARCHITECTURE:TAG` or `ARCHITECTURE:FILE.safetensors`, or a "
        "transformers model's id or directory.",
    },
    "Background": {
        "region": "Exclude this region from the background: `entity` (the replaced entity's detected boxes), `mask` "
        "(the prompts table's masks), `own` (the editor's masks) or `frame` (nothing). The default is `mask` if the "
        "table has masks, and otherwise `entity`.",
    },
    "Entity judge": {
        "judge_region": "Classify this region: `boxes` (from `--boxes`), `mask` (the prompts table's masks), `own` "
        "(the editor's masks), `entity` (the replaced entity's detected box) or `frame`. The default is the first of "
        "these that the inputs provide, but never `frame`.",
        "judge_model": "Classify with this SigLIP or CLIP model: a transformers model's id or directory, or "
        "open_clip's `ARCHITECTURE:TAG` or `ARCHITECTURE:FILE.safetensors`.",
    },
    "Detector": {
        "detector": "Detect road users with `grounding-dino`, `detr`, `synthetic` (only for the scenes of "
        "`drivegaze demo`), or a transformers model's id or directory.",
        "detector_size": "Resize the detector's input to this short side, in pixels. The default is the model's own "
        "size, limited to four times the video's.",
    },
    "Sampling": {
        "frames": "Score this many frames of each video. By default, all frames are scored if the videos have one "
        "length of at most 128 frames, and otherwise the first 16.",
        "fps": "Sample every video at this frame rate. The default is the lowest of their rates and 30.",
        "size": "Score at this width and height, in pixels. The default is each video's size or, for `compare`, the "
        "smallest size among the runs.",
    },
    "Device and cache": {
        "device": "Run the models on this device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.",
        "batch_size": "Process this many frames at once, or at most 8 on a CPU. The detector uses an eighth as many.",
        "cache": "Cache features in this directory. The default is `$VIDSYN_EVAL_CACHE`, or `~/.cache/vidsyn-eval`.",
        "no_cache": "Do not read or write cached features.",
    },
}
"""The help of each option that sets a field of `Settings`, by help panel."""
_CONVERTED_OPTIONS = {"size": (str | None, None), "cache": (Path | None, None), "no_cache": (bool, False)}
"""The type and default of the options that differ from their field in `Settings`."""
METRIC_PANELS = ("Distances", "CLIP", "Background", "Entity judge", "Detector")


def add_settings_options(*panels: str) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `settings` parameter with the options that define it.

    The command gets the options in `panels`, which are among `METRIC_PANELS`, and those for sampling, device and cache.
    """
    panels = (*panels, "Sampling", "Device and cache")
    options = [_create_parameter(name, panel) for panel in panels for name in _SETTINGS_PANELS[panel]]

    def wrap_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            settings = _create_settings(**{option.name: arguments.pop(option.name) for option in options})
            command(settings=settings, **arguments)

        parameters = [value for name, value in inspect.signature(command).parameters.items() if name != "settings"]
        run_command.__signature__ = inspect.Signature(parameters + options)  # type: ignore[attr-defined]
        return run_command

    return wrap_command


def _create_parameter(name: str, panel: str) -> inspect.Parameter:
    """Return the keyword parameter from which Typer creates the option `name`."""
    value_type, default = _CONVERTED_OPTIONS.get(name) or (Settings.__annotations__[name], getattr(Settings, name))
    flags = ["--no-cache"] if name == "no_cache" else []  # otherwise Typer would add --no-no-cache
    metavar = "WxH" if name == "size" else None
    option = Option(*flags, help=_SETTINGS_PANELS[panel][name], metavar=metavar, rich_help_panel=panel)
    annotation: Any = Annotated[value_type, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _create_settings(size: str | None, cache: Path | None, no_cache: bool, **other_fields: Any) -> Settings:
    if cache and no_cache:
        raise InputError("Specify --cache or --no-cache, not both.")
    return Settings(size=parse_size_option(size), cache=cache or not no_cache, **other_fields)


def parse_size_option(text: str | None) -> tuple[int, int] | None:
    """Return the value of `--size` as (height, width), or None if it was not specified."""
    return parse_size(text, "--size") if text else None
