"""The sequence of targets that a simulated subject looks at during a clip."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from drivegaze.synthetic.rng import Rng, choose_uniform, choose_weighted
from drivegaze.synthetic.trajectories import FPS

_ONSET_LATENCY_S = 0.2
_LAPSE_PROBABILITY = 0.06
_WEIGHTS_BEFORE_REACTION = {"road": 0.46, "road_user": 0.46, "scenery": 0.065, "off_stimulus": 0.015}
_WEIGHTS_AFTER_REACTION = {"entity": 0.85, "road": 0.05, "road_user": 0.1}


@dataclass(frozen=True)
class ClipContent:
    """The positions in a clip that can attract gaze."""

    boxes: np.ndarray
    """The road users' boxes and visible fractions (frames, road users, 5), as in `SceneRenderer.boxes`."""
    causal_id: int
    abnormal_frame: int
    road_ahead: np.ndarray
    """A point on the road ahead (frames, 2), as fractions of the image."""

    @property
    def duration_s(self) -> float:
        return len(self.boxes) / FPS


@dataclass(frozen=True)
class GazeTarget:
    """A moving point that the eye follows from `start_s` until the next target starts."""

    start_s: float
    path: np.ndarray
    """The position in each frame of the clip (frames, 2), as fractions of the image."""
    clip_start_s: float

    def interpolate_position(self, times_s: np.ndarray) -> np.ndarray:
        """Return the positions (..., 2) at `times_s`, as fractions of the image."""
        frames = (times_s - self.clip_start_s) * FPS - 0.5
        return np.stack([np.interp(frames, np.arange(len(values)), values) for values in self.path.T], -1)


def sample_gaze_targets(clip: ClipContent, start_s: float, reaction_time_s: float, rng: Rng) -> Iterator[GazeTarget]:
    """Yield the targets in a clip. Until the subject reacts, the causal entity is treated as any other road user."""
    lapse_s = rng.uniform(0.4, 1.2) * (rng.random() < _LAPSE_PROBABILITY)
    reaction_s = clip.abnormal_frame / FPS + reaction_time_s * rng.lognormal(0, 0.2) + lapse_s
    time_s = _ONSET_LATENCY_S * rng.lognormal(0, 0.2)
    while time_s < clip.duration_s:
        weights = _WEIGHTS_AFTER_REACTION if time_s > reaction_s else _WEIGHTS_BEFORE_REACTION
        target_type = "entity" if time_s == reaction_s else choose_weighted(rng, weights)
        yield GazeTarget(start_s + time_s, _sample_path(clip, target_type, int(time_s * FPS), rng), start_s)
        next_time_s = time_s + 0.12 + rng.gamma(2.5, 0.16 if target_type == "entity" else 0.09)
        time_s = reaction_s if time_s < reaction_s < next_time_s + 0.12 else next_time_s


def _sample_path(clip: ClipContent, target_type: str, frame: int, rng: Rng) -> np.ndarray:
    if target_type == "scenery":
        return rng.uniform((0.05, 0.1), (0.95, 0.7), (1, 2))
    if target_type == "off_stimulus":
        return np.array([[rng.uniform(0.2, 0.8), choose_uniform(rng, (-0.06, 1.06))]])
    x0, y0, x1, y1, visible_fraction = clip.boxes[frame].T
    salience = np.nan_to_num(np.sqrt((x1 - x0) * (y1 - y0)) * visible_fraction)
    if target_type == "road" or not salience.any():
        return clip.road_ahead + rng.normal(0, (0.025, 0.02))
    is_entity = target_type == "entity" and salience[clip.causal_id]
    boxes = clip.boxes[:, clip.causal_id if is_entity else choose_weighted(rng, dict(enumerate(salience)))]
    position_in_box = np.clip(rng.normal((0.5, 0.42), 0.13), 0.1, 0.9)
    path = boxes[:, :2] + position_in_box * (boxes[:, 2:4] - boxes[:, :2])
    valid_frames = np.flatnonzero(~np.isnan(path[:, 0]))
    return np.stack([np.interp(np.arange(len(path)), valid_frames, values[valid_frames]) for values in path.T], -1)
