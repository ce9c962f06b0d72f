"""A fake `tobii_research` module, whose gaze is computed from the pixels on an Xvfb screen.

During calibration the gaze is on the white target. On a video frame from `helpers.studies`, whose stripes encode its
index, the gaze is on the cell with that index in a 16x16 grid. The gaze thus identifies the displayed frame
independently of `record`.

`python fake_tracker.py CONFIG_JSON ARGUMENTS...` runs `drivegaze ARGUMENTS...` with this module as the SDK.
"""

import json
import math
import struct
import sys
import threading
import time
from collections import deque
from types import SimpleNamespace

import numpy as np

__version__ = "fake"
CALIBRATION_STATUS_FAILURE = "calibration_status_failure"
CALIBRATION_STATUS_SUCCESS = "calibration_status_success"
VALIDITY_VALID_AND_USED = "validity_valid_and_used"
EYETRACKER_GAZE_DATA = "eyetracker_gaze_data"
EYETRACKER_USER_POSITION_GUIDE = "eyetracker_user_position_guide"
EYETRACKER_STREAM_ERRORS = "eyetracker_stream_errors"
EYETRACKER_NOTIFICATION_CONNECTION_LOST = "eyetracker_notification_connection_lost"
EYETRACKER_NOTIFICATION_DEVICE_FAULTS = "eyetracker_notification_device_faults"
EYETRACKER_NOTIFICATION_DEVICE_WARNINGS = "eyetracker_notification_device_warnings"
EYETRACKER_NOTIFICATION_DISPLAY_AREA_CHANGED = "eyetracker_notification_display_area_changed"
EYETRACKER_NOTIFICATION_STREAM_BUFFER_OVERFLOW = "eyetracker_notification_stream_buffer_overflow"

config = SimpleNamespace(
    framebuffer_path=None,
    serial_numbers=["TPFC2-01"],
    rates_hz=[60.0, 120.0, 250.0],
    ignores_rate_changes=False,
    calibration_errors_mm=[0],  # the rightward gaze offset after each calibration; None makes that calibration fail
    disconnect_at_frame=None,
    latency_us=150_000,  # from taking a sample to delivering it
    max_file_bytes=None,
    shorten_delays=True,
)
CLOCK_OFFSET_US = 7_000_000_000_000
WIDTH_MM, HEIGHT_MM, DISTANCE_MM = 480.0, 300.0, 600.0
POSITION_DATA = {
    "left_user_position": (0.58, 0.5, 0.5),
    "left_user_position_validity": 1,
    "right_user_position": (0.42, 0.5, 0.5),
    "right_user_position_validity": 1,
}


class EyeTrackerConnectionFailedError(Exception):
    pass


class EyeTrackerInvalidOperationError(Exception):
    pass


def get_system_time_stamp():
    return time.monotonic_ns() // 1000 + CLOCK_OFFSET_US


def find_all_eyetrackers():
    return tuple(EyeTracker(f"fake://{serial_number}") for serial_number in config.serial_numbers)


def map_framebuffer(path):
    """Return a live (height, width, 4) BGRX view of the screen that Xvfb stores in the file `path`."""
    header = struct.unpack(">25I", np.fromfile(path, np.uint8, 100).tobytes())
    return np.asarray(np.memmap(path, np.uint8, "r", header[0] + 12 * header[19], (header[5], header[4], 4)))


