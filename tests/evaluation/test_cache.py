"""Feature caching, cache invalidation, and memory use during feature extraction."""

import os
import shutil
import weakref
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from drivegaze.utils.errors import InputError
from helpers.evaluation_fixtures import (
    make_panning_video,
    run_eval_command,
    write_frame_directory,
    write_prompts,
    write_videos,
)
from vidsyn_eval import Settings, evaluate
from vidsyn_eval.cache import FEATURE_VERSION, FeatureCache, resolve_cache_directory
from vidsyn_eval.feature_extraction import FeatureExtractor, FeatureRequest, FeatureStore
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.models.clip import CLIPEncoder
from vidsyn_eval.models.distributed import DistributedContext
from vidsyn_eval.models.inference import enable_inference_mode


@pytest.fixture
def encoded_counts(monkeypatch):
    """The numbers of videos and prompts that CLIP has encoded."""
    counts = Counter()

    def patch_method(method, key):
        def encode_and_count(self, items):
            counts[key] += len(items)
            return method(self, items)

        monkeypatch.setattr(CLIPEncoder, method.__name__, encode_and_count)

    patch_method(CLIPEncoder.encode_frames, "videos")
    patch_method(CLIPEncoder.encode_texts, "prompts")
    return counts


@pytest.fixture
def score_videos(tmp_path, tiny_clip, encoded_counts):
    """A function that scores two videos, a copy of one, and a frame directory.

    It returns the CLIP score, and the numbers of videos and prompts that were encoded.
    """
    write_frame_directory(write_videos(tmp_path / "out", [0, 1]) / "frames", make_panning_video(2))
    shutil.copy(tmp_path / "out/v0.mp4", tmp_path / "out/copy.mp4")
    rows = [{"video": name, "prompt": "a car"} for name in ("v0", "v1", "copy", "frames")]
    table = write_prompts(tmp_path / "p.csv", rows)

    def run_evaluation(directory="out", **overrides):
        encoded_counts.clear()
        settings = replace(Settings(clip_model=tiny_clip), **overrides)
        scores = evaluate(tmp_path / directory, ["clip"], prompts=table, settings=settings)
        return scores["clip"].value, encoded_counts["videos"], encoded_counts["prompts"]

    return run_evaluation


