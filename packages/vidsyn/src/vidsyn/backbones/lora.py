"""Merging a LoRA file from another trainer into a backbone, with the key conversions of diffusers."""

from pathlib import Path
from typing import Any

import diffusers.loaders
from safetensors import SafetensorError, safe_open

from drivegaze.utils.errors import InputError, format_truncated_list
from vidsyn.backbones.base import Backbone
from vidsyn_eval.models.model_loading import suppress_library_logs


def check_lora_file(path: Path) -> None:
    """Raise an InputError unless `path` is a safetensors file. Other formats would have to be unpickled."""
    try:
        with safe_open(path, "np") as file:
            is_valid = bool(file.keys()) and path.suffix == ".safetensors"
    except SafetensorError, OSError:
        is_valid = False
    if not is_valid:
        raise InputError(f"--lora {path} is not an existing, intact .safetensors file.")


def merge_lora_file(backbone: Backbone, path: Path, scale: float) -> None:
    """Add the LoRA in `path`, multiplied by `scale`, to `backbone`, whose trained LoRA must already be merged."""
    backbone_name, denoiser = backbone.settings.model.backbone, backbone.denoiser
    if backbone.lora_loader_name is None:
        raise InputError(f"--lora is not supported for model.backbone '{backbone_name}': diffusers has no loader.")
    check_lora_file(path)
    try:
        with suppress_library_logs():
            weights, options = _read_lora(backbone, path)
            _check_targets(backbone, weights)
            _inject_lora(denoiser, weights, backbone.denoiser_name, options)
        backbone.merge_lora(scale)
    except (ValueError, KeyError, IndexError, RuntimeError, NotImplementedError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"--lora {path} does not fit model.backbone '{backbone_name}': {reason}") from None


def _read_lora(backbone: Backbone, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the weights under diffusers' names, and the keyword arguments that carry their alpha values."""
    loader = getattr(diffusers.loaders, str(backbone.lora_loader_name))
    weights, *network_alphas, metadata = loader.lora_state_dict(
        str(path.parent), weight_name=path.name, use_safetensors=True, return_lora_metadata=True
    )
    return weights, {"network_alphas": network_alphas[0] if network_alphas else None, "metadata": metadata}


def _check_targets(backbone: Backbone, weights: dict[str, Any]) -> None:
    """Raise a ValueError for a weight without a layer, which diffusers would ignore after a warning."""
    prefix = f"{backbone.denoiser_name}."
    layer_names = {prefix + name for name, _ in backbone.denoiser.named_modules()}
    converted = diffusers.utils.convert_unet_state_dict_to_peft(weights)
    if not converted:
        raise ValueError("it has no LoRA weights.")
    if unmatched := [name for name in converted if name.partition(".lora_")[0] not in layer_names]:
        raise ValueError(f"the denoiser has no layer for {format_truncated_list(unmatched, 3)}.")


def _inject_lora(denoiser: Any, weights: dict[str, Any], prefix: str, options: dict[str, Any]) -> None:
    mixin, original_class = diffusers.loaders.PeftAdapterMixin, type(denoiser)
    if not isinstance(denoiser, mixin):  # UNet3DConditionModel has the layers, but not the loading method.
        denoiser.__class__ = type(original_class.__name__, (original_class, mixin), {})
    try:
        denoiser.load_lora_adapter(weights, prefix=prefix, adapter_name="external", **options)
    finally:
        denoiser.__class__ = original_class
        vars(denoiser).pop("_hf_peft_config_loaded", None)
