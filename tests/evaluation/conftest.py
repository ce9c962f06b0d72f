"""Fixtures for the evaluation tests: an empty feature cache and tiny checkpoints of the scoring models."""

import hashlib
import warnings

import pytest
import torch

from helpers import tiny_scorers

I3D_FORWARD_SOURCE = """
def forward(self, x, rescale: bool = True, resize: bool = True, return_features: bool = False):
    assert return_features and not rescale and not resize and not self.training
    assert x.is_contiguous() and x.size(1) == 3 and x.size(3) == 224 and x.size(4) == 224
    means = x.mean([3, 4])
    return torch.cat([means[:, :, 0], means[:, :, -1]], 1)
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """The feature cache directory, which is new for each test."""
    directory = tmp_path_factory.mktemp("cache") / "features"
    monkeypatch.setenv("VIDSYN_EVAL_CACHE", str(directory))
    return directory


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return tiny_scorers.write_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    return tiny_scorers.write_dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="session")
def tiny_detr(tmp_path_factory):
    return tiny_scorers.write_detr(tmp_path_factory.mktemp("detr"))


@pytest.fixture(scope="session")
def tiny_grounding_dino(tmp_path_factory):
    return tiny_scorers.write_grounding_dino(tmp_path_factory.mktemp("grounding-dino"))


@pytest.fixture(scope="session")
def _i3d_stub_path(tmp_path_factory):
    class I3DStub(torch.jit.ScriptModule):
        """Has I3D's signature, and returns each channel's mean in the first and the last frame."""

        def __init__(self):
            super().__init__()
            self.define(I3D_FORWARD_SOURCE)

    path = tmp_path_factory.mktemp("i3d") / "i3d_torchscript.pt"
    with warnings.catch_warnings(action="ignore"):
        I3DStub().save(str(path))
    return path


@pytest.fixture
def tiny_i3d(_i3d_stub_path, monkeypatch):
    monkeypatch.setattr("vidsyn_eval.models.i3d.SHA256", hashlib.sha256(_i3d_stub_path.read_bytes()).hexdigest())
    return str(_i3d_stub_path)
