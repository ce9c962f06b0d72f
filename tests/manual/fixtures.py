"""Synthetic input files for the samples in the reference pages, derived from the quick start's output."""

import shutil
import subprocess

from PIL import Image

from drivegaze.video import read_frames
from helpers import import_fixtures, log_files, tiny_models

QUICK_START_COMMAND = "uv run examples/quickstart.py"
_SETUP_SCRIPT = """
    vidsyn train dataset --out run --preset miniature --steps 1
    vidsyn edit run dataset --out noise-edits --swap motorbike:car --swap car:truck --editor noise --steps 2 --split all
    vidsyn edit run dataset --out local-edits --swap motorbike:car --swap car:truck --steps 2 --split all
"""
_DESTINATIONS_BY_SOURCE = {
    "quickstart/study": ["study"],
    "quickstart/dataset": ["dataset", "other-dataset", "dada"],
    "quickstart/edits": ["edits"],
    "study/clips": ["clips", "my-clips"],
    "study/annotations.csv": ["annotations.csv", "captions.csv"],
    "study/clips/scene_0000.mp4": ["dashcam.mp4"],
}


def write_input_files(directory, environment):
    """Write every file that a reference page expects to exist into `directory`, which must contain `examples/`."""
    subprocess.run(QUICK_START_COMMAND, shell=True, cwd=directory, env=environment, check=True)
    for source, destinations in _DESTINATIONS_BY_SOURCE.items():
        copy_path = shutil.copytree if (directory / source).is_dir() else shutil.copy
        for destination in destinations:
            copy_path(directory / source, directory / destination)
    shutil.copytree(directory / "clips", directory / "videos", ignore=shutil.ignore_patterns("*000[3-9].*"))
    import_fixtures.write_all_downloads(directory)
    subprocess.run(["bash", "-ec", _SETUP_SCRIPT], cwd=directory, env=environment, check=True)
    Image.fromarray(read_frames(directory / "dashcam.mp4", [0])[0]).save(directory / "first.png")
    (directory / "prompts.txt").write_text("the ego-car hits a cyclist\nthe ego-car hits a truck\n")
    tiny_models.write_preset(directory / "models")
    tiny_models.write_wan(directory / "models/vace", has_vace=True)
    _write_eyelink_logs(directory)


def _write_eyelink_logs(directory):
    (directory / "eyelink").mkdir()
    onset_message = f"MSG\t{log_files.ONSET_MS} VIDEO_START scene_0000"
    for name in ("P01.asc", "eyelink/P01.asc"):
        (directory / name).write_text(log_files.make_eyelink_text(messages=[onset_message]))
