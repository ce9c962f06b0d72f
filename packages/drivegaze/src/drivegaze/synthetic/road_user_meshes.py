"""The animated meshes of road users. Their appearance does not depend on which road user is the causal entity."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from drivegaze.synthetic.mesh import Color, Mesh, Range, make_vector
from drivegaze.synthetic.rng import Rng, choose_uniform
from drivegaze.synthetic.trajectories import FPS, RoadUser, compute_distance_m

_PAINT_COLORS = [(205, 40, 38), (36, 88, 200), (236, 236, 232), (240, 196, 36), (40, 150, 84)]
_PAINT_COLORS += [(238, 122, 30), (168, 174, 182), (136, 66, 170), (40, 172, 190), (52, 56, 68)]
_TROUSER_COLORS = ((36, 52, 104), (30, 30, 34), (188, 166, 124), (70, 112, 168), (112, 48, 44))
_SKIN_COLORS = ((240, 200, 168), (214, 162, 120), (164, 112, 76), (112, 76, 54))
_HAIR_COLORS = ((28, 22, 20), (86, 54, 30), (196, 160, 84), (170, 170, 170))
_RUBBER, _GLASS, _STEEL, _HEADLIGHT = (20, 20, 22), (44, 62, 80), (176, 180, 186), (255, 248, 214)
# The beltline height, the roof height, and the z ranges of the cabin's base and roof: sedan, hatchback and SUV.
_CAR_SHAPES = (
    (0.88, 1.42, (-1.5, 1.05), (-0.9, 0.35)),
    (0.92, 1.5, (-2.05, 1.05), (-1.55, 0.35)),
    (1.02, 1.7, (-2.08, 1.0), (-1.85, 0.45)),
)


@dataclass(frozen=True)
class _Style:
    """A road user's RGB colors, and the per-frame speed and distance that drive its animation."""

    paint: np.ndarray
    shirt: np.ndarray
    trousers: np.ndarray
    skin: np.ndarray
    hair: np.ndarray
    taillight: np.ndarray
    speed_m_s: np.ndarray
    distance_m: np.ndarray


def build_road_user_mesh(user: RoadUser, rng: Rng) -> Mesh:
    """Build the mesh of `user`, with random colors and proportions."""
    mesh, speed_m_s = Mesh(), user.trajectory.speed_m_s
    palettes = (_PAINT_COLORS, _PAINT_COLORS, _TROUSER_COLORS, _SKIN_COLORS, _HAIR_COLORS)
    colors = (choose_uniform(rng, palette) for palette in palettes)
    paint, shirt, trousers, skin, hair = (np.array(color) * rng.uniform(0.88, 1.04) for color in colors)
    is_braking = np.gradient(speed_m_s) * FPS < -0.8
    taillight = np.where(is_braking[:, None], (255, 56, 40), (160, 18, 18))
    distance_m = compute_distance_m(speed_m_s) + rng.uniform(0, 9)
    _BUILDERS[user.category](mesh, _Style(paint, shirt, trousers, skin, hair, taillight, speed_m_s, distance_m), rng)
    return mesh


def build_hood_mesh(rng: Rng) -> Mesh:
    """Build the hood of the ego-car. The origin is the center of the car."""
    mesh, color = Mesh(), np.array(choose_uniform(rng, _PAINT_COLORS)) * 0.45 + 20
    front_edge = [(-0.9, 0.68, 1.8), (-0.6, 0.7, 2.1), (0.6, 0.7, 2.1), (0.9, 0.68, 1.8)]
    for (left, right), brightness in zip(itertools.pairwise(front_edge), (0.85, 1, 0.85), strict=True):
        mesh.add_quad([(left[0], 0.85, 0.6), (right[0], 0.85, 0.6), right, left], color * brightness)
    return mesh


def _add_upper_body(mesh: Mesh, style: _Style, hip: np.ndarray, neck: np.ndarray, head_color: Color) -> None:
    for side in (-1, 1):
        waist, shoulder = hip + make_vector(side * 0.05, 0.08, 0), neck + make_vector(side * 0.08, -0.12, 0)
        mesh.add_capsule(waist, shoulder, 0.135, style.shirt)
    mesh.add_sphere(neck + make_vector(0, 0.14, 0.04), 0.115, style.skin)
    mesh.add_sphere(neck + make_vector(0, 0.19, -0.01), 0.12, head_color)


