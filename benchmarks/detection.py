"""The detection behind Afd, beside transformers' GroundingDINO run frame by frame and query by query.

    uv run benchmarks/detection.py [--random-weights] [--videos 4]

Afd asks for a clause and an entity in each of the 16 frames of a video. The videos are synthetic, at 1280x720. Random
weights have the size of GroundingDINO-tiny; their boxes mean nothing, but both sides must find the same ones.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from drivegaze.synthetic import write_study
from drivegaze.video import read_frames
from random_models import write_random_grounding_dino
from vidsyn_eval import Settings
from vidsyn_eval.models.detectors import DETECTOR_ALIASES, open_pretrained_detector

QUERIES = ("the ego-car hits a crossing pedestrian.", "pedestrian.")
FRAME_COUNT = 16


class UpstreamDetector:
    """The loop of the model's documentation."""

    def __init__(self, name: str, device: torch.device, threshold: float) -> None:
        self._processor, self._threshold = transformers.AutoProcessor.from_pretrained(name), threshold
        self._model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(name).to(device)

    @torch.no_grad()
    def detect_boxes(self, frame: np.ndarray, query: str) -> np.ndarray:
        inputs = self._processor(images=Image.fromarray(frame), text=query, return_tensors="pt").to(self._model.device)
        (result,) = self._processor.post_process_grounded_object_detection(
            self._model(**inputs), inputs.input_ids, threshold=self._threshold
        )
        return result["boxes"].cpu().numpy()


def count_matches(expected: np.ndarray, boxes: np.ndarray) -> int:
    """Count the `expected` boxes that have a counterpart in `boxes` within 1% of the frame."""
    return int((np.abs(expected[:, None] - boxes).max(axis=2) < 0.01).any(axis=1).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--videos", type=int, default=4, help="the first one warms up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        name = DETECTOR_ALIASES["grounding-dino"]
        if options.random_weights:
            name = write_random_grounding_dino(Path(directory, "model"), QUERIES)
        write_study(Path(directory, "study"), clips=options.videos, subjects=1, size=(720, 1280))
        videos = [read_frames(path, range(FRAME_COUNT)) for path in sorted(Path(directory).glob("study/clips/*.mp4"))]
        detector = open_pretrained_detector(Settings(detector=name))
        upstream = UpstreamDetector(name, detector.device, detector.threshold)
        times_s, counts = [], np.zeros(3, int)
        for frames in videos:
            start_s = time.perf_counter()
            expected = [[upstream.detect_boxes(frame, query) for frame in frames] for query in QUERIES]
            middle_s = time.perf_counter()
            results = detector.detect_queries(frames, QUERIES)
            times_s.append((middle_s - start_s, time.perf_counter() - middle_s))
            for expected_frames, result in zip(expected, results, strict=True):
                frame_boxes = np.split(result["boxes"], result["counts"].cumsum()[:-1])
                for expected_boxes, boxes in zip(expected_frames, frame_boxes, strict=True):
                    counts += len(expected_boxes), len(boxes), count_matches(expected_boxes, boxes)
    upstream_s, batched_s = np.mean(times_s[1:], axis=0)
    print(f"Seconds per video on {detector.device}: upstream {upstream_s:.2f}, vidsyn-eval {batched_s:.2f}")
    print("Boxes: upstream {:,}, vidsyn-eval {:,}, matching {:,}".format(*counts))
    print(f"Speedup: {upstream_s / batched_s:.2f}x")


if __name__ == "__main__":
    main()
