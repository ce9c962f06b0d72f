"""Resuming of interrupted runs and of a run stored by release 0.1.0, and the settings that may change on resuming."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import drivegaze
import vidsyn
from drivegaze import InputError
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.model_source import load_merged_backbone
from vidsyn.runs import Run
from vidsyn.settings import load_preset
from vidsyn.training.data.sampler import create_samplers
from vidsyn.training.objectives import Objective
from vidsyn.training.resume import get_mutable_keys

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format1"

KILL_AT_EVERY_WRITE_SCRIPT = """
import os, pathlib, resource, signal, sys, torch, vidsyn
from safetensors.torch import save_file
from vidsyn.training import pipeline
from vidsyn.backbones import unet3d
import open_clip, peft

dataset, out, preset = sys.argv[1:]
torch.set_num_threads(1)
replace = pathlib.Path.replace


def replace_or_kill(self, target):
    remaining_writes["cache" in target.parts] -= target.suffix == ".safetensors"
    if min(remaining_writes.values()) < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        save_file({"half": torch.zeros(99)}, self)  # SIGXFSZ kills the process during this write
    return replace(self, target)


for kill_count in range(99):
    if not (child := os.fork()):
        remaining_writes = {True: 11, False: 1}
        pathlib.Path.replace = replace_or_kill
        vidsyn.train(dataset, out, preset=preset)
        os._exit(0)
    if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
        break
print(kill_count)
vidsyn.train(dataset, out + "-uninterrupted", preset=preset)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ") or torch.cuda.is_available(), reason="forks, and compares bits")
@pytest.mark.thorough
def test_run_killed_during_caching_and_checkpoints_is_bit_identical(study, preset, tmp_path):
    """Each process writes 11 cache entries or one weights file, and is killed partway through the next write."""
    command = [sys.executable, "-c", KILL_AT_EVERY_WRITE_SCRIPT, study / "dataset", tmp_path / "run", preset]
    assert int(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=900).stdout) >= 10
    for name in ("stage-0.safetensors", "stage-1.safetensors", "stage-2.safetensors", "log.jsonl"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "run-uninterrupted" / name).read_bytes()
    assert [path.name for path in (tmp_path / "run").glob(".*")] == [".vidsyn-train"]


def test_non_finite_loss_names_clip_and_preserves_checkpoint(study, preset, trained, tmp_path, monkeypatch):
    steps, forward = itertools.count(1), Objective.forward
    (sampler,) = create_samplers(drivegaze.open(study / "dataset"), load_preset(preset), [1])
    expected_clip_id = sampler[7].window.example.clip.clip_id  # the second sample of step 4

    def forward_with_nan(objective, batch, rng):
        losses = forward(objective, batch, rng)
        if next(steps) < 8:
            return losses
        return losses | {"loss": losses["loss"] * torch.tensor([1, float("nan")])}

    with monkeypatch.context() as patch, pytest.raises(InputError) as raised:
        patch.setattr(Objective, "forward", forward_with_nan)
        vidsyn.train(study / "dataset", tmp_path, preset=preset, cache=trained / "cache")
    assert f"The loss is not finite at step 4 of stage 1, on {expected_clip_id}. " in str(raised.value)
    actual = load_file(vidsyn.train(study / "dataset", tmp_path, cache=trained / "cache"))
    assert all(torch.equal(tensor, actual[name]) for name, tensor in load_file(trained / "stage-2.safetensors").items())
    assert (tmp_path / "log.jsonl").read_text() == (trained / "log.jsonl").read_text()
    events = EventAccumulator(str(tmp_path / "tensorboard/stage-1")).Reload()
    assert [event.step for event in events.Scalars("losses/loss")] == [1, 2, 3, 4]


@torch.no_grad()
def test_format_1_run_predicts_resumes_and_exports(study, preset, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("sd", "clip"):
        shutil.copytree(preset.parent / name, name, ignore=shutil.ignore_patterns("unet"))
    shutil.copytree(FORMAT_1 / "unet", "sd/unet")
    run = Run(shutil.copytree(FORMAT_1 / "run", tmp_path / "run"))
    backbone = load_merged_backbone(run.read().settings, run.get_weights_path(2))
    latents, text = torch.linspace(-1, 1, 48).view(1, 4, 3, 2, 2), torch.linspace(-1, 1, 32).view(1, 2, 16)
    expected = [0.0048, -0.13628, -0.18264, -0.30046, -0.02352, -0.11832, -0.18467, -0.2683, 0.03676, -0.08414]
    actual = backbone(latents, torch.tensor([300]), TextEmbeddings(text, None)).flatten()[:10]
    assert actual.tolist() == pytest.approx(expected, abs=1e-4)
    with torch.enable_grad():
        vidsyn.train(study / "dataset", run.directory, stage=2, steps=9)
    assert "from step 8" in capsys.readouterr().err
    assert load_file(run.checkpoint)["optimizer.0.step"] == 9
    assert json.loads((vidsyn.export(run.directory, "export") / "model_index.json").read_text())["unet"]


@pytest.mark.parametrize(
    ("last_stage", "fine_tunes", "mutable", "fixed"),
    [
        (
            0,
            False,
            "train.rpfd train.rpfd_weight causal.width train.watch_clips sampling.steps",
            "train.seed video.fps",
        ),
        (0, True, "causal.gaze causal.gaze_spread causal.learning_rate train.ara_weight", "causal.width causal.gate"),
        (1, False, "train.ara_weight causal.gate", "train.rpfd train.rpfd_weight"),
        (2, False, "train.steps train.cuda_graph train.watch_every", "causal.gaze_prior train.learning_rate"),
        (None, True, "train.seed video.height causal.gaze_emphasis", "model.lora_rank clip.model causal.grid"),
    ],
)
def test_mutable_settings_depend_on_last_started_stage(last_stage, fine_tunes, mutable, fixed):
    keys, all_keys = get_mutable_keys(last_stage, fine_tunes), load_preset("paper").to_flat_dict().keys()
    assert set(mutable.split()) <= keys <= all_keys
    assert set(fixed.split()) <= all_keys - keys
