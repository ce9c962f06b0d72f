"""The components of `record` that need no window. Every tracker is fake, and no test searches for a device."""

import inspect
import math
import queue
import sys
import time
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("pygame")

from drivegaze import InputError
from drivegaze.logs import session_log
from drivegaze.study.recording import playback, record
from drivegaze.study.recording.tobii import TobiiTracker
from drivegaze.study.recording.tracker import DisplayArea, EyeSample, GazeSample, SampleBuffer
from drivegaze.study.recording.validation import evaluate_validation, measure_target
from drivegaze.study.recording.writer import SessionLogWriter
from helpers import fake_tracker
from helpers.studies import encode_indexed_video

FIXTURE_PATH = Path(__file__).parents[1] / "fixtures/format1/P01_a.sitting.tsv"


@pytest.fixture
def tracker_config(monkeypatch):
    """Install the fake tracker as the SDK, and return its configuration for this test."""
    monkeypatch.setitem(sys.modules, "tobii_research", fake_tracker)
    monkeypatch.setattr(fake_tracker, "config", SimpleNamespace(**vars(fake_tracker.config)))
    return fake_tracker.config


@pytest.mark.parametrize(
    ("overrides", "identifier", "message"),
    [
        ({"serial_numbers": []}, None, "No eye tracker was found.*network runtime.*Discontinued models"),
        ({"serial_numbers": ["A", "B"]}, None, "Several.*A at fake://A, .*B at fake://B"),
        ({}, "B", "No tracker has the serial number 'B'"),
        ({}, "fake://B", "could not connect to the tracker at fake://B"),
        ({"rates_hz": [60.0, 120.0]}, None, "does not support 250 Hz. Set --rate to one of these: 60, 120"),
        ({"ignores_rate_changes": True}, None, "remained at 60 Hz"),
    ],
)
def test_unavailable_tracker_or_rate_is_reported(tracker_config, overrides, identifier, message):
    vars(tracker_config).update(overrides)
    with pytest.raises(InputError, match=message):
        TobiiTracker(identifier, 250)


@pytest.mark.parametrize("identifier", ["b", "fake://B"])
def test_tracker_is_selected_by_serial_number_or_address(tracker_config, identifier):
    tracker_config.serial_numbers = ["A", "B"]
    tracker = TobiiTracker(identifier, 120)
    assert (tracker.metadata["serial_number"], tracker.rate_hz) == ("B", 120)


def test_sample_timeout_stops_session():
    buffer = SampleBuffer()
    for now_s in (0, 4, 8):
        buffer.add_sample(GazeSample(now_s, 0, None, None))
        buffer.check_connection(now_s * 10**6)
    with pytest.raises(InputError, match="sends no samples"):
        buffer.check_connection(14 * 10**6)


def test_variable_frame_rate_is_rejected(tmp_path):
    video_path = encode_indexed_video(tmp_path / "variable.mp4", "libx264", [0, 1, 2, 7, 8, 20])
    with pytest.raises(InputError, match="no constant frame rate"):
        record(video_path, "P01", tmp_path / "logs", tracker="mouse")


def test_wrong_argument_type_is_rejected(tmp_path):
    with pytest.raises(TypeError, match="`subject` must be a string, got int 1"):
        record(tmp_path / "plan", 1, tmp_path / "logs", tracker="mouse")


def test_writer_never_overwrites_existing_file(tmp_path):
    (tmp_path / "existing").write_text("previous session")
    with pytest.raises(FileExistsError):
        SessionLogWriter(tmp_path / "existing", session_log.read_session_metadata(FIXTURE_PATH).setup, [])
    assert (tmp_path / "existing").read_text() == "previous session"


def test_validation_measures_accuracy_and_precision_in_degrees():
    area = DisplayArea((-250, 150, 0), (250, 150, 0), (-250, -150, 0))

    def measure_angles(angles_deg):
        xs = [0.5 + 600 * math.tan(math.radians(angle)) / 500 for angle in angles_deg]
        eyes = [EyeSample((x, 0.5), (0, 0, 0), not math.isnan(x), 3, True, (0, 0, 600), True) for x in xs]
        samples = [GazeSample(0, 0, eye, eye._replace(gaze=(0, 0), valid=False)) for eye in eyes]
        return measure_target((0.5, 0.5), samples, area)

    good = measure_angles([0.4, 0.6] * 10 + [math.nan] * 5)
    assert (good.accuracy_deg, good.precision_deg, good.tracked) == pytest.approx((0.5, 0.2, 0.8), abs=0.001)
    assert not evaluate_validation([good] * 4, 1).faults
    angles_by_fault = {"no gaze at 1 of 4": [0, 0] + [math.nan] * 3, "one target": [2.2] * 9, "noise": [-1, 1] * 9}
    for fault, angles in angles_by_fault.items():
        assert fault in evaluate_validation([good] * 3 + [measure_angles(angles)], 1).faults[0]


