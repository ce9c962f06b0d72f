"""The lighting, haze and weather of a scene."""

from dataclasses import dataclass

import numpy as np

from drivegaze.synthetic.rng import Rng, choose_weighted

_SKY_COLORS = {  # the zenith, the horizon and the ambient light
    "day": ((84, 142, 222), (200, 220, 238), (1.0, 1.0, 1.0)),
    "dusk": ((66, 72, 132), (240, 168, 120), (0.86, 0.72, 0.66)),
    "night": ((5, 8, 22), (26, 30, 52), (0.36, 0.38, 0.48)),
}
_VISIBILITY_M = {"sunny": 260.0, "cloudy": 190.0, "rainy": 95.0, "snowy": 85.0, "foggy": 38.0}
_LAMP_LIGHT = np.array([0.7, 0.66, 0.5])


@dataclass(frozen=True)
class Atmosphere:
    """Lighting parameters. A `*_color` is RGB from 0 to 255, and a `*_light` is an RGB multiplier."""

    weather: str
    time_of_day: str
    is_tunnel: bool
    zenith_color: np.ndarray
    haze_color: np.ndarray
    ambient_light: np.ndarray
    lamp_light: np.ndarray
    """The light of streetlights and headlights near the camera. It has no direction, so it highlights no road user."""
    sun_vector: np.ndarray
    """Points toward the sun. Its length is the contrast between lit and shaded faces."""
    visibility_m: float
    shadow_opacity: float
    """The fraction of the light that road users block from the ground below them."""

    def compute_lighting(self, distance_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the light (..., 3) on a surface at `distance_m`, and the transmittance (..., 1) of the haze."""
        distance_m = distance_m[..., None]
        return self.ambient_light + self.lamp_light * np.exp(-distance_m / 22), np.exp(-distance_m / self.visibility_m)


def sample_atmosphere(environment: str, rng: Rng) -> Atmosphere:
    """Sample the weather and the time of day. A tunnel is always lit as at night."""
    weather = choose_weighted(rng, {"sunny": 4, "cloudy": 2, "rainy": 1.7, "snowy": 1.2, "foggy": 1.1})
    time_of_day, is_tunnel = choose_weighted(rng, {"day": 6, "dusk": 2, "night": 2}), environment == "tunnel"
    zenith, haze, ambient = map(np.array, _SKY_COLORS["night" if is_tunnel else time_of_day])
    if weather != "sunny":
        gray = haze.mean() * (0.8 if weather == "rainy" else 0.95)
        zenith, haze, ambient = 0.2 * zenith + 0.66 * gray, 0.25 * haze + 0.75 * gray, ambient * 0.92
    azimuth_rad = rng.uniform(0, 2 * np.pi)
    return Atmosphere(
        weather,
        time_of_day,
        is_tunnel,
        zenith_color=zenith * rng.uniform(0.92, 1.08, 3),
        haze_color=haze * rng.uniform(0.97, 1.03, 3),
        ambient_light=ambient * rng.uniform(0.93, 1.07),
        lamp_light=_LAMP_LIGHT * (is_tunnel or time_of_day == "night"),
        sun_vector=np.array([np.sin(azimuth_rad), 0.9, np.cos(azimuth_rad)]) * (0.19 if weather == "sunny" else 0.12),
        visibility_m=70.0 if is_tunnel else _VISIBILITY_M[weather] * rng.uniform(0.8, 1.25),
        shadow_opacity=0.5 if weather == "sunny" else 0.35,
    )
