"""Distractors: road users that resemble the causal entity and pass as close to the camera, but collide with nothing."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from drivegaze.synthetic.accident import EGO_SPEC, Timing
from drivegaze.synthetic.camera import Camera
from drivegaze.synthetic.categories import CATEGORY_SPECS, CategorySpec
from drivegaze.synthetic.rng import Rng, choose_uniform
from drivegaze.synthetic.road import LANE_WIDTH_M, SIDE_ROAD_WIDTH_M, SIDEWALK_WIDTH_M, Road
from drivegaze.synthetic.trajectories import FPS, RoadUser, Trajectory, compute_distance_m, compute_gap_m

_MIN_CLEARANCE_M = 0.25
_MAX_ATTEMPTS = 16


@dataclass(frozen=True)
class DistractorSampler:
    """Samples distractors around the accident of `ego` and `entity`, by rejection sampling."""

    road: Road
    timing: Timing
    camera: Camera
    ego: Trajectory
    entity: RoadUser
    rng: Rng

    def sample_distractors(self) -> list[RoadUser]:
        """Return up to ten distractors. One for which no valid trajectory is found is omitted."""
        rng, categories = self.rng, list(CATEGORY_SPECS)
        # A second category also appears twice near the camera, so that frequency does not reveal the entity's category.
        decoy_category = choose_uniform(rng, [category for category in categories if category != self.entity.category])
        near_categories = rng.permutation([self.entity.category, decoy_category, decoy_category]).tolist()
        requests: list[tuple[str, Callable[[CategorySpec], Trajectory]]]
        requests = [(category, self._sample_near_miss) for category in near_categories]
        requests.insert(1, (choose_uniform(rng, categories), self._sample_leading))
        samplers = [self._sample_in_lane] * 2 + [self._sample_at_roadside] * 2 + [self._sample_crossing]
        for _ in range(rng.integers(3, 7)):
            requests.append((choose_uniform(rng, categories), choose_uniform(rng, samplers)))
        distractors: list[RoadUser] = []
        for category, sampler in requests:
            candidates: Iterable[Trajectory] = (sampler(CATEGORY_SPECS[category]) for _ in range(_MAX_ATTEMPTS))
            if sampler == self._sample_near_miss:
                candidates = sorted(candidates, key=self._compute_prominence, reverse=True)
            fallbacks = (self._sample_at_roadside(CATEGORY_SPECS[category]) for _ in range(_MAX_ATTEMPTS))
            for trajectory in itertools.chain(candidates, fallbacks):
                if self._is_collision_free(trajectory, distractors) and not self._is_occluding_entity(trajectory):
                    distractors.append(RoadUser(category, trajectory))
                    break
        return distractors

    def has_more_prominent(self, distractors: list[RoadUser]) -> bool:
        """Whether one of `distractors`, of the entity's category or a longer one, appears larger than the entity."""
        entity = self.entity.trajectory
        trajectories = [user.trajectory for user in distractors if user.trajectory.length_m >= entity.length_m]
        return max(map(self._compute_prominence, trajectories), default=-np.inf) > self._compute_prominence(entity)

    def _compute_prominence(self, trajectory: Trajectory) -> float:
        """Sum the logarithm of a road user's width in the image over the 2/3 s before the collision."""
        (left, right), frame = np.clip(self.camera.project_x_range(trajectory), 0, 1), self.timing.collision_frame
        return float(np.log(right - left + 0.01)[frame - FPS * 2 // 3 : frame + 1].sum())

    def _is_collision_free(self, trajectory: Trajectory, distractors: list[RoadUser]) -> bool:
        obstacles = [self.ego, self.entity.trajectory, *(user.trajectory for user in distractors)]
        return all(compute_gap_m(trajectory, obstacle).min() > _MIN_CLEARANCE_M for obstacle in obstacles)

    def _is_occluding_entity(self, trajectory: Trajectory) -> bool:
        entity, timing = self.entity.trajectory, self.timing
        (left, right), (entity_left, entity_right) = map(self.camera.project_x_range, (trajectory, entity))
        overlap = (np.minimum(right, entity_right) - np.maximum(left, entity_left)) / (entity_right - entity_left)
        is_nearer = trajectory.z_m - trajectory.compute_half_extent_m(0) < entity.z_m + entity.compute_half_extent_m(0)
        return bool((is_nearer & (overlap > 0.5))[timing.abnormal_frame : timing.collision_frame + 1].any())

    def _sample_along_road(
        self, spec: CategorySpec, x_m: float, ahead_m: float, *, is_moving: bool = True, shift_m: float = 0
    ) -> Trajectory:
        """Sample a path that shifts sideways by `shift_m` to `x_m`, and is `ahead_m` ahead at the collision frame."""
        rng, frames, frame = self.rng, self.timing.frames, self.timing.collision_frame
        direction = -1 if x_m < self.road.divider_x_m else 1
        # Some distractors slow down, so that brake lights do not identify the entity.
        slowdown = rng.uniform(0.2, 0.6) * (rng.random() < 0.3) * (frames - rng.integers(frame)) / FPS
        speed_m_s = is_moving * direction * rng.uniform(*spec.speed_range_m_s) * np.clip(1 - slowdown, 0.3, 1)
        z_m = compute_distance_m(speed_m_s * rng.uniform(0.6, 1.1))
        z_m += self.ego.z_m[frame] + ahead_m + spec.length_m / 2 - z_m[frame]
        shift_progress = 0.5 + 0.5 * np.tanh((z_m - z_m[rng.integers(frame)]) * direction / 3)
        return Trajectory.from_path(x_m - shift_m * (1 - shift_progress), z_m, spec, np.pi * (direction < 0))

    def _sample_near_miss(self, spec: CategorySpec) -> Trajectory:
        """Sample a path beside the ego-car, about as close to the camera as the entity is at the collision."""
        side = choose_uniform(self.rng, (-1, 1))
        offset_m = (EGO_SPEC.width_m + spec.width_m) / 2 + self.rng.uniform(0.3, 0.7)
        x_m = self.ego.x_m[self.timing.collision_frame] + side * offset_m
        return self._sample_along_road(spec, x_m, self.rng.uniform(0.6, 3), is_moving=self.rng.random() < 0.8)

    def _sample_leading(self, spec: CategorySpec) -> Trajectory:
        """Sample a path ahead in the ego-car's lane, and therefore near the image center."""
        shift_m = choose_uniform(self.rng, (0, 0, -2.0, 2.0))
        return self._sample_along_road(spec, self.rng.uniform(-0.7, 0.7), self.rng.uniform(4, 13), shift_m=shift_m)

    def _sample_in_lane(self, spec: CategorySpec) -> Trajectory:
        if spec is CATEGORY_SPECS["pedestrian"]:
            return self._sample_at_roadside(spec)
        x_m = choose_uniform(self.rng, lanes_x_m := self.road.lane_centers_x_m)
        start_x_m = choose_uniform(self.rng, [lane for lane in lanes_x_m if abs(lane - x_m) < 1.5 * LANE_WIDTH_M])
        is_same_direction = (x_m < self.road.divider_x_m) == (start_x_m < self.road.divider_x_m)
        shift_m = (x_m - start_x_m) * is_same_direction
        return self._sample_along_road(spec, x_m, self.rng.uniform(2, 32), shift_m=shift_m)

    def _sample_at_roadside(self, spec: CategorySpec) -> Trajectory:
        """Sample a parked car or truck on the shoulder, or another category that moves or waits on a sidewalk."""
        rng, road, ahead_m = self.rng, self.road, self.rng.uniform(0, 20)
        if not spec.can_fall:
            x_m = road.right_curb_x_m - spec.width_m / 2 - 0.05
            return self._sample_along_road(spec, x_m, ahead_m, is_moving=False)
        side = choose_uniform(rng, (-1, 1))
        x_m = road.get_curb_x_m(side) + side * rng.uniform(-0.6, SIDEWALK_WIDTH_M - 1.1)
        is_moving = rng.random() >= 0.4
        path = self._sample_along_road(spec, x_m, ahead_m, is_moving=is_moving)
        return path if is_moving else Trajectory.from_path(path.x_m, path.z_m, spec, -side * np.pi / 2)

    def _sample_crossing(self, spec: CategorySpec) -> Trajectory:
        """Sample a path that crosses the junction before the ego-car arrives, or waits at its entrance."""
        rng, road, frames = self.rng, self.road, self.timing.frames
        if road.junction_z_m is None:
            return self._sample_in_lane(spec)
        side = choose_uniform(rng, (-1, 1))
        x_m = np.full(len(frames), road.get_curb_x_m(side) + side * (spec.length_m / 2 + rng.uniform(0, 1)))
        if rng.random() < 0.6:
            x_m -= side * (rng.uniform(0, 8) + spec.speed_range_m_s[0] * 0.7 * frames / FPS)
        z_m = np.full(len(frames), road.junction_z_m + side * SIDE_ROAD_WIDTH_M / 4)
        return Trajectory.from_path(x_m, z_m, spec, -side * np.pi / 2)
