"""The noise levels that sampling visits, and the steps between them, for diffusion and for flow matching."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from drivegaze.utils.errors import InputError
from vidsyn.backbones import Backbone
from vidsyn.settings import SamplingSettings

_DDIM_STEP_COUNTS = (50, 100, 250, 500)
"""DPM-Solver++ takes its levels from the shortest of these DDIM schedules that has enough of them."""
_SPACING_EXPONENT = 1.15
"""DPM-Solver++ shortens its steps at low noise levels, where the log signal-to-noise ratio changes fastest."""
_MAX_FINAL_NOISE_RATIO = 0.21
"""The largest `sigma_t / alpha_t` that the last step of DPM-Solver++ removes at once."""


class SolverStep(NamedTuple):
    """A noise level, at which latents are `alpha_t` times the clean latents plus `sigma_t` times the noise."""

    timestep: Tensor
    alpha_t: float
    sigma_t: float

    def add_noise(self, clean_latents: Tensor, noise: Tensor) -> Tensor:
        return self.alpha_t * clean_latents + self.sigma_t * noise

    @property
    def log_snr(self) -> float:
        return math.log(self.alpha_t / self.sigma_t) if self.alpha_t else -math.inf


def get_noise_schedule(backbone: Backbone, settings: SamplingSettings, strength: float) -> list[SolverStep]:
    """Return the noise levels in the final fraction `strength` of the schedule, noisiest first.

    DPM-Solver++ takes a subset of the levels of a DDIM schedule, so both solvers start from the same level.
    """
    step_count, timestep_count = settings.steps, backbone.scheduler.config.num_train_timesteps
    max_step_count = timestep_count if settings.solver == "ddim" else min(timestep_count, _DDIM_STEP_COUNTS[-1])
    if step_count > max_step_count:
        raise InputError(
            f"--steps must be at most {max_step_count} for the solver {settings.solver}, got {step_count}."
        )
    ddim_count = step_count
    if settings.solver != "ddim":
        ddim_count = min(timestep_count, next(count for count in _DDIM_STEP_COUNTS if count >= step_count))
    timesteps, alphas, sigmas = backbone.get_sampling_levels(settings, ddim_count)
    if timesteps[0] < 0.9 * timestep_count and timestep_count % ddim_count > 0.05 * timestep_count:
        raise InputError(
            f"--steps {step_count} would start at timestep {timesteps[0]} of {timestep_count}, since DDIM's step "
            f"size is an integer. Pass a count that divides {timestep_count}, such as 50, 100 or 250."
        )
    levels = list(map(SolverStep, timesteps, alphas.tolist(), sigmas.tolist(), strict=True))
    levels = levels[-max(1, round(ddim_count * strength)) :]
    count = min(len(levels), max(1, round(step_count * strength)))
    low_noise_count = sum(level.sigma_t <= _MAX_FINAL_NOISE_RATIO * level.alpha_t for level in levels)
    last_index = max(count, len(levels) - max(0, low_noise_count - 1)) - 1
    # Each step advances by one level, plus a fraction of the skipped levels.
    skipped_counts = (last_index + 1 - count) * (1 - np.linspace(1, 0, count) ** _SPACING_EXPONENT)
    return [levels[index] for index in np.arange(count) + np.rint(skipped_counts).astype(int)]


def take_ddim_step(latents: Tensor, pred_original_sample: Tensor, start: SolverStep, end: SolverStep) -> Tensor:
    """Move `latents` from `start` to `end`, in either direction. For flow matching this is an Euler step."""
    return end.add_noise(pred_original_sample, (latents - start.alpha_t * pred_original_sample) / start.sigma_t)


def take_solver_step(
    noise_schedule: Sequence[SolverStep], latents: Tensor, pred_original_samples: Sequence[Tensor], second_order: bool
) -> Tensor:
    """Advance `latents` one step along `noise_schedule`. The last step ends at the clean latents.

    `pred_original_samples` holds one prediction for each step so far. `second_order` selects DPM-Solver++(2M)
    (Lu et al., 2022).
    """
    index, prediction = len(pred_original_samples) - 1, pred_original_samples[-1]
    if index == len(noise_schedule) - 1:
        return prediction
    if second_order and index:
        previous, current, following = (level.log_snr for level in noise_schedule[index - 1 : index + 2])
        slope = (following - current) / (2 * (current - previous))
        prediction = prediction + slope * (prediction - pred_original_samples[-2])
    return take_ddim_step(latents, prediction, noise_schedule[index], noise_schedule[index + 1])
