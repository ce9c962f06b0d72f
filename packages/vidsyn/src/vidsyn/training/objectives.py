"""The losses of the three training stages. Equation numbers refer to the paper."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, kl_div

from vidsyn.backbones.base import Backbone, DenoiserOutput, MaskCondition
from vidsyn.causal.branch import AnswerLogits, CausalBranch, average_by_latent_frame, get_selection_hook_points
from vidsyn.causal.gaze_losses import compute_gaze_distribution, compute_loss_weights, compute_prior_loss
from vidsyn.causal.selection import Selection
from vidsyn.checkpoints import add_key_prefix
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.encoders.vision import ClipFrameEncoder
from vidsyn.rng import PerSampleGenerator, seed_default_generator
from vidsyn.training.data.batches import Batch

Losses = dict[str, Tensor]
"""Tensors of shape (batch,). The mean of "loss" is minimized, and the other entries are its terms."""


class DiffusionInputs(NamedTuple):
    """The clean latents, the noise and the diffusion times, as `Backbone.denoise` takes them."""

    latents: Tensor
    noise: Tensor
    times: Tensor


def compute_squared_error(
    denoised: DenoiserOutput, weights: Tensor | float = 1, latent_mask: Tensor | None = None
) -> Tensor:
    """Return each sample's weighted mean squared error, restricted to `latent_mask` if that is not None."""
    if latent_mask is not None:
        weights = weights * latent_mask.float()
        weights = weights / weights.mean(dim=(1, 2, 3, 4), keepdim=True).clamp_min(1e-6)
    return (weights * (denoised.prediction - denoised.target).square()).flatten(1).mean(dim=1)


def compute_negative_similarity(forward: Tensor, backward: Tensor) -> Tensor:
    """Return L_NS of equation 4: one minus the cosine similarity of each sample's two predicted noises."""
    return 1 - cosine_similarity(forward.flatten(1), backward.flatten(1))


def compute_ara_terms(logits: AnswerLogits, correct_indices: Tensor) -> Losses:
    """Return the three accident reason answering (ArA) terms of equation 7, given the index of each correct answer."""
    answer_count = logits.causal.shape[1]
    uniform_over_incorrect = (torch.arange(answer_count, device=correct_indices.device) != correct_indices[:, None]) / (
        answer_count - 1
    )
    background, intervened = logits.background.log_softmax(dim=1), logits.intervened.log_softmax(dim=1)
    return {
        "xe_causal": cross_entropy(logits.causal, correct_indices, reduction="none"),
        "xe_background": cross_entropy(logits.background, uniform_over_incorrect, reduction="none"),
        "kl": kl_div(intervened, background, reduction="none", log_target=True).sum(dim=1),
    }


def _sample_latents(moments: Tensor, rng: PerSampleGenerator) -> Tensor:
    """Sample latents (batch, channels, latent frames, h, w) from the VAE's posterior `moments`."""
    mean, std = moments.permute(2, 0, 3, 1, 4, 5)
    return mean + std * rng.sample_normal(mean.shape[1:])


