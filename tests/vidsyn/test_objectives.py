"""The losses and the causal branch, on a tiny inflated model whose temporal layers are perturbed from the identity."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from scipy.spatial.distance import cosine
from scipy.special import log_softmax, rel_entr, softmax

import drivegaze
from helpers.batches import CPU, get_first_batch, perturb_parameters, prepare_trainer
from vidsyn.causal.branch import apply_intervention, average_by_latent_frame
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.rng import PerSampleGenerator
from vidsyn.settings import load_preset
from vidsyn.training.data.sampler import create_samplers
from vidsyn.training.objectives import Objective, compute_ara_terms


@pytest.fixture(scope="module")
def components(tmp_path_factory, study, preset):
    settings = load_preset(preset).apply_overrides({"train.prompt_dropout": 0})
    trainer, samplers = prepare_trainer(study / "dataset", settings, tmp_path_factory.mktemp("run"))
    backbone = perturb_parameters(trainer.backbone)

    def create_objective(stage):
        return Objective(stage, backbone, trainer.clip, trainer.text_hidden_size)

    batches, specs = (
        [get_first_batch(trainer, sampler) for sampler in samplers],
        [[sampler[0], sampler[1]] for sampler in samplers],
    )
    return SimpleNamespace(
        backbone=backbone,
        create_objective=create_objective,
        causal=create_objective(2).causal,
        batches=batches,
        specs=specs,
    )


def compute_reference(components, stage, index, prediction_type):
    """Compute one sample's (target, prediction, predicted noise) per direction from pixels, using only diffusers."""
    spec, backbone = components.specs[stage][index], components.backbone
    pixels = (
        torch.from_numpy(spec.window.example.clip.frames(spec.window.frames, (32, 48))).permute(0, 3, 1, 2) / 127.5 - 1
    )
    posterior = backbone.load_autoencoder().vae.encode(pixels).latent_dist
    generator = torch.Generator().manual_seed(spec.seed)
    posterior_noise, noise = (torch.randn(4, 4, 4, 6, generator=generator) for _ in range(2))
    timestep = (torch.rand((), generator=generator) * 1000).long()[None]
    latents = 0.18215 * (posterior.mean.transpose(0, 1) + posterior.std.transpose(0, 1) * posterior_noise)
    directions = [(latents, noise, spec.window.example.clip.prompt)]
    if stage == 1:
        directions.append((latents[:, [3, 2, 1, 0]], torch.randn(4, 4, 4, 6, generator=generator), "brake"))
    scheduler = DDPMScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012)
    text, results = backbone.load_text_encoder(), []
    for clean, added_noise, prompt in directions:
        noisy = scheduler.add_noise(clean[None], added_noise[None], timestep)
        ids = text.tokenizer(prompt, padding="max_length", truncation=True, return_tensors="pt").input_ids
        prediction = backbone.denoiser(noisy, timestep, text.model(ids).last_hidden_state).sample
        if prediction_type == "epsilon":
            results.append((added_noise[None], prediction, prediction))
        else:
            alpha = scheduler.alphas_cumprod[timestep]
            implied_clean = alpha.sqrt() * noisy - (1 - alpha).sqrt() * prediction
            implied_noise = (noisy - alpha.sqrt() * implied_clean) / (1 - alpha).sqrt()
            results.append(
                (scheduler.get_velocity(clean[None], added_noise[None], timestep), prediction, implied_noise)
            )
    return [[tensor.double().numpy().ravel() for tensor in result] for result in results]


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("stage", [0, 1])
@torch.no_grad()
def test_diffusion_losses_match_reference_computed_from_pixels(components, monkeypatch, stage, prediction_type):
    scheduler = components.backbone.scheduler
    monkeypatch.setattr(
        components.backbone, "scheduler", scheduler.from_config(scheduler.config, prediction_type=prediction_type)
    )
    expected = []
    for index in range(2):
        directions = compute_reference(components, stage, index, prediction_type)
        expected.append(sum(np.mean((target - prediction) ** 2) for target, prediction, _ in directions))
        expected[-1] += 0.2 * cosine(directions[0][2], directions[1][2]) if stage == 1 else 0
    assert components.create_objective(stage)(components.batches[stage])["loss"].tolist() == pytest.approx(
        expected, 1e-4
    )


