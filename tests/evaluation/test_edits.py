"""Background preservation and edit direction, on synthetic edits whose expected scores are known."""

import cv2
import numpy as np
import pytest

from drivegaze.utils.errors import InputError
from drivegaze.video import write_video
from helpers.evaluation_fixtures import (
    make_panning_video,
    patch_class_detector,
    write_frame_directory,
    write_manifest,
    write_prompts,
)
from vidsyn_eval import Settings, evaluate
from vidsyn_eval.models.clip import CLIPEncoder
from vidsyn_eval.report.text import format_table

SOURCE_PROMPT = "a person waves, resulting in that a bus hits a taxi"
CAR = np.s_[:, 8:24, 8:24]
MAX_PSNR_DB = 10 * np.log10(255**2 * 12)


def compute_psnr(mean_squared_error):
    return 10 * np.log10(255**2 / mean_squared_error)


@pytest.fixture
def edits(tmp_path):
    """Two edits of one source: `local` changes only its car, and `global` also adds 10 to all other pixels."""
    source = make_panning_video(0, 4, (32, 64)) // 2
    write_frame_directory(tmp_path / "source", source)
    mask = np.zeros((4, 32, 64), np.uint8)
    mask[CAR] = 1
    write_frame_directory(tmp_path / "out/masks/local", mask)
    write_frame_directory(tmp_path / "out/masks/global", 0 * mask + 255)
    entries = []
    for name, frames in ("local", source.copy()), ("global", source + 10):
        frames[CAR] = source[CAR] + 100
        write_frame_directory(tmp_path / "out" / name, frames)
        source_fields = {"source": str(tmp_path / "source"), "source_frames": [0, 1, 2, 3]}
        prompts = {"source_prompt": SOURCE_PROMPT, "prompt": "a bus hits a dog"}
        entries.append(
            {"video": name, "region": {"origin": "prompts", "masks": f"masks/{name}"}} | source_fields | prompts
        )
    return write_manifest(tmp_path / "out", entries)


def get_video_values(scores, metric):
    return {video.video: video.values.get(metric) for video in scores.videos}


def test_default_region_is_detected_in_the_source_for_every_editor(edits, tiny_detr, monkeypatch, capsys):
    def detect_car_in_one_frame(_, frames, query):
        assert frames.max() < 128, "the detector must run only on the source"
        boxes = np.array([[8 / 64, 8 / 32, 24 / 64, 24 / 32], [0.5, 0, 1, 1]])
        return {"boxes": boxes, "scores": np.ones(2), "labels": np.array(labels), "counts": np.array([0, 2, 0, 0])}

    labels, settings = [2, 0], Settings(detector=tiny_detr, cache=False)
    patch_class_detector(monkeypatch, detect_car_in_one_frame)
    scores = evaluate(edits, ["background"], settings=settings)
    assert get_video_values(scores, "background_psnr") == pytest.approx(
        {"local": MAX_PSNR_DB, "global": compute_psnr(100)}
    )
    assert scores["region_area"].value == pytest.approx(100 * 24 * 24 / (32 * 64))
    assert scores["background_ssim"].protocol["region"].startswith("entity:")
    labels = [0, 0]
    with pytest.raises(InputError, match="None of the videos"):
        evaluate(edits, ["background"], settings=settings)
    assert "no detection of the replaced entity in the source" in capsys.readouterr().err


def test_regions_own_and_frame_are_scored_and_reported(edits, capsys):
    mask_scores = evaluate(edits, ["background"], settings=Settings(region="own"))
    assert get_video_values(mask_scores, "background_psnr") == {"local": pytest.approx(MAX_PSNR_DB), "global": None}
    assert mask_scores["background_psnr"].protocol["counts"]["videos_without_region"] == 1
    assert "with too little background" in capsys.readouterr().err and "editor's own masks" in format_table(mask_scores)
    frame_scores = evaluate(edits, ["background"], settings=Settings(region="frame"))
    assert get_video_values(frame_scores, "background_psnr")["local"] == pytest.approx(compute_psnr(100**2 / 8))


