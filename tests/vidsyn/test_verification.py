"""The check of generated accidents, on a rendered accident whose true boxes are the oracle."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from drivegaze.synthetic.render import SceneRenderer
from drivegaze.synthetic.scene import compose_scene
from vidsyn.entity_boxes import pad_boxes, rasterize_track
from vidsyn.generation.insertion import EntityPath
from vidsyn.generation.trajectories import RoadGeometry
from vidsyn.generation.verification import ApproachVerifier, CandidateDetector, PathVerifier
from vidsyn_eval import Settings
from vidsyn_eval.scorers.registry import open_detector

SIZE = (128, 224)


@pytest.fixture(scope="module")
def accident():
    """The window up to a collision, and the same window with the causal entity far behind the camera."""
    scene = compose_scene(1001, 3)
    indices, entity = range(scene.timing.collision_frame - 15, scene.timing.collision_frame + 1), scene.causal_id
    user, renderer = scene.road_users[entity], SceneRenderer(scene, SIZE)
    hidden_user = replace(user, trajectory=replace(user.trajectory, z_m=user.trajectory.z_m - 500))
    empty_renderer = SceneRenderer(replace(scene, road_users=scene.road_users | {entity: hidden_user}), SIZE)
    frames, source = (np.stack(list(map(item.render_frame, indices))) for item in (renderer, empty_renderer))
    track, detector = renderer.boxes[indices, entity, :4], open_detector(Settings(detector="synthetic", device="cpu"))
    return SimpleNamespace(
        frames=frames,
        source=source,
        track=track,
        region=rasterize_track(pad_boxes(track, 0.04, SIZE), SIZE),
        category=user.category,
        detect_boxes=CandidateDetector(detector).detect_boxes,
    )


def create_label(accident, part_length=16, **changes):
    case = SimpleNamespace(**vars(accident) | changes)
    verifier = PathVerifier(partial(case.detect_boxes, case.category), EntityPath(case.track, 15))
    for start in range(0, 16, part_length):
        verifier.add_frames(*(array[start : start + part_length] for array in (case.frames, case.source, case.region)))
    return verifier.create_label()


def compute_mean_iou(first, second):
    return box_iou(torch.tensor(first).float(), torch.tensor(second).float()).diagonal().mean().item()


def test_label_is_where_the_entity_is_and_not_where_it_was_requested(accident):
    requested = accident.track + np.array([1, 0, 1, 0]) * 0.15 * (accident.track[:, 2:3] - accident.track[:, :1])
    label = create_label(accident, track=requested)
    assert (label.rejection, label.collision_frame) == (None, 15)
    assert compute_mean_iou(label.track, accident.track) > 0.85 > compute_mean_iou(label.track, requested)
    np.testing.assert_allclose(create_label(accident, 5, track=requested).track, label.track, atol=1e-5)


def test_missed_frames_are_interpolated_but_not_extrapolated(accident):
    frames = accident.frames.copy()
    frames[[0, 7]] = accident.source[[0, 7]]
    label = create_label(accident, frames=frames)
    assert label.rejection is None and np.flatnonzero(~label.is_detected).tolist() == [0, 7]
    assert np.isnan(label.track[0]).all()
    np.testing.assert_allclose(label.track[7], label.track[[6, 8]].mean(axis=0))


def test_failures_are_rejected_with_their_reason(accident):
    frames, source, region, track = accident.frames, accident.source, accident.region[..., None], accident.track
    noise = np.random.default_rng(0).integers(0, 256, frames.shape, np.uint8)
    is_margin = region & ~rasterize_track(track, SIZE)[..., None]

    def detect_weakly(*arguments):
        return [item._replace(confident_boxes=item.boxes[:0]) for item in accident.detect_boxes(*arguments)]

    cases = {
        "unedited": ({"frames": source}, "not_found"),
        "noise": ({"frames": np.where(region, noise, source)}, "not_found"),
        "another category": ({"category": "pedestrian" if accident.category != "pedestrian" else "car"}, "not_found"),
        "never confident": ({"detect_boxes": detect_weakly}, "not_found"),
        "vanishes before the collision": ({"frames": np.concatenate([frames[:13], source[13:]])}, "not_found"),
        "appears late": ({"frames": np.concatenate([source[:8], frames[8:]])}, "not_found"),
        "too small": ({"track": track + np.array([-0.7, 0, 0.7, 0]) * (track[:, 2:3] - track[:, :1])}, "off_path"),
        "already there": ({"source": frames}, "in_source"),
        "other surroundings": ({"source": np.where(is_margin, source ^ 128, source)}, "scene_changed"),
    }
    actual = {name: create_label(accident, **changes).rejection for name, (changes, _) in cases.items()}
    assert actual == {name: expected for name, (_, expected) in cases.items()}


def test_continuation_needs_a_road_user_that_approaches_the_bumper(accident):
    def verify_continuation(frames):
        verifier = ApproachVerifier(partial(accident.detect_boxes, accident.category), RoadGeometry(horizon=0.5), 5)
        verifier.add_frames(frames, frames[np.minimum(np.arange(len(frames)), 4)], np.ones(frames.shape[:3], bool))
        return verifier.create_label()

    label = verify_continuation(accident.frames)
    assert label.rejection is None and compute_mean_iou(label.track, accident.track) > 0.85
    for later_frames in (accident.frames[[15] * 8], accident.source[:8]):  # It stays, or leaves the view.
        extended_label = verify_continuation(np.concatenate([accident.frames, later_frames]))
        assert extended_label.rejection is None and extended_label.collision_frame == label.collision_frame >= 14
    assert verify_continuation(accident.source).rejection == "not_found"
    assert verify_continuation(accident.frames[[15] * 16]).rejection == "off_path"
    other_scene = np.concatenate([accident.frames[:5] ^ 128, accident.frames[5:]])
    assert verify_continuation(other_scene).rejection == "scene_changed"
