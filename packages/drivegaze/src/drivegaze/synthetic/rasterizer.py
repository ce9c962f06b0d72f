"""Rasterization of meshes on RGBA canvases: projection, shading, and depth ordering by the painter's algorithm."""

from dataclasses import dataclass

import cv2
import numpy as np

from drivegaze.synthetic.camera import NEAR_PLANE_M
from drivegaze.synthetic.mesh import Mesh, stack_frames
from drivegaze.synthetic.scene import Scene
from drivegaze.synthetic.trajectories import Trajectory
from drivegaze.video import Size

SUBPIXEL_BITS = 4
_MIN_AREA_PX, _MIN_RADIUS_PX, _BOUNDS_MARGIN_PX = 1.0, 0.25, 3


def to_fixed_point(pixels: np.ndarray) -> np.ndarray:
    """Convert pixel coordinates to OpenCV's fixed-point format, in which integer coordinates are pixel centers."""
    return np.rint((pixels - 0.5) * (1 << SUBPIXEL_BITS)).astype(np.int32, order="C")


@dataclass(frozen=True)
class Sprite:
    """A mesh projected into every frame. Arrays are (frames, primitives, ...), with the farthest primitive first."""

    vertices: np.ndarray
    thickness_px: np.ndarray
    """The line thickness of a capsule, or 0 for a quad."""
    colors: np.ndarray
    is_visible: np.ndarray
    bounds_px: np.ndarray
    """The left, top, right and bottom of the region that `draw_frame` may modify, as (frames, 4)."""

    def draw_frame(self, canvas: np.ndarray, frame: int) -> None:
        """Draw the primitives that are visible in `frame` on `canvas`."""
        selection = frame, self.is_visible[frame]
        thicknesses, colors = self.thickness_px[selection].tolist(), self.colors[selection].tolist()
        for vertices, thickness, color in zip(self.vertices[selection], thicknesses, colors, strict=True):
            if thickness:
                start, _, end, _ = vertices.tolist()
                cv2.line(canvas, start, end, color, thickness, cv2.LINE_AA, SUBPIXEL_BITS)
            else:
                cv2.fillConvexPoly(canvas, vertices, color, cv2.LINE_AA, SUBPIXEL_BITS)


def project_mesh(mesh: Mesh, trajectory: Trajectory, scene: Scene, size: Size, alpha: int = 0) -> Sprite:
    """Project `mesh` along `trajectory`. With a unique `alpha`, each covered pixel changes, whatever its color."""
    camera, (height, width) = scene.camera, size
    frame_count, primitive_count, radii_m = scene.timing.num_frames, len(mesh.vertices), np.array(mesh.radii_m)
    road_points = trajectory.transform_points(stack_frames(mesh.vertices, 2).reshape(-1, primitive_count * 4, 3))
    view_points = camera.transform_to_view(road_points)
    pixels = camera.project_to_pixels(view_points, size).reshape(frame_count, primitive_count, 4, 2)
    depth_m = _reduce_vertices(np.maximum, view_points[..., 2].reshape(frame_count, primitive_count, 4))
    radii_px = radii_m * camera.focal_length * width / np.maximum(depth_m, NEAR_PLANE_M)
    min_px = _reduce_vertices(np.minimum, pixels) - radii_px[..., None]
    max_px = _reduce_vertices(np.maximum, pixels) + radii_px[..., None]

    # The signed area of a quad that faces away from the camera is negative, which culls it.
    diagonal, antidiagonal = pixels[:, :, 2] - pixels[:, :, 0], pixels[:, :, 3] - pixels[:, :, 1]
    area_px = (diagonal[..., 1] * antidiagonal[..., 0] - diagonal[..., 0] * antidiagonal[..., 1]) / 2
    is_visible = np.where(radii_m > 0, radii_px > _MIN_RADIUS_PX, area_px > _MIN_AREA_PX) & (depth_m > NEAR_PLANE_M)
    is_visible &= (max_px[..., 0] > 0) & (max_px[..., 1] > 0) & (min_px[..., 0] < width) & (min_px[..., 1] < height)
    # Antialiasing widens a line by about one pixel.
    thickness_px = np.where(radii_m > 0, np.maximum(1, np.rint(2 * radii_px - 1)), 0).astype(np.int32)

    colors = np.full((frame_count, primitive_count, 4), alpha, np.uint8)
    colors[..., :3] = _compute_colors(mesh, road_points.reshape(-1, primitive_count, 4, 3), depth_m, scene)
    anchors = trajectory.transform_points(stack_frames(mesh.anchors, 1)) - camera.position_m[:, None]
    order = np.arange(frame_count)[:, None], np.argsort(-(anchors[..., 0] ** 2 + anchors[..., 2] ** 2), kind="stable")
    top_left = np.where(is_visible[..., None], min_px, np.inf).min(axis=1) - _BOUNDS_MARGIN_PX
    bottom_right = np.where(is_visible[..., None], max_px, -np.inf).max(axis=1) + _BOUNDS_MARGIN_PX
    bounds_px = np.hstack([top_left, bottom_right]).clip(0, [width, height] * 2).astype(int)
    return Sprite(to_fixed_point(pixels)[order], thickness_px[order], colors[order], is_visible[order], bounds_px)


