"""Starts the `vidsyn` command, which is also `python -m vidsyn`."""

import os
from pathlib import Path

from drivegaze.utils.commands import run_app
from vidsyn.startup import defer_library_imports


def main() -> None:
    # By default, PyTorch keeps compiled kernels in the temporary directory, which a reboot or a cluster job empties.
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vidsyn", "inductor").expanduser()
    if os.access(Path.home(), os.W_OK):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_directory))
    defer_library_imports()
    run_app("vidsyn.cli")


if __name__ == "__main__":
    main()