class Objective(nn.Module):
    """A stage's loss. It contains all trainable modules, because DDP synchronizes only the module that it wraps."""

    def __init__(self, stage: int, backbone: Backbone, clip: ClipFrameEncoder | None, text_hidden_size: int) -> None:
        super().__init__()
        self.stage, self.backbone, self.settings = stage, backbone, backbone.settings
        backbone.requires_grad_(False)
        for parameter in backbone.get_stage_parameters(stage).values():
            parameter.requires_grad_(True)
        self.hook_points, self.causal = get_selection_hook_points(backbone), None
        if self.settings.uses_grounding(stage):
            channels, clip = (
                [point.channels for point in self.hook_points],
                clip if self.settings.uses_gate(stage) else None,
            )
            with seed_default_generator(self.settings.train.seed):
                self.causal = CausalBranch(channels, clip, text_hidden_size, self.settings.causal)

    def get_trainable_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that this stage trains."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's groups, in parameter order.

        Causal token selection (CTS) and grounding (CTG) start untrained, so they have their own learning rate.
        """
        rate = self.settings.train.learning_rate
        groups = [
            {"params": [parameter for parameter in self.backbone.parameters() if parameter.requires_grad], "lr": rate}
        ]
        if self.causal:
            groups.append({"params": list(self.causal.parameters()), "lr": self.settings.causal.learning_rate or rate})
        return groups

    def get_stored_weights(self) -> dict[str, Tensor]:
        """Return the tensors of the stage's weights file, by stored name."""
        causal = dict(self.causal.named_parameters()) if self.causal else {}
        return add_key_prefix("denoiser", self.backbone.get_trainable_parameters()) | add_key_prefix("causal", causal)

    def get_blocks(self) -> list[nn.Module]:
        """Return the layers that are checkpointed and compiled individually."""
        return [*self.backbone.get_blocks(), *(self.causal.get_blocks() if self.causal else [])]

    def forward(self, batch: Batch, rng: PerSampleGenerator | None = None) -> Losses:
        """Return the losses of `batch`. `rng` defaults to a generator of the batch's seeds."""
        if self.causal:
            return self.compute_grounded_losses(batch, rng=rng)[0]
        inputs, rng = self._sample_diffusion_inputs(batch, rng)
        if self.settings.uses_rpfd(self.stage):
            return self._compute_rpfd_losses(batch, inputs, rng)
        control, latent_mask = self._build_condition(batch, inputs.latents)
        mse = compute_squared_error(
            self.backbone.denoise(*inputs, batch["prompt"], control), 1, latent_mask
        )  # equation 3
        return {"loss": mse, "mse": mse}

    def compute_grounded_losses(
        self, batch: Batch, time: float | None = None, rng: PerSampleGenerator | None = None
    ) -> tuple[Losses, Selection, AnswerLogits]:
        """Return the losses of equation 8, the token selection and the answer logits.

        `time` in [0, 1) fixes the noise level.
        """
        assert self.causal is not None
        inputs, rng = self._sample_diffusion_inputs(batch, rng)
        if time is not None:
            inputs = inputs._replace(times=torch.full_like(inputs.times, time))
        control, latent_mask = self._build_condition(batch, inputs.latents)
        with self.backbone.capture_features(self.hook_points, inputs.latents.shape) as features:
            denoised = self.backbone.denoise(*inputs, batch["prompt"], control)
        if self.causal.has_gate:
            selection = self.causal.select_gated(features, batch["frame_tokens"], batch["gaze"], rng)
        else:
            selection = self.causal.select_ungated(features, len(inputs.latents))
        answers = self.causal.compute_logits(selection, batch["question"], batch["options"], rng)
        settings, (frames, *size) = self.settings.causal, inputs.latents.shape[2:]

        def compute_gaze_on_grid(grid: Sequence[int]) -> Tensor:
            return compute_gaze_distribution(
                average_by_latent_frame(batch["gaze"].float(), frames), grid, settings.gaze_spread
            )

        weights = (
            compute_loss_weights(compute_gaze_on_grid(size), settings.gaze_emphasis)[:, None]
            if settings.gaze_emphasis
            else 1
        )
        mse, terms = compute_squared_error(denoised, weights, latent_mask), compute_ara_terms(answers, batch["answer"])
        # CTS could read the entity's position from a mask around it, so such samples do not supervise the selection.
        is_supervised = ~batch["reveals_entity"] if "reveals_entity" in batch else 1
        terms = {name: term * is_supervised for name, term in terms.items()}
        loss = mse + self.settings.train.ara_weight * sum(terms.values())
        if settings.gaze_prior:
            terms["gaze_prior"] = (
                compute_prior_loss(selection.scores, compute_gaze_on_grid(self.causal.grid).flatten(2)) * is_supervised
            )
            loss = loss + settings.gaze_prior * terms["gaze_prior"]
        return {"loss": loss, "mse": mse, **terms}, selection, answers

    def _build_condition(self, batch: Batch, latents: Tensor) -> MaskCondition | tuple[None, None]:
        """Return the mask condition of `latents`. If they outnumber the masks, their second half is time-reversed."""
        if "mask" not in batch:
            return None, None
        masks, is_doubled = batch["mask"], len(latents) > len(batch["mask"])
        if "source_latents" in batch:
            latents = batch["source_latents"]
            latents = torch.cat([latents, batch["backward_source_latents"]]) if is_doubled else latents
        return self.backbone.build_condition(latents, torch.cat([masks, masks.flip(1)]) if is_doubled else masks)

    def _sample_diffusion_inputs(
        self, batch: Batch, rng: PerSampleGenerator | None
    ) -> tuple[DiffusionInputs, PerSampleGenerator]:
        rng = rng or PerSampleGenerator(batch["seed"].tolist(), batch["moments"].device)
        latents = _sample_latents(batch["moments"], rng)
        return DiffusionInputs(latents, rng.sample_normal(latents.shape[1:]), rng.sample_uniform(())), rng

    def _compute_rpfd_losses(self, batch: Batch, inputs: DiffusionInputs, rng: PerSampleGenerator) -> Losses:
        """Return the RPFD losses of equation 4. Both directions share a batch and a timestep, but not their noise."""
        latents, noise, times = inputs
        backward_noise = rng.sample_normal(noise.shape[1:])
        backward = _sample_latents(batch["backward_moments"], rng) if "backward_moments" in batch else latents.flip(2)
        both_latents = torch.cat([latents, backward])
        control, latent_mask = self._build_condition(batch, both_latents)
        denoised = self.backbone.denoise(
            both_latents,
            torch.cat([noise, backward_noise]),
            times.repeat(2),
            TextEmbeddings.cat([batch["prompt"], batch["backward_prompt"]]),
            control,
        )
        mse, mse_backward = compute_squared_error(denoised, 1, latent_mask).chunk(2)
        similarity = compute_negative_similarity(
            *(denoised.noise * (1 if latent_mask is None else latent_mask)).chunk(2)
        )
        loss = mse + mse_backward + self.settings.train.rpfd_weight * similarity
        return {"loss": loss, "mse": mse, "mse_backward": mse_backward, "negative_similarity": similarity}
