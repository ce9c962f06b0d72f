"""Speed of `GazeClips` compared with a typical loader, and its speed and memory on an index of Drive-Gaze's size.

    uv run --group decord benchmarks/loading.py [--only items index long] [--work DIRECTORY] [--seed 1]
    uv run benchmarks/loading.py --only items --clips 1 --rounds 1 --sources "pack of gaze samples$"    # a short run

The videos are the real sample clips if DRIVEGAZE_SAMPLES is set, and otherwise synthetic. The gaze is synthetic. Both
loaders return float tensors of the same shape, which are compared before a time is reported.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import drivegaze
from drivegaze.builder.index import build_frames_table
from drivegaze.dataset import schema
from drivegaze.dataset.records import ClipRecord, TrialRecord
from drivegaze.dataset.shards import open_shard_writer
from drivegaze.packs import write_pack
from drivegaze.torch import GazeClips
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import iter_frames, read_video_info

WIDTH, HEIGHT, RATE_HZ, FPS, WINDOW_LENGTH, LOAD_SIZE = 1280, 720, 250, 30, 16, (224, 224)
SUBJECT_CODES = [f"S{index + 1:03}" for index in range(10)]
CLIPS_PER_SHARD, WORKER_COUNT = 128, WorkerPool().count


def generate_gaze(frame_count: int, rng: np.random.Generator) -> pa.Table:
    """Return gaze samples of ten subjects, who fixate a new point near the center about three times per second."""
    times_us, subject_count = (
        np.arange(0, frame_count * 1e6 / FPS - 1, 1e6 / RATE_HZ).astype(np.int64),
        len(SUBJECT_CODES),
    )
    is_saccade = rng.random((subject_count, len(times_us))) < 3 / RATE_HZ
    positions = rng.normal(0.5, 0.13, (2, is_saccade.sum() + 1))[:, is_saccade.cumsum()]
    screen_px = np.array([[1920], [1080]])
    x, y = np.rint((positions + rng.normal(0, 0.003, positions.shape)).clip(0, 0.999) * screen_px) / screen_px
    subject_indices, times_us = np.arange(subject_count).repeat(len(times_us)), np.tile(times_us, subject_count)
    columns = {
        "clip_id": pa.repeat("", len(x)),
        "frame": times_us * FPS // 10**6,
        "subject": pa.array(SUBJECT_CODES).take(subject_indices),
        "presentation": subject_indices,
        "time_us": times_us,
        "x": np.float32(x),
        "y": np.float32(y),
        "event": pa.array(["fixation", "saccade"]).take(np.int8(is_saccade.ravel())),
    }
    return pa.table(columns, schema.GAZE).take(columns["frame"].argsort(kind="stable"))


def make_record(clip_id: str, frame_count: int, video: str | None = None) -> ClipRecord:
    """Return the record of a training clip without gaze. `video` is relative to the dataset's video root."""
    texts = {"cause": "a cyclist crosses from the left", "collision": "the ego-car hits a cyclist", "split": "train"}
    return ClipRecord(clip_id, "clips", video, WIDTH, HEIGHT, FPS, num_frames=frame_count, **texts)


