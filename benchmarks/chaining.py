"""The time and peak memory of `vidsyn n2a --insert --seconds`, for a video and for one ten times as long.

    uv run benchmarks/chaining.py [--seconds 1.25]

The source is a synthetic 1280x720 scene, played back and forth. The miniature takes one unguided step, so that reading,
verifying and writing have the largest possible share of the time. The measurement includes starting the command.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from drivegaze.synthetic.render import SceneRenderer
from drivegaze.synthetic.scene import compose_scene
from drivegaze.video import write_video

FPS, LENGTH_FACTOR = 30, 10


def measure_command(source: Path, output_directory: Path, seconds: float) -> tuple[float, float]:
    """Return the elapsed seconds and the peak resident megabytes. The key frame keeps a region in every window."""
    frame_count, table = round(seconds * FPS), output_directory.with_suffix(".csv")
    table.write_text(f"frame,x0,y0,x1,y1\n{frame_count - 1},0.35,0.4,0.65,0.9\n")
    options = f"--insert car --seconds {seconds} --steps 1 --guidance 1".split()
    arguments = ["n2a", "miniature", source, "--trajectory", table, "--out", output_directory, *options]
    start_s, process = time.perf_counter(), subprocess.Popen([sys.executable, "-m", "vidsyn", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The command failed with the wait status {status}.")
    return time.perf_counter() - start_s, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1.25, help="The duration of the shorter video.")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as directory:
        frames, source = list(islice(SceneRenderer(compose_scene(1001, 0), (720, 1280)), 15)), Path(directory, "a.mp4")
        write_video(source, islice(cycle(frames + frames[::-1]), math.ceil(seconds * LENGTH_FACTOR * FPS)), FPS)
        (short_s, short_mb), (long_s, long_mb) = (
            measure_command(source, Path(directory, f"out-{factor}"), seconds * factor) for factor in (1, LENGTH_FACTOR)
        )
    print(f"{seconds:g} s of video: {short_s:.1f} s, {short_mb:,.0f} MB")
    print(f"{seconds * LENGTH_FACTOR:g} s of video: {long_s:.1f} s, {long_mb:,.0f} MB")
    print(f"Ratios: time {long_s / short_s:.1f}x, memory {long_mb / short_mb:.2f}x")


if __name__ == "__main__":
    main()
