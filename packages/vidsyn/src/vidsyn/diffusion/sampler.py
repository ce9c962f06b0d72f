"""The sampler. It starts from noise, a noised source or an inverted source, and denoises all or masked latents.

Latents are (batch, channels, latent frames, h, w). A `latent_mask` is bool (batch, 1, latent frames, h, w), and the
latents outside it remain the source's. `control` is the extra input of a mask-conditioned backbone.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vidsyn.backbones import Backbone
from vidsyn.diffusion.guidance import CFGDenoiser, ConditionedDenoiser, duplicate_batch
from vidsyn.diffusion.solver import SolverStep, get_noise_schedule, take_ddim_step, take_solver_step
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.settings import SamplingSettings


class LatentTrajectory(NamedTuple):
    latents: list[Tensor]
    """The source's latents at each level of a noise schedule, followed by the clean latents."""
    corrections: list[Tensor] | None = None
    """For an inversion: the error of each denoising step under the source's prompt."""


@torch.no_grad()
def sample(
    backbone: Backbone,
    noise: Tensor,
    prompt_embeds: TextEmbeddings,
    negative_prompt_embeds: TextEmbeddings,
    settings: SamplingSettings,
    source: Tensor | None = None,
    latent_mask: Tensor | None = None,
    control: Tensor | None = None,
    from_pure_noise: bool = False,
) -> Tensor:
    """Return clean latents, denoised from `noise` or from `source` noised to `settings.strength`.

    With `from_pure_noise`, `source` provides only the latents outside `latent_mask`, and the whole schedule runs.
    """
    from_pure_noise = from_pure_noise or source is None
    noise_schedule = get_noise_schedule(backbone, settings, 1 if from_pure_noise else settings.strength)
    negative_prompt_embeds = backbone.get_uncond_embeds(negative_prompt_embeds, prompt_embeds)
    denoiser = CFGDenoiser(backbone, prompt_embeds, negative_prompt_embeds, settings.guidance, control)
    if source is None or (from_pure_noise and latent_mask is None):
        trajectory = [noise]
    else:
        trajectory = [*(level.add_noise(source, noise) for level in noise_schedule), source]
        if from_pure_noise and latent_mask is not None:
            trajectory[0] = torch.where(latent_mask, noise, trajectory[0])
    if settings.solver == "ddim" and latent_mask is None:
        return _run_upstream_scheduler(backbone, denoiser, len(noise_schedule), settings, trajectory[0])
    return _run_denoising_loop(backbone, denoiser, noise_schedule, settings, LatentTrajectory(trajectory), latent_mask)


@torch.no_grad()
def sample_inverted(
    backbone: Backbone,
    prompt_embeds: TextEmbeddings,
    source_prompt_embeds: TextEmbeddings,
    settings: SamplingSettings,
    source: Tensor,
    latent_mask: Tensor | None = None,
    control: Tensor | None = None,
) -> Tensor:
    """Invert `source` to `settings.strength` under its own prompt, and denoise it under the new prompt.

    The source's prompt is the negative prompt, so guidance amplifies only the difference between the two.
    """
    noise_schedule = get_noise_schedule(backbone, settings, settings.strength)
    second_order = settings.solver == "dpm++"
    trajectory = invert_latents(backbone, source, source_prompt_embeds, noise_schedule, second_order, control)
    denoiser = CFGDenoiser(backbone, prompt_embeds, source_prompt_embeds, settings.guidance, control)
    return _run_denoising_loop(backbone, denoiser, noise_schedule, settings, trajectory, latent_mask)


@torch.no_grad()
def invert_latents(
    backbone: Backbone,
    source: Tensor,
    prompt_embeds: TextEmbeddings,
    noise_schedule: list[SolverStep],
    second_order: bool,
    control: Tensor | None = None,
) -> LatentTrajectory:
    """Run DDIM inversion. Denoising would make the same predictions, so the corrections need no further passes."""
    denoiser, last_level = ConditionedDenoiser(backbone, prompt_embeds, control), noise_schedule[-1]

    def predict_original(latents: Tensor, level: SolverStep) -> Tensor:
        return backbone.compute_original_sample(
            denoiser(latents, level.timestep), latents, level.alpha_t, level.sigma_t
        )

    # The denoiser is undefined without noise, so the first prediction is made at the level that the step leads to.
    latents = [source, last_level.alpha_t * (2 * source - predict_original(last_level.alpha_t * source, last_level))]
    predictions = [predict_original(latents[-1], last_level)]
    for start, end in pairwise(reversed(noise_schedule)):
        latents.append(take_ddim_step(latents[-1], predictions[-1], start, end))
        predictions.append(predict_original(latents[-1], end))
    latents, predictions = latents[::-1], predictions[::-1]
    corrections = [
        latents[index + 1] - take_solver_step(noise_schedule, latents[index], predictions[: index + 1], second_order)
        for index in range(len(noise_schedule))
    ]
    return LatentTrajectory(latents, corrections)


@torch.no_grad()
def compute_diffedit_map(
    backbone: Backbone,
    prompt_embeds: TextEmbeddings,
    source_prompt_embeds: TextEmbeddings,
    settings: SamplingSettings,
    source: Tensor,
    noises: list[Tensor],
    control: Tensor | None = None,
) -> Tensor:
    """Return (batch, latent frames, h, w): the mean difference of the two prompts' predictions (DiffEdit)."""
    level = get_noise_schedule(backbone, settings, settings.strength)[0]
    both_embeds = TextEmbeddings.cat([source_prompt_embeds, prompt_embeds])
    denoiser = ConditionedDenoiser(backbone, both_embeds, duplicate_batch(control))
    pairs = (denoiser(torch.cat([level.add_noise(source, noise)] * 2), level.timestep).chunk(2) for noise in noises)
    return torch.stack([(new - old).abs().mean(dim=1) for old, new in pairs]).mean(dim=0)


def _run_denoising_loop(
    backbone: Backbone,
    denoiser: CFGDenoiser,
    noise_schedule: list[SolverStep],
    settings: SamplingSettings,
    trajectory: LatentTrajectory,
    latent_mask: Tensor | None,
) -> Tensor:
    latents, predictions = trajectory.latents[0], []
    for index, level in enumerate(noise_schedule):
        model_output = denoiser(latents, level.timestep, _is_guided(index, len(noise_schedule), settings))
        predictions.append(backbone.compute_original_sample(model_output, latents, level.alpha_t, level.sigma_t))
        latents = take_solver_step(noise_schedule, latents, predictions, settings.solver == "dpm++")
        if trajectory.corrections is not None:
            latents = latents + trajectory.corrections[index]
        if latent_mask is not None:
            latents = torch.where(latent_mask, latents, trajectory.latents[index + 1])
    return latents


def _run_upstream_scheduler(
    backbone: Backbone, denoiser: CFGDenoiser, step_count: int, settings: SamplingSettings, latents: Tensor
) -> Tensor:
    """Sample as the backbone's pipeline does. Wan's scheduler recomputes its latents, so it cannot apply a mask."""
    scheduler = backbone.get_sampling_scheduler(settings)
    scheduler.set_timesteps(settings.steps, device=latents.device)
    for index, timestep in enumerate(scheduler.timesteps[-step_count:]):
        model_output = denoiser(latents, timestep, _is_guided(index, step_count, settings))
        latents = scheduler.step(model_output, timestep, latents).prev_sample
    return latents


def _is_guided(index: int, step_count: int, settings: SamplingSettings) -> bool:
    """Return whether step `index` uses guidance. Late steps only add detail, which barely depends on the prompt."""
    return index < math.ceil(step_count * settings.guided_share - 1e-9)