def write_dataset(
    path: Path, video_root: Path, records: list[ClipRecord], get_gaze: Callable[[int], pa.Table] | None
) -> None:
    """Write a dataset directly, without logs. `get_gaze` returns a clip's samples, given its frame count."""
    (path / "gaze").mkdir(parents=True)
    records, trials, shards = [replace(record, has_points=bool(get_gaze)) for record in records], [], []
    counts = {record.clip_id: np.zeros((2, record.num_frames), np.int32) for record in records}
    for start in range(0, len(records) if get_gaze else 0, CLIPS_PER_SHARD):
        shards.append(f"gaze/{start:016x}.parquet")
        with open_shard_writer(path / shards[-1]) as writer:
            for row_group, record in enumerate(records[start : start + CLIPS_PER_SHARD]):
                samples, clip_id = get_gaze(record.num_frames), record.clip_id
                samples = samples.set_column(0, schema.GAZE.field(0), pa.repeat(clip_id, len(samples)))
                writer.write_table(samples, row_group_size=len(samples))
                record.gaze_shard, record.gaze_row_group = shards[-1], row_group
                counts[clip_id][0], counts[clip_id][1] = np.bincount(samples["frame"].to_numpy()), len(SUBJECT_CODES)
                trials += [TrialRecord(clip_id, code, code, index) for index, code in enumerate(SUBJECT_CODES)]
    table = pa.Table.from_pylist([record.to_row() for record in records], schema.CLIPS)
    pq.write_table(table, path / schema.CLIPS_FILE, compression="zstd")
    pq.write_table(build_frames_table(table, counts), path / schema.FRAMES_FILE, compression="zstd")
    pq.write_table(pa.Table.from_pylist(list(map(vars, trials)), schema.RECORDINGS), path / schema.RECORDINGS_FILE)
    metadata = schema.DatasetMetadata(roots={"clips": str(video_root)}, shards=shards, revision="0" * 16)
    (path / schema.METADATA_FILE).write_text(metadata.to_json())


def prepare_videos(work_directory: Path, seed: int) -> list[Path]:
    """Return the paths of the real sample clips, or render synthetic clips if there are none."""
    if samples := os.environ.get("DRIVEGAZE_SAMPLES"):
        print("Videos: the real sample clips")
        return sorted(Path(samples, "driving/clips").resolve().glob("*.mp4"))
    from drivegaze.synthetic import write_study

    print("Videos: synthetic")
    write_study(work_directory / "study", clips=6, subjects=1, seed=seed, size=(HEIGHT, WIDTH))
    return sorted((work_directory / "study/clips").glob("*.mp4"))


def prepare_datasets(work_directory: Path, videos: list[Path], seed: int) -> None:
    """Write JPEG frames and PNG maps in Drive-Gaze's layout, and three datasets and two packs of the same gaze."""
    media = work_directory / "media"
    records = [make_record(path.stem, read_video_info(path).num_frames, f"{path.stem}/images") for path in videos]
    for path in videos:
        (images := media / path.stem / "images").mkdir(parents=True)
        for index, frame in enumerate(iter_frames(path, size=(HEIGHT, WIDTH)), 1):
            cv2.imwrite(str(images / f"{index:06}.jpg"), frame[..., ::-1])
        shutil.copy(path, media)

    def get_gaze(frame_count: int) -> pa.Table:
        return generate_gaze(frame_count, np.random.default_rng([seed, frame_count]))

    write_dataset(work_directory / "samples", media, records, get_gaze)
    for clip in drivegaze.open(work_directory / "samples"):
        (maps := media / clip.clip_id / "maps").mkdir()
        for index in range(clip.num_frames):
            cv2.imwrite(str(maps / f"{index:06}.png"), clip.maps([index])[0])
    for record in records:
        record.stored_root, record.stored_maps = "clips", f"{record.clip_id}/maps/000000.png"
    write_dataset(work_directory / "png", media, records, None)
    video_records = [replace(record, video=f"{record.clip_id}.mp4") for record in records]
    write_dataset(work_directory / "videos", media, video_records, None)
    for name in ("samples", "png"):
        start_s = time.perf_counter()
        summary = write_pack(work_directory / name, work_directory / f"{name}-pack", LOAD_SIZE)
        frame_kb, fps = (
            summary.byte_count / summary.frame_count / 1e3,
            summary.frame_count / (time.perf_counter() - start_s),
        )
        print(
            f"{name}-pack: {frame_kb:.1f} kB per frame, {frame_kb * 1.54:.1f} GB for 1.54M frames; {fps:.0f} frames/s"
        )


class BaselineDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Reads JPEG frames and PNG maps with Pillow. With a `video_directory`, decord decodes and resizes the frames."""

    def __init__(self, root: Path, windows: list[tuple[str, int]], video_directory: Path | None) -> None:
        self.root, self.windows, self.video_directory = root, windows, video_directory

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        clip_id, start = self.windows[index]
        frames = range(start, start + WINDOW_LENGTH)
        if self.video_directory:
            import decord

            path = str(self.video_directory / f"{clip_id}.mp4")
            video = decord.VideoReader(path, width=LOAD_SIZE[1], height=LOAD_SIZE[0]).get_batch(frames).asnumpy()
        else:
            video = np.stack([self._read_image(f"{clip_id}/images/{frame + 1:06}.jpg") for frame in frames])
        maps = np.stack([self._read_image(f"{clip_id}/maps/{frame:06}.png") for frame in frames])
        gaze = torch.from_numpy(maps)[:, None].float()
        return {
            "video": torch.from_numpy(video).permute(0, 3, 1, 2).contiguous().float().div_(255),
            "gaze": gaze.div_(gaze.amax((2, 3), keepdim=True).clamp(min=1)),
        }

    def _read_image(self, name: str) -> np.ndarray:
        with Image.open(self.root / name) as image:
            return np.asarray(image.resize(LOAD_SIZE[::-1], Image.Resampling.BILINEAR))


def compute_psnr(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(-10 * (actual - expected).square().mean().log10())


def convert_to_float(item: dict) -> dict:
    """Convert a `uint8=True` item, so that the time includes what a training loop would do on the GPU."""
    if "video" in item and item["video"].dtype == torch.uint8:
        item["video"] = torch.from_numpy(item["video"].numpy() / np.float32(255))
    return item


def read_clocks_s() -> np.ndarray:
    """Return the elapsed time, and the CPU time of this process and its terminated children."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def time_items_ms(items: torch.utils.data.Dataset, order: list[int], worker_count: int) -> np.ndarray:
    """Return the elapsed and CPU milliseconds per item, including the startup of any workers."""
    start_method = "fork" if worker_count else None  # spawned workers would spend a short run importing torch
    loader = torch.utils.data.DataLoader(
        items, 4, sampler=order, num_workers=worker_count, multiprocessing_context=start_method
    )
    start_s = read_clocks_s()
    for item in loader if worker_count else (items[index] for index in order):
        convert_to_float(item)
    return 1000 * (read_clocks_s() - start_s) / len(order)


def check_items(label: str, items: GazeClips, expected_items: dict[int, dict[str, torch.Tensor]]) -> torch.Tensor:
    """Exit unless `items` match the baseline's `expected_items`, by index. Return their stacked videos."""
    pairs = [(convert_to_float(items[index]), expected) for index, expected in expected_items.items()]
    video, baseline_video = (torch.stack([item["video"] for item in group]) for group in zip(*pairs, strict=True))
    map_error = max(float((actual["gaze"] - expected["gaze"]).abs().max()) for actual, expected in pairs)
    # The loaders resize with different filters, and decord assumes BT.601 colors for every video.
    if (psnr_db := compute_psnr(video, baseline_video)) < 33 or map_error > 0.05:
        raise SystemExit(f"{label} differs from the baseline: video PSNR {psnr_db:.1f} dB, map error {map_error:.3f}.")
    return video


def time_loaders(
    baseline: BaselineDataset, loaders: list[tuple[GazeClips, int]], order: list[int], round_count: int
) -> list[list[str]]:
    """Return the table cells of each of `loaders`, which are paired with how often they load each item of `order`."""
    rows: list[list[str]] = [[] for _ in loaders]
    for worker_count, indices in ((0, order[:32]), (WORKER_COUNT, order)):
        # The runs are interleaved, so that other load on the machine affects all loaders.
        rounds = [
            [time_items_ms(items, indices * repeats, worker_count) for items, repeats in [(baseline, 1), *loaders]]
            for _ in range(round_count)
        ]
        baseline_ms, *times_ms = np.median(rounds, axis=0)
        for cells, item_ms in zip(rows, times_ms, strict=True):
            speedup, cpu_speedup = baseline_ms / item_ms
            cells += [f"{baseline_ms[0]:.0f} ms", f"{item_ms[0]:.1f} ms, {speedup:.1f}x", f"{cpu_speedup:.1f}x"]
    return rows


