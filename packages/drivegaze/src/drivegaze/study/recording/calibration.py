"""The screens before the video: head positioning, calibration, validation, and the operator's decision."""

import logging
import random
import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field

import numpy as np

from drivegaze.study.recording.devices import RecordingDevices
from drivegaze.study.recording.screen import AMBER, BLACK, GREEN, WHITE
from drivegaze.study.recording.tracker import Point3D, ScreenPoint, SessionStoppedError, compute_mean_gaze
from drivegaze.study.recording.validation import ValidationResult, evaluate_validation, measure_target
from drivegaze.study.recording.writer import SessionEvent

logger = logging.getLogger(__name__)

CALIBRATION_TARGETS = ((0.5, 0.5), (0.1, 0.1), (0.9, 0.1), (0.1, 0.9), (0.9, 0.9))
VALIDATION_TARGETS = ((0.5, 0.15), (0.2, 0.5), (0.8, 0.5), (0.5, 0.85))
TARGET_ANIMATION_S = 1.0
"""How long a target is shown before gaze is measured, so that the eyes have reached it."""
MEASUREMENT_S = 0.6
UNATTENDED_PROMPT_S = 2.0
_MAX_UNATTENDED_ATTEMPTS = 3
_REDRAW_INTERVAL_S = 0.01
_MIN_EYE_POSITION, _MAX_EYE_POSITION = 0.3, 0.7

DrawCallback = Callable[[float], None]
"""Draws a screen. The argument is the fraction of the screen's duration that has elapsed."""


