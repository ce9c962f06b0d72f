"""Optimizations of time and memory, and distributed training, preserve the gradients."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from functools import cache

import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounterWithBackend

import vidsyn
from helpers.batches import CPU, get_first_batch, perturb_parameters, prepare_trainer
from vidsyn.backbones import load_backbone
from vidsyn.precision import autocast
from vidsyn.runs import Run
from vidsyn.training import memory
from vidsyn.training.model_wrappers import cast_frozen, wrap_blocks
from vidsyn.training.objectives import Objective

GRADIENT_ONLY = {"train.learning_rate": 1e-30, "train.max_gradient_norm": 1e9, "train.steps": 1, "train.watch_every": 0}
"""Settings for one step that leaves the weights unchanged. Adam's first moment is then a tenth of the gradient."""


@pytest.fixture(scope="module")
def gradients(tiny, study, tmp_path_factory):
    @cache
    def get_trainer(name):
        return prepare_trainer(
            study / "dataset",
            tiny(name).settings,
            tmp_path_factory.mktemp("run"),
            cache_directory=tiny(name).run() / "cache",
        )

    def compute_gradients(name, stage, checkpointed=0, compiled=False, dtype=torch.float32, cast=False):
        (trainer, samplers), backbone = get_trainer(name), perturb_parameters(load_backbone(tiny(name).settings))
        if cast:
            cast_frozen(backbone, dtype)
            assert {tensor.dtype for tensor in backbone.get_trainable_parameters().values()} == {torch.float32}
            assert dtype in {tensor.dtype for tensor in backbone.get_frozen_parameters().values()}
        objective, batch = (
            Objective(stage, backbone, trainer.clip, trainer.text_hidden_size),
            get_first_batch(trainer, samplers[stage]),
        )
        with wrap_blocks(objective.get_blocks(), checkpointed=checkpointed, compiled=compiled):
            with autocast(dtype, CPU):
                loss = objective(batch)["loss"].mean()
            loss.backward()
        return {name: tensor.grad for name, tensor in objective.named_parameters() if tensor.requires_grad}

    return compute_gradients


def assert_close(actual, expected, tolerance):
    """Compare each tensor relative to its own norm, because a global norm would hide errors in small tensors."""
    assert actual.keys() == expected.keys()
    floor = 1e-4 * max(tensor.norm() for tensor in expected.values())
    assert [
        name
        for name, tensor in expected.items()
        if (actual[name] - tensor).norm() > tolerance * (tensor.norm() + floor)
    ] == []


@pytest.mark.parametrize("stage", [1, 2])
def test_checkpointing_changes_no_gradient(gradients, tiny_backbone, stage):
    expected = gradients(tiny_backbone.name, stage)
    assert all(tensor is not None for tensor in expected.values())  # DDP requires a gradient for every parameter
    assert_close(gradients(tiny_backbone.name, stage, checkpointed=1), expected, 1e-5)


@pytest.mark.parametrize(("name", "stage"), [pytest.param("unet3d", 2, marks=pytest.mark.thorough), ("wan", 1)])
def test_compiling_changes_no_gradient(gradients, name, stage):
    """The forward and backward passes are traced, but inductor, which takes minutes, needs VIDSYN_COMPILER=inductor."""
    backend = CompileCounterWithBackend(os.environ.get("VIDSYN_COMPILER", "aot_eager"))
    with torch.compiler.set_stance(force_backend=backend):
        assert_close(gradients(name, stage, checkpointed=0.5, compiled=True), gradients(name, stage), 1e-3)
    assert backend.op_count > 50


@pytest.mark.parametrize("name", ["unet3d", "cogvideox", "wan"])
def test_casting_frozen_weights_once_equals_autocast(gradients, name):
    assert_close(gradients(name, 0, dtype=torch.bfloat16, cast=True), gradients(name, 0, dtype=torch.bfloat16), 1e-6)


def train_one_step(study, trained, output_directory, overrides):
    """Take one step of stage 2 from the weights of stage 1, and return Adam's first moments."""
    overrides = GRADIENT_ONLY | {"train.batch_size": 4} | overrides
    vidsyn.train(study / "dataset", output_directory, start_from=trained / "stage-1.safetensors", overrides=overrides)
    return read_first_moments(output_directory)


