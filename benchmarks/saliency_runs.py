"""Measure the file size and the CPU time of saving and comparing saliency runs of Drive-Gaze's size.

    uv run benchmarks/saliency_runs.py [CLIPS]

The per-frame scores are random numbers, which compress worse than real ones. Like a dataset of maps, they have KLD, CC
and SIM for the model and the center bias. CLIPS defaults to 9,727, with 154 frames each.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from vidsyn_eval import SaliencyScores, compare
from vidsyn_eval.saliency.frame_scores import FrameScores
from vidsyn_eval.saliency.summary import compute_scores

FRAMES_PER_CLIP, ACCIDENT_TYPE_COUNT = 154, 58
KEYS = [metric + suffix for suffix in ("", "_centre") for metric in ("kld", "cc", "sim")]


def generate_run(clip_count: int, seed: int) -> SaliencyScores:
    rng, indices = np.random.default_rng(seed), np.arange(clip_count)
    clips = {"clip_id": [f"{index:06d}" for index in indices], "accident_type": indices % ACCIDENT_TYPE_COUNT}
    frames = np.tile(np.arange(FRAMES_PER_CLIP, dtype=np.int32), clip_count)
    values = {key: rng.random(len(frames), np.float32) for key in KEYS}
    times_s = ((100 - frames) / 30).astype(np.float32)
    frame_scores = FrameScores(pa.table(clips), indices.repeat(FRAMES_PER_CLIP), frames, times_s, values)
    protocols = {key: {"split": "all", "size": "1280x720"} for key in KEYS}
    return SaliencyScores(f"model{seed}", compute_scores(frame_scores, protocols, ()), frame_scores)


def main(clip_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"model{seed}.parquet") for seed in range(2)]
        for seed, path in enumerate(paths):
            run, start_s = generate_run(clip_count, seed), time.process_time()
            run.save(path)
            duration_s, size_mb = time.process_time() - start_s, path.stat().st_size / 1e6
            print(f"save {len(run.frame_scores.frames):,} frames: {duration_s:.1f} s, {size_mb:.1f} MB")
        for fields in (), ("accident_type", "time_to_collision"):
            start_s = time.process_time()
            compare(paths, by=fields).latex()
            print(f"compare with {len(fields)} breakdowns: {time.process_time() - start_s:.1f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 9727)
