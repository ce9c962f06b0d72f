"""Validation during training: answer accuracy without a prompt, images of the selected tokens, and sample clips."""

import logging
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch.utils.data import default_collate

from drivegaze.utils.errors import InputError, format_count
from vidsyn.diffusion.sampler import sample
from vidsyn.encoders.autoencoders import Autoencoder
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.precision import autocast
from vidsyn.rng import PerSampleGenerator
from vidsyn.settings import SAMPLING_PRESETS, SamplingSettings, Settings
from vidsyn.training.data.batches import FeatureStore, move_temporarily
from vidsyn.training.data.sampler import TrainingSampler
from vidsyn.training.loggers import TensorBoardLogger, log_on_main_process
from vidsyn.training.objectives import Objective
from vidsyn.training.step import TrainStep
from vidsyn.training.visualization import render_token_selection
from vidsyn_eval.models.model_loading import translate_oom_errors

_IMAGE_COUNT = 4


@dataclass
class Validator:
    """Logs validation results to TensorBoard. It uses separate seeds, so it does not affect training."""

    tensorboard: TensorBoardLogger
    objective: Objective
    train_step: TrainStep
    sampler: TrainingSampler
    features: FeatureStore
    autoencoder: Autoencoder

    @torch.no_grad()
    def validate_if_due(self, step: int) -> None:
        """Validate if `step` is a multiple of `train.watch_every`. The last step always logs the answer accuracy."""
        train = self.sampler.settings.train
        is_due = train.watch_every and step % train.watch_every == 0
        if not is_due and step != train.steps:
            return
        with torch.compiler.set_stance("force_eager"):  # other shapes would trigger recompilation
            if self.sampler.validation_specs:
                self._log_grounding(step)
            if is_due:
                self._log_sample_clips(step)
        self.objective.backbone.inference_sessions.clear()

    def _log_grounding(self, step: int) -> None:
        assert self.objective.causal is not None
        validation_specs, scores = self.sampler.validation_specs, list[list[float]]()
        train, accelerator = self.sampler.settings.train, self.train_step.accelerator
        batch_size = train.batch_size // (accelerator.num_processes * train.accumulation)
        for specs in batched(validation_specs, batch_size if accelerator.device.type == "cuda" else 1, strict=False):
            batch = self.train_step.move_to_device(default_collate(list(map(self.features.load_sample, specs))))
            with autocast(self.train_step.dtype, accelerator.device):
                _, selection, answers = self.objective.compute_grounded_losses(batch)
            for index, spec in enumerate(specs):
                if len(scores) < _IMAGE_COUNT:
                    selected = selection.mask[index].unflatten(1, self.objective.causal.grid).cpu().numpy() > 0.5
                    tag = f"causal tokens/{spec.window.example.clip.clip_id}"
                    self.tensorboard.add_image(tag, render_token_selection(spec, selected), step, dataformats="HWC")
                hits = [logits[index].argmax().item() == spec.answer for logits in (answers.causal, answers.background)]
                scores.append([*hits, self.sampler.compute_blind_accuracy(spec)])
        means = torch.tensor(scores, dtype=torch.float64).mean(dim=0).tolist()
        accuracy = dict(zip(("causal tokens", "background tokens", "blind"), means, strict=True))
        split_name = "held-out" if self.sampler.validation_examples else "training"
        self.tensorboard.add_scalar_group(f"answer accuracy, {split_name} clips", accuracy, step)
        summary = ", ".join(f"{name} {fraction:.0%}" for name, fraction in accuracy.items())
        log_on_main_process(
            f"  answer accuracy on {format_count(len(validation_specs), f'{split_name} clip')}, "
            f"without a prompt: {summary}"
        )

    def _log_sample_clips(self, step: int) -> None:
        for seed, prompt in enumerate(self.sampler.sample_prompts):
            try:
                with translate_oom_errors("train.watch_clips"):
                    self.tensorboard.add_clip(f"synthetic samples/{prompt}", self._generate_clip(prompt, seed), step)
            except InputError as error:  # a failed sample must not stop training
                log_on_main_process(
                    f"Skipped a sample clip at step {step:,}: {str(error).split('. ')[0]}", logging.WARNING
                )

    def _generate_clip(self, prompt: str, seed: int) -> np.ndarray:
        settings, device = self.sampler.settings, self.train_step.accelerator.device
        prompt_embeds, uncond_embeds = (
            TextEmbeddings(*(tensor[None].to(device) for tensor in self.features.texts.read(text)))
            for text in (prompt, "")
        )
        noise = PerSampleGenerator([seed], device).sample_normal(self.autoencoder.get_latent_shape(settings.video))
        with move_temporarily(self.autoencoder, device):
            condition = self.objective.backbone.build_unconstrained_condition(self.autoencoder, 1)
        control = condition.control if condition else None
        with autocast(self.train_step.dtype, device):
            latents = sample(
                self.objective.backbone,
                noise,
                prompt_embeds,
                uncond_embeds,
                get_validation_sampling(settings),
                control=control,
            )
        with move_temporarily(self.autoencoder, device):
            return self.autoencoder.decode(latents[0])


def get_validation_sampling(settings: Settings) -> SamplingSettings:
    """Return the sampling settings of the preset "fast", with at most the run's own step count."""
    fast = SAMPLING_PRESETS["fast"]
    return settings.sampling.model_copy(update=fast | {"steps": min(fast["steps"], settings.sampling.steps)})
