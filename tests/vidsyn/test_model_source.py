"""Generating without training: presets, diffusers directories, exports, LoRA files and their options."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import vidsyn
from drivegaze import InputError
from drivegaze.utils.files import compute_file_sha256
from drivegaze.video import read_frames, read_video_info
from helpers.studies import write_indexed_video
from vidsyn import pretrained
from vidsyn.cli import app
from vidsyn.generation.offloading import DevicePlacement
from vidsyn.model_source import open_model
from vidsyn.quantization import read_quantized, write_quantized
from vidsyn.tracking import TargetTracker, Track, TrackingError

TINY_VIDEO = {"video.frames": 9, "video.height": 32, "video.width": 48, "sampling.steps": 2}
CPU_OPTIONS = {"overrides": TINY_VIDEO, "device": "cpu"}


@pytest.fixture(scope="module")
def vace_directory(tiny):
    return tiny("wan-vace").settings.model.pretrained


@pytest.fixture(scope="module")
def dashcam(tmp_path_factory):
    write_indexed_video(path := tmp_path_factory.mktemp("dashcam") / "drive.mp4", 30)
    return path


@pytest.mark.parametrize(("name", "fps"), [("latte", 8), ("cogvideox", 8), ("wan", 16), ("wan-vace", 16)])
def test_diffusers_directory_determines_backbone_and_fps(tiny, name, fps):
    settings = open_model(tiny(name).settings.model.pretrained).settings
    assert (settings.model.backbone, settings.video.fps) == (name, fps) == (name, open_model(name).settings.video.fps)


def test_hub_id_is_resolved_through_hub_cache(vace_directory, tmp_path, monkeypatch):
    def download_file(name, filename):
        assert name == "lab/vace"
        if filename != "model_index.json":
            raise pretrained.EntryNotFoundError(filename)
        return f"{vace_directory}/{filename}"

    monkeypatch.setattr(pretrained, "hf_hub_download", download_file)
    model = open_model("lab/vace").settings.model
    assert (model.backbone, model.pretrained) == ("wan-vace", "lab/vace")


def test_samples_have_distinct_seeds_and_can_be_extended(vace_directory, dashcam, tmp_path):
    options = {"swap": "car:truck", "box": "0.2,0.2,0.8,0.8", "lossless": True, **CPU_OPTIONS}
    vidsyn.edit(vace_directory, dashcam, tmp_path, **options)
    written_ns = (tmp_path / "drive.mp4").stat().st_mtime_ns
    first, second = vidsyn.edit(vace_directory, dashcam, tmp_path, samples=2, **options)
    assert (second.video, second.seed, second.prompt) == ("drive-2.mp4", 1, "a truck on the road ahead")
    assert (tmp_path / "drive.mp4").stat().st_mtime_ns == written_ns
    assert not np.array_equal(read_frames(tmp_path / first.lossless), read_frames(tmp_path / second.lossless))
    assert first.source_frames == list(range(13, 30, 2)) and read_video_info(tmp_path / first.video).fps == 15
    for change in ({"negative_prompt": "rain"}, {"flow_shift": 5}):
        with pytest.raises(InputError, match=r"another prompt, model or setting: drive\.mp4 \(sampler\)"):
            vidsyn.edit(vace_directory, dashcam, tmp_path, samples=2, **options, **change)


def test_tracked_target_becomes_region_and_lost_target_is_skipped(
    vace_directory, dashcam, tmp_path, monkeypatch, capsys
):
    windows = []

    def track_window(_, read_frame, frames, target, read_gaze_map):
        windows.append(list(map(read_frame, frames)))
        if target.kind == "noun":
            raise TrackingError("The track is lost at frame 4.")
        boxes = np.linspace([0.1, 0.5, 0.2, 0.8], [0.2, 0.5, 0.3, 0.8], len(frames))
        return Track(frames, boxes, np.ones(len(frames), bool))

    monkeypatch.setattr(TargetTracker, "track_window", track_window)
    options = {"swap": ["pedestrian:cyclist", "pedestrian:truck"], **CPU_OPTIONS}
    entries = vidsyn.edit(vace_directory, dashcam, tmp_path / "point", track="0.15,0.6", **options)
    assert len(windows) == 1 and np.array_equal(windows[0][0], read_frames(dashcam, [0])[0])
    cyclist, truck = (read_frames(tmp_path / "point" / entry.region.masks)[..., 0] > 0 for entry in entries)
    assert entries[0].region.origin == "track" and cyclist[0, 23, 9] and not truck[..., 40:].any()
    assert truck.sum() > cyclist.sum()
    with pytest.raises(InputError, match="No source could be used"):
        vidsyn.edit(vace_directory, dashcam, tmp_path / "lost", track="pedestrian", **options)
    assert "Skipped drive.mp4: The track is lost" in capsys.readouterr().err and not list(tmp_path.glob("lost/*.mp4"))


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("model_index.json", {"boundary_ratio": 0.875}, "Wan 2.2 A14B"),
        ("model_index.json", {"transformer_2": ["diffusers", "WanTransformer3DModel"]}, "Wan 2.2 A14B"),
        ("model_index.json", {"expand_timesteps": True}, "Wan 2.2 TI2V-5B"),
        ("model_index.json", {"_class_name": "WanImageToVideoPipeline"}, "is a WanImageToVideoPipeline"),
    ],
)
def test_unsupported_checkpoint_is_rejected_by_name(tiny, tmp_path, file_name, changes, message):
    directory = shutil.copytree(tiny("wan").settings.model.pretrained, tmp_path / "wan")
    (directory / file_name).write_text(json.dumps(json.loads((directory / file_name).read_text()) | changes))
    with pytest.raises(InputError, match=message):
        vidsyn.load(directory, **CPU_OPTIONS)


def test_export_without_settings_reads_model_card(trained, tmp_path):
    export = vidsyn.export(trained, tmp_path / "export")
    expected = vidsyn.load(trained, device="cpu").t2v("a crash").frames
    (export / "vidsyn.json").write_text(json.dumps({"checkpoint": "0" * 64}))
    assert np.abs(np.int16(vidsyn.load(export, device="cpu").t2v("a crash").frames) - expected).max() <= 1
    (export / "vidsyn.json").write_text(
        json.dumps({"checkpoint": compute_file_sha256(trained / "stage-2.safetensors")})
    )
    assert "settings" in json.loads((vidsyn.export(trained, export) / "vidsyn.json").read_text())


def test_unet3d_lora_is_merged_with_scale(trained, tmp_path):
    layer = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"
    down, up = torch.randn(2, 32), torch.randn(32, 2)
    save_file({f"unet.{layer}.lora_A.weight": down, f"unet.{layer}.lora_B.weight": up}, tmp_path / "lora.safetensors")
    models = (
        vidsyn.load(trained, device="cpu"),
        vidsyn.load(trained, device="cpu", lora=tmp_path / "lora.safetensors", lora_scale=0.5),
    )
    before, after = (model.backbone.denoiser.get_submodule(layer).weight for model in models)
    assert torch.allclose(after - before, 0.5 * up @ down, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("t2v nothing --prompt x", "does not exist. Expected a run"),
        ("t2v small --prompt x", "no trained temporal layers"),
        ("t2v {preset} --prompt x", "no trained temporal layers"),
        ("t2v {run} --prompt x --flow-shift 3", "--flow-shift applies to flow matching"),
        ("t2v {run} --prompt x --lora-scale 2", "needs --lora"),
        ("t2v {run} --prompt x --lora {run}/log.jsonl", "intact .safetensors"),
        ("t2v {run} --prompt x --lora {run}/stage-0.safetensors", "does not fit"),
        ("t2v {run} --prompt x --samples 0", "--samples must be from 1"),
        ("t2v {run} --prompt x --negative-prompt y --guidance 1", "has no effect"),
        ("edit {run} {video} --prompt x --editor invert --samples 2", "identical videos"),
        ("edit {vace} {video} --prompt x", "Pass --track, --box"),
        ("edit {vace} {video} --prompt x --box 0,0,1,1 --strength 0.5", "--strength does not apply"),
        ("edit {vace} {video} --prompt x --box 0,0,1,1 --track car", "only one of"),
        ("edit {vace} {video} --prompt x --track 5,5", "--track must be"),
        ("edit {vace} {video} --prompt x --detector detr", "only with --track"),
        ("edit {run} {study}/clips --prompt x --track 0.5,0.5", "a single source window"),
        ("edit {run} {study}/clips --prompt x --split test", "needs a dataset"),
    ],
)
def test_invalid_model_or_option_is_named_in_error(
    study, preset, trained, vace_directory, dashcam, tmp_path, arguments, message
):
    paths = {"run": trained, "study": study, "preset": preset, "vace": vace_directory, "video": dashcam}
    error = (
        CliRunner()
        .invoke(app, [*(word.format(**paths) for word in arguments.split()), "--out", str(tmp_path)])
        .exception
    )
    assert isinstance(error, InputError) and message in str(error)


def test_offloading_keeps_one_model_on_device_with_identical_output(vace_directory, monkeypatch):
    frames, resident_counts, activate = np.zeros((9, 32, 48, 3), np.uint8), [], DevicePlacement.activate_model

    def count_residents(placement, *arguments, **options):
        model = activate(placement, *arguments, **options)
        resident_counts.append(len(placement._is_exclusive))
        return model

    monkeypatch.setattr(DevicePlacement, "activate_model", count_residents)
    results = []
    for offload, expected_count in ((True, 1), (False, 3)):
        results.append(
            vidsyn.load(vace_directory, offload=offload, **CPU_OPTIONS).edit(frames, "a", box=(0, 0, 0.5, 1))
        )
        assert max(resident_counts) == expected_count
    assert np.array_equal(results[0].frames, results[1].frames)


def test_quantization_error_and_file_size_are_bounded(tmp_path):
    weights = {"matrix": torch.randn(64, 32, 3, 3) * torch.rand(64, 1, 1, 1), "bias": torch.randn(64)}
    write_quantized(tmp_path / "weights.gz", weights, levels_per_rms=24)
    restored, rms = (
        read_quantized(tmp_path / "weights.gz"),
        weights["matrix"].square().mean(dim=(1, 2, 3), keepdim=True).sqrt(),
    )
    assert torch.equal(restored["bias"], weights["bias"]) and restored.keys() == weights.keys()
    assert ((restored["matrix"] - weights["matrix"]).abs() <= rms / 24 * 0.501).all()
    assert 8 * (tmp_path / "weights.gz").stat().st_size / weights["matrix"].numel() < np.log2(4.13 * 24) + 0.6