def _reduce_vertices(ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Equivalent to `ufunc.reduce(values, axis=2)`, which is many times slower on an axis of length 4."""
    return ufunc(ufunc(values[:, :, 0], values[:, :, 1]), ufunc(values[:, :, 2], values[:, :, 3]))


def _compute_colors(mesh: Mesh, vertices: np.ndarray, depth_m: np.ndarray, scene: Scene) -> np.ndarray:
    """Apply flat shading and haze to the colors of `mesh`, and return RGB (frames, primitives, 3)."""
    normals = np.cross(vertices[:, :, 3] - vertices[:, :, 1], vertices[:, :, 2] - vertices[:, :, 0])
    sunlight = normals @ scene.atmosphere.sun_vector / (np.linalg.norm(normals, axis=-1) + 1e-9)
    brightness = np.where(np.array(mesh.radii_m) > 0, 1, 0.9 + sunlight)
    light, transmittance = scene.atmosphere.compute_lighting(np.maximum(depth_m, 0))
    light = np.where(np.array(mesh.is_emissive)[:, None], 1, light * brightness[..., None])
    haze = scene.atmosphere.haze_color * (1 - transmittance)
    return (stack_frames(mesh.colors, 1) * light * transmittance + haze).clip(0, 255)


def compute_draw_order(trajectories: list[Trajectory], scene: Scene) -> np.ndarray:
    """Return indices into `trajectories` (frames, objects), with each object before those that occlude it.

    Sorting by the distance of the centers alone would misorder a truck and a cyclist beside its rear end.
    """
    camera_x, _, camera_z = scene.camera.position_m.T
    extents = (
        (path.x_m - camera_x, path.z_m - camera_z, path.compute_half_extent_m(np.pi / 2), path.compute_half_extent_m(0))
        for path in trajectories
    )
    x, z, half_x, half_z = (
        np.stack(np.broadcast_arrays(camera_x, *values)[1:], -1) for values in zip(*extents, strict=True)
    )
    # A ray only moves forward and outward, so it can hit object a and then b only if both tests hold at [:, a, b].
    can_occlude = (z - half_z)[:, :, None] < (z + half_z)[:, None, :]
    is_outward = np.zeros_like(can_occlude)
    for side in (-1, 1):
        inner, outer = side * x - half_x, side * x + half_x
        are_both_on_side = (outer > 0)[:, :, None] & (outer > 0)[:, None, :]
        is_outward |= are_both_on_side & (inner[:, :, None] < outer[:, None, :])
    can_occlude &= is_outward
    distance_m = np.hypot(x, z)
    occludes = can_occlude & (~can_occlude.transpose(0, 2, 1) | (distance_m[:, :, None] < distance_m[:, None, :]))
    layer, is_pending = np.zeros(x.shape, int), np.ones(x.shape, bool)
    for _ in trajectories:
        is_pending = (occludes & is_pending[:, None, :]).any(axis=2)
        if not is_pending.any():
            break
        layer += is_pending
    return np.lexsort((-distance_m, layer))
