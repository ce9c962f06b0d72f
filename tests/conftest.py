"""The options, Hypothesis profile and fixtures that all tests share."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

from drivegaze.utils.logging import enable_console_logging

# pytest-xdist starts one process for each core, and torch is ten times slower if its threads oversubscribe a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

enable_console_logging()  # so that capsys receives log messages as a command prints them

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def is_cuda_run(config):
    return config.known_args_namespace.markexpr.strip() == "cuda"


def pytest_addoption(parser, pluginmanager):
    # This hook runs before other conftest files import libraries that initialize CUDA, unlike `pytest_configure`.
    if not is_cuda_run(pluginmanager.get_plugin("pytestconfig")):
        # Subprocesses and pytest-xdist workers inherit both variables.
        os.environ.setdefault("ORIGINAL_CUDA_VISIBLE_DEVICES", json.dumps(os.environ.get("CUDA_VISIBLE_DEVICES")))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    parser.addoption("--thorough", action="store_true", help="Also run the slow tests, and all fault cases.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not item.config.getoption("thorough"):
        pytest.skip("slow test; run it with --thorough")
    if item.get_closest_marker("cuda"):
        if not is_cuda_run(item.config):
            pytest.skip("CUDA is hidden from this run; run it with -m cuda")
        if not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("no CUDA device is available")


@pytest.fixture(scope="session", autouse=True)
def _isolate_caches(tmp_path_factory):
    """Redirect the feature and digest caches for all tests, fixtures and subprocesses, so that none uses the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIDSYN_EVAL_CACHE", str(tmp_path_factory.mktemp("features")))
        patch.setenv("DRIVEGAZE_DIGEST_CACHE", str(tmp_path_factory.mktemp("digests")))
        yield


@pytest.fixture(scope="session")
def samples():
    """The directory of real sample files, which are not distributed with the project."""
    directory = os.environ.get("DRIVEGAZE_SAMPLES")
    if not directory:
        pytest.skip("DRIVEGAZE_SAMPLES is not set to the directory of real sample files")
    return Path(directory)
