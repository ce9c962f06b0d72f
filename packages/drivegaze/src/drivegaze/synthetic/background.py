"""The background behind all meshes: sky, hills, road surface, road markings and shadows."""

import itertools
from collections.abc import Iterator

import cv2
import numpy as np

from drivegaze.synthetic.mesh import Color, Range
from drivegaze.synthetic.rasterizer import SUBPIXEL_BITS, to_fixed_point
from drivegaze.synthetic.rng import Rng, choose_uniform
from drivegaze.synthetic.road import LANE_WIDTH_M, SIDE_ROAD_WIDTH_M, SIDEWALK_WIDTH_M
from drivegaze.synthetic.scene import Scene
from drivegaze.video import Size

_STRIP_DISTANCES_M = np.geomspace(0.5, 200, 24)
_MARKING_DISTANCE_M = 70
_WHITE, _YELLOW, _SNOW, _CONCRETE = (226, 226, 220), (226, 186, 56), (228, 232, 238), (140, 138, 132)
_FIELD_COLORS = ((92, 132, 66), (122, 142, 70), (170, 156, 96), (78, 112, 62))


class Background:
    """Precomputes the background of `scene` at `size`, and draws it for any frame."""

    def __init__(self, scene: Scene, size: Size) -> None:
        self._scene, self._size = scene, size
        rng, atmosphere, camera, (height, width) = scene.create_rng("ground"), scene.atmosphere, scene.camera, size
        has_snow = atmosphere.weather == "snowy" and not atmosphere.is_tunnel
        is_paved = scene.road.environment in ("urban", "tunnel")
        asphalt = rng.uniform(92, 128) * rng.uniform(0.97, 1.03, 3) * (0.8 if atmosphere.weather == "rainy" else 1)
        self._terrain_color = _SNOW if has_snow else _CONCRETE if is_paved else choose_uniform(rng, _FIELD_COLORS)
        sidewalk = np.array((206, 208, 214)) if has_snow else np.array((170, 164, 152)) * rng.uniform(0.85, 1.1)
        layers = self._iter_layers(asphalt, sidewalk, rng)
        self._layers = [(self._project_polygons(polygons), _to_rgba(color)) for polygons, color in layers]
        self._sky = self._render_sky(rng)
        # Lighting and haze are a gain and an offset for each image row below the horizon.
        row_distances_m = camera.position_m[0, 1] * camera.focal_length * width / (np.arange(height) + 0.5)
        light, transmittance = atmosphere.compute_lighting(row_distances_m)
        self._gain = _fill_rows(255 * light * transmittance, width)
        self._offset = _fill_rows(atmosphere.haze_color * (1 - transmittance), width)

    def draw_frame(self, canvas: np.ndarray, frame: int) -> None:
        """Fill the RGBA `canvas` with the background of `frame`."""
        (height, width), camera = self._size, self._scene.camera
        horizon_row = round(camera.horizon_y[frame] * height)
        ground = canvas[horizon_row:]
        cv2.rectangle(ground, (0, 0), (width, height), _to_rgba(self._terrain_color), cv2.FILLED)
        for polygons, color in self._layers:
            for polygon in polygons[frame]:
                if len(polygon) == 4:
                    cv2.fillConvexPoly(canvas, polygon, color, cv2.LINE_AA, SUBPIXEL_BITS)
                else:
                    cv2.fillPoly(canvas, [polygon], color, cv2.LINE_AA, SUBPIXEL_BITS)
        cv2.multiply(ground, self._gain[: len(ground)], ground, 1 / 255)
        cv2.add(ground, self._offset[: len(ground)], ground)
        azimuth_rad = camera.yaw_rad[frame] + camera.curvature_per_m * camera.position_m[frame, 2]
        left = round(width * (0.5 + camera.focal_length * azimuth_rad))
        canvas[:horizon_row] = self._sky[height - horizon_row :, left : left + width]

    def _project_polygons(self, polygons: np.ndarray) -> list[np.ndarray]:
        """Project `polygons` (frames or 1, count, vertices, 3), and drop those below the image in each frame."""
        camera, frame_count = self._scene.camera, self._scene.timing.num_frames
        view_points = camera.transform_to_view(polygons.reshape(len(polygons), -1, 3))
        pixels = camera.project_to_pixels(view_points, self._size).reshape(frame_count, *polygons.shape[1:3], 2)
        is_visible = pixels[..., 1].min(axis=2) < self._size[0]
        return [projected[mask] for projected, mask in zip(to_fixed_point(pixels), is_visible, strict=True)]

    def _make_strips(self, *x_ranges_m: Range) -> np.ndarray:
        """Return one polygon for each of `x_ranges_m` that follows the road from the camera into the distance."""
        distances_m = np.concatenate([_STRIP_DISTANCES_M, _STRIP_DISTANCES_M[::-1]])
        z_m = self._scene.camera.position_m[:, 2, None, None] + distances_m
        return np.stack(np.broadcast_arrays(np.repeat(x_ranges_m, len(_STRIP_DISTANCES_M), axis=1), 0, z_m), -1)

    def _iter_layers(self, asphalt: np.ndarray, sidewalk: np.ndarray, rng: Rng) -> Iterator[tuple[np.ndarray, Color]]:
        """Yield the ground's polygons and their color, in drawing order. `asphalt` and `sidewalk` are colors."""
        road, end_m = self._scene.road, self._scene.ego.z_m[-1] + _MARKING_DISTANCE_M
        left, right, divider = road.left_curb_x_m, road.right_curb_x_m, road.divider_x_m
        yield self._make_strips((left - SIDEWALK_WIDTH_M, right + SIDEWALK_WIDTH_M)), sidewalk
        yield self._make_strips((left, right)), asphalt
        for brightness in (0.92, 1.07):
            patches = rng.uniform((left, 0, 0.4, 0.8), (right - 1.5, end_m / 2, 1.5, 4), (5, 4))
            yield _make_rectangles([(x, x + dx, z, z + dz) for x, z, dx, dz in patches]), asphalt * brightness
        yield self._make_strips(*((x - 0.05, x + 0.05) for x in (left + 0.2, road.shoulder_x_m))), _WHITE
        yield self._make_strips((divider - 0.06, divider + 0.06)), choose_uniform(rng, (_YELLOW, _YELLOW, _WHITE))
        lane_edges = [x + LANE_WIDTH_M / 2 for x in road.lane_centers_x_m[:-1]]
        dashes = itertools.product(lane_edges, np.arange(rng.uniform(-6, 0), end_m, 6))
        yield _make_rectangles([(x - 0.06, x + 0.06, z, z + 2.5) for x, z in dashes if abs(x - divider) > 1]), _WHITE
        curbstones = itertools.product((left - 0.25, right), np.arange(0, end_m - 30, 4))
        yield _make_rectangles([(x, x + 0.25, z, z + 2) for x, z in curbstones]), sidewalk * 0.72
        if road.junction_z_m is not None:
            near, far = road.junction_z_m - SIDE_ROAD_WIDTH_M / 2, road.junction_z_m + SIDE_ROAD_WIDTH_M / 2
            yield _make_rectangles([(-60, 60, near, far)]), asphalt
            if road.environment in ("urban", "suburban"):
                crosswalks = itertools.product(np.arange(left + 0.3, right - 0.5, 1.0), (near - 2.5, far + 0.3))
                yield _make_rectangles([(x, x + 0.45, z, z + 2.2) for x, z in crosswalks]), _WHITE
        if opacity := self._scene.atmosphere.shadow_opacity:
            footprints = [user.trajectory.compute_footprint() for user in self._scene.road_users.values()]
            yield np.stack(footprints, axis=1), asphalt * (1 - opacity)

    def _render_sky(self, rng: Rng) -> np.ndarray:
        """Render clouds and hills on a panorama of twice the image width, whose bottom edge is the horizon."""
        (height, width), atmosphere, haze_color = self._size, self._scene.atmosphere, self._scene.atmosphere.haze_color
        elevation = np.linspace(2, 0, height).clip(0, 1)[:, None]
        sky = _fill_rows(haze_color + (atmosphere.zenith_color - haze_color) * elevation**0.7, 2 * width)
        if atmosphere.is_tunnel:
            return sky
        noise = cv2.resize(rng.random((18, 12), np.float32), (2 * width, height), interpolation=cv2.INTER_CUBIC)
        opacity = ((noise - rng.uniform(0.4, 0.8)) * 1.6).clip(0, 0.8) * elevation.astype(np.float32)
        sky = cv2.blendLinear(sky, _fill_rows(np.tile(haze_color * 1.12, (height, 1)), 2 * width), 1 - opacity, opacity)
        hill_height = 0.16 if self._scene.road.environment == "mountain" else 0.04
        for distance_m, scale in ((260, 1.0), (140, 0.55)):
            ridge_px = np.convolve(rng.random(42), (0.25, 0.5, 0.25), "valid") * hill_height * scale * width * 1.4
            outline = zip(np.linspace(0, 2 * width, 40), height - ridge_px, strict=True)
            polygon = to_fixed_point(np.array([*outline, (2 * width, height + 1), (0, height + 1)]))
            light, transmittance = atmosphere.compute_lighting(np.array(distance_m))
            color = np.array(self._terrain_color) * 0.7 * light * transmittance + haze_color * (1 - transmittance)
            cv2.fillPoly(sky, [polygon], _to_rgba(color), cv2.LINE_AA, SUBPIXEL_BITS)
        return sky


def _make_rectangles(extents: list[tuple[float, float, float, float]]) -> np.ndarray:
    polygons = [[(x0, 0, z0), (x1, 0, z0), (x1, 0, z1), (x0, 0, z1)] for x0, x1, z0, z1 in extents]
    return np.array(polygons, float).reshape(1, len(extents), 4, 3)


def _to_rgba(color: Color) -> list[float]:
    return [*map(float, color), 0.0]


def _fill_rows(colors: np.ndarray, width: int) -> np.ndarray:
    """Return an RGBA image in which each row has one of `colors` (rows, 3)."""
    return np.repeat(np.pad(colors.clip(0, 255), ((0, 0), (0, 1))).astype(np.uint8)[:, None], width, axis=1)