@pytest.mark.parametrize("mask", ["out/masks/local", "large.png", "mask.mp4"])
def test_prompts_table_provides_source_and_mask_without_a_manifest(edits, tmp_path, mask):
    (edits / "manifest.jsonl").unlink()
    large_mask = np.zeros((4, 64, 128, 3), np.uint8)
    large_mask[:, 16:48, 16:48] = 255
    cv2.imwrite(str(tmp_path / "large.png"), large_mask[0])
    write_video(tmp_path / "mask.mp4", large_mask, 30)
    write_frame_directory(
        tmp_path / "long", [*make_panning_video(1, 3, (32, 64)), *make_panning_video(0, 4, (32, 64)) // 2]
    )
    row = {"video": "global", "prompt": "a dog", "source": "long", "mask": mask, "group": "V2D"}
    table = write_prompts(tmp_path / "prompts.csv", [row | {"start_frame": 3}])
    scores = evaluate(edits / "global", ["background"], prompts=table)
    assert scores["background_psnr"].protocol["breakdowns"]["group"]["V2D"]["value"] == pytest.approx(compute_psnr(100))
    assert scores["region_area"].value == 12.5
    for columns, message in ({}, "Specify its start_frame"), ({"start_frame": 3, "mask": "long"}, "its mask .* has 7"):
        with pytest.raises(InputError, match=message):
            evaluate(edits / "global", ["background"], prompts=write_prompts(table, [row | columns]))


def test_trimmed_source_is_read_from_frame_zero_regardless_of_start_frame(edits, tmp_path):
    (edits / "manifest.jsonl").unlink()
    row = {"video": "local", "prompt": "a dog", "source": "source", "mask": "out/masks/local", "start_frame": 1}
    table = write_prompts(tmp_path / "prompts.csv", [row])
    for frame_count in None, 3:
        scores = evaluate(edits / "local", ["background"], prompts=table, settings=Settings(frames=frame_count))
        assert scores["background_psnr"].value == pytest.approx(MAX_PSNR_DB)


@pytest.mark.parametrize("size", [None, (16, 24)])
def test_padding_of_a_local_edit_with_odd_sides_is_cropped(tmp_path, tiny_i3d, size):
    entries = []
    for name in "01":
        source = make_panning_video(int(name), 9, (33, 47))
        write_frame_directory(tmp_path / "masks" / name, np.zeros((9, 33, 47), np.uint8))
        for directory in tmp_path, tmp_path / "real":
            write_frame_directory(directory / name, np.pad(source, [(0, 0), (0, 1), (0, 1), (0, 0)], "edge"))
        source_fields = {"source": str(write_frame_directory(tmp_path / "sources" / name, source)), "protocol": "aedit"}
        entries.append({"video": name, "region": {"origin": "box", "masks": f"masks/{name}"}} | source_fields)
    settings = Settings(region="own", size=size, feature_weights=tiny_i3d)
    scores = evaluate(write_manifest(tmp_path, entries), ["background", "fvd"], settings=settings)
    assert scores["background_psnr"].value == pytest.approx(MAX_PSNR_DB) and scores["fvd"].value < 1e-12


def test_direction_is_the_clip_score_of_the_prompt_minus_that_of_the_source_prompt(edits, tmp_path, tiny_clip, capsys):
    settings = Settings(clip_model=tiny_clip, judge_model=tiny_clip)

    def compute_clip_score(directory, prompt):
        table = write_prompts(tmp_path / "prompts.csv", [{"video": directory.name, "prompt": prompt}])
        return evaluate(directory, ["clip"], prompts=table, settings=settings)["clip"].value

    edited, unedited = (
        compute_clip_score(directory, "a bus hits a dog") - compute_clip_score(directory, SOURCE_PROMPT)
        for directory in (edits / "local", tmp_path / "source")
    )
    # The two texts of `global` differ only after the 77th token.
    row = {"video": "global", "prompt": "a " * 80 + "dog", "source_prompt": "a " * 80 + "car"}
    scores = evaluate(edits, prompts=write_prompts(tmp_path / "prompts.csv", [row]), settings=settings)
    assert [scores[f"direction{suffix}"].value for suffix in ("", "_source", "_gain")] == pytest.approx(
        [edited, unedited, edited - unedited], abs=1e-4
    )
    assert (scores["direction"].n, scores["direction"].protocol["counts"]["videos_without_new_prompt"]) == (1, 1)
    stderr = capsys.readouterr().err
    assert "two prompts that CLIP embeds identically" in stderr and "background preservation needs a detector" in stderr


def test_frame_accuracy_counts_the_frames_that_prefer_the_new_prompt(edits, tiny_clip, monkeypatch):
    def encode_frames(_, videos):
        """The edits' last three frames are closest to the prompt, and all others to the source prompt."""
        return np.array([[[0, 1]] + [[video.max() > 127, 0.5]] * 3 for video in videos], float)

    monkeypatch.setattr(CLIPEncoder, "encode_frames", encode_frames)
    monkeypatch.setattr(
        CLIPEncoder,
        "encode_texts",
        lambda _, texts: np.array([["dog" in text, "taxi" in text] for text in texts], float),
    )
    scores = evaluate(edits, ["direction"], settings=Settings(clip_model=tiny_clip))
    assert (scores["frame_accuracy"].value, scores["frame_accuracy_source"].value) == (75, 0)
