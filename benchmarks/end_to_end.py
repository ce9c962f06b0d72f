"""Time and peak memory of each command and the main Python calls, on studies that the code was not tuned for.

    uv run --group decord --with pysaliency==0.2.22 benchmarks/end_to_end.py [--shapes small large] [--only PATTERN]

Each job and its baseline run once, each in a new process. A command's time includes its startup, and a call's time
excludes its imports. Where no other tool does the job, the baseline is a lower bound: the library calls that the job
cannot avoid. This benchmark needs Linux or macOS.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from workloads.cases import CASES, BenchmarkCase
from workloads.shapes import SHAPES

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent


class Measurement(NamedTuple):
    """The elapsed time of a job, and the peak resident memory of its largest process."""

    elapsed_s: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.elapsed_s:.3g} s, {self.peak_mb:,.0f} MB"


def measure_job(job: str, study: Path, shape_name: str, seed: int) -> Measurement:
    """Run `job` in `study`. It is a command line, or a function of `workloads` as MODULE:NAME with its arguments.

    This process imports no large library, because a child's peak memory includes that of its parent at the fork.
    """
    module, *arguments = shlex.split(job)
    if is_call := ":" in module:
        module, arguments = "workloads", [module, shape_name, str(seed), *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BENCHMARKS_DIRECTORY), os.getenv("PYTHONPATH")]))
    os.sync()
    with tempfile.TemporaryFile("w+") as output:
        command, start_s = [sys.executable, "-m", module.replace("-", "_"), *arguments], time.perf_counter()
        process = subprocess.Popen(command, cwd=study, env=environment, stdout=output, stderr=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        elapsed_s = time.perf_counter() - start_s
        output.seek(0)
        if process.returncode:
            sys.exit(f"{job} failed:\n{output.read()}")
        peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return Measurement(float(output.read().split()[-1]) if is_call else elapsed_s, peak_mb)


def select_cases(pattern: str) -> list[BenchmarkCase]:
    """Return the cases whose names match `pattern`, with their transitive dependencies, in execution order."""
    names = {case.name for case in CASES if re.search(pattern, case.name)}
    for case in reversed(CASES):
        if case.name in names:
            names.update(case.dependencies)
    return [case for case in CASES if case.name in names]


def run_cases(pattern: str, study: Path, shape_name: str, seed: int) -> Iterator[str]:
    """Write the study, run the selected cases on it, and yield a Markdown table row for each."""
    height, width = SHAPES[shape_name].size

    def run_job(job: str) -> Measurement:
        return measure_job(job.format(width=width, height=height, workers=os.cpu_count()), study, shape_name, seed)

    run_job("studies:write_study")
    for case in select_cases(pattern):
        result, cells = run_job(case.job), ["", ""]
        if case.baseline_job:
            baseline = run_job(case.baseline_job)
            cells = [f"{case.baseline_name}: {baseline}", f"{baseline.elapsed_s / result.elapsed_s:.2g}x"]
        if case.check_job:
            run_job(case.check_job)
        yield f"| {case.name} | {result} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="Run only these studies.")
    parser.add_argument("--only", default="", help="Run only the jobs that match this regex, and their dependencies.")
    parser.add_argument("--work", type=Path, help="Write the temporary files, which take a few GB, to this directory.")
    parser.add_argument("--keep", action="store_true", help="Do not delete the studies, so that they can be profiled.")
    parser.add_argument("--seed", type=int, default=1, help="Generate the studies with this seed (default: 1).")
    arguments = parser.parse_args()
    for shape_name in arguments.shapes:
        print(f"\n{shape_name}: {SHAPES[shape_name]}\n\n| job | measured | baseline | speedup |\n|---|---|---|---|")
        study = Path(tempfile.mkdtemp(prefix=f"{shape_name}-", dir=arguments.work))
        try:
            for row in run_cases(arguments.only, study, shape_name, arguments.seed):
                print(row, flush=True)
        finally:
            if not arguments.keep:
                shutil.rmtree(study)


if __name__ == "__main__":
    main()
