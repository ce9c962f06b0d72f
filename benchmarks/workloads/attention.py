"""Jobs that score the last frame of windows on the seven saliency metrics, predicted by the first frame's gaze."""

import time
from collections.abc import Callable

import cv2
import numpy as np

import drivegaze
from saliency import FrameTarget, prepare_center_bias, score_with_pysaliency, score_with_vidsyn_eval
from vidsyn_eval.saliency.baselines import build_baselines, compute_flat_indices, read_fixation_samples
from workloads.shapes import StudyShape
from workloads.windows import sample_windows


def _time_scoring(shape: StudyShape, seed: int, score: Callable[[np.ndarray, FrameTarget], list[float]]) -> float:
    """Return the CPU seconds that are spent in `score`."""
    dataset, total_s = drivegaze.open("dataset"), 0.0
    references = build_baselines(dataset.handle, "all", 1)
    center_bias = np.outer(*(cv2.getGaussianKernel(side, side / 4) for side in shape.size))
    for clip_id, window in sample_windows(shape, seed)[:24]:
        fixation_frames, positions, _ = read_fixation_samples(clip := dataset[clip_id])
        if len(fixation_indices := compute_flat_indices(positions[fixation_frames == window[-1]], shape.size)):
            first_map, last_map = clip.maps([window[0], window[-1]])
            image = cv2.addWeighted(first_map, 0.8, np.uint8(255 * center_bias / center_bias.max()), 0.2, 0)
            negative_indices = references.get_negatives(clip_id, shape.size)
            target = FrameTarget(last_map, fixation_indices, negative_indices, *prepare_center_bias(center_bias))
            if not total_s:
                score(image, target)  # pysaliency compiles on its first call
            start_s = time.process_time()
            score(image, target)
            total_s += time.process_time() - start_s
    return total_s


def time_vidsyn_eval(shape: StudyShape, seed: int) -> float:
    return _time_scoring(shape, seed, score_with_vidsyn_eval)


def time_pysaliency(shape: StudyShape, seed: int) -> float:
    return _time_scoring(shape, seed, score_with_pysaliency)
