"""Simulation of one subject's recording session: a calibration followed by a playlist."""

from dataclasses import dataclass

import numpy as np

from drivegaze.synthetic.attention_model import ClipContent, GazeTarget, sample_gaze_targets
from drivegaze.synthetic.display import RATE_HZ, StimulusRect
from drivegaze.synthetic.eye_movements import SubjectProfile, TrackerSamples, simulate_samples
from drivegaze.synthetic.rng import create_rng
from drivegaze.video import Size

_CALIBRATION_POINTS = ((0.5, 0.5), (0.1, 0.1), (0.9, 0.1), (0.9, 0.9), (0.1, 0.9))
_CALIBRATION_POINT_US = 400_000


def format_subject_name(subject_id: int) -> str:
    """Return the participant name in the logs, such as "Synthetic01"."""
    return f"Synthetic{subject_id:02d}"


def format_playlist_name(playlist_id: int) -> str:
    """Return the stimulus name in the logs and in `playlists.csv`, such as "playlist_01"."""
    return f"playlist_{playlist_id:02d}"


@dataclass(frozen=True)
class SimulatedSession:
    """One recording. Times are microseconds from its start, and spans are (start, end)."""

    subject_id: int
    playlist_id: int
    subject: SubjectProfile
    stimulus_rect: StimulusRect
    calibration_span_us: tuple[int, int]
    video_span_us: tuple[int, int]
    end_us: int
    times_us: np.ndarray
    samples: TrackerSamples


def simulate_session(
    seed: int, subject_id: int, playlist_id: int, clips: list[ClipContent], size: Size
) -> SimulatedSession:
    """Simulate a session in which a subject watches `clips` consecutively, in a video of `size` (height, width)."""
    rng, subject = create_rng(seed, "sitting", subject_id, playlist_id), SubjectProfile.from_seed(seed, subject_id)
    # Start times are integer milliseconds, so that exports in either time unit represent them exactly.
    calibration_start_us = 1000 * int(rng.integers(200, 500))
    calibration_end_us = calibration_start_us + len(_CALIBRATION_POINTS) * _CALIBRATION_POINT_US
    video_start_us = calibration_end_us + 1000 * int(rng.integers(300, 700))
    targets = [
        GazeTarget((calibration_start_us + index * _CALIBRATION_POINT_US) / 1e6, np.array([point]), 0)
        for index, point in enumerate([*_CALIBRATION_POINTS, (0.5, 0.5)])
    ]
    time_s = video_start_us / 1e6
    for clip in clips:
        targets += sample_gaze_targets(clip, time_s, subject.reaction_time_s, rng)
        time_s += clip.duration_s
    video_end_us = round(time_s * 1e6)
    end_us, rect = video_end_us + 300_000, StimulusRect.fit_to_screen(size)
    times_us = np.arange(rng.integers(40_000, 80_000), end_us - 1000, 1_000_000 // RATE_HZ)
    times_us += rng.integers(-8, 9, len(times_us))  # clock jitter
    samples = simulate_samples(subject, targets, times_us / 1e6, rect, rng)
    spans_us = (calibration_start_us, calibration_end_us), (video_start_us, video_end_us)
    return SimulatedSession(subject_id, playlist_id, subject, rect, *spans_us, end_us, times_us, samples)
