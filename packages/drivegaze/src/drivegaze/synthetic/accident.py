"""The trajectories of the ego-car and the causal entity, aligned so that they first touch at the collision frame."""

from dataclasses import dataclass, replace

import numpy as np

from drivegaze.synthetic.categories import CATEGORY_SPECS, CategorySpec
from drivegaze.synthetic.rng import Rng, choose_uniform
from drivegaze.synthetic.road import LANE_WIDTH_M, Road
from drivegaze.synthetic.trajectories import FPS, Trajectory, compute_distance_m, compute_gap_m

EGO_SPEC = CATEGORY_SPECS["car"]
MAX_FRAMES = 4 * FPS


@dataclass(frozen=True)
class Timing:
    """The event frames of a clip: the entity's maneuver starts, it hits the ego-car, and both come to rest."""

    abnormal_frame: int
    collision_frame: int
    end_frame: int
    num_frames: int

    @property
    def frames(self) -> np.ndarray:
        return np.arange(self.num_frames)

    @property
    def maneuver_progress(self) -> np.ndarray:
        """A ramp that is 0 until `abnormal_frame` and passes 1 at `collision_frame`."""
        return np.maximum(0, (self.frames - self.abnormal_frame) / (self.collision_frame - self.abnormal_frame))

    @property
    def impact_progress(self) -> np.ndarray:
        """A ramp that is 0 until `collision_frame` and 1 from `end_frame` on."""
        return np.clip((self.frames - self.collision_frame) / (self.end_frame - self.collision_frame), 0, 1)


def sample_timing(rng: Rng) -> Timing:
    """Sample the event frames of a clip of at most `MAX_FRAMES` frames."""
    abnormal_frame = int(rng.integers(15, 46))
    collision_frame = abnormal_frame + int(rng.integers(36, 56))
    end_frame = collision_frame + int(rng.integers(8, 14))
    return Timing(abnormal_frame, collision_frame, end_frame, end_frame + int(rng.integers(1, 7)))


def sample_accident(
    spec: CategorySpec, behavior: str, road: Road, timing: Timing, rng: Rng
) -> tuple[Trajectory, Trajectory] | None:
    """Return the trajectories of the ego-car and the entity, or None if they do not first touch at the collision."""
    entity, ego_speed_m_s = _sample_maneuver(spec, behavior, road, timing, rng)
    ego, frame = _sample_ego_trajectory(ego_speed_m_s, timing, rng), timing.collision_frame
    # Search from far ahead toward the ego-car for the first offset of the maneuver at which the footprints touch.
    candidates = replace(entity.select_frame(frame), z_m=ego.z_m[frame] + np.arange(8, 0, -0.01))
    contact_indices = np.flatnonzero(compute_gap_m(ego.select_frame(frame), candidates) <= 0)
    if not len(contact_indices):
        return None
    entity = replace(entity, z_m=entity.z_m - entity.z_m[frame] + candidates.z_m[contact_indices[0]])
    entity = _apply_impact(entity, spec, ego, timing, rng)
    gaps_m = compute_gap_m(ego, entity)
    return (ego, entity) if gaps_m[:frame].min() > 0.01 and gaps_m.min() > -0.1 else None


def _sample_ego_trajectory(initial_speed_m_s: float, timing: Timing, rng: Rng) -> Trajectory:
    """The ego-car weaves slightly in its lane, brakes too late, and is stopped by the impact."""
    braking_s = np.clip((timing.frames - timing.collision_frame) / FPS + rng.uniform(0.2, 0.5), 0, None)
    speed_m_s = initial_speed_m_s * np.maximum(0.5, 1 - rng.uniform(0.2, 0.6) * braking_s)
    z_m = compute_distance_m(speed_m_s * (1 - timing.impact_progress) ** 2)
    offset_m, phase_rad = rng.uniform(-0.2, 0.2), z_m / 7 + rng.uniform(0, 6.3)
    heading_rad = 0.15 / 7 * np.cos(phase_rad)
    return Trajectory(offset_m + 0.15 * np.sin(phase_rad), z_m, heading_rad, EGO_SPEC.width_m, EGO_SPEC.length_m)