def _add_leg(mesh: Mesh, style: _Style, hip: np.ndarray, knee: np.ndarray, ankle: np.ndarray) -> None:
    mesh.add_capsule(hip, knee, 0.09, style.trousers)
    mesh.add_capsule(knee, ankle, 0.072, style.trousers)
    mesh.add_capsule(ankle, ankle + make_vector(0, -0.02, 0.14), 0.055, style.hair)


def _add_arm(mesh: Mesh, style: _Style, shoulder: np.ndarray, elbow: np.ndarray, hand: np.ndarray) -> None:
    mesh.add_capsule(shoulder, elbow, 0.062, style.shirt)
    mesh.add_capsule(elbow, hand, 0.05, style.skin)


def _rotate_down_vector(length_m: float, angle_rad: np.ndarray) -> np.ndarray:
    """Return a vector of `length_m` that points down, rotated forward by `angle_rad`."""
    return make_vector(0, -length_m * np.cos(angle_rad), length_m * np.sin(angle_rad))


def _add_pedestrian(mesh: Mesh, style: _Style, rng: Rng) -> None:
    amplitude, phase_rad = np.clip(style.speed_m_s / 2.2, 0, 1), style.distance_m * 2 * np.pi / 1.9
    hip = make_vector(0, 0.93 - 0.05 * amplitude * np.sin(phase_rad) ** 2, 0)
    neck = hip + make_vector(0, rng.uniform(0.52, 0.62), 0.09 * amplitude)
    _add_upper_body(mesh, style, hip, neck, style.hair)
    for side in (-1, 1):
        swing_rad, outward = side * (0.6 * amplitude * np.sin(phase_rad) + 0.08), make_vector(side, 0, 0)
        bend_rad = amplitude * (0.15 + 0.9 * np.maximum(0, side * np.cos(phase_rad)))
        hip_joint, shoulder = hip + 0.1 * outward, neck + make_vector(side * 0.22, -0.08, 0)
        knee = hip_joint + _rotate_down_vector(0.44, swing_rad) + 0.02 * outward
        _add_leg(mesh, style, hip_joint, knee, knee + _rotate_down_vector(0.42, swing_rad - bend_rad) + 0.02 * outward)
        elbow = shoulder + _rotate_down_vector(0.29, -swing_rad) + 0.06 * outward
        _add_arm(mesh, style, shoulder, elbow, elbow + _rotate_down_vector(0.27, 0.2 + amplitude - swing_rad))


def _add_handlebar_and_arms(mesh: Mesh, style: _Style, neck: np.ndarray, right_grip: np.ndarray) -> None:
    mesh.add_capsule(right_grip * (-1, 1, 1), right_grip, 0.025, _RUBBER)
    for side in (-1, 1):
        shoulder, hand = neck + make_vector(side * 0.2, -0.08, 0), right_grip * (side, 1, 1)
        _add_arm(mesh, style, shoulder, (shoulder + hand) / 2 + make_vector(side * 0.05, -0.05, 0), hand)


def _add_spoked_wheel(mesh: Mesh, style: _Style, z_m: float, radius_m: float, tire_radius_m: float) -> np.ndarray:
    """Add a wheel, and return the position of its hub."""
    hub = make_vector(0, radius_m + tire_radius_m, z_m)
    for start, end in itertools.pairwise(hub + _rotate_down_vector(radius_m, np.linspace(0, 2 * np.pi, 11))):
        mesh.add_capsule(start, end, tire_radius_m, _RUBBER)
    spoke = _rotate_down_vector(radius_m - tire_radius_m, -style.distance_m / radius_m)
    mesh.add_capsule(hub - spoke, hub + spoke, tire_radius_m / 3, _STEEL)
    return hub


def _add_cyclist(mesh: Mesh, style: _Style, rng: Rng) -> None:
    rear, front = (_add_spoked_wheel(mesh, style, z_m, 0.32, 0.035) for z_m in (-0.54, 0.54))
    crank, saddle, stem = make_vector(0, 0.32, -0.08), make_vector(0, 0.95, -0.26), make_vector(0, 1.0, 0.38)
    for start, end in ((rear, crank), (rear, saddle), (crank, saddle), (crank, stem), (saddle, stem), (stem, front)):
        mesh.add_capsule(start, end, 0.028, style.paint)
    hip, neck = saddle + make_vector(0, 0.07, 0), make_vector(0, 1.53, rng.uniform(-0.05, 0.15))
    _add_upper_body(mesh, style, hip, neck, style.hair)
    _add_handlebar_and_arms(mesh, style, neck, make_vector(0.28, 1.07, 0.4))
    for side in (-1, 1):
        ankle = crank + side * _rotate_down_vector(0.16, -style.distance_m * 1.7) + make_vector(side * 0.15, 0.05, 0)
        hip_joint = hip + make_vector(side * 0.1, 0, 0)
        _add_leg(mesh, style, hip_joint, (hip_joint + ankle) / 2 + make_vector(side * 0.04, 0.08, 0.24), ankle)


