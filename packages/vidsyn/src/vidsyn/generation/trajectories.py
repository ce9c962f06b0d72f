"""The path of an inserted road user, as a track: from a named maneuver in perspective, or from key frames.

Road coordinates are in meters and relative to the camera: x to the right and z forward. Time counts backward from the
collision, so a longer video shows more of the same maneuver.
"""

from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from drivegaze.video import Size
from vidsyn.entity_boxes import DIMENSIONS, Dimensions

TRAJECTORY_BEHAVIORS = {
    "cross-from-left": "crossing_from_left",
    "cross-from-right": "crossing_from_right",
    "cut-in-left": "cutting_in_from_left",
    "cut-in-right": "cutting_in_from_right",
    "oncoming": "oncoming_drift",
    "stop-ahead": "braking_hard",
    "pull-out": "pulling_out",
}
"""Each named trajectory, with the synthetic study's behavior whose wording its prompt uses."""

BUMPER_DISTANCE_M, EGO_WIDTH_M = 2.2, 1.8
TOP_LENGTH_FRACTIONS = {"car": 0.5, "truck": 1.0, "bus": 1.0}
"""The length of a vehicle's roof, as a fraction of its own. The top of any other road user is a head, at its center."""
_LANE_WIDTH_M, _NEAR_PLANE_M = 3.1, 0.4
_SPEED_RANGES_M_S = {"pedestrian": (1.8, 3.0), "cyclist": (3.5, 6.0)}
_VEHICLE_SPEED_RANGE_M_S, _EGO_SPEED_RANGE_M_S = (5.0, 8.0), (3.5, 6.5)
_MAX_MERGE_ANGLE_RAD, _MAX_ONCOMING_SPEED_M_S = 0.6, 3.5
_MIN_VISIBLE_SIDE = 0.01
"""A smaller box, as a fraction of the frame, is too distant or too far outside the frame to be drawn."""

Fraction = Annotated[float, Field(ge=0, le=1)]


class RoadGeometry(BaseModel):
    """The camera and the ego-car's motion, which position a named trajectory in the frame.

    Attributes:
        horizon: The row of the horizon, as a fraction of the frame's height. Default: estimated, or else 0.6.
        heading: The column toward which the ego-car drives, as a fraction of the width. Default: estimated, or 0.5.
        camera_height: The camera's height above the road, in meters. Default: 1.5.
        fov: The horizontal field of view, in degrees. Default: 80.
        ego_speed: The ego-car's speed in m/s. Default: sampled from 3.5 to 6.5 for each video.
        left_hand_traffic: Whether `oncoming` starts on the right and `pull-out` on the left. Default: False.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    horizon: Fraction | None = None
    heading: Fraction | None = None
    camera_height: Annotated[float, Field(ge=0.2, le=5)] = 1.5
    fov: Annotated[float, Field(ge=10, le=150)] = 80.0
    ego_speed: Annotated[float, Field(ge=1, le=70)] | None = None
    left_hand_traffic: bool = False

    @property
    def focal_length(self) -> float:
        """The focal length, as a fraction of the frame's width."""
        return 0.5 / np.tan(np.radians(self.fov) / 2)

    @property
    def vanishing_point(self) -> tuple[float, float]:
        """`heading` and `horizon`. Where they are unknown, it is a little below the center, as in most dashcams."""
        return (0.5 if self.heading is None else self.heading), (0.6 if self.horizon is None else self.horizon)

    def project_points(self, x_m: np.ndarray, y_m: np.ndarray | float, z_m: np.ndarray, size: Size) -> np.ndarray:
        """Return (..., 2) fractions of a frame of `size`, for points `y_m` above the road.

        The principal point is moved to the vanishing point, which approximates a small pitch and yaw.
        """
        scale = self.focal_length / np.maximum(z_m, _NEAR_PLANE_M)
        column, row = self.vanishing_point
        return np.stack([column + scale * x_m, row + scale * (self.camera_height - y_m) * size[1] / size[0]], axis=-1)


class Maneuver(NamedTuple):
    """A road user's pose in each frame. A heading of 0 points along the road, and positive values to the right."""

    x_m: np.ndarray
    z_m: np.ndarray
    heading_rad: np.ndarray


