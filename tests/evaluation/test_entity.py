"""Entity accuracy, on synthetic edits whose categories are colors that a stub model recognizes exactly."""

import base64
import json
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from drivegaze.utils.errors import InputError
from helpers import tiny_scorers
from helpers.evaluation_fixtures import (
    make_panning_video,
    patch_class_detector,
    run_eval_command,
    write_frame_directory,
    write_manifest,
    write_prompts,
)
from vidsyn_eval import Scores, Settings, compare, evaluate
from vidsyn_eval.inputs.metadata import VideoMetadata
from vidsyn_eval.metrics.entity import crop_region, select_judged_frames
from vidsyn_eval.models.entity_judge import EntityJudge

COLORS = {"car": (255, 0, 0), "truck": (0, 255, 0), "deer": (0, 0, 255), "smear": (255, 255, 0), "road": (0, 0, 0)}
REGION, UNEDITED_TRUCK = np.s_[:, 8:24, 8:16], np.s_[:, :, 32:]
EDITS = {
    "good": ("truck", "truck"),
    "unchanged": ("truck", "car"),
    "smeared": ("truck", "smear"),
    "wildlife": ("deer", "deer"),
}
"""For each video, the requested category and the category in its region. A large truck is outside every region."""
EXPECTED_VERDICTS = {name: {"entity": actual, "entity_source": "car"} for name, (_, actual) in EDITS.items()}


@pytest.fixture
def settings(tiny_clip, monkeypatch):
    def encode_crops(_, videos):
        areas = [[(video[0] == color).all(axis=2).mean() for color in COLORS.values()] for video in videos]
        return np.pad(np.multiply(areas, [1, 1, 1, 1, 0.01]), [(0, 0), (0, 1)])[:, None]

    def encode_texts(_, texts):
        return np.array([[*(name in text for name in COLORS), 0.01] for text in texts], float)

    monkeypatch.setattr(EntityJudge, "encode_frames", encode_crops)
    monkeypatch.setattr(EntityJudge, "encode_texts", encode_texts)
    return Settings(judge_model=tiny_clip, clip_model=tiny_clip)


def write_edits(root, name, is_local=True, edits=EDITS):
    """Write the run `name`, whose `edits` replace a car in `REGION`, and return its directory."""
    frames, masks, entries = np.zeros((6, 32, 64, 3), np.uint8), np.zeros((6, 32, 64), np.uint8), []
    frames[UNEDITED_TRUCK], masks[REGION] = COLORS["truck"], 255
    for video, (requested, actual) in edits.items():
        frames[REGION] = COLORS["car"]
        source = write_frame_directory(root / "sources" / video, [0 * frames[0], *frames])
        frames[REGION] = COLORS[actual]
        write_frame_directory(root / name / video, frames)
        write_frame_directory(root / name / "masks" / video, masks)
        entry = {"video": video, "clip_id": video, "source": str(source), "source_frames": list(range(1, 7))}
        entry |= {"entity": requested, "prompt": f"ego-car hits a {requested}", "source_prompt": "ego-car hits a car"}
        entries.append(entry | {"region": {"origin": "box", "masks": f"masks/{video}"} if is_local else None})
    return write_manifest(root / name, entries)


def get_verdicts(scores):
    return {video.video: video.verdicts for video in scores.videos}


def test_entity_judges_only_the_edited_region(tmp_path, settings):
    scores = evaluate(write_edits(tmp_path, "edits"), settings=settings, save=tmp_path / "scores.json")
    assert get_verdicts(scores) == get_verdicts(Scores.load(tmp_path / "scores.json")) == EXPECTED_VERDICTS
    assert [scores[name].value for name in ("entity", "entity_source", "entity_gain")] == [50, 0, 50]
    wilson = scipy.stats.binomtest(0, 4).proportion_ci(method="wilson")
    assert scores["entity_source"].high == pytest.approx(100 * wilson.high)
    assert scores["entity"].protocol["counts"]["smears"] == 1


def test_whole_frame_region_includes_unedited_truck_in_source_score(tmp_path, settings):
    scores = evaluate(write_edits(tmp_path, "edits"), ["entity"], settings=replace(settings, judge_region="frame"))
    assert [scores[name].value for name in ("entity", "entity_source", "entity_gain")] == [75, 75, 0]


def test_boxes_table_uses_source_frame_indices_and_excludes_clips_without_boxes(tmp_path, settings, capsys):
    rows = [f"{name},6,0.125,0.25,0.25,0.75\n{name},0,0.5,0,1,1\n" for name in ("good", "unchanged")]
    (boxes := tmp_path / "boxes.csv").write_text("".join(["clip_id,frame,x0,y0,x1,y1\n", *rows]))
    scores = evaluate(write_edits(tmp_path, "edits", is_local=False), ["entity"], boxes=boxes, settings=settings)
    assert get_verdicts(scores) == EXPECTED_VERDICTS | {"smeared": {}, "wildlife": {}}
    assert scores["entity"].protocol["counts"]["videos_without_region"] == 2
    assert re.search("no region for --judge-region boxes: .*smeared", capsys.readouterr().err)