def _add_motorbike(mesh: Mesh, style: _Style, rng: Rng) -> None:
    rear, front = (_add_spoked_wheel(mesh, style, z_m, 0.22, 0.095) for z_m in (-0.72, 0.72))
    mesh.add_capsule((0, 0.42, -0.2), (0, 0.42, 0.2), 0.2, (70, 72, 78))  # engine
    mesh.add_capsule((0, 0.76, -0.85), (0, 0.7, -0.3), 0.15, style.paint)  # tail
    mesh.add_capsule((0, 0.74, 0.05), (0, 0.8, 0.45), 0.2, style.paint)  # tank
    mesh.add_sphere((0, 0.88, 0.6), 0.23, style.paint)  # fairing
    mesh.add_sphere((0, 0.9, 0.82), 0.1, _HEADLIGHT, emissive=True)
    mesh.add_capsule((-0.07, 0.78, -1.0), (0.07, 0.78, -1.0), 0.055, style.taillight, emissive=True)
    hip, neck = make_vector(0, 0.9, -0.32), make_vector(0, 1.42, rng.uniform(-0.12, 0.05))
    _add_upper_body(mesh, style, hip, neck, style.paint)
    _add_handlebar_and_arms(mesh, style, neck, make_vector(0.36, 1.05, 0.42))
    mesh.add_sphere(neck + make_vector(0, 0.17, 0.02), 0.17, choose_uniform(rng, _PAINT_COLORS))  # helmet
    mesh.add_capsule(neck + make_vector(-0.05, 0.16, 0.13), neck + make_vector(0.05, 0.16, 0.13), 0.07, _GLASS)
    for side in (-1, 1):
        knee, ankle = make_vector(side * 0.3, 0.78, 0.1), make_vector(side * 0.28, 0.38, -0.1)
        _add_leg(mesh, style, hip + make_vector(side * 0.13, 0, 0), knee, ankle)
        mesh.add_capsule(front + make_vector(side * 0.11, 0, 0), (side * 0.11, 0.8, 0.55), 0.03, _STEEL)  # fork
        mesh.add_capsule(rear + make_vector(side * 0.2, 0.1, -0.2), (side * 0.2, 0.3, -0.2), 0.06, _STEEL)  # exhaust
        mesh.add_sphere((side * 0.38, 1.24, 0.46), 0.055, _RUBBER)  # mirror
        mesh.add_capsule((side * 0.25, 0.66, -0.85), (side * 0.25, 0.66, -0.6), 0.13, style.paint)  # side case


def _add_tire_treads(mesh: Mesh, width_m: float, z_m: float, radius_m: float) -> None:
    """Add the tires of one axle as they appear from the front or the rear."""
    for left in (-width_m / 2, width_m / 2 - 0.32):
        right = left + 0.32
        vertices = [(left, 0, z_m), (right, 0, z_m), (right, 2 * radius_m, z_m), (left, 2 * radius_m, z_m)]
        mesh.add_quad(vertices, _RUBBER)
        mesh.add_quad(vertices[::-1], _RUBBER)


def _add_wheel_sides(mesh: Mesh, style: _Style, width_m: float, z_m: float, radius_m: float) -> None:
    """Add the wheels of one axle as they appear from the side, with rotating hubcaps."""
    for side in (-1, 1):
        hub = make_vector(side * width_m / 2, radius_m, z_m)
        rim = hub + _rotate_down_vector(radius_m, side * np.linspace(0, 2 * np.pi, 12, endpoint=False))
        for start in range(0, 12, 3):
            mesh.add_quad(rim[np.arange(start, start + 4) % 12], _RUBBER)
        mesh.add_quad(rim[::3], _RUBBER)
        angles_rad = side * np.arange(4) * np.pi / 2 - style.distance_m[:, None] / radius_m / 2
        mesh.add_quad(hub + _rotate_down_vector(radius_m * 0.6, angles_rad), _STEEL)


