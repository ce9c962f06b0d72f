"""CLIP and SigLIP embeddings of frames and prompts, through open_clip or transformers."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
lazy import open_clip

from drivegaze.utils.digest_cache import get_cached_sha256
from drivegaze.utils.files import compute_digest
from vidsyn_eval.models import model_loading
from vidsyn_eval.models.checkpoints import Checkpoint, find_checkpoint
from vidsyn_eval.models.inference import FrameEncoder, enable_inference_mode, require_finite
from vidsyn_eval.models.preprocessing import SquarePreprocessor
from vidsyn_eval.settings import Settings

_PADDING = {"clip": "longest", "siglip": "max_length"}
"""The padding for each supported `model_type`. SigLIP pools the last position, so it requires a fixed length."""


class _LoadedModel(NamedTuple):
    encode_images: Callable[[torch.Tensor], torch.Tensor]
    encode_texts: Callable[[list[str]], torch.Tensor]
    preprocessor: SquarePreprocessor


class CLIPEncoder:
    """The image and text encoders of `settings.clip_model`, whose weights are loaded on first use.

    The model is open_clip's `ARCHITECTURE:TAG_OR_FILE`, or a transformers model's id or directory.
    """

    _settings_field, _alternative = "clip_model", ""
    _path_option = "--clip-model ARCHITECTURE:FILE.safetensors, or --clip-model DIRECTORY for a transformers model"

    def __init__(self, settings: Settings) -> None:
        self._name, self._batch_size = getattr(settings, self._settings_field), settings.batch_size
        self.device = model_loading.resolve_device(settings.device)
        self._is_open_clip = ":" in self._name and not Path(self._name).is_dir()
        with model_loading.translate_load_errors(self._name, self._path_option, self._alternative):
            self._checkpoint = (_find_open_clip_checkpoint if self._is_open_clip else find_checkpoint)(self._name)
        self.protocol = {"model": self._name, "weights": self._checkpoint.weights}

    @cached_property
    def _model(self) -> _LoadedModel:
        load_model = _load_open_clip_model if self._is_open_clip else _load_transformers_model
        with model_loading.translate_load_errors(self._name, self._path_option, self._alternative):
            return load_model(self._checkpoint.location, self.device)

    def describe_resize(self) -> str:
        """Return the protocol's description of how frames are resized. This loads the model."""
        return str(self._model.preprocessor)

    def encode_frames(self, videos: list[np.ndarray]) -> np.ndarray:
        """Return embeddings (videos, frames, hidden_size) of equally long uint8 (frames, height, width, 3) videos."""
        model = self._model
        return FrameEncoder(self._name, model.encode_images, model.preprocessor, self.device, self._batch_size)(videos)

    def encode_texts(self, prompts: list[str]) -> np.ndarray:
        """Return embeddings (prompts, hidden_size). Truncating a long prompt retains the end token that CLIP pools."""
        model = self._model
        with enable_inference_mode(self.device):
            return require_finite(model.encode_texts(prompts), self._name).cpu().numpy()


def _find_open_clip_checkpoint(name: str) -> Checkpoint:
    architecture, weights = name.split(":", 1)
    if not weights or architecture not in open_clip.list_models():
        raise ValueError(
            f"open_clip has no architecture '{architecture}'." if weights else "no weights follow the ':'."
        )
    config = model_loading.get_open_clip_config(architecture, weights)
    weights_digest = get_cached_sha256(model_loading.find_open_clip_weights(architecture, weights))
    preprocessing = [config.get(key) for key in ("mean", "std", "resize_mode", "quick_gelu")]
    return Checkpoint(name, compute_digest(weights_digest, open_clip.get_model_config(architecture), preprocessing))


def _load_open_clip_model(name: str, device: torch.device) -> _LoadedModel:
    architecture, weights = name.split(":", 1)
    model = model_loading.load_open_clip(architecture, weights).to(device)
    tokenizer, preprocessing = open_clip.get_tokenizer(architecture), open_clip.get_model_preprocess_cfg(model)
    return _LoadedModel(
        model.encode_image,
        lambda prompts: model.encode_text(tokenizer(prompts).to(device)),
        SquarePreprocessor(int(np.min(preprocessing["size"])), preprocessing["mean"], preprocessing["std"]),
    )


def _load_transformers_model(name: str, device: torch.device) -> _LoadedModel:
    model = model_loading.load_pretrained(transformers.AutoModel, name).to(device)
    if (model_type := model.config.model_type) not in _PADDING:
        raise ValueError(f"its model_type is {model_type}, expected {' or '.join(_PADDING)}.")
    processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    tokenizer, image_processor, text_config = processor.tokenizer, processor.image_processor, model.config.text_config
    if len(tokenizer) != text_config.vocab_size:
        raise ValueError(f"its tokenizer has {len(tokenizer):,} tokens, expected {text_config.vocab_size:,}.")

    def encode_texts(prompts: list[str]) -> torch.Tensor:
        # CLIP's tokenizer converts to lower case itself. SigLIP 2's does not, but the model was trained on lower case.
        texts = list(map(str.lower, prompts))
        padding, length = _PADDING[model_type], text_config.max_position_embeddings
        tokens = tokenizer(texts, padding=padding, truncation=True, max_length=length, return_tensors="pt")
        return model.get_text_features(**tokens.to(device)).pooler_output

    side_px = model.config.vision_config.image_size
    return _LoadedModel(
        lambda pixels: model.get_image_features(pixel_values=pixels).pooler_output,
        encode_texts,
        SquarePreprocessor(side_px, image_processor.image_mean, image_processor.image_std),
    )