@torch.no_grad()
def test_grounded_loss_matches_reference_computed_from_logits(components):
    logits, objective = [], components.create_objective(2)
    with objective.causal.head.register_forward_hook(lambda _, __, out: logits.append(out * 200) or logits[-1]):
        losses = objective(components.batches[2])
    expected = []
    for index, spec in enumerate(components.specs[2]):
        causal, background, intervened = (tensor[index].double().numpy() for tensor in logits)
        correct_index = spec.options.index(spec.window.example.clip.record.cause)
        ((noise, prediction, _),) = compute_reference(components, 2, index, "epsilon")
        terms = [
            -log_softmax(causal)[correct_index],
            -np.delete(log_softmax(background), correct_index).mean(),
            rel_entr(softmax(background), softmax(intervened)).sum(),
        ]
        expected.append([np.mean((noise - prediction) ** 2) + 0.3 * sum(terms), *terms])
    actual = [losses[name].mean().item() for name in ("loss", "xe_causal", "xe_background", "kl")]
    assert actual == pytest.approx(np.mean(expected, axis=0), 1e-4)
    assert actual[-1] > 1e-3


def test_denoiser_output_is_identical_with_and_without_causal_branch(components):
    outputs = []
    with components.backbone.denoiser.register_forward_hook(lambda _, __, out: outputs.append(out[0])):
        for stage in (2, 0):
            components.create_objective(stage)(components.batches[2])
    assert torch.equal(*outputs)


def test_ara_loss_has_gradients_for_scorers_gate_and_temporal_attention(components):
    objective = components.create_objective(2)
    objective.zero_grad()
    losses = objective(components.batches[2])
    (losses["xe_causal"] + losses["xe_background"] + losses["kl"]).mean().backward()
    trainable = {name: tensor for name, tensor in objective.named_parameters() if tensor.requires_grad}
    assert len(components.causal.blocks) == len(components.backbone.get_hook_points()) == 5
    for part in ("blocks.0.scorer", "blocks.4.scorer", "fusion", "transformer_in", "up_blocks.1.temp_attentions.1"):
        assert any(part in name for name in trainable)
    # A gradient as small as the rounding error would indicate that its terms cancel.
    assert [name for name, tensor in trainable.items() if tensor.grad is None or tensor.grad.abs().max() < 1e-9] == []


def select_tokens(components, gaze=None):
    batch, rng = components.batches[2], PerSampleGenerator([0, 1], CPU)
    with components.backbone.capture_features(components.backbone.get_hook_points(), None) as features:
        components.backbone(batch["moments"][:, :, 0].transpose(1, 2), torch.tensor([5, 5]), batch["prompt"])
    return components.causal.select_gated(
        features, batch["frame_tokens"].float(), batch["gaze"] if gaze is None else gaze, rng
    )


@torch.no_grad()
def test_selection_is_deterministic_top_quarter_per_frame(components):
    selection = select_tokens(components)
    scores = components.causal.blocks[-1].scorer(selection.tokens).squeeze(-1)
    assert torch.equal(selection.mask, (scores >= scores.sort().values[..., -4:-3]).float())
    assert (selection.mask.sum(dim=-1) == 4).all()
    assert torch.equal(select_tokens(components).mask, selection.mask)
    assert not torch.equal(select_tokens(components, 255 - components.batches[2]["gaze"]).tokens, selection.tokens)
    ratio = selection.compute_next_input() / selection.tokens / (1 + selection.mask[..., None])
    assert torch.allclose(ratio, ratio[:, :, :1, :1].expand_as(ratio), rtol=1e-4)
    assert selection.compute_next_input().square().mean() == pytest.approx(1, abs=1e-3)


