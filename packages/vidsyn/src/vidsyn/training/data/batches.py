"""Conversion of sample specifications to tensors, from a cache that the frozen encoders fill before training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from drivegaze.video import Size, read_frames
from vidsyn.backbones import Backbone
from vidsyn.causal.grounding import ANSWER_TOKENS, QUESTION_TOKENS
from vidsyn.encoders.base import Encoder
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.settings import Settings
from vidsyn.training.data.cache import FrameCache, TextCache
from vidsyn.training.data.cache_plan import CachePlan, Encoders
from vidsyn.training.data.masks import sample_mask
from vidsyn.training.data.sampler import SampleSpec


class Batch(TypedDict):
    """The inputs of a step. The shapes below are those of one sample; a batch has an additional first axis."""

    clip_id: str
    seed: Tensor
    moments: Tensor
    """The VAE posterior's mean and standard deviation, (latent frames, 2, channels, h, w)."""
    prompt: TextEmbeddings
    backward_prompt: NotRequired[TextEmbeddings]
    backward_moments: NotRequired[Tensor]
    """The moments of the reversed window, for a VAE where they differ from the reversed `moments`."""
    mask: NotRequired[Tensor]
    """bool (frames, height, width), for a mask-conditioned backbone: True marks the pixels to generate."""
    reveals_entity: NotRequired[Tensor]
    source_frames: NotRequired[Tensor]
    """uint8 (frames, height, width, 3), if the backbone masks pixels. The step encodes the source latents from it."""
    source_latents: NotRequired[Tensor]
    backward_source_latents: NotRequired[Tensor]
    frame_tokens: NotRequired[Tensor]
    """CLIP's patch tokens, (frames, tokens, hidden size)."""
    frames: NotRequired[Tensor]
    """uint8 (frames, height, width, 3): CLIP's input, present only if `frame_tokens` are not cached."""
    gaze: NotRequired[Tensor]
    """uint8 (frames, height, width)"""
    question: NotRequired[TextEmbeddings]
    options: NotRequired[TextEmbeddings]
    answer: NotRequired[Tensor]


@dataclass(frozen=True)
class FeatureStore:
    """The feature caches of a run, from which training samples are read."""

    moments: FrameCache
    texts: TextCache
    clip_tokens: FrameCache | None
    has_gate: bool
    gaze_size: Size
    """The size of the gaze maps: CLIP's input size with gated fusion (`has_gate`), and otherwise the video's."""
    get_uncond_embeds: Callable[[TextEmbeddings, TextEmbeddings], TextEmbeddings]
    settings: Settings
    masks_pixels: bool

    @classmethod
    def from_directory(cls, directory: Path, backbone: Backbone, encoders: Encoders) -> FeatureStore:
        """Create the caches of `encoders` in `directory`."""
        settings, clip = backbone.settings, encoders.clip
        caches_tokens = settings.train.cache_clip_tokens
        return cls(
            FrameCache(directory / "moments", encoders.autoencoder.digest, settings.video.size, encoders.by_window),
            TextCache(directory / "texts", encoders.text.digest),
            FrameCache(directory / "tokens", clip.digest, clip.size) if clip and caches_tokens else None,
            clip is not None,
            clip.size if clip else settings.video.size,
            backbone.get_uncond_embeds,
            settings,
            backbone.masks_pixels,
        )

    def locate(self, plan: CachePlan) -> CachePlan:
        """Look up the entries of `plan` in the caches, and return a plan of the missing entries."""
        clip_tokens = self.clip_tokens.locate(plan.clip_tokens) if self.clip_tokens else ()
        return CachePlan(self.moments.locate(plan.latents), self.texts.find_missing(plan.texts), clip_tokens)

    def fill(self, missing_entries: CachePlan, encoders: Encoders, device: torch.device) -> None:
        """Compute the missing entries. Only one encoder at a time is on `device`."""
        with move_temporarily(encoders.text, device):
            self.texts.fill(missing_entries.texts, encoders.text)
        with move_temporarily(encoders.autoencoder, device):
            self.moments.fill(encoders.autoencoder.compute_moments, "latents")
        if encoders.clip and self.clip_tokens:
            with move_temporarily(encoders.clip, device):
                self.clip_tokens.fill(encoders.clip.compute_tokens, "CLIP tokens")

    def load_sample(self, spec: SampleSpec) -> Batch:
        """Read the tensors of the sample that `spec` describes."""
        window = spec.window
        sample = Batch(
            clip_id=window.example.clip.clip_id,
            seed=torch.tensor(spec.seed),
            moments=self.moments.read(window),
            prompt=self._read_prompt(spec.prompt, spec.is_prompt_dropped),
        )
        if self.settings.model.is_mask_conditioned:
            mask, reveals_entity = sample_mask(spec, self.settings)
            sample["mask"], sample["reveals_entity"] = torch.from_numpy(mask), torch.tensor(reveals_entity)
        if self.masks_pixels:
            source_frames = read_frames(window.example.video, window.frames, self.settings.video.size)
            sample["source_frames"] = torch.from_numpy(source_frames)
        if spec.backward_prompt is not None:
            sample["backward_prompt"] = self._read_prompt(spec.backward_prompt, spec.is_prompt_dropped)
            if self.moments.by_window:
                sample["backward_moments"] = self.moments.read(window.reversed())
        if spec.question is not None:
            size = self.gaze_size
            if self.clip_tokens:
                sample["frame_tokens"] = self.clip_tokens.read(window)
            elif self.has_gate:
                sample["frames"] = torch.from_numpy(read_frames(window.example.video, window.frames, size))
            # Rendering the maps takes a millisecond, so they are not cached.
            sample["gaze"] = (
                torch.from_numpy(spec.gaze.example.clip.maps(spec.gaze.frames, size))
                if spec.gaze
                else torch.zeros(len(window.frames), *size, dtype=torch.uint8)
            )
            options = [self.texts.read(option, ANSWER_TOKENS) for option in spec.options]
            sample["question"] = self.texts.read(spec.question, QUESTION_TOKENS)
            sample["options"] = TextEmbeddings(*map(torch.stack, zip(*options, strict=True)))
            sample["answer"] = torch.tensor(spec.answer)
        return sample

    def _read_prompt(self, prompt: str, is_dropped: bool) -> TextEmbeddings:
        prompt_embeds = self.texts.read(prompt)
        return self.get_uncond_embeds(self.texts.read(""), prompt_embeds) if is_dropped else prompt_embeds


@contextmanager
def move_temporarily(encoder: Encoder, device: torch.device) -> Iterator[None]:
    """Move `encoder` to `device`, and back to its previous device on exit."""
    previous_device = encoder.device
    encoder.to(device)
    try:
        yield
    finally:
        encoder.to(previous_device)
