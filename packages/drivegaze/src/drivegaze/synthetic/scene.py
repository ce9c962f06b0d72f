"""The 3D scene of one clip, which depends only on the seed and the clip's index."""

from dataclasses import dataclass, replace

import numpy as np

from drivegaze.synthetic.accident import Timing, sample_accident, sample_timing
from drivegaze.synthetic.camera import Camera, sample_camera
from drivegaze.synthetic.categories import CATEGORY_SPECS
from drivegaze.synthetic.lighting import Atmosphere, sample_atmosphere
from drivegaze.synthetic.rng import Rng, create_rng
from drivegaze.synthetic.road import SIDE_ROAD_WIDTH_M, Road, sample_road
from drivegaze.synthetic.scenario import Scenario, sample_scenario
from drivegaze.synthetic.traffic import DistractorSampler
from drivegaze.synthetic.trajectories import RoadUser, Trajectory

_RETRY_PROBABILITY, _MAX_RETRIES = 0.7, 6


@dataclass(frozen=True)
class Scene:
    """Everything that is needed to render and annotate one clip."""

    seed: int
    index: int
    scenario: Scenario
    timing: Timing
    road: Road
    atmosphere: Atmosphere
    camera: Camera
    ego: Trajectory
    road_users: dict[int, RoadUser]
    """The road users by object id. The ids are shuffled, so that they do not identify the causal entity."""
    causal_id: int
    """The object id of the causal entity."""

    def create_rng(self, purpose: str, *keys: int) -> Rng:
        """Create this scene's generator for one `purpose` and its `keys`."""
        return create_rng(self.seed, purpose, self.index, *keys)


def compose_scene(seed: int, index: int) -> Scene:
    """Sample scenes until the causal entity stays in view and at least one distractor has its category."""
    scenario, rng = sample_scenario(seed, index), create_rng(seed, "scene", index)
    # The entity tends to be the largest object in view, so most scenes are resampled to find one in which it is not.
    retry_count = _MAX_RETRIES * (rng.random() < _RETRY_PROBABILITY)
    while True:
        road, timing = sample_road(scenario.behavior, rng), sample_timing(rng)
        trajectories = sample_accident(CATEGORY_SPECS[scenario.category], scenario.behavior, road, timing, rng)
        if trajectories is None:
            continue
        ego, entity = trajectories[0], RoadUser(scenario.category, trajectories[1])
        camera = sample_camera(ego, timing.collision_frame, road.curvature_per_m, rng)
        if not _is_in_view(entity.trajectory, camera, timing):
            continue
        road = replace(road, junction_z_m=_sample_junction_z_m(scenario, road, entity.trajectory, rng))
        sampler = DistractorSampler(road, timing, camera, ego, entity, rng)
        distractors = sampler.sample_distractors()
        if not any(user.category == entity.category for user in distractors):
            continue
        if not retry_count or sampler.has_more_prominent(distractors):
            break
        retry_count -= 1
    object_ids = rng.permutation(1 + len(distractors)).tolist()
    road_users = dict(sorted(zip(object_ids, [entity, *distractors], strict=True)))
    atmosphere = sample_atmosphere(road.environment, rng)
    return Scene(seed, index, scenario, timing, road, atmosphere, camera, ego, road_users, object_ids[0])


def _is_in_view(trajectory: Trajectory, camera: Camera, timing: Timing) -> bool:
    left, right = camera.project_x_range(trajectory)
    fraction_in_view = (np.minimum(right, 1) - np.maximum(left, 0)) / (right - left)
    return bool(fraction_in_view[timing.abnormal_frame : timing.collision_frame + 1].min() > 0.6)


def _sample_junction_z_m(scenario: Scenario, road: Road, entity: Trajectory, rng: Rng) -> float | None:
    if scenario.behavior.startswith("crossing"):
        return entity.z_m[0] - np.sign(entity.x_m[0]) * SIDE_ROAD_WIDTH_M / 4
    return entity.z_m[-1] + rng.uniform(0, 16) if road.supports_junction and rng.random() < 0.5 else None