@torch.no_grad()
def test_gate_matches_torch_gumbel_softmax_over_channels(components):
    frames, gaze = torch.randn(2, 1, 4, 16, 24)
    fusion = components.causal.fusion
    first, second = fusion.mix[0], fusion.mix[2]
    logits = (torch.cat([frames, gaze], -1) @ first.weight[..., 0].T + first.bias).relu() @ second.weight[
        ..., 0
    ].T + second.bias
    torch.manual_seed(1)
    expected = frames * torch.nn.functional.gumbel_softmax(logits, tau=0.3)
    torch.manual_seed(1)
    assert torch.allclose(fusion(frames, gaze, -torch.empty_like(logits).exponential_().log()), expected, atol=1e-5)
    noise = PerSampleGenerator([0], CPU).sample_gumbel([100_000])
    assert (noise.mean(), noise.var()) == pytest.approx((np.euler_gamma, np.pi**2 / 6), 0.03)


@torch.no_grad()
def test_permuting_answers_permutes_logits(components):
    batch, order, selection = components.batches[2], [3, 0, 4, 2, 1], select_tokens(components)
    shuffled = TextEmbeddings(*(tensor[:, order] for tensor in batch["options"]))
    before, after = (
        components.causal.compute_logits(selection, batch["question"], options, PerSampleGenerator([0, 1], CPU))
        for options in (batch["options"], shuffled)
    )
    for original, permuted in zip(before, after, strict=True):
        assert torch.allclose(original[:, order], permuted, atol=1e-6)
        assert not torch.allclose(original, permuted, atol=1e-4)
    correct_indices = torch.tensor([order.index(answer) for answer in batch["answer"]])
    torch.testing.assert_close(compute_ara_terms(after, correct_indices), compute_ara_terms(before, batch["answer"]))


@torch.no_grad()
def test_logits_use_only_their_token_set_and_ignore_padding(components):
    batch, selection = components.batches[2], select_tokens(components)
    question = TextEmbeddings(batch["question"].tokens, torch.arange(10).expand(2, -1) < 6)
    answers = components.causal.compute_logits(selection, question, batch["options"], PerSampleGenerator([0, 1], CPU))
    tokens = torch.nn.functional.layer_norm(selection.tokens, [24])
    unpadded = TextEmbeddings(*(tensor[:, :6] for tensor in question))
    for logits, mask_value in ((answers.causal, 1), (answers.background, 0)):
        expected = components.causal.head(
            tokens[selection.mask == mask_value].view(2, -1, 24), unpadded, batch["options"]
        )
        assert torch.allclose(logits, expected, atol=1e-6)
    assert not torch.allclose(answers.causal, answers.background, atol=1e-4)


def test_frames_are_averaged_in_causal_vae_groups():
    assert average_by_latent_frame(torch.arange(9.0)[None], 3).tolist() == [[0, 2.5, 6.5]]


def test_intervention_replaces_exactly_a_quarter_of_tokens():
    tokens = torch.full((3, 48, 5), 100.0)
    replaced = (apply_intervention(tokens, PerSampleGenerator([0, 1, 2], CPU)) != 100).all(dim=-1)
    assert replaced.sum(dim=1).tolist() == [12, 12, 12]
    assert not torch.equal(replaced[0], replaced[1])


def test_sampler_covers_clips_drops_prompts_and_shuffles_answers(study, preset):
    settings = load_preset(preset).apply_overrides({"train.steps": 1000})
    specs = list(*create_samplers(drivegaze.open(study / "dataset"), settings, [2]))
    assert len({spec.window.example.clip.clip_id for spec in specs[:5]}) == 5
    assert np.mean([spec.is_prompt_dropped for spec in specs]) == pytest.approx(0.1, abs=0.02)
    assert np.bincount([spec.answer for spec in specs]) / len(specs) == pytest.approx([0.2] * 5, abs=0.03)
    assert all(spec.options[spec.answer] == spec.window.example.clip.record.cause for spec in specs)
    assert all(len(set(spec.options)) == 5 and "a bus turns" not in spec.options for spec in specs)
