"""Resolving the model that a user names: a run, a preset, a hub id or a diffusers directory."""

import json
import logging
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from drivegaze.utils.digest_cache import get_cached_sha256
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, compute_digest
from vidsyn.runs import Run, open_run
from vidsyn.settings import Settings, list_presets, load_preset
lazy from vidsyn import checkpoints, pretrained
lazy from vidsyn.backbones import Backbone, load_backbone

logger = logging.getLogger(__name__)

EXPORT_METADATA = "vidsyn.json"
_UNTRAINED_PRESETS = ("paper", "grounded", "tune-a-video", "small")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class _Architecture(NamedTuple):
    preset: str
    backbone: str


_PIPELINES = {
    "TextToVideoSDPipeline": _Architecture("modelscope", "unet3d"),
    "AnimateDiffPipeline": _Architecture("tune-a-video", "unet-motion"),
    "LattePipeline": _Architecture("latte", "latte"),
    "CogVideoXPipeline": _Architecture("cogvideox", "cogvideox"),
    "WanPipeline": _Architecture("wan", "wan"),
    "WanVACEPipeline": _Architecture("wan-vace", "wan-vace"),
}
_PRETRAINING_FPS = {"unet3d": 8, "unet-motion": 8, "latte": 8, "cogvideox": 8, "wan": 16, "wan-vace": 16}
"""The frame rate at which each backbone's published checkpoints play. A run uses the rate that it was trained at."""


@dataclass(frozen=True)
class ModelSource:
    """The settings and the weights location of a model that is not yet loaded."""

    settings: Settings
    run_weights: Path | None = None
    """The weights file of a run, or None for a pretrained model that is used as it is."""
    training_digests: Collection[str] = ()
    """The content digests of the clips that `vidsyn` trained the model on."""


def open_model(model: PathLike) -> ModelSource:
    """Resolve `model` without loading weights. An existing run or pipeline takes precedence over a preset's name."""
    path, name = Path(model).expanduser(), Path(model).as_posix()
    if (path / "model_index.json").is_file():
        return _open_pipeline(str(path.resolve()))
    if path.suffix == ".toml":
        settings = load_preset(path).resolve_paths()
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        keeps_fps = "fps" in values.get("video", {}) or values.get("base", "paper") in _UNTRAINED_PRESETS
        return ModelSource(settings if keeps_fps else _set_pretraining_fps(settings))
    if name in list_presets() and not Run(path).exists():
        settings = load_preset(name)
        return ModelSource(settings if name in _UNTRAINED_PRESETS else _set_pretraining_fps(settings))
    if path.exists():
        record, run_weights = open_run(path)
        return ModelSource(record.settings, run_weights, record.clips)
    if _HUB_ID.fullmatch(name) and path.suffix != ".safetensors":
        return _open_pipeline(name)
    raise InputError(
        f"The model '{model}' does not exist. Expected a run, a diffusers directory, a hub id or a preset: "
        f"{', '.join(list_presets())}."
    )


def _open_pipeline(name: str) -> ModelSource:
    if not (index := pretrained.read_model_index(name)):
        raise InputError(
            f"The model '{name}' is neither a local path nor a reachable hub repository with a model_index.json. "
            "Check the name and the network, or use the preset miniature, which is built in."
        )
    metadata_path = pretrained.find_file(name, EXPORT_METADATA)
    metadata = read_export_metadata(metadata_path) if metadata_path else {}
    if "settings" in metadata:
        settings = (
            load_preset("paper").apply_overrides(metadata["settings"]).apply_overrides({"model.pretrained": name})
        )
        return ModelSource(settings, None, metadata.get("training_digests", ()))
    if (architecture := _PIPELINES.get(index.get("_class_name", ""))) is None:
        raise InputError(
            f"{name} is a {index.get('_class_name')}, which vidsyn cannot run. It runs {', '.join(_PIPELINES)}. "
            "To add temporal layers to an image model, train it with --set model.pretrained=NAME."
        )
    backbone = "tune-a-video" if "SparseCausalUNet" in index.get("unet", ()) else architecture.backbone
    settings = load_preset(architecture.preset).apply_overrides({"model.backbone": backbone, "model.pretrained": name})
    return ModelSource(
        settings.apply_overrides(_read_model_card(name)) if metadata_path else _set_pretraining_fps(settings)
    )


def read_export_metadata(path: Path) -> dict[str, Any]:
    """Read the `vidsyn.json` of an exported pipeline."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def _read_model_card(name: str) -> dict[str, Any]:
    """Return the settings in the example call of an export's README, for exports whose metadata has no settings."""
    card = path.read_text(encoding="utf-8") if (path := pretrained.find_file(name, "README.md")) else ""
    patterns = {"video.frames": "(?:num_frames|video_length)", "video.height": "height", "video.width": "width"}
    patterns |= {"sampling.steps": "num_inference_steps", "sampling.guidance": "guidance_scale"}
    matches = {setting: re.search(rf"\b{pattern}=([\d.]+),", card) for setting, pattern in patterns.items()}
    return {setting: match[1] for setting, match in matches.items() if match}


def _set_pretraining_fps(settings: Settings) -> Settings:
    return settings.apply_overrides({"video.fps": _PRETRAINING_FPS.get(settings.model.backbone, settings.video.fps)})


def compute_model_digest(settings: Settings, run_weights: Path | None) -> str:
    """Return the identifier of the weights in a manifest: a SHA-256, or a hub id with its revision."""
    if run_weights:
        return get_cached_sha256(run_weights)
    name = settings.model.pretrained
    if not name:
        raise _create_untrained_error(settings)
    if (directory := Path(pretrained.resolve_location(name))).is_dir():
        patterns: tuple[str, ...] = (
            "unet/*.safetensors*",
            "transformer/*.safetensors",
            "vae/*.safetensors*",
            "*.safetensors",
        )
        patterns += ("scheduler/*.json",)
        return compute_digest(
            *(get_cached_sha256(path) for pattern in patterns for path in sorted(directory.glob(pattern)))
        )
    index_path = pretrained.find_file(name, pretrained.MODEL_INDEX)
    return f"{name}@{index_path.parent.name}" if index_path else name


def load_merged_backbone(settings: Settings, run_weights: Path | None) -> Backbone:
    """Load the backbone with a run's weights, if any, and merge the LoRA weights into the denoiser."""
    backbone = load_backbone(settings, with_lora=run_weights is not None)
    if run_weights:
        trainable_weights = checkpoints.add_key_prefix("denoiser", backbone.get_trainable_parameters())
        checkpoints.load(run_weights, backbone.compute_frozen_digest(), trainable_weights)
        backbone.merge_lora()
    elif backbone.new_weights:
        raise _create_untrained_error(settings)
    return backbone


def _create_untrained_error(settings: Settings) -> InputError:
    return InputError(
        f"model.pretrained '{settings.model.pretrained}' has no trained temporal layers, so it cannot generate video. "
        "Run `vidsyn train` first, or use a preset that needs no training: wan-vace or miniature."
    )


def log_miniature_notice(settings: Settings) -> None:
    """Log a notice if the model is the built-in preset `miniature` or is derived from it."""
    if settings.model.backbone == "masked-unet3d":
        logger.info("The miniature was trained only on synthetic scenes. For real footage, use the preset wan-vace.")