def detect_video_frame(pixels):
    """Return the index and the (left, top, width, height) of the displayed video frame, or None if there is none."""
    height, width, _ = pixels.shape
    row, column = pixels[height // 2, :, 1].copy(), pixels[:, width // 2 + 4, 1].copy()
    xs, ys = np.flatnonzero(row > 10), np.flatnonzero(column > 10)
    if 80 < column[0] < 100 or len(xs) < width / 4 or len(ys) < height / 4:  # a gray calibration screen, or black
        return None
    stripes = row[xs[0] + ((np.arange(8) + 0.5) * (xs[-1] + 1 - xs[0]) / 8).astype(int)]
    return int(((stripes > 120) << np.arange(8)).sum()), (xs[0], ys[0], xs[-1] + 1 - xs[0], ys[-1] + 1 - ys[0])


def decode_frame_index(x, y):
    """Return the frame index that the gaze encodes. `x` and `y` are fractions of the frame."""
    return (np.asarray(y) * 16).astype(int) * 16 + (np.asarray(x) * 16).astype(int)


def make_gaze_data(time_us, x, y):
    """Return the SDK's dictionary for gaze at (`x`, `y`), in fractions of the screen. NaN makes it invalid."""
    validity, zero_or_nan = int(not math.isnan(x)), 0 * x
    data = {"device_time_stamp": time_us - CLOCK_OFFSET_US // 2, "system_time_stamp": time_us}
    for eye, sign in (("left", -1), ("right", 1)):
        data |= {
            f"{eye}_gaze_point_on_display_area": (x + sign * 0.004, y),
            f"{eye}_gaze_point_in_user_coordinate_system": ((x - 0.5) * WIDTH_MM, (0.5 - y) * HEIGHT_MM, zero_or_nan),
            f"{eye}_gaze_point_validity": validity,
            f"{eye}_pupil_diameter": 3.5 + sign * 0.25 + zero_or_nan,
            f"{eye}_pupil_validity": validity,
            f"{eye}_gaze_origin_in_user_coordinate_system": (sign * 31.0, 0.0, DISTANCE_MM),
            f"{eye}_gaze_origin_validity": 1,
        }
    return data


class EyeTracker:
    model, firmware_version = "Fake tracker", "1"

    def __init__(self, address):
        self.address, self.serial_number = address, address.partition("://")[2]
        if self.serial_number not in config.serial_numbers:
            raise EyeTrackerConnectionFailedError("The connection to the eye tracker failed.")
        self._rate_hz, self._error_mm = config.rates_hz[0], 0
        self._pending_errors_mm = deque(config.calibration_errors_mm)
        self._callbacks, self._lock, self._is_disconnected, self._is_calibrating = {}, threading.RLock(), False, False

    def get_all_gaze_output_frequencies(self):
        return tuple(config.rates_hz)

    def get_gaze_output_frequency(self):
        return self._rate_hz

    def set_gaze_output_frequency(self, gaze_output_frequency):
        if not config.ignores_rate_changes:
            self._rate_hz = float(gaze_output_frequency)

    def get_display_area(self):
        x, y = WIDTH_MM / 2, HEIGHT_MM / 2
        return SimpleNamespace(top_left=(-x, y, 0.0), top_right=(x, y, 0.0), bottom_left=(-x, -y, 0.0))

    def subscribe_to(self, subscription_type, callback, as_dictionary=False):
        assert as_dictionary and subscription_type not in self._callbacks
        self._callbacks[subscription_type] = callback
        if subscription_type == EYETRACKER_GAZE_DATA:
            threading.Thread(target=self._generate_samples, daemon=True).start()

    def unsubscribe_from(self, subscription_type, callback=None):
        with self._lock:
            del self._callbacks[subscription_type]
        if self._is_disconnected:
            raise EyeTrackerConnectionFailedError("The connection to the eye tracker failed.")

    def _send_data(self, stream, data):
        with self._lock:
            self._callbacks.get(stream, lambda _: None)(data)

    def _generate_samples(self):
        pixels, pending_samples, period_us = map_framebuffer(config.framebuffer_path), deque(), 1e6 / self._rate_hz
        while EYETRACKER_GAZE_DATA in self._callbacks:
            time.sleep((period_us - get_system_time_stamp() % period_us) / 1e6)
            start_us, frame, end_us = get_system_time_stamp(), detect_video_frame(pixels), get_system_time_stamp()
            if frame and config.disconnect_at_frame is not None and frame[0] >= config.disconnect_at_frame:
                self._is_disconnected = True
                self._send_data(EYETRACKER_NOTIFICATION_CONNECTION_LOST, {"system_time_stamp": end_us})
                return
            # The timestamp precedes the screen read, so the gaze is never on a frame that had already been replaced.
            if end_us - start_us < 2000:  # otherwise this thread was preempted, and the time of the read is unknown
                pending_samples.append(make_gaze_data(start_us, *self._compute_gaze(pixels, frame)))
            while pending_samples and pending_samples[0]["system_time_stamp"] <= end_us - config.latency_us:
                self._send_data(EYETRACKER_GAZE_DATA, pending_samples.popleft())
                self._send_data(EYETRACKER_USER_POSITION_GUIDE, POSITION_DATA)

    def _compute_gaze(self, pixels, frame):
        if frame:
            index, (left, top, width, height) = frame
            x, y = left + (index % 16 + 0.5) / 16 * width, top + (index // 16 + 0.5) / 16 * height
        else:
            step = pixels.shape[0] // 200
            ys, xs = np.nonzero(pixels[::step, ::step, 1] > 240)
            x, y = (step * indices.mean() + 0.5 if len(indices) else math.nan for indices in (xs, ys))
        return float(x / pixels.shape[1] + self._error_mm / WIDTH_MM), float(y / pixels.shape[0])


class ScreenBasedCalibration:
    def __init__(self, eyetracker):
        self._tracker, self._points = eyetracker, []

    def enter_calibration_mode(self):
        if self._tracker._is_calibrating:
            raise EyeTrackerInvalidOperationError("The calibration has already been started.")
        self._tracker._is_calibrating = True

    def leave_calibration_mode(self):
        self._tracker._is_calibrating = False

    def collect_data(self, x, y):
        assert self._tracker._is_calibrating
        gaze = self._tracker._compute_gaze(map_framebuffer(config.framebuffer_path), None)
        eye = SimpleNamespace(position_on_display_area=gaze, validity=VALIDITY_VALID_AND_USED)
        samples = (SimpleNamespace(left_eye=eye, right_eye=eye),)
        self._points.append(SimpleNamespace(position_on_display_area=(x, y), calibration_samples=samples))
        return CALIBRATION_STATUS_SUCCESS

    def compute_and_apply(self):
        errors_mm = self._tracker._pending_errors_mm
        error_mm = errors_mm.popleft() if len(errors_mm) > 1 else errors_mm[0]
        if error_mm is None:
            return SimpleNamespace(status=CALIBRATION_STATUS_FAILURE, calibration_points=())
        self._tracker._error_mm = error_mm
        return SimpleNamespace(status=CALIBRATION_STATUS_SUCCESS, calibration_points=tuple(self._points))


if __name__ == "__main__":
    import resource

    vars(config).update(json.loads(sys.argv.pop(1)))
    sys.modules["tobii_research"] = sys.modules["__main__"]
    from drivegaze.__main__ import main
    from drivegaze.study.recording import calibration, playback

    if config.shorten_delays:  # simulated gaze needs no time to reach a target or to read a prompt
        calibration.TARGET_ANIMATION_S = calibration.UNATTENDED_PROMPT_S = 0.01
        calibration.MEASUREMENT_S = playback.INITIAL_BLANK_S = 0.1
    if config.max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (config.max_file_bytes, config.max_file_bytes))
    main()
