"""The solvers, guidance and the fast decoder, compared with diffusers and with an analytic denoiser."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler

from drivegaze import InputError
from vidsyn.backbones import load_backbone
from vidsyn.diffusion.guidance import ConditionedDenoiser
from vidsyn.diffusion.sampler import compute_diffedit_map, invert_latents, sample, sample_inverted
from vidsyn.diffusion.solver import get_noise_schedule
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.generation import offloading, prompt_cache
from vidsyn.generation.fast_decoder import create_fast_decoder
from vidsyn.generation.options import apply_options
from vidsyn.generation.regions import RegionBuilder, downsample_region

DATA_STD, SHAPE = 0.5, (1, 2, 3, 8, 8)
NOISE, SOURCE = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0))


def make_embeddings(mean):
    """Return the prompt embeddings that `gaussian_backbone` interprets as the data's `mean`."""
    return TextEmbeddings(torch.as_tensor(mean, dtype=torch.float32).expand(SHAPE), torch.ones(1, 1, dtype=torch.bool))


@pytest.fixture(scope="module")
def get_backbone(tiny):
    return cache(lambda name: load_backbone(tiny(name).settings))


@pytest.fixture(params=["unet3d", "cogvideox", "wan"])
def gaussian_backbone(request, get_backbone, monkeypatch):
    """The optimal noise, v or flow predictor for Gaussian data. It records the `batch_sizes` of its calls."""
    backbone, batch_sizes = get_backbone(request.param), []

    def forward(noisy, timesteps, prompt_embeds):
        if request.param == "wan":
            alpha_t, sigma_t = 1 - timesteps[0] / 1000, timesteps[0] / 1000
        else:
            alpha = backbone.scheduler.alphas_cumprod[timesteps[0]].float()
            alpha_t, sigma_t = alpha.sqrt(), (1 - alpha).sqrt()
        residual = (noisy - alpha_t * prompt_embeds.tokens) / ((alpha_t * DATA_STD) ** 2 + sigma_t**2)
        pred_original_sample, noise = prompt_embeds.tokens + alpha_t * DATA_STD**2 * residual, sigma_t * residual
        batch_sizes.append(len(noisy))
        return {
            "unet3d": noise,
            "cogvideox": alpha_t * noise - sigma_t * pred_original_sample,
            "wan": noise - pred_original_sample,
        }[request.param]

    monkeypatch.setattr(backbone, "forward", forward)
    monkeypatch.setattr(backbone, "batch_sizes", batch_sizes, raising=False)
    monkeypatch.setattr(backbone, "project_text", lambda prompt_embeds: {})
    return backbone


def get_sampling_settings(backbone, preset=None, **values):
    return apply_options(backbone.settings, {"preset": preset, "overrides": {"sampling": values}}).sampling


def test_fast_preset_approximates_exact_solution(gaussian_backbone):
    settings = get_sampling_settings(gaussian_backbone, "fast", guidance=1)
    first_step = get_noise_schedule(gaussian_backbone, settings, 1)[0]
    assert first_step.timestep == gaussian_backbone.get_sampling_levels(settings, 50).timesteps[0]
    exact = 2 + DATA_STD * (NOISE - 2 * first_step.alpha_t) / np.hypot(
        first_step.alpha_t * DATA_STD, first_step.sigma_t
    )
    fast_error = (
        sample(gaussian_backbone, NOISE, make_embeddings(2), make_embeddings(0), settings, None) - exact
    ).std()
    assert gaussian_backbone.batch_sizes == [1] * settings.steps
    # Every solver loses variance in its final step, so the tolerance includes the 50-step "paper" preset's error.
    paper_error = (
        sample(
            gaussian_backbone,
            NOISE,
            make_embeddings(2),
            make_embeddings(0),
            get_sampling_settings(gaussian_backbone, "paper", guidance=1),
            None,
        )
        - exact
    ).std()
    assert fast_error < max(paper_error, 0.1 * DATA_STD)


