"""`drivegaze record` as a subprocess with a real window under Xvfb. The eye tracker and the clips are synthetic."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import drivegaze
from drivegaze.logs import session_log
from drivegaze.logs.recording import Recording
from drivegaze.study.planning import plan_study
from drivegaze.video import write_video
from helpers import fake_tracker
from helpers.studies import make_indexed_frames, write_indexed_video

pytest.importorskip("pygame")
pytestmark = pytest.mark.skipif(not all(map(shutil.which, ["Xvfb", "xdotool"])), reason="needs Xvfb and xdotool")

CLIPS = {"slow": (10, 0, (180, 320)), "pal": (25, 40, (180, 240)), "fast": (60, 100, (180, 320))}
"""The frame rate, the index encoded in the first frame, and the size of each one-second clip."""
TIMEOUT_S = 90


@dataclass
class RecordHarness:
    """Runs `drivegaze record` with the fake tracker on an Xvfb server. Methods refer to the latest process."""

    x_server: subprocess.Popen
    environment: dict
    framebuffer_path: Path
    log_directory: Path
    processes: list = field(default_factory=list)

    def start_session(self, source, *options, subject="P01", **tracker_config):
        config_json = json.dumps({"framebuffer_path": str(self.framebuffer_path)} | tracker_config)
        command = [sys.executable, fake_tracker.__file__, config_json, "record", source, "--subject", subject]
        with (self.log_directory.parent / "output.txt").open("w") as output:
            arguments = [*command, "--out", self.log_directory, *options]
            self.processes.append(subprocess.Popen(arguments, env=self.environment, stdout=output, stderr=output))
        return self.processes[-1]

    def read_output(self):
        return (self.log_directory.parent / "output.txt").read_text(encoding="utf-8")

    def wait_for_exit(self, expected_status=0):
        assert self.processes[-1].wait(TIMEOUT_S) == expected_status, self.read_output()
        assert "Traceback" not in self.read_output()
        return self.read_output()

    def wait_until(self, condition):
        """Poll until `condition()` is true, and assert that the process is still running."""
        deadline = time.monotonic() + TIMEOUT_S
        while not condition() and self.processes[-1].poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.005)
        assert self.processes[-1].poll() is None, self.read_output()

    def wait_for_frame(self, min_index=0):
        pixels = fake_tracker.map_framebuffer(self.framebuffer_path)
        self.wait_until(lambda: self.list_logs() and (fake_tracker.detect_video_frame(pixels) or [-1])[0] >= min_index)

    def run_xdotool(self, *arguments):
        result = subprocess.run(["xdotool", *map(str, arguments)], env=self.environment, capture_output=True, text=True)
        return result.stdout.strip()

    def send_key_until(self, key, condition):
        self.wait_until(lambda: condition() or self.run_xdotool("key", key) or time.sleep(0.1))

    def freeze_display(self, duration_s):
        self.x_server.send_signal(signal.SIGSTOP)
        time.sleep(duration_s)
        self.x_server.send_signal(signal.SIGCONT)

    def list_logs(self):
        return sorted(self.log_directory.glob("*.tsv"))

    def read_recording(self) -> Recording:
        [path] = self.list_logs()
        [recording] = session_log.read_recordings(path)
        return recording

    def read_event_details(self, kind):
        rows = pd.read_csv(self.list_logs()[0], sep="\t")
        return list(map(json.loads, rows.details[rows.kind == kind]))

    def build_dataset(self, **options):
        """Return the dataset that `build_maps` builds from the logs, and the text of its summary."""
        dataset_path = self.log_directory.parent / "dataset"
        summary = drivegaze.build_maps(self.log_directory, dataset_path, maps=False, workers=1, **options)
        return drivegaze.open(dataset_path), str(summary)


@pytest.fixture
def harness(tmp_path):
    """A harness with a private 16:10 display, on which 16:9 videos are letterboxed."""
    options = ["-displayfd", "1", "-screen", "0", "640x400x24", "-fbdir", tmp_path, "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(["Xvfb", *options], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        # Xvfb has no GPU, and OpenGL on the CPU is slow.
        sdl = {"SDL_VIDEODRIVER": "x11", "SDL_RENDER_DRIVER": "software", "SDL_FRAMEBUFFER_ACCELERATION": "0"}
        environment = os.environ | sdl | {"DISPLAY": f":{int(server.stdout.readline())}", "PYTHONUTF8": "1"}
        harness = RecordHarness(server, environment, tmp_path / "Xvfb_screen0", tmp_path / "logs")
        yield harness
        for process in harness.processes:
            process.kill()
            process.wait()
        server.send_signal(signal.SIGCONT)
        server.terminate()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    for name, (fps, first_index, size) in CLIPS.items():
        write_video(
            directory / "clips" / f"{name}.mp4", make_indexed_frames(first_index + fps, size)[first_index:], fps
        )
    write_indexed_video(directory / "long" / "long.mp4", 250, 5, (180, 320))
    write_indexed_video(directory / "short" / "short.mp4", 8, 10, (180, 320))
    for fps in (30, 60):
        plan_study(directory / f"plan{fps}", clips=directory / "clips", size=(360, 640), playlist_fps=fps, workers=1)
    return directory


def compute_aligned_fraction(gaze):
    """Return the fraction of samples that are assigned to the frame that was on screen when they were taken."""
    return (fake_tracker.decode_frame_index(gaze.x, gaze.y) == gaze.frame).mean()


@pytest.mark.parametrize(("playlist_fps", "has_stalls"), [(30, False), (60, True)])
def test_gaze_is_assigned_to_displayed_frames(harness, study, playlist_fps, has_stalls):
    plan_directory = study / f"plan{playlist_fps}"
    harness.start_session(plan_directory, "--unattended")
    if has_stalls:
        harness.wait_for_frame()
        for duration_s in (0.7, 0.1, 0.1):  # the first delays the video, and the others drop frames
            time.sleep(0.2)
            harness.freeze_display(duration_s)
    assert "Recorded P01 on playlist-001" in harness.wait_for_exit()
    assert not [path for path in harness.log_directory.iterdir() if path not in harness.list_logs()]

    dataset, _ = harness.build_dataset(clips=study / "clips", playlists=plan_directory / "playlists.csv")
    for name, (fps, first_index, _) in CLIPS.items():
        gaze = dataset[name].points()
        # A 30 fps playlist shows every second frame of a 60 fps clip, whose gaze is divided between two frames.
        step = max(1, fps // playlist_fps)
        frame_errors = fake_tracker.decode_frame_index(gaze.x, gaze.y) - first_index - gaze.frame // step * step
        is_aligned = frame_errors == 0
        # Between a buffer swap and its timestamp, which load can delay, the screen is ahead of the log, never behind.
        assert is_aligned.mean() > 0.6 and not (frame_errors == -step).any(), name
        assert gaze.frame[is_aligned].nunique() > 0.3 * fps
        assert np.abs(gaze[["x", "y"]][is_aligned] * 16 % 1 - 0.5).median().max() / 16 < 0.005
    recording = harness.read_recording()
    [presentation] = recording.presentations
    assert presentation.end_known
    assert recording.samples["time_us"][-1] >= presentation.end_us, "samples delivered after the end are logged"
    if has_stalls:
        assert np.diff(presentation.frame_timestamps.times_us).max() > 600_000
    assert recording.screen == (400, 640)
    assert (presentation.picture, presentation.media_size) == ((0, 20, 640, 360), (360, 640))
    assert recording.accuracy_deg < 0.15
    [setup], [calibration] = harness.read_event_details("setup"), harness.read_event_details("calibration")
    assert (setup["tracker"]["rate_hz"], setup["screen_mm"]) == (250, [480, 300])
    assert len(calibration["points"]) == 5
    for point in calibration["points"]:  # the position passed to the tracker is that of the displayed target
        assert point["left"] == pytest.approx(point["target"], abs=0.005)

    harness.start_session(plan_directory, "--unattended", "--playlist", "playlist-001")
    assert "--ignore-rest" in harness.wait_for_exit(1)


def test_killed_process_loses_at_most_one_second(harness, study):
    process = harness.start_session(study / "long" / "long.mp4", "--unattended", latency_us=10_000)
    harness.wait_for_frame(1)
    [log_path] = harness.list_logs()
    origin_us = json.loads(log_path.read_text().splitlines()[1].split("\t")[3])["clock_origin_us"]
    for _ in range(20):  # check many moments, since a single kill could happen just after a write
        now_us = fake_tracker.get_system_time_stamp() - origin_us
        written_us = re.findall(r"\nsample\t(-?\d+)\t", log_path.read_text())
        assert now_us - max(map(int, written_us), default=0) < 1_000_000
        time.sleep(0.1)
    kill_time_us = fake_tracker.get_system_time_stamp()
    process.kill()
    process.wait()
    last_sample_us = harness.read_recording().samples["time_us"][-1] + origin_us
    assert abs(kill_time_us - last_sample_us) < 1_000_000
    dataset, summary = harness.build_dataset(clips=study / "long")
    gaze = dataset["long"].points()
    assert "the session log is truncated" in summary
    assert gaze.frame.max() >= 3 and compute_aligned_fraction(gaze) > 0.8


@pytest.mark.parametrize(
    ("stop_session", "tracker_config", "reason"),
    [
        (lambda harness: harness.run_xdotool("key", "Escape"), {}, "Escape was pressed"),
        (lambda harness: harness.processes[-1].send_signal(signal.SIGINT), {}, "the process was interrupted"),
        (None, {"disconnect_at_frame": 3}, "the connection to the tracker was lost"),
        (None, {"max_file_bytes": 20_000}, "cannot write to"),
    ],
    ids=["escape", "ctrl-c", "disconnected", "disk-full"],
)
def test_stopped_session_reports_reason_and_keeps_gaze(harness, study, stop_session, tracker_config, reason):
    harness.start_session(study / "long" / "long.mp4", "--unattended", latency_us=10_000, **tracker_config)
    if stop_session:
        harness.wait_for_frame(2)
        stop_session(harness)
    output = harness.wait_for_exit(1)
    assert reason in output and str(harness.list_logs()[0]) in output
    gaze = harness.build_dataset(clips=study / "long")[0]["long"].points()
    assert gaze.frame.max() >= 1 and compute_aligned_fraction(gaze) > 0.8
    assert not session_log.read_session_metadata(harness.list_logs()[0]).finished


def test_playback_pauses_while_window_is_hidden(harness, study):
    process = harness.start_session(study / "long" / "long.mp4", "--unattended", latency_us=10_000)
    harness.wait_for_frame(1)
    window = harness.run_xdotool("getwindowfocus")
    harness.run_xdotool("windowunmap", window)
    harness.wait_until(lambda: "\npause\t" in harness.list_logs()[0].read_text())
    time.sleep(0.6)
    harness.run_xdotool("windowmap", "--sync", window, "windowfocus", window)
    paused_index = harness.read_recording().presentations[0].frame_timestamps.frames[-1]
    harness.wait_for_frame(paused_index + 2)
    process.terminate()
    harness.wait_for_exit(1)
    recording = harness.read_recording()
    assert recording.presentations[0].frame_timestamps.frames[paused_index + 1] == paused_index + 1
    assert np.diff(recording.samples["time_us"]).max() > 600_000 and "paused" in "".join(recording.notes)


def test_poor_validation_requires_dedicated_key(harness, study):
    harness.start_session(study / "short" / "short.mp4", calibration_errors_mm=[30, 20], latency_us=10_000)
    harness.send_key_until("space", lambda: "Validation" in harness.read_output())
    for _ in range(3):
        harness.run_xdotool("key", "space", "sleep", 0.1)
    assert not harness.list_logs() and harness.read_output().count("Validation") == 1
    harness.run_xdotool("key", "r")
    harness.send_key_until("space", lambda: harness.read_output().count("Validation") == 2)
    harness.send_key_until("a", harness.list_logs)
    assert "  warning: the display may not use vsync" in harness.wait_for_exit()
    rejected, accepted = harness.read_event_details("validation")
    top_point = next(point for point in rejected["points"] if point["target"] == [0.5, 0.15])
    assert top_point["accuracy_deg"] == pytest.approx(math.degrees(math.atan(30 / math.hypot(600, 105))), abs=0.1)
    assert harness.read_recording().accuracy_deg == accepted["accuracy_deg"] == pytest.approx(1.83, abs=0.1)
    assert "a poor validation was accepted" in harness.build_dataset(clips=study / "short")[1]


def test_unattended_session_rejects_poor_validation(harness, study):
    tracker_config = {"calibration_errors_mm": [None, 30, None], "latency_us": 10_000}
    harness.start_session(study / "short" / "short.mp4", "--unattended", **tracker_config)
    assert "Nothing was recorded: 3 calibrations were poor" in harness.wait_for_exit(1)
    assert not harness.list_logs()


def test_mouse_simulation_follows_pointer_and_is_labeled(harness, study):
    options = ["--unattended", "--tracker", "mouse"]
    harness.start_session(study / "short" / "short.mp4", *options, subject="../<script>", serial_numbers=[])
    harness.wait_until(lambda: "Simulation" in harness.read_output())
    harness.run_xdotool("mousemove", 160, 110)
    assert "on short (mouse simulation)" in harness.wait_for_exit()
    assert 200 < int(re.search(r"samples at (\d+) Hz", harness.read_output())[1]) < 300
    dataset, summary = harness.build_dataset(clips=study / "short", keep_names=True)
    gaze = dataset["short"].points()
    assert "MOUSE SIMULATION" in summary and set(gaze.subject) == {"../<script> (rehearsal)"}
    assert (gaze.x.median(), gaze.y.median()) == pytest.approx((0.25, 0.25), abs=0.003)


def test_invalid_display_error_lists_available_displays(harness, study):
    harness.start_session(study / "short" / "short.mp4", "--display", "1")
    assert "--display must be one of 0 (640x400), got 1" in harness.wait_for_exit(1)