def measure_items(
    work_directory: Path, seed: int, clip_count: int | None, source_pattern: str, round_count: int
) -> None:
    """Compare `GazeClips` on each storage format with the baseline, in this process and through a DataLoader."""
    prepare_datasets(work_directory, prepare_videos(work_directory, seed)[:clip_count], seed)
    dataset, rng = drivegaze.open(work_directory / "samples"), np.random.default_rng(seed)
    windows = [(clip.clip_id, start) for clip in dataset for start in range(clip.num_frames - WINDOW_LENGTH + 1)]
    check_indices, order = rng.permutation(len(windows))[:20].tolist(), rng.permutation(len(windows))[:96].tolist()

    def read_reference(index: int) -> torch.Tensor:
        clip_id, start = windows[index]
        frames = dataset[clip_id].frames(range(start, start + WINDOW_LENGTH), LOAD_SIZE)
        return torch.from_numpy(frames).permute(0, 3, 1, 2) / 255

    # The packs load each item 12 times, so that they run about as long as the baseline.
    image_cases = {
        "frame directories, PNG maps": ("png", 1),
        "frame directories, gaze samples": ("samples", 1),
        "pack of PNG maps": ("png-pack", 12),
        "pack of gaze samples": ("samples-pack", 12),
        "pack of gaze samples, `uint8=True`": ("samples-pack", 12),
    }
    header = "baseline | GazeClips | CPU speedup | baseline, DataLoader | GazeClips, DataLoader | CPU speedup"
    print(f"\n| source | {header} | video PSNR |\n|---|---|---|---|---|---|---|---|")
    media = work_directory / "media"
    # The cases of one baseline share its runs, which take most of the time.
    for video_directory, cases in ((None, image_cases), (media, {"video files, PNG maps": ("videos", 1)})):
        create_items = partial(GazeClips, num_frames=WINDOW_LENGTH, size=LOAD_SIZE, hop=1, fixations=False)
        loaders = {
            label: (create_items(work_directory / name, uint8="uint8" in label), repeats)
            for label, (name, repeats) in cases.items()
            if re.search(source_pattern, label)
        }
        if not loaders:
            continue
        baseline = BaselineDataset(media, windows, video_directory)
        expected_items = {index: baseline[index] for index in check_indices}
        reference = None if video_directory else torch.stack(list(map(read_reference, check_indices)))
        qualities = dict.fromkeys(loaders, "")
        for label, (items, _) in loaders.items():
            video = check_items(label, items, expected_items)
            if reference is not None:
                baseline_db = compute_psnr(torch.stack([item["video"] for item in expected_items.values()]), reference)
                qualities[label] = f"{compute_psnr(video, reference):.1f} dB; baseline {baseline_db:.1f}"
        del expected_items, reference, video
        rows = time_loaders(baseline, list(loaders.values()), order, round_count)
        for (label, quality), cells in zip(qualities.items(), rows, strict=True):
            print(f"| {label} | {' | '.join(cells)} | {quality} |", flush=True)


def measure_workers(dataset_path: Path, start_method: str) -> None:
    """Print the time to open a dataset and the memory of DataLoader workers. A new process ensures cold caches."""
    start_s = time.perf_counter()
    drivegaze.open(dataset_path)
    opened_s = time.perf_counter()
    items = GazeClips(
        dataset_path, WINDOW_LENGTH, LOAD_SIZE, windows="random", flip=0.5, split="train", skip_empty=True
    )
    construction_s = time.perf_counter() - opened_s
    print(
        f"drivegaze.open {opened_s - start_s:.2f} s; GazeClips, which opens it again, {construction_s:.2f} s", end="; "
    )
    sampler = torch.utils.data.RandomSampler(items, num_samples=800)
    loader = torch.utils.data.DataLoader(
        items, 2, sampler=sampler, num_workers=WORKER_COUNT, multiprocessing_context=start_method
    )
    resident_mb = private_mb = 0
    for index, _ in enumerate(loader):
        for worker in psutil.Process().children() if index % 10 == 0 else ():
            memory = worker.memory_full_info()
            resident_mb, private_mb = max(resident_mb, memory.rss / 1e6), max(private_mb, memory.uss / 1e6)
    print(f"{start_method} worker: {private_mb:.0f} MB private, {resident_mb:.0f} MB including shared memory")