@given(st.sampled_from([10, 25, 30, 60]), st.integers(1, 30), st.integers(0, 150) | st.integers(300, 2000))
def test_short_stall_drops_frames_and_long_stall_delays_them(fps, stalled_frame, stall_ms):
    """The clock is simulated, and the 60 Hz screen blocks each buffer swap until the next refresh."""
    state = SimpleNamespace(now_us=0.0, swap_count=0, back_buffer=None, displayed_us={}, logged_us={})

    def simulate_sleep(duration_s):
        state.now_us += max(1, duration_s * 1e6)

    def swap_buffers():
        state.now_us += 1000 * stall_ms * (state.swap_count == stalled_frame + 1)
        state.now_us, state.swap_count = (state.now_us * 60 // 1e6 + 1) * 1e6 / 60 + 1, state.swap_count + 1
        state.displayed_us[state.back_buffer] = int(state.now_us)

    screen = SimpleNamespace(refresh_hz=60, is_hidden=False, has_focus=True, swap_buffers=swap_buffers)
    screen.check_size = lambda: None
    screen.fill_background = screen.draw_frame = lambda content: setattr(state, "back_buffer", content)
    tracker = SimpleNamespace(get_time_us=lambda: int(state.now_us), buffer=SampleBuffer())
    devices, frames = SimpleNamespace(screen=screen, tracker=tracker, poll_events=list), queue.Queue()
    for index in range(60):
        frames.put(index)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(playback, "time", SimpleNamespace(sleep=simulate_sleep))
        writer = SimpleNamespace(error_message=None, log_frame=state.logged_us.__setitem__)
        playback.VideoPlayer(devices, writer, frames, 60, Fraction(fps)).play_video()
    logged_us = state.logged_us
    assert logged_us == {index: time_us for index, time_us in state.displayed_us.items() if isinstance(index, int)}
    delays_ms = {index: (time_us - logged_us[0]) / 1000 - index * 1000 / fps for index, time_us in logged_us.items()}
    assert np.abs([delays_ms[index] for index in range(stalled_frame)]).max() < 8.4
    if stall_ms < 200:
        assert abs(delays_ms[59]) < 17 and len(delays_ms) >= 59 - stall_ms * fps / 1000
    else:
        assert len(delays_ms) == 60 and delays_ms[59] == pytest.approx(stall_ms, abs=26)


@pytest.fixture
def sdk():
    return pytest.importorskip("tobii_research", reason="the Tobii Pro SDK supports only Python 3.10")


def test_fake_tracker_matches_real_sdk(sdk):
    def get_public_members(owner):
        return {name: value for name, value in vars(owner).items() if not name.startswith("_") or name == "__init__"}

    for name, value in get_public_members(fake_tracker).items():
        if name.startswith(("EYETRACKER_", "CALIBRATION_", "VALIDITY_")):
            assert getattr(sdk, name) == value
        elif name.startswith(("EyeTracker", "ScreenBased")):
            for member_name, fake_member in get_public_members(value).items():
                real_member = getattr(getattr(sdk, name), member_name)
                assert not callable(fake_member) or inspect.signature(real_member) == inspect.signature(fake_member)
    for name in ("find_all_eyetrackers", "get_system_time_stamp"):
        assert not inspect.signature(getattr(sdk, name)).parameters

    class PopOnReadDict(dict):
        def __getitem__(self, key):
            return self.pop(key)

    gaze, position = PopOnReadDict(fake_tracker.make_gaze_data(5, 0.25, 0.5)), PopOnReadDict(fake_tracker.POSITION_DATA)
    assert sdk.GazeData(gaze).right_eye.pupil.diameter == 3.75 and sdk.UserPositionGuide(position).left_eye.validity
    assert not gaze and not position, "the SDK reads exactly the keys that the fake provides"


def test_real_sdk_clock_counts_microseconds(sdk):
    start_s, start_us = time.perf_counter(), sdk.get_system_time_stamp()
    time.sleep(0.05)
    assert 45_000 < sdk.get_system_time_stamp() - start_us < (time.perf_counter() - start_s) * 1e6 + 1000


def test_adapter_works_with_real_sdk(sdk, monkeypatch):
    """The SDK's Python code runs. Its only call into the native library, and so to devices or networks, is stubbed."""
    names = ("address", "device_name", "serial_number", "model", "firmware_version", "runtime_version")
    capabilities = (sdk.CAPABILITY_CAN_DO_SCREEN_BASED_CALIBRATION,)
    device = {name: name for name in names} | {"device_capabilities": capabilities, "core_eyetracker": 1}
    point = {"position": (0.5, 0.5), "left_sample_position": (0.4, 0.6), "left_validity": 1}
    point |= {"right_sample_position": (0.0, 0.0), "right_validity": -1}
    return_values = {
        "find_all_eyetrackers": [device],
        "get_all_gaze_output_frequencies": [60.0, 250.0],
        "get_gaze_output_frequency": 60.0,
        "get_display_area": {"top_left": (-250, 300, 0), "top_right": (250, 300, 0), "bottom_left": (-250, 20, 0)},
        "screen_based_calibration_get_calibration_points": [point],
    }
    callbacks, statuses, calls = {}, {}, []

    def call_native_stub(name, arguments):
        calls.append(name)
        if name == "set_gaze_output_frequency":
            return_values["get_gaze_output_frequency"] = arguments[1]
        elif name == "subscribe_to":
            callbacks[arguments[0]] = arguments[2]
        elif name == "unsubscribe_from":
            del callbacks[arguments[0]]
        return statuses.get(name, 0), return_values.get(name)

    interop = sys.modules["tobiiresearch.interop.interop"]
    monkeypatch.setattr(interop, "__call_function", call_native_stub)
    monkeypatch.setattr(interop, "tobii_research_interop", None)
    gaze_stream, error_stream, notification_stream, position_stream = 1, 4, 5, 7
    operation_failed_status = 214
    tracker = TobiiTracker(None, 250)
    assert (tracker.rate_hz, tracker.area.size_mm, tracker.metadata["model"]) == (250, (500, 280), "model")
    with tracker.start_streaming():
        callbacks[gaze_stream](fake_tracker.make_gaze_data(5, 0.25, 0.5))
        callbacks[position_stream](fake_tracker.POSITION_DATA)
        error = {"system_time_stamp": 6, "error": "", "source": "", "message": "too hot"}
        assert sdk.StreamErrorData(error).message == "too hot"
        callbacks[error_stream](error)
        [sample] = tracker.buffer.get_samples(0, 9)
        assert sample.right == EyeSample((0.254, 0.5), (-120, 0, 0), True, 3.75, True, (31, 0, 600), True)
        assert len(tracker.buffer.eye_positions) == 2 and "too hot" in tracker.buffer.warnings[0]
        for key in ("faults", "warnings"):
            data = {"notification_type": f"eyetracker_notification_device_{key}", "system_time_stamp": 7, key: "dim"}
            assert getattr(getattr(sdk, f"Device{key.title()}Data")(data), key) == "dim"
            callbacks[notification_stream](data)
            assert tracker.buffer.warnings[-1] == f"the tracker's {key} are now: dim"
        with tracker.start_calibration() as calibration:
            assert calibration.collect_point((0.5, 0.5))
            succeeded, details = calibration.compute_and_apply()
            assert succeeded and details["points"] == [{"target": (0.5, 0.5), "left": [0.4, 0.6], "right": None}]
            failing_calls = ["screen_based_calibration_collect_data", "calibration_compute_and_apply"]
            statuses.update(dict.fromkeys(failing_calls, operation_failed_status))
            assert not calibration.collect_point((0.5, 0.5)) and not calibration.compute_and_apply()[0]
        assert calls[-1] == "calibration_leave_calibration_mode"
        callbacks[notification_stream]({"notification_type": sdk.EYETRACKER_NOTIFICATION_CONNECTION_LOST})
        with pytest.raises(InputError, match="connection to the tracker was lost"):
            tracker.buffer.check_connection(0)
    assert not callbacks and "report_stream_error" not in calls
