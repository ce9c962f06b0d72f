"""Text encoders, whose embeddings the denoiser and the answer head receive."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
lazy import open_clip

from vidsyn.encoders.base import Encoder, filter_config
from vidsyn.encoders.vision import list_clip_files, load_clip
from vidsyn.pretrained import list_component_files, load_component, load_tokenizer
from vidsyn.settings import ClipSettings
lazy from vidsyn.encoders.conversion import convert_to_transformers_model, convert_to_transformers_tokenizer


class TextEmbeddings(NamedTuple):
    """The token embeddings of texts, and their attention mask."""

    tokens: Tensor
    """(..., length, hidden size)"""
    mask: Tensor
    """bool (..., length), False on padding."""

    @staticmethod
    def cat(texts: Sequence[TextEmbeddings]) -> TextEmbeddings:
        """Concatenate `texts` along the batch axis."""
        return TextEmbeddings(*map(torch.cat, zip(*texts, strict=True)))


class TextEncoder(Encoder):
    """The interface of a frozen text encoder."""

    length: int
    """The number of tokens that the denoiser expects."""
    hidden_size: int
    zero_padding = False

    def encode(self, texts: Sequence[str], length: int | None = None) -> TextEmbeddings:
        """Encode `texts`, padded or truncated to `length` tokens. The end token is always included."""
        raise NotImplementedError

    def get_diffusers_components(self) -> dict[str, Any]:
        """Return the components `text_encoder` and `tokenizer` of a diffusers pipeline."""
        raise NotImplementedError


class PipelineTextEncoder(TextEncoder):
    """The text model of the pipeline `name`.

    Pipelines differ in whether the model receives the attention mask (`masked`), whether padding is set to zero
    (`zero_padding`), and how prompts are normalized (`clean`).
    """

    def __init__(
        self,
        model_class: Any,
        name: str,
        dtype: torch.dtype,
        length: int | None = None,
        *,
        masked: bool = False,
        zero_padding: bool = False,
        clean: Callable[[str], str] = str,
    ) -> None:
        super().__init__(dtype)
        # Loaded in `dtype`: T5-XXL would take 19 GB in float32, and overflows under float16's autocast.
        self.model = load_component(model_class, name, "text_encoder", dtype)
        self.name, self.masked, self.zero_padding, self.clean = name, masked, zero_padding, clean
        self.length, self.hidden_size = (
            length or self.model.config.max_position_embeddings,
            self.model.config.hidden_size,
        )

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.name)

    def list_weight_files(self) -> list[Path]:
        return list_component_files(self.name, "text_encoder")

    def get_digest_inputs(self) -> object:
        vocabulary = sorted(self.tokenizer.get_vocab().items()), self.tokenizer.pad_token
        options = self.length, self.masked, self.zero_padding, self.clean.__qualname__
        return filter_config(self.model.config.to_dict()), vocabulary, options

    @torch.no_grad()
    def encode(self, texts: Sequence[str], length: int | None = None) -> TextEmbeddings:
        options = {"padding": "max_length", "max_length": length or self.length, "truncation": True}
        inputs = self.tokenizer(list(map(self.clean, texts)), return_tensors="pt", **options).to(self.device)
        tokens = self.model(inputs.input_ids, inputs.attention_mask if self.masked else None)[0].float()
        mask = inputs.attention_mask.bool()
        return TextEmbeddings(tokens.masked_fill(~mask[..., None], 0) if self.zero_padding else tokens, mask)

    def get_diffusers_components(self) -> dict[str, Any]:
        return {"text_encoder": self.model, "tokenizer": self.tokenizer}


class ClipTextEncoder(TextEncoder):
    """The text tower of an open_clip model, before pooling."""

    def __init__(self, settings: ClipSettings, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype)
        self.settings, self.model = settings, load_clip(settings, uses_vision=False)
        self.model.visual = nn.Identity()
        self.tokenizer = open_clip.get_tokenizer(settings.model)
        self.length, self.hidden_size = self.model.context_length, self.model.token_embedding.embedding_dim

    def list_weight_files(self) -> list[Path]:
        return list_clip_files(self.settings)

    def get_digest_inputs(self) -> object:
        return repr(self.model)

    @torch.no_grad()
    def encode(self, texts: Sequence[str], length: int | None = None) -> TextEmbeddings:
        length = length or self.length
        ids = self.tokenizer(list(texts), context_length=length).to(self.device)
        # Attention is causal, so padding to the model's context length changes no earlier token.
        with self.autocast():
            output = self.model.forward_intermediates(
                text=nn.functional.pad(ids, (0, self.length - length)),
                text_indices=1,
                normalize_intermediates=True,
                intermediates_only=True,
            )
        mask = torch.arange(length, device=self.device) <= ids.argmax(dim=1, keepdim=True)
        return TextEmbeddings(output["text_intermediates"][0][:, :length].float(), mask)

    def get_diffusers_components(self) -> dict[str, Any]:
        return {
            "text_encoder": convert_to_transformers_model(self.model),
            "tokenizer": convert_to_transformers_tokenizer(self.tokenizer),
        }
