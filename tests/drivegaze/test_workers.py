"""`WorkerPool`, used from a script."""

import subprocess
import sys

from drivegaze.utils.workers import split_into_batches

SCRIPT = """
from drivegaze.utils.workers import WorkerPool

try:
    with WorkerPool(2) as pool:
        print(list(pool.map(int, ["1", "2", "3"], "")))
        assert list(pool.map(abs, range(-101, 0), "", max_batch_size=4)) == list(range(101, 0, -1))
        list(pool.map(int, ["x"] + ["1"] * 5000, ""))
except ValueError:
    print("raised")
"""


def test_pool_needs_no_main_guard_and_shuts_down_silently_after_task_error(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert (result.stdout.splitlines(), result.stderr) == (["[1, 2, 3]", "raised"], "")


def test_batch_ends_with_the_task_that_reaches_the_cost_limit():
    assert list(split_into_batches([2, 3, 9, 1, 1, 4, 1], int, 5)) == [[2, 3], [9], [1, 1, 4], [1]]
