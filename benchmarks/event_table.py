"""CPU time and peak memory of `drivegaze events`, and the speed of its function beside a pandas groupby.

    uv run benchmarks/event_table.py [--clips 9727]

The gaze is synthetic: each clip has 10 subjects with 1,316 samples at 250 Hz, so that 9,727 clips have Drive-Gaze's
128 million samples. All shards are links to one file. The command also measures degrees and writes Parquet. The two
functions only return a DataFrame in pixels, for the first three shards; the baseline reads one shard at a time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from drivegaze import compute_event_table
from drivegaze.dataset import schema
from drivegaze.dataset.shards import open_shard_writer

CLIPS_PER_SHARD, SUBJECT_COUNT, TRIAL_SAMPLE_COUNT, PERIOD_US, FPS = 128, 10, 1316, 4000, 30
WIDTH, HEIGHT, BASELINE_SHARD_COUNT = 1280, 720, 3
_COMMAND = """
from drivegaze.__main__ import main
try:
    main()
finally:  # ru_maxrss would include the parent's memory at the fork
    print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def generate_clip_gaze(clip_id: str, rng: np.random.Generator) -> pa.Table:
    """Return one clip's samples, with fixations of 0.1 to 0.5 s between saccades of 32 ms."""
    shape = (SUBJECT_COUNT, TRIAL_SAMPLE_COUNT)
    lengths = np.column_stack([rng.integers(25, 125, 1000), np.full(1000, 8)]).ravel()
    is_saccade = np.resize([False, True], len(lengths)).repeat(lengths)[: np.prod(shape)].reshape(shape)
    walks = (rng.normal(0, 0.03, (2, *shape)) * is_saccade).cumsum(axis=2)
    x, y = 0.5 + 0.4 * np.sin(walks) + rng.normal(0, 0.001, walks.shape)
    presentations, sample_indices = np.indices(shape).reshape(2, -1)
    gaze = {
        "clip_id": pa.repeat(clip_id, x.size),
        "frame": sample_indices * PERIOD_US * FPS // 10**6,
        "subject": pa.array([f"S{index:03}" for index in range(SUBJECT_COUNT)]).take(presentations),
        "presentation": presentations,
        "time_us": sample_indices * PERIOD_US,
        "x": x.ravel().astype(np.float32),
        "y": y.ravel().astype(np.float32),
        "event": pa.array(["fixation", "saccade"]).take(is_saccade.ravel().astype(int)),
    }
    return pa.table(gaze, schema=schema.GAZE).sort_by("frame")


def write_dataset(directory: Path, clip_count: int) -> list[Path]:
    """Write the files that `drivegaze events` reads, and return the paths of the shards."""
    shards, rng = [f"gaze/{start}.parquet" for start in range(0, clip_count, CLIPS_PER_SHARD)], np.random.default_rng(0)
    (directory / "gaze").mkdir()
    with open_shard_writer(directory / shards[0]) as writer:
        for index in range(CLIPS_PER_SHARD):
            writer.write_table(generate_clip_gaze(f"{index:06}", rng))
    for shard in shards[1:]:
        os.link(directory / shards[0], directory / shard)
    constants = {"width": WIDTH, "height": HEIGHT, "fps": FPS, "num_frames": 158, "has_points": True}
    clips, trials = [], []
    for index in range(clip_count):
        shard_index, row_group = divmod(index, CLIPS_PER_SHARD)
        location = {"gaze_shard": shards[shard_index], "gaze_row_group": row_group}
        split = "test" if shard_index < BASELINE_SHARD_COUNT else "train"
        clips.append({"clip_id": f"{index:06}", "split": split, **location})
        trials += [{"subject": f"S{subject:03}", "presentation": subject} for subject in range(SUBJECT_COUNT)]
    for name, rows, values in (
        (schema.CLIPS_FILE, clips, constants),
        (schema.RECORDINGS_FILE, trials, {"rate_hz": 1e6 / PERIOD_US}),
    ):
        pq.write_table(pa.Table.from_pylist([row | values for row in rows], schema.TABLES[name]), directory / name)
    (directory / schema.METADATA_FILE).write_text(schema.DatasetMetadata(shards=shards).to_json())
    return [directory / shard for shard in shards]


def group_events_with_pandas(shard_path: Path) -> pd.DataFrame:
    """Return the duration, position, amplitude and peak velocity of a shard's events, in pixels only."""
    gaze = pq.read_table(shard_path, read_dictionary=["clip_id", "subject", "event"]).to_pandas()
    gaze = gaze.sort_values(["clip_id", "presentation", "time_us"])
    is_trial_start = ~gaze.time_us.diff().between(0, 75_000)
    steps = gaze[["x", "y", "time_us"]].diff().mask(is_trial_start, 0)
    spans = steps + steps.shift(-1, fill_value=0)
    gaze["speed"] = np.hypot(spans.x * WIDTH, spans.y * HEIGHT) / spans.time_us * 1e6
    groups = gaze.groupby((is_trial_start | (gaze.event != gaze.event.shift())).cumsum().to_numpy())
    extents = groups[["x", "y", "time_us"]].max() - groups[["x", "y", "time_us"]].min()
    return (
        groups[["clip_id", "subject", "event", "time_us"]]
        .first()
        .join(groups[["x", "y"]].mean())
        .assign(
            duration_us=extents.time_us + PERIOD_US,
            amplitude_px=np.hypot(extents.x * WIDTH, extents.y * HEIGHT),
            peak_velocity_px_s=groups.speed.max(),
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clips", type=int, default=9727, help="Generate this many clips, at least 384.")
    clip_count, clip_sample_count = parser.parse_args().clips, SUBJECT_COUNT * TRIAL_SAMPLE_COUNT
    with tempfile.TemporaryDirectory() as directory:
        shard_paths, output_path = write_dataset(Path(directory), clip_count), Path(directory, "events.parquet")
        start_s = time.process_time()
        expected = pd.concat(map(group_events_with_pandas, shard_paths[:BASELINE_SHARD_COUNT]))
        baseline_time_s, start_s = time.process_time() - start_s, time.process_time()
        actual = compute_event_table(directory, split="test")
        function_time_s = time.process_time() - start_s
        for name in ("duration_us", "x", "amplitude_px", "peak_velocity_px_s"):
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3)

        arguments = ["events", directory, "--out", str(output_path), "--geometry", "53x30cm@65cm"]
        output = subprocess.check_output([sys.executable, "-c", _COMMAND, *arguments], text=True)
        cpu_time_s, peak_mb = os.times().children_user + os.times().children_system, int(output.split()[-1]) / 1024
        event_count = pq.read_metadata(output_path).num_rows
    sample_count = clip_count * clip_sample_count
    print(f"{sample_count:,} samples, {event_count:,} events")
    print(f"drivegaze events: {sample_count / cpu_time_s / 1e6:.1f}M samples/s, {cpu_time_s:.1f} s, {peak_mb:.0f} MB")
    for name, time_s in (("compute_event_table", function_time_s), ("pandas groupby", baseline_time_s)):
        print(f"{name}: {BASELINE_SHARD_COUNT * CLIPS_PER_SHARD * clip_sample_count / time_s / 1e6:.1f}M samples/s")


if __name__ == "__main__":
    main()
