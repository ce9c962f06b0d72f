"""The training loop of one stage, on one or several devices."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import batched

import torch
from accelerate import Accelerator
from torch.utils.data import default_collate

from drivegaze.utils.errors import format_count
from drivegaze.utils.logging import show_progress
from drivegaze.utils.prefetch import prefetch_items
from vidsyn import checkpoints
from vidsyn.backbones import Backbone
from vidsyn.causal.weights import find_pretrained_causal_weights, load_causal_weights
from vidsyn.checkpoints import add_key_prefix
from vidsyn.diffusion.inference import install_text_cache
from vidsyn.encoders.autoencoders import Autoencoder
from vidsyn.encoders.vision import ClipFrameEncoder
from vidsyn.runs import CheckpointMetadata, Run
from vidsyn.training.data.batches import Batch, FeatureStore, move_temporarily
from vidsyn.training.data.sampler import TrainingSampler
from vidsyn.training.loggers import StepLogger, TensorBoardLogger, log_on_main_process
from vidsyn.training.memory import resolve_checkpoint_fraction
from vidsyn.training.model_wrappers import wrap_blocks
from vidsyn.training.objectives import Objective
from vidsyn.training.step import TrainStep
from vidsyn.training.validation import Validator


@dataclass
class Trainer:
    """Trains the stages of `run` from the cached `features`."""

    accelerator: Accelerator
    run: Run
    backbone: Backbone
    frozen_digest: str
    """The digest of the backbone's frozen weights."""
    dtype: torch.dtype
    features: FeatureStore
    autoencoder: Autoencoder
    clip: ClipFrameEncoder | None
    text_hidden_size: int
    compiles_blocks: bool = False

    def train_stage(self, sampler: TrainingSampler, first_step: int) -> None:
        """Train the stage of `sampler`, of which `first_step` steps are complete, and save its weights."""
        self._run_steps(sampler, first_step)
        self.accelerator.wait_for_everyone()
        self.accelerator.free_memory()

    def _run_steps(self, sampler: TrainingSampler, first_step: int) -> None:
        accelerator, stage, settings = self.accelerator, sampler.stage, sampler.settings.train
        device, world_size, is_main_process = accelerator.device, accelerator.num_processes, accelerator.is_main_process
        checkpointed_fraction = resolve_checkpoint_fraction(sampler.settings, stage, self.dtype, device, world_size)
        objective = Objective(stage, self.backbone, self.clip, self.text_hidden_size).to(device)
        # Load before DDP broadcasts the weights: over NFS, other machines may not see the last stage's file yet.
        origin = f"step {first_step:,}" if first_step else self._load_initial_weights(objective)
        train_step = TrainStep(objective, accelerator, self.dtype, self.clip, self.autoencoder)
        weights = objective.get_stored_weights()
        if first_step:
            checkpoints.load(self.run.checkpoint, self.frozen_digest, weights, train_step)
        log_on_main_process(
            f"Stage {stage}: {format_count(settings.steps, 'step')} on "
            f"{format_count(len(sampler.examples), 'clip')} from {origin}, "
            f"{sum(map(torch.numel, train_step.trainable_parameters)):,} parameters, "
            f"on {world_size} x {device.type} in {str(self.dtype).removeprefix('torch.')}"
            + (f", checkpointing {checkpointed_fraction:.0%} of the blocks" if checkpointed_fraction else "")
        )
        step, steps = first_step, range(first_step + 1, settings.steps + 1)
        install_text_cache(self.backbone)  # now, because doing it during validation would recompile the blocks
        with ExitStack() as stack:
            stack.enter_context(
                wrap_blocks(objective.get_blocks(), checkpointed=checkpointed_fraction, compiled=self.compiles_blocks)
            )
            stack.callback(train_step.update.release_graph)
            if objective.causal and self.clip and not settings.cache_clip_tokens:
                stack.enter_context(move_temporarily(self.clip, device))
            if self.backbone.masks_pixels:
                stack.enter_context(move_temporarily(self.autoencoder, device))
            if is_main_process:
                step_logger = StepLogger(self.run.log, stage, first_step, settings.steps)
                tensorboard = stack.enter_context(TensorBoardLogger(self.run.tensorboard, stage, first_step))
                writer = stack.enter_context(checkpoints.CheckpointWriter())
                validator = Validator(tensorboard, objective, train_step, sampler, self.features, self.autoencoder)
            batches = self._iter_batches(sampler, first_step)
            for step, step_batches in zip(
                show_progress(steps, f"Stage {stage}") if is_main_process else steps, batches, strict=True
            ):
                train_step.set_learning_rates(step)
                losses = train_step(step_batches, f"step {step} of stage {stage}")
                if step == settings.steps or (settings.watch_every and step % settings.watch_every == 0):
                    train_step.update.release_graph()  # frees memory for validation; all ranks must capture together
                if is_main_process:
                    writer.raise_if_failed()
                    step_logger.log_step(step, losses)
                    tensorboard.add_scalar_group("losses", losses, step)
                    if step % settings.checkpoint_every == 0 or step == settings.steps:
                        tensorboard.flush()
                        writer.save(
                            self.run.checkpoint,
                            CheckpointMetadata(stage, step, self.frozen_digest),
                            weights,
                            train_step,
                        )
                    validator.validate_if_due(step)
        if is_main_process:
            checkpoints.save(
                self.run.get_weights_path(stage), CheckpointMetadata(stage, step, self.frozen_digest), weights
            )

    def _load_initial_weights(self, objective: Objective) -> str:
        """Load the weights that the stage starts from, and return a description of their source."""
        if is_fine_tuning := self.run.start.is_file():
            checkpoints.load(self.run.start, self.frozen_digest, objective.get_stored_weights())
        elif objective.causal and (causal_weights := find_pretrained_causal_weights(objective.settings)):
            is_loaded = load_causal_weights(objective.causal, causal_weights)
            log_on_main_process(
                "CTS and CTG start from the pretrained weights."
                if is_loaded
                else "CTS and CTG start from random weights, since the pretrained ones have other shapes."
            )
        if earlier_stages := [stage for stage in self.run.list_finished_stages() if stage < objective.stage]:
            checkpoints.load(
                self.run.get_weights_path(earlier_stages[-1]),
                self.frozen_digest,
                add_key_prefix("denoiser", self.backbone.get_trainable_parameters()),
            )
            return f"stage {earlier_stages[-1]}"
        return "the other run's weights" if is_fine_tuning else "the initial weights"

    def _iter_batches(self, sampler: TrainingSampler, first_step: int) -> Iterator[tuple[Batch, ...]]:
        """Yield this process's shard of each step's samples, as `train.accumulation` batches."""
        settings, world_size = sampler.settings.train, self.accelerator.num_processes
        sample_indices = range(
            first_step * settings.batch_size + self.accelerator.process_index, len(sampler), world_size
        )
        batch_size = settings.batch_size // (world_size * settings.accumulation)

        def load_batch(indices: tuple[int, ...]) -> Batch:
            return default_collate([self.features.load_sample(sampler[index]) for index in indices])

        # Threads are used because worker processes import torch, need shared memory, and outlive a killed run.
        index_batches, thread_count = batched(sample_indices, batch_size, strict=True), settings.loader_workers
        batches = (
            (future.result() for future in prefetch_items(load_batch, index_batches, thread_count))
            if thread_count
            else map(load_batch, index_batches)
        )
        return batched(batches, settings.accumulation, strict=True)
