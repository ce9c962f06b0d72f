"""Scores must not depend on cropping, file names or frame rates, and must flag what inflates them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import tomllib
from packaging.requirements import Requirement
from typer.testing import CliRunner

from drivegaze.utils.errors import InputError
from drivegaze.video import read_frames, write_video
from helpers.evaluation_fixtures import (
    make_panning_video,
    write_frame_directory,
    write_manifest,
    write_prompts,
    write_videos,
)
from vidsyn_eval import Scores, Settings, compare, evaluate
from vidsyn_eval.cli import app
from vidsyn_eval.inputs.videos import find_videos
from vidsyn_eval.models.clip import CLIPEncoder
from vidsyn_eval.report.text import format_table

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def settings(tiny_clip, tiny_i3d):
    return Settings(clip_model=tiny_clip, judge_model=tiny_clip, feature_weights=tiny_i3d)


def get_estimates(scores):
    return [value for score in scores.values() for value in (score.value, score.low or 0, score.high or 0, score.n)]


def rename_videos(directory, names):
    for path, name in zip(sorted(directory.iterdir()), names, strict=True):
        path.rename(directory / f"{name}.mp4")


def test_clip_embedding_depends_on_the_sides_of_a_wide_frame(settings):
    frames = make_panning_video(0, 1, (66, 158)).repeat(2, axis=0)
    frames[1, :, :30] = frames[1, :, -30:] = 255
    original, painted = CLIPEncoder(settings).encode_frames([frames])[0]
    assert np.abs(original - painted).max() > 0.01


def test_distances_of_unrelated_videos_do_not_depend_on_file_names_or_prompts(tmp_path, settings):
    def score_distances(prompts=None):
        scores = evaluate(generated, ["fvd"], real=real, prompts=prompts, settings=settings)
        assert scores["fvd"].protocol["counts"]["videos_from_real_clips"] == 0
        return get_estimates(scores)

    generated, real = write_videos(tmp_path / "generated", range(10, 16)), write_videos(tmp_path / "real", range(6))
    expected = score_distances()
    rename_videos(generated, [f"v{index}" for index in range(6)])
    assert score_distances() == pytest.approx(expected)
    rename_videos(real, "fcdabe")
    assert score_distances() == pytest.approx(expected)
    rows = [{"video": f"v{index}", "prompt": f"a car {index}"} for index in range(6)]
    assert score_distances(write_prompts(tmp_path / "prompts.csv", rows)) == pytest.approx(expected)


@pytest.mark.parametrize("crf", [None, 23])
def test_copies_of_real_clips_are_paired_by_content(tmp_path, settings, crf):
    real, rows = write_videos(tmp_path / "real", range(4)), []
    generated = shutil.copytree(real, tmp_path / "generated")
    rename_videos(generated, "dcba")
    for path in sorted(generated.iterdir()):
        rows.append({"video": path.name, "prompt": "a car"})
        if crf:
            write_video(path, read_frames(path), 30, crf=crf)
    prompts = write_prompts(tmp_path / "prompts.csv", rows)
    unprompted, prompted = (
        evaluate(generated, ["fvd"], real=real, prompts=path, settings=settings) for path in (None, prompts)
    )
    assert get_estimates(unprompted) == pytest.approx(get_estimates(prompted))
    assert prompted["kvd"].protocol["counts"]["videos_from_real_clips"] == 4
    assert prompted["kvd"].value == pytest.approx(0, abs=1e-3 if crf else 1e-9)


def test_manifest_pairs_by_source_content_and_not_by_the_source_name(tmp_path, settings):
    sources, unrelated = write_videos(tmp_path / "sources", range(3)), write_videos(tmp_path / "unrelated", [7, 8, 9])
    rename_videos(unrelated, ["v0", "v1", "v2"])
    rename_videos(renamed := shutil.copytree(sources, tmp_path / "renamed"), "abc")
    entries = [{"video": f"v1{i}.mp4", "clip_id": f"v{i}", "source": str(sources / f"v{i}.mp4")} for i in range(3)]
    edits = write_manifest(write_videos(tmp_path / "edits", [10, 11, 12]), entries)
    for real, expected in (renamed, 3), (unrelated, 0):
        counts = evaluate(edits, ["fvd"], real=real, settings=settings)["fvd"].protocol["counts"]
        assert counts["videos_from_real_clips"] == expected


@pytest.fixture(scope="module")
def rate_videos(tmp_path_factory):
    """A directory with the same videos at 30 fps in `fast`, and at 15 fps in `slow`."""
    root = tmp_path_factory.mktemp("rates")
    for seed in range(3):
        write_video(root / "fast" / f"v{seed}.mp4", make_panning_video(seed, 18), 30, crf=0)
        write_video(root / "slow" / f"v{seed}.mp4", make_panning_video(seed, 18)[::2], 15, crf=0)
    return root


@pytest.mark.parametrize("frames", [None, 9])
def test_compare_scores_all_runs_at_the_lowest_rate(rate_videos, settings, frames):
    comparison = compare([rate_videos / "fast", rate_videos / "slow"], settings=replace(settings, frames=frames))
    assert [score.value for score in comparison.differences["slow"].values()] == pytest.approx([0, 0], abs=1e-6)
    assert "9 frames at 15 fps" in comparison.markdown()


def test_saved_runs_of_different_rates_are_rejected(rate_videos, settings):
    fast, slow = (evaluate(rate_videos / name, settings=replace(settings, frames=9)) for name in ("fast", "slow"))
    with pytest.raises(InputError, match=r"frame rate \(--fps\) differs: 30.0 in fast, 15.0 in slow"):
        compare([fast, slow])
    assert compare([slow, rate_videos / "fast"], settings=settings).runs["fast"].fps == 15
    with pytest.raises(InputError, match="--fps is 30, which exceeds the rate of"):
        evaluate(rate_videos / "slow", settings=replace(settings, fps=30))


@pytest.mark.parametrize(("generated", "real"), [("fast", "slow"), ("slow", "fast")])
def test_distances_sample_both_sides_at_one_rate(rate_videos, settings, generated, real):
    score = evaluate(rate_videos / generated, ["fvd"], real=rate_videos / real, settings=settings)["fvd"]
    assert score.value == pytest.approx(0, abs=1e-9) and (score.protocol["frames"], score.protocol["fps"]) == (9, 15)


def test_source_frames_of_a_video_with_lower_fps_require_the_fps_column(rate_videos, tmp_path):
    def get_source_frames(**columns):
        prompts = write_prompts(tmp_path / "p.csv", [{"video": "v0", "prompt": "a car", "start_frame": 4} | columns])
        return find_videos(rate_videos / "slow/v0.mp4", prompts, 3)[0].get_source_frames(30)

    with pytest.raises(InputError, match=r"ambiguous\. Set the column fps"):
        get_source_frames()
    assert (get_source_frames(fps=15), get_source_frames(fps=30)) == ([4, 6, 8], [4, 5, 6])
    with pytest.raises(InputError, match="line 2: fps must be from"):
        get_source_frames(fps=0)


def test_noisy_blurred_still_videos_are_frozen_and_never_best(tmp_path, settings):
    rng = np.random.default_rng(0)
    for seed in range(3):
        frames = make_panning_video(seed, 8, (96, 96))
        write_video(tmp_path / "moving" / f"v{seed}.mp4", frames, 30)
        still = cv2.GaussianBlur(frames[0], (0, 0), 4) + rng.normal(0, 2, frames.shape)
        write_video(tmp_path / "still" / f"v{seed}.mp4", still.clip(0, 255).astype(np.uint8), 30, crf=10)
    comparison = compare([tmp_path / "moving", tmp_path / "still"], settings=settings)
    moving, still = (run["tempc"] for run in comparison.runs.values())
    assert comparison.runs["still"]["motion"].low > 0.01 and still.value > moving.value
    assert [score.protocol["counts"]["frozen"] for score in (moving, still)] == [0, 3]
    assert f"| still | {still.value:.4f}\N{DAGGER} |" in comparison.markdown()
    assert f"| moving | **{moving.value:.4f}** |" in comparison.markdown()
    evaluate(tmp_path / "still", settings=settings, report=tmp_path / "report.html")
    assert "<h3>Best" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_every_swap_is_in_a_group(tmp_path, settings):
    swaps = [("pedestrian", "car"), ("pedestrian", "cyclist"), ("truck", "deer"), ("car", "car")]
    entries = [
        {
            "video": f"v{index}.mp4",
            "source_prompt": f"ego-car hits a {old}",
            "prompt": f"it hits a {new}",
            "entity": new,
        }
        for index, (old, new) in enumerate(swaps)
    ]
    scores = evaluate(write_manifest(write_videos(tmp_path, range(4), count=2), entries), ["clip"], settings=settings)
    groups = scores["clip"].protocol["breakdowns"]["group"]
    assert list(groups) == ["P2V", "other", "pedestrian to cyclist", "truck to deer"]


def test_score_below_the_source_is_flagged(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(
        CLIPEncoder, "encode_frames", lambda _, videos: np.array([[[video.mean(), 99]] * 2 for video in videos])
    )
    monkeypatch.setattr(
        CLIPEncoder,
        "encode_texts",
        lambda _, texts: np.array([["bus" in text, "car" in text] for text in texts], float),
    )
    images = {name: np.full((2, 8, 8, 3), level, np.uint8) for name, level in (("dark", 0), ("bright", 255))}
    for video, source, is_flagged in ("dark", "bright", True), ("bright", "dark", False):
        write_frame_directory(tmp_path / source, images[source])
        row = {"video": video, "prompt": "a bus", "source_prompt": "a car", "source": source}
        prompts = write_prompts(tmp_path / "prompts.csv", [row])
        scores = evaluate(
            write_frame_directory(tmp_path / video, images[video]), ["direction"], prompts=prompts, settings=settings
        )
        assert (
            "Frame accuracy (%) is below the unedited source's: 0.0 against 100.0" in format_table(scores)
        ) == is_flagged


def test_all_without_prompts_computes_the_remaining_metrics(tmp_path, tiny_clip):
    result = CliRunner().invoke(app, ["all", str(write_videos(tmp_path, [0, 1])), "--clip-model", tiny_clip, "--json"])
    assert (result.exit_code, list(json.loads(result.stdout))) == (0, ["tempc", "motion"])
    assert "Not scored (clip): No prompt for" in result.stderr


@pytest.mark.parametrize("failure", ["missing file", "corrupt weights"])
def test_all_continues_after_a_model_failure_and_exits_with_an_error(tmp_path, tiny_clip, tiny_dinov2, failure):
    videos = write_manifest(write_videos(tmp_path / "out", [0, 1]), [{"video": "v0.mp4"}, {"video": "v1.mp4"}])
    options = ["--feature-weights", tmp_path / "model"]
    if failure == "corrupt weights":  # This is found only while the videos are being scored.
        (shutil.copytree(tiny_dinov2, tmp_path / "model") / "model.safetensors").write_bytes(b"truncated")
        options += ["--features", "dinov2"]
    arguments = ["all", videos, "--real", videos, "--clip-model", tiny_clip, "--save", tmp_path / "a.json", "--json"]
    result = CliRunner().invoke(app, list(map(str, arguments + options)))
    assert result.exit_code == 1 and "a model failed for: fvd" in str(result.exception)
    assert list(json.loads(result.stdout)) == ["clip", "tempc", "motion"]
    assert Scores.load(tmp_path / "a.json").failed_metrics == ["fvd"]
    assert ("use --features dinov2" in result.stderr) == (failure == "missing file")


def test_unloadable_detector_names_the_alternative(tmp_path):
    videos = write_videos(tmp_path / "out", [0])
    row = {"video": "v0", "prompt": "a bus", "source_prompt": "a car", "source": "out/v0.mp4"}
    prompts = write_prompts(tmp_path / "prompts.csv", [row])
    with pytest.raises(InputError, match="use --detector detr"):
        evaluate(videos, ["background"], prompts=prompts, settings=Settings(detector=str(tmp_path / "absent")))


def test_named_real_split_requires_a_dataset(rate_videos, settings):
    with pytest.raises(InputError, match=r"--real-split is 'train', but .* has no splits"):
        evaluate(
            rate_videos / "fast", ["fvd"], real=rate_videos / "fast", settings=replace(settings, real_split="train")
        )


def test_torch_has_an_upper_bound_for_the_private_torchscript_loader():
    project = tomllib.loads((REPOSITORY / "packages/evaluation/pyproject.toml").read_text(encoding="utf-8"))["project"]
    (torch,) = (requirement for requirement in map(Requirement, project["dependencies"]) if requirement.name == "torch")
    assert "99" not in torch.specifier
