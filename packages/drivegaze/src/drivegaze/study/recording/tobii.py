"""An adapter for Tobii's screen-based eye trackers, through the Tobii Pro SDK."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any

from drivegaze.logs.session_log import EYES
from drivegaze.study.recording.tracker import DisplayArea, EyeSample, GazeSample, SampleBuffer, ScreenPoint
from drivegaze.utils.errors import InputError, format_truncated_list

_EYE_SAMPLE_KEYS = (
    *("gaze_point_on_display_area", "gaze_point_in_user_coordinate_system", "gaze_point_validity"),
    *("pupil_diameter", "pupil_validity"),
    *("gaze_origin_in_user_coordinate_system", "gaze_origin_validity"),
)
_KEYS_BY_EYE = [[f"{eye}_{key}" for key in _EYE_SAMPLE_KEYS] for eye in EYES]


@contextmanager
def _translate_sdk_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the SDK's exceptions have no narrower base class
        raise InputError(f"could not {action}: {error}") from None


class TobiiTracker:
    """Implements `EyeTracker`. `identifier` is an address, a serial number, or None if one tracker is connected."""

    def __init__(self, identifier: str | None, rate_hz: float) -> None:
        self._sdk = _import_sdk()
        self._device = device = _find_device(self._sdk, identifier)
        self.buffer = SampleBuffer()
        self.rate_hz = _set_sampling_rate(device, rate_hz)
        with _translate_sdk_errors("read the tracker's display area (set it in Tobii Pro Eye Tracker Manager)"):
            area = device.get_display_area()
            self.area = DisplayArea(area.top_left, area.top_right, area.bottom_left)
        if not min(self.area.size_mm) > 10:
            raise InputError("The tracker has no display area. Set it in Tobii Pro Eye Tracker Manager.")
        self.metadata = {
            "model": device.model,
            "serial_number": device.serial_number,
            "firmware": device.firmware_version,
            "sdk": self._sdk.__version__,
        }

    def get_time_us(self) -> int:
        return int(self._sdk.get_system_time_stamp())

    @contextmanager
    def start_streaming(self) -> Iterator[None]:
        sdk, buffer = self._sdk, self.buffer

        def stop_with(message: str) -> Callable[[object], None]:
            return lambda _: setattr(buffer, "error_message", message)

        def warn_with(template: str) -> Callable[[dict[str, Any]], None]:
            return lambda data: buffer.warnings.append(template.format_map(data))

        callbacks: dict[str, Callable[[dict[str, Any]], None]] = {
            sdk.EYETRACKER_STREAM_ERRORS: warn_with("the tracker reported an error: {message}"),
            sdk.EYETRACKER_NOTIFICATION_STREAM_BUFFER_OVERFLOW: warn_with("the tracker's buffer overflowed"),
            sdk.EYETRACKER_NOTIFICATION_DEVICE_FAULTS: warn_with("the tracker's faults are now: {faults}"),
            sdk.EYETRACKER_NOTIFICATION_DEVICE_WARNINGS: warn_with("the tracker's warnings are now: {warnings}"),
            sdk.EYETRACKER_NOTIFICATION_CONNECTION_LOST: stop_with("the connection to the tracker was lost"),
            sdk.EYETRACKER_NOTIFICATION_DISPLAY_AREA_CHANGED: stop_with("another program changed the display area"),
            sdk.EYETRACKER_USER_POSITION_GUIDE: self._on_position,
            sdk.EYETRACKER_GAZE_DATA: self._on_gaze,
        }
        with ExitStack() as stack:
            for stream, callback in callbacks.items():
                stack.callback(_run_cleanup, self._device.unsubscribe_from, stream, callback)
                with _translate_sdk_errors(f"subscribe to the tracker's stream {stream}"):
                    self._device.subscribe_to(stream, callback, as_dictionary=True)
            yield

    def _on_gaze(self, data: dict[str, Any]) -> None:
        left, right = (EyeSample._make(data[key] for key in keys) for keys in _KEYS_BY_EYE)
        self.buffer.add_sample(GazeSample(data["system_time_stamp"], data["device_time_stamp"], left, right))

    def _on_position(self, data: dict[str, Any]) -> None:
        valid_eyes = [eye for eye in EYES if data[f"{eye}_user_position_validity"]]
        self.buffer.eye_positions = [data[f"{eye}_user_position"] for eye in valid_eyes]

    @contextmanager
    def start_calibration(self) -> Iterator["_TobiiCalibration"]:
        with _translate_sdk_errors("start the calibration (close other programs that use the tracker)"):
            calibration = self._sdk.ScreenBasedCalibration(self._device)
            calibration.enter_calibration_mode()
        try:
            yield _TobiiCalibration(self._sdk, calibration)
        finally:
            _run_cleanup(calibration.leave_calibration_mode)


class _TobiiCalibration:
    def __init__(self, sdk: Any, calibration: Any) -> None:
        self._sdk, self._calibration = sdk, calibration

    def collect_point(self, target: ScreenPoint) -> bool:
        with _translate_sdk_errors("collect a calibration point"):
            return bool(self._calibration.collect_data(*target) == self._sdk.CALIBRATION_STATUS_SUCCESS)

    def compute_and_apply(self) -> tuple[bool, dict[str, Any]]:
        with _translate_sdk_errors("compute the calibration"):
            result = self._calibration.compute_and_apply()
        points = [
            {"target": point.position_on_display_area}
            | {eye: self._compute_mean_gaze(point.calibration_samples, eye) for eye in EYES}
            for point in result.calibration_points
        ]
        return result.status != self._sdk.CALIBRATION_STATUS_FAILURE, {"status": result.status, "points": points}

    def _compute_mean_gaze(self, samples: Any, side: str) -> list[float] | None:
        eyes = [getattr(sample, f"{side}_eye") for sample in samples]
        positions = [eye.position_on_display_area for eye in eyes if eye.validity == self._sdk.VALIDITY_VALID_AND_USED]
        return [round(sum(axis) / len(positions), 5) for axis in zip(*positions, strict=True)] or None


def _run_cleanup(cleanup: Callable[..., object], *arguments: object) -> None:
    """Call `cleanup` and ignore its errors, which for a disconnected tracker would mask why the session stopped."""
    with suppress(Exception):
        cleanup(*arguments)


def _import_sdk() -> Any:
    try:
        return import_module("tobii_research")
    except ImportError as error:
        raise InputError(
            f"Cannot import the Tobii Pro SDK ({error}). It supports only Python 3.10: install drivegaze there with "
            "the extra `record`, as docs/recording.md shows, or simulate gaze with --tracker mouse."
        ) from None


def _find_device(sdk: Any, identifier: str | None) -> Any:
    if identifier and "://" in identifier:
        with _translate_sdk_errors(f"connect to the tracker at {identifier}"):
            return sdk.EyeTracker(identifier)
    with _translate_sdk_errors("search for eye trackers"):
        devices = sdk.find_all_eyetrackers()
    if not devices:
        raise InputError(
            "No eye tracker was found. Connect it and check that Tobii Pro Eye Tracker Manager lists it, specify its "
            "address with --tracker, or simulate gaze with --tracker mouse. A Tobii Pro Spectrum also needs Tobii's "
            "network runtime, which Eye Tracker Manager 2.7 or later installs. Discontinued models, such as the "
            "TX300 and the X2-60, are not supported by Tobii Pro SDK 2: record with other software, and pass its "
            "export to `drivegaze build-maps`."
        )
    matches = [unit for unit in devices if not identifier or unit.serial_number.casefold() == identifier.casefold()]
    if len(matches) != 1:
        names = format_truncated_list(f"{unit.model} {unit.serial_number} at {unit.address}" for unit in devices)
        problem = "Several eye trackers were found" if matches else f"No tracker has the serial number '{identifier}'"
        raise InputError(f"{problem}. Set --tracker to the serial number or the address of one of these: {names}.")
    return matches[0]


def _set_sampling_rate(device: Any, rate_hz: float) -> float:
    with _translate_sdk_errors(f"set the tracker to {rate_hz:g} Hz"):
        supported_rates, actual_hz = device.get_all_gaze_output_frequencies(), device.get_gaze_output_frequency()
        if rate_hz in supported_rates and actual_hz != rate_hz:
            device.set_gaze_output_frequency(rate_hz)
            actual_hz = device.get_gaze_output_frequency()
    if actual_hz != rate_hz:
        problem = f"remained at {actual_hz:g} Hz when set to" if rate_hz in supported_rates else "does not support"
        rates = ", ".join(f"{rate:g}" for rate in supported_rates)
        raise InputError(f"The {device.model} {problem} {rate_hz:g} Hz. Set --rate to one of these: {rates}.")
    return float(actual_hz)
