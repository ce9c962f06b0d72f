"""Rendering of a scene's frames, with the bounding box of the pixels that each road user covers."""

from collections.abc import Iterator

import cv2
import numpy as np

from drivegaze.synthetic.background import Background
from drivegaze.synthetic.rasterizer import SUBPIXEL_BITS, Sprite, compute_draw_order, project_mesh, to_fixed_point
from drivegaze.synthetic.road_user_meshes import build_hood_mesh, build_road_user_mesh
from drivegaze.synthetic.scene import Scene
from drivegaze.synthetic.static_objects import generate_roadside_objects, generate_tunnel_segments
from drivegaze.synthetic.trajectories import FPS
from drivegaze.video import Size


class SceneRenderer:
    """Renders `scene` at `size` (height, width). Iterating yields all frames.

    Rendering a frame fills its row of `boxes` (frames, road users, 5) with x0, y0, x1 and y1, as fractions of the
    image, and the unoccluded fraction of the road user. A road user outside the image has NaN values.
    """

    def __init__(self, scene: Scene, size: Size) -> None:
        self._scene, self._size = scene, size
        self.boxes = np.full((scene.timing.num_frames, len(scene.road_users), 5), np.nan, np.float32)
        self._sprites = []
        # Each road user has a unique alpha, so `_SpriteCoverage` detects its pixels even on an identical color.
        for object_id, user in scene.road_users.items():
            mesh = build_road_user_mesh(user, scene.create_rng("look", object_id))
            self._sprites.append(project_mesh(mesh, user.trajectory, scene, size, alpha=255 - 8 * object_id))
        roadside_objects = list(generate_roadside_objects(scene))
        self._sprites += [project_mesh(item.mesh, item.trajectory, scene, size) for item in roadside_objects]
        trajectories = [user.trajectory for user in scene.road_users.values()]
        self._draw_order = compute_draw_order(trajectories + [item.trajectory for item in roadside_objects], scene)
        self._tunnel = [
            project_mesh(item.mesh, item.trajectory, scene, size) for item in generate_tunnel_segments(scene)
        ]
        self._hood = project_mesh(build_hood_mesh(scene.create_rng("bonnet")), scene.ego, scene, size)
        self._background = Background(scene, size)
        self._particles = scene.create_rng("drops").random((130, 3))

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.render_frame, range(len(self.boxes)))

    def render_frame(self, frame_index: int) -> np.ndarray:
        """Render one frame as uint8 RGB (height, width, 3), and fill its row of `boxes`."""
        canvas = np.zeros((*self._size, 4), np.uint8)
        self._background.draw_frame(canvas, frame_index)
        for segment in self._tunnel:
            segment.draw_frame(canvas, frame_index)
        coverages = {}
        for index in self._draw_order[frame_index].tolist():
            if index < len(self._scene.road_users):
                coverages[index] = _SpriteCoverage(self._sprites[index], canvas, frame_index)
            else:
                self._sprites[index].draw_frame(canvas, frame_index)
        self._hood.draw_frame(canvas, frame_index)
        for index, coverage in coverages.items():
            self.boxes[frame_index, index] = coverage.measure_box(self._size)
        self._draw_precipitation(canvas, frame_index)
        return cv2.cvtColor(canvas, cv2.COLOR_RGBA2RGB)

    def _draw_precipitation(self, canvas: np.ndarray, frame_index: int) -> None:
        atmosphere, (height, width) = self._scene.atmosphere, self._size
        if atmosphere.is_tunnel or atmosphere.weather not in ("rainy", "snowy"):
            return
        is_rain, parallax = atmosphere.weather == "rainy", 0.5 + self._particles[:, 2:]
        velocities = parallax * ((0.25, 2.6) if is_rain else (0.08, 0.3))
        positions = (self._particles[:, :2] + velocities * frame_index / FPS) % 1
        streaks = np.stack([positions, positions + velocities * 0.012], axis=1) * (width, height)
        color = (atmosphere.haze_color * 0.6 + (60 if is_rain else 130)).tolist()
        thickness_px = max(1, round(width / (900 if is_rain else 400)))
        cv2.polylines(canvas, list(to_fixed_point(streaks)), False, color, thickness_px, cv2.LINE_AA, SUBPIXEL_BITS)


class _SpriteCoverage:
    """Draws a sprite and records the pixels that it changed, to measure later how many of them were overdrawn."""

    def __init__(self, sprite: Sprite, canvas: np.ndarray, frame_index: int) -> None:
        self._left, self._top, right, bottom = sprite.bounds_px[frame_index].tolist()
        self._canvas_view = canvas.view(np.uint32)[self._top : bottom, self._left : right, 0]
        previous_pixels = self._canvas_view.copy()
        sprite.draw_frame(canvas, frame_index)
        self._drawn_pixels = self._canvas_view.copy()
        self._mask = self._drawn_pixels != previous_pixels

    def measure_box(self, size: Size) -> tuple[float, ...]:
        """Return the sprite's row of `SceneRenderer.boxes`, given the current contents of the canvas."""
        pixel_count = np.count_nonzero(self._mask)
        if not pixel_count:
            return (np.nan,) * 5
        visible_fraction = np.count_nonzero(self._mask & (self._canvas_view == self._drawn_pixels)) / pixel_count
        x, y, width, height = cv2.boundingRect(self._mask.view(np.uint8))
        x, y = x + self._left, y + self._top
        return x / size[1], y / size[0], (x + width) / size[1], (y + height) / size[0], float(visible_fraction)
