"""Time and memory of building and loading gaze maps, compared with baselines, on synthetic studies.

    uv run benchmarks/gaze_maps.py [--clips 8 120] [--seed 1] [--work DIRECTORY]

drivegaze and the baseline use the same number of cores, and their maps are compared before a time is reported.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import psutil
import torch

import drivegaze
from drivegaze.synthetic import write_study
from drivegaze.torch import GazeClips
from drivegaze.utils.workers import WorkerPool

WIDTH, HEIGHT, SUBJECT_COUNT, WINDOW_LENGTH, LOAD_SIZE = 1280, 720, 10, 16, (224, 224)
WORKER_COUNT = WorkerPool().count
EXECUTABLE = Path(sys.executable).with_name("drivegaze")


def time_call(function: Callable[[], object], repeats: int = 3, setup: Callable[[], object] = lambda: None) -> float:
    """Return the median elapsed time of `function` in seconds. `setup` runs before each repeat and is not timed."""
    times_s = []
    for _ in range(repeats):
        setup()
        start_s = time.perf_counter()
        function()
        times_s.append(time.perf_counter() - start_s)
    return float(np.median(times_s))


def run_command(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def get_build_command(study: Path, logs: Path, dataset_path: Path) -> list[object]:
    tables = ["--playlists", study / "playlists.csv", "--annotations", study / "annotations.csv"]
    return [EXECUTABLE, "build-maps", logs, "--out", dataset_path, "--clips", study / "clips", *tables]


def print_row(name: str, duration: float, baseline: float, unit: str) -> None:
    print(f"| {name} | {duration:.3g} {unit} | {baseline:.3g} {unit} | {baseline / duration:.1f}x |", flush=True)


def check_maps_match(actual: np.ndarray, expected: np.ndarray, tolerance: int) -> None:
    if (difference := np.abs(actual.astype(int) - expected).max()) > tolerance:
        raise SystemExit(f"The maps differ from the baseline's by {difference} gray levels, more than {tolerance}.")


def flush_disk() -> None:
    if hasattr(os, "sync"):
        os.sync()


def move_previous_output(directory: Path) -> None:
    """Rename `directory` and flush. Deleting thousands of files, or pending writes, would slow the next measurement."""
    if directory.exists():
        directory.rename(directory.with_name(f"previous-{time.monotonic_ns()}"))
    flush_disk()


def measure_building(study: Path, dataset_path: Path, baseline_path: Path) -> None:
    """Build the maps of `study` with the baseline script, the Python call and the command."""
    script, logs = Path(__file__).with_name("baseline_gaze_maps.py"), study / "logs"
    run_baseline = partial(run_command, sys.executable, script, study, baseline_path, WIDTH, HEIGHT, WORKER_COUNT)
    tables = {"playlists": study / "playlists.csv", "annotations": study / "annotations.csv"}
    baseline_s, setup = time_call(run_baseline, 1, flush_disk), partial(move_previous_output, dataset_path)
    call_s = time_call(lambda: drivegaze.build_maps(logs, dataset_path, clips=study / "clips", **tables), setup=setup)
    command_s = time_call(lambda: run_command(*get_build_command(study, logs, dataset_path)), setup=setup)
    dataset = drivegaze.open(dataset_path)
    for name in dataset.frames["map"][::7]:
        maps = (cv2.imread(str(root / name), cv2.IMREAD_GRAYSCALE) for root in (dataset_path, baseline_path))
        check_maps_match(*maps, tolerance=1)
    label = f"{len(dataset)} clips, {len(dataset.frames):,} frames"
    print_row(f"`build-maps`, {label}", command_s, baseline_s, "s")
    print_row(f"`build_maps()`, {label}", call_s, baseline_s, "s")


class PngWindowDataset(torch.utils.data.Dataset[np.ndarray]):
    """The baseline loader, which decodes and resizes each PNG file of `windows` (clip id, start frame)."""

    def __init__(self, directory: Path, windows: list[tuple[str, int]]) -> None:
        self.directory, self.windows = directory, windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> np.ndarray:
        clip_id, start = self.windows[index]
        names = (f"clips/{clip_id}/maps/{frame:06d}.png" for frame in range(start, start + WINDOW_LENGTH))
        images = (cv2.imread(str(self.directory / name), cv2.IMREAD_GRAYSCALE) for name in names)
        return np.stack([cv2.resize(image, LOAD_SIZE, interpolation=cv2.INTER_AREA) for image in images])


def measure_loading(dataset_path: Path, baseline_path: Path, seed: int) -> None:
    """Load random windows of maps, first in this process and then through a DataLoader."""
    dataset, rng = drivegaze.open(dataset_path), np.random.default_rng(seed)
    clips = list(dataset)
    sampled_clips = [clips[index] for index in rng.integers(len(clips), size=100)]
    windows = [(clip.clip_id, int(rng.integers(clip.num_frames - WINDOW_LENGTH))) for clip in sampled_clips]
    baseline = PngWindowDataset(baseline_path, windows)

    def render_windows() -> list[np.ndarray]:
        return [dataset[clip_id].maps(range(start, start + WINDOW_LENGTH), LOAD_SIZE) for clip_id, start in windows]

    def time_loader_ms(items: torch.utils.data.Dataset, count: int) -> float:
        order = rng.integers(len(items), size=count).tolist()
        loader = torch.utils.data.DataLoader(
            items, 8, sampler=order, num_workers=WORKER_COUNT, multiprocessing_context="fork"
        )
        return 1000 * time_call(lambda: sum(1 for _ in loader)) / count

    cv2.setNumThreads(1)
    # The baseline's resizing lowers a map's peak, whereas drivegaze normalizes after resizing.
    check_maps_match(np.stack(render_windows()), np.stack(list(baseline)), tolerance=4)
    times_ms = (1000 * time_call(function) / len(windows) for function in (render_windows, lambda: list(baseline)))
    print_row(f"`clip.maps`, a random window of {len(clips)} clips, one core", *times_ms, "ms")
    loader_ms = time_loader_ms(GazeClips(dataset_path, WINDOW_LENGTH, LOAD_SIZE, hop=1, video=False), 1600)
    baseline_ms = time_loader_ms(baseline, 160)
    print_row(f"`GazeClips(video=False)` in a DataLoader, {len(clips)} clips", loader_ms, baseline_ms, "ms")


def measure_peak_mb(command: list[object]) -> float:
    """Run `command`, and return the peak resident memory of its largest process."""
    parent, peak_bytes = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while parent.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = [parent, *parent.children(recursive=True)]
            peak_bytes = max(peak_bytes, *(process.memory_info().rss for process in processes))
        time.sleep(0.02)
    if parent.returncode:
        raise SystemExit(f"`build-maps` failed with exit status {parent.returncode}.")
    return peak_bytes / 1e6


def copy_study_tenfold(study: Path, output_directory: Path) -> Path:
    """Write ten renamed copies of each clip, playlist and log of `study` to `output_directory`, and return it."""

    def rename_ids(text: bytes, copy_index: int) -> bytes:
        return text.replace(b"scene_", b"take%d_" % copy_index).replace(b"playlist_0", b"list%d_0" % copy_index)

    for name in ("clips", "logs"):
        (output_directory / name).mkdir(parents=True)
    for copy_index in range(10):
        for path in study.glob("clips/*"):
            os.link(path, output_directory / "clips" / rename_ids(path.name.encode(), copy_index).decode())
        for path in study.glob("logs/*.tsv"):
            (output_directory / f"logs/{copy_index}-{path.name}").write_bytes(rename_ids(path.read_bytes(), copy_index))
    for name in ("playlists.csv", "annotations.csv"):
        header, rows = (study / name).read_bytes().split(b"\n", 1)
        copies = b"".join(rename_ids(rows, copy_index) for copy_index in range(10))
        (output_directory / name).write_bytes(header + b"\n" + copies)
    return output_directory


def measure_scaling(study: Path, work_directory: Path) -> None:
    """Build `study`, ten times its clips, ten times its subjects, and those subjects in one log per export style."""
    (separate_logs := work_directory / "separate").mkdir()
    (concatenated_logs := work_directory / "concatenated").mkdir()
    for path in sorted(study.glob("logs/*.tsv")):
        log = path.read_bytes()
        for copy_index in range(10):
            renamed_log = log.replace(b"Synthetic", b"Copy%d" % copy_index)
            (separate_logs / f"{copy_index}-{path.name}").write_bytes(renamed_log)
            with (concatenated_logs / ("ms.tsv" if b"[ms]" in log[:100] else "us.tsv")).open("ab") as file:
                file.write(renamed_log)
    tenfold = copy_study_tenfold(study, work_directory / "tenfold")
    builds = [(study, study / "logs"), (tenfold, tenfold / "logs"), (study, separate_logs), (study, concatenated_logs)]
    print("\n| clips | subjects | logs | size | time | peak memory of a process |\n|---|---|---|---|---|---|")
    for index, (source, logs) in enumerate(builds):
        flush_disk()
        paths, dataset_path, start_s = list(logs.iterdir()), work_directory / f"scaled-{index}", time.perf_counter()
        peak_mb = measure_peak_mb(get_build_command(source, logs, dataset_path))
        elapsed_s = time.perf_counter() - start_s
        dataset, size_gb = drivegaze.open(dataset_path), sum(path.stat().st_size for path in paths) / 1e9
        counts = f"{len(dataset):,} | {len(dataset.subjects)} | {len(paths)}"
        print(f"| {counts} | {size_gb:.1f} GB | {elapsed_s:.1f} s | {peak_mb:.0f} MB |", flush=True)


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise every subprocess would recompile its libraries
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clips", type=int, nargs="+", default=[8, 120], help="Run one study of each clip count.")
    parser.add_argument("--seed", type=int, default=1, help="Generate the studies with this seed (default: 1).")
    parser.add_argument("--work", type=Path, help="Write the temporary files, 25 GB by default, to this directory.")
    parser.add_argument("--no-scaling", action="store_true", help="Skip the memory measurement on many logs.")
    arguments = parser.parse_args()
    print(f"{WIDTH}x{HEIGHT}, {SUBJECT_COUNT} subjects, {WORKER_COUNT} cores\n")
    print("| job | drivegaze | baseline | speedup |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.work) as root:
        for clip_count in arguments.clips:
            work_directory = Path(root, str(clip_count))
            study, dataset_path, baseline_path = (work_directory / name for name in ("study", "dataset", "baseline"))
            write_study(study, clips=clip_count, subjects=SUBJECT_COUNT, seed=arguments.seed, size=(HEIGHT, WIDTH))
            measure_building(study, dataset_path, baseline_path)
            measure_loading(dataset_path, baseline_path, arguments.seed)
        if not arguments.no_scaling:
            measure_scaling(study, work_directory)


if __name__ == "__main__":
    main()
