"""The entry point of `vidsyn-eval` and `python -m vidsyn_eval`."""

from drivegaze.utils.commands import run_app


def main() -> None:
    run_app("vidsyn_eval.cli")


if __name__ == "__main__":
    main()
