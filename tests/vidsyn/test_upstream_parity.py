"""Every backbone compared with upstream diffusers, on tiny checkpoints with random weights."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import (
    AnimateDiffPipeline,
    AutoencoderKL,
    DDIMScheduler,
    DiffusionPipeline,
    LatteTransformer3DModel,
    TextToVideoSDPipeline,
    UNet2DConditionModel,
    UNet3DConditionModel,
    UNetMotionModel,
)
from diffusers.models.attention_processor import Attention
from safetensors.torch import load_file
from transformers import AutoTokenizer, CLIPTextModel

import vidsyn
from drivegaze import InputError
from helpers.tiny_models import generate_videos
from vidsyn import checkpoints
from vidsyn.backbones import load_backbone
from vidsyn.backbones.sparse_causal import SparseCausalProcessor
from vidsyn.diffusion.sampler import sample
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.generation.model import VideoModel
from vidsyn.runs import Run
from vidsyn.weights import compute_weights_digest

PROMPT = " A Cyclist  turns, and is hit."
UPSTREAM_BACKBONES = ["unet3d", "unet-motion", "latte", "cogvideox", "wan"]


def generate_with_vidsyn(backbone, prompts=(PROMPT,)):
    """Return the initial noise and the generated frames of the first of `prompts`."""
    autoencoder, text_encoder = backbone.load_autoencoder(), backbone.load_text_encoder()
    shape = (len(prompts), *autoencoder.get_latent_shape(backbone.settings.video))
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    latents = sample(
        backbone, noise, text_encoder.encode(prompts), text_encoder.encode([""]), backbone.settings.sampling, None
    )
    return noise[:1], autoencoder.decode(latents[0]).astype(float)


def generate_with_pipeline(pipeline, backbone, noise):
    noise = noise.transpose(1, 2) if backbone.settings.model.backbone == "cogvideox" else noise
    pipeline.set_progress_bar_config(disable=True)
    return 255 * pipeline(prompt=PROMPT, latents=noise, output_type="np", **backbone.get_pipeline_arguments()).frames[0]


def load_trained_backbone(run):
    """Load the stage 2 weights of `run` without merging LoRA, as in training."""
    backbone = load_backbone(Run(run).read().settings)
    weights = checkpoints.add_key_prefix("denoiser", backbone.get_trainable_parameters())
    checkpoints.load(run / "stage-2.safetensors", compute_weights_digest(backbone.get_frozen_parameters()), weights)
    return backbone


def write_video_unet(model, directory):
    """Write an upstream pipeline whose temporal layers are not the identity, as in a pretrained video model."""
    name, is_unet3d = model.settings.model.pretrained, model.name == "unet3d"
    unet = (UNet3DConditionModel if is_unet3d else UNetMotionModel).from_config(
        load_backbone(model.settings).denoiser.config
    )
    components = {
        "vae": AutoencoderKL.from_pretrained(name, subfolder="vae"),
        "text_encoder": CLIPTextModel.from_pretrained(name, subfolder="text_encoder"),
        "tokenizer": AutoTokenizer.from_pretrained(name, subfolder="tokenizer"),
        "scheduler": DDIMScheduler.from_pretrained(name, subfolder="scheduler", clip_sample=False),
        "unet": unet,
    }
    (
        TextToVideoSDPipeline(**components) if is_unet3d else AnimateDiffPipeline(**components, motion_adapter=None)
    ).save_pretrained(directory)
    return str(directory)


def test_stage_updates_exactly_its_trainable_weights(tiny_backbone):
    run = tiny_backbone.run()
    log = pd.read_json(run / "log.jsonl", lines=True)
    assert log.stage.tolist() == [0, 0, 1, 1, 2, 2] and (log.gradient_norm > 0).all()
    backbone = load_backbone(tiny_backbone.settings)
    before = checkpoints.add_key_prefix("denoiser", backbone.get_trainable_parameters())
    for stage in range(3):
        after = load_file(run / f"stage-{stage}.safetensors")
        updated_names = {
            name for name in before if name.startswith("denoiser") and not torch.equal(before[name], after[name])
        }
        assert updated_names == set(checkpoints.add_key_prefix("denoiser", backbone.get_stage_parameters(stage)))
        before = after


@pytest.mark.parametrize("name", UPSTREAM_BACKBONES)
def test_sampler_equals_upstream_pipeline(tiny, tmp_path, name):
    model, components = tiny(name), {}
    directory = write_video_unet(model, tmp_path) if "unet" in name else model.settings.model.pretrained
    if name == "latte":
        components["transformer"] = LatteTransformer3DModel.from_pretrained(
            directory, subfolder="transformer", video_length=4
        )
    backbone = load_backbone(model.settings.apply_overrides({"model.pretrained": directory}))
    # A longer prompt in the batch must not affect the first one's video.
    noise, frames = generate_with_vidsyn(backbone, [PROMPT, "a much longer prompt than the first one of this batch"])
    assert (
        np.abs(
            frames - generate_with_pipeline(DiffusionPipeline.from_pretrained(directory, **components), backbone, noise)
        ).max()
        < 0.6
    )
    assert np.abs(frames - generate_with_vidsyn(backbone, ["snow", "rain"])[1]).max() > 2


def test_exported_pipeline_reproduces_vidsyn_output(tiny_backbone, tmp_path, monkeypatch):
    run, export_directory = tiny_backbone.run(), tmp_path / "export"
    backbone, has_custom_code = load_trained_backbone(run), tiny_backbone.name == "tune-a-video"
    noise, frames = generate_with_vidsyn(backbone)
    pipeline = DiffusionPipeline.from_pretrained(
        vidsyn.export(run, export_directory), trust_remote_code=has_custom_code
    )
    assert np.abs(frames - generate_with_pipeline(pipeline, backbone, noise)).max() < 0.6
    assert np.abs(frames - generate_with_vidsyn(load_backbone(tiny_backbone.settings))[1]).max() > 2
    assert not any(type(component).__module__.startswith("vidsyn") for component in pipeline.components.values())
    stored_names = [name for path in export_directory.glob("*/*.safetensors") for name in load_file(path)]
    assert not [name for name in stored_names if re.search("lora|base_layer|scorer|fusion", name)]
    reloaded = load_backbone(tiny_backbone.settings.apply_overrides({"model.pretrained": str(export_directory)}))
    assert not reloaded.new_weights and np.abs(frames - generate_with_vidsyn(reloaded)[1]).max() <= 1
    if has_custom_code:  # Loading must fail rather than omit the custom attention.
        with pytest.raises(ValueError, match="trust_remote_code"):
            DiffusionPipeline.from_pretrained(export_directory)
    monkeypatch.chdir(export_directory)
    example = {}
    exec(re.search("```python(.*?)```", (export_directory / "README.md").read_text(), re.DOTALL)[1], example)
    assert len(example["frames"]) == len(frames)


def test_model_trained_from_scratch_exports_converted_clip(study, preset, tmp_path):
    sizes = {"block_out_channels": [32], "attention_head_dim": 8, "cross_attention_dim": 16, "layers_per_block": 1}
    blocks = {"down_block_types": ["CrossAttnDownBlock3D"], "up_block_types": ["CrossAttnUpBlock3D"]}
    overrides = {"model.pretrained": "", "model.vae": str(preset.parent / "sd/vae"), "model.denoiser": sizes | blocks}
    vidsyn.train(study / "dataset", tmp_path / "run", preset=preset, stage=2, steps=1, overrides=overrides)
    backbone = load_trained_backbone(tmp_path / "run")
    pipeline = DiffusionPipeline.from_pretrained(vidsyn.export(tmp_path / "run", tmp_path / "export"))
    tokens, _ = pipeline.encode_prompt(PROMPT, "cpu", 1, False)
    assert torch.allclose(tokens, backbone.load_text_encoder().encode([PROMPT]).tokens, atol=1e-5)
    noise, frames = generate_with_vidsyn(backbone)
    assert np.abs(frames - generate_with_pipeline(pipeline, backbone, noise)).max() < 0.6


def test_export_never_overwrites_and_resumes_after_interruption(trained, tmp_path):
    index = vidsyn.export(trained, tmp_path / "out") / "model_index.json"
    expected_files = {path: path.read_bytes() for path in index.parent.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="other weights"):
        vidsyn.export(trained / "stage-0.safetensors", index.parent)
    with pytest.raises(InputError, match="did not write"):
        vidsyn.export(trained, tmp_path)
    index.unlink()
    (index.parent / "unet/config.json").unlink()
    for _ in range(2):
        vidsyn.export(trained, index.parent)
        assert {path: path.read_bytes() for path in index.parent.rglob("*") if path.is_file()} == expected_files
    assert json.loads(index.read_text())["_class_name"] == "TextToVideoSDPipeline"


@pytest.mark.parametrize("name", ["unet3d", "unet-motion"])
@torch.no_grad()
def test_inflated_model_equals_2d_model_until_trained(tiny, name):
    model = tiny(name)
    unet_2d = UNet2DConditionModel.from_pretrained(model.settings.model.pretrained, subfolder="unet")
    latents, time, prompt_embeds = (
        torch.randn(2, 4, 4, 4, 6),
        torch.tensor([300, 700]),
        TextEmbeddings(torch.randn(2, 77, 16), None),
    )
    expected = torch.stack([unet_2d(frame, time, prompt_embeds.tokens).sample for frame in latents.unbind(2)], dim=2)
    untrained, trained = load_backbone(model.settings), load_trained_backbone(model.run())
    assert torch.allclose(untrained(latents, time, prompt_embeds), expected, atol=1e-5)
    before, after = (
        (backbone(latents.flip(2), time, prompt_embeds).flip(2) - backbone(latents, time, prompt_embeds)).abs().max()
        for backbone in (untrained, trained)
    )
    assert before < 1e-5 and after > 1e-2


@torch.no_grad()
def test_sparse_causal_attention_uses_first_and_previous_frame(tiny):
    attention, videos = Attention(8, heads=2, dim_head=4), torch.randn(2, 4, 5, 8)
    expected = [
        attention(video[[frame]], torch.cat([video[0], video[max(0, frame - 1)]])[None])
        for video in videos
        for frame in range(4)
    ]
    attention.set_processor(SparseCausalProcessor(4))
    assert torch.allclose(attention(videos.flatten(0, 1)), torch.cat(expected), atol=1e-6)
    backbone, latents = load_backbone(tiny("tune-a-video").settings), torch.randn(1, 4, 4, 4, 6)
    changed, inputs = latents.clone(), (torch.tensor([5]), TextEmbeddings(torch.randn(1, 77, 16), None))
    changed[:, :, 2] += 1
    difference = (backbone(changed, *inputs) - backbone(latents, *inputs)).abs().amax(dim=(0, 1, 3, 4))
    assert (difference > 1e-4).tolist() == [False, False, True, True]


@pytest.mark.parametrize("name", ["latte", "cogvideox", "wan"])
@torch.no_grad()
def test_training_noise_and_target_match_upstream_scheduler(tiny, monkeypatch, name):
    """If the denoiser predicts the training target at every step, the upstream scheduler recovers the source."""
    backbone, source_latents, noise = (
        load_backbone(tiny(name).settings),
        torch.randn(1, 2, 3, 4, 4),
        torch.randn(1, 2, 3, 4, 4),
    )
    scheduler, times, denoiser_inputs = backbone.scheduler, torch.linspace(0, 0.9999, 10_000), []
    scheduler.set_timesteps(20)
    monkeypatch.setattr(
        backbone, "predict", lambda noisy, timesteps, *_: denoiser_inputs.append((noisy, timesteps)) or target
    )
    latents, target = scheduler.add_noise(source_latents, noise, scheduler.timesteps[:1]), noise
    for timestep in scheduler.timesteps:
        time = times[(backbone.get_noise_level(times).timesteps - timestep).abs().argmin()][None]
        target = backbone.denoise(source_latents, noise, time, None).target
        assert torch.allclose(backbone.denoise(source_latents, noise, time, None).noise, noise, atol=1e-5)
        assert torch.allclose(denoiser_inputs[-1][0], latents.float(), atol=0.01)
        latents = scheduler.step(target, timestep, latents).prev_sample
    assert torch.allclose(latents.float(), source_latents, atol=0.01)


@pytest.mark.parametrize("name", ["latte", "cogvideox", "wan"])
@torch.no_grad()
def test_latent_scaling_matches_upstream_pipeline(tiny, name):
    autoencoder = load_backbone(tiny(name).settings).load_autoencoder()
    frames = np.random.default_rng(0).integers(0, 256, (9, 32, 48, 3), np.uint8)
    pixels, vae = torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1, autoencoder.vae
    posterior = vae.encode(pixels if name == "latte" else pixels.transpose(0, 1)[None]).latent_dist
    mean, std = (
        statistic if name == "latte" else statistic[0].transpose(0, 1) for statistic in (posterior.mean, posterior.std)
    )
    if name == "wan":
        latents_mean, latents_std = (
            torch.tensor(vae.config[key])[:, None, None] for key in ("latents_mean", "latents_std")
        )
        expected = (mean - latents_mean) / latents_std, std / latents_std
    else:
        expected = mean * vae.config.scaling_factor, std * vae.config.scaling_factor
    assert torch.allclose(autoencoder.compute_moments(frames), torch.stack(expected, dim=1), atol=1e-4)


@pytest.mark.parametrize("name", ["cogvideox", "wan"])
@torch.no_grad()
def test_decoding_falls_back_to_tiling_when_out_of_memory(tiny, name):
    autoencoder = load_backbone(tiny(name).settings).load_autoencoder()
    vae, latents = autoencoder.vae, torch.randn(autoencoder.channels, 1, 2, 50)
    untiled = autoencoder.decode(latents)
    vae.enable_tiling()
    tiled = autoencoder.decode(latents)
    vae.disable_tiling()

    def raise_oom_if_untiled(_, inputs):
        if inputs[0].shape[-1] == 50:
            raise torch.OutOfMemoryError

    with vae.decoder.register_forward_pre_hook(raise_oom_if_untiled):
        assert np.array_equal(autoencoder.decode(latents), tiled) and not np.array_equal(tiled, untiled)
    assert np.array_equal(autoencoder.decode(latents), untiled)


def test_backbone_edit_depends_on_source(tiny_backbone):
    settings = tiny_backbone.settings.apply_overrides({"sampling.strength": 0.25})
    model = VideoModel(settings, tiny_backbone.run() / "stage-2.safetensors", torch.device("cpu"))
    sources = list(np.random.default_rng(0).integers(0, 256, (2, settings.video.frames, 32, 48, 3), np.uint8))
    first, second = generate_videos(model, ["a crash"] * 2, [1, 1], sources)
    assert first.shape == sources[0].shape and (first != second).any()