def _add_lights_and_bumpers(mesh: Mesh, style: _Style, front: np.ndarray, back: np.ndarray, v_range: Range) -> None:
    mesh.add_decal(front, (0.3, 0.7), v_range, _RUBBER)  # grille
    mesh.add_decal_pair(front, (0.04, 0.24), v_range, _HEADLIGHT, emissive=True)
    mesh.add_decal_pair(back, (0.03, 0.24), v_range, style.taillight, emissive=True)
    for quad in (front, back):
        mesh.add_decal(quad, (0, 1), (0, 0.2), (52, 52, 56))  # bumper
        mesh.add_decal(quad, (0.38, 0.62), (0.22, 0.42), (226, 226, 214))  # license plate


def _add_car(mesh: Mesh, style: _Style, rng: Rng) -> None:
    beltline_m, roof_m, cabin_z, roof_z = choose_uniform(rng, _CAR_SHAPES)
    for z_m in (-1.35, 1.35):
        _add_tire_treads(mesh, 1.8, z_m, 0.34)
    body = mesh.add_box(1.8, (0.26, beltline_m), (-2.15, 2.15), style.paint, top_width_m=1.74, top_z=(-2.1, 2.02))
    _add_lights_and_bumpers(mesh, style, body["front"], body["back"], (0.58, 0.86))
    cabin = mesh.add_box(1.7, (beltline_m, roof_m), cabin_z, style.paint, top_width_m=1.36, top_z=roof_z)
    for end, side in (("front", "left"), ("back", "right")):
        mesh.add_decal(cabin[end], (0.07, 0.93), (0.12, 0.88), _GLASS)
        mesh.add_decal_pair(cabin[side], (0.07, 0.48), (0.1, 0.86), _GLASS)
    for z_m in (-1.35, 1.35):
        _add_wheel_sides(mesh, style, 1.8, z_m, 0.34)


def _add_truck(mesh: Mesh, style: _Style, rng: Rng) -> None:
    # The two anchors are symmetric about the cab's rear wall, so the part with the nearer anchor occludes the other.
    mesh.current_anchor = (0, 0, 0.3)
    _add_tire_treads(mesh, 2.2, -2.0, 0.48)
    chassis = mesh.add_box(2.1, (0.45, 1.05), (-3.05, 1.3), (60, 60, 66))
    cargo_colors = (style.shirt, np.array(_PAINT_COLORS[2]))
    cargo = mesh.add_box(2.2, (1.05, rng.uniform(2.7, 3.2)), (-3.1, 1.3), choose_uniform(rng, cargo_colors))
    for side in ("left", "right"):
        mesh.add_decal(cargo[side], (0.06, 0.94), (0.35, 0.55), style.paint * 0.8)
    mesh.add_decal_pair(cargo["back"], (0.42, 0.44), (0.04, 0.96), (84, 84, 90))  # door bars
    for hinge_v in (0.2, 0.75):
        mesh.add_decal_pair(cargo["back"], (0, 0.22), (hinge_v, hinge_v + 0.03), (84, 84, 90))
    mesh.add_decal(cargo["back"], (0, 1), (0, 0.06), (236, 190, 40))  # reflective strip
    _add_wheel_sides(mesh, style, 2.2, -2.0, 0.48)
    mesh.current_anchor = (0, 0, 2.3)
    _add_tire_treads(mesh, 2.1, 2.1, 0.48)
    lower_cab = mesh.add_box(2.1, (0.4, 1.4), (1.4, 3.1), style.paint)
    upper_cab = mesh.add_box(2.1, (1.4, 2.4), (1.4, 3.1), style.paint, top_width_m=1.95, top_z=(1.4, 2.8))
    mesh.add_decal(upper_cab["front"], (0.06, 0.94), (0.08, 0.84), _GLASS)
    mesh.add_decal(upper_cab["right"], (0.35, 0.92), (0.08, 0.82), _GLASS)
    mesh.add_decal(upper_cab["left"], (0.08, 0.65), (0.08, 0.82), _GLASS)
    _add_wheel_sides(mesh, style, 2.1, 2.1, 0.48)
    _add_lights_and_bumpers(mesh, style, lower_cab["front"], chassis["back"], (0.45, 0.72))


_BUILDERS: dict[str, Callable[[Mesh, _Style, Rng], None]] = {
    "pedestrian": _add_pedestrian,
    "cyclist": _add_cyclist,
    "motorbike": _add_motorbike,
    "car": _add_car,
    "truck": _add_truck,
}