@dataclass
class Calibrator:
    """Runs the calibration screens, and collects the log `events` of every attempt."""

    devices: RecordingDevices
    title: str
    max_error_deg: float
    unattended: bool
    is_simulation: bool
    events: list[SessionEvent] = field(default_factory=list)

    def run(self) -> ValidationResult:
        """Calibrate and validate until a validation is accepted, and return that one."""
        attempt_count = 0
        while True:
            attempt_count += 1
            self._show_prompt(self._draw_position_guide, ("space",))
            self.devices.screen.check_size()
            if validation := self._run_validation() if self._run_calibration() else None:
                logger.info(f"Validation: {'; '.join([str(validation), *validation.faults])}.")
            if self._is_accepted(validation) and validation:
                return validation
            if self.unattended and attempt_count == _MAX_UNATTENDED_ATTEMPTS:
                raise SessionStoppedError(f"{attempt_count} calibrations were poor; omit --unattended to accept one")

    def _run_calibration(self) -> bool:
        center, *corners = CALIBRATION_TARGETS
        with self.devices.tracker.start_calibration() as calibration:
            for target in (center, *random.sample(corners, len(corners))):
                for _ in range(2):  # retry once, so that a blink does not fail the calibration
                    self._show_target(target)
                    if calibration.collect_point(target):
                        break
            succeeded, details = calibration.compute_and_apply()
        self.events.append(("calibration", self.devices.tracker.get_time_us(), details))
        return succeeded

    def _run_validation(self) -> ValidationResult:
        tracker, measurements = self.devices.tracker, []
        for target in random.sample(VALIDATION_TARGETS, len(VALIDATION_TARGETS)):
            self._show_target(target)
            start_us = tracker.get_time_us()
            self._show_screen(lambda _: None, MEASUREMENT_S)
            end_us = tracker.get_time_us()
            self.devices.wait_for_samples(end_us)
            measurements.append(measure_target(target, tracker.buffer.get_samples(start_us, end_us), tracker.area))
        validation = evaluate_validation(measurements, self.max_error_deg)
        self.events.append(("validation", tracker.get_time_us(), asdict(validation)))
        return validation

    def _is_accepted(self, validation: ValidationResult | None) -> bool:
        """Show `validation`, and return whether it is accepted. A poor one needs a different key, to prevent errors."""
        is_good = validation is not None and not validation.faults
        keys = ("r", "space") if is_good else ("r", "a") if validation else ("r",)
        key = self._show_prompt(lambda _: self._draw_result(validation), keys)
        return (is_good or self.is_simulation) if key is None else key != "r"

    def _show_prompt(self, draw: DrawCallback, keys: Collection[str]) -> str | None:
        if self.unattended:
            return self._show_screen(draw, UNATTENDED_PROMPT_S)
        return self._show_screen(draw, np.inf, keys)

    def _show_screen(self, draw: DrawCallback, duration_s: float, keys: Collection[str] = ()) -> str | None:
        """Redraw until `duration_s` has elapsed or one of `keys` is pressed, and return that key."""
        self.devices.poll_events()  # discards the keys that were pressed before this screen
        start_s = time.monotonic()
        while True:
            progress = min(1, (time.monotonic() - start_s) / duration_s)
            draw(progress)
            self.devices.screen.swap_buffers()
            key = next((key for key in self.devices.poll_events() if key in keys), None)
            if key or progress == 1:
                return key
            time.sleep(_REDRAW_INTERVAL_S)

    def _show_target(self, target: ScreenPoint) -> None:
        screen = self.devices.screen

        def draw_target(progress: float) -> None:
            screen.fill_background()
            screen.draw_circle(target, 0.035 - 0.023 * progress, WHITE)  # shrinking guides the gaze to the center
            screen.draw_circle(target, 0.003, BLACK)

        self._show_screen(draw_target, TARGET_ANIMATION_S)

    def _draw_position_guide(self, _: float) -> None:
        screen, tracker = self.devices.screen, self.devices.tracker
        eyes, now_us = tracker.buffer.eye_positions, tracker.get_time_us()
        hint = _get_position_hint(eyes)
        color = AMBER if hint else GREEN
        screen.fill_background()
        screen.draw_text(self.title, (0.5, 0.08))
        corners = [(0.3, 0.2), (0.7, 0.2), (0.7, 0.65), (0.3, 0.65)]
        for start, end in zip(corners, corners[1:] + corners[:1], strict=True):
            screen.draw_line(start, end, WHITE)
        for x, y, z in np.clip(eyes, 0, 1).tolist():  # mirrored horizontally
            screen.draw_circle((0.7 - 0.4 * x, 0.2 + 0.45 * y), 0.04 - 0.03 * z, color)
        distances_mm = compute_mean_gaze(tracker.buffer.get_samples(now_us - 300_000, now_us))[1][:, 2]
        distance = f"  ({np.nanmedian(distances_mm) / 10:.0f} cm)" if eyes and np.isfinite(distances_mm).any() else ""
        screen.draw_text((hint or "Good position") + distance, (0.5, 0.72), color)
        screen.draw_text(f"Follow the dot with {'the mouse' if self.is_simulation else 'your eyes'} next.", (0.5, 0.82))
        self._draw_key_help("Space: calibrate")

    def _draw_result(self, validation: ValidationResult | None) -> None:
        screen = self.devices.screen
        screen.fill_background()
        if validation is None:
            screen.draw_text("The calibration failed: the tracker collected too little gaze data.", (0.5, 0.45), AMBER)
            self._draw_key_help("R: repeat")
            return
        rating, color = ("Poor", AMBER) if validation.faults else ("Good", GREEN)
        for point in validation.points:
            x, y = point.target
            screen.draw_circle(point.target, 0.012, WHITE, is_hollow=True)
            screen.draw_text(f"{point.accuracy_deg:.2f}°" if point.gaze else "no gaze", (x, y - 0.045), height=0.035)
            if point.gaze:
                screen.draw_line(point.target, point.gaze, color)
                screen.draw_circle(point.gaze, 0.006, color)
        screen.draw_text(f"{rating}: {validation}", (0.5, 0.32), color, height=0.06)
        screen.draw_text("\n".join(validation.faults), (0.5, 0.66), color)
        self._draw_key_help("R: repeat      A: accept it anyway" if validation.faults else "Space: play      R: repeat")

    def _draw_key_help(self, key_help: str) -> None:
        text = "Esc: stop" if self.unattended else f"{key_help}      Esc: stop"
        self.devices.screen.draw_text(text, (0.5, 0.94), height=0.04)


def _get_position_hint(eye_positions: list[Point3D]) -> str | None:
    if not eye_positions:
        return "No eyes detected"
    directions = (("left", "right"), ("down", "up"), ("back", "closer"))
    for coordinate, (if_low, if_high) in zip(np.mean(eye_positions, axis=0), directions, strict=True):
        if not _MIN_EYE_POSITION <= coordinate <= _MAX_EYE_POSITION:
            return f"Move {if_low if coordinate < _MIN_EYE_POSITION else if_high}"
    return "Only one eye detected" if len(eye_positions) == 1 else None
