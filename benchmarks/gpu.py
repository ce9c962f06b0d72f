"""Run every GPU benchmark in turn, with random weights at the published sizes.

    uv run benchmarks/gpu.py [--paper-configs DIRECTORY] [--wan-configs DIRECTORY] [--set KEY=VALUE]

Only configuration files are read: from the hub, or from local diffusers directories. It needs an 80 GB GPU.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from vidsyn.settings import load_preset

OPTIMIZATIONS = ("train.cuda_graph=true", "sampling.cuda_graph=true")
UNET_OPTIMIZATIONS = ("train.compile=kernels", "sampling.compile=kernels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paper-configs", default=load_preset("paper").model.pretrained)
    parser.add_argument("--wan-configs", default=load_preset("wan").model.pretrained)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="overrides a setting")
    options = parser.parse_args()

    def format_overrides(configs: str, *assignments: str) -> list[str]:
        return [f"--set={text}" for text in (f"model.pretrained={configs}", *OPTIMIZATIONS, *assignments, *options.set)]

    paper = format_overrides(options.paper_configs, *UNET_OPTIMIZATIONS)
    wan = format_overrides(options.wan_configs, "train.batch_size=1")
    commands = [
        ["training.py", "--preset=paper", "--random-weights", "--clips=24", "--steps=20", *paper],
        ["denoiser_steps.py", "training", "--preset=wan", *wan],
        ["denoiser_steps.py", "sampling", "--preset=paper", *paper],
        ["denoiser_steps.py", "sampling", "--preset=wan", *wan],
        ["sampling.py", "--random-weights=paper", "--videos=4", *paper],
        ["detection.py", "--random-weights"],
    ]
    failed_scripts = []
    for script, *arguments in commands:
        print(f"\n$ {script} {' '.join(arguments)}", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments]).returncode:
            failed_scripts.append(script)
    if failed_scripts:
        sys.exit(f"These benchmarks failed: {', '.join(failed_scripts)}.")


if __name__ == "__main__":
    main()
