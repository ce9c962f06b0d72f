"""The baseline of `training.py`: the paper's training procedure, built from vidsyn's modules and losses.

Frames are decoded and the encoders run on every step, the gate is computed in every block, and activation checkpointing
is always on. Where the paper leaves a choice, the baseline uses the cheaper option: CLIP runs only in stage 2, a 2D VAE
encodes a window once for both directions, and it uses vidsyn's loader threads and fused Adam.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator
from torch import Tensor

from drivegaze.video import Size
from vidsyn.backbones import load_backbone
from vidsyn.causal.branch import CausalBranch
from vidsyn.causal.grounding import ANSWER_TOKENS, QUESTION_TOKENS
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.precision import compute_dtype
from vidsyn.runs import STAGES, Run
from vidsyn.settings import Settings
from vidsyn.training.data.cache_plan import Encoders, load_encoders
from vidsyn.training.data.sampler import SampleSpec
from vidsyn.training.objectives import Objective
from vidsyn.training.step import TrainStep
from vidsyn.training.trainer import Trainer

SETTINGS = {
    "train.activation_checkpointing": True,
    "train.compile": False,
    "train.cuda_graph": False,
    "train.watch_every": 0,
}


@dataclass
class UncachedSamples:
    """A replacement for the feature store that returns raw frames and texts."""

    size: Size
    clip_size: Size

    def load_sample(self, spec: SampleSpec) -> dict[str, Any]:
        clip, frames = spec.window.example.clip, spec.window.frames
        pixels = clip.frames(frames, self.size)
        sample = {"clip_id": clip.clip_id, "seed": spec.seed, "pixels": pixels}
        prompts = {"prompt": spec.prompt, "backward_prompt": spec.backward_prompt}
        sample |= {name: "" if spec.is_prompt_dropped else text for name, text in prompts.items() if text is not None}
        if spec.question is not None:
            sample["frames"] = pixels if self.size == self.clip_size else clip.frames(frames, self.clip_size)
            sample["gaze"] = clip.maps(frames, self.clip_size)
            sample |= {"question": spec.question, "options": "\n".join(spec.options), "answer": spec.answer}
        return sample


def _encode_batch(batch: dict[str, Any], encoders: Encoders) -> dict[str, Any]:
    pixels, text, moments = batch.pop("pixels"), encoders.text, encoders.autoencoder.compute_moments
    if encoders.by_window:
        batch["moments"] = torch.stack([moments(frames) for frames in pixels])
        if "backward_prompt" in batch:
            batch["backward_moments"] = torch.stack([moments(frames.flip(0)) for frames in pixels])
    else:
        batch["moments"] = moments(pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2])
    batch |= {name: text.encode(batch[name]) for name in ("prompt", "backward_prompt") if name in batch}
    if "question" in batch:
        options = text.encode("\n".join(batch["options"]).split("\n"), ANSWER_TOKENS)
        batch["options"] = TextEmbeddings(*(tensor.unflatten(0, (len(pixels), -1)) for tensor in options))
        batch["question"] = text.encode(batch["question"], QUESTION_TOKENS)
    return batch


@contextmanager
def apply_published_procedure() -> Iterator[None]:
    """Compute the gate in every block, and checkpoint only the backbone, as the paper does."""

    def compute_gates(branch: CausalBranch, *inputs: Tensor) -> Iterator[Tensor]:
        return (branch.fusion(*inputs) for _ in branch.blocks)

    with (
        patch.object(CausalBranch, "compute_gates", compute_gates),
        patch.object(Objective, "get_blocks", lambda objective: objective.backbone.get_blocks()),
    ):
        yield


@contextmanager
def create_trainer(accelerator: Accelerator, run: Run, settings: Settings) -> Iterator[Trainer]:
    """Yield a trainer that runs the encoders on every step instead of reading a cache."""
    dtype, backbone = compute_dtype(settings.train.precision, accelerator.device), load_backbone(settings)
    move_to_device = TrainStep.move_to_device
    encoders = load_encoders(backbone, STAGES, dtype)
    for encoder in (encoders.autoencoder, encoders.text, encoders.clip):
        encoder.to(accelerator.device)
    components = (
        UncachedSamples(settings.video.size, encoders.clip.size),
        encoders.autoencoder,
        encoders.clip,
        encoders.text.hidden_size,
    )
    with (
        apply_published_procedure(),
        patch.object(
            TrainStep,
            "move_to_device",
            lambda train_step, batch: move_to_device(train_step, _encode_batch(batch, encoders)),
        ),
    ):
        yield Trainer(accelerator, run, backbone, "", dtype, *components)