def measure_large_index(work_directory: Path, seed: int) -> None:
    """Measure a dataset of 9,727 clips. To save disk space, clips of equal length share their frames and gaze."""
    root, rng, lengths = work_directory / "large", np.random.default_rng(seed), [50, 135, 150, 175, 282]
    image = cv2.resize(rng.integers(0, 256, (45, 80, 3), np.uint8), (WIDTH, HEIGHT))
    for length in lengths:
        (directory := root / f"frames-{length}").mkdir(parents=True)
        for frame in range(length):
            cv2.imwrite(str(directory / f"{frame + 1:06}.jpg"), image)
    records = [
        make_record(f"11/{index:06}", lengths[index % len(lengths)], f"11/{index:06}/images") for index in range(9727)
    ]
    for record in records:
        (link := root / "media" / record.video).parent.mkdir(parents=True)
        link.symlink_to(root / f"frames-{record.num_frames}")
    gaze_by_length = {length: generate_gaze(length, rng) for length in lengths}
    write_dataset(root / "dataset", root / "media", records, gaze_by_length.__getitem__)
    frame_count = sum(record.num_frames for record in records)
    sample_count = sum(len(gaze_by_length[record.num_frames]) for record in records)
    print(f"\nSynthetic index: {len(records):,} clips, {frame_count:,} frames, {sample_count:,} samples", flush=True)
    code = "import psutil, torch; print(f'Importing torch alone: {psutil.Process().memory_info().rss / 1e6:.0f} MB')"
    subprocess.run([sys.executable, "-c", code], check=True)
    for start_method in ("fork", "spawn"):
        subprocess.run([sys.executable, __file__, "--serve", root / "dataset", start_method], check=True)
    shutil.rmtree(root)


def measure_long_clips(work_directory: Path, seed: int) -> None:
    """Measure the CPU time of random windows of ten-minute clips, from datasets and from a pack."""
    rng, frame_count = np.random.default_rng(seed), 10 * 60 * FPS
    gaze = generate_gaze(frame_count, rng)

    def print_item_time(label: str, path: Path) -> None:
        items = GazeClips(path, WINDOW_LENGTH, LOAD_SIZE, video=False)
        print(f"{label}: {time_items_ms(items, rng.permutation(len(items))[:600].tolist(), 0)[1]:.1f} ms")

    print("\nShuffled windows of ten-minute clips of ten subjects, maps and masks only:")
    for clip_count in (5, 20):
        records = [make_record(f"{index:02}", frame_count) for index in range(clip_count)]
        write_dataset(dataset_path := work_directory / f"long-{clip_count}", work_directory, records, lambda _: gaze)
        print_item_time(f"{clip_count} clips", dataset_path)
    write_pack(dataset_path, work_directory / "long-pack", LOAD_SIZE)
    print_item_time("packed", work_directory / "long-pack")


def main() -> None:
    parts = {"items": measure_items, "index": measure_large_index, "long": measure_long_clips}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="Run only these measurements.")
    parser.add_argument("--work", type=Path, help="Write the temporary files, which take 2 GB, to this directory.")
    parser.add_argument("--seed", type=int, default=1, help="Generate the data with this seed (default: 1).")
    parser.add_argument("--clips", type=int, help="Measure `items` on only this many videos (default: all).")
    parser.add_argument("--sources", default="", help="Measure only the rows of `items` that match this regex.")
    parser.add_argument("--rounds", type=int, default=3, help="Report the median of this many runs (default: 3).")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return measure_workers(Path(arguments.serve[0]), arguments.serve[1])
    parts["items"] = partial(
        measure_items, clip_count=arguments.clips, source_pattern=arguments.sources, round_count=arguments.rounds
    )
    # Both loaders use one thread, as in a DataLoader worker. Video decoders choose their thread count themselves.
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory(dir=arguments.work) as work_directory:
        for name in arguments.only:
            parts[name](Path(work_directory).resolve(), arguments.seed)


if __name__ == "__main__":
    main()
