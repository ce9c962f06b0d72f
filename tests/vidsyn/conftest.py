"""Session fixtures: tiny models, a synthetic dataset, and runs trained on it."""

from functools import cache
from types import SimpleNamespace

import pytest

import vidsyn
from helpers.studies import write_block_study
from helpers.tiny_models import BACKBONES, MASKED_BACKBONES, write_preset
from vidsyn.settings import load_preset


@pytest.fixture(scope="session")
def preset(tmp_path_factory):
    return write_preset(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return write_block_study(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, study, preset):
    run = tmp_path_factory.mktemp("run")
    vidsyn.train(study / "dataset", run, preset=preset)
    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, study, preset):
    """Return a function from a backbone name to its preset `overrides`, its `settings` and a cached `run()`."""

    @cache
    def get_backbone(name):
        directory, (write_checkpoint, frame_count) = tmp_path_factory.mktemp(name), (BACKBONES | MASKED_BACKBONES)[name]
        overrides = {
            "model.backbone": name,
            "model.pretrained": str(write_checkpoint(directory / "model")),
            "video.frames": frame_count,
        }
        overrides |= {"train.steps": 2, "train.learning_rate": 1e-2, "train.watch_every": 2, "train.watch_clips": 2}
        if name in MASKED_BACKBONES:
            overrides |= {"causal.gate": False, "causal.grid": [2, 3], "causal.gaze_prior": 0.1}
            overrides |= {"sampling.editor": "local", "sampling.region": "tokens"}
        run = cache(
            lambda: vidsyn.train(study / "dataset", directory / "run", preset=preset, overrides=overrides).parent
        )
        return SimpleNamespace(
            name=name,
            preset=preset,
            overrides=overrides,
            settings=load_preset(preset).apply_overrides(overrides),
            run=run,
        )

    return get_backbone


@pytest.fixture(params=BACKBONES)
def tiny_backbone(request, tiny):
    return tiny(request.param)
