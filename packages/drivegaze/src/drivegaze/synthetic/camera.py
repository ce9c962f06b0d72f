"""A pinhole model of the ego-car's dashcam."""

from dataclasses import dataclass

import numpy as np

from drivegaze.synthetic.rng import Rng
from drivegaze.synthetic.trajectories import FPS, Trajectory
from drivegaze.video import Size

NEAR_PLANE_M = 0.4


@dataclass(frozen=True)
class Camera:
    """The camera's intrinsics, and its pose in each frame."""

    position_m: np.ndarray
    """The position in road coordinates, as (frames, 3)."""
    yaw_rad: np.ndarray
    horizon_y: np.ndarray
    """The principal point's row, as a fraction of the image height. Moving it approximates small changes of pitch."""
    focal_length: float
    """The focal length, as a fraction of the image width."""
    curvature_per_m: float

    def transform_to_view(self, points: np.ndarray) -> np.ndarray:
        """Transform `points` (frames or 1, count, 3) from road coordinates to the camera's right, up and forward."""
        x, y, z = np.moveaxis(points - self.position_m[:, None], -1, 0)
        if self.curvature_per_m:
            radius = 1 / self.curvature_per_m
            x, z = radius - (radius - x) * np.cos(z / radius), (radius - x) * np.sin(z / radius)
        sin, cos = np.sin(self.yaw_rad)[:, None], np.cos(self.yaw_rad)[:, None]
        return np.stack([x * cos - z * sin, y, x * sin + z * cos], -1)

    def project_to_pixels(self, view_points: np.ndarray, size: Size) -> np.ndarray:
        """Return pixels (frames, count, 2). A point behind the camera is clamped to the near plane, off the image."""
        (height, width), (x, y, z) = size, np.moveaxis(view_points, -1, 0)
        scale = self.focal_length * width / np.maximum(z, NEAR_PLANE_M)
        return np.stack([width / 2 + x * scale, self.horizon_y[:, None] * height - y * scale], -1)

    def project_x_range(self, trajectory: Trajectory) -> tuple[np.ndarray, np.ndarray]:
        """Return a footprint's left and right edges in each frame, as unclipped fractions of the image width."""
        x = self.project_to_pixels(self.transform_to_view(trajectory.compute_footprint()), (1, 1))[..., 0]
        return x.min(axis=1), x.max(axis=1)


def sample_camera(ego: Trajectory, collision_frame: int, curvature_per_m: float, rng: Rng) -> Camera:
    """Sample a misaligned camera, as dashcams are, that sways, pitches down under braking and shakes on impact."""
    since_impact_s = (np.arange(len(ego.x_m)) - collision_frame) / FPS
    shake = np.where(since_impact_s > 0, np.sin(since_impact_s * 45) * np.exp(-np.abs(since_impact_s) * 7), 0)
    sway = np.sin(since_impact_s * rng.uniform(5, 9) + rng.uniform(0, 6.3))
    deceleration = np.convolve(np.clip(-np.gradient(ego.speed_m_s) * FPS, 0, 6), np.ones(6) / 6)[: len(ego.x_m)]
    mount_point = np.array([[[rng.uniform(-0.4, 0.4), rng.uniform(1.45, 1.7), 0.0]]])
    return Camera(
        position_m=ego.transform_points(mount_point)[:, 0],
        yaw_rad=ego.heading_rad + rng.uniform(-0.17, 0.17) + 0.012 * shake,
        horizon_y=rng.uniform(0.38, 0.56) + 0.002 * sway - 0.002 * deceleration + 0.025 * shake,
        focal_length=rng.uniform(0.5, 0.62),
        curvature_per_m=curvature_per_m,
    )
