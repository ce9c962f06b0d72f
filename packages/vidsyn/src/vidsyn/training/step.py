"""One update of the weights: accumulation, loss scaling, clipping, and the check that all values are finite."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device
from torch import Tensor

from drivegaze.utils.errors import InputError, format_truncated_list
from vidsyn.cuda_graphs import GraphedFunction, copy_tensors, use_capture_stream
from vidsyn.encoders.autoencoders import Autoencoder
from vidsyn.encoders.vision import ClipFrameEncoder
from vidsyn.precision import autocast
from vidsyn.rng import BufferedGenerator
from vidsyn.training.data.batches import Batch
from vidsyn.training.objectives import Losses, Objective

_WARMUP_STEPS, _DDP_WARMUP_STEPS = 2, 11
"""Eager steps before CUDA graph capture. DDP rebuilds its buckets and records timings in its first ten steps."""


class TrainStep:
    """Updates the weights of `objective`. The update reads static input tensors and never synchronizes with the host.

    `clip` and `autoencoder` encode the frames of batches whose tokens or source latents are not cached.
    """

    def __init__(
        self,
        objective: Objective,
        accelerator: Accelerator,
        dtype: torch.dtype,
        clip: ClipFrameEncoder | None,
        autoencoder: Autoencoder,
    ) -> None:
        self._encode_source = partial(objective.backbone.encode_source, autoencoder)
        self.accelerator, self.dtype, self.clip, self.settings = accelerator, dtype, clip, objective.settings.train
        self.trainable_parameters, groups, device = (
            objective.get_trainable_parameters(),
            objective.get_parameter_groups(),
            accelerator.device,
        )
        self._learning_rates = [group["lr"] for group in groups]
        is_graphed = self.settings.uses_cuda_graph(device.type, accelerator.num_processes)
        if is_graphed:
            groups = [group | {"lr": torch.tensor(group["lr"], device=device)} for group in groups]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.999), fused=True, capturable=is_graphed)
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        with warnings.catch_warnings(), use_capture_stream(device) if is_graphed else nullcontext():
            # `broadcast_buffers=False` is deprecated, but `forward_sync_buffers=False` still syncs buffers at startup.
            warnings.filterwarnings("ignore", ".*broadcast_buffers")
            self.model = accelerator.prepare(objective)
        self._inputs: list[tuple[Batch, BufferedGenerator]] = []
        warmup_count = _WARMUP_STEPS if self.model is objective else _DDP_WARMUP_STEPS
        self.update = GraphedFunction(self._update_weights, device, is_graphed, warmup_count)

    def set_learning_rates(self, step: int) -> None:
        """Apply the linear decay for `step`, counted from 1."""
        decay_steps, remaining_steps = self.settings.decay_share * self.settings.steps, self.settings.steps + 1 - step
        for group, initial_rate in zip(self.optimizer.param_groups, self._learning_rates, strict=True):
            rate = initial_rate * remaining_steps / max(remaining_steps, decay_steps)
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def __call__(self, batches: Sequence[Batch], step_name: str) -> dict[str, float]:
        """Take one step on this process's `batches`, and return the mean losses over all processes' samples."""
        self._load_inputs(batches)
        while True:
            losses, means = self.update()
            if (values := means.cpu()).isfinite().all():
                return dict(zip([*losses, "gradient_norm"], values.tolist(), strict=True))
            if not values[:-1].isfinite().all() or self.scaler.get_scale() < 1 or not self.scaler.is_enabled():
                raise _create_divergence_error(batches, losses["loss"], step_name)
            # float16 overflowed, and the scaler has halved its scale. Repeating the step loses no sample.

    def move_to_device(self, batch: Batch) -> Batch:
        """Return `batch` on the device, with its frames encoded."""
        batch = cast(Batch, send_to_device(batch, self.accelerator.device, non_blocking=True, skip_keys="seed"))
        if "frames" in batch and self.clip:
            batch["frame_tokens"] = torch.stack([self.clip.compute_tokens(frames) for frames in batch.pop("frames")])
        if "source_frames" in batch:
            frames, masks = batch.pop("source_frames"), batch["mask"]
            batch["source_latents"] = torch.stack(list(map(self._encode_source, frames, masks, strict=True)))
            if "backward_prompt" in batch:
                backward_latents = map(self._encode_source, frames.flip(1), masks.flip(1), strict=True)
                batch["backward_source_latents"] = torch.stack(list(backward_latents))
        return batch

    def _load_inputs(self, batches: Sequence[Batch]) -> None:
        """Copy `batches` and their noise into the static input tensors, which the first step allocates."""
        for index, batch in enumerate(map(self.move_to_device, batches)):
            seeds = batch["seed"].tolist()
            if index == len(self._inputs):
                self._inputs.append((batch, BufferedGenerator(seeds, self.accelerator.device)))
            else:
                buffers, rng = self._inputs[index]
                copy_tensors(buffers, batch)
                rng.reset_seeds(seeds)

    def _update_weights(self) -> tuple[Losses, Tensor]:
        """Return per-sample losses, and their means and the gradient norm. Skip the update if any is not finite."""
        self.optimizer.zero_grad()  # a failed capture may have left gradients
        losses = self._accumulate_gradients()
        norm = torch.nn.utils.clip_grad_norm_(self.trainable_parameters, self.settings.max_gradient_norm)
        means = self.accelerator.reduce(torch.stack([*(loss.mean() for loss in losses.values()), norm]), "mean")
        cast(Any, self.optimizer).found_inf = 1 - means.isfinite().all().float()  # how GradScaler stops fused Adam
        self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        return losses, means

    def _accumulate_gradients(self) -> Losses:
        """Compute the gradient of the mean loss, and return each sample's losses."""
        batch_losses: list[Losses] = []
        for index, (batch, rng) in enumerate(self._inputs, 1):
            rng.start_pass()
            with nullcontext() if index == len(self._inputs) else self.accelerator.no_sync(self.model):
                with autocast(self.dtype, self.accelerator.device):
                    batch_losses.append(self.model(batch, rng))
                self.scaler.scale(batch_losses[-1]["loss"].mean() / len(self._inputs)).backward()
        self.scaler.unscale_(self.optimizer)
        return {name: torch.cat([losses[name].detach() for losses in batch_losses]) for name in batch_losses[0]}


def _create_divergence_error(batches: Sequence[Batch], loss: Tensor, step_name: str) -> InputError:
    """Name the clips whose `loss` is not finite, or all clips of the step if only the gradient is not."""
    clip_ids = [clip_id for batch in batches for clip_id in batch["clip_id"]]
    samples = gather_object(list(zip(clip_ids, loss.isfinite().tolist(), strict=True)))
    failed_ids = [clip_id for clip_id, is_finite in samples if not is_finite]
    return InputError(
        f"The {'loss' if failed_ids else 'gradient'} is not finite at {step_name}, on "
        f"{format_truncated_list(failed_ids or [clip_id for clip_id, _ in samples], 16)}. The last checkpoint is "
        "intact. Resume with a lower --set train.learning_rate=... or causal.learning_rate, or with "
        "--set train.precision=fp32."
    )
