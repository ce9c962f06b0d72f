"""Loading the components of a diffusers pipeline from a hub id or a directory.

Within `torch.device("meta")`, only configurations are read, which provides all shapes without downloading weights.
"""

import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
lazy from diffusers import DiffusionPipeline
lazy from transformers import AutoTokenizer, PreTrainedConfig

from drivegaze.utils.errors import InputError
from vidsyn.quantization import QUANTIZED_WEIGHTS, read_quantized
from vidsyn_eval.models.model_loading import SkipInitialization, load_pretrained, translate_load_errors

PRETRAINED_PATH_HINT = "--set model.pretrained=PATH"
_ALTERNATIVE = "the built-in model of synthetic scenes: --preset miniature, or miniature as the MODEL"
MODEL_INDEX = "model_index.json"
CAUSAL_WEIGHTS = "causal.safetensors"
"""The weights of causal token selection and grounding, which an exported pipeline stores beside its index."""
MINIATURE = "builtin:miniature-1"
"""Stored runs refer to the built-in weights by this name, so retrained weights need a new name and directory."""


def resolve_location(name: str) -> str:
    """Return the directory of a built-in model, or `name` itself for a hub id or a path."""
    return str(Path(__file__).with_name("miniature-1")) if name == MINIATURE else name


def find_file(name: str, filename: str) -> Path | None:
    """Return the local path of a top-level file of the pipeline `name`, or None if the pipeline has no such file."""
    if (directory := Path(resolve_location(name))).is_dir():
        return directory / filename if (directory / filename).is_file() else None
    with translate_load_errors(name, PRETRAINED_PATH_HINT, _ALTERNATIVE), suppress(EntryNotFoundError):
        return Path(hf_hub_download(name, filename))
    return None


def list_component_files(name: str, subfolder: str, config_name: str = "config.json") -> list[Path]:
    """Return the local files of the loaded component in `subfolder` of the pipeline `name`, without any download."""
    if not name:
        return []
    if not (directory := Path(resolve_location(name), subfolder)).is_dir():
        if not isinstance(config_path := try_to_load_from_cache(name, Path(subfolder, config_name).as_posix()), str):
            return []
        directory = Path(config_path).parent
    return sorted(path for path in directory.iterdir() if path.is_file())


def read_model_index(name: str) -> dict[str, Any]:
    """Return the pipeline's `model_index.json`, or an empty dictionary if it has none."""
    with translate_load_errors(f"{name}/{MODEL_INDEX}", PRETRAINED_PATH_HINT):
        return dict(json.loads(path.read_bytes())) if (path := find_file(name, MODEL_INDEX)) else {}


def is_meta_device_default() -> bool:
    """Return whether the default device is the meta device, on which models have shapes but no weights."""
    return torch.get_default_device().type == "meta"


def load_component(
    model_class: Any,
    name: str,
    subfolder: str,
    dtype: torch.dtype = torch.float32,
    hint: str = PRETRAINED_PATH_HINT,
    **config_overrides: Any,
) -> Any:
    """Load a frozen `model_class` from `subfolder` of the pipeline `name`, with `config_overrides` applied.

    If loading fails, the error suggests the option in `hint`.
    """
    name = resolve_location(name)
    with translate_load_errors(f"{name}/{subfolder}".rstrip("/"), hint, _ALTERNATIVE):
        if not is_meta_device_default() and (quantized_path := Path(name, subfolder, QUANTIZED_WEIGHTS)).is_file():
            with torch.device("meta"), SkipInitialization():  # initializing meta tensors would import sympy
                model = model_class.from_config(model_class.load_config(name, subfolder=subfolder), **config_overrides)
            model.load_state_dict(read_quantized(quantized_path), assign=True)
            return model.eval().requires_grad_(False)
        if not is_meta_device_default():
            # Without `local_files_only`, diffusers queries the hub for a sharded checkpoint even in offline mode.
            return load_pretrained(
                model_class, name, subfolder, dtype, local_files_only=is_offline_mode(), **config_overrides
            )
        if hasattr(model_class, "load_config"):
            model = model_class.from_config(model_class.load_config(name, subfolder=subfolder), **config_overrides)
        else:
            model = model_class(model_class.config_class.from_pretrained(name, subfolder=subfolder)).to(dtype)
        return model.eval().requires_grad_(False)


def load_tokenizer(name: str) -> Any:
    """Load the tokenizer of the pipeline `name`."""
    with translate_load_errors(f"{name}/tokenizer", PRETRAINED_PATH_HINT):
        # Without `config`, transformers looks for tokenizer/config.json, which pipelines omit, and fails offline.
        tokenizer = AutoTokenizer.from_pretrained(name, subfolder="tokenizer", config=PreTrainedConfig())
        # If the vocabulary file is missing, transformers silently maps every word to the unknown token.
        if tokenizer.unk_token_id in tokenizer.encode("a", add_special_tokens=False):
            raise ValueError(
                "it has no vocabulary. Expected tokenizer.json, spiece.model, or vocab.json and merges.txt."
            )
        return tokenizer


def get_checkpoint_class(name: str, subfolder: str, *model_classes: Any) -> Any:
    """Return the member of `model_classes` that the checkpoint was saved from.

    Without this check, diffusers would load a checkpoint into any class that has the same parameter names.
    """
    name = resolve_location(name)
    with translate_load_errors(
        f"{name}/{subfolder}", f"{PRETRAINED_PATH_HINT}, or choose the --preset of its architecture", _ALTERNATIVE
    ):
        class_name = model_classes[0].load_config(name, subfolder=subfolder).get("_class_name")
        classes_by_name = {model_class.__name__: model_class for model_class in model_classes}
        # Pipelines take the class from their index, so a converted model's configuration may name another class.
        if class_name not in classes_by_name:
            with suppress(OSError, KeyError):
                _, class_name = DiffusionPipeline.load_config(name)[subfolder]
    if class_name not in classes_by_name:
        raise InputError(
            f"{name} contains a {class_name}, but model.backbone requires {' or '.join(classes_by_name)}. "
            "Choose the --preset of its architecture."
        )
    return classes_by_name[class_name]


def has_text_encoder(name: str) -> bool:
    """Return False only for a local pipeline whose index lists the text encoder as null."""
    index = Path(resolve_location(name), MODEL_INDEX)
    with translate_load_errors(str(index), PRETRAINED_PATH_HINT):
        return not index.is_file() or json.loads(index.read_bytes()).get("text_encoder") != [None, None]


def load_scheduler(scheduler_class: Any, name: str, **config_overrides: Any) -> Any:
    """Create a `scheduler_class` with the checkpoint's noise schedule.

    The configuration keys of other scheduler classes are dropped, because pipelines would read them.
    """
    with translate_load_errors(f"{name}/scheduler", PRETRAINED_PATH_HINT), torch.device("cpu"):
        config = scheduler_class.load_config(resolve_location(name), subfolder="scheduler") | config_overrides
        return scheduler_class(
            **{key: config[key] for key in inspect.signature(scheduler_class.__init__).parameters if key in config}
        )
