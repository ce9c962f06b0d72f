"""Estimation of a training step's GPU memory, by running the step on fake tensors, which have no storage."""

from bisect import bisect_left
from math import prod
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensorMode

from vidsyn.backbones import load_backbone
from vidsyn.causal.grounding import ANSWER_TOKENS, QUESTION_TOKENS
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.layers import optimize_layers
from vidsyn.memory import USABLE_FRACTION, PeakMemory, count_bytes, emulate_cuda_autocast, get_free_bytes
from vidsyn.precision import autocast
from vidsyn.settings import Settings
from vidsyn.training.data.batches import Batch
from vidsyn.training.data.cache_plan import Encoders, load_encoders
from vidsyn.training.data.sampler import ANSWER_COUNT
from vidsyn.training.model_wrappers import cast_frozen, wrap_blocks
from vidsyn.training.objectives import Objective


def create_zero_batch(settings: Settings, stage: int, encoders: Encoders, batch_size: int) -> Batch:
    """Return a batch of zeros with the keys and shapes of a batch of `stage`."""

    def create_embeddings(*lengths: int) -> TextEmbeddings:
        return TextEmbeddings(
            torch.zeros(batch_size, *lengths, encoders.text.hidden_size),
            torch.ones(batch_size, *lengths, dtype=torch.bool),
        )

    channels, latent_frames, *size = encoders.autoencoder.get_latent_shape(settings.video)
    moments, frames = torch.zeros(batch_size, latent_frames, 2, channels, *size), settings.video.frames
    seed: Any = np.zeros(batch_size, int)  # the seeds are read on the host, and fake tensors have no values
    batch = Batch(clip_id="", seed=seed, moments=moments, prompt=create_embeddings(encoders.text.length))
    if settings.model.is_mask_conditioned:
        batch["mask"] = torch.zeros(batch_size, frames, *settings.video.size, dtype=torch.bool)
        batch["reveals_entity"] = torch.zeros(batch_size, dtype=torch.bool)
    if encoders.masks_pixels:
        batch["source_latents"] = batch["backward_source_latents"] = torch.zeros(
            batch_size, 2 * channels, latent_frames, *size
        )
    if settings.uses_rpfd(stage):
        batch["backward_prompt"] = batch["prompt"]
    if settings.uses_grounding(stage):
        if clip := encoders.clip:
            batch["frame_tokens"] = torch.zeros(
                batch_size, frames, prod(clip.grid), clip.hidden_size, dtype=torch.float16
            )
        batch["gaze"] = torch.zeros(batch_size, frames, *(clip or settings.video).size, dtype=torch.uint8)
        batch["question"], batch["options"] = (
            create_embeddings(QUESTION_TOKENS),
            create_embeddings(ANSWER_COUNT, ANSWER_TOKENS),
        )
        batch["answer"] = torch.zeros(batch_size, dtype=torch.long)
    return batch


class MemoryEstimator:
    """Estimates the memory of a stage from the model configurations, without loading weights."""

    def __init__(self, settings: Settings, stage: int, dtype: torch.dtype) -> None:
        self.settings, self.stage, self.dtype = settings, stage, dtype
        with torch.device("meta"):
            backbone = load_backbone(settings)
            self.encoders = load_encoders(backbone, [stage], dtype)
            self.objective = Objective(stage, backbone, self.encoders.clip, self.encoders.text.hidden_size)
        cast_frozen(backbone, dtype)
        optimize_layers(backbone, fuse=False)
        emulate_cuda_autocast(self.objective)
        # The meta device has no autocast, and its attention would materialize the full matrix.
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        with self._fake_mode:
            self.objective.to_empty(device="cpu")
            self._encoding_peak_bytes = self._estimate_encoding() if backbone.masks_pixels else 0

    def _estimate_encoding(self) -> int:
        """Return the peak bytes of encoding one masked source, which precedes each step."""
        autoencoder, video = self.encoders.autoencoder.to_empty(device="cpu"), self.settings.video
        with PeakMemory() as memory:
            autoencoder.encode(torch.zeros(video.frames, *video.size, 3, dtype=torch.uint8))
        return memory.peak

    def estimate_peak_bytes(self, world_size: int, checkpointed_fraction: float) -> int:
        """Return the peak bytes per device of weights, Adam's two moments, gradients and activations."""
        train, objective, clip = self.settings.train, self.objective, self.encoders.clip
        trainable_bytes = sum(parameter.nbytes for parameter in objective.get_trainable_parameters())
        # DDP's buckets and accumulated gradients are already allocated before the backward pass.
        persistent_bytes = (
            count_bytes(objective) + 2 * trainable_bytes + trainable_bytes * (world_size > 1 or train.accumulation > 1)
        )
        persistent_bytes += count_bytes(clip) if clip and not train.cache_clip_tokens else 0
        persistent_bytes += count_bytes(self.encoders.autoencoder) if objective.backbone.masks_pixels else 0
        batch_size = train.batch_size // (world_size * train.accumulation)
        with (
            self._fake_mode,
            wrap_blocks(objective.get_blocks(), checkpointed=checkpointed_fraction, compiled=False),
            PeakMemory() as memory,
        ):
            with autocast(self.dtype, torch.device("cpu")):
                loss = objective(create_zero_batch(self.settings, self.stage, self.encoders, batch_size))["loss"].mean()
            loss.backward()
        objective.zero_grad()
        # A CUDA graph keeps the memory of its activations while the next batch is encoded.
        peaks = memory.peak, self._encoding_peak_bytes
        return persistent_bytes + (sum(peaks) if train.uses_cuda_graph("cuda", world_size) else max(peaks))

    def find_checkpoint_fraction(self, world_size: int, free_bytes: int) -> float:
        """Return the smallest fraction of blocks to checkpoint for a step to fit in `free_bytes`, or 1 if none fits."""

        def is_within_limit(twentieths: int) -> bool:
            return self.estimate_peak_bytes(world_size, twentieths / 20) <= USABLE_FRACTION * free_bytes

        return 0 if is_within_limit(0) else bisect_left(range(20), True, lo=1, key=is_within_limit) / 20


def resolve_checkpoint_fraction(
    settings: Settings, stage: int, dtype: torch.dtype, device: torch.device, world_size: int
) -> float:
    """Return the fraction of blocks to checkpoint. The setting "auto" selects the smallest that fits on `device`."""
    if (setting := settings.train.activation_checkpointing) != "auto":
        return float(setting)
    free_bytes = get_free_bytes(device)
    return (
        0
        if free_bytes is None
        else MemoryEstimator(settings, stage, dtype).find_checkpoint_fraction(world_size, free_bytes)
    )
