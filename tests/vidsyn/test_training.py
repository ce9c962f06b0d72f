"""End-to-end training: stages, resuming, the cache, device selection and errors."""

import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import PartialState
from safetensors.torch import load_file

import drivegaze
import vidsyn
from drivegaze import InputError
from drivegaze.utils.exclusions import Exclusion
from drivegaze.video import read_frames, write_video
from helpers.batches import get_first_batch, prepare_trainer
from helpers.tiny_models import write_stable_diffusion
from vidsyn.encoders.autoencoders import Autoencoder
from vidsyn.encoders.text import PipelineTextEncoder
from vidsyn.encoders.vision import ClipFrameEncoder
from vidsyn.rng import PerSampleGenerator
from vidsyn.settings import load_preset
from vidsyn.training import devices
from vidsyn.training.data import dataset
from vidsyn.training.data.dataset import ExclusionReason, find_examples
from vidsyn.training.objectives import Objective
from vidsyn.training.trainer import Trainer

STALE_DIRECTORY_LISTING_SCRIPT = """
import os
from vidsyn.__main__ import main
from vidsyn.runs import Run

if os.environ["RANK"] == "1":  # as over NFS
    list_stages = Run.list_finished_stages
    Run.list_finished_stages = lambda run: list_stages(run)[:-1]
main()
"""


def has_equal_weights(first, second):
    actual, reference = load_file(first), load_file(second)
    return actual.keys() == reference.keys() and all(torch.equal(actual[name], reference[name]) for name in actual)


def test_stages_update_only_their_own_weights(study, preset, tmp_path, monkeypatch):
    changed_names, train_stage = {}, Trainer.train_stage

    def train_and_record_changes(trainer, sampler, first_step):
        before = {name: tensor.clone() for name, tensor in trainer.backbone.denoiser.state_dict().items()}
        train_stage(trainer, sampler, first_step)
        after = trainer.backbone.denoiser.state_dict()
        changed_names[sampler.stage] = {name for name in before if not torch.equal(before[name], after[name].cpu())}
        changed_names["all"] = set(before)

    monkeypatch.setattr(Trainer, "train_stage", train_and_record_changes)
    vidsyn.train(study / "dataset", tmp_path, preset=preset)
    temporal_attention = {
        name for name in changed_names["all"] if "temp_attentions" in name or "transformer_in" in name
    }
    new_weights = temporal_attention | {name for name in changed_names["all"] if "temp_convs" in name or "lora" in name}
    assert changed_names[0] == changed_names[1] == new_weights < changed_names["all"]
    assert changed_names[2] == temporal_attention


@pytest.mark.thorough
def test_loss_decreases_when_overfitting_one_clip(study, preset, tmp_path):
    shutil.copytree(study, tmp_path / "study")
    options = "a cyclist turns|a dog runs|snow falls|the road ends|a tree falls"
    (tmp_path / "one.csv").write_text(f"clip_id,split,options,answer\ncyclist,one,{options},0")
    drivegaze.build_maps([], tmp_path / "study/dataset", annotations=tmp_path / "one.csv", maps=False)
    overrides = {"train.split": "one", "train.learning_rate": 3e-3, "train.checkpoint_every": 100}
    for stage in (0, 2):
        vidsyn.train(
            tmp_path / "study/dataset", tmp_path / "run", preset=preset, stage=stage, steps=60, overrides=overrides
        )
    log = pd.read_json(tmp_path / "run/log.jsonl", lines=True).set_index(["stage", "step"])
    assert log.loc[0].mse[-10:].mean() < 0.5 * log.loc[0].mse[:3].mean()
    assert log.loc[2].xe_causal[-10:].mean() < 0.5 * log.loc[2].xe_causal[:3].mean()


def test_separate_and_extended_stages_equal_single_command(study, preset, trained, tmp_path):
    for stage, steps in [(0, 4), (1, 4), (2, 3), (2, 4)]:
        vidsyn.train(study / "dataset", tmp_path, preset=preset, stage=stage, steps=steps, cache=trained / "cache")
    assert has_equal_weights(tmp_path / "stage-2.safetensors", trained / "stage-2.safetensors")