def _sample_maneuver(
    spec: CategorySpec, behavior: str, road: Road, timing: Timing, rng: Rng
) -> tuple[Trajectory, float]:
    """Return the entity's trajectory, at an arbitrary offset along the road, and an ego-car speed that reaches it."""
    progress, collision_frame = timing.maneuver_progress, timing.collision_frame
    side = -1 if behavior.endswith("left") or behavior == "oncoming_drift" else 1
    cruise_m_s, ones = rng.uniform(*spec.speed_range_m_s), np.ones(timing.num_frames)
    # Most impacts are near a corner of the bumper, as in real collisions. That also keeps them off the image center.
    offset_fraction = rng.random() ** 0.4
    impact_offset_m = offset_fraction * (EGO_SPEC.width_m + spec.width_m - 0.2) / 2

    if behavior.startswith("crossing"):
        start_x_m = (road.left_curb_x_m if side < 0 else road.shoulder_x_m + 1.4) + side * spec.length_m / 2
        impact_side = choose_uniform(rng, (side, side, -side)) if spec.can_fall else side
        impact_x_m = impact_side * offset_fraction * (EGO_SPEC.width_m + spec.length_m - 0.3) / 2
        distance = compute_distance_m(np.minimum(progress / (0.25 if spec.can_fall else 0.7), 1))
        x_m = start_x_m + (impact_x_m - start_x_m) * distance / distance[collision_frame]
        return Trajectory.from_path(x_m, 0 * ones, spec, -side * np.pi / 2), rng.uniform(4.5, 8)

    if behavior == "braking_hard":
        z_m = compute_distance_m(cruise_m_s * np.clip(1 - progress / rng.uniform(0.65, 0.95), 0, 1))
        x_m = choose_uniform(rng, (-1, 1)) * min(impact_offset_m, 1.3) * ones
        return Trajectory.from_path(x_m, z_m, spec), cruise_m_s + rng.uniform(0.2, 1.2)

    start_x_m = side * (LANE_WIDTH_M + rng.uniform(-0.2, 0.3))
    if behavior == "pulling_out":
        start_x_m = road.shoulder_x_m + rng.uniform(1.1, 1.6)
        speed_m_s, ego_speed_m_s = min(cruise_m_s, 4.5) * np.minimum(progress * 1.5, 1), rng.uniform(6, 8.5)
    elif behavior == "oncoming_drift":
        speed_m_s, ego_speed_m_s = -min(cruise_m_s, rng.uniform(4, 6)) * ones, rng.uniform(3.5, 6)
    else:
        speed_m_s, ego_speed_m_s = cruise_m_s * ones, cruise_m_s * 1.15 + rng.uniform(1.2, 3)
    z_m = compute_distance_m(speed_m_s)
    fraction = np.clip((z_m - z_m[timing.abnormal_frame]) / (z_m[collision_frame] - z_m[timing.abnormal_frame]), 0, 1.2)
    x_m = start_x_m + (side * impact_offset_m - start_x_m) * fraction**2 * (2.3 - 1.3 * fraction)
    return Trajectory.from_path(x_m, z_m, spec), ego_speed_m_s


def _apply_impact(entity: Trajectory, spec: CategorySpec, ego: Trajectory, timing: Timing, rng: Rng) -> Trajectory:
    """After the collision, push the entity ahead of the ego-car's bumper, and roll it over if it can fall."""
    frame, is_after = timing.collision_frame, timing.frames > timing.collision_frame
    eased_progress = 1 - (1 - timing.impact_progress) ** 2
    push_m = rng.uniform(1.2, 2.2) if spec.can_fall else rng.uniform(0.3, 0.8)
    slide_m, heading_rad = 3 * (entity.x_m[frame] - entity.x_m[frame - 1]), entity.heading_rad[frame]
    return replace(
        entity,
        x_m=np.where(is_after, entity.x_m[frame] + slide_m * eased_progress, entity.x_m),
        z_m=np.where(is_after, entity.z_m[frame] + ego.z_m - ego.z_m[frame] + push_m * eased_progress, entity.z_m),
        heading_rad=np.where(is_after, heading_rad, entity.heading_rad),
        roll_rad=_sample_roll_rad(heading_rad, rng) * timing.impact_progress**1.5 if spec.can_fall else 0.0,
    )


def _sample_roll_rad(heading_rad: float, rng: Rng) -> float:
    """An entity that is hit from the side falls away from the ego-car, and any other falls to a random side."""
    lateral = np.sin(heading_rad)
    return rng.uniform(0.7, 1.1) * (-np.sign(lateral) if abs(lateral) > 0.3 else choose_uniform(rng, (-1, 1)))
