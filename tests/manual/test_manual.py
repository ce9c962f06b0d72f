"""Run the shell commands and Python samples of the guides, the reference pages and the README."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from filelock import FileLock

from manual import fixtures

pytestmark = [pytest.mark.weights, pytest.mark.thorough]

ROOT = Path(__file__).parents[2]
SKIPPED_COMMANDS = {
    re.escape(fixtures.QUICK_START_COMMAND): "The fixtures run it.",
    r"uv run pytest": "It runs this test.",
    r"drivegaze record": "It needs a tracker, which the recording tests simulate.",
    r"uv venv|(uv )?pip install": ".ci/run and .ci/installs.py run it.",
}
"""The patterns of commands that this test does not run, each with the reason."""
_TINY_MODEL_OPTIONS = (
    "--set clip.model=local-dir:models/clip --set clip.pretrained= --set model.lora_rank=2 --set causal.width=16 "
    "--set video.frames=5 --set video.height=32 --set video.width=48 --set sampling.steps=2"
)
SUBSTITUTIONS = {
    # The synthetic video has no road user at the documented point, so the synthetic detector finds one.
    r"--(target|track) 0.55,0.6": r"--\1 motorbike --detector synthetic",
    # Tiny checkpoints replace the pretrained backbones, and training and sampling are shortened.
    r"vidsyn train .*--preset paper.*": rf"\g<0> {_TINY_MODEL_OPTIONS} --set model.pretrained=models/sd",
    r"vidsyn n2a wan-vace.*": r"\g<0> --detector synthetic",
    r"vidsyn \w+ wan-vace.*": rf"\g<0> {_TINY_MODEL_OPTIONS} --set model.pretrained=models/vace",
    r"vidsyn train .*": r"\g<0> --steps 1",
    r"vidsyn edit run .*--protocol.*": r"\g<0> --limit 2",
    r"vidsyn n2a run .*": r"\g<0> --preset fast",
    r"vidsyn n2a miniature .*": r"\g<0> --steps 4 --limit 4",
    # DINOv2 and DETR on small frames replace I3D and GroundingDINO.
    r"vidsyn-eval (all|compare) .*": r"\g<0> --features dinov2 --detector detr --detector-size 160",
    r'detector="detr"': r"\g<0>, detector_size=160",
    # CPU processes replace the GPUs.
    r"^accelerate": "ACCELERATE_USE_CPU=true accelerate",
}
"""The patterns and replacements that let the reference pages run on a CPU. The guides run unmodified."""


def extract_samples(page):
    """Return (language, code) for each Python block and each shell command of `page`, except SKIPPED_COMMANDS."""
    samples = []
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            samples.append((language, block))
            continue
        commands = (re.sub(r"(^|\s)#.*", "", line).strip() for line in block.replace("\\\n", "").splitlines())
        samples += [
            (language, command)
            for command in commands
            if command and not any(re.match(pattern, command) for pattern in SKIPPED_COMMANDS)
        ]
    return samples


GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
REFERENCE_PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.name != "installing.md" and extract_samples(page)  # .ci/installs.py runs installing.md.
]


def make_environment(cache_directory):
    """Return environment variables that select this interpreter's commands and the feature cache `cache_directory`."""
    return os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "UV_PROJECT": str(ROOT),
        "UV_NO_SYNC": "1",
        "VIDSYN_EVAL_CACHE": str(cache_directory),
    }


def apply_substitutions(code):
    for pattern, replacement in SUBSTITUTIONS.items():
        code = re.sub(pattern, replacement, code)
    return code


def run_sample(language, code, directory, environment):
    """Run `code` in `directory`, and return a description of the failure, or None if it succeeded."""
    arguments = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    result = subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True)
    print(f"$ {code}\n{result.stdout}{result.stderr}")
    return f"{code}\n{result.stderr[-1500:]}" if result.returncode or "Traceback" in result.stderr else None


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Return a directory with the input files in `files/`, which is written once for all pytest workers."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "manual"
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            shutil.copytree(ROOT / "examples", directory / "files/examples")
            environment = make_environment(directory / "features") | {"OMP_NUM_THREADS": str(os.cpu_count())}
            fixtures.write_input_files(directory / "files", environment)
    return directory


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_guide_runs_in_empty_directory(page, tmp_path):
    samples = extract_samples(page)
    assert samples
    for language, code in samples:
        failure = run_sample(language, code, tmp_path, make_environment(tmp_path / "features"))
        assert failure is None, failure


@pytest.mark.parametrize("page", REFERENCE_PAGES, ids=lambda page: page.name)
def test_reference_page_samples_run(page, shared_directory, tmp_path):
    directory = shutil.copytree(shared_directory / "files", tmp_path / "files")
    environment = make_environment(shared_directory / "features")
    failures = []
    for language, code in extract_samples(page):
        output_match = re.search(r"--out (\S+)", code)
        if output_match:  # The fixtures may already have a directory of that name.
            shutil.rmtree(directory / output_match[1], ignore_errors=True)
        if failure := run_sample(language, apply_substitutions(code), directory, environment):
            failures.append(failure)
    assert not failures, "\n\n".join(failures)
