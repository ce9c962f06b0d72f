"""Deferred imports, loading without initialization, and cached digests of weights must not change any result."""

import subprocess
import sys

import open_clip
import pytest
import torch

from drivegaze.utils import digest_cache
from vidsyn.backbones import load_backbone
from vidsyn.encoders.vision import ClipFrameEncoder, load_clip
from vidsyn.settings import load_preset
from vidsyn.weights import compute_weights_digest, get_cached_weights_digest

DEFERRED_IMPORTS_SCRIPT = """
import gc, sys
from vidsyn.startup import defer_library_imports
defer_library_imports()
import vidsyn.generation.model, vidsyn.backbones.masked_unet3d
from diffusers.models.attention import BasicTransformerBlock
imported = {"peft", "scipy.stats", "timm", "torch._dynamo", "transformers"} & set(sys.modules)
assert not imported and gc.isenabled(), imported
from torch._dynamo import trace_rules
assert trace_rules.is_callable_allowed(BasicTransformerBlock)
"""


@pytest.fixture
def cache_all_digests(tmp_path, monkeypatch):
    monkeypatch.setenv("DRIVEGAZE_DIGEST_CACHE", str(tmp_path / "digests"))
    monkeypatch.setattr(digest_cache, "MIN_INPUT_BYTES", 1)
    monkeypatch.setattr(digest_cache, "MIN_FILE_AGE_NS", 0)


def test_unused_libraries_are_not_imported_and_compiler_registrations_are_kept():
    subprocess.run([sys.executable, "-c", DEFERRED_IMPORTS_SCRIPT], check=True)


def test_clip_weights_equal_upstream(preset):
    settings = load_preset(preset).clip
    expected = open_clip.create_model(settings.model, settings.pretrained)
    torch.testing.assert_close(load_clip(settings).state_dict(), expected.state_dict(), rtol=0, atol=0)
    text_model, tokens = load_clip(settings, uses_vision=False), open_clip.tokenize(["a cyclist"])
    assert torch.equal(text_model.encode_text(tokens), expected.eval().requires_grad_(False).encode_text(tokens))


@pytest.mark.parametrize("name", ["unet3d", "wan"])
def test_second_load_hashes_no_weights(tiny, cache_all_digests, monkeypatch, name):
    def compute_digests():
        backbone = load_backbone(settings)
        encoders = backbone.load_autoencoder(), backbone.load_text_encoder(), ClipFrameEncoder(settings.clip)
        assert backbone.compute_frozen_digest() == compute_weights_digest(backbone.get_frozen_parameters())
        return [encoder.digest for encoder in encoders]

    settings = tiny(name).settings
    expected = compute_digests()
    monkeypatch.setattr("vidsyn.weights.compute_weights_digest", lambda _: pytest.fail("The weights were hashed."))
    assert compute_digests() == expected


def test_different_tensors_from_one_file_have_separate_entries(tmp_path, cache_all_digests):
    (path := tmp_path / "weights").write_bytes(b"weights")
    weight = torch.ones(2, 3)
    for tensor in weight, weight.half(), weight.T, weight * 2, torch.tensor(1.0):
        assert get_cached_weights_digest({"weight": tensor}, [path]) == compute_weights_digest({"weight": tensor})
