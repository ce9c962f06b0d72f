"""The meshes and positions of roadside objects and tunnel walls."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from drivegaze.synthetic.mesh import Mesh
from drivegaze.synthetic.rng import Rng, choose_uniform, choose_weighted
from drivegaze.synthetic.road import SIDE_ROAD_WIDTH_M, SIDEWALK_WIDTH_M
from drivegaze.synthetic.scene import Scene
from drivegaze.synthetic.trajectories import Trajectory

_DRAW_DISTANCE_M = 75.0
_WALL_COLORS = ((196, 180, 156), (168, 96, 76), (208, 206, 200), (128, 138, 150), (214, 190, 128), (150, 124, 104))
_SIGN_COLORS = ((200, 44, 40), (36, 92, 190), (30, 130, 84), (236, 190, 40))
_BARK, _POLE, _LAMP, _SNOW = (86, 62, 42), (120, 124, 130), (255, 226, 150), (232, 236, 242)

_MeshBuilder = Callable[[Mesh, Scene, Rng], tuple[float, float]]
"""Adds an object to the mesh, and returns the width and length of its footprint in meters."""


@dataclass(frozen=True)
class StaticObject:
    """A mesh with a constant pose."""

    mesh: Mesh
    trajectory: Trajectory


def _create_object(mesh: Mesh, x_m: float, z_m: float, width_m: float, length_m: float) -> StaticObject:
    return StaticObject(mesh, Trajectory(np.array([x_m]), np.array([z_m]), np.zeros(1), width_m, length_m))


def _add_walls(mesh: Mesh, scene: Scene, rng: Rng, width_m: float, length_m: float, floor_count: int) -> None:
    z_range = (-length_m / 2, length_m / 2)
    walls = mesh.add_box(width_m, (0, 3 * floor_count), z_range, choose_uniform(rng, _WALL_COLORS))
    for name, column_count in (("back", 2), ("left", 3), ("right", 3)):
        for floor, column in np.ndindex(floor_count, column_count):
            is_lit = scene.atmosphere.time_of_day != "day" and rng.random() < 0.45
            u_range = (column + 0.2) / column_count, (column + 0.8) / column_count
            v_range = (floor + 0.3) / floor_count, (floor + 0.75) / floor_count
            mesh.add_decal(walls[name], u_range, v_range, _LAMP if is_lit else (62, 80, 100), emissive=is_lit)
        if floor_count > 2:
            sign_v_range = 0.82 / floor_count, 1.08 / floor_count
            mesh.add_decal(walls[name], (0.1, 0.9), sign_v_range, choose_uniform(rng, _SIGN_COLORS))


def _add_building(mesh: Mesh, scene: Scene, rng: Rng) -> tuple[float, float]:
    width_m, length_m = rng.uniform(8, 12), rng.uniform(10, 17)
    _add_walls(mesh, scene, rng, width_m, length_m, int(rng.integers(2, 6)))
    return width_m, length_m


def _add_house(mesh: Mesh, scene: Scene, rng: Rng) -> tuple[float, float]:
    width_m, length_m, floor_count = rng.uniform(6, 8), rng.uniform(7, 10), int(rng.integers(1, 3))
    _add_walls(mesh, scene, rng, width_m, length_m, floor_count)
    roof_color = _SNOW if scene.atmosphere.weather == "snowy" else choose_uniform(rng, ((140, 62, 46), (74, 74, 82)))
    roof_y, roof_z = (3 * floor_count, 3 * floor_count + 2.4), (-length_m / 2 - 0.3, length_m / 2 + 0.3)
    mesh.add_box(width_m + 0.6, roof_y, roof_z, roof_color, top_width_m=0, top_z=(-2, 2))
    return width_m + 0.6, length_m + 0.6


def _add_tree(mesh: Mesh, scene: Scene, rng: Rng) -> tuple[float, float]:
    radius_m, trunk_height_m = rng.uniform(1.2, 2.1), rng.uniform(2, 3.2)
    color = np.array(choose_uniform(rng, ((52, 112, 46), (84, 134, 52), (44, 96, 56), (176, 126, 44))))
    if scene.atmosphere.weather == "snowy":
        color = 0.3 * color + 0.65 * np.array(_SNOW)
    mesh.add_capsule((0, 0.1, 0.5), (0, trunk_height_m + 0.5, 0.5), 0.18, _BARK)
    for x, y, brightness in ((-0.35, 0.6, 0.8), (0.35, 0.7, 0.92), (0, 1.25, 1.08)):
        mesh.add_sphere((x * radius_m, trunk_height_m + y * radius_m, -brightness), radius_m * 0.7, color * brightness)
    return 2 * radius_m, 2 * radius_m


def _add_pine(mesh: Mesh, _scene: Scene, rng: Rng) -> tuple[float, float]:
    width_m, height_m = rng.uniform(2.2, 3.4), rng.uniform(5, 9)
    color = np.array((34, 84, 52)) * rng.uniform(0.8, 1.25)
    mesh.add_box(0.35, (0, 1.3), (-0.17, 0.17), _BARK)
    for base_m, y_range in ((width_m, (1.2, 0.75 * height_m)), (0.7 * width_m, (0.45 * height_m, height_m))):
        mesh.add_box(base_m, y_range, (-base_m / 2, base_m / 2), color, top_width_m=0, top_z=(0, 0))
    return width_m, width_m


def _add_rock(mesh: Mesh, _scene: Scene, rng: Rng) -> tuple[float, float]:
    width_m, half_length_m = rng.uniform(6, 11), rng.uniform(4, 7)
    color = np.array((134, 122, 108)) * rng.uniform(0.75, 1.15)
    base_z, top_z = (-half_length_m, half_length_m), (-half_length_m * rng.uniform(0.1, 0.7), half_length_m / 3)
    mesh.add_box(width_m, (0, rng.uniform(3, 11)), base_z, color, top_width_m=width_m / 3, top_z=top_z)
    return width_m, 2 * half_length_m


def _add_streetlight(mesh: Mesh, scene: Scene, _rng: Rng) -> tuple[float, float]:
    is_lit = scene.atmosphere.time_of_day != "day"
    mesh.add_capsule((0, 0, 0), (0, 5.5, 0), 0.07, _POLE)
    mesh.add_capsule((-0.3, 5.6, 0), (0.3, 5.6, 0), 0.15, _LAMP if is_lit else _SNOW, emissive=is_lit)
    return 0.7, 0.7


def _add_sign(mesh: Mesh, _scene: Scene, rng: Rng) -> tuple[float, float]:
    width_m = rng.uniform(0.8, 2.2)
    mesh.add_box(0.12, (0, 2.3), (-0.05, 0.05), _POLE)
    panel = mesh.add_box(width_m, (2.3, 2.8 + width_m / 3), (-0.05, 0.05), choose_uniform(rng, _SIGN_COLORS))
    mesh.add_decal(panel["back"], (0.15, 0.85), (0.4, 0.6), _SNOW)
    return width_m, 0.4


def _add_guardrail(mesh: Mesh, _scene: Scene, _rng: Rng) -> tuple[float, float]:
    mesh.add_box(0.14, (0, 0.5), (-3, -2.86), _POLE)
    mesh.add_box(0.14, (0.45, 0.8), (-3, 3), (190, 194, 200))
    return 0.2, 5.9


# Each row of objects has a distance from the sidewalk and a maximum spacing in meters, and the weights of its objects.
_ROWS_BY_ENVIRONMENT: dict[str, list[tuple[float, float, dict[_MeshBuilder, float]]]] = {
    "urban": [(0, 26, {_add_streetlight: 3, _add_sign: 1}), (2.2, 2, {_add_building: 6, _add_tree: 1})],
    "suburban": [(0, 30, {_add_streetlight: 2, _add_sign: 1}), (2.2, 6, {_add_house: 3, _add_tree: 3})],
    "rural": [(0.5, 22, {_add_tree: 5, _add_sign: 1}), (9, 36, {_add_tree: 3, _add_pine: 1, _add_house: 1})],
    "mountain": [(0.5, 6, {_add_pine: 4, _add_rock: 3})],
    "highway": [(0, 0, {_add_guardrail: 1}), (1, 30, {_add_streetlight: 2, _add_sign: 2, _add_tree: 2})],
    "tunnel": [],
}


def generate_roadside_objects(scene: Scene) -> Iterator[StaticObject]:
    """Yield the objects on both sides of the road, leaving a gap for the side road."""
    rng, road = scene.create_rng("roadside"), scene.road
    for side in (-1, 1):
        for distance_m, max_spacing_m, weights in _ROWS_BY_ENVIRONMENT[road.environment]:
            z_m = rng.uniform(-4, 2)
            while z_m < scene.ego.z_m[-1] + _DRAW_DISTANCE_M:
                mesh = Mesh()
                width_m, length_m = choose_weighted(rng, weights)(mesh, scene, rng)
                if road.junction_z_m is not None and _is_blocking_side_road(road.junction_z_m, z_m, length_m):
                    z_m = road.junction_z_m + SIDE_ROAD_WIDTH_M / 2 + 1
                x_m = road.get_curb_x_m(side) + side * (SIDEWALK_WIDTH_M + distance_m + width_m / 2)
                yield _create_object(mesh, x_m, z_m + length_m / 2, width_m, length_m)
                z_m += length_m + 0.1 + rng.uniform(0.2, 1) * max_spacing_m


def _is_blocking_side_road(junction_z_m: float, z_m: float, length_m: float) -> bool:
    return z_m < junction_z_m + SIDE_ROAD_WIDTH_M / 2 + 1 and z_m + length_m > junction_z_m - SIDE_ROAD_WIDTH_M / 2 - 1


def generate_tunnel_segments(scene: Scene) -> Iterator[StaticObject]:
    """Yield the 6 m segments of a tunnel, if any, from the farthest to the nearest. They occlude only each other."""
    if not scene.atmosphere.is_tunnel:
        return
    rng = scene.create_rng("tunnel")
    wall_color, stripe_color = np.array(choose_uniform(rng, _WALL_COLORS)), choose_uniform(rng, _SIGN_COLORS)
    left, right = scene.road.left_curb_x_m - SIDEWALK_WIDTH_M, scene.road.right_curb_x_m + SIDEWALK_WIDTH_M
    arch = [(left, 0), (left, 3.6), (left + 2, 5.6), (right - 2, 5.6), (right, 3.6), (right, 0)]
    panels = [np.array([(*start, -3), (*start, 3), (*end, 3), (*end, -3)]) for start, end in itertools.pairwise(arch)]
    for index in reversed(range(24)):
        mesh, color = Mesh(), wall_color * (1 - 0.08 * (index % 2))
        for panel, brightness in zip(panels, (1, 0.85, 0.7, 0.85, 1), strict=True):
            mesh.add_quad(panel, color * brightness)
        for wall, sloped_panel in ((panels[0], panels[1]), (panels[4], panels[3])):
            mesh.add_decal_pair(wall, (0, 0.5), (0.45, 0.55), stripe_color)
            mesh.add_decal(sloped_panel, (0.35, 0.65), (0.4, 0.6), _LAMP, emissive=True)
        yield _create_object(mesh, 0, 6.0 * index, 1, 6)
