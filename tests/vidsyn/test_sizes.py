"""Model sizes from the published configurations, the estimates of `--dry-run`, and the check of free disk space."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import vidsyn
from drivegaze import InputError
from helpers.batches import get_first_batch, prepare_trainer
from vidsyn.backbones import load_backbone
from vidsyn.cli import app
from vidsyn.settings import PRESET_DIRECTORY, load_preset
from vidsyn.training import memory
from vidsyn.training.data.cache_plan import load_encoders
from vidsyn.training.objectives import Objective

PUBLISHED = {
    "paper": ("sd-2.1-base", 1_411_233_860, 83_653_863, 340_387_840, 17, (4, 16, 28, 28)),
    "modelscope": ("modelscope-1.7b", 1_411_233_860, 83_653_863, 340_387_840, 17, (4, 16, 28, 28)),
    "tune-a-video": ("sd-1.5", 1_312_730_244, 83_653_863, 123_060_480, 21, (4, 16, 28, 28)),
    "latte": ("latte-1", 1_057_246_880, 83_653_863, 4_762_310_656, 28, (4, 16, 64, 64)),
    "cogvideox": ("cogvideox-2b", 1_693_783_872, 215_583_907, 4_762_310_656, 30, (16, 5, 60, 90)),
    "wan": ("wan2.1-t2v-1.3b", 1_418_996_800, 126_892_531, 5_680_910_336, 30, (16, 5, 60, 104)),
}
"""By preset: configuration directory; denoiser, VAE and text encoder parameter counts; hook points; latent shape."""


@pytest.mark.filterwarnings("ignore:.*meta")
@pytest.mark.parametrize("name", PUBLISHED)
def test_stage_2_step_runs_at_published_size(samples, name):
    directory, *expected = PUBLISHED[name]
    settings = load_preset(name).apply_overrides({"model.pretrained": str(samples / "backbones" / directory)})
    with torch.device("meta"):
        backbone = load_backbone(settings)
        encoders = load_encoders(backbone, [2], torch.float32)
        objective = Objective(2, backbone, encoders.clip, encoders.text.hidden_size)
        objective(memory.create_zero_batch(settings, 2, encoders, 2))["loss"].mean().backward()
    assert all(tensor.grad is not None for tensor in objective.get_trainable_parameters())
    counts = [
        sum(tensor.numel() for key, tensor in part.named_parameters() if ".lora_" not in key)
        for part in (backbone, encoders.autoencoder, encoders.text)
    ]
    assert [*counts, len(objective.causal.blocks), encoders.autoencoder.get_latent_shape(settings.video)] == expected
    assert objective.causal.gaze_tokenizer.positions.shape == (256, 1024)
    assert {*PUBLISHED, "grounded", "small", "miniature", "wan-vace"} == {
        path.stem for path in PRESET_DIRECTORY.glob("*.toml")
    }


def sum_file_sizes(paths):
    return sum(path.stat().st_size for path in paths)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["unet3d", "wan"])
def test_dry_run_reads_no_weights_and_predicts_disk_usage(study, preset, tiny, tmp_path, name):
    model = tiny(name)
    configs = shutil.copytree(
        model.settings.model.pretrained, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors")
    )
    overrides = model.overrides | {"model.pretrained": str(configs)}
    estimate, run = (
        vidsyn.estimate(study / "dataset", tmp_path / "run", preset=preset, overrides=overrides),
        model.run(),
    )
    assert not (tmp_path / "run").exists()
    for part, directory in (("latents", "moments"), ("texts", "texts"), ("CLIP tokens", "tokens")):
        files = list(run.glob(f"cache/{directory}/*/*"))
        headers = sum(8 + int.from_bytes(path.read_bytes()[:8], "little") for path in files)
        masks = sum(len(load_file(path).get("mask", ())) for path in files)
        assert estimate.cache_bytes[part] == pytest.approx(sum_file_sizes(files) - headers - masks, rel=0.05)
    moments = [tensor for key, tensor in load_file(run / "checkpoint.safetensors").items() if key.endswith("exp_avg")]
    assert estimate.stages[2].trainable_parameters == sum(map(torch.numel, moments))
    assert (
        0.7
        < estimate.checkpoint_bytes / sum_file_sizes([*run.glob("*.safetensors"), run / "checkpoint.safetensors"])
        < 1.4
    )


def test_memory_estimate_is_close_to_profiler_measurement(study, preset, tmp_path):
    settings = load_preset(preset).apply_overrides({"video.height": 96, "video.width": 96, "train.steps": 1})
    trainer, (sampler,) = prepare_trainer(study / "dataset", settings, tmp_path, [2])
    objective, batch = (
        Objective(2, trainer.backbone, trainer.clip, trainer.text_hidden_size),
        get_first_batch(trainer, sampler),
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        objective(batch)["loss"].mean().backward()
    changes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    persistent_bytes = sum(
        tensor.nbytes
        for tensor in [
            *objective.parameters(),
            *objective.get_trainable_parameters(),
            *objective.get_trainable_parameters(),
        ]
    )
    measured = persistent_bytes + torch.tensor(changes).cumsum(0).max().item()
    assert memory.MemoryEstimator(settings, 2, torch.float32).estimate_peak_bytes(1, 0) == pytest.approx(
        measured, rel=0.1
    )


def test_cli_prints_estimate(study, preset):
    result = CliRunner().invoke(
        app, ["train", str(study / "dataset"), "--preset", str(preset), "--stage=1", "--dry-run"]
    )
    trainable = load_backbone(load_preset(preset)).get_stage_parameters(1).values()
    assert result.stdout.splitlines()[1].split()[:3] == ["1", "5", f"{sum(map(torch.numel, trainable)):,}"]


@pytest.mark.parametrize(("device", "dtype"), [("cpu", "float32"), ("cuda", "bfloat16")])
def test_dry_run_plans_for_requested_device(study, preset, monkeypatch, device, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(memory.MemoryEstimator, "estimate_peak_bytes", lambda *_: 0)
    options = ["--preset", str(preset), "--stage=0", "--dry-run", "--set=train.precision=auto", "--device", device]
    assert f"on one device in {dtype}." in CliRunner().invoke(app, ["train", str(study / "dataset"), *options]).stdout


def test_help_spells_out_abbreviations():
    text = " ".join(CliRunner().invoke(app, ["train", "--help"]).stdout.split())
    for term in ("frame diffusion (RPFD)", "causal token selection (CTS)", "causal token grounding (CTG)"):
        assert term in text


def test_insufficient_disk_space_stops_run_before_caching(study, preset, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=sum_file_sizes(trained.glob("*.safetensors")))
    )
    with pytest.raises(InputError, match=r"free, and needs .*cache_clip_tokens=false"):
        vidsyn.train(study / "dataset", tmp_path, preset=preset)
    assert not list(tmp_path.rglob("*.safetensors"))