@torch.no_grad()
def test_second_order_solver_equals_diffusers(get_backbone):
    backbone = get_backbone("unet3d")
    settings, prompt_embeds = (
        get_sampling_settings(backbone, "fast", guidance=1),
        TextEmbeddings(torch.randn(1, 77, 16), torch.ones(1, 77)),
    )
    scheduler = DPMSolverMultistepScheduler.from_config(backbone.scheduler.config)
    scheduler.set_timesteps(
        timesteps=[int(solver_step.timestep) for solver_step in get_noise_schedule(backbone, settings, 1)]
    )
    latents = noise = torch.randn(1, 4, 2, 4, 6)
    for timestep in scheduler.timesteps:
        latents = scheduler.step(backbone(latents, timestep[None], prompt_embeds), timestep, latents).prev_sample
    assert torch.allclose(
        sample(backbone, noise, prompt_embeds, prompt_embeds, settings, None), latents, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("solver", ["ddim", "dpm++"])
def test_guidance_applies_only_to_first_steps(gaussian_backbone, solver):
    settings = get_sampling_settings(gaussian_backbone, solver=solver, steps=20, guided_share=0.6, strength=0.5)
    sample(gaussian_backbone, NOISE, make_embeddings(2), make_embeddings(0), settings, SOURCE)
    assert gaussian_backbone.batch_sizes == [2] * 6 + [1] * 4


def test_inversion_matches_exact_trajectory_and_shifts_source_to_new_prompt(gaussian_backbone):
    settings, source = (
        get_sampling_settings(gaussian_backbone, "paper", guidance=1, strength=0.9),
        2 + DATA_STD * SOURCE,
    )
    noise_schedule = get_noise_schedule(gaussian_backbone, settings, 0.9)
    exact = (
        2 * noise_schedule[0].alpha_t
        + np.hypot(noise_schedule[0].alpha_t * DATA_STD, noise_schedule[0].sigma_t) * SOURCE
    )
    assert (
        invert_latents(gaussian_backbone, source, make_embeddings(2), noise_schedule, False).latents[0] - exact
    ).std() < 0.1
    shift = sample_inverted(gaussian_backbone, make_embeddings(3), make_embeddings(2), settings, source) - source
    assert shift.std() < 1e-4 and 0.9 < shift.mean() < 1.01
    for preset in ("paper", "fast"):
        reconstruction = sample_inverted(
            gaussian_backbone,
            make_embeddings(2),
            make_embeddings(2),
            get_sampling_settings(gaussian_backbone, preset, guidance=9),
            source,
        )
        assert torch.allclose(reconstruction, source, atol=1e-4)


def test_diffedit_region_matches_prompt_difference_and_preserves_background(gaussian_backbone):
    settings, target_mean = (
        get_sampling_settings(gaussian_backbone, "paper", guidance=1, region_margin=0),
        torch.zeros(SHAPE),
    )
    target_mean[..., 2:5, 4:7] = 3
    diffedit_map = compute_diffedit_map(
        gaussian_backbone, make_embeddings(target_mean), make_embeddings(0), settings, SOURCE, [NOISE, -NOISE]
    )
    region = RegionBuilder((9, 64, 128), settings).build_from_diffedit_map(diffedit_map[0].numpy())
    expected = RegionBuilder((9, 64, 128), settings).build_from_box([4 / 8, 2 / 8, 7 / 8, 5 / 8])
    assert (region & expected).sum() / (region | expected).sum() > 0.9
    mask = torch.from_numpy(downsample_region(expected, SHAPE[2:]))[None, None]
    noised = sample(gaussian_backbone, NOISE, make_embeddings(3), make_embeddings(0), settings, SOURCE, mask)
    for edited in (
        noised,
        sample_inverted(gaussian_backbone, make_embeddings(3), make_embeddings(0), settings, SOURCE, mask),
    ):
        assert torch.equal(edited != SOURCE, target_mean > 0) and edited[target_mean > 0].mean() > 1


def test_unmasked_latents_equal_noised_source_at_every_step(gaussian_backbone, monkeypatch):
    settings, denoiser_inputs, forward = (
        get_sampling_settings(gaussian_backbone, "fast", guidance=1),
        [],
        gaussian_backbone.forward,
    )
    monkeypatch.setattr(
        gaussian_backbone,
        "forward",
        lambda noisy, *arguments: denoiser_inputs.append(noisy.clone()) or forward(noisy, *arguments),
    )
    sample(
        gaussian_backbone,
        NOISE,
        make_embeddings(3),
        make_embeddings(0),
        settings,
        SOURCE,
        (torch.arange(8) < 4).expand(1, 1, *SHAPE[2:]),
    )
    for noisy, solver_step in zip(
        denoiser_inputs, get_noise_schedule(gaussian_backbone, settings, settings.strength), strict=True
    ):
        assert torch.allclose(noisy[..., 4:], (solver_step.alpha_t * SOURCE + solver_step.sigma_t * NOISE)[..., 4:])


@torch.no_grad()
def test_cached_text_projection_matches_uncached_result(tiny_backbone, get_backbone, monkeypatch):
    backbone, call_counts = get_backbone(tiny_backbone.name), Counter()
    prompt_embeds = backbone.load_text_encoder().encode(["a crash", "snow"])
    latents = torch.randn(2, 2, backbone.denoiser.config.in_channels, 4 if "latte" in tiny_backbone.name else 3, 4, 6)
    times = torch.tensor([700, 100])
    expected = [backbone(noisy, time.expand(2), prompt_embeds) for noisy, time in zip(latents, times, strict=True)]
    original_forward = torch.nn.Linear.forward
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda layer, input: call_counts.update([layer]) or original_forward(layer, input)
    )
    assert torch.allclose(
        torch.stack(list(map(ConditionedDenoiser(backbone, prompt_embeds), latents, times))),
        torch.stack(expected),
        atol=1e-6,
    )
    projection_layers = {
        layer
        for text_layer in backbone.get_text_layers()
        for layer in text_layer.modules()
        if isinstance(layer, torch.nn.Linear)
    }
    assert projection_layers and projection_layers == {layer for layer, count in call_counts.items() if count == 1}
    assert not any("forward" in vars(layer) for layer in backbone.modules())


