"""The paths of inserted road users, with OpenCV's projection and the synthetic study's camera as oracles."""

import itertools
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidsyn
from drivegaze import InputError
from drivegaze.synthetic.render import SceneRenderer
from drivegaze.synthetic.scene import compose_scene
from drivegaze.video import read_frames, read_video_info, write_video
from vidsyn.entity_boxes import DIMENSIONS
from vidsyn.generation.insertion import assign_insertions
from vidsyn.generation.trajectories import (
    BUMPER_DISTANCE_M,
    EGO_WIDTH_M,
    TOP_LENGTH_FRACTIONS,
    TRAJECTORY_BEHAVIORS,
    RoadGeometry,
    compute_footprint,
    interpolate_key_frames,
    project_maneuver,
    sample_maneuver,
)
from vidsyn.generation.vanishing_point import estimate_vanishing_point

SIZE, WINDOW = (720, 1280), {"video.frames": 16, "video.fps": 30}
GEOMETRY = RoadGeometry(horizon=0.55, heading=0.45, camera_height=1.3, fov=90)
trajectories, categories = st.sampled_from(list(TRAJECTORY_BEHAVIORS)), st.sampled_from(list(DIMENSIONS))
seeds = st.integers(0, 10**6)


def create_maneuver(trajectory, category, seed, frame_count=60, geometry=GEOMETRY):
    return sample_maneuver(
        trajectory, category, np.arange(frame_count)[::-1] / 30, geometry, np.random.default_rng(seed)
    )


@given(trajectories, categories, seeds)
def test_boxes_equal_opencv_projection(trajectory, category, seed):
    maneuver, (height_m, width_m, length_m) = create_maneuver(trajectory, category, seed), DIMENSIONS[category]
    intrinsics = np.array([[640, 0, 0.45 * 1280], [0, 640, 0.55 * 720], [0, 0, 1]])
    corners = np.array(list(itertools.product((-0.5, 0.5), (-1, 0), (-0.5, 0.5)))) * [width_m, height_m, length_m]
    corners[corners[:, 1] < 0, 2] *= TOP_LENGTH_FRACTIONS.get(category, 0)
    for box, x_m, z_m, heading_rad in zip(project_maneuver(maneuver, category, GEOMETRY, SIZE), *maneuver, strict=True):
        pose = np.array([0, heading_rad, 0]), np.array([x_m, 1.3, z_m])
        points = cv2.projectPoints(corners, *pose, intrinsics, None)[0][:, 0] / SIZE[::-1]
        expected = np.r_[points.min(axis=0), points.max(axis=0)].clip(0, 1)
        if np.isnan(box).all():
            assert (expected[2:] - expected[:2]).min() < 0.01
        else:
            np.testing.assert_allclose(box, expected, atol=1e-6)


@given(trajectories, categories, seeds)
def test_road_user_approaches_and_first_touches_the_bumper_in_the_last_frame(trajectory, category, seed):
    maneuver = create_maneuver(trajectory, category, seed)
    x_m, z_m = compute_footprint(maneuver, DIMENSIONS[category])
    assert z_m[-1].min() == pytest.approx(BUMPER_DISTANCE_M) and z_m[:-1].min() > BUMPER_DISTANCE_M
    assert x_m[-1].min() < EGO_WIDTH_M / 2 and x_m[-1].max() > -EGO_WIDTH_M / 2
    assert (np.diff(maneuver.z_m) <= 1e-9).all()
    start_side = {"left": -1, "oncoming": -1, "right": 1, "out": 1}.get(trajectory.split("-")[-1])
    assert maneuver.x_m[0] * start_side > 3 if start_side else abs(maneuver.x_m[0]) < 1


@given(trajectories, categories, seeds)
def test_longer_video_shows_more_of_the_same_maneuver(trajectory, category, seed):
    short, long = (np.array(create_maneuver(trajectory, category, seed, count)) for count in (16, 90))
    np.testing.assert_allclose(long[:, -16:], short)
    assert not np.allclose(create_maneuver(trajectory, category, seed + 1, 16), short)


@pytest.mark.parametrize("trajectory", TRAJECTORY_BEHAVIORS)
def test_left_hand_traffic_mirrors_only_trajectories_without_a_named_side(trajectory):
    right, left = (
        create_maneuver(trajectory, "car", 0, geometry=RoadGeometry(left_hand_traffic=flag)) for flag in (False, True)
    )
    np.testing.assert_allclose(left.x_m, right.x_m * (-1 if trajectory in ("oncoming", "pull-out") else 1))


def test_key_frames_are_interpolated_at_constant_velocity_in_space():
    x_m, z_m = np.linspace(-3, 0.5, 21), np.linspace(20, 5, 21)
    corners = GEOMETRY.project_points(x_m - 0.4, 1.8, z_m, SIZE), GEOMETRY.project_points(x_m + 0.4, 0, z_m, SIZE)
    track = np.hstack(corners)
    actual = interpolate_key_frames(np.array([2, 22]), track[[0, 20]], np.arange(25))
    np.testing.assert_allclose(actual, track[np.clip(np.arange(25) - 2, 0, 20)])