def test_cache_key_depends_on_content_and_not_on_paths(score_videos, tmp_path, tiny_clip):
    value, *counts = score_videos()
    assert counts == [3, 1]
    shutil.copytree(tmp_path / "out", tmp_path / "moved")
    model = shutil.copytree(tiny_clip, tmp_path / "model")
    assert score_videos("moved", clip_model=str(model)) == (value, 0, 0)
    assert score_videos(frames=4)[1:] == score_videos(size=(16, 24))[1:] == (3, 0)

    frame_path = tmp_path / "out/frames/000003.png"
    original_stat = frame_path.stat()
    shutil.copy(frame_path.with_name("000009.png"), frame_path)
    os.utime(frame_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    new_value, *counts = score_videos()
    assert counts == [1, 0] and value != new_value == pytest.approx(score_videos(cache=False)[0], abs=1e-4)

    weights = {key: tensor.clone() for key, tensor in load_file(model / "model.safetensors").items()}
    save_file(weights | {"visual_projection.weight": -weights["visual_projection.weight"]}, model / "model.safetensors")
    assert score_videos(clip_model=str(model)) == (pytest.approx(-new_value, abs=1e-4), 3, 1)
    config_path = next(model.glob("*processor_config.json"))
    config_path.write_text(config_path.read_text().replace("0.48145466", "0.1"))
    assert score_videos(clip_model=str(model))[1:] == (3, 1)


@pytest.mark.parametrize(
    ("name", "value"), [("FEATURE_VERSION", FEATURE_VERSION + 1), ("_list_library_versions", lambda: ["0.0"])]
)
def test_version_change_invalidates_the_cache(cache_directory, monkeypatch, name, value):
    FeatureCache(cache_directory).put("key", {"values": np.ones(1)})
    assert FeatureCache(cache_directory).get("key")["values"] == 1
    monkeypatch.setattr(f"vidsyn_eval.cache.{name}", value)
    assert FeatureCache(cache_directory).get("key") is None


def test_caller_autocast_does_not_affect_cached_features(score_videos):
    with torch.autocast("cpu"):
        autocast_value = score_videos()[0]
    assert autocast_value == score_videos()[0] == score_videos(cache=False)[0]


def test_tf32_is_disabled_during_inference_and_then_restored():
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "tf32"
        with enable_inference_mode(torch.device("cpu")):
            assert {backend.fp32_precision for backend in backends} == {"ieee"}
        assert {backend.fp32_precision for backend in backends} == {"tf32"}


def test_corrupt_and_swapped_entries_are_reported_and_recomputed(score_videos, cache_directory, capsys):
    expected = score_videos()
    paths = sorted(path for path in cache_directory.rglob("*") if path.is_file())
    assert len(paths) == 5
    contents = [path.read_bytes() for path in paths]
    bit_flipped = bytearray(contents[3])
    bit_flipped[len(bit_flipped) // 2] ^= 1
    for path, content in zip(paths, [b"", contents[1][:-9], contents[0], bit_flipped, b"\0" * 99], strict=True):
        path.write_bytes(content)
    assert score_videos() == expected
    assert f"Recomputing 5 corrupt cache files: {cache_directory}" in capsys.readouterr().err
    assert score_videos() == (expected[0], 0, 0)


def test_cache_can_be_relocated_disabled_or_unwritable(
    score_videos, tmp_path, cache_directory, tiny_clip, capsys, monkeypatch
):
    arguments = "tempc", tmp_path / "out", "--clip-model", tiny_clip
    assert (
        run_eval_command(*arguments, "--no-cache").stdout
        == run_eval_command(*arguments, "--cache", tmp_path / "custom").stdout
    )
    assert not cache_directory.exists() and any((tmp_path / "custom").iterdir())
    assert score_videos(cache=tmp_path / "p.csv" / "below a file")[1:] == (3, 1)
    assert capsys.readouterr().err.count("Features are not cached") == 1
    monkeypatch.delenv("VIDSYN_EVAL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert resolve_cache_directory(True) == tmp_path / "vidsyn-eval"


def test_video_modified_during_scoring_is_not_cached_under_its_old_key(tmp_path, cache_directory):
    window = VideoWindow(write_videos(tmp_path, [0]) / "v0.mp4", [0, 1], (32, 48))
    assert window.key
    (write_videos(tmp_path, [1]) / "v1.mp4").replace(window.path)
    request = FeatureRequest(FeatureExtractor("empty", lambda inputs: [{}]), (window,))
    with pytest.raises(InputError, match=r"v0.mp4 changed while"):
        FeatureStore([request], [], FeatureCache(cache_directory), 8, DistributedContext("cpu"))
    assert not cache_directory.exists()


def test_shared_source_is_decoded_once_and_frames_are_freed(tmp_path, monkeypatch):
    frame_references, live_counts = [], []

    def read_window(window):
        frames = np.full((4, 2, 2, 3), window.frames[0], np.uint8)
        frame_references.append(weakref.ref(frames))
        return frames

    def compute_differences(inputs):
        live_counts.append(sum(reference() is not None for reference in frame_references))
        return [{"values": (item.videos[0] - item.videos[1]).mean()} for item in inputs]

    monkeypatch.setattr(VideoWindow, "read", read_window)
    path, extractor = write_videos(tmp_path, [0]) / "v0.mp4", FeatureExtractor("difference", compute_differences)
    windows = [VideoWindow(path, [index] * 4, (2, 2)) for index in range(120)]
    pairs = [(windows[index], windows[index // 6 * 6]) for index in range(120) if index % 6]
    requests = [FeatureRequest(extractor, pair) for pair in pairs]
    features = FeatureStore(requests, [windows], FeatureCache(None), 8, DistributedContext("cpu"))
    assert [features[request]["values"] for request in requests] == [1, 2, 3, 4, 5] * 20
    assert len(frame_references) == 120 and max(live_counts) < 12


def test_corrupt_frame_is_reported_and_a_second_run_resumes(score_videos, tmp_path):
    frame_path = (tmp_path / "out/frames").rename(tmp_path / "out/z") / "000005.png"  # so that it is scored last
    (tmp_path / "p.csv").write_text((tmp_path / "p.csv").read_text().replace("frames", "z"))
    frame_path.write_bytes((content := frame_path.read_bytes())[:40])
    with pytest.raises(InputError, match=r"z.000005.png is not a readable image"):
        score_videos(batch_size=10)
    frame_path.write_bytes(content)
    assert score_videos()[1:] == (1, 0)