def test_training_applies_checkpointing_and_compilation_settings(study, trained, tmp_path, monkeypatch):
    calls = Counter()

    def compile_with_counter(forward, **_):
        return lambda *inputs, **options: calls.update([forward.__self__]) or forward(*inputs, **options)

    monkeypatch.setattr(torch, "compile", compile_with_counter)
    train_one_step(study, trained, tmp_path, {"train.compile": True, "train.activation_checkpointing": 0.5})
    block_count = len(load_backbone(Run(trained).read().settings).get_blocks()) + 6  # the gate and five CTS blocks
    assert len(calls) == block_count and set(calls.values()) == {1, 2}


def read_first_moments(run):
    return {
        name: tensor for name, tensor in load_file(run / "checkpoint.safetensors").items() if name.endswith("exp_avg")
    }


@pytest.fixture(scope="module")
def reference_moments(study, trained, tmp_path_factory):
    return train_one_step(study, trained, tmp_path_factory.mktemp("alone"), {})


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ({"train.accumulation": 2}, 1e-3),
        ({"train.cache_clip_tokens": False}, 1e-3),
        ({"train.activation_checkpointing": True}, 1e-5),
    ],
)
def test_memory_saving_setting_preserves_gradients(study, trained, reference_moments, tmp_path, overrides, tolerance):
    assert_close(train_one_step(study, trained, tmp_path, overrides), reference_moments, tolerance)
    assert (tmp_path / "cache/tokens").exists() == overrides.get("train.cache_clip_tokens", True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a run on the CPU")
@pytest.mark.thorough
def test_two_machines_with_separate_caches_match_one_process(study, trained, reference_moments, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_machines=2",
        "--num_processes=2",
    ]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", "--no_python"]
    command = [sys.executable, "-m", "vidsyn", "train", study / "dataset"]
    settings = GRADIENT_ONLY | {
        "train.batch_size": 4,
        "train.accumulation": 2,
        "train.activation_checkpointing": "true",
    }
    command += ["--out", tmp_path / "run", "--from", trained / "stage-1.safetensors"]
    command += [f"--set={name}={value}" for name, value in settings.items()]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
    machines = [
        subprocess.Popen(
            [*launch, f"--machine_rank={rank}", *command, "--cache", tmp_path / f"{rank}"], env=environment
        )
        for rank in range(2)
    ]
    try:
        assert [machine.wait(600) for machine in machines] == [0, 0]
    finally:
        for machine in machines:
            machine.terminate()
    assert_close(read_first_moments(tmp_path / "run"), reference_moments, 1e-3)


def test_float16_repeats_overflowing_step_and_restores_loss_scale(
    study, trained, reference_moments, tmp_path, monkeypatch
):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *device, **options: scaler(*device, 2.0**26, **options))
    float16_moments = train_one_step(study, trained, tmp_path, {"train.precision": "fp16"})
    actual, expected = (
        torch.cat([moments[name].flatten() for name in reference_moments])
        for moments in (float16_moments, reference_moments)
    )
    assert 1e-5 < (actual - expected).norm() / expected.norm() < 0.05

    def read_loss_scale():
        with safe_open(tmp_path / "checkpoint.safetensors", "pt") as file:
            return json.loads(file.metadata()["scaler"])["scale"]

    reduced_scale = read_loss_scale()
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *device, **options: scaler(*device, 1.0, **options))
    vidsyn.train(study / "dataset", tmp_path, steps=2)
    assert 1 < read_loss_scale() <= reduced_scale < 2**26
    assert pd.read_json(tmp_path / "log.jsonl", lines=True).step.tolist() == [1, 2]


@pytest.mark.thorough
def test_auto_checkpoints_smallest_fraction_that_fits(tiny, monkeypatch):
    settings = tiny("latte").settings.apply_overrides({"video.height": 128, "video.width": 128})
    estimator = memory.MemoryEstimator(settings, 0, torch.bfloat16)
    max_bytes, min_bytes = estimator.estimate_peak_bytes(1, 0), estimator.estimate_peak_bytes(1, 1)
    assert memory.resolve_checkpoint_fraction(settings, 0, torch.bfloat16, CPU, 1) == 0 and min_bytes < 0.5 * max_bytes
    monkeypatch.setattr(memory, "get_free_bytes", lambda _: max_bytes)
    fraction = memory.resolve_checkpoint_fraction(settings, 0, torch.bfloat16, CPU, 1)
    assert (
        estimator.estimate_peak_bytes(1, fraction)
        <= 0.8 * max_bytes
        < estimator.estimate_peak_bytes(1, fraction - 0.05)
    )
    assert [estimator.find_checkpoint_fraction(1, free_bytes) for free_bytes in (2 * max_bytes, min_bytes)] == [0, 1]