def test_two_processes_match_single_process(study, preset, trained, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"]
    command = [sys.executable, "-c", STALE_DIRECTORY_LISTING_SCRIPT, "train", study / "dataset"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
    subprocess.run([*launch, *command, "--out", tmp_path, "--preset", preset], env=environment, check=True, timeout=600)
    actual, expected = (pd.read_json(run / "log.jsonl", lines=True) for run in (tmp_path, trained))
    pd.testing.assert_frame_equal(actual, expected, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["latte", "wan"])
def test_backward_latents_equal_encoded_reversed_frames(study, tiny, tmp_path, monkeypatch, name):
    settings = tiny(name).settings.apply_overrides({"train.prompt_dropout": 0})
    trainer, (sampler,) = prepare_trainer(study / "dataset", settings, tmp_path, [1])
    backbone, window, denoiser_inputs = trainer.backbone, sampler[0].window, []
    denoise = backbone.denoise
    monkeypatch.setattr(
        backbone, "denoise", lambda latents, *rest: denoiser_inputs.append(latents) or denoise(latents, *rest)
    )
    monkeypatch.setattr(PerSampleGenerator, "sample_normal", lambda _, shape: torch.zeros(2, *shape))
    Objective(1, backbone, None, 0)(get_first_batch(trainer, sampler))
    frames = window.example.clip.frames(window.frames, settings.video.size)
    for latents, pixels in ((denoiser_inputs[0][0], frames), (denoiser_inputs[0][2], frames[::-1].copy())):
        assert torch.allclose(latents, trainer.autoencoder.compute_moments(pixels)[:, 0].transpose(0, 1), atol=1e-5)
    cached, fresh = (
        trainer.features.load_sample(sampler[0])["prompt"],
        backbone.load_text_encoder().encode([sampler[0].prompt]),
    )
    assert all(torch.equal(actual, reference[0]) for actual, reference in zip(cached, fresh, strict=True))


def test_dropped_prompt_is_empty_text_in_both_directions(study, preset, trained, tmp_path):
    settings = load_preset(preset).apply_overrides({"train.prompt_dropout": 1})
    trainer, (sampler,) = prepare_trainer(study / "dataset", settings, tmp_path, [1], trained / "cache")
    sample, (empty,) = (
        trainer.features.load_sample(sampler[0]),
        trainer.backbone.load_text_encoder().encode([""]).tokens,
    )
    assert torch.equal(sample["prompt"].tokens, empty) and torch.equal(sample["backward_prompt"].tokens, empty)


def test_training_supports_bfloat16_and_loader_workers(study, preset, trained, tmp_path):
    overrides = {"train.precision": "bf16", "train.loader_workers": 1}
    vidsyn.train(study / "dataset", tmp_path, preset=preset, steps=1, overrides=overrides)
    actual, expected = (
        pd.read_json(run / "log.jsonl", lines=True).query("step == 1").loss for run in (tmp_path, trained)
    )
    assert actual.tolist() == pytest.approx(expected.tolist(), 0.2)
    assert actual.iloc[0] != expected.iloc[0]


def test_prefetching_preserves_losses(study, preset, trained, tmp_path):
    vidsyn.train(study / "dataset", tmp_path, preset=preset, overrides={"train.loader_workers": 3})
    actual, expected = (pd.read_json(run / "log.jsonl", lines=True).loss for run in (tmp_path, trained))
    assert actual.tolist() == pytest.approx(expected.tolist(), 1e-5)


def test_run_rejects_incompatible_changes(study, preset, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(InputError, match=r"train\.ara_weight was 0\.3 and is now 0\.5"):
        vidsyn.train(study / "dataset", tmp_path / "run", overrides={"train.ara_weight": 0.5})
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/run.json").write_text("{}")
    with pytest.raises(InputError, match="not a vidsyn run"):
        vidsyn.train(study / "dataset", tmp_path / "foreign", preset=preset)
    with pytest.raises(InputError, match="Stage 0 cannot be trained further"):
        vidsyn.train(study / "dataset", tmp_path / "run", steps=9)
    with pytest.raises(InputError, match="did not write"):
        vidsyn.train(study / "dataset", study / "clips", preset=preset)
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["settings"]["model"]["pretrained"] = str(write_stable_diffusion(tmp_path / "other", seed=1))
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="other pretrained weights"):
        vidsyn.t2v(tmp_path / "run", tmp_path / "out", prompt="a crash")


def test_run_accepts_moved_model_and_rejects_different_model(study, preset, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    record = (run / "run.json").read_text().replace('/sd"', '/missing"')
    (run / "run.json").write_text(record)
    moved = {"model.pretrained": str(preset.parent / "sd")}
    with pytest.raises(InputError, match=r"--set model\.pretrained=PATH"):
        vidsyn.export(run, tmp_path / "export")
    assert (vidsyn.export(run, tmp_path / "export", overrides=moved) / "model_index.json").exists()
    with pytest.raises(InputError, match="other weights or settings"):
        vidsyn.export(run, tmp_path / "export", overrides=moved | {"video.frames": 8})
    other, cache = {"model.pretrained": str(write_stable_diffusion(tmp_path / "other", seed=1))}, tmp_path / "cache"
    with pytest.raises(InputError, match="other pretrained weights"):
        vidsyn.train(study / "dataset", run, stage=2, steps=5, overrides=other, cache=cache)
    assert (run / "run.json").read_text() == record and not cache.exists()
    vidsyn.train(study / "dataset", run, stage=2, steps=5, overrides=moved | {"train.watch_every": 0})
    assert json.loads((run / "run.json").read_text())["settings"]["model"]["pretrained"] == moved["model.pretrained"]


def test_recovery_settings_and_changed_data_are_recorded(study, trained, tmp_path):
    for name, directory in (("run", trained), ("study", study)):
        shutil.copytree(directory, tmp_path / name)
    (tmp_path / "study/clips/car.mp4").unlink()
    overrides = {"train.max_gradient_norm": 1e-20, "train.batch_size": 1}
    vidsyn.train(tmp_path / "study/dataset", tmp_path / "run", stage=2, steps=5, overrides=overrides)
    changes = json.loads((tmp_path / "run/run.json").read_text())["changes"]
    assert [change.split()[0] for change in changes] == ["train.batch_size", "train.max_gradient_norm", "the"]
    # With the gradient clipped to nothing, Adam's momentum only decays.
    before, after = (
        load_file(run / "checkpoint.safetensors")["optimizer.0.exp_avg"] for run in (trained, tmp_path / "run")
    )
    assert torch.allclose(after, 0.9 * before, rtol=1e-4, atol=0)


def test_map_kernel_changes_example_identity(study, preset, tmp_path):
    options = {"clips": study / "clips", "annotations": study / "annotations.csv", "maps": False}
    identities = []
    for index, sigma_px in enumerate([None, None, 3.0]):
        drivegaze.build_maps(study / "log.tsv", tmp_path / f"{index}", sigma_px=sigma_px, **options)
        identities.append(
            dataset.find_examples(drivegaze.open(tmp_path / f"{index}"), load_preset(preset), [2])[2][0].identity
        )
    assert identities[0] == identities[1] != identities[2]


def test_undecodable_clip_is_reported_and_excluded(study, preset, tmp_path, capsys):
    for path in (study / "clips").iterdir():
        (tmp_path / "frames" / path.stem).mkdir(parents=True)
        for index, image in enumerate(read_frames(path)):
            cv2.imwrite(str(tmp_path / f"frames/{path.stem}/{index}.png"), image)
    options = {"clips": tmp_path / "frames", "annotations": study / "annotations.csv", "maps": False}
    drivegaze.build_maps(study / "log.tsv", tmp_path / "dataset", **options)
    (tmp_path / "frames/car/7.png").write_bytes(b"")
    vidsyn.train(tmp_path / "dataset", tmp_path / "run", preset=preset, stage=0)
    assert "7.png" in capsys.readouterr().err
    clips = json.loads((tmp_path / "run/run.json").read_text())["clips"]
    assert sorted(clips.values()) == ["cyclist", "motorbike", "pedestrian", "truck"]


def test_corrupt_cache_entry_is_reported_without_traceback(study, preset, trained, tmp_path):
    for path in shutil.copytree(trained / "cache", tmp_path / "cache").glob("moments/*/*"):
        path.write_bytes(b"")
    options = {"preset": preset, "cache": tmp_path / "cache", "overrides": {"train.loader_workers": 1}}
    with pytest.raises(InputError, match=r"^\S.*safetensors is corrupt") as raised:
        vidsyn.train(study / "dataset", tmp_path / "run", **options)
    assert "Traceback" not in str(raised.value)


def test_full_cache_runs_no_encoder(study, preset, trained, tmp_path, monkeypatch):
    for encoder, method in [
        (Autoencoder, "compute_moments"),
        (ClipFrameEncoder, "compute_tokens"),
        (PipelineTextEncoder, "encode"),
    ]:
        monkeypatch.setattr(encoder, method, lambda *_: pytest.fail("an encoder ran"))
    shutil.copytree(study, tmp_path / "moved")
    vidsyn.train(tmp_path / "moved/dataset", tmp_path / "run", preset=preset, cache=trained / "cache")
    assert has_equal_weights(tmp_path / "run/stage-2.safetensors", trained / "stage-2.safetensors")


@pytest.mark.parametrize("change", ["clip", "caption", "size", "encoder", "no collision"])
def test_changed_input_never_reads_stale_cache(study, preset, trained, tmp_path, monkeypatch, change):
    for name, directory in (("study", study), ("cache", trained / "cache")):
        shutil.copytree(directory, tmp_path / name)
    settings = load_preset(preset).apply_overrides({"train.prompt_dropout": 0})
    if change == "clip":
        for path in (tmp_path / "study/clips").iterdir():
            write_video(path, 255 - read_frames(path), 30)
        shutil.rmtree(tmp_path / "study/dataset")  # A dataset rejects changed videos, so it is rebuilt.
        options = {"clips": tmp_path / "study/clips", "annotations": study / "annotations.csv", "maps": False}
        drivegaze.build_maps(study / "log.tsv", tmp_path / "study/dataset", key=tmp_path / "key.json", **options)
    elif change == "size":
        settings = settings.apply_overrides({"video.height": 48, "video.width": 32})
    elif change == "encoder":
        settings = settings.apply_overrides(
            {"model.pretrained": str(write_stable_diffusion(tmp_path / "other", seed=1))}
        )
    else:
        monkeypatch.setattr(dataset, "_FRAMES_PER_CHUNK", 5)
        column, value = ("collision", "a skid") if change == "caption" else ("collision_frame", "")
        rows = [f"{path.stem},{value}" for path in (study / "clips").iterdir()]
        (tmp_path / "new.csv").write_text("\n".join([f"clip_id,{column}", *rows]))
        drivegaze.build_maps([], tmp_path / "study/dataset", annotations=tmp_path / "new.csv", maps=False)
    trainer, (sampler,) = prepare_trainer(tmp_path / "study/dataset", settings, tmp_path, [2])
    backbone, clip = trainer.backbone, ClipFrameEncoder(settings.clip)
    autoencoder, text = backbone.load_autoencoder(), backbone.load_text_encoder()
    for spec in sampler:
        sample, source, window = trainer.features.load_sample(spec), spec.window.example.clip, spec.window.frames
        moments = autoencoder.compute_moments(source.frames(window, settings.video.size))
        assert torch.allclose(sample["moments"], moments, atol=1e-5)
        assert torch.equal(sample["prompt"].tokens, text.encode([source.prompt]).tokens[0])
        assert torch.allclose(sample["frame_tokens"], clip.compute_tokens(source.frames(window, (32, 32))), atol=4e-3)
        assert np.array_equal(sample["gaze"], source.maps(window, (32, 32)))


def test_unusable_clips_are_reported_before_models_load(study, preset, tmp_path, capsys):
    shutil.copytree(study, tmp_path / "study")
    (tmp_path / "study/clips/car.mp4").write_bytes(b"")
    dataset = tmp_path / "study/dataset"
    assert len(find_examples(drivegaze.open(dataset), load_preset(preset), [0])[0]) == 4
    assert "car.mp4" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"(?s)no clip that stage 0 can use.*needs 16 source frames"):
        vidsyn.train(dataset, tmp_path / "run", preset="paper")
    with pytest.raises(InputError, match="needs wrong answers"):
        vidsyn.train(dataset, tmp_path / "run", preset=preset, overrides={"train.split": "test"})


def test_exclusions_are_records_by_stage(study, preset):
    clips = list(drivegaze.open(study / "dataset"))[:3]
    clips[0].record.prevention = None
    examples, exclusions = dataset._filter_clips(clips, load_preset(preset), [0, 1])
    assert exclusions == {1: [Exclusion(clips[0].clip_id, ExclusionReason.NO_PREVENTION)]}
    assert [len(examples[stage]) for stage in (0, 1)] == [3, 2]
    assert list(dataset._format_exclusions(exclusions[1], 1)) == [
        f"Excluded 1 clip from stage 1 for having no prevention text: {clips[0].clip_id}"
    ]


def test_device_overrides_accelerate_default(study, preset, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(devices.create_accelerator().state, "device", torch.device("meta"))
    monkeypatch.setattr(PartialState(), "device", torch.device("meta"))
    vidsyn.train(study / "dataset", tmp_path, preset=preset, stage=0, steps=1, cache=trained / "cache", device="cpu")
    assert "on 1 x cpu in float32" in capsys.readouterr().err
    assert devices.create_accelerator().device.type == "meta"


@pytest.mark.parametrize(
    ("device", "world_size", "message"),
    [
        ("gpu", 1, "must be auto, cpu, cuda, cuda:N or mps, got 'gpu'"),
        ("cuda:99", 1, "--device cuda:99 cannot be used"),
        ("cuda:1", 2, "--device cuda:1 names one device, but the launch has 2 processes"),
        ("mps", 4, "--device mps names one device, but the launch has 4 processes"),
        (0, 1, "`device` must be a string, got int 0"),
    ],
)
def test_invalid_device_is_rejected_before_writing(study, tmp_path, monkeypatch, device, world_size, message):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    with pytest.raises(InputError, match=message):
        vidsyn.train(study / "dataset", tmp_path / "run", device=device)
    assert not (tmp_path / "run").exists()
