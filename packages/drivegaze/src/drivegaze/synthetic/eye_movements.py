"""Simulation of saccades and smooth pursuit toward gaze targets, and of the eye tracker's noise and data loss."""

from dataclasses import dataclass

import cv2
import numpy as np

from drivegaze.synthetic.attention_model import GazeTarget
from drivegaze.synthetic.display import EYE_DISTANCE_MM, PIXEL_PITCH_MM, PX_PER_DEGREE, RATE_HZ, SCREEN_PX, StimulusRect
from drivegaze.synthetic.rng import Rng, create_rng

MOVEMENT_TYPES = ("Fixation", "Saccade", "EyesNotFound")
FIXATION, _SACCADE, _LOST = range(len(MOVEMENT_TYPES))
_PURSUIT_LAG_S = 0.08
_CATCH_UP_THRESHOLD_DEG = 1.3
_CATCH_UP_LATENCY_S = 0.12
_MIN_SACCADE_DEG = 0.5


@dataclass(frozen=True)
class SubjectProfile:
    """The oculomotor and tracking parameters of one simulated subject."""

    reaction_time_s: float
    pursuit_gain: float
    offset_deg: np.ndarray
    """The calibration error in x and y."""
    noise_deg: float
    blinks_per_s: float
    pupil_mm: float

    @classmethod
    def from_seed(cls, seed: int, subject_id: int) -> "SubjectProfile":
        """Sample the profile of `subject_id`, which is the same in all of that subject's sessions."""
        rng = create_rng(seed, "viewer", subject_id)
        return cls(
            reaction_time_s=rng.uniform(0.25, 0.5),
            pursuit_gain=rng.uniform(0.78, 0.95),
            offset_deg=rng.normal(0, 0.35, 2),
            noise_deg=rng.uniform(0.04, 0.1),
            blinks_per_s=rng.uniform(8, 20) / 60,
            pupil_mm=rng.uniform(2.7, 4.2),
        )


@dataclass(frozen=True)
class TrackerSamples:
    """The tracker's measurements, as (samples, left and right eye, ...). They are NaN where an eye is not tracked."""

    gaze_px: np.ndarray
    eye_position_mm: np.ndarray
    pupil_mm: np.ndarray
    movement_types: np.ndarray
    """Indices (samples,) into `MOVEMENT_TYPES`. Smooth pursuit is labeled as fixation."""


