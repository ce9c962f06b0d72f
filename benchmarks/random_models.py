"""Models at their published sizes with random weights, for timing on a machine that cannot download weights."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import open_clip
import torch
import transformers
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from safetensors.torch import save_file

from vidsyn.encoders.conversion import convert_to_transformers_tokenizer


def write_random_models(configs: str, clip_model: str, directory: Path) -> dict[str, str]:
    """Write Stable Diffusion and CLIP, and return the settings that select them.

    `configs` is a hub id or a directory, of which only the configuration files are read.
    """
    pipeline, clip = directory / "pipeline", directory / "clip"
    for name, model_class in (("unet", UNet2DConditionModel), ("vae", AutoencoderKL), ("scheduler", DDIMScheduler)):
        model_class.from_config(model_class.load_config(configs, subfolder=name)).save_pretrained(pipeline / name)
    config = transformers.CLIPTextConfig.from_pretrained(configs, subfolder="text_encoder")
    transformers.CLIPTextModel(config).save_pretrained(pipeline / "text_encoder")
    convert_to_transformers_tokenizer(open_clip.get_tokenizer(clip_model)).save_pretrained(pipeline / "tokenizer")
    clip.mkdir()
    (clip / "open_clip_config.json").write_text(json.dumps({"model_cfg": open_clip.get_model_config(clip_model)}))
    save_file(open_clip.create_model(clip_model).state_dict(), clip / "open_clip_model.safetensors")
    return {"model.pretrained": str(pipeline), "clip.model": f"local-dir:{clip}", "clip.pretrained": ""}


def write_random_grounding_dino(directory: Path, texts: Iterable[str]) -> str:
    """Write a model of the size of GroundingDINO-tiny, with a tokenizer for the words in `texts`."""
    # The model looks for BERT's ids of [CLS], [SEP] and the period.
    tokens = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    tokens |= dict(enumerate(sorted(set(re.findall(r"\w+|-", " ".join(texts)))), 200))
    tokenizer = transformers.BertTokenizer(
        vocab={tokens.get(index, f"[unused{index}]"): index for index in range(1030)}
    )
    torch.manual_seed(0)
    model = transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig())
    model.save_pretrained(directory)
    transformers.GroundingDinoProcessor(transformers.GroundingDinoImageProcessor(), tokenizer).save_pretrained(
        directory
    )
    return str(directory)