def test_mask_from_prompts_table_requires_no_source(tmp_path, settings):
    write_edits(tmp_path, "edits")
    row = {"video": "good", "prompt": "ego-car hits a lorry", "mask": "edits/masks/good/000000.png"}
    prompts = write_prompts(tmp_path / "prompts.csv", [row])
    scores = evaluate(tmp_path / "edits/good", ["entity"], prompts=prompts, settings=settings)
    assert list(scores) == ["entity"] and scores["entity"].value == 100
    with pytest.raises(InputError, match="entity needs regions: specify --boxes"):
        evaluate(tmp_path / "edits/good", ["entity"], prompts=write_prompts(prompts, [row | {"mask": ""}]))


def test_compare_judges_local_and_full_frame_editors_at_the_replaced_entity(tmp_path, settings, tiny_detr, monkeypatch):
    def detect_two_cars(*_):
        boxes = np.tile([[0.125, 0.25, 0.25, 0.75], [0.6, 0.2, 0.9, 0.8]], (6, 1))
        return {"boxes": boxes, "scores": np.tile([0.8, 0.9], 6), "labels": np.full(12, 2), "counts": np.full(6, 2)}

    patch_class_detector(monkeypatch, detect_two_cars)
    smears = {name: (requested, "smear") for name, (requested, _) in EDITS.items()}
    runs = [write_edits(tmp_path, "global", is_local=False, edits=smears), write_edits(tmp_path, "local")]
    comparison = compare(runs, settings=replace(settings, detector=tiny_detr))
    assert get_verdicts(comparison.runs["local"]) == EXPECTED_VERDICTS
    assert comparison.differences["local"]["entity"].value == 50 and "Entity accuracy" in comparison.markdown()
    with pytest.raises(InputError, match=r"\(--judge-region\) differs"):
        compare([comparison.runs["global"], evaluate(runs[1], settings=settings)])


def test_report_has_every_verdict_with_its_crops(tmp_path, settings):
    options = "--judge-model", settings.judge_model, "--report", tmp_path / "report.html", "--json"
    assert (
        json.loads(run_eval_command("entity", write_edits(tmp_path, "edits"), *options).stdout)["entity"]["value"] == 50
    )
    cards = re.findall(r'<figure class="verdict">.*?</figure>', (tmp_path / "report.html").read_text(), re.DOTALL)
    assert ["Accepted" in card for card in cards] == [True, False, False, True]
    jpegs = [
        np.frombuffer(base64.b64decode(text), np.uint8)
        for text in re.findall(r'src="[^"]*jpeg;base64,([^"]+)', cards[0])
    ]
    centers = [cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)[80, 80] for jpeg in jpegs]
    np.testing.assert_allclose(centers, [COLORS["car"], COLORS["truck"]], atol=8)
    assert "<video" in cards[0]


@pytest.mark.parametrize(
    ("prompt", "expected"), [("a bus hits a truck", "truck"), ("a bus hits a dog", None), ("a bus hits a van", "bus")]
)
def test_new_entity_is_unchanged_road_user_only_if_no_category_was_replaced(prompt, expected):
    assert VideoMetadata(prompt=prompt, source_prompt="a bus hits a taxi").new_entity == expected


def test_judged_frames_have_a_region_and_crops_keep_the_aspect_ratio():
    rng = np.random.default_rng(0)
    for _ in range(50):
        has_region = rng.random(16) < rng.random()
        indices = select_judged_frames(np.outer(has_region, [2, 2, 9, 9]))
        assert has_region[indices].all() and len(set(indices)) == min(3, has_region.sum())
        height, width = rng.integers(4, 20, 2)
        crop = crop_region(np.zeros((32, 32, 3), np.uint8), np.array([5, 7, 5 + width, 7 + height]))
        assert crop.shape == (max(height, width), max(height, width), 3)
        assert cv2.boundingRect((crop[..., 0] == 0).view(np.uint8))[2:] == (width, height)


def test_siglip_judge_equals_the_upstream_pipeline(tmp_path):
    directory, frames = tiny_scorers.write_siglip(tmp_path), make_panning_video(0, 2, (32, 32))
    processor, model = (cls.from_pretrained(directory) for cls in (transformers.AutoProcessor, transformers.AutoModel))
    inputs = processor(text=["a car.", "a deer."], images=list(frames), padding="max_length", max_length=64)
    with torch.no_grad():
        expected = model(**inputs.convert_to_tensors("pt"))
    judge = EntityJudge(Settings(judge_model=directory))
    embeds = np.vstack([judge.encode_frames([frames])[0], judge.encode_texts(["A car.", "a deer."])])
    embeds /= np.linalg.norm(embeds, axis=1, keepdims=True)
    np.testing.assert_allclose(embeds, np.vstack([expected.image_embeds, expected.text_embeds]), atol=1e-4)
