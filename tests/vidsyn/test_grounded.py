"""Causal token selection (CTS) supervised by gaze, edits of the selected tokens, and fine-tuning of such a run."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from scipy.ndimage import gaussian_filter
from scipy.special import rel_entr, softmax

import drivegaze
import vidsyn
from drivegaze import InputError
from drivegaze.video import read_frames
from helpers.batches import get_first_batch, perturb_parameters, prepare_trainer
from vidsyn.causal.gaze_losses import compute_gaze_distribution, compute_loss_weights
from vidsyn.causal.selection import TokenSelection
from vidsyn.pretrained import has_text_encoder
from vidsyn.settings import load_preset
from vidsyn.training.objectives import Objective

GROUNDED_OVERRIDES = {
    "causal.gate": False,
    "causal.grid": [4, 6],
    "causal.gaze_prior": 0.5,
    "causal.gaze_emphasis": 0.5,
}
GROUNDED_OVERRIDES |= {"causal.learning_rate": 1e-2, "sampling.editor": "local", "sampling.region": "tokens"}
GROUNDED_OVERRIDES |= {"sampling.strength": 0.75}


@pytest.fixture(scope="module")
def run(tmp_path_factory, study, preset):
    return vidsyn.train(
        study / "dataset", tmp_path_factory.mktemp("run"), preset=preset, overrides=GROUNDED_OVERRIDES
    ).parent


@pytest.fixture(scope="module")
def bus_window(study):
    clip = drivegaze.open(study / "dataset")["bus"]
    return clip.frames([5, 6, 7, 8]), clip.prompt


def compute_reference_fractions(maps, grid, spread):
    *batch_shape, height, width = maps.shape
    blurred = gaussian_filter(maps * 1.0, (spread[0] * height, spread[1] * width), mode="constant", axes=(-2, -1))
    mass = blurred.reshape(*batch_shape, grid[0], height // grid[0], grid[1], -1).sum(axis=(-3, -1))
    return mass / mass.sum(axis=(-2, -1), keepdims=True)


@pytest.mark.parametrize("seed", range(3))
def test_gaze_fractions_equal_blurred_gaze_and_weights_average_one(seed):
    rng = np.random.default_rng(seed)
    maps, spread = 255 * (rng.random((3, 60, 80)) > 0.998), rng.uniform(0.05, 0.2, 2)
    fractions = compute_gaze_distribution(torch.from_numpy(maps), (6, 4), spread)
    assert fractions.numpy() == pytest.approx(compute_reference_fractions(maps, (6, 4), spread), abs=1e-3)
    assert compute_loss_weights(fractions, 0.25).numpy() == pytest.approx(0.75 + 6 * fractions.numpy(), abs=1e-5)
    empty_fractions = compute_gaze_distribution(torch.zeros(60, 80), (6, 4), spread)
    assert not empty_fractions.any() and (compute_loss_weights(empty_fractions, 1) == 1).all()


@torch.no_grad()
def test_gaze_affects_loss_but_not_selection(study, preset, run, tmp_path):
    settings = load_preset(preset).apply_overrides(GROUNDED_OVERRIDES)
    trainer, (schedule,) = prepare_trainer(study / "dataset", settings, tmp_path, [2], run / "cache")
    objective, batch = (
        Objective(2, perturb_parameters(trainer.backbone), None, trainer.text_hidden_size),
        get_first_batch(trainer, schedule),
    )
    assert trainer.clip is None and not (run / "cache/tokens").exists()
    losses, selection, _ = objective.compute_grounded_losses(batch)
    fractions = compute_reference_fractions(batch["gaze"].numpy(), (4, 6), (0.14, 0.07))
    prior = rel_entr(fractions.reshape(2, 4, -1), softmax(selection.scores.numpy(), axis=-1)).sum(axis=-1).mean(axis=1)
    denoised = objective.backbone.denoise(*objective._sample_diffusion_inputs(batch, None)[0], batch["prompt"])
    errors = (denoised.prediction - denoised.target).square().mean(dim=1).numpy()
    mse = ((0.5 + 12 * fractions) * errors).mean(axis=(1, 2, 3))
    answer_loss = sum(losses[name].numpy() for name in ("xe_causal", "xe_background", "kl"))
    assert losses["gaze_prior"].numpy() == pytest.approx(prior, 0.02)
    assert losses["mse"].numpy() == pytest.approx(mse, 2e-3) != errors.mean(axis=(1, 2, 3))
    assert losses["loss"].numpy() == pytest.approx(mse + 0.3 * answer_loss + 0.5 * prior, 0.01)
    losses_without_gaze, selection_without_gaze, _ = objective.compute_grounded_losses(
        batch | {"gaze": torch.zeros_like(batch["gaze"])}
    )
    assert torch.equal(selection_without_gaze.scores, selection.scores) and not losses_without_gaze["gaze_prior"].any()


@pytest.mark.parametrize(("uses_neighbors", "expected_count"), [(False, 1), (True, 9)])
def test_token_score_receptive_field(uses_neighbors, expected_count):
    torch.manual_seed(0)
    block, features = TokenSelection(3, 8, 8, (5, 5), 6, uses_neighbors), torch.randn(1, 3, 5, 5, requires_grad=True)
    block(features, torch.zeros(1, 1, 25, 8), None).scores[0, 0, 12].backward()
    assert features.grad[0].any(dim=0).sum() == expected_count


def test_text_encoder_is_absent_only_if_index_lists_null(tmp_path):
    assert has_text_encoder(str(tmp_path)) and has_text_encoder("some/hub-id")
    for entry, expected in ((["transformers", "CLIPTextModel"], True), ([None, None], False)):
        (tmp_path / "model_index.json").write_text(json.dumps({"text_encoder": entry}))
        assert has_text_encoder(str(tmp_path)) is expected


def test_cts_uses_separate_learning_rate(study, run, tmp_path):
    options = {"start_from": run, "cache": run / "cache", "stage": 2, "steps": 1}
    after, before = (
        load_file(vidsyn.train(study / "dataset", tmp_path, **options)),
        load_file(run / "stage-2.safetensors"),
    )
    for prefix, learning_rate in (
        ("denoiser.", 1e-3),
        ("causal.", 1e-2),
    ):  # Adam's first update equals the learning rate.
        max_change = max(
            (weight - before[name]).abs().max() for name, weight in after.items() if name.startswith(prefix)
        )
        assert max_change == pytest.approx(learning_rate, 1e-3)


def test_learning_rates_decay_over_final_steps(study, run, tmp_path, monkeypatch):
    learning_rates, step = [], torch.optim.Adam.step
    monkeypatch.setattr(
        torch.optim.Adam,
        "step",
        lambda adam: (learning_rates.append([group["lr"] for group in adam.param_groups]), step(adam)),
    )
    options = {"start_from": run, "cache": run / "cache", "stage": 2, "steps": 6}
    vidsyn.train(study / "dataset", tmp_path, overrides={"train.decay_share": 0.5}, **options)
    assert np.array(learning_rates) == pytest.approx(np.outer([1, 1, 1, 1, 2 / 3, 1 / 3], [1e-3, 1e-2]))


def test_trained_selector_chooses_fixated_tokens(study, run, tmp_path):
    options = {"start_from": run, "cache": run / "cache", "stage": 2, "steps": 40}
    model = vidsyn.load(vidsyn.train(study / "dataset", tmp_path, **options))
    gaze_coverage = []
    for clip in drivegaze.open(study / "dataset").select("train"):
        fractions = compute_reference_fractions(clip.maps([5, 6, 7, 8], (32, 48)), (4, 6), (0.14, 0.07))
        gaze_coverage.append(fractions[model.causal_tokens(clip.frames([5, 6, 7, 8]), clip.prompt)].sum() / 4)
    assert np.mean(gaze_coverage) > 0.5  # A quarter of the tokens receives over half of the gaze.


def test_edit_changes_only_selected_tokens(run, bus_window):
    (frames, prompt), model = bus_window, vidsyn.load(run, overrides={"sampling.region_margin": 0})
    tokens = model.causal_tokens(frames, prompt, seed=3)
    edit = model.edit(frames, source_prompt=prompt, swap="bus:car", seed=3)
    assert tokens.shape == (4, 4, 6) and (tokens.sum(axis=(1, 2)) == 6).all()
    assert np.array_equal(edit.region[:, 6::12, 5::11], tokens)
    assert np.array_equal(edit.frames[~edit.region], frames[~edit.region]) and (edit.frames != frames).any()


def test_tokens_are_default_region_if_task_and_weights_support_them(study, run, bus_window, tmp_path):
    dataset, swap = study / "dataset", {"swap": "bus:car"}
    (entry,) = vidsyn.edit(run, dataset, tmp_path / "tokens", **swap)
    expected = vidsyn.load(run).edit(bus_window[0], source_prompt=bus_window[1], **swap).masks
    assert entry.region.origin == "tokens"
    assert np.array_equal(read_frames(tmp_path / "tokens" / entry.region.masks)[..., 0], expected)
    stage_1_weights = run / "stage-1.safetensors"
    assert vidsyn.edit(stage_1_weights, dataset, tmp_path / "early", **swap)[0].region.origin == "prompts"
    assert vidsyn.n2a(run, study / "clips/bus.mp4", tmp_path / "n2a", prompt="a car turns")[0].editor == "noise"
    (protocol_entry,) = vidsyn.edit(run, dataset, tmp_path / "protocol", protocol=True, split="train", limit=1)
    assert (protocol_entry.editor, protocol_entry.sampler.strength, entry.sampler.strength) == ("noise", 0.5, 0.75)
    with pytest.raises(InputError, match="cannot select tokens"):
        vidsyn.load(stage_1_weights).causal_tokens(bus_window[0])


def test_gated_run_rejects_token_selection(trained, bus_window):
    with pytest.raises(InputError, match=r"causal\.gate=false"):
        vidsyn.load(trained).causal_tokens(bus_window[0])


def test_backbone_trains_without_gate_and_edits_tokens(study, preset, tiny_backbone, tmp_path):
    overrides = tiny_backbone.overrides | GROUNDED_OVERRIDES | {"train.watch_every": 0}
    model = vidsyn.load(vidsyn.train(study / "dataset", tmp_path, preset=preset, overrides=overrides, stage=2))
    frames = read_frames(study / "clips/bus.mp4", range(model.settings.video.frames))
    edit = model.edit(frames, "a car turns", overrides={"sampling.region_margin": 0})
    assert edit.region.mean(axis=(1, 2)) == pytest.approx(0.25, abs=0.12)


def test_fine_tuning_loads_all_weights_and_resumes(study, run, tmp_path):
    dataset, before = study / "dataset", load_file(run / "stage-2.safetensors")
    overrides = {"train.learning_rate": 1e-7, "causal.learning_rate": 1e-7, "train.seed": 5}
    overrides |= {"train.split": "all", "causal.gaze_prior": 0.1}
    vidsyn.train(dataset, tmp_path, start_from=run, steps=2, stage=0, overrides=overrides)
    (tmp_path / "start.safetensors").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"start\.safetensors is missing"):
        vidsyn.train(dataset, tmp_path)
    (tmp_path / "moved").rename(tmp_path / "start.safetensors")
    with pytest.raises(InputError, match=r"causal\.width was 16"):
        vidsyn.train(dataset, tmp_path, overrides={"causal.width": 32})
    after = load_file(vidsyn.train(dataset, tmp_path))
    assert pd.read_json(tmp_path / "log.jsonl", lines=True).stage.tolist() == [0, 0, 1, 1, 2, 2]
    assert 0 < max((weight - before[name]).abs().max() for name, weight in after.items()) < 1e-5
    assert vidsyn.train(dataset, tmp_path, start_from=run) == tmp_path / "stage-2.safetensors"
    branch = load_file(vidsyn.train(dataset, tmp_path / "branch", start_from=tmp_path / "stage-1.safetensors"))
    assert all(torch.equal(weight, after[name]) for name, weight in branch.items())
    vidsyn.train(dataset, tmp_path, stage=2, steps=3, overrides={"causal.learning_rate": 1e-8})
    assert "causal.learning_rate was 1e-07" in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize("name", ["model.lora_rank", "causal.width"])
def test_fine_tuning_rejects_shape_change_before_writing(study, run, tmp_path, name):
    with pytest.raises(InputError, match=f"{name} was"):
        vidsyn.train(study / "dataset", tmp_path, start_from=run, overrides={name: 8})
    assert not list(tmp_path.glob("*.safetensors"))


def test_run_with_relative_model_path_is_relocatable(run, bus_window, tmp_path):
    record = json.loads((run / "run.json").read_text())
    shutil.copytree(record["settings"]["model"]["pretrained"], tmp_path / "base")
    record["settings"]["model"]["pretrained"] = "./base"
    (tmp_path / "run.json").write_text(json.dumps(record))
    shutil.copy(run / "stage-2.safetensors", tmp_path)
    assert np.array_equal(vidsyn.load(tmp_path).t2v("a car").frames, vidsyn.load(run).t2v("a car").frames)
