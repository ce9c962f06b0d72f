"""The keyword options of generation, and their conversion to settings."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from drivegaze.utils.arguments import check_type
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike
from vidsyn.model_source import ModelSource
from vidsyn.settings import SAMPLING_PRESETS, Settings
lazy from vidsyn.backbones.lora import check_lora_file
lazy from vidsyn.causal.weights import find_selector_weights

_SETTING_OPTIONS = ("steps", "guidance", "strength", "editor", "negative_prompt", "flow_shift", "offload")
_STEP_CACHE_BACKBONES = ("wan", "cogvideox")
"""First Block Cache needs consecutive blocks. VACE adds its control between them, and Latte reshapes there."""
_MAX_SECONDS = 300
_INTEGER_RANGES = {"limit": (1, 2**62), "batch_size": (1, 2**62), "seed": (0, 2**62), "samples": (1, 10_000)}


class SamplingOptions(TypedDict, total=False):
    """Each option defaults to the model's `sampling` setting of the same name."""

    preset: str | None
    """A key of `SAMPLING_PRESETS`. The other options take precedence over it."""
    steps: int | None
    guidance: float | None
    strength: float | None
    editor: str | None
    negative_prompt: str | None
    flow_shift: float | None
    overrides: Mapping[str, Any]
    """Other settings by dotted name, as in {"video.width": 320}."""


class LoadOptions(SamplingOptions, total=False):
    """The keyword options of `vidsyn.load`."""

    device: Any
    """A name such as "cuda:1", or a `torch.device`. Default: "auto"."""
    offload: bool | Literal["auto"] | None
    """Whether the device holds one model at a time. Default: only if the memory estimate requires it."""
    lora: PathLike | None
    """A safetensors file to merge into the denoiser."""
    lora_scale: float | None
    """The scale factor of the weights in `lora`. Default: 1."""


class Options(LoadOptions, total=False):
    """The keyword options of `vidsyn.edit`, `vidsyn.n2a` and `vidsyn.t2v`."""

    limit: int | None
    """The maximum number of videos."""
    seconds: float | None
    """The duration of each video, up to 300 s, which chains windows. Default, and minimum: one window."""
    samples: int
    """The number of videos for each request, each with its own seed. Default: 1."""
    seed: int
    """The video of index n uses `seed + n`. Default: 0."""
    batch_size: int | None
    """The number of videos per batch and process. Default: up to 4 on CUDA, as memory allows, and otherwise 1."""
    preview: bool
    """Whether to also write each source and its result side by side."""
    lossless: bool
    """Whether to also write each video as PNG files."""


class LoraFile(NamedTuple):
    path: Path
    scale: float


def check_options(options: Mapping[str, Any], options_class: Any) -> None:
    """Raise for a key that is not in the TypedDict `options_class`, a wrong type, or an integer out of range."""
    if unknown_names := set(options) - options_class.__optional_keys__:
        raise TypeError(f"Unexpected keyword argument {format_truncated_list(sorted(unknown_names))}.")
    for name, value in options.items():
        check_type(name, value, options_class.__annotations__[name])
    for name, (minimum, maximum) in _INTEGER_RANGES.items():
        if (value := options.get(name)) is not None and not minimum <= value <= maximum:
            raise InputError(f"--{name.replace('_', '-')} must be from {minimum} to {maximum:,}, got {value}.")
    if (seconds := options.get("seconds")) is not None and not 0 < seconds <= _MAX_SECONDS:
        raise InputError(f"--seconds must be above 0 and at most {_MAX_SECONDS}, got {seconds}.")


def get_lora_file(options: LoadOptions) -> LoraFile | None:
    """Return the validated LoRA file and scale of `options`, or None if there is none."""
    path, scale = options.get("lora"), options.get("lora_scale")
    if scale is not None and (path is None or not math.isfinite(scale)):
        raise InputError(f"--lora-scale must be a finite number and needs --lora, got {scale}.")
    if path is None:
        return None
    check_lora_file(Path(path))
    return LoraFile(Path(path), 1.0 if scale is None else scale)


def get_default_settings(source: ModelSource, options: SamplingOptions) -> Settings:
    """Return the model's settings. Without CTS, a model that is not mask-conditioned finds regions by DiffEdit."""
    settings = source.settings
    if settings.sampling.region != "tokens" or settings.model.is_mask_conditioned:
        return settings
    has_selector = find_selector_weights(settings.apply_overrides(options.get("overrides", {})), source.run_weights)
    return settings if has_selector else settings.apply_overrides({"sampling.region": "prompts"})


def apply_options(settings: Settings, options: SamplingOptions, has_region: bool = False) -> Settings:
    """Apply the sampling preset, then the overrides, then the individual options. A region selects the local editor."""
    if (preset := options.get("preset")) not in (None, *SAMPLING_PRESETS):
        raise InputError(f"--preset must be {' or '.join(SAMPLING_PRESETS)}, got '{preset}'.")
    provided = {name: value for name in _SETTING_OPTIONS if (value := options.get(name)) is not None}
    if has_region and provided.setdefault("editor", "local") != "local":
        raise InputError(f"--editor {provided['editor']} regenerates the entire frame. A region needs --editor local.")
    settings = settings.apply_overrides({"sampling": SAMPLING_PRESETS[preset] if preset else {}})
    settings = settings.apply_overrides(options.get("overrides", {}), "--set")
    for name, value in provided.items():
        settings = settings.apply_overrides({f"sampling.{name}": value}, f"--{name.replace('_', '-')}")
    _check_applicability(settings, provided)
    return settings


def _check_applicability(settings: Settings, provided: Mapping[str, Any]) -> None:
    """Reject an option that would be ignored."""
    sampling, backbone = settings.sampling, settings.model.backbone
    if sampling.flow_shift and not backbone.startswith("wan"):
        raise InputError(f"--flow-shift applies to flow matching, which model.backbone '{backbone}' does not use.")
    if sampling.step_cache and (backbone not in _STEP_CACHE_BACKBONES or is_inverting(settings)):
        raise InputError(
            f"sampling.step_cache ({sampling.step_cache}) needs model.backbone {' or '.join(_STEP_CACHE_BACKBONES)} "
            f"and an editor without inversion, got '{backbone}' and '{sampling.editor}'."
        )
    if sampling.context_frames >= settings.video.frames:
        raise InputError(
            f"sampling.context_frames ({sampling.context_frames}) must be below video.frames ({settings.video.frames})."
        )
    if "strength" in provided and is_inpainting(settings):
        raise InputError(
            f"--strength does not apply: model.backbone '{backbone}' generates a region from pure noise. "
            "To noise the entire frame instead, pass --editor noise."
        )
    if provided.get("negative_prompt") and (sampling.guidance == 1 or is_inverting(settings)):
        raise InputError("--negative-prompt has no effect at --guidance 1, or with inversion.")


def is_inpainting(settings: Settings) -> bool:
    """Whether an edit passes the source and a mask to the denoiser."""
    return settings.model.is_mask_conditioned and settings.sampling.editor == "local"


def is_inverting(settings: Settings) -> bool:
    """Whether an edit starts from the DDIM inversion of its source."""
    sampling = settings.sampling
    editor = sampling.region_editor if sampling.editor == "local" else sampling.editor
    return editor == "invert" and not is_inpainting(settings)
