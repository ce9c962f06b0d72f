"""The complete pipeline on a small synthetic study: from eye-tracker logs to gaze maps, edited clips and a report.

    uv run examples/quickstart.py [DIRECTORY]

It needs no GPU, and downloads about 2.2 GB of models the first time. When it is run again, it resumes.
"""

import shlex
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

SWAPS = ("pedestrian:car", "cyclist:truck", "motorbike:pedestrian", "car:cyclist", "truck:motorbike")
SUMMARY = """
Models used
  editing    the built-in miniature, with the text encoder of OpenAI CLIP ViT-B/32
  scoring    SigLIP 2 as the entity judge, CLIP ViT-B/32, DINOv2, and the built-in detector of synthetic road users
             (the paper scores with GroundingDINO and I3D, which are the defaults of vidsyn-eval)

What this shows
  The scenes and the subjects are synthetic. The miniature has learned from gaze which road user causes an accident,
  and replaces that one without being told where it is. It is trained on synthetic scenes only; use wan-vace for real
  footage. Scores of so few clips have wide confidence intervals, and are not comparable with the paper's.

Open
  {report}   each source beside its edit, with the scores
  {dataset}/clips/*/maps   the gaze maps

To train on this study, run
  vidsyn train {dataset} --out {run} --preset miniature --steps 10
"""


def run_command(program: str, *arguments: object) -> None:
    """Print and run a command of this environment, and exit if it fails."""
    words = list(map(str, arguments))
    print(f"\n$ {shlex.join([program, *words])}", flush=True)
    if exit_status := subprocess.run([Path(sysconfig.get_path("scripts"), program), *words]).returncode:
        sys.exit(exit_status)


def main(directory: Path) -> None:
    study, dataset, edits, report = (directory / name for name in ("study", "dataset", "edits", "report.html"))
    start_s = time.monotonic()

    run_command("drivegaze", "demo", study, "--clips", 8, "--seed", 1)  # The miniature has not seen these scenes.
    tables = ["--playlists", study / "playlists.csv", "--annotations", study / "annotations.csv"]
    run_command("drivegaze", "build-maps", study / "logs", "--out", dataset, "--clips", study / "clips", *tables)
    swap_options = [f"--swap={swap}" for swap in SWAPS]
    run_command("vidsyn", "edit", "miniature", dataset, "--split", "all", "--out", edits, *swap_options)
    references = ["--real", dataset, "--real-split", "all", "--gaze", dataset]
    models = ["--features", "dinov2", "--detector", "synthetic"]
    run_command("vidsyn-eval", "all", edits, *references, *models, "--report", report)

    print(SUMMARY.format(dataset=dataset, report=report, run=directory / "run"))
    print(f"Done in {(time.monotonic() - start_s) / 60:.1f} minutes.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "quickstart"))
