"""Ordinary tests run on the CPU. The tests marked `cuda` run in a subprocess, if the machine has a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROBE_TESTS = """
import os, pytest

@pytest.mark.cuda
def test_marked():
    pass

def test_unmarked():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    assert os.environ["ORIGINAL_CUDA_VISIBLE_DEVICES"] == '"3"'
"""


def get_original_environment():
    """Return this process's environment with the user's CUDA_VISIBLE_DEVICES, and without pytest's variables."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    del environment["CUDA_VISIBLE_DEVICES"]
    devices = json.loads(environment.pop("ORIGINAL_CUDA_VISIBLE_DEVICES"))
    return environment if devices is None else environment | {"CUDA_VISIBLE_DEVICES": devices}


def run_pytest(directory, environment, *arguments):
    command = [sys.executable, "-m", "pytest", "-ra", *arguments]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_cuda_is_hidden_from_workers_and_marked_tests_are_skipped(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_probe.py").write_text(PROBE_TESTS)
    output = run_pytest(tmp_path, get_original_environment() | {"CUDA_VISIBLE_DEVICES": "3"}, "-n", "1")
    assert "1 passed, 1 skipped" in output and "run it with -m cuda" in output


def test_cuda_tests_pass_on_the_gpu(request):
    if (
        not shutil.which("nvidia-smi")
        or b"GPU 0" not in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    ):
        pytest.skip("nvidia-smi lists no GPU")
    thorough = ["--thorough"] if request.config.getoption("thorough") else []
    run_pytest(request.config.rootpath, get_original_environment(), "-m", "cuda", "-n", "0", *thorough)
