"""Cohen's kappa between `label_events` and the human coders of Lund2013, for fixation or pursuit against all else.

    uv run experiments/event_labels/run.py DIRECTORY

DIRECTORY contains Lund2013's `.mat` files. The baseline is a velocity threshold (I-VT). The last four columns repeat
the measurement on recordings that are downsampled and have synthetic noise added.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.io import loadmat

from drivegaze.gaze.events import FIXATION, label_events

TUNING_SUBJECTS = ("TH34", "TH50", "UH47")
LUND_FIXATION, LUND_PURSUIT = 1, 4
DEGRADATIONS = {  # the sampling rate in Hz, and the standard deviation of the noise in degrees
    "250 Hz": (250, 0),
    "250 Hz, 0.1° noise": (250, 0.1),
    "250 Hz, 0.2° noise": (250, 0.2),
    "60 Hz, 0.2° noise": (60, 0.2),
}


def compute_kappa(predicted: np.ndarray, expected: np.ndarray) -> float:
    """Return Cohen's kappa of two boolean arrays."""
    random_agreement = predicted.mean() * expected.mean() + (1 - predicted.mean()) * (1 - expected.mean())
    return float(((predicted == expected).mean() - random_agreement) / (1 - random_agreement))


def score_recording(path: Path) -> dict[str, float]:
    """Return the kappa of the baseline, of `label_events`, and of `label_events` under each of `DEGRADATIONS`."""
    recording = loadmat(path, simplify_cells=True)["ETdata"]
    times_us, _, _, x, y, labels = recording["pos"].T
    times_us, width_px = times_us.astype(np.int64), recording["screenRes"][0]
    expected = np.isin(labels, (LUND_FIXATION, LUND_PURSUIT))
    gaze_px = np.where((x == 0) & (y == 0), np.nan, [x, y])
    px_per_degree = width_px / recording["screenDim"][0] * recording["viewDist"] * np.tan(np.radians(1))
    speed_deg_s = np.hypot(*np.gradient(gaze_px, times_us / 1e6, axis=1)) / px_per_degree
    scores = {
        "I-VT, 30°/s": compute_kappa(speed_deg_s < 30, expected),
        "drivegaze": compute_kappa(label_events(times_us, *gaze_px, width_px) == FIXATION, expected),
    }
    for name, (rate_hz, noise_deg) in DEGRADATIONS.items():
        step = max(1, round(1e6 / np.median(np.diff(times_us)) / rate_hz))
        noisy_px = np.random.default_rng(0).normal(gaze_px[:, ::step], noise_deg * px_per_degree)
        scores[name] = compute_kappa(label_events(times_us[::step], *noisy_px, width_px) == FIXATION, expected[::step])
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="Read the Lund2013 recordings from this directory.")
    scores_by_subject = defaultdict(list)
    for path in sorted(parser.parse_args().directory.glob("*.mat")):
        scores = score_recording(path)
        scores_by_subject[path.name[:4]].append(list(scores.values()))
    if not scores_by_subject:
        parser.error("The directory contains no .mat files.")
    print("| recording |", " | ".join(scores), "|")
    # A recording with two coders has two files, whose scores are averaged so that it counts once.
    rows = {subject: np.mean(values, axis=0) for subject, values in scores_by_subject.items()}
    for title, is_tuning in (("tuning set", True), ("held out", False)):
        group = {subject: row for subject, row in rows.items() if (subject in TUNING_SUBJECTS) == is_tuning}
        for name, row in (group | {f"mean, {title}": np.mean(list(group.values()), axis=0)}).items():
            print(f"| {name} |", " | ".join(f"{value:.2f}" for value in row), "|")


if __name__ == "__main__":
    main()
