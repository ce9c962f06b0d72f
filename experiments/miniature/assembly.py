"""Assembling the miniature's directory from its trained parts."""

import json
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL, UNet3DConditionModel

from denoiser import create_scheduler
from vidsyn.pretrained import MODEL_INDEX
from vidsyn.quantization import QUANTIZED_WEIGHTS, write_quantized

_UNET_LEVELS_PER_RMS, _VAE_LEVELS_PER_RMS = 24, 48


def write_pipeline(unet: Any, vae: Any, directory: Path) -> None:
    """Write a quantized pipeline whose text encoder is the `clip` of the preset."""
    for name, model, levels_per_rms in (("unet", unet, _UNET_LEVELS_PER_RMS), ("vae", vae, _VAE_LEVELS_PER_RMS)):
        (directory / name).mkdir(parents=True, exist_ok=True)
        config = {key: value for key, value in json.loads(model.to_json_string()).items() if key != "_name_or_path"}
        (directory / name / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        write_quantized(directory / name / QUANTIZED_WEIGHTS, model.state_dict(), levels_per_rms)
    create_scheduler().save_pretrained(directory / "scheduler")
    index = {"_class_name": "DiffusionPipeline", "text_encoder": [None, None]}
    (directory / MODEL_INDEX).write_text(json.dumps(index, indent=2) + "\n")


def write_base_model(work_directory: Path) -> None:
    """Write the last trained denoiser with the VAE. The grounding experiment trains its CTS."""
    stage = "refine" if (work_directory / "refine").exists() else "video"
    unet = UNet3DConditionModel.from_pretrained(work_directory / stage)
    write_pipeline(unet, AutoencoderKL.from_pretrained(work_directory / "vae"), work_directory / "base")
