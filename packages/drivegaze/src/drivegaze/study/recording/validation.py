"""The accuracy and precision of a calibration in degrees, measured from gaze at validation targets."""

from dataclasses import dataclass

import numpy as np

from drivegaze.study.recording.tracker import DisplayArea, GazeSample, ScreenPoint, compute_mean_gaze

MAX_PRECISION_DEG = 0.5
_MIN_VALID_FRACTION = 0.5


@dataclass(frozen=True)
class TargetMeasurement:
    """The gaze at one validation target. The fields are JSON keys of the session log."""

    target: ScreenPoint
    tracked: float
    """The fraction of valid samples. Below `_MIN_VALID_FRACTION`, the remaining fields are None."""
    gaze: ScreenPoint | None = None
    accuracy_deg: float | None = None
    precision_deg: float | None = None
    distance_mm: float | None = None


@dataclass(frozen=True)
class ValidationResult:
    """The means over all validation targets. The fields are JSON keys of the session log."""

    accuracy_deg: float | None
    precision_deg: float | None
    faults: list[str]
    """The quality criteria that failed. A validation is good if there are none, and poor otherwise."""
    points: list[TargetMeasurement]

    def __str__(self) -> str:
        if self.accuracy_deg is None:
            return "no gaze at any target"
        return f"accuracy {self.accuracy_deg:.2f}°, precision {self.precision_deg:.2f}°"


def measure_target(target: ScreenPoint, samples: list[GazeSample], area: DisplayArea) -> TargetMeasurement:
    """Measure the `samples` that were recorded while the subject fixated `target`.

    Accuracy is the angle between the mean gaze vector and the target. Precision is the RMS angle between consecutive
    samples.
    """
    gaze, origins = compute_mean_gaze(samples)
    is_valid = ~np.isnan(gaze + origins[:, :2]).any(axis=1)
    valid_fraction = round(float(is_valid.sum() / max(1, len(samples))), 3)
    if valid_fraction < _MIN_VALID_FRACTION or not (is_valid[1:] & is_valid[:-1]).any():
        return TargetMeasurement(target, valid_fraction)
    # One mean origin is used, since an intermittently detected eye would shift a per-sample origin by 3 cm.
    origin = origins[is_valid].mean(axis=0)
    gaze_vectors, target_vector = area.to_mm(gaze) - origin, area.to_mm(target) - origin
    x, y = gaze[is_valid].mean(axis=0).round(5).tolist()
    accuracy = _compute_angle_deg(gaze_vectors[is_valid].mean(axis=0), target_vector)
    precision = np.sqrt(np.nanmean(_compute_angle_deg(gaze_vectors[1:], gaze_vectors[:-1]) ** 2))
    values = (round(float(value), 3) for value in (accuracy, precision, np.linalg.norm(target_vector)))
    return TargetMeasurement(target, valid_fraction, (x, y), *values)


def evaluate_validation(points: list[TargetMeasurement], max_error_deg: float) -> ValidationResult:
    """Average the measurements of all targets, and list the quality criteria that they fail."""
    errors = [point.accuracy_deg for point in points if point.accuracy_deg is not None]
    faults = [f"no gaze at {len(points) - len(errors)} of {len(points)} targets"] if len(errors) < len(points) else []
    if not errors:
        return ValidationResult(None, None, faults, points)
    accuracy = float(np.mean(errors))
    precision = float(np.mean([point.precision_deg for point in points if point.precision_deg is not None]))
    if accuracy > max_error_deg:
        faults.append(f"the mean error of {accuracy:.2f} degrees exceeds {max_error_deg:g}")
    elif max(errors) > 2 * max_error_deg:
        faults.append(f"the error of {max(errors):.2f} degrees at one target exceeds {2 * max_error_deg:g}")
    if precision > MAX_PRECISION_DEG:
        faults.append(f"the RMS noise of {precision:.2f} degrees exceeds {MAX_PRECISION_DEG:g}")
    return ValidationResult(round(accuracy, 3), round(precision, 3), faults, points)


def _compute_angle_deg(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(first, second), axis=-1), (first * second).sum(axis=-1)))