def sample_maneuver(
    trajectory: str, category: str, time_to_collision_s: np.ndarray, geometry: RoadGeometry, rng: np.random.Generator
) -> Maneuver:
    """Sample the poses of a `category` that touches the ego-car's bumper in the last frame, whose time must be 0."""
    dimensions, time_s = DIMENSIONS[category], time_to_collision_s
    speed_m_s = rng.uniform(*_SPEED_RANGES_M_S.get(category, _VEHICLE_SPEED_RANGE_M_S))
    sampled_ego_speed_m_s, duration_s = rng.uniform(*_EGO_SPEED_RANGE_M_S), rng.uniform(1.2, 1.8)
    ego_speed_m_s = geometry.ego_speed or sampled_ego_speed_m_s
    side = -1 if trajectory.endswith("left") or trajectory == "oncoming" else 1
    side *= -1 if geometry.left_hand_traffic and trajectory in ("oncoming", "pull-out") else 1
    # The impact is on the side of approach, and within the view of a narrow lens.
    max_offset_m = min(EGO_WIDTH_M / 2, 0.4 * BUMPER_DISTANCE_M / geometry.focal_length)
    impact_x_m = side * max_offset_m * rng.uniform(0.1, 1)
    if trajectory.startswith("cross"):
        impact_x_m += side * rng.uniform(0, 0.4) * dimensions.length_m
        x_m = impact_x_m + side * np.minimum(speed_m_s * time_s, _LANE_WIDTH_M)
        z_m, heading_rad = ego_speed_m_s * time_s, np.full_like(time_s, -side * np.pi / 2)
    elif trajectory == "stop-ahead":
        x_m, heading_rad = np.full_like(time_s, rng.choice([-1, 1]) * impact_x_m), np.zeros_like(time_s)
        # It brakes uniformly from the ego-car's speed, and stands still at the collision.
        braking_s = np.minimum(time_s, duration_s)
        z_m = ego_speed_m_s * (braking_s - braking_s**2 / (2 * duration_s))
    else:
        if trajectory == "oncoming":
            forward_m_s = -min(speed_m_s, _MAX_ONCOMING_SPEED_M_S)
        else:
            forward_m_s = min(speed_m_s, (0.35 if trajectory == "pull-out" else 0.6) * ego_speed_m_s)
        progress, distance_m = 1 - np.minimum(time_s / duration_s, 1), side * _LANE_WIDTH_M - impact_x_m
        x_m = side * _LANE_WIDTH_M - distance_m * progress**2 * (2.3 - 1.3 * progress)
        lateral_m_s = -distance_m * progress * (4.6 - 3.9 * progress) / duration_s
        z_m = (ego_speed_m_s - forward_m_s) * time_s
        heading_rad = np.arctan(lateral_m_s / forward_m_s).clip(-_MAX_MERGE_ANGLE_RAD, _MAX_MERGE_ANGLE_RAD)
    _, corner_z_m = compute_footprint(Maneuver(x_m, z_m, heading_rad), dimensions)
    return Maneuver(x_m, z_m + BUMPER_DISTANCE_M - corner_z_m[-1].min(), heading_rad)


def compute_footprint(maneuver: Maneuver, dimensions: Dimensions) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and z of the footprint's corners, each (frames, 4)."""
    x_m, z_m, heading_rad = (values[:, None] for values in maneuver)
    right_m = np.array([-1, 1, 1, -1]) * dimensions.width_m / 2
    forward_m = np.array([-1, -1, 1, 1]) * dimensions.length_m / 2
    sin, cos = np.sin(heading_rad), np.cos(heading_rad)
    return x_m + right_m * cos + forward_m * sin, z_m - right_m * sin + forward_m * cos


def project_maneuver(maneuver: Maneuver, category: str, geometry: RoadGeometry, size: Size) -> np.ndarray:
    """Return the track (frames, 4) that bounds the road user's footprint and top, with NaN where it is not visible."""
    dimensions = DIMENSIONS[category]
    top = dimensions._replace(length_m=dimensions.length_m * TOP_LENGTH_FRACTIONS.get(category, 0))
    faces = (compute_footprint(maneuver, dimensions), 0.0), (compute_footprint(maneuver, top), dimensions.height_m)
    corners = np.hstack([geometry.project_points(x_m, y_m, z_m, size) for (x_m, z_m), y_m in faces])
    track = np.hstack([corners.min(axis=1), corners.max(axis=1)]).clip(0, 1)
    track[(track[:, 2:] - track[:, :2]).min(axis=1) < _MIN_VISIBLE_SIDE] = np.nan
    return track


def interpolate_key_frames(key_frames: np.ndarray, boxes: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
    """Return the track at `frame_indices`, given `boxes` (count, 4) at ascending `key_frames`.

    Between key frames the road user has a constant velocity in space, so the reciprocal of its height changes
    linearly. Outside them it keeps the nearest box.
    """
    depths = 1 / (boxes[:, 3] - boxes[:, 1])
    edges = np.stack([np.interp(frame_indices, key_frames, edge * depths) for edge in boxes.T], axis=1)
    return (edges / np.interp(frame_indices, key_frames, depths)[:, None]).clip(0, 1)