@pytest.mark.parametrize(("category_count", "trajectory_count"), [(5, 7), (2, 4), (3, 3), (1, 1)])
def test_insertions_cover_every_combination_once(category_count, trajectory_count):
    nouns, names = list(DIMENSIONS)[:category_count], list(TRAJECTORY_BEHAVIORS)[:trajectory_count]
    insertions = assign_insertions(["clip"], nouns, list(map(Path, names)), RoadGeometry())
    assert sorted((item.category, item.trajectory) for item in insertions) == sorted(itertools.product(nouns, names))


@pytest.fixture(scope="module")
def scene_video(tmp_path_factory):
    scene, path = compose_scene(1001, 11), tmp_path_factory.mktemp("scene") / "scene.mp4"
    write_video(path, itertools.islice(SceneRenderer(scene, (180, 320)), 20), 30)
    return scene, path


def test_vanishing_point_equals_that_of_the_synthetic_camera(scene_video):
    scene, path = scene_video
    camera = scene.camera
    expected_x = 0.5 - camera.focal_length * np.tan(camera.yaw_rad[10] - scene.ego.heading_rad[10])
    assert estimate_vanishing_point(path, 19) == pytest.approx((expected_x, camera.horizon_y[10]), abs=0.04)


@pytest.mark.parametrize("shift_px", [0, 2])
def test_standing_or_panning_camera_has_no_vanishing_point(scene_video, tmp_path, shift_px):
    frame = read_frames(scene_video[1], [0])[0]
    write_video(tmp_path / "a.mp4", (np.roll(frame, shift_px * index, axis=1) for index in range(12)), 30)
    assert estimate_vanishing_point(tmp_path / "a.mp4", 11) is None


@pytest.mark.parametrize(("name", "horizon"), [("dusk_queue", 0.71), ("udacity_highway", 0.57)])
def test_horizon_of_real_clips_equals_model_labelled_row(samples, name, horizon):
    path = samples / f"driving/clips/{name}.mp4"
    assert estimate_vanishing_point(path, 59)[1] == pytest.approx(horizon, abs=0.04)


def test_preview_draws_the_box_of_a_key_frame_without_a_model(scene_video, tmp_path):
    (table := tmp_path / "path.csv").write_text("Frame;X0;Y0;X1;Y1\n4;0,1;0,4;0,2;0,6\n\n17;0,25;0,25;0,75;0,75\n")
    (path,) = vidsyn.preview_trajectories(
        scene_video[1], tmp_path / "out", insert="deer", trajectory=table, overrides=WINDOW
    )
    assert path == tmp_path / "out/paths/scene.mp4" and read_video_info(path).num_frames == 16
    frame = read_frames(path, [15])[0, :216].astype(int)
    rows, columns = np.nonzero(np.abs(frame - (0, 213, 255)).max(axis=2) < 60)
    assert [columns.min() / 384, rows.min() / 216, columns.max() / 384, rows.max() / 216] == pytest.approx(
        [0.25, 0.25, 0.75, 0.75], abs=0.015
    )


@pytest.mark.parametrize(
    ("options", "table", "message"),
    [
        ({"geometry": {"horizon": 1, "camera_height": 5}}, None, "the car of the trajectory .* is outside the frame"),
        ({"geometry": {"fov": 400}}, None, "road geometry is invalid: fov"),
        ({"geometry": {"pitch": 1}}, None, "road geometry is invalid: .*pitch"),
        ({"seconds": 2}, None, "needs 60 source frames, but the clip has 20"),
        ({"seconds": float("nan")}, None, "--seconds must be above 0"),
        ({"trajectory": "sideways"}, None, "--trajectory must be one table of boxes, or any of cross-from-left"),
        ({"insert": "deer"}, None, "--insert must be pedestrian, .* got 'deer'"),
        ({"insert": " "}, None, "--insert must name a road user"),
        ({}, "frame,x0,y0,x1,y1\n9,0.9,0.5,1.4,0.9\n", "is not a box"),
        ({}, "frame,x0,y0,x1,y1\n90,0.1,0.5,0.4,0.9\n", "its last key frame, 90, is the collision"),
        ({}, "x0,y0,x1,y1\n0.1,0.5,0.4,0.9\n", "has a box without a `frame`"),
        ({}, "frame,x0,y0,x1,y1\n9,0.1,0.5,0.4,0.9\n9,0.5,0.5,0.7,0.9\n", "has 2 boxes for frame 9"),
        ({}, "clip_id,frame,x0,y0,x1,y1\nother,9,0.1,0.5,0.4,0.9\n", "table has no row for it"),
        ({"geometry": {"fov": 90}}, "frame,x0,y0,x1,y1\n9,0.1,0.5,0.4,0.9\n", "apply to a named --trajectory"),
    ],
)
def test_unusable_path_is_rejected(scene_video, tmp_path, options, table, message):
    defaults = {"insert": "car", "trajectory": "stop-ahead", "overrides": WINDOW}
    if table:
        defaults["trajectory"] = tmp_path / "path.csv"
        defaults["trajectory"].write_text(table)
    with pytest.raises(InputError, match=message):
        vidsyn.preview_trajectories(scene_video[1], tmp_path / "out", **defaults | options)
    assert not list(tmp_path.rglob("*.mp4"))
