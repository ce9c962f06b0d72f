"""Pretrained models on real dashcam clips. The captions are model-labeled; the pedestrians' boxes are JAAD's."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from drivegaze.video import read_frames, write_video
from helpers.evaluation_fixtures import make_gaze_map, patch_class_detector, write_frame_directory, write_prompts
from vidsyn_eval import Settings, evaluate
from vidsyn_eval.metrics.embeddings import compute_clip_score
from vidsyn_eval.metrics.frechet import compute_frechet_distance
from vidsyn_eval.models.clip import CLIPEncoder
from vidsyn_eval.models.dinov2 import DINOv2Encoder
from vidsyn_eval.report.text import format_table

pytestmark = pytest.mark.weights

CAPTIONS = {
    "udacity_highway": "driving along a highway under a blue sky",
    "night_rain_city": "a wet city street at night",
    "school_bus_tele": "a yellow school bus on the road ahead",
    "jaad_0027": "shoppers walk across a store's car park",
    "suburb_empty": "an empty suburban road with houses and trees",
}
JAAD_CLIPS = ["jaad_0027", "jaad_0028", "jaad_0061", "jaad_0067"]


@pytest.fixture(scope="module")
def clips_directory(samples):
    return samples / "driving" / "clips"


@pytest.fixture(scope="module")
def windows(clips_directory):
    return [read_frames(clips_directory / f"{name}.mp4", range(0, 16, 2), (224, 398)) for name in CAPTIONS]


def test_clip_score_ranks_the_matching_caption_first_and_truncates_long_captions_correctly(windows):
    """Each long caption has over 100 tokens. If truncation dropped the end token, CLIP would pool another token."""
    clip, captions = CLIPEncoder(Settings()), list(CAPTIONS.values())
    frame_embeds = clip.encode_frames([window[::4] for window in windows])
    short_embeds, long_embeds = (
        clip.encode_texts(captions),
        clip.encode_texts([f"{caption}. " * 20 for caption in captions]),
    )
    scores = np.array([[compute_clip_score(video, text) for text in short_embeds] for video in frame_embeds])
    assert scores.argmax(axis=1).tolist() == list(range(len(captions))) and scores.diagonal().min() > 22
    similarities = np.array([[compute_clip_score(long[None], short) for short in short_embeds] for long in long_embeds])
    assert similarities.argmax(axis=1).tolist() == list(range(len(captions))) and similarities.diagonal().min() > 75


@pytest.mark.thorough
def test_frechet_distance_increases_with_blur_noise_and_shuffling(windows):
    encoder, rng = DINOv2Encoder(Settings()), np.random.default_rng(0)
    windows = [window[:6] for window in windows[:3]]
    real = encoder(windows)

    def compute_distance(distort):
        return compute_frechet_distance(encoder([distort(window) for window in windows]), real)

    def make_blur(sigma_px):
        return lambda window: np.stack([cv2.GaussianBlur(frame, (0, 0), sigma_px) for frame in window])

    def make_noise(sigma):
        return lambda window: (window + rng.normal(0, sigma, window.shape)).clip(0, 255).astype(np.uint8)

    def make_reordering(order):
        return lambda window: window[order]

    for distortions in (
        (make_blur(1), make_blur(4)),
        (make_noise(8), make_noise(40)),
        map(make_reordering, ([0, 1, 3, 2, 4, 5], [3, 0, 5, 1, 4, 2])),
    ):
        mild, strong = map(compute_distance, distortions)
        assert strong > 1.5 * mild > 100


def test_frozen_videos_are_reported(clips_directory, tmp_path, tiny_clip, capsys):
    """Detection uses optical flow and no model. `dusk_queue` has the least motion of the real clips."""
    for name in "dusk_queue", "jaad_0028":
        frames = read_frames(clips_directory / f"{name}.mp4", range(8), (224, 224))
        write_video(tmp_path / f"{name}.mp4", frames, 30)
        write_video(tmp_path / f"{name}_still.mp4", frames[[0] * 8], 30)
    scores = evaluate(tmp_path, ["tempc"], settings=Settings(clip_model=tiny_clip))
    reported_names = re.findall(r"(\w+)\.mp4", capsys.readouterr().err)
    assert reported_names == [
        "dusk_queue_still",
        "jaad_0028_still",
    ] and "TempC is inflated by 2 frozen videos" in format_table(scores)
    moving, still = scores.videos[0].values, scores.videos[1].values
    assert still["tempc"] > moving["tempc"] and still["motion"] < moving["motion"] / 10


def find_tallest_pedestrians(annotations):
    """Return by frame the height and center of the tallest unoccluded pedestrian, as fractions of the frame."""
    root = ElementTree.parse(annotations)
    width, height = (float(root.findtext(f".//original_size/{side}")) for side in ("width", "height"))
    tallest = {}
    for box in root.iterfind("track/box[@occluded='0'][@outside='0']"):
        left, top, right, bottom = (float(box.get(edge)) for edge in ("xtl", "ytl", "xbr", "ybr"))
        candidate = (bottom - top) / height, (left + right) / 2 / width, (top + bottom) / 2 / height
        tallest[int(box.get("frame"))] = max(candidate, tallest.get(int(box.get("frame")), candidate))
    return tallest


def test_afd_is_high_with_gaze_on_pedestrians_and_low_with_gaze_on_the_sky(clips_directory, tmp_path, monkeypatch):
    for name in JAAD_CLIPS:
        tallest = find_tallest_pedestrians(clips_directory / f"{name}.xml")
        frames = [sorted(tallest)[len(tallest) * quarter // 4] for quarter in (1, 2, 3)]
        write_frame_directory(
            tmp_path / "videos" / name, read_frames(clips_directory / f"{name}.mp4", frames, (360, 640))
        )
        write_frame_directory(
            tmp_path / "people" / name / "maps", [make_gaze_map(*tallest[frame][1:]) for frame in frames]
        )
        write_frame_directory(tmp_path / "sky" / name / "maps", [make_gaze_map(0.5, 0.04)] * len(frames))
    rows = [{"video": name, "prompt": "ego-car hits a pedestrian"} for name in JAAD_CLIPS]
    inputs = {"prompts": write_prompts(tmp_path / "prompts.csv", rows)}
    settings = Settings(detector="detr", detector_size=360)
    people, sky = (
        evaluate(tmp_path / "videos", ["afd"], gaze=tmp_path / gaze, settings=settings, **inputs)
        for gaze in ("people", "sky")
    )
    assert people["afd"].value > 90
    assert people["afd_strict"].value > people["afd_strict_chance"].value + 25
    assert sky["afd"].value == sky["afd_strict"].value == 0

    # A box that fills the frame gets a perfect Afd, and an equal chance level.
    full_frame_boxes = {"boxes": np.tile([0.0, 0, 1, 1], (3, 1)), "scores": np.ones(3), "labels": np.ones(3, int)}
    patch_class_detector(monkeypatch, lambda *_: full_frame_boxes | {"counts": np.ones(3, int)})
    degenerate = evaluate(
        tmp_path / "videos", ["afd"], gaze=tmp_path / "people", settings=replace(settings, cache=False), **inputs
    )
    assert degenerate["afd_strict"].value == 100 and degenerate["afd_strict_above_chance"].value == pytest.approx(0)
    assert "Strict Afd is not significantly above the chance level of 100.0%" in format_table(degenerate)
