"""Seconds from starting `vidsyn edit miniature` to its first denoiser call: python benchmarks/startup.py

Each repetition is a new process on a synthetic clip. An untimed first run downloads the text encoder.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The hook is installed once the command has loaded its backbone, so that the script imports nothing early.
COMMAND_SCRIPT = """
import os, sys, time
from vidsyn import model_source
from vidsyn.__main__ import main

def report_and_exit(*_):
    print(time.time(), time.process_time(), flush=True)
    os._exit(0)

def load_with_hook(*arguments, load=model_source.load_merged_backbone):
    backbone = load(*arguments)
    backbone.denoiser.register_forward_pre_hook(report_and_exit)
    return backbone

model_source.load_merged_backbone = load_with_hook
main()
"""


def measure_startup(video: Path, output_directory: Path) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds until the first denoiser call."""
    arguments = [
        "edit",
        "miniature",
        str(video),
        "--out",
        str(output_directory),
        "--prompt",
        "the ego-car hits a truck",
    ]
    start = time.time()
    result = subprocess.run([sys.executable, "-c", COMMAND_SCRIPT, *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    end, cpu_seconds = map(float, result.stdout.split())
    return end - start, cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=3, help="Report the median of this many runs.")
    repetition_count = parser.parse_args().repetitions
    with tempfile.TemporaryDirectory() as name:
        study = Path(name, "study")
        demo = ["demo", str(study), "--clips", "1", "--subjects", "1", "--size", "160x90"]
        subprocess.run([sys.executable, "-m", "drivegaze", *demo], check=True, capture_output=True)
        video = next(study.glob("clips/**/*.mp4"))
        timings = [measure_startup(video, Path(name, f"edits-{index}")) for index in range(repetition_count + 1)]
    wall_seconds, cpu_seconds = map(statistics.median, zip(*timings[1:], strict=True))
    print(f"First denoiser call after {wall_seconds:.1f} s ({cpu_seconds:.1f} s of CPU time)")


if __name__ == "__main__":
    main()
