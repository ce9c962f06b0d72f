"""Meshes of quads and capsules, in local coordinates in meters: x to the right, y up, z forward."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

Color = tuple[float, float, float] | np.ndarray
Range = tuple[float, float]


def make_vector(x: ArrayLike, y: ArrayLike, z: ArrayLike) -> np.ndarray:
    """Return an array of shape (3,), or (frames, 3) if any coordinate is animated."""
    return np.stack(np.broadcast_arrays(x, y, z), -1)


def stack_frames(values: list[np.ndarray], static_ndim: int) -> np.ndarray:
    """Stack static `values` of `static_ndim` dimensions and animated ones, as (frames or 1, len(values), ...)."""
    frame_count = max((len(value) for value in values if value.ndim > static_ndim), default=1)
    stacked = np.empty((frame_count, len(values), *values[0].shape[-static_ndim:]))
    for index, value in enumerate(values):
        stacked[:, index] = value
    return stacked


@dataclass
class Mesh:
    """A list of primitives. They are drawn from the farthest anchor point to the nearest, and ties in list order."""

    vertices: list[np.ndarray] = field(default_factory=list)
    radii_m: list[float] = field(default_factory=list)
    """The radius of each capsule, or 0 for a quad."""
    colors: list[np.ndarray] = field(default_factory=list)
    is_emissive: list[bool] = field(default_factory=list)
    anchors: list[np.ndarray] = field(default_factory=list)
    current_anchor: ArrayLike = (0.0, 0.0, 0.0)
    """The anchor of the quads that are added next. A capsule's anchor is its center."""

    def _add_primitive(
        self, vertices: np.ndarray, radius_m: float, color: Color, emissive: bool, anchor: ArrayLike
    ) -> None:
        self.vertices.append(vertices)
        self.radii_m.append(radius_m)
        self.colors.append(np.asarray(color))
        self.is_emissive.append(emissive)
        self.anchors.append(np.asarray(anchor))

    def add_quad(self, vertices: ArrayLike, color: Color, emissive: bool = False) -> None:
        """Add a quad of four `vertices`, counterclockwise as seen from outside, starting at the bottom left."""
        self._add_primitive(np.asarray(vertices), 0.0, color, emissive, self.current_anchor)

    def add_decal(self, quad: np.ndarray, u_range: Range, v_range: Range, color: Color, emissive: bool = False) -> None:
        """Add a window or light on `quad`. `u_range` and `v_range` are fractions of the quad's width and height."""
        (u0, u1), (v0, v1) = u_range, v_range
        corners = (u0, v0), (u1, v0), (u1, v1), (u0, v1)
        weights = np.array([((1 - u) * (1 - v), u * (1 - v), u * v, (1 - u) * v) for u, v in corners])
        self.add_quad(weights @ quad, color, emissive)

    def add_decal_pair(
        self, quad: np.ndarray, u_range: Range, v_range: Range, color: Color, emissive: bool = False
    ) -> None:
        """Add a decal and its horizontal mirror image."""
        self.add_decal(quad, u_range, v_range, color, emissive)
        self.add_decal(quad, (1 - u_range[1], 1 - u_range[0]), v_range, color, emissive)

    def add_box(
        self, width_m: float, y: Range, z: Range, color: Color, top_width_m: float = -1, top_z: Range | None = None
    ) -> dict[str, np.ndarray]:
        """Add a box whose top has `top_z` and `top_width_m` (default: as the bottom). Return its quads by name."""
        top_width_m = width_m if top_width_m < 0 else top_width_m
        bottom, top = (
            [(side * width / 2, level, z_range[end]) for side, end in ((-1, 0), (1, 0), (1, 1), (-1, 1))]
            for width, level, z_range in ((width_m, y[0], z), (top_width_m, y[1], top_z or z))
        )
        quads = {
            name: np.array([bottom[index], bottom[(index + 1) % 4], top[(index + 1) % 4], top[index]])
            for index, name in enumerate(("back", "right", "front", "left"))
        } | {"top": np.array(top)}
        for quad in quads.values():
            self.add_quad(quad, color)
        return quads

    def add_capsule(
        self, start: ArrayLike, end: ArrayLike, radius_m: float, color: Color, emissive: bool = False
    ) -> None:
        """Add a line segment with round ends."""
        start, end = np.broadcast_arrays(start, end)
        self._add_primitive(np.stack([start, start, end, end], -2), radius_m, color, emissive, (start + end) / 2)

    def add_sphere(self, center: ArrayLike, radius_m: float, color: Color, emissive: bool = False) -> None:
        """Add a sphere, as a capsule of zero length."""
        self.add_capsule(center, center, radius_m, color, emissive)
