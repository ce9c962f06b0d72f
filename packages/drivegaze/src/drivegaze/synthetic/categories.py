"""The categories of road users."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CategorySpec:
    """The footprint and typical speed of a category of road user."""

    width_m: float
    length_m: float
    speed_range_m_s: tuple[float, float]
    can_fall: bool


CATEGORY_SPECS = {
    "pedestrian": CategorySpec(0.65, 0.55, (2.2, 3.2), can_fall=True),
    "cyclist": CategorySpec(0.65, 1.8, (3.5, 6.0), can_fall=True),
    "motorbike": CategorySpec(0.85, 2.1, (5.5, 10.0), can_fall=True),
    "car": CategorySpec(1.8, 4.3, (5.5, 10.0), can_fall=False),
    "truck": CategorySpec(2.2, 6.2, (5.0, 9.0), can_fall=False),
}
