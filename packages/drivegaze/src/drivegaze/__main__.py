"""The entry point of the `drivegaze` command and of `python -m drivegaze`."""

import os

from drivegaze.utils.commands import SINGLE_THREAD_ENVIRONMENT, block_pandas_import, run_app


def main() -> None:
    """Configure this process for fast startup, and run the command line."""
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    block_pandas_import()
    run_app("drivegaze.cli")


if __name__ == "__main__":
    main()
