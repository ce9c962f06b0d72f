"""The built-in miniature and the detector of synthetic road users, on a synthetic scene that neither was trained on."""

from pathlib import Path

import numpy as np
import pytest

import vidsyn
from drivegaze.formats.prompts import format_forward_prompt
from drivegaze.synthetic.render import SceneRenderer
from drivegaze.synthetic.scenario import generate_texts
from drivegaze.synthetic.scene import compose_scene
from vidsyn.entity_boxes import rasterize_track
from vidsyn.pretrained import MINIATURE, resolve_location
from vidsyn_eval import Settings
from vidsyn_eval.scorers.registry import open_detector

SIZE = (180, 320)


@pytest.fixture(scope="module")
def scene():
    """Return the window that ends at the collision, the causal entity's boxes, its category and the prompt."""
    scene = compose_scene(1001, 3)
    renderer, indices = (
        SceneRenderer(scene, SIZE),
        range(scene.timing.collision_frame - 15, scene.timing.collision_frame + 1),
    )
    frames, annotation = (
        np.stack([renderer.render_frame(index) for index in indices]),
        generate_texts(scene.scenario, scene.create_rng("options")),
    )
    prompt = format_forward_prompt(annotation["cause"], annotation["collision"])
    return frames, renderer.boxes[indices, scene.causal_id, :4], scene.scenario.category, prompt


def test_miniature_is_smaller_than_20_mb():
    assert 10**7 < sum(path.stat().st_size for path in Path(resolve_location(MINIATURE)).rglob("*.*")) < 2 * 10**7


@pytest.mark.weights
def test_miniature_edits_only_the_causal_entity(scene, capsys):
    frames, track, category, prompt = scene
    model = vidsyn.load("miniature", device="cpu", steps=1, guidance=1)
    result, is_entity = (
        model.edit(frames, source_prompt=prompt, swap=f"{category}:cyclist"),
        rasterize_track(track, SIZE),
    )
    assert result.region[is_entity].mean() > 0.85 and result.region.mean() < 3 * is_entity.mean()
    assert np.array_equal(result.frames[~result.region], frames[~result.region]) and (result.frames != frames).any()
    assert "trained only on synthetic scenes" in capsys.readouterr().err


def test_synthetic_detector_finds_entity_but_not_its_mean_color(scene):
    frames, track, category, _ = scene
    detector, is_entity = open_detector(Settings(detector="synthetic", device="cpu")), rasterize_track(track, SIZE)

    def compute_hit_rate(video):
        detections, hits = detector.detect(video, ""), []
        for regions, box in zip(
            detector.select_regions(category, category, detections, detections), track, strict=True
        ):
            hits.append((np.abs(regions.paper - box).max(axis=1, initial=0) < 0.1).any())
        return np.mean(hits)

    erased = np.where(is_entity[..., None], frames[is_entity].mean(axis=0).astype(np.uint8), frames)
    assert compute_hit_rate(frames) >= 0.75 and compute_hit_rate(erased) == 0
