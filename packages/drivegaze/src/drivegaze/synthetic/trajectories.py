"""Trajectories in road coordinates, in meters: x to the right of the ego-car's lane center, y up, z along the road."""

from dataclasses import dataclass

import numpy as np

from drivegaze.synthetic.categories import CategorySpec

FPS = 30


@dataclass(frozen=True)
class Trajectory:
    """The pose of a rectangular footprint. Arrays have one value per frame, or a single value for a static object."""

    x_m: np.ndarray
    z_m: np.ndarray
    heading_rad: np.ndarray
    """0 points along the road, and positive values turn to the right."""
    width_m: float
    length_m: float
    roll_rad: np.ndarray | float = 0.0

    @classmethod
    def from_path(cls, x_m: np.ndarray, z_m: np.ndarray, spec: CategorySpec, idle_rad: float = 0.0) -> "Trajectory":
        """Create a trajectory whose heading is the direction of motion, or `idle_rad` while it is stationary."""
        step_x, step_z = np.gradient(x_m), np.gradient(z_m)
        heading_rad = np.where(np.hypot(step_x, step_z) > 1e-6, np.arctan2(step_x, step_z), idle_rad)
        return cls(x_m, z_m, heading_rad, spec.width_m, spec.length_m)

    @property
    def speed_m_s(self) -> np.ndarray:
        return np.hypot(np.gradient(self.x_m), np.gradient(self.z_m)) * FPS

    def select_frame(self, frame: int) -> "Trajectory":
        """Return the static pose at `frame`."""
        return Trajectory(self.x_m[[frame]], self.z_m[[frame]], self.heading_rad[[frame]], self.width_m, self.length_m)

    def compute_half_extent_m(self, direction_rad: np.ndarray | float) -> np.ndarray:
        """Return how far the footprint extends from its center along `direction_rad`, in each frame."""
        angle_rad = direction_rad - self.heading_rad
        return (self.length_m * np.abs(np.cos(angle_rad)) + self.width_m * np.abs(np.sin(angle_rad))) / 2

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Transform `points` (frames or 1, count, 3) from the object's local coordinates to road coordinates."""
        x, y, z = np.moveaxis(points, -1, 0)
        if np.any(self.roll_rad):
            roll = np.reshape(self.roll_rad, (-1, 1))
            x, y = x * np.cos(roll) + y * np.sin(roll), y * np.cos(roll) - x * np.sin(roll)
        sin, cos = np.sin(self.heading_rad)[:, None], np.cos(self.heading_rad)[:, None]
        coordinates = self.x_m[:, None] + x * cos + z * sin, y, self.z_m[:, None] - x * sin + z * cos
        return np.stack(np.broadcast_arrays(*coordinates), -1)

    def compute_footprint(self) -> np.ndarray:
        """Return the corners of the footprint on the ground, as (frames, 4, 3)."""
        corners = np.array([[[-1, 0, -1], [1, 0, -1], [1, 0, 1], [-1, 0, 1]]]) * [self.width_m, 0, self.length_m] / 2
        return Trajectory(self.x_m, self.z_m, self.heading_rad, self.width_m, self.length_m).transform_points(corners)


@dataclass(frozen=True)
class RoadUser:
    """A pedestrian or vehicle. `category` is a key of `CATEGORY_SPECS`."""

    category: str
    trajectory: Trajectory


def compute_gap_m(first: Trajectory, second: Trajectory) -> np.ndarray:
    """Return the largest gap of the separating axis test in each frame. It is negative where the footprints overlap."""
    gaps_m = [
        np.abs((second.x_m - first.x_m) * np.sin(axis_rad) + (second.z_m - first.z_m) * np.cos(axis_rad))
        - (first.compute_half_extent_m(axis_rad) + second.compute_half_extent_m(axis_rad))
        for trajectory in (first, second)
        for axis_rad in (trajectory.heading_rad, trajectory.heading_rad + np.pi / 2)
    ]
    return np.max(gaps_m, axis=0)


def compute_distance_m(speed_m_s: np.ndarray) -> np.ndarray:
    """Integrate a speed per frame to the distance traveled up to each frame."""
    return np.cumsum(speed_m_s) / FPS
