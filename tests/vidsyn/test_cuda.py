"""Training and sampling on a GPU. Its kernels are not deterministic, so results are compared within rounding."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import vidsyn
from helpers.tiny_models import BACKBONES, MASKED_BACKBONES
from vidsyn import compilation
from vidsyn.cuda_graphs import GraphedFunction

pytestmark = pytest.mark.cuda

BFLOAT16_EPSILON = 2**-7
STEP_COUNT = 6
CAPTURE_WARNING = "CUDA graph capture failed"


def read_losses(run_directory):
    return [json.loads(line)["loss"] for line in (run_directory / "log.jsonl").read_text().splitlines()]


@pytest.fixture
def train_and_read_losses(tiny, study, preset, tmp_path):
    def train(name, run_name, overrides, steps=STEP_COUNT):
        defaults = {
            "train.learning_rate": 1e-4,
            "train.watch_every": 4,
            "train.checkpoint_every": 4,
            "train.cuda_graph": True,
        }
        overrides = tiny(name).overrides | defaults | overrides
        vidsyn.train(study / "dataset", tmp_path / run_name, preset=preset, steps=steps, overrides=overrides)
        return read_losses(tmp_path / run_name)

    return train


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one item for each replay of a graph."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, {}) for name in BACKBONES | MASKED_BACKBONES),
        ("unet3d", {"train.accumulation": 2, "train.decay_share": 0.5}),
        ("unet3d", {"train.activation_checkpointing": True}),
        ("unet3d", {"train.precision": "fp16"}),
    ],
)
def test_graphed_losses_equal_eager_losses(train_and_read_losses, replays, name, overrides):
    expected = train_and_read_losses(name, "eager", overrides | {"train.cuda_graph": False})
    assert not replays
    assert train_and_read_losses(name, "graphed", overrides) == pytest.approx(expected, rel=BFLOAT16_EPSILON)
    assert len(replays) >= 3 * (STEP_COUNT - 2)


@pytest.mark.parametrize("name", ["unet3d", "wan"])
def test_compiled_losses_equal_eager_losses(train_and_read_losses, replays, monkeypatch, name):
    monkeypatch.setattr(compilation, "_MIN_PARAMETER_COUNT", 0)
    overrides = {"train.stages": [0], "train.compile": "kernels"}
    expected = train_and_read_losses(name, "eager", overrides | {"train.cuda_graph": False, "train.compile": False})
    assert train_and_read_losses(name, "compiled", overrides) == pytest.approx(expected, rel=BFLOAT16_EPSILON)
    assert len(replays) == STEP_COUNT - 2  # the capture after the validation succeeds too


def test_graphed_run_resumes(train_and_read_losses):
    overrides = {"train.stages": [0], "train.learning_rate": 1e-2}
    expected = train_and_read_losses("unet3d", "uninterrupted", overrides, 10)
    train_and_read_losses("unet3d", "resumed", overrides, 5)
    assert train_and_read_losses("unet3d", "resumed", overrides, 10) == pytest.approx(
        expected, rel=2 * BFLOAT16_EPSILON
    )


def test_step_is_captured_under_ddp(train_and_read_losses, study, preset, tmp_path):
    process_count = min(2, torch.cuda.device_count())
    settings = {"train.batch_size": 4, "train.accumulation": 2, "train.cuda_graph": True, "train.watch_every": 13}
    vidsyn.train(
        study / "dataset", tmp_path / "eager", preset=preset, steps=14, overrides=settings | {"train.cuda_graph": False}
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={process_count}"]
    arguments = ["train", study / "dataset", "--out", tmp_path / "ddp", "--preset", preset, "--steps", "14"]
    arguments += [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
    result = subprocess.run([*launcher, "-m", "vidsyn", *arguments], capture_output=True, text=True)
    assert result.returncode == 0 and CAPTURE_WARNING not in result.stderr, result.stderr
    assert read_losses(tmp_path / "ddp") == pytest.approx(read_losses(tmp_path / "eager"), rel=BFLOAT16_EPSILON)


@pytest.mark.parametrize("name", BACKBONES | MASKED_BACKBONES)
def test_graphed_sampling_equals_eager_sampling(tiny, replays, name):
    models = [
        vidsyn.load(tiny(name).run(), preset="fast", overrides={"sampling.cuda_graph": flag}) for flag in (False, True)
    ]
    replays.clear()
    for prompt in ("a car", "a cyclist hits a truck"):
        expected, frames = (model.t2v(prompt).frames for model in models)
        assert np.abs(frames.astype(int) - expected).mean() < 0.5
    assert replays


def test_failed_capture_falls_back_to_eager_with_one_warning(capsys):
    counter = torch.zeros((), device="cuda")
    function = GraphedFunction(lambda: counter.add_(1).item(), counter.device, True, 1)
    assert [function() for _ in range(4)] == [1, 2, 3, 4]
    assert capsys.readouterr().err.count(CAPTURE_WARNING) == 1
    assert torch.randn(3, device="cuda").isfinite().all()  # the default generator has left capture mode
    torch.cuda.empty_cache()
