"""Mask conditioning in generation and training, on tiny checkpoints, with diffusers as the oracle."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import DiffusionPipeline, UniPCMultistepScheduler, WanVACEPipeline
from safetensors.torch import load_file

import drivegaze
import vidsyn
from drivegaze import InputError
from helpers.batches import perturb_parameters, prepare_trainer
from helpers.tiny_models import MASKED_BACKBONES, write_wan_lora
from vidsyn.backbones import load_backbone
from vidsyn.rng import PerSampleGenerator
from vidsyn.settings import load_preset
from vidsyn.training import memory
from vidsyn.training.data.cache_plan import load_encoders
from vidsyn.training.data.masks import sample_mask
from vidsyn.training.data.sampler import create_samplers
from vidsyn.training.objectives import Objective

PROMPT, NEGATIVE_PROMPT = "a cyclist turns", "snow, rain"
TINY_VIDEO = {"video.frames": 9, "video.height": 32, "video.width": 48}


@pytest.fixture(params=MASKED_BACKBONES)
def masked_model(request, tiny):
    return tiny(request.param)


def create_frames(frame_count, seed=0, size=(32, 48)):
    return np.random.default_rng(seed).integers(0, 256, (frame_count, *size, 3), np.uint8)


def create_moving_mask(frame_count):
    mask = np.zeros((frame_count, 32, 48), bool)
    for index in range(frame_count):
        mask[index, 5:22, 3 + 2 * index : 20 + 2 * index] = True
    return mask


def run_vace_pipeline(pipeline, frames, mask, seed, **options):
    """The pipeline does not blank the masked pixels itself."""
    video = torch.from_numpy(np.where(mask[..., None], 0.5, frames / 255)).float().permute(0, 3, 1, 2)[None]
    masks = torch.from_numpy(mask).float()[None, :, None].expand(-1, -1, 3, -1, -1)
    noise = PerSampleGenerator([seed], torch.device("cpu")).sample_normal((16, 3, 4, 6))
    pipeline.set_progress_bar_config(disable=True)
    shape = {"num_frames": 9, "height": 32, "width": 48}
    return 255 * pipeline(PROMPT, video=video, mask=masks, latents=noise, **shape, **options).frames[0]


@pytest.mark.parametrize("has_lora", [False, True])
def test_wan_vace_equals_upstream_pipeline(tiny, tmp_path, has_lora):
    directory, frames, mask = tiny("wan-vace").settings.model.pretrained, create_frames(9), create_moving_mask(9)
    pipeline, options = WanVACEPipeline.from_pretrained(directory), {"overrides": TINY_VIDEO, "device": "cpu"}
    pipeline.scheduler = UniPCMultistepScheduler.from_config(pipeline.scheduler.config, flow_shift=8.0)
    pipeline_arguments = {"num_inference_steps": 3, "guidance_scale": 5.0, "negative_prompt": NEGATIVE_PROMPT}
    without_lora = expected = run_vace_pipeline(pipeline, frames, mask, 7, **pipeline_arguments)
    if has_lora:
        options |= {"lora": write_wan_lora(tmp_path / "lora.safetensors"), "lora_scale": 0.6}
        pipeline.load_lora_weights(options["lora"], adapter_name="distilled")
        pipeline.set_adapters("distilled", 0.6)
        expected = run_vace_pipeline(pipeline, frames, mask, 7, **pipeline_arguments)
        assert np.abs(expected - without_lora).max() > 2
    model = vidsyn.load(directory, steps=3, flow_shift=8, negative_prompt=NEGATIVE_PROMPT, **options)
    result = model.edit(frames, PROMPT, mask=mask, seed=7)
    assert np.abs(result.model_output - expected).max() < 0.6
    assert np.array_equal(result.frames[~mask], frames[~mask]) and result.fps == 16


@pytest.mark.parametrize("size", [(32, 48), (70, 90), (21, 33)])
def test_masked_pixels_do_not_affect_wan_vace(tiny, size):
    model = vidsyn.load(tiny("wan-vace").settings.model.pretrained, steps=2, overrides=TINY_VIDEO, device="cpu")
    frames, box = create_frames(9, size=size), (0.3, 0.3, 0.55, 0.6)
    result = model.edit(frames, PROMPT, box=box)
    other_frames, region = create_frames(9, 1, size), result.region[..., None]
    changed_inside = model.edit(np.where(region, other_frames, frames), PROMPT, box=box)
    changed_outside = model.edit(np.where(region, frames, other_frames), PROMPT, box=box)
    assert np.array_equal(changed_inside.model_output, result.model_output)
    assert not np.array_equal(changed_outside.model_output, result.model_output)


def test_masked_unet_equals_ddim_with_unmasked_latents_overwritten(tiny):
    source = tiny("masked-unet3d")
    model = vidsyn.VideoModel(source.settings.apply_overrides({"sampling.guidance": 1}), None, torch.device("cpu"))
    frames, mask = create_frames(4), np.zeros((4, 32, 48), bool)
    mask[:, 8:24, 9:30] = True
    is_generated = torch.zeros(1, 1, 4, 4, 6, dtype=torch.bool)
    is_generated[..., 1:3, 1:4] = True
    source_latents, embeds = model.autoencoder.encode(frames)[None], model.prompt_cache.encode([PROMPT]).tokens
    latents = noise = PerSampleGenerator([0], torch.device("cpu")).sample_normal(source_latents.shape[1:])
    scheduler = type(model.backbone.scheduler).from_config(model.backbone.scheduler.config, set_alpha_to_one=True)
    scheduler.set_timesteps(4)
    for timestep in scheduler.timesteps:
        latents = torch.where(is_generated, latents, scheduler.add_noise(source_latents, noise, timestep))
        model_input = torch.cat([latents, ~is_generated * 1.0, source_latents * ~is_generated], dim=1)
        latents = scheduler.step(
            model.backbone.denoiser(model_input, timestep, embeds).sample, timestep, latents
        ).prev_sample
    expected = model.autoencoder.decode(torch.where(is_generated, latents, source_latents)[0])
    assert np.abs(np.int16(model.edit(frames, PROMPT, mask=mask).model_output) - expected).max() <= 1


def test_run_and_export_edit_identically_without_region(masked_model, tmp_path):
    run = masked_model.run()
    log = pd.read_json(run / "log.jsonl", lines=True)
    assert log.stage.tolist() == [0, 0, 1, 1, 2, 2] and (log.gradient_norm > 0).all()
    frames = create_frames(masked_model.settings.video.frames)
    export = vidsyn.export(run, tmp_path / "export")
    from_run, from_export = (
        vidsyn.load(model, device="cpu").edit(frames, source_prompt="a car turns", swap="car:truck")
        for model in (run, export)
    )
    assert np.array_equal(from_run.region, from_export.region) and (from_run.frames != frames).any()
    assert np.abs(np.int16(from_run.frames) - from_export.frames).max() <= 1
    local_paths = [str(tmp_path.parent).encode()]
    assert not [path for path in export.rglob("*.json") if any(text in path.read_bytes() for text in local_paths)]
    if masked_model.name == "wan-vace":
        mask, pipeline_arguments = create_moving_mask(9), {"num_inference_steps": 4, "guidance_scale": 9.0}
        expected = run_vace_pipeline(DiffusionPipeline.from_pretrained(export), frames, mask, 0, **pipeline_arguments)
        assert (
            np.abs(vidsyn.load(run, device="cpu").edit(frames, PROMPT, mask=mask).model_output - expected).max() < 0.6
        )


def test_training_from_export_loads_its_token_selection(study, preset, tiny, tmp_path):
    source = tiny("masked-unet3d")
    export = vidsyn.export(source.run(), tmp_path / "export")
    overrides = source.overrides | {
        "model.pretrained": str(export),
        "train.learning_rate": 1e-8,
        "train.watch_every": 0,
    }
    trained = load_file(vidsyn.train(study / "dataset", tmp_path / "run", preset=preset, stage=2, overrides=overrides))
    pretrained = load_file(export / "causal.safetensors")
    assert pretrained and all(torch.allclose(trained[name], weight, atol=1e-6) for name, weight in pretrained.items())


def test_entity_mask_does_not_supervise_selection(study, masked_model, tmp_path):
    trainer, (schedule,) = prepare_trainer(
        study / "dataset", masked_model.settings, tmp_path, [2], masked_model.run() / "cache"
    )
    objective = Objective(2, perturb_parameters(trainer.backbone), None, trainer.text_hidden_size)
    batch = torch.utils.data.default_collate([trainer.features.load_sample(schedule[0])] * 2)
    if frames := [*batch.pop("source_frames", ())]:
        latents = trainer.backbone.encode_source(trainer.autoencoder, frames[0], batch["mask"][0])
        batch["source_latents"] = torch.stack([latents] * 2)
    losses = objective(batch | {"reveals_entity": torch.tensor([True, False])})
    assert losses["loss"][0] == losses["mse"][0] == losses["mse"][1] < losses["loss"][1]
    losses["loss"][0].backward()
    assert not any(weight.grad.any() for weight in objective.causal.parameters())


@pytest.mark.parametrize("has_boxes", [True, False])
def test_training_masks_follow_boxes_or_gaze(study, tiny, tmp_path, has_boxes):
    (tmp_path / "boxes.csv").write_text("clip_id,x0,y0,x1,y1\ncar,0.75,0.0,1.0,0.25\n")
    overrides = {"train.boxes": str(tmp_path / "boxes.csv") if has_boxes else "", "train.steps": 100}
    settings = tiny("masked-unet3d").settings.apply_overrides(overrides)
    (schedule,) = create_samplers(drivegaze.open(study / "dataset"), settings, [0])
    masks = [(sample_spec, *sample_mask(sample_spec, settings)) for sample_spec in schedule]
    assert np.mean([reveals_entity for *_, reveals_entity in masks]) == pytest.approx(0.75, abs=0.08)
    gaze_coverage = []
    for sample_spec, mask, reveals_entity in masks:
        clip = sample_spec.window.example.clip
        if not reveals_entity:
            assert mask[-1].all() and np.array_equal(mask.all(axis=(1, 2)), mask.any(axis=(1, 2)))
        elif has_boxes and clip.clip_id == "car":
            assert mask[:, :8, 36:].all() and not mask[:, 20:, :20].any()
        else:
            maps = clip.maps(sample_spec.window.frames, (32, 48))
            gaze_coverage.append(maps[mask].sum() / maps.sum() / mask.mean())
    assert np.mean(gaze_coverage) > 1.1
    assert sample_mask(replace(schedule[0], is_unmasked=True), settings).mask.all()


def test_unusable_training_boxes_are_rejected(study, preset, tiny, tmp_path):
    (tmp_path / "boxes.csv").write_text("clip_id,x0,y0,x1,y1\nother,0.75,0.0,1.0,0.25\n")
    boxes = {"train.boxes": str(tmp_path / "boxes.csv")}
    for overrides, message in ((boxes, "not mask-conditioned"), (tiny("masked-unet3d").overrides | boxes, "no box")):
        with pytest.raises(InputError, match=message):
            vidsyn.train(study / "dataset", tmp_path / "run", preset=preset, overrides=overrides)


@pytest.fixture
def published_vace(samples, tmp_path):
    """Return the overrides that give `wan-vace` the published configuration, without weights."""
    directory = shutil.copytree(samples / "backbones/wan2.1-t2v-1.3b", tmp_path / "vace", copy_function=shutil.copyfile)
    config = json.loads((directory / "transformer/config.json").read_text())
    config |= {"_class_name": "WanVACETransformer3DModel", "vace_layers": list(range(0, 30, 2)), "vace_in_channels": 96}
    (directory / "transformer/config.json").write_text(json.dumps(config))
    return {"model.pretrained": str(directory)}


@pytest.mark.filterwarnings("ignore:.*meta")
def test_wan_vace_step_runs_at_published_size(published_vace):
    settings = load_preset("wan-vace").apply_overrides(published_vace)
    with torch.device("meta"):
        backbone = load_backbone(settings)
        encoders = load_encoders(backbone, [2], torch.float32)
        objective = Objective(2, backbone, None, encoders.text.hidden_size)
        objective(memory.create_zero_batch(settings, 2, encoders, 2))["loss"].mean().backward()
    assert all(weight.grad is not None for weight in objective.get_trainable_parameters())
    assert sum(weight.numel() for name, weight in backbone.named_parameters() if ".lora_" not in name) == 2_153_972_032


@pytest.mark.filterwarnings("ignore:.*meta")
@pytest.mark.thorough
def test_wan_vace_fits_16_gb_with_offloading(published_vace):
    estimate = vidsyn.estimate_generation("wan-vace", overrides=published_vace, device="cpu")
    assert estimate.dtype == torch.bfloat16 and estimate.is_within(16 * 10**9, offload=True)
    assert estimate.get_peak_bytes(offload=True) >= estimate.text_encoder_bytes == 2 * 5_680_910_336
