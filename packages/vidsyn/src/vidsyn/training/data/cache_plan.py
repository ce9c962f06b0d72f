"""The cache entries that a run's steps will read, and their size on disk."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import NamedTuple

import torch

from vidsyn.backbones import Backbone
from vidsyn.causal.grounding import ANSWER_TOKENS, QUESTION_TOKENS
from vidsyn.encoders.autoencoders import Autoencoder
from vidsyn.encoders.text import TextEncoder
from vidsyn.encoders.vision import ClipFrameEncoder
from vidsyn.settings import Settings
from vidsyn.training.data.cache import Chunk, Phrase, iter_window_chunks
from vidsyn.training.data.sampler import TrainingSampler


class Encoders(NamedTuple):
    """The frozen encoders of a run. `clip` is None if no stage uses the gate."""

    autoencoder: Autoencoder
    text: TextEncoder
    clip: ClipFrameEncoder | None
    masks_pixels: bool
    """Whether the autoencoder also encodes the masked source of every sample."""

    @property
    def by_window(self) -> bool:
        """Whether the VAE mixes frames, so that each window has to be encoded as a unit."""
        return self.autoencoder.frame_stride > 1


def load_encoders(backbone: Backbone, stages: Iterable[int], dtype: torch.dtype) -> Encoders:
    """Load the encoders that `stages` need, to compute in `dtype`."""
    settings = backbone.settings
    clip = ClipFrameEncoder(settings.clip, dtype) if any(map(settings.uses_gate, stages)) else None
    return Encoders(backbone.load_autoencoder(dtype), backbone.load_text_encoder(dtype), clip, backbone.masks_pixels)


@dataclass(frozen=True)
class CachePlan:
    """The inputs of the cache entries, for each encoder."""

    latents: Collection[Chunk]
    texts: Collection[Phrase]
    clip_tokens: Collection[Chunk]

    def estimate_bytes(self, encoders: Encoders, settings: Settings) -> dict[str, int]:
        """Return the size in bytes of each part of the cache."""
        text, clip, stride = encoders.text, encoders.clip, encoders.autoencoder.frame_stride
        channels, _, *size = encoders.autoencoder.get_latent_shape(settings.video)
        latent_frames = sum(1 + (len(frames) - 1) // stride for _, frames in self.latents)
        # Zeroed padding is not stored, and a text has at most one token per byte, plus its start and end tokens.
        text_tokens = sum(
            min(length or text.length, len(phrase.encode()) + 2) if text.zero_padding else length or text.length
            for phrase, length in self.texts
        )
        clip_frames = sum(len(frames) for _, frames in self.clip_tokens) * settings.train.cache_clip_tokens
        return {
            "latents": latent_frames * 2 * channels * prod(size) * torch.float32.itemsize,
            "texts": text_tokens * text.hidden_size * text.dtype.itemsize,
            "CLIP tokens": clip_frames * prod(clip.grid) * clip.hidden_size * torch.float16.itemsize if clip else 0,
        }


def create_cache_plan(samplers: Collection[TrainingSampler], by_window: bool) -> CachePlan:
    """Return the entries that `samplers` read, in order of first use.

    `by_window` is `Encoders.by_window`. If it is True, reversed windows need entries of their own.
    """
    latents: dict[Chunk, object] = {}
    clip_tokens: dict[Chunk, object] = {}
    texts: dict[Phrase, object] = {("", None): None}
    for sampler in samplers:
        texts |= dict.fromkeys((prompt, None) for prompt in sampler.sample_prompts)
        for spec in chain(sampler, sampler.validation_specs):
            latents.update(iter_window_chunks(spec.window, by_window))
            texts[spec.prompt, None] = None
            if spec.backward_prompt is not None:
                texts[spec.backward_prompt, None] = None
                latents.update(iter_window_chunks(spec.window.reversed(), True) if by_window else ())
            if spec.question is not None:
                clip_tokens.update(iter_window_chunks(spec.window, False) if sampler.settings.causal.gate else ())
                texts[spec.question, QUESTION_TOKENS] = None
                texts |= dict.fromkeys((option, ANSWER_TOKENS) for option in spec.options)
    return CachePlan(latents.keys(), texts.keys(), clip_tokens.keys())
