"""Run the commands of docs/installing.md for each installation method, with pip and uv, in new environments.

uv run --no-project .ci/installs.py [PATTERN]       # only the cases whose names match, such as "uv.*alone"
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INSTALLERS = {"pip": "pip install --no-compile", "uv": "uv pip install"}
METHOD_HEADINGS = ("From wheels", "From a git URL", "From a clone")
# A package has direct_url.json only if it was installed from a file or a URL, and not from an index.
ASSERT_NOT_FROM_INDEX = (
    "from importlib.metadata import distribution; assert all(distribution(n).read_text('direct_url.json') for n in {})"
)
ASSERT_NO_TORCH = "import importlib.util; assert not importlib.util.find_spec('torch')"


def read_shell_blocks(heading: str) -> list[str]:
    """Return the shell code blocks in the section `heading` of docs/installing.md."""
    section = (ROOT / "docs/installing.md").read_text(encoding="utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def run_script(script: str, directory: Path, **variables: str) -> None:
    """Run a bash `script` in `directory` with additional environment `variables`, and exit if it fails."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
    result = subprocess.run(
        ["bash", "-ec", script], cwd=directory, env=inherited | variables, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"This script failed in {directory.name}:\n{script}\n{result.stdout[-3000:]}{result.stderr[-3000:]}")


def create_repository(repository: Path) -> None:
    """Copy the packages of the working tree into a new git `repository`, and build their wheels there."""
    shutil.copytree(ROOT / "packages", repository / "packages", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", repository)
    commit = "git -c user.name=ci -c user.email=ci@example.invalid commit -m packages"
    run_script(f"git init; git add .; {commit}; uv build --all-packages --wheel", repository)


def install_and_run(case_name: str, repository: Path, installer: str, heading: str, install_all: bool) -> None:
    """Install drivegaze, or all three packages if `install_all`, as `heading` describes, and run the examples."""
    directory, start_s = repository.with_name(case_name), time.monotonic()
    source = "packages" if heading == "From a clone" else "dist"
    shutil.copytree(repository / source, directory / source)
    packages = ["drivegaze", "vidsyn", "vidsyn-eval"] if install_all else ["drivegaze"]
    # In each section, the first block is for drivegaze alone and the second is for all three packages.
    steps = [
        f'uv venv --no-project --python "$PYTHON" {"--seed" * (installer == "pip")} .venv; . .venv/bin/activate',
        read_shell_blocks(heading)[install_all].replace("pip install", INSTALLERS[installer]),
        f'python -c "{ASSERT_NOT_FROM_INDEX.format(packages)}"',
        "" if install_all else f'python -c "{ASSERT_NO_TORCH}"',
        *read_shell_blocks("Trying it")[: 1 + install_all],
    ]
    run_script(
        "\n".join(steps), directory, URL=f"git+{repository.as_uri()}", PYTHON=sys.executable, OMP_NUM_THREADS="1"
    )
    shutil.rmtree(directory)
    print(f"{case_name}: passed in {time.monotonic() - start_s:.0f} s", flush=True)


def main(pattern: str = "") -> None:
    cases = {}
    for install_all, installer, heading in product((True, False), INSTALLERS, METHOD_HEADINGS):
        name = f"{installer} {heading.lower()}, {'all three' if install_all else 'drivegaze alone'}"
        if re.search(pattern, name):
            cases[name] = installer, heading, install_all
    if not cases:
        sys.exit(f"No case matches the pattern '{pattern}'.")
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(2) as pool:
        create_repository(repository := Path(temporary_directory, "clone"))
        list(pool.map(lambda name: install_and_run(name, repository, *cases[name]), cases))


if __name__ == "__main__":
    main(*sys.argv[1:])