def simulate_samples(
    subject: SubjectProfile, targets: list[GazeTarget], times_s: np.ndarray, rect: StimulusRect, rng: Rng
) -> TrackerSamples:
    """Simulate what the tracker measures at `times_s` while `subject` follows `targets`."""
    count = len(times_s)
    true_px, movement_types = _simulate_gaze(subject, targets, times_s, rect, rng)
    disparity_deg = rng.normal(0, 0.15, 2) * np.array([[-1], [1]])
    error_deg = subject.offset_deg + disparity_deg + 0.12 * _sample_drift(count, 2, rng)[:, None]
    gaze_px = true_px[:, None] + PX_PER_DEGREE * (error_deg + rng.normal(0, subject.noise_deg, (count, 2, 2)))
    head_mm = (SCREEN_PX[0] * PIXEL_PITCH_MM / 2, 100, EYE_DISTANCE_MM) + 4 * _sample_drift(count, 3, rng)
    eye_position_mm = head_mm[:, None] + [(-31, 0, 0), (31, 0, 0)]
    pupil_mm = subject.pupil_mm + 0.15 * _sample_drift(count, 1, rng) + rng.normal(0, 0.01, (count, 2))

    is_lost = np.zeros((count, 2), bool)
    blink_s = rng.uniform(0, 1 / subject.blinks_per_s)
    while blink_s < times_s[-1]:
        is_lost[slice(*np.searchsorted(times_s, (blink_s, blink_s + rng.uniform(0.1, 0.26))))] = True
        blink_s += 0.5 + rng.gamma(3, (1 / subject.blinks_per_s - 0.5) / 3)
    for start in rng.integers(count, size=count // (2 * RATE_HZ)):  # brief losses of one eye
        is_lost[start : start + rng.integers(1, 10), rng.integers(2)] = True
    for values in (gaze_px, eye_position_mm, pupil_mm):
        values[is_lost] = np.nan
    return TrackerSamples(gaze_px, eye_position_mm, pupil_mm, np.where(is_lost.all(axis=1), _LOST, movement_types))


def _sample_drift(sample_count: int, axis_count: int, rng: Rng) -> np.ndarray:
    """Return smooth noise (samples, axes) of about unit variance, interpolated between knots two seconds apart."""
    knots = rng.normal(size=(sample_count // (2 * RATE_HZ) + 2, axis_count))
    return cv2.resize(knots, (axis_count, sample_count), interpolation=cv2.INTER_CUBIC)


def _simulate_gaze(
    subject: SubjectProfile, targets: list[GazeTarget], times_s: np.ndarray, rect: StimulusRect, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true gaze and the movement types. The eye alternates between saccades and lagging pursuit."""
    gaze_px, movement_types = np.empty((len(times_s), 2)), np.full(len(times_s), FIXATION)
    eye_px, index = np.array(SCREEN_PX) / 2, 0
    end_indices = [*np.searchsorted(times_s, [target.start_s for target in targets[1:]]), len(times_s)]
    for target, end_index in zip(targets, end_indices, strict=True):
        while index < end_index:
            target_px = rect.to_screen_px(target.interpolate_position(times_s[index] + 0.04))
            saccade_px = _simulate_saccade(eye_px, target_px, rng)[: len(times_s) - index]
            saccade = slice(index, index + len(saccade_px))
            gaze_px[saccade], movement_types[saccade] = saccade_px, _SACCADE
            eye_px, index = saccade_px[-1] if len(saccade_px) else eye_px, saccade.stop
            if index < end_index:
                pursuit_px = _simulate_pursuit(eye_px, target, times_s[index:end_index], rect, subject.pursuit_gain)
                gaze_px[index : index + len(pursuit_px)] = pursuit_px
                eye_px, index = pursuit_px[-1], index + len(pursuit_px)
    return gaze_px, movement_types


def _simulate_saccade(start_px: np.ndarray, target_px: np.ndarray, rng: Rng) -> np.ndarray:
    """Return a minimum-jerk path that undershoots slightly. It takes 21 ms plus 2.2 ms per degree (main sequence)."""
    displacement_px = (target_px - start_px) * rng.normal(0.94, 0.035, 2)
    amplitude_deg = np.hypot(*displacement_px) / PX_PER_DEGREE
    if amplitude_deg < _MIN_SACCADE_DEG:
        return np.empty((0, 2))
    sample_count = round((0.021 + 0.0022 * amplitude_deg) * RATE_HZ)
    progress = np.arange(1, sample_count + 1)[:, None] / sample_count
    return start_px + displacement_px * progress**3 * (10 - 15 * progress + 6 * progress**2)


def _simulate_pursuit(
    start_px: np.ndarray, target: GazeTarget, times_s: np.ndarray, rect: StimulusRect, gain: float
) -> np.ndarray:
    """Return the eye's path at `times_s`, truncated where the position error triggers a catch-up saccade."""
    delayed_px = rect.to_screen_px(target.interpolate_position(times_s - _PURSUIT_LAG_S))
    eye_px = start_px + gain * (delayed_px - delayed_px[0])
    error_px = np.hypot(*(rect.to_screen_px(target.interpolate_position(times_s)) - eye_px).T)
    is_lagging = error_px > _CATCH_UP_THRESHOLD_DEG * PX_PER_DEGREE
    return eye_px[: is_lagging.argmax() + round(_CATCH_UP_LATENCY_S * RATE_HZ)] if is_lagging.any() else eye_px
