"""AOI analysis of a synthetic index of Drive-Gaze's size, against a pandas merge on a tenth of it.

    uv run benchmarks/aoi.py            # a tenth: 13M samples and 0.2M boxes, with pandas
    uv run benchmarks/aoi.py --full     # 128M samples and 2M boxes, without pandas

Each method runs in a new process, from the files to the finished DataFrame. The two tables must be equal.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from drivegaze.aoi import compute_aoi_table
from drivegaze.aoi.table import write_aoi_table
from drivegaze.builder.index import build_frames_table
from drivegaze.dataset import schema
from drivegaze.dataset.box_store import write_boxes
from drivegaze.dataset.shards import count_samples_per_frame, open_shard_writer

FULL_CLIP_COUNT, CLIPS_PER_SHARD = 9727, 128
FRAME_COUNT, FPS, ABNORMAL_FRAME, COLLISION_FRAME = 158, 30, 60, 120
SUBJECTS, RATE_HZ = [f"S{index:03d}" for index in range(1, 11)], 250
TRACK_STARTS, TRACK_LENGTH = (10, 30, 60, 80), 52
ROW_KEYS = ["clip_id", "subject", "object"]


def make_boxes(rng: np.random.Generator) -> pa.Table:
    """Return four moving tracks, of which the third is causal."""
    tracks = []
    for index, start in enumerate(TRACK_STARTS):
        centers = np.linspace(*rng.uniform(0.3, 0.7, (2, 2)), TRACK_LENGTH)
        corners = np.hstack([centers - (radius := rng.uniform(0.05, 0.2, 2)), centers + radius]).astype(np.float32)
        labels = [[value] * TRACK_LENGTH for value in (str(index), "car", index == 2)]
        tracks.append(pa.table([range(start, start + TRACK_LENGTH), *labels, *corners.T], schema=schema.CLIP_BOXES))
    return pa.concat_tables(tracks).sort_by([("frame", "ascending"), ("object", "ascending")])


def make_gaze(rng: np.random.Generator) -> pa.Table:
    """Return a clip's samples without `clip_id`: fixations of 0.3 s on average, on the pixels of a 1920x1080 screen."""
    count = FRAME_COUNT * RATE_HZ // FPS
    times_us = (np.arange(count) * (10**6 // RATE_HZ) + rng.integers(0, 3000, (len(SUBJECTS), 1))).ravel()
    times_us += rng.integers(0, 16, len(times_us))
    subjects, frames = np.arange(len(SUBJECTS)).repeat(count), times_us * FPS // 10**6
    is_saccade_start = rng.random(len(times_us)) < 1 / 80
    is_saccade = np.convolve(is_saccade_start, np.ones(8))[: len(times_us)] > 0
    targets = rng.normal(0.5, 0.15, (is_saccade_start.sum() + 1, 2))[is_saccade_start.cumsum()]
    positions = (targets + rng.normal(0, 0.002, targets.shape)).clip(0, 0.999)
    x, y = (np.rint(positions * (1920, 1080)) / (1920, 1080)).astype(np.float32).T
    events = pa.array(["fixation", "saccade"]).take(is_saccade.astype(np.int8))
    columns = [frames, pa.array(SUBJECTS).take(subjects), subjects, times_us, x, y, events]
    return pa.table(columns, schema=schema.GAZE.remove(0)).take(frames.argsort(kind="stable"))


def write_dataset(directory: Path, clip_count: int) -> None:
    """Write a dataset without videos. Its clips repeat 64 sets of samples, but each has its own boxes."""
    rng, clip_ids = np.random.default_rng(0), [f"{index:06d}" for index in range(clip_count)]
    gaze_tables = [make_gaze(rng) for _ in range(64)]
    frame_counts = [count_samples_per_frame(gaze, FRAME_COUNT) for gaze in gaze_tables]
    (directory / "gaze").mkdir()
    clips, trials, counts, shards = [], [], {}, []
    clip_values = {"width": 1280, "height": 720, "fps": FPS, "num_frames": FRAME_COUNT, "has_points": True}
    clip_values |= {"abnormal_frame": ABNORMAL_FRAME, "collision_frame": COLLISION_FRAME}
    for start in range(0, clip_count, CLIPS_PER_SHARD):
        shards.append(f"gaze/{start:016x}.parquet")
        with open_shard_writer(directory / shards[-1]) as writer:
            for row_group, clip_id in enumerate(clip_ids[start : start + CLIPS_PER_SHARD]):
                gaze, counts[clip_id] = gaze_tables[row_group % 64], frame_counts[row_group % 64]
                writer.write_table(gaze.add_column(0, schema.GAZE.field(0), pa.repeat(clip_id, len(gaze))))
                clips.append({"clip_id": clip_id, "gaze_shard": shards[-1], "gaze_row_group": row_group, **clip_values})
                trials += [
                    {"clip_id": clip_id, "subject": subject, "presentation": index, "rate_hz": RATE_HZ}
                    for index, subject in enumerate(SUBJECTS)
                ]
    pq.write_table(clips_table := pa.Table.from_pylist(clips, schema.CLIPS), directory / schema.CLIPS_FILE)
    pq.write_table(pa.Table.from_pylist(trials, schema.RECORDINGS), directory / schema.RECORDINGS_FILE)
    pq.write_table(build_frames_table(clips_table, counts), directory / schema.FRAMES_FILE)
    write_boxes(directory / schema.BOXES_FILE, ((clip_id, make_boxes(rng)) for clip_id in clip_ids))
    (directory / schema.METADATA_FILE).write_text(schema.DatasetMetadata(shards=shards, revision="0" * 16).to_json())
    box_count = clip_count * len(TRACK_STARTS) * TRACK_LENGTH
    print(f"{clip_count:,} clips, {clip_count * len(gaze):,} samples, {box_count:,} boxes (synthetic)\n", flush=True)


def merge_with_pandas(directory: Path) -> pd.DataFrame:
    """Compute the main columns with vectorized pandas: label fixations, merge on clip and frame, and aggregate."""
    gaze = pd.read_parquet(directory / "gaze", columns=[*ROW_KEYS[:2], "frame", "time_us", "x", "y", "event"])
    boxes = pd.read_parquet(directory / schema.BOXES_FILE)
    clips = pd.read_parquet(directory / schema.CLIPS_FILE, columns=["clip_id", "abnormal_frame", "collision_frame"])
    gaze = gaze.sort_values(["clip_id", "subject", "time_us"])
    is_fixation = gaze["event"] == "fixation"
    is_continued = is_fixation.shift(fill_value=False) & gaze["time_us"].diff().between(0, 75_000)
    gaze["fixation"] = (~is_continued).cumsum()
    pairs = (
        gaze[is_fixation].drop(columns="event").merge(boxes.drop(columns=["kind", "causal"]), on=["clip_id", "frame"])
    )
    hits = pairs[pairs["x"].between(pairs["x0"], pairs["x1"]) & pairs["y"].between(pairs["y0"], pairs["y1"])]
    hits = hits.merge(clips, on="clip_id")
    hits["time_s"] = hits["time_us"].where(hits["frame"] >= hits["abnormal_frame"]) / 1e6
    measures = hits.groupby(ROW_KEYS, as_index=False).agg(
        sample_count=("x", "size"), fixation_count=("fixation", "nunique"), time_s=("time_s", "min")
    )
    trials = pd.read_parquet(directory / schema.RECORDINGS_FILE, columns=["clip_id", "subject", "rate_hz"])
    objects = boxes[["clip_id", "object", "kind", "causal"]].drop_duplicates()
    table = trials.merge(objects).merge(clips).merge(measures, how="left").fillna({"fixation_count": 0})
    return table.assign(
        dwell_time_s=table["sample_count"].fillna(0) / table["rate_hz"],
        time_to_first_fixation_s=table["time_s"] - table["abnormal_frame"] / FPS,
        lead_time_s=table["collision_frame"] / FPS - table["time_s"],
    )


def measure_method(name: str, compute_table: Callable[[Path], pd.DataFrame], directory: Path) -> float:
    """Print the times and this process's peak memory, save the table as `name`, and return the elapsed time."""
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    table = compute_table(directory)
    elapsed_s, cpu_s = time.perf_counter() - start_s, time.process_time() - start_cpu_s
    write_aoi_table(table, directory / f"{name}.parquet")
    peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(f"| {name} | {elapsed_s:.2f} | {cpu_s:.2f} | {int(peak_kb) * 1024 / 1e6:,.0f} |", flush=True)
    return elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true", help="Use Drive-Gaze's full size, which needs 1 GB of disk.")
    is_full = parser.parse_args().full
    methods = {"drivegaze": compute_aoi_table} | ({} if is_full else {"pandas": merge_with_pandas})
    with tempfile.TemporaryDirectory() as directory_name:
        directory, elapsed_s = Path(directory_name), {}
        write_dataset(directory, FULL_CLIP_COUNT if is_full else FULL_CLIP_COUNT // 10)
        print("| method | elapsed s | CPU s | peak MB |\n|---|---|---|---|", flush=True)
        for name, compute_table in methods.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                elapsed_s[name] = executor.submit(measure_method, name, compute_table, directory).result()
        if not is_full:
            columns = ["dwell_time_s", "fixation_count", "time_to_first_fixation_s", "lead_time_s"]
            tables = (pd.read_parquet(directory / f"{name}.parquet").sort_values(ROW_KEYS) for name in methods)
            np.testing.assert_allclose(*(table[columns].to_numpy(float) for table in tables), atol=1e-6)
            print(f"\nThe tables are equal. Speedup: {elapsed_s['pandas'] / elapsed_s['drivegaze']:.1f}x")


if __name__ == "__main__":
    main()
