"""The road layout, for right-hand traffic. `x_m` is the offset to the right of the center of the ego-car's lane."""

from dataclasses import dataclass

from drivegaze.synthetic.rng import Rng, choose_weighted

LANE_WIDTH_M = 3.1
SHOULDER_WIDTH_M = 2.3
SIDEWALK_WIDTH_M = 2.4
SIDE_ROAD_WIDTH_M = 7.0
_JUNCTION_ENVIRONMENT_WEIGHTS = {"urban": 4.0, "suburban": 3.0, "rural": 2.0, "mountain": 1.5}
_NO_JUNCTION_ENVIRONMENT_WEIGHTS = {"highway": 2.0, "tunnel": 1.5}


@dataclass(frozen=True)
class Road:
    """A road of constant curvature, with at most one junction."""

    environment: str
    left_lane_count: int
    """The lanes to the left of the ego-car's lane that have the same direction of travel."""
    right_lane_count: int
    oncoming_lane_count: int
    curvature_per_m: float
    junction_z_m: float | None = None

    @property
    def divider_x_m(self) -> float:
        return -(self.left_lane_count + 0.5) * LANE_WIDTH_M

    @property
    def left_curb_x_m(self) -> float:
        return self.divider_x_m - self.oncoming_lane_count * LANE_WIDTH_M

    @property
    def shoulder_x_m(self) -> float:
        """The boundary between the rightmost lane and the shoulder, where vehicles park."""
        return (self.right_lane_count + 0.5) * LANE_WIDTH_M

    @property
    def right_curb_x_m(self) -> float:
        return self.shoulder_x_m + SHOULDER_WIDTH_M

    @property
    def lane_centers_x_m(self) -> list[float]:
        first_lane = -self.left_lane_count - self.oncoming_lane_count
        return [lane * LANE_WIDTH_M for lane in range(first_lane, self.right_lane_count + 1)]

    @property
    def supports_junction(self) -> bool:
        return self.environment in _JUNCTION_ENVIRONMENT_WEIGHTS

    def get_curb_x_m(self, side: int) -> float:
        """Return the position of the left (`side` is -1) or right (1) curb."""
        return self.right_curb_x_m if side > 0 else self.left_curb_x_m


def sample_road(behavior: str, rng: Rng) -> Road:
    """Sample a road on which `behavior` is possible."""
    extra_weights = {} if behavior.startswith("crossing") else _NO_JUNCTION_ENVIRONMENT_WEIGHTS
    environment = choose_weighted(rng, _JUNCTION_ENVIRONMENT_WEIGHTS | extra_weights)
    left_count, right_count = int(rng.random() < 0.4), int(rng.random() < 0.4)
    oncoming_count = 1 + int(rng.random() < 0.3)
    if behavior == "crossing_from_left":
        left_count, oncoming_count = 0, 1
    elif behavior == "oncoming_drift":
        left_count = 0
    elif behavior == "cutting_in_from_left":
        left_count = 1
    elif behavior == "cutting_in_from_right":
        right_count = 1
    elif behavior in ("crossing_from_right", "pulling_out"):
        right_count = 0
    is_straight = environment == "tunnel" or rng.random() < 0.4
    return Road(environment, left_count, right_count, oncoming_count, 0.0 if is_straight else rng.uniform(-1, 1) / 220)
