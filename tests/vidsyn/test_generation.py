"""The commands and functions `edit`, `n2a` and `t2v`, and the sampler that they use."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, StableDiffusionImg2ImgPipeline, StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import load_file
from typer.testing import CliRunner

import vidsyn
from drivegaze import InputError
from drivegaze.formats.manifest import read_manifest
from drivegaze.utils.files import compute_file_sha256
from drivegaze.video import compute_content_digest, read_frames, read_video_info
from helpers.studies import make_indexed_frames, write_indexed_video
from helpers.tiny_models import generate_videos
from vidsyn.backbones import load_backbone
from vidsyn.cli import app
from vidsyn.diffusion.sampler import sample
from vidsyn.generation.model import VideoModel
from vidsyn.generation.requests import build_edit_requests, deduplicate_names
from vidsyn.generation.sources import Source
from vidsyn.runs import Run
from vidsyn.settings import load_preset


@pytest.mark.parametrize("from_source", [False, True])
@pytest.mark.parametrize("guidance", [1, 7.5])
def test_sampler_equals_diffusers_on_untrained_inflated_model(preset, from_source, guidance):
    settings = load_preset(preset).apply_overrides({"sampling.steps": 10, "sampling.guidance": guidance})
    backbone, pipeline_class = (
        load_backbone(settings),
        StableDiffusionImg2ImgPipeline if from_source else StableDiffusionPipeline,
    )
    text_encoder, name = backbone.load_text_encoder(), settings.model.pretrained
    pipeline = pipeline_class(
        vae=backbone.load_autoencoder().vae,
        text_encoder=text_encoder.model,
        tokenizer=text_encoder.tokenizer,
        unet=UNet2DConditionModel.from_pretrained(name, subfolder="unet"),
        scheduler=DDIMScheduler.from_pretrained(name, subfolder="scheduler", clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    source, noise = torch.randn(3, 4, 4, 6), torch.randn(3, 4, 4, 6, generator=torch.Generator().manual_seed(0))
    initial_inputs = (
        {"image": source, "strength": 0.5} if from_source else {"latents": noise, "height": 32, "width": 48}
    )
    options = {"num_inference_steps": 10, "guidance_scale": guidance, "generator": torch.Generator().manual_seed(0)}
    expected = pipeline(["a crash"] * 3, output_type="latent", **initial_inputs, **options).images

    embeds = text_encoder.encode(["a crash"]), text_encoder.encode([""])
    video_latents = [tensor.transpose(0, 1)[None] for tensor in (noise, source)]
    actual = sample(backbone, video_latents[0], *embeds, settings.sampling, video_latents[1] if from_source else None)
    assert torch.allclose(actual[0].transpose(0, 1), expected, atol=1e-3, rtol=1e-3)


def test_video_depends_on_seed_and_prompt_but_not_batch(trained):
    model = VideoModel(Run(trained).read().settings, trained / "stage-2.safetensors", torch.device("cpu"))
    first, other_seed, other_prompt = np.int16(generate_videos(model, ["a crash", "a crash", "snow"], [1, 2, 1]))
    assert np.abs(generate_videos(model, ["a crash"], [1])[0] - first).max() <= 1
    assert min(np.abs(first - other_seed).max(), np.abs(first - other_prompt).max()) > 5


def test_generation_uses_trained_weights_and_source(trained):
    settings = Run(trained).read().settings
    model = VideoModel(settings, trained / "stage-1.safetensors", torch.device("cpu"))
    stored, loaded = load_file(trained / "stage-1.safetensors"), model.backbone.state_dict()
    stored = {name: tensor for name, tensor in stored.items() if ".lora_" not in name}  # LoRA is merged
    assert all(torch.equal(tensor, loaded[name]) for name, tensor in stored.items())
    untrained = load_backbone(settings).state_dict()
    assert not all(torch.equal(tensor, untrained[name]) for name, tensor in stored.items())
    sources = [np.full((4, 32, 48, 3), gray_level, np.uint8) for gray_level in (0, 255)]
    on_black, on_white = np.int16(generate_videos(model, ["a crash"] * 2, [1, 1], sources))
    assert np.abs(on_black - on_white).max() > 5


def test_swap_applies_only_to_collision_participants():
    source = Source("a", Path("a.mp4"))
    prompt = "a pedestrian overlooks the coming vehicles, resulting in that a pedestrian crosses the road"
    (request,) = build_edit_requests([source], prompt, ["car:truck", "pedestrian:cyclist"], None)
    assert request.prompt == prompt.replace("pedestrian", "cyclist")
    (request,) = build_edit_requests([source], "a car brakes, resulting in that the ego-car skids", ["car:bus"], None)
    assert request.entity == "bus"


def test_corrupt_source_and_earlier_output_are_skipped(trained, tmp_path, capsys):
    for name in "ab":
        (tmp_path / name).mkdir()
        for index, image in enumerate(make_indexed_frames(4)):
            cv2.imwrite(str(tmp_path / f"{name}/{index}.png"), image)
    (tmp_path / "a/1.png").write_bytes(b"")
    for _ in range(2):
        entries = vidsyn.n2a(trained, tmp_path, tmp_path / "out", prompt="a crash", strength=0.25, split="all")
        assert [(entry.video, entry.sampler.strength) for entry in entries] == [("b.mp4", 0.25)]
        assert "1.png" in capsys.readouterr().err


def test_edit_swaps_entity_in_collision_window(study, trained, tmp_path):
    (entry,) = vidsyn.edit(trained, study / "dataset", tmp_path, swap="bus:cyclist", seed=7)
    assert json.loads((tmp_path / "manifest.jsonl").read_text()) == {
        **dict.fromkeys(("seconds", "image", "context_frames", "normal", "trajectory", "detector", "collision_frame")),
        **dict.fromkeys(("verified", "rejection", "requested_boxes", "boxes", "interpolated_frames")),
        "attempt": 1,
        **dict.fromkeys(["group", "protocol", "region", "lossless", "lora"]),
        "editor": "noise",
        "settings": entry.settings,
        "video": "bus.mp4",
        "task": "edit",
        "prompt": "a cyclist turns, resulting in that the ego-car hits a cyclist",
        "entity": "cyclist",
        "source": str(study / "clips/bus.mp4"),
        "source_digest": compute_content_digest(study / "clips/bus.mp4"),
        "source_prompt": "a bus turns, resulting in that the ego-car hits a bus",
        "clip_id": "bus",
        "source_frames": [5, 6, 7, 8],
        "seen_in_training": False,
        "seed": 7,
        "sampler": {
            "name": "ddim",
            "steps": 4,
            "guidance": 9.0,
            "strength": 0.5,
            "guided_share": 1.0,
            "negative_prompt": "",
            "flow_shift": None,
        },
        "checkpoint": compute_file_sha256(trained / "stage-2.safetensors"),
    }
    model = VideoModel(Run(trained).read().settings, trained / "stage-2.safetensors", torch.device("cpu"))
    source = read_frames(study / "clips/bus.mp4", [5, 6, 7, 8], (32, 48))
    expected, unrelated = (generate_videos(model, [entry.prompt], [seed], [source])[0].mean(axis=3) for seed in (7, 8))
    written = read_frames(tmp_path / "bus.mp4").mean(axis=3)
    assert np.abs(written - expected).mean() < 0.4 * np.abs(written - unrelated).mean()


def test_n2a_samples_last_frames_at_30_fps_and_flags_training_clips(study, trained, tmp_path):
    write_indexed_video(tmp_path / "in/fast/a.mp4", 20, fps=60)
    write_indexed_video(tmp_path / "in/short.mp4", 2)
    (tmp_path / "in/renamed.mp4").write_bytes((study / "clips/car.mp4").read_bytes())
    (tmp_path / "prompts.txt").write_text("a truck hits us\n\nwe hit a cyclist\n")
    entries = vidsyn.n2a(
        trained / "stage-0.safetensors", tmp_path / "in", tmp_path / "out", prompts=tmp_path / "prompts.txt"
    )
    assert [(entry.video, entry.entity, entry.source_frames, entry.seen_in_training) for entry in entries] == [
        ("fast/a.mp4", "truck", [13, 15, 17, 19], False),
        ("renamed.mp4", "cyclist", [8, 9, 10, 11], True),
    ]
    assert read_video_info(tmp_path / "out/fast/a.mp4").fps == 30
    (tmp_path / "prompts.csv").write_text("Video;Prompt;start_frame\na.mp4;x, y;2\n")
    (entry,) = vidsyn.n2a(trained, tmp_path / "in", tmp_path / "table", prompts=tmp_path / "prompts.csv")
    assert (entry.clip_id, entry.prompt, entry.source_frames) == ("fast/a", "x, y", [2, 4, 6, 8])


def test_t2v_resumes_escapes_names_and_never_overwrites(trained, tmp_path):
    (tmp_path / "prompts.csv").write_text("video,prompt\n../up,a crash\nb,snow\nb,rain\n")
    output_directory, options = tmp_path / "out", {"prompts": tmp_path / "prompts.csv"}
    vidsyn.t2v(trained, output_directory, limit=1, **options)
    mtime_ns = (output_directory / "%2E%2E/up.mp4").stat().st_mtime_ns
    with (output_directory / "manifest.jsonl").open("a") as manifest:
        manifest.write('{"video": "b.m')
    assert vidsyn.t2v(trained, output_directory, **options) == read_manifest(output_directory)
    assert [entry.video for entry in read_manifest(output_directory)] == ["%2E%2E/up.mp4", "b.mp4", "b-2.mp4"]
    (tmp_path / "prompts.csv").write_text("video,prompt,entity\n../up,a crash,bus\nb,snow,\nb,rain,\n")
    assert [entry.entity for entry in vidsyn.t2v(trained, output_directory, **options)] == ["bus", None, None]
    assert (output_directory / "%2E%2E/up.mp4").stat().st_mtime_ns == mtime_ns
    assert len(vidsyn.t2v(trained, output_directory, limit=1, **options)) == 1
    for change in ({"seed": 5}, {"guidance": 2}, {"steps": 2}, {"overrides": {"video.width": 64}}):
        with pytest.raises(InputError, match="another prompt, model or setting"):
            vidsyn.t2v(trained, output_directory, **change, **options)
    with pytest.raises(TypeError, match="strenght"):
        vidsyn.t2v(trained, output_directory, strenght=0.1, **options)
    assert deduplicate_names(["a", "A", "a-2", "a"]) == ["a", "A-3", "a-2", "a-4"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("edit {run} {study}/clips --swap car:bus", "has no prompt"),
        ("edit {run} {study}/dataset --swap tram:bus", "involves tram. They involve: bus"),
        ("edit {run} {study}/dataset --swap bus", "OLD:NEW"),
        ("edit {run} {study}/dataset --strength 2", "sampling.strength"),
        ("edit {run} {study}/dataset --start-frame 9", "exceeds its last frame"),
        ("edit {run} {study}/dataset --prompt x --box 10,10,40,40", "as fractions"),
        ("edit {run} {study}/dataset --prompt x --box 0,0,1,1 --gaze", "only one of"),
        ("edit {run} {study}/dataset --prompt x --mask {study}/clips/car.png", "does not exist"),
        ("edit {run} {study}/clips --prompt x --gaze", "needs a dataset"),
        ("edit {run} {study}/dataset --editor local", "finds no region"),
        ("edit {run} {study}/dataset --editor best", "sampling.editor"),
        ("edit {run} {study}/dataset --protocol --swap bus:car", "--swap cannot be combined with --protocol"),
        ("edit {run} {study}/dataset --protocol", "no swap applies"),
        ("edit {run} {study}/clips --protocol", "drivegaze import"),
        ("edit {run} {study}/dataset --list", "Pass --protocol"),
        ("t2v {run} --protocol", "--prompts of t2v"),
        ("t2v {run} --prompts {study}/dataset", "with --protocol, a dataset"),
        ("t2v {run} --prompt x --preset quick", "paper or fast"),
        ("t2v {run} --prompt x --steps 400", "divides 1000"),
        ("t2v {run} --prompt caf\udce9", "not valid text"),
        ("n2a {run} {study}/clips", "--prompt"),
        ("t2v {run}", "--prompt"),
        ("t2v {run} --prompt x --limit 0", "--limit"),
        ("t2v {study} --prompt x", "not a training run"),
        ("t2v {run}/log.jsonl --prompt x", "not a vidsyn checkpoint"),
        ("train {study}/dataset --preset huge", "no preset 'huge'"),
        ("train {study}/dataset --stage 3", "--stage must be 0, 1, 2 or all, got '3'"),
        ("train {study}", "not a dataset"),
    ],
)
def test_invalid_command_raises_input_error(study, trained, tmp_path, arguments, message):
    argv = [word.format(run=trained, study=study) for word in arguments.split()]
    error = CliRunner().invoke(app, [*argv, "--out", str(tmp_path)]).exception
    assert isinstance(error, InputError) and message in str(error)


def test_cli_import_does_not_load_torch():
    subprocess.run([sys.executable, "-c", "import sys, vidsyn.cli; assert 'torch' not in sys.modules"], check=True)