def test_fast_decoder_matches_original_decoder(get_backbone):
    autoencoder, latents = get_backbone("unet3d").load_autoencoder(), torch.randn(4, 5, 3, 5)
    expected, fast_decoder = autoencoder.decode(latents), create_fast_decoder(autoencoder)
    assert np.abs(np.int16(fast_decoder.decode(latents)) - expected).max() <= 1 < expected.std()
    assert any(isinstance(layer, torch.nn.ConvTranspose2d) for layer in fast_decoder.modules())
    assert np.array_equal(autoencoder.decode(latents), expected) and autoencoder.vae.encoder is not None


def test_large_text_encoder_never_shares_device_with_denoiser(get_backbone, monkeypatch):
    encoder, denoiser, moves = get_backbone("wan").load_text_encoder(), torch.nn.Identity(), []
    for name, module in (("encoder", encoder), ("denoiser", denoiser)):
        monkeypatch.setattr(module, "to", lambda device, name=name: moves.append(f"{name} {device}"))
    monkeypatch.setattr(offloading, "LARGE_ENCODER_BYTES", 0)
    monkeypatch.setattr(prompt_cache, "MAX_CACHED_PROMPTS", 3)
    placement = offloading.DevicePlacement(torch.device("cpu:0"), offload=False)
    cache = prompt_cache.PromptEmbeddingCache(encoder, placement)
    placement.activate_model(denoiser)
    cache.prefetch_prompts(["", "a", "b"])
    placement.activate_model(denoiser)
    assert torch.equal(cache.encode(["b", "a", ""]).tokens[:1], encoder.encode(["b"]).tokens)
    assert moves == ["denoiser cpu:0", "denoiser cpu", "encoder cpu:0", "encoder cpu", "denoiser cpu:0"]
    for prompt in "cab":  # "c" evicts "b", the least recently used prompt.
        cache.encode([prompt])
        placement.activate_model(denoiser)
    assert len(moves) == 1 + 3 * 4


@pytest.mark.parametrize("step_count", [501, 999])
def test_dpm_solver_rejects_too_many_steps(get_backbone, step_count):
    backbone = get_backbone("unet3d")
    assert len(get_noise_schedule(backbone, get_sampling_settings(backbone, "fast", steps=500), 1)) == 500
    with pytest.raises(InputError, match=f"--steps must be at most 500 .* got {step_count}"):
        get_noise_schedule(backbone, get_sampling_settings(backbone, "fast", steps=step_count), 1)
